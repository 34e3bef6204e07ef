#include "nn/layers.h"

#include <cmath>
#include <limits>

#include "engine/require.h"
#include "nn/init.h"
#include "ops/create.h"
#include "ops/group_norm.h"
#include "ops/index.h"
#include "ops/matmul.h"
#include "ops/norm_layers.h"
#include "ops/normalize.h"
#include "ops/reduce.h"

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
  return counted_batch_norm(x, running_mean, running_var, weight, bias, num_batches_tracked,
                            {training(), options_.momentum, options_.eps});
}

Tensor detail::Stateless::forward(const Tensor& x) { return op_(x); }

namespace nn {
namespace {

Parameter scaled_to(std::int64_t fan_in, const Shape& shape) {
  const double bound = fan_in > 0 ? 1 / std::sqrt(static_cast<double>(fan_in)) : 0;
  const Tensor values = zeros(shape);
  init::uniform_(values, -bound, bound);
  return values;
}

// Gives a convolution its weight and its bias.
template <class Layer, class Options>
void start_convolution(const char* name, Layer& layer, std::int64_t in, std::int64_t out, const Shape& kernel,
                       const Options& options) {
  require(in > 0 && out > 0 && options.groups > 0 && in % options.groups == 0 && out % options.groups == 0,
          "{}: the {} input and {} output channels must be positive multiples of the {} groups.", name, in, out,
          options.groups);
  Shape shape =
      std::same_as<Layer, ConvTranspose2d> ? Shape{in, out / options.groups} : Shape{out, in / options.groups};
  std::int64_t fan_in = shape[1];
  for (const std::int64_t size : kernel) {
    shape.push_back(size);
    fan_in *= size;
  }
  layer.weight = scaled_to(fan_in, shape);
  if (options.bias) layer.bias = scaled_to(fan_in, {out});
}

double probability(const char* name, double p) {
  require(p >= 0 && p <= 1, "{}: the probability is {}, but must be from 0 to 1.", name, p);
  return p;
}

}  // namespace

Linear::Linear(std::int64_t in, std::int64_t out, LinearOptions options)
    : weight(scaled_to(in, {out, in})), bias(options.bias ? scaled_to(in, {out}) : Parameter()) {}

Conv1d::Conv1d(std::int64_t in, std::int64_t out, std::int64_t kernel, Conv1dOptions options) : options_(options) {
  start_convolution("Conv1d", *this, in, out, {kernel}, options);
}

Conv2d::Conv2d(std::int64_t in, std::int64_t out, Size2d kernel, Conv2dOptions options) : options_(options) {
  start_convolution("Conv2d", *this, in, out, {kernel.height, kernel.width}, options);
}

ConvTranspose2d::ConvTranspose2d(std::int64_t in, std::int64_t out, Size2d kernel, ConvTranspose2dOptions options)
    : options_(options) {
  start_convolution("ConvTranspose2d", *this, in, out, {kernel.height, kernel.width}, options);
}

LayerNorm::LayerNorm(std::int64_t features, NormOptions options)
    : weight(ones({features})), bias(zeros({features})), eps_(options.eps) {}

GroupNorm::GroupNorm(std::int64_t groups, std::int64_t channels, NormOptions options)
    : weight(ones({channels})), bias(zeros({channels})), groups_(groups), eps_(options.eps) {
  require(groups > 0 && channels % groups == 0,
          "GroupNorm: {} channels cannot form {} equal groups. The number of groups comes first.", channels, groups);
}

RMSNorm::RMSNorm(std::int64_t features, RMSNormOptions options) : weight(ones({features})), options_(options) {}

Embedding::Embedding(std::int64_t count, std::int64_t features, EmbeddingOptions options)
    : weight(randn({count, features})), options_(options) {
  if (!options_.padding_idx) return;
  std::int64_t& row = *options_.padding_idx;
  require(row >= -count && row < count, "Embedding: padding_idx is {}, but there are {} rows.", row, count);
  if (row < 0) row += count;
  init::constant_(weight.detach()[row], 0);
}

Dropout::Dropout(double p) : p_(probability("Dropout", p)) {}
Dropout2d::Dropout2d(double p) : p_(probability("Dropout2d", p)) {}

Tensor Linear::forward(const Tensor& x) { return linear(x, weight, bias); }
Tensor Conv1d::forward(const Tensor& x) { return conv1d(x, weight, bias, options_); }
Tensor Conv2d::forward(const Tensor& x) { return conv2d(x, weight, bias, options_); }
Tensor ConvTranspose2d::forward(const Tensor& x) { return conv_transpose2d(x, weight, bias, options_); }
Tensor LayerNorm::forward(const Tensor& x) { return layer_norm(x, weight, bias, eps_); }
Tensor GroupNorm::forward(const Tensor& x) { return group_norm(x, groups_, weight, bias, eps_); }
Tensor Embedding::forward(const Tensor& x) { return embedding(x, weight, options_.padding_idx); }
Tensor Dropout::forward(const Tensor& x) { return dropout(x, p_, training()); }
Tensor Dropout2d::forward(const Tensor& x) { return dropout2d(x, p_, training()); }

Tensor RMSNorm::forward(const Tensor& x) {
  const double gap =
      x.dtype() == DType::float64 ? std::numeric_limits<double>::epsilon() : std::numeric_limits<float>::epsilon();
  return rms_norm(x, weight, options_.eps.value_or(gap));
}

MaxPool1d::MaxPool1d(std::int64_t kernel, Pool1dOptions options)
    : Stateless([=](const Tensor& x) { return max_pool1d(x, kernel, options); }) {}
AvgPool1d::AvgPool1d(std::int64_t kernel, Pool1dOptions options)
    : Stateless([=](const Tensor& x) { return avg_pool1d(x, kernel, options); }) {}
MaxPool2d::MaxPool2d(Size2d kernel, Pool2dOptions options)
    : Stateless([=](const Tensor& x) { return max_pool2d(x, kernel, options); }) {}
AvgPool2d::AvgPool2d(Size2d kernel, Pool2dOptions options)
    : Stateless([=](const Tensor& x) { return avg_pool2d(x, kernel, options); }) {}
AdaptiveAvgPool2d::AdaptiveAvgPool2d(Size2d size)
    : Stateless([=](const Tensor& x) { return adaptive_avg_pool2d(x, size); }) {}
Upsample::Upsample(InterpolateOptions options) : Stateless([=](const Tensor& x) { return interpolate(x, options); }) {}

ReflectionPad2d::ReflectionPad2d(std::int64_t each_side)
    : ReflectionPad2d(Shape{each_side, each_side, each_side, each_side}) {}
ReflectionPad2d::ReflectionPad2d(const Shape& left_right_top_bottom)
    : Stateless([=](const Tensor& x) { return pad(x, left_right_top_bottom, PadMode::reflect); }) {
  require(left_right_top_bottom.size() == 4,
          "ReflectionPad2d: the padding is {}, but must be one number, or four: left, right, top and bottom.",
          left_right_top_bottom);
}

GELU::GELU(Gelu form) : Stateless([=](const Tensor& x) { return gelu(x, form); }) {}
ReLU::ReLU() : Stateless([](const Tensor& x) { return relu(x); }) {}
LeakyReLU::LeakyReLU(double negative_slope)
    : Stateless([=](const Tensor& x) { return leaky_relu(x, negative_slope); }) {}
SiLU::SiLU() : Stateless([](const Tensor& x) { return silu(x); }) {}
Tanh::Tanh() : Stateless([](const Tensor& x) { return tanh(x); }) {}
Sigmoid::Sigmoid() : Stateless([](const Tensor& x) { return sigmoid(x); }) {}
Softmax::Softmax(int dim) : Stateless([=](const Tensor& x) { return softmax(x, dim); }) {}
Flatten::Flatten() : Stateless([](const Tensor& x) { return x.flatten(1); }) {}
Identity::Identity() : Stateless([](const Tensor& x) { return x; }) {}

}  // namespace nn
}  // namespace shoal
