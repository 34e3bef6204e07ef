// autograd::gradcheck: the whole Jacobian by backward passes, against the same by central differences.
#include <algorithm>
#include <cmath>
#include <limits>

#include "engine/autograd.h"
#include "engine/autograd/graph.h"
#include "engine/copy.h"
#include "engine/require.h"

namespace shoal {
namespace {

using namespace detail;
using Function = std::function<Tensor(const std::vector<Tensor>&)>;
using Matrix = std::vector<std::vector<double>>;

constexpr double step = 1e-6;
constexpr double absolute_tolerance = 1e-5;
constexpr double relative_tolerance = 1e-3;

Tensor like(const Tensor& model, const std::vector<double>& values) {
  return from_host(values.data(), model.shape(), DType::float64, model.device());
}

// [output element][input element]
Matrix by_backward(const Function& function, const std::vector<Tensor>& inputs, const Tensor& input) {
  const Tensor output = function(inputs);
  require(output.dtype() == DType::float64, "gradcheck: the output is {}, but must be float64.", output.dtype());
  const auto count = static_cast<std::size_t>(output.numel());
  Matrix jacobian(count, std::vector<double>(static_cast<std::size_t>(input.numel())));
  for (std::size_t i = 0; i < count && output.requires_grad(); ++i) {
    std::vector<double> pick(count);
    pick[i] = 1;
    input.set_grad({});
    output.backward(like(output, pick), {.retain_graph = true});
    if (input.grad().defined()) jacobian[i] = input.grad().to_vector<double>();
  }
  return jacobian;
}

// [input element][output element]. The input is changed in place, since the function may reach it by other ways.
Matrix by_differences(const Function& function, const std::vector<Tensor>& inputs, const Tensor& input) {
  const NoGrad no_grad;
  std::vector<double> values = input.to_vector<double>();
  const Tensor original = copy_of(input);
  const std::shared_ptr<void> restore(nullptr, [&](void*) { copy_into(input, original); });
  Matrix jacobian;
  for (double& value : values) {
    const auto shifted = [&](double shift) {
      const Scoped moved(value, value + shift);
      copy_into(input, like(input, values));
      return function(inputs).to_vector<double>();
    };
    std::vector<double>& slopes = jacobian.emplace_back(shifted(step));
    const std::vector<double> below = shifted(-step);
    for (std::size_t i = 0; i < slopes.size(); ++i) slopes[i] = (slopes[i] - below.at(i)) / (2 * step);
  }
  return jacobian;
}

void compare(std::size_t input, const Matrix& computed, const Matrix& measured) {
  double worst = 1;  // in tolerances
  std::string message;
  for (std::size_t out = 0; out < computed.size(); ++out) {
    for (std::size_t in = 0; in < measured.size(); ++in) {
      const double expected = measured[in].at(out);
      const double error =
          std::abs(computed[out][in] - expected) / (absolute_tolerance + relative_tolerance * std::abs(expected));
      if (error <= worst) continue;
      worst = std::isnan(error) ? std::numeric_limits<double>::infinity() : error;
      message = fmt::format(
          "gradcheck: the gradient of output element {} by element {} of input {} is {:g}, but finite differences give "
          "{:g}.",
          out, in, input, computed[out][in], expected);
    }
  }
  if (!message.empty()) throw Error(message);
}

}  // namespace

void autograd::gradcheck(Function function, const std::vector<Tensor>& inputs) {
  const Scoped recording(task_context().recording, true);
  const bool chosen = should_record(inputs);
  std::vector<Tensor> leaves = inputs;
  std::vector<std::size_t> checked;
  std::vector<Tensor> grads;  // the caller's, put back at the end
  for (std::size_t i = 0; i < leaves.size(); ++i) {
    Tensor& input = leaves[i];
    if (!input.defined() || !(chosen ? input.requires_grad() : is_floating(input.dtype()))) continue;
    require(input.dtype() == DType::float64,
            "gradcheck: input {} is {}, too coarse for finite differences. Use to(DType::float64).", i, input.dtype());
    if (!chosen || !impl(input).edge.node->as_leaf() || is_expanded(input)) input = copy_of(input).requires_grad_();
    checked.push_back(i);
    grads.push_back(input.grad());
    input.set_grad({});
  }
  require(!checked.empty(), "gradcheck: no input is floating, so there is nothing to check.");
  const std::shared_ptr<void> restore(nullptr, [&](void*) {
    for (std::size_t k = checked.size(); k-- > 0;) leaves[checked[k]].set_grad(grads[k]);
  });
  // Every evaluation draws the same random numbers.
  const Function repeatable = [&, start = generator()](const std::vector<Tensor>& arguments) {
    generator() = start;
    return function(arguments);
  };
  for (const std::size_t i : checked) {
    const Matrix computed = by_backward(repeatable, leaves, leaves[i]);
    compare(i, computed, by_differences(repeatable, leaves, leaves[i]));
  }
}

}  // namespace shoal
