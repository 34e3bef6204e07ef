// The standard layers, with PyTorch's defaults, initial weights and state-dict names.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <utility>

#include "../ops/conv.h"
#include "../ops/math.h"
#include "../ops/resize.h"
#include "module.h"

namespace shoal::nn {

#define SHOAL_LAYER(...)                                    \
  Tensor forward(const Tensor& x);                          \
  Tensor operator()(const Tensor& x) { return forward(x); } \
  SHOAL_MODULE(__VA_ARGS__)

// Without a bias, Linear's `bias` is undefined.
struct LinearOptions {
  bool bias = true;
};

// `eps` is added to the variance.
struct NormOptions {
  double eps = 1e-5;
  double momentum = 0.1;  // read by BatchNorm only
};

// Without `eps`, the gap between 1 and the next number of the input's dtype.
struct RMSNormOptions {
  std::optional<double> eps{};
};

// The row `padding_idx` starts as zeros and gets no gradient. A negative one counts from the end.
struct EmbeddingOptions {
  std::optional<std::int64_t> padding_idx{};
};

// linear(x, weight, bias)
struct Linear : Module {
  Linear(std::int64_t in, std::int64_t out, LinearOptions options = {});
  Parameter weight, bias;
  SHOAL_LAYER(weight, bias)
};

// conv2d(x, weight, bias, options)
struct Conv2d : Module {
  Conv2d(std::int64_t in, std::int64_t out, Size2d kernel, Conv2dOptions options = {});
  Parameter weight, bias;
  SHOAL_LAYER(weight, bias)

 private:
  Conv2dOptions options_;
};

// conv1d(x, weight, bias, options)
struct Conv1d : Module {
  Conv1d(std::int64_t in, std::int64_t out, std::int64_t kernel, Conv1dOptions options = {});
  Parameter weight, bias;
  SHOAL_LAYER(weight, bias)

 private:
  Conv1dOptions options_;
};

// conv_transpose2d(x, weight, bias, options)
struct ConvTranspose2d : Module {
  ConvTranspose2d(std::int64_t in, std::int64_t out, Size2d kernel, ConvTranspose2dOptions options = {});
  Parameter weight, bias;
  SHOAL_LAYER(weight, bias)

 private:
  ConvTranspose2dOptions options_;
};

}  // namespace shoal::nn

namespace shoal::detail {

// What the two BatchNorm layers share.
struct BatchNorm : nn::Module {
  nn::Parameter weight, bias;
  Tensor running_mean, running_var, num_batches_tracked;
  SHOAL_LAYER(weight, bias, running_mean, running_var, num_batches_tracked)

 protected:
  BatchNorm(std::int64_t features, nn::NormOptions options, bool images);

 private:
  nn::NormOptions options_;
  bool images_;
};

// A layer that has no tensors, and does the same in training and in evaluation.
struct Stateless : nn::Module {
  SHOAL_LAYER()

 protected:
  explicit Stateless(std::function<Tensor(const Tensor&)> op) : op_(std::move(op)) {}

 private:
  std::function<Tensor(const Tensor&)> op_;
};

}  // namespace shoal::detail

namespace shoal::nn {

// batch_norm of [N, C] or [N, C, L], with weight, bias, running_mean, running_var and num_batches_tracked.
struct BatchNorm1d : detail::BatchNorm {
  explicit BatchNorm1d(std::int64_t features, NormOptions options = {}) : BatchNorm(features, options, false) {}
};

// The same of [N, C, H, W].
struct BatchNorm2d : detail::BatchNorm {
  explicit BatchNorm2d(std::int64_t features, NormOptions options = {}) : BatchNorm(features, options, true) {}
};

// layer_norm(x, weight, bias, eps)
struct LayerNorm : Module {
  explicit LayerNorm(std::int64_t features, NormOptions options = {});
  Parameter weight, bias;
  SHOAL_LAYER(weight, bias)

 private:
  double eps_;
};

// group_norm(x, groups, weight, bias, eps)
struct GroupNorm : Module {
  GroupNorm(std::int64_t groups, std::int64_t channels, NormOptions options = {});
  Parameter weight, bias;
  SHOAL_LAYER(weight, bias)

 private:
  std::int64_t groups_;
  double eps_;
};

// rms_norm(x, weight, eps)
struct RMSNorm : Module {
  explicit RMSNorm(std::int64_t features, RMSNormOptions options = {});
  Parameter weight;
  SHOAL_LAYER(weight)

 private:
  RMSNormOptions options_;
};

// embedding(x, weight, padding_idx)
struct Embedding : Module {
  Embedding(std::int64_t count, std::int64_t features, EmbeddingOptions options = {});
  Parameter weight;
  SHOAL_LAYER(weight)

 private:
  EmbeddingOptions options_;
};

// dropout(x, p, training())
struct Dropout : Module {
  explicit Dropout(double p = 0.5);
  SHOAL_LAYER()

 private:
  double p_;
};

// dropout2d(x, p, training())
struct Dropout2d : Module {
  explicit Dropout2d(double p = 0.5);
  SHOAL_LAYER()

 private:
  double p_;
};

// max_pool1d(x, kernel, options)
struct MaxPool1d : detail::Stateless {
  explicit MaxPool1d(std::int64_t kernel, Pool1dOptions options = {});
};

// avg_pool1d(x, kernel, options)
struct AvgPool1d : detail::Stateless {
  explicit AvgPool1d(std::int64_t kernel, Pool1dOptions options = {});
};

// max_pool2d(x, kernel, options)
struct MaxPool2d : detail::Stateless {
  explicit MaxPool2d(Size2d kernel, Pool2dOptions options = {});
};

// avg_pool2d(x, kernel, options)
struct AvgPool2d : detail::Stateless {
  explicit AvgPool2d(Size2d kernel, Pool2dOptions options = {});
};

// adaptive_avg_pool2d(x, size)
struct AdaptiveAvgPool2d : detail::Stateless {
  explicit AdaptiveAvgPool2d(Size2d size);
};

// interpolate(x, options)
struct Upsample : detail::Stateless {
  explicit Upsample(InterpolateOptions options);
};

// pad(x, {left, right, top, bottom}, PadMode::reflect)
struct ReflectionPad2d : detail::Stateless {
  explicit ReflectionPad2d(std::int64_t each_side);
  explicit ReflectionPad2d(const Shape& left_right_top_bottom);
};

// gelu(x, form)
struct GELU : detail::Stateless {
  GELU() : GELU(Gelu::exact) {}
  explicit GELU(Gelu form);
};

// relu(x)
struct ReLU : detail::Stateless {
  ReLU();
};

// leaky_relu(x, negative_slope)
struct LeakyReLU : detail::Stateless {
  LeakyReLU() : LeakyReLU(0.01) {}
  explicit LeakyReLU(double negative_slope);
};

// silu(x)
struct SiLU : detail::Stateless {
  SiLU();
};

// tanh(x)
struct Tanh : detail::Stateless {
  Tanh();
};

// sigmoid(x)
struct Sigmoid : detail::Stateless {
  Sigmoid();
};

// softmax(x, dim)
struct Softmax : detail::Stateless {
  explicit Softmax(int dim);
};

// x.flatten(1)
struct Flatten : detail::Stateless {
  Flatten();
};

// x itself
struct Identity : detail::Stateless {
  Identity();
};

#undef SHOAL_LAYER

}  // namespace shoal::nn
