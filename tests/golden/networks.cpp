// shoal's side of the cases in networks.py.
#include "tests/golden/golden.h"

namespace shoal::golden {
namespace {

Reduction reduction(In in) { return static_cast<Reduction>(in.whole(0)); }
LossOptions loss(In in) { return {reduction(in), in[2], in[3]}; }
CrossEntropyOptions classes(In in) { return {reduction(in), in.whole(1), in[2], in.has(2) ? in.real(2) : 0}; }
Conv1dOptions conv_1d(In in) { return {in.whole(0), in.whole(1), in.whole(2), in.whole(3)}; }
Conv2dOptions conv_2d(In in) { return {in.pair(0), in.pair(2), in.pair(4), in.whole(6)}; }
ConvTranspose2dOptions transposed(In in) { return {in.pair(0), in.pair(2), in.pair(4), in.pair(6), in.whole(8)}; }
Pool1dOptions pool_1d(In in) { return {in.whole(1), in.whole(2), in.flag(3)}; }
Pool2dOptions pool_2d(In in) { return {in.pair(2), in.pair(4), in.has(6) && in.flag(6)}; }

Tensor resized(In in) {
  InterpolateOptions options{.mode = static_cast<Interpolation>(in.whole(0)), .align_corners = in.flag(1)};
  if (in.has(3)) options.size = in.pair(2);
  if (!in.has(3)) options.scale_factor = in.real(2);
  return interpolate(in[0], options);
}

Tensor attention(In in) {
  return scaled_dot_product_attention(in[0], in[1], in[2],
                                      {.mask = in[3], .causal = in.flag(0), .scale = in.optional(1, &Given::real)});
}

Tensor running_statistics(In in) {
  batch_norm(in[0], in[1], in[2], {}, {}, {.training = true});
  return stack({in[1], in[2]});
}

Tensor clipped_gradients(In in) {
  std::vector<Tensor> parameters{zeros_like(in[0]), zeros_like(in[1]), zeros({1})};
  for (Tensor& parameter : parameters) parameter.requires_grad_();
  parameters[0].set_grad(in[0]);
  parameters[1].set_grad(in[1]);
  const double norm = optim::clip_grad_norm_(parameters, in.real(0));
  return cat({tensor({norm}), parameters[0].grad(), parameters[1].grad()});
}

}  // namespace

Ops network_ops() {
  return {
      {"matmul", [](In in) { return matmul(in[0], in[1]); }},
      {"linear", [](In in) { return linear(in[0], in[1], in[2]); }},
      {"conv1d", [](In in) { return conv1d(in[0], in[1], in[2], conv_1d(in)); }},
      {"conv2d", [](In in) { return conv2d(in[0], in[1], in[2], conv_2d(in)); }},
      {"conv_transpose2d", [](In in) { return conv_transpose2d(in[0], in[1], in[2], transposed(in)); }},
      {"max_pool1d", [](In in) { return max_pool1d(in[0], in.whole(0), pool_1d(in)); }},
      {"avg_pool1d", [](In in) { return avg_pool1d(in[0], in.whole(0), pool_1d(in)); }},
      {"max_pool2d", [](In in) { return max_pool2d(in[0], in.pair(0), pool_2d(in)); }},
      {"avg_pool2d", [](In in) { return avg_pool2d(in[0], in.pair(0), pool_2d(in)); }},
      {"adaptive_avg_pool2d", [](In in) { return adaptive_avg_pool2d(in[0], in.pair(0)); }},
      {"interpolate", resized},
      {"attention", attention},
      {"mse_loss", [](In in) { return mse_loss(in[0], in[1], loss(in)); }},
      {"l1_loss", [](In in) { return l1_loss(in[0], in[1], loss(in)); }},
      {"smooth_l1_loss", [](In in) { return smooth_l1_loss(in[0], in[1], loss(in)); }},
      {"binary_cross_entropy", [](In in) { return binary_cross_entropy(in[0], in[1], loss(in)); }},
      {"binary_cross_entropy_with_logits",
       [](In in) { return binary_cross_entropy_with_logits(in[0], in[1], loss(in)); }},
      {"cross_entropy", [](In in) { return cross_entropy(in[0], in[1], classes(in)); }},
      {"nll_loss", [](In in) { return nll_loss(in[0], in[1], classes(in)); }},
      {"kl_div",
       [](In in) {
         return kl_div(in[0], in[1], KlDivOptions{reduction(in), in.flag(1)});
       }},
      {"layer_norm", [](In in) { return layer_norm(in[0], in[1], in[2], in.real(0)); }},
      {"group_norm", [](In in) { return group_norm(in[0], in.whole(0), in[1], in[2], in.real(1)); }},
      {"rms_norm", [](In in) { return rms_norm(in[0], in[1], in.real(0)); }},
      {"batch_norm", [](In in) { return batch_norm(in[0], in[3], in[4], in[1], in[2], {.training = in.flag(0)}); }},
      {"running_statistics", running_statistics},
      {"dropout", [](In in) { return dropout(in[0], in.real(0), in.flag(1)); }},
      {"dropout2d", [](In in) { return dropout2d(in[0], in.real(0), in.flag(1)); }},
      {"clip_grad_norm", clipped_gradients},
  };
}

}  // namespace shoal::golden
