#include "nn/layers.h"

#include <cmath>

#include "engine/require.h"
#include "engine/runtime/task_context.h"
#include "nn/init.h"
#include "ops/create.h"
#include "ops/index.h"
#include "ops/matmul.h"
#include "ops/normalize.h"

namespace shoal {

using detail::require;

detail::BatchNorm::BatchNorm(std::int64_t features, nn::NormOptions options, bool images)
    : weight(ones({features})),
      bias(zeros({features})),
      running_mean(zeros({features})),
      running_var(ones({features})),
      num_batches_tracked(full({}, 0)),
      options_(options),
      images_(images) {}

Tensor detail::BatchNorm::forward(const Tensor& x) {
  require(images_ ? x.dim() == 4 : x.dim() == 2 || x.dim() == 3,
          "BatchNorm{}d: the input has shape {}, but must be {}.", images_ ? 2 : 1, x.shape(),
          images_ ? "[N, C, H, W]" : "[N, C] or [N, C, L]");
  Tensor y = batch_norm(x, running_mean, running_var, weight, bias, {training(), options_.momentum, options_.eps});
  if (training() && !task_context().replaying) num_batches_tracked += 1;
  return y;
}

namespace nn {
namespace {

Parameter scaled_to(std::int64_t fan_in, const Shape& shape) {
  const double bound = fan_in > 0 ? 1 / std::sqrt(static_cast<double>(fan_in)) : 0;
  const Tensor values = zeros(shape);
  init::uniform_(values, -bound, bound);
  return values;
}

}  // namespace

Linear::Linear(std::int64_t in, std::int64_t out, LinearOptions options)
    : weight(scaled_to(in, {out, in})), bias(options.bias ? scaled_to(in, {out}) : Parameter()) {}

Conv2d::Conv2d(std::int64_t in, std::int64_t out, Size2d kernel, Conv2dOptions options) : options_(options) {
  require(in > 0 && out > 0 && options.groups > 0 && in % options.groups == 0 && out % options.groups == 0,
          "Conv2d: the {} input and {} output channels must be positive multiples of the {} groups.", in, out,
          options.groups);
  const std::int64_t fan_in = in / options.groups * kernel.height * kernel.width;
  weight = scaled_to(fan_in, {out, in / options.groups, kernel.height, kernel.width});
  if (options.bias) bias = scaled_to(fan_in, {out});
}

LayerNorm::LayerNorm(std::int64_t features, NormOptions options)
    : weight(ones({features})), bias(zeros({features})), eps_(options.eps) {}

Embedding::Embedding(std::int64_t count, std::int64_t features) : weight(randn({count, features})) {}

Dropout::Dropout(double p) : p_(p) {
  require(p >= 0 && p <= 1, "Dropout: the probability is {}, but must be from 0 to 1.", p);
}

Tensor Linear::forward(const Tensor& x) { return linear(x, weight, bias); }
Tensor Conv2d::forward(const Tensor& x) { return conv2d(x, weight, bias, options_); }
Tensor LayerNorm::forward(const Tensor& x) { return layer_norm(x, weight, bias, eps_); }
Tensor Embedding::forward(const Tensor& x) { return embedding(x, weight); }
Tensor Dropout::forward(const Tensor& x) { return dropout(x, p_, training()); }
Tensor MaxPool2d::forward(const Tensor& x) { return max_pool2d(x, kernel_, options_); }
Tensor AvgPool2d::forward(const Tensor& x) { return avg_pool2d(x, kernel_, options_); }
Tensor GELU::forward(const Tensor& x) { return gelu(x, form_); }
Tensor ReLU::forward(const Tensor& x) { return relu(x); }
Tensor Tanh::forward(const Tensor& x) { return tanh(x); }
Tensor Sigmoid::forward(const Tensor& x) { return sigmoid(x); }
Tensor Flatten::forward(const Tensor& x) { return x.flatten(1); }

}  // namespace nn
}  // namespace shoal
