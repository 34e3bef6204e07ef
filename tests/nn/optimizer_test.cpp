// Optimizers, clipping and copies that work on many tensors at once, against plain loops on the host.
#include <array>
#include <cmath>
#include <cstdint>
#include <vector>

#include "ops/multi_tensor.h"
#include "tests/check.h"

namespace shoal {
namespace {

Tensor with_grad(const Tensor& grad) {
  Tensor parameter = zeros_like(grad).requires_grad_();
  parameter.set_grad(grad);
  return parameter;
}

// More than a launch's table holds, with one that ends inside its third chunk, an empty one, and one with gaps. The
// last two have another dtype and another device.
std::vector<Tensor> many_tensors() {
  std::vector<Tensor> tensors{randn({8200}), randn({0}), randn({3, 4}).narrow(1, 1, 2), randn({3, 4}).transpose(0, 1)};
  for (int i = 0; i < 200; ++i) tensors.push_back(randn({1 + i % 3}));
  tensors.push_back(randn({5}).to(DType::float64));
  tensors.push_back(randn({5}).to(test::devices(2)[1]));
  return tensors;
}

std::vector<double> values_of(const std::vector<Tensor>& tensors) {
  std::vector<double> values;
  for (const Tensor& each : tensors) {
    for (const double value : each.to_vector<double>()) values.push_back(value);
  }
  return values;
}

Tensor as_tensor(const std::vector<double>& values) { return tensor(values, {std::ssize(values)}); }
Tensor joined(const std::vector<Tensor>& tensors) { return as_tensor(values_of(tensors)); }

TEST_CASE("Adam on many tensors follows its formula, counting each parameter's steps apart") {
  manual_seed(1);
  std::vector<Tensor> parameters = many_tensors();
  const std::vector<Tensor> grads = many_tensors();
  for (Tensor& parameter : parameters) parameter.requires_grad_();
  std::vector<double> expected = values_of(parameters);
  optim::Adam adam(parameters, {.lr = 0.1});
  for (const std::size_t stride : {2, 1}) {
    for (std::size_t i = 0; i < grads.size(); i += stride) parameters[i].set_grad(grads[i]);
    adam.step();
  }
  // With a constant gradient and the right corrections, each step is lr against its sign.
  double* next = expected.data();
  for (std::size_t i = 0; i < grads.size(); ++i) {
    for (const double g : grads[i].to_vector<double>()) *next++ -= (i % 2 == 0 ? 0.2 : 0.1) * g / (std::abs(g) + 1e-8);
  }
  CHECK_CLOSE(joined(parameters), as_tensor(expected));
}

TEST_CASE("two parameters in the same memory both step") {
  const Tensor first = with_grad(ones({5})), second = first.detach().requires_grad_();
  second.set_grad(ones({5}) * 2);
  optim::SGD({first, second}, {.lr = 1}).step();
  CHECK_CLOSE(first, ones({5}) * -3);
}

TEST_CASE("a step that runs out of memory changes nothing, and can be tried again") {
  const std::vector<Tensor> parameters{with_grad(ones({100})), with_grad(ones({1000}))};
  optim::Adam adam(parameters, {.lr = 0.5});
  const std::size_t before = memory_stats(test::device()).allocated;
  set_memory_limit(test::device(), before + 6000);  // room for three of the four buffers
  CHECK_THROWS_AS(adam.step(), OutOfMemory);
  set_memory_limit(test::device(), 0);
  CHECK(memory_stats(test::device()).allocated == before);
  CHECK_CLOSE(parameters[0], zeros({100}));
  adam.step();
  for (const Tensor& parameter : parameters) CHECK_CLOSE(parameter, ones_like(parameter) * -0.5);
  CHECK(adam.state_dict().at("state.0.step").item() == 1);
}

// `direction` gives an element's next step before the learning rate, from its gradient and three numbers of state.
template <class Optimizer>
void check_formula(const auto& options, const auto& direction) {
  manual_seed(4);
  const std::vector<Tensor> parameters = many_tensors();
  std::vector<double> expected = values_of(parameters);
  std::vector<std::array<double, 3>> states(expected.size());
  Optimizer optimizer(parameters, options);
  for (int step = 0; step < 3; ++step) {
    const std::vector<Tensor> grads = many_tensors();
    const std::vector<double> values = values_of(grads);
    for (std::size_t i = 0; i < grads.size(); ++i) parameters[i].set_grad(grads[i]);
    optimizer.step();
    for (std::size_t i = 0; i < values.size(); ++i)
      expected[i] -= options.lr * direction(values[i] + options.weight_decay * expected[i], states[i]);
    CHECK(values_of(grads) == values);
  }
  CHECK_CLOSE(joined(parameters), as_tensor(expected));
}

TEST_CASE("RMSprop and Adadelta on many tensors follow their formulas") {
  for (const int form : {0, 1, 2, 3}) {
    const optim::RMSpropOptions options{
        .alpha = 0.75, .eps = 0.1, .weight_decay = form * 0.1, .momentum = form % 2 * 0.5, .centered = form >= 2};
    check_formula<optim::RMSprop>(options, [&](double g, std::array<double, 3>& state) {
      auto& [square, average, velocity] = state;
      square = 0.75 * square + 0.25 * g * g;
      if (options.centered) average = 0.75 * average + 0.25 * g;
      return velocity = options.momentum * velocity + g / (std::sqrt(square - average * average) + 0.1);
    });
  }
  check_formula<optim::Adadelta>(optim::AdadeltaOptions{.lr = 0.5, .rho = 0.75, .eps = 0.1, .weight_decay = 0.2},
                                 [](double g, std::array<double, 3>& state) {
                                   state[0] = 0.75 * state[0] + 0.25 * g * g;
                                   const double delta = g * std::sqrt((state[1] + 0.1) / (state[0] + 0.1));
                                   state[1] = 0.75 * state[1] + 0.25 * delta * delta;
                                   return delta;
                                 });
  CHECK_ERROR(optim::Adadelta({ones({1})}, {.rho = 1.5}), "rho is 1.5", "0 to 1");
  CHECK_ERROR(optim::RMSprop({ones({1})}).load_state_dict(optim::Adadelta({ones({1})}).state_dict()), "kind of");
}

TEST_CASE("centered RMSprop stays finite under a steady gradient, whose variance rounds to either side of 0") {
  const Tensor parameter = with_grad(arange(100) * 0.37);
  optim::RMSprop optimizer({parameter}, {.alpha = 0.3, .centered = true});
  for (int step = 0; step < 30; ++step) optimizer.step();
  CHECK(std::isfinite(sum(parameter).item()));
}

TEST_CASE("a composed step changes all or nothing, wherever memory runs out") {
  const auto check = [](const auto& make, double first_step) {
    const std::vector<Tensor> parameters{with_grad(ones({100})), with_grad(ones({1000}))};
    auto optimizer = make(parameters);
    const std::size_t before = memory_stats(test::device()).allocated;
    int failures = 0;
    for (;; ++failures) {
      set_memory_limit(test::device(), before + 256 * static_cast<std::size_t>(failures));
      const std::string error = test::error_of([&] { optimizer.step(); });
      set_memory_limit(test::device(), 0);
      if (error == "(no Error)") break;
      REQUIRE(memory_stats(test::device()).allocated == before);
    }
    CHECK(failures > 30);
    for (const Tensor& parameter : parameters) CHECK_CLOSE(parameter, ones_like(parameter) * -first_step);
  };
  check([](const auto& all) { return optim::RMSprop(all, {.weight_decay = 1, .momentum = 0.5}); }, 0.1);
  check([](const auto& all) { return optim::Adadelta(all, {.rho = 0.25, .eps = 0.25}); }, 0.5);
}

TEST_CASE("step_lr drops at each multiple of its step size") {
  CHECK(optim::step_lr(8, 2, 3, 0.5) == 8);
  CHECK(optim::step_lr(8, 3, 3, 0.5) == 4);
  CHECK(optim::step_lr(8, 8, 3) == doctest::Approx(0.08));
  CHECK_ERROR(optim::step_lr(8, 1, 0), "step_lr", "every 0 steps");
}

TEST_CASE("both forms of clipping give the joint norm of many gradients, and scale them only if it is too large") {
  manual_seed(2);
  std::vector<Tensor> grads = many_tensors(), parameters;
  for (const Tensor& grad : grads) parameters.push_back(with_grad(grad));
  const Tensor before = joined(grads);
  double squares = 0;
  for (const double value : values_of(grads)) squares += value * value;
  const double norm = std::sqrt(squares);

  CHECK(optim::clip_grad_norm_on_device_(parameters, 2 * norm).item() == doctest::Approx(norm));
  CHECK_CLOSE(joined(grads), before, 0);
  CHECK(optim::clip_grad_norm_(parameters, norm / 2) == doctest::Approx(norm));
  const Tensor left = optim::clip_grad_norm_on_device_(parameters, norm / 4);
  CHECK(left.device() == test::device());
  CHECK(left.item() == doctest::Approx(norm / 2));
  CHECK_CLOSE(joined(grads), before / 4);
  CHECK(optim::clip_grad_norm_({zeros({2})}, 1) == 0);
}

TEST_CASE("clipping is right for gradients whose squares overflow or vanish") {
  struct Case {
    DType dtype;
    double unit, max_norm;
  };
  for (const Case& each :
       {Case{DType::float32, 1e19, 1}, Case{DType::float32, 1e37, 1e-20}, Case{DType::float32, 1e-30, 1e-30},
        Case{DType::float32, 1e-30, 1e-20}, Case{DType::float64, 1e200, 1}, Case{DType::float64, 1e-200, 1e-200}}) {
    const Tensor grad = (tensor({3, 4}).to(DType::float64) * each.unit).to(each.dtype);
    CHECK(optim::clip_grad_norm_({with_grad(grad)}, each.max_norm) / each.unit == doctest::Approx(5));
    CHECK_CLOSE(grad.to(DType::float64) / std::min(each.max_norm, 5 * each.unit), tensor({0.6, 0.8}));
  }
  for (const DType dtype : {DType::float32, DType::float64}) {
    CHECK(std::isinf(optim::clip_grad_norm_({with_grad(tensor({1.0, HUGE_VAL}).to(dtype))}, 1)));
    CHECK(std::isnan(optim::clip_grad_norm_({with_grad(tensor({1.0, std::nan("")}).to(dtype))}, 1)));
    const Tensor none = zeros({2}).to(dtype);
    CHECK(optim::clip_grad_norm_on_device_({with_grad(none)}, 0).item() == 0);
    CHECK_CLOSE(none, zeros({2}));
  }
}

TEST_CASE("copy_each and add_each take any layouts and devices, and an undefined source as zeros") {
  manual_seed(3);
  std::vector<Tensor> from = many_tensors();
  std::vector<double> expected = values_of(from);
  for (const Device device : test::devices(2)) {
    std::vector<Tensor> to, sources = from;
    for (const Tensor& source : from) to.push_back(ones(source.shape(), {source.dtype(), device}));
    to.push_back(ones({2}));
    to.push_back(ones({2, 3}).narrow(1, 0, 1));
    sources.resize(to.size());
    expected.resize(values_of(to).size());
    detail::copy_each(to, sources);
    CHECK(values_of(to) == expected);
    detail::add_each(to, sources);
    CHECK_CLOSE(joined(to), as_tensor(expected) * 2);
  }
}

}  // namespace
}  // namespace shoal
