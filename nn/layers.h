// The standard layers, with PyTorch's defaults, initial weights and state-dict names.
#pragma once

#include <cstdint>

#include "../ops/conv.h"
#include "../ops/math.h"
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

// embedding(x, weight)
struct Embedding : Module {
  Embedding(std::int64_t count, std::int64_t features);
  Parameter weight;
  SHOAL_LAYER(weight)
};

// dropout(x, p, training())
struct Dropout : Module {
  explicit Dropout(double p = 0.5);
  SHOAL_LAYER()

 private:
  double p_;
};

// max_pool2d(x, kernel, options)
struct MaxPool2d : Module {
  explicit MaxPool2d(Size2d kernel, Pool2dOptions options = {}) : kernel_(kernel), options_(options) {}
  SHOAL_LAYER()

 private:
  Size2d kernel_;
  Pool2dOptions options_;
};

// avg_pool2d(x, kernel, options)
struct AvgPool2d : Module {
  explicit AvgPool2d(Size2d kernel, Pool2dOptions options = {}) : kernel_(kernel), options_(options) {}
  SHOAL_LAYER()

 private:
  Size2d kernel_;
  Pool2dOptions options_;
};

// gelu(x, form)
struct GELU : Module {
  GELU() = default;
  explicit GELU(Gelu form) : form_(form) {}
  SHOAL_LAYER()

 private:
  Gelu form_ = Gelu::exact;
};

// relu(x)
struct ReLU : Module {
  SHOAL_LAYER()
};

// tanh(x)
struct Tanh : Module {
  SHOAL_LAYER()
};

// sigmoid(x)
struct Sigmoid : Module {
  SHOAL_LAYER()
};

// x.flatten(1)
struct Flatten : Module {
  SHOAL_LAYER()
};

#undef SHOAL_LAYER

}  // namespace shoal::nn
