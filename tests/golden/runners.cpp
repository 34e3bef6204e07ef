// What the runners share: derivatives as recording.py takes them, and loading a module.
#include "tests/golden/golden.h"

namespace shoal::golden {
namespace {

Tensor upstream(const Tensor& like) {
  std::vector<double> values;
  for (std::int64_t i = 0; i < like.numel(); ++i) values.push_back((static_cast<double>(i * 7 % 11) - 4.5) / 4);
  return tensor(values, like.shape(), {.dtype = like.dtype(), .device = like.device()});
}

StateDict differentiate_twice(const Tensor& y, const StateDict& inputs) {
  std::vector<std::string> names;
  std::vector<Tensor> leaves;
  for (const auto& [name, input] : inputs) {
    if (!input.requires_grad()) continue;
    names.push_back(name);
    leaves.push_back(input);
  }
  StateDict results;
  const auto add = [&](const std::string& prefix, const std::vector<Tensor>& gradients) {
    for (std::size_t i = 0; i < leaves.size(); ++i) {
      results.emplace(prefix + names[i], gradients[i].defined() ? gradients[i] : zeros_like(leaves[i]));
    }
  };
  const Tensor start = upstream(y).requires_grad_();
  add("grad.", autograd::grad(y, leaves, {.grad = start, .create_graph = true, .allow_unused = true}));
  Tensor total = 0 * sum(start);
  for (const auto& named : results) total = total + sum(named.second * upstream(named.second));
  names.emplace_back("upstream");
  leaves.push_back(start);
  add("second.", autograd::grad(total, leaves, {.allow_unused = true}));
  return results;
}

}  // namespace

StateDict differentiate(const Tensor& y, const StateDict& inputs) {
  if (y.requires_grad()) y.backward(upstream(y));
  StateDict results{{"y", y}};
  for (const auto& [name, input] : inputs) {
    if (input.requires_grad() && input.grad().defined()) results.emplace("grad." + name, input.grad());
  }
  return results;
}

StateDict load_recorded(nn::Module& module, In in) {
  StateDict state;
  StateDict inputs;
  module.to(in.tensors.begin()->second.device());
  for (const auto& [name, given] : in.tensors) {
    if (given.dtype() == DType::float64) module.to(DType::float64);
    (name.size() == 1 ? inputs : state).emplace(name, given);
  }
  module.load_state_dict(state);
  return inputs;
}

Runners runners() {
  Runners all = module_runners();
  all.merge(model_runners());
  for (const Ops& ops : {elementwise_ops(), shape_ops(), network_ops()}) {
    for (const auto& named : ops) {
      all[named.first] = [op = named.second](In in) {
        return in.twice ? differentiate_twice(op(in), in.tensors) : differentiate(op(in), in.tensors);
      };
    }
  }
  return all;
}

}  // namespace shoal::golden
