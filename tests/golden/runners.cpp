// shoal's side of each case in record.py.
#include "tests/golden/golden.h"

namespace shoal::golden {
namespace {

using Op = std::function<Tensor(const Given&)>;
using Ops = std::map<std::string, Op>;
using In = const Given&;

// Runs backward from record.py's `upstream`, and collects the output and the inputs' gradients.
StateDict differentiate(const Tensor& y, const StateDict& inputs) {
  if (y.requires_grad()) {
    std::vector<double> upstream;
    for (std::int64_t i = 0; i < y.numel(); ++i) upstream.push_back((static_cast<double>(i * 7 % 11) - 4.5) / 4);
    y.backward(tensor(upstream, y.shape(), {.dtype = y.dtype(), .device = y.device()}));
  }
  StateDict results{{"y", y}};
  for (const auto& [name, input] : inputs) {
    if (input.requires_grad() && input.grad().defined()) results.emplace("grad." + name, input.grad());
  }
  return results;
}

template <class Operator>
void add_operator(Ops& ops, const std::string& name, Operator apply) {
  ops[name] = [=](In in) { return apply(in[0], in[1]); };
  ops[name + "_scalar"] = [=](In in) { return apply(in[0], in.real(0)); };
  ops["scalar_" + name] = [=](In in) { return apply(in.real(0), in[0]); };
  ops[name + "_int"] = [=](In in) { return apply(in[0], in.whole(0)); };
}

Ops elementwise_ops() {
  Ops ops{
      {"neg", [](In in) { return -in[0]; }},
      {"exp", [](In in) { return exp(in[0]); }},
      {"log", [](In in) { return log(in[0]); }},
      {"sqrt", [](In in) { return sqrt(in[0]); }},
      {"abs", [](In in) { return abs(in[0]); }},
      {"sin", [](In in) { return sin(in[0]); }},
      {"cos", [](In in) { return cos(in[0]); }},
      {"tanh", [](In in) { return tanh(in[0]); }},
      {"sigmoid", [](In in) { return sigmoid(in[0]); }},
      {"relu", [](In in) { return relu(in[0]); }},
      {"gelu", [](In in) { return gelu(in[0]); }},
      {"gelu_tanh", [](In in) { return gelu(in[0], Gelu::tanh); }},
      {"leaky_relu", [](In in) { return leaky_relu(in[0], in.real(0)); }},
      {"pow", [](In in) { return pow(in[0], in.real(0)); }},
      {"clamp", [](In in) { return clamp(in[0], in.real(0), in.real(1)); }},
      {"clamp_int", [](In in) { return clamp(in[0], in.whole(0), in.whole(1)); }},
      {"maximum", [](In in) { return maximum(in[0], in[1]); }},
      {"minimum", [](In in) { return minimum(in[0], in[1]); }},
      {"and", [](In in) { return in[0] & in[1]; }},
      {"or", [](In in) { return in[0] | in[1]; }},
      {"not", [](In in) { return ~in[0]; }},
      {"where", [](In in) { return where(in[0], in[1], in[2]); }},
      {"masked_fill", [](In in) { return masked_fill(in[0], in[1], in.real(0)); }},
      {"tril", [](In in) { return tril(in[0]); }},
      {"allclose", [](In in) { return tensor({allclose(in[0], in[1])}).squeeze(0); }},
  };
  add_operator(ops, "add", std::plus());
  add_operator(ops, "sub", std::minus());
  add_operator(ops, "mul", std::multiplies());
  add_operator(ops, "div", std::divides());
  add_operator(ops, "eq", std::equal_to());
  add_operator(ops, "ne", std::not_equal_to());
  add_operator(ops, "lt", std::less());
  add_operator(ops, "le", std::less_equal());
  add_operator(ops, "gt", std::greater());
  add_operator(ops, "ge", std::greater_equal());
  return ops;
}

// The arguments after keepdim.
Dims dims(In in) {
  if (in.arguments.size() == 1) return {};
  return in.arguments.size() == 2 ? Dims(in.whole(1)) : Dims{in.whole(1), in.whole(2)};
}

Ops shape_ops() {
  return {
      {"sum", [](In in) { return sum(in[0], dims(in), in.flag(0)); }},
      {"mean", [](In in) { return mean(in[0], dims(in), in.flag(0)); }},
      {"amax", [](In in) { return amax(in[0], dims(in), in.flag(0)); }},
      {"amin", [](In in) { return amin(in[0], dims(in), in.flag(0)); }},
      {"var", [](In in) { return var(in[0], dims(in), {.keepdim = in.flag(0)}); }},
      {"var_biased", [](In in) { return var(in[0], dims(in), {.correction = 0, .keepdim = in.flag(0)}); }},
      {"argmax", [](In in) { return argmax(in[0], in.whole(0), in.flag(1)); }},
      {"softmax", [](In in) { return softmax(in[0], in.whole(0)); }},
      {"log_softmax", [](In in) { return log_softmax(in[0], in.whole(0)); }},
      {"reshape", [](In in) { return in[0].reshape(in.from(0)); }},
      {"flatten", [](In in) { return in[0].flatten(in.whole(0), in.whole(1)); }},
      {"permute", [](In in) { return in[0].permute(in.from(0)); }},
      {"transpose", [](In in) { return in[0].transpose(in.whole(0), in.whole(1)); }},
      {"narrow", [](In in) { return in[0].narrow(in.whole(0), in.whole(1), in.whole(2)); }},
      {"row", [](In in) { return in[0][in.whole(0)]; }},
      {"squeeze", [](In in) { return in[0].squeeze(in.whole(0)); }},
      {"unsqueeze", [](In in) { return in[0].unsqueeze(in.whole(0)); }},
      {"expand", [](In in) { return in[0].expand(in.from(0)); }},
      {"clone", [](In in) { return in[0].clone(); }},
      {"flip", [](In in) { return flip(in[0], in.whole(0)); }},
      {"split", [](In in) { return split(in[0], in.whole(0), in.whole(1)).at(in.whole(2)); }},
      {"pad", [](In in) { return pad(in[0], in.from(1), in.real(0)); }},
      {"to_int64", [](In in) { return in[0].to(DType::int64); }},
      {"to_bool", [](In in) { return in[0].to(DType::boolean); }},
      {"to_float64", [](In in) { return in[0].to(DType::float64); }},
      {"cat",
       [](In in) {
         return cat({in[0], in[1], in[0]}, in.whole(0));
       }},
      {"stack",
       [](In in) {
         return stack({in[0], in[1]}, in.whole(0));
       }},
      {"index_select", [](In in) { return index_select(in[0], in.whole(0), in[1]); }},
      {"take_along_dim", [](In in) { return take_along_dim(in[0], in[1], in.whole(0)); }},
  };
}

Tensor clipped_gradients(In in) {
  std::vector<Tensor> parameters{zeros_like(in[0]), zeros_like(in[1]), zeros({1})};
  for (Tensor& parameter : parameters) parameter.requires_grad_();
  parameters[0].set_grad(in[0]);
  parameters[1].set_grad(in[1]);
  const double norm = optim::clip_grad_norm_(parameters, in.real(0));
  return cat({tensor({norm}), parameters[0].grad(), parameters[1].grad()});
}

Ops network_ops() {
  static constexpr auto reduction = [](In in) { return static_cast<Reduction>(in.whole(0)); };
  const auto loss = [](const Loss& f) { return [&f](In in) { return f(in[0], in[1], {reduction(in)}); }; };
  return {
      {"embedding", [](In in) { return embedding(in[0], in[1]); }},
      {"matmul", [](In in) { return matmul(in[0], in[1]); }},
      {"linear", [](In in) { return linear(in[0], in[1], in[2]); }},
      {"conv2d",
       [](In in) {
         return conv2d(in[0], in[1], in[2], {in.pair(0), in.pair(2), in.pair(4), in.whole(6)});
       }},
      {"max_pool2d",
       [](In in) {
         return max_pool2d(in[0], in.pair(0), {in.pair(2), in.pair(4)});
       }},
      {"avg_pool2d",
       [](In in) {
         return avg_pool2d(in[0], in.pair(0), {in.pair(2), in.pair(4)});
       }},
      {"mse_loss", loss(mse_loss)},
      {"smooth_l1_loss", loss(smooth_l1_loss)},
      {"binary_cross_entropy_with_logits", loss(binary_cross_entropy_with_logits)},
      {"cross_entropy",
       [](In in) {
         return cross_entropy(in[0], in[1], {reduction(in), in.whole(1)});
       }},
      {"layer_norm", [](In in) { return layer_norm(in[0], in[1], in[2], in.real(0)); }},
      {"batch_norm", [](In in) { return batch_norm(in[0], in[3], in[4], in[1], in[2], {.training = in.flag(0)}); }},
      {"running_statistics",
       [](In in) {
         batch_norm(in[0], in[1], in[2], {}, {}, {.training = true});
         return stack({in[1], in[2]});
       }},
      {"dropout", [](In in) { return dropout(in[0], in.real(0), in.flag(1)); }},
      {"clip_grad_norm", clipped_gradients},
  };
}

// The layer takes PyTorch's state dict as it is, so names and shapes are checked too.
template <class Layer>
Runner layer(const Layer& prototype) {
  return [prototype](In in) {
    StateDict state = in.tensors;
    const Tensor x = state.extract("x").mapped();
    Layer module = nn::clone(prototype);
    module.to(x.device());
    for (const auto& given : in.tensors) {
      if (given.second.dtype() == DType::float64) module.to(DType::float64);
    }
    module.load_state_dict(state);

    StateDict inputs{{"x", x}};
    for (const auto& named : module.named_parameters()) inputs.insert(named);
    StateDict results = differentiate(module(x), inputs);
    for (const auto& [name, buffer] : module.state_dict()) {
      if (!inputs.contains(name)) results.emplace("after." + name, buffer);
    }
    module.eval();
    results.emplace("eval", module(x));
    return results;
  };
}

template <class Optimizer>
StateDict take_steps(In in, const auto& options) {
  Tensor a = in.tensors.at("a");
  Tensor b = in.tensors.at("b");
  const Tensor gradients = in.tensors.at("gradients");
  Optimizer optimizer({a.requires_grad_(), b.requires_grad_()}, options);
  for (std::int64_t step = 0; step < gradients.size(0); ++step) {
    a.set_grad(gradients[step].clone());
    b.set_grad(step == 0 || step == 2 ? Tensor() : -gradients[step]);
    optimizer.step();
  }
  return {{"a", a}, {"b", b}};
}

StateDict sgd(In in) {
  using Options = optim::SGDOptions;
  return take_steps<optim::SGD>(
      in, in.arguments.empty() ? Options{} : Options{in.real(0), in.real(1), in.real(2), in.flag(3)});
}

template <class Optimizer, class Options>
StateDict adam(In in) {
  return take_steps<Optimizer>(
      in, in.arguments.empty() ? Options{} : Options{in.real(0), in.real(1), in.real(2), in.real(3), in.real(4)});
}

}  // namespace

std::map<std::string, Runner> runners() {
  const nn::Sequential block(nn::Conv2d(1, 2, 2, {.bias = false}), nn::BatchNorm2d(2), nn::Tanh());
  std::map<std::string, Runner> all{
      {"Linear", layer(nn::Linear(3, 2))},
      {"Linear_no_bias", layer(nn::Linear(3, 2, {.bias = false}))},
      {"Conv2d", layer(nn::Conv2d(2, 4, {2, 3}, {.stride = 2, .padding = 1, .groups = 2}))},
      {"BatchNorm1d", layer(nn::BatchNorm1d(2))},
      {"BatchNorm2d", layer(nn::BatchNorm2d(2, {.eps = 0.01, .momentum = 0.25}))},
      {"LayerNorm", layer(nn::LayerNorm(4))},
      {"Embedding", layer(nn::Embedding(4, 2))},
      {"Dropout", layer(nn::Dropout(1.0))},
      {"MaxPool2d", layer(nn::MaxPool2d(2))},
      {"AvgPool2d", layer(nn::AvgPool2d(2))},
      {"ReLU", layer(nn::ReLU())},
      {"GELU", layer(nn::GELU())},
      {"GELU_tanh", layer(nn::GELU(Gelu::tanh))},
      {"Tanh", layer(nn::Tanh())},
      {"Sigmoid", layer(nn::Sigmoid())},
      {"Flatten", layer(nn::Flatten())},
      {"Sequential", layer(nn::Sequential(block, nn::Flatten(), nn::Linear(8, 2)))},
      {"SGD", sgd},
      {"Adam", adam<optim::Adam, optim::AdamOptions>},
      {"AdamW", adam<optim::AdamW, optim::AdamWOptions>},
  };
  for (const Ops& ops : {elementwise_ops(), shape_ops(), network_ops()}) {
    for (const auto& named : ops) {
      all[named.first] = [op = named.second](In in) { return differentiate(op(in), in.tensors); };
    }
  }
  return all;
}

}  // namespace shoal::golden
