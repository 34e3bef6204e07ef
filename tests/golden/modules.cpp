// shoal's side of the cases in modules.py.
#include "tests/golden/golden.h"

namespace shoal::golden {
namespace {

template <class Layer, class Call>
Runner layer(const Layer& prototype, Call call) {
  return [prototype, call](In in) {
    Layer module = nn::clone(prototype);
    StateDict inputs = load_recorded(module, in);
    const Tensor x = inputs.at("x");
    for (const auto& named : module.named_parameters()) inputs.insert(named);
    StateDict results = differentiate(call(module, x, in), inputs);
    for (const auto& [name, buffer] : module.state_dict()) {
      if (!inputs.contains(name)) results.emplace("after." + name, buffer);
    }
    module.eval();
    results.emplace("eval", call(module, x, in));
    return results;
  };
}

template <class Layer>
Runner layer(const Layer& prototype) {
  return layer(prototype, [](Layer& module, const Tensor& x, In) { return module(x); });
}

Tensor lstm(nn::LSTM& module, const Tensor& x, In in) {
  const auto [output, last] = module(x, {in[0], in[1]});
  return cat({output.flatten(), last.first.flatten(), last.second.flatten()});
}

Tensor gru(nn::GRU& module, const Tensor& x, In in) {
  const auto [output, last] = module(x, in[0]);
  return cat({output.flatten(), last.flatten()});
}

Runners sequence_layers() {
  const nn::RecurrentOptions deep{.num_layers = 2, .batch_first = true, .bidirectional = true};
  const nn::MultiheadAttention heads(2, 2, {.bias = false, .batch_first = true});
  const nn::TransformerEncoderLayer block(4, 1,
                                          {.dim_feedforward = 2,
                                           .dropout = 0,
                                           .activation = nn::Activation::gelu,
                                           .layer_norm_eps = 0.01,
                                           .batch_first = true,
                                           .norm_first = true,
                                           .bias = false});
  const auto own = [](auto& module, const Tensor& x, In) { return module(x, x, x); };
  const auto cross = [](auto& module, const Tensor& x, In in) { return module(x, in[0], in[1], {in[2], in[3]}); };
  const auto weights = [](auto& module, const Tensor& x, In in) { return module.weights(x, in[0]); };
  const auto causal = [](auto& module, const Tensor& x, In in) {
    return module(x, {.key_padding_mask = in[0], .is_causal = true});
  };
  return {
      {"LSTM", layer(nn::LSTM(3, 2), lstm)},
      {"LSTM_deep", layer(nn::LSTM(2, 1, deep), lstm)},
      {"LSTM_no_bias", layer(nn::LSTM(1, 2, {.bias = false}), lstm)},
      {"GRU", layer(nn::GRU(3, 2), gru)},
      {"GRU_deep", layer(nn::GRU(2, 1, deep), gru)},
      {"GRU_no_bias", layer(nn::GRU(1, 2, {.bias = false}), gru)},
      {"MultiheadAttention", layer(nn::MultiheadAttention(4, 2), own)},
      {"MultiheadAttention_cross", layer(heads, cross)},
      {"MultiheadAttention_weights", layer(heads, weights)},
      {"TransformerEncoderLayer", layer(nn::TransformerEncoderLayer(4, 2, {.dim_feedforward = 3, .dropout = 0}))},
      {"TransformerEncoderLayer_causal", layer(block, causal)},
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

StateDict rmsprop(In in) {
  using Options = optim::RMSpropOptions;
  return take_steps<optim::RMSprop>(
      in, in.arguments.empty() ? Options{}
                               : Options{in.real(0), in.real(1), in.real(2), in.real(3), in.real(4), in.flag(5)});
}

StateDict adadelta(In in) {
  using Options = optim::AdadeltaOptions;
  return take_steps<optim::Adadelta>(
      in, in.arguments.empty() ? Options{} : Options{in.real(0), in.real(1), in.real(2), in.real(3)});
}

template <class Optimizer>
StateDict in_groups(In in) {
  std::vector<Tensor> rows{in[0][0].clone(), in[0][1].clone(), in[0][2].clone()};
  for (Tensor& row : rows) row.requires_grad_();
  Optimizer optimizer({rows[0]}, {.lr = in.real(0), .weight_decay = in.real(1)});
  optimizer.add_param_group({rows[1]}, {.lr = in.real(2)});
  optimizer.add_param_group({rows[2]}, {.weight_decay = in.real(3)});
  for (std::int64_t step = 0; step < in[1].size(0); ++step) {
    optimizer.set_lr(optim::step_lr(in.real(0), step, in.whole(4), in.real(5)));
    for (int row = 0; row < 3; ++row) rows[row].set_grad(in[1][step][row].clone());
    optimizer.step();
  }
  return {{"y", stack(rows)}};
}

}  // namespace

Runners module_runners() {
  const nn::Sequential block(nn::Conv2d(1, 2, 2, {.bias = false}), nn::BatchNorm2d(2), nn::Tanh());
  Runners all{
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
      {"ConvTranspose2d",
       layer(nn::ConvTranspose2d(2, 4, {2, 3}, {.stride = 2, .padding = 1, .output_padding = 1, .groups = 2}))},
      {"Conv1d", layer(nn::Conv1d(2, 4, 3, {.stride = 2, .padding = 1, .groups = 2}))},
      {"Conv1d_circular", layer(nn::Conv1d(1, 2, 3, {.padding = 2, .bias = false, .padding_mode = PadMode::circular}))},
      {"Conv2d_reflect", layer(nn::Conv2d(1, 2, 3, {.padding = {1, 2}, .padding_mode = PadMode::reflect}))},
      {"ReflectionPad2d", layer(nn::ReflectionPad2d({2, 0, 1, 1}))},
      {"GroupNorm", layer(nn::GroupNorm(2, 4))},
      {"RMSNorm", layer(nn::RMSNorm(3))},
      {"RMSNorm_eps", layer(nn::RMSNorm(3, {.eps = 0.5}))},
      {"Embedding_padded", layer(nn::Embedding(3, 2, {.padding_idx = -2}))},
      {"Dropout2d", layer(nn::Dropout2d(1.0))},
      {"MaxPool1d", layer(nn::MaxPool1d(2))},
      {"AvgPool1d", layer(nn::AvgPool1d(2, {.ceil_mode = true}))},
      {"MaxPool2d_ceil", layer(nn::MaxPool2d(2, {.ceil_mode = true}))},
      {"AdaptiveAvgPool2d", layer(nn::AdaptiveAvgPool2d({1, 2}))},
      {"Upsample", layer(nn::Upsample({.scale_factor = 2}))},
      {"Upsample_bilinear", layer(nn::Upsample({.size = {3, 4}, .mode = Interpolation::bilinear}))},
      {"Softmax", layer(nn::Softmax(0))},
      {"SiLU", layer(nn::SiLU())},
      {"LeakyReLU", layer(nn::LeakyReLU())},
      {"Identity", layer(nn::Identity())},
      {"SGD", sgd},
      {"Adam", adam<optim::Adam, optim::AdamOptions>},
      {"AdamW", adam<optim::AdamW, optim::AdamWOptions>},
      {"RMSprop", rmsprop},
      {"Adadelta", adadelta},
      {"SGD_groups", in_groups<optim::SGD>},
      {"Adam_groups", in_groups<optim::Adam>},
      {"AdamW_groups", in_groups<optim::AdamW>},
      {"RMSprop_groups", in_groups<optim::RMSprop>},
      {"Adadelta_groups", in_groups<optim::Adadelta>},
  };
  all.merge(sequence_layers());
  return all;
}

}  // namespace shoal::golden
