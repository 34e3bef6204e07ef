// The CPU's float32 kernels that are faster than the portable ones. ops/kernels.h describes the arguments.
#pragma once

#include <cstdint>

#include "ops/kernels.h"

namespace shoal::detail::cpu {

// A matrix, or a batch of them. Strides count elements.
struct Matrix {
  const float* first;
  std::int64_t batch_stride, row_stride, column_stride;
  Matrix transposed() const { return {first, batch_stride, column_stride, row_stride}; }
};

// out = a b + bias, `batch` times. `out` is row-major.
struct Product {
  float* out;
  Matrix a, b;
  const float* bias;
  std::int64_t batch, rows, columns, depth;
};

// Our own products, for the shapes on which a library spends more time preparing than multiplying.
void small_product(const Product& product);
// For one row or one column, and no batch.
void vector_product(const Product& product);
// For a large matrix that meets a few dozen rows, as a layer's weights meet a micro-batch.
bool suits_thin_product(const Product& product);
void thin_product(const Product& product, Device device);
// out += a b, if `out` is the large one. False if it is not.
bool add_thin_product(const Product& product, Device device);

// `places` is uint8 or undefined, and there are at least 8 channels.
void max_pool2d(const Tensor& out, const Tensor& places, const Tensor& x, const Window& window);
void avg_pool2d(const Tensor& out, const Tensor& x, const Window& window);
// With no places, the gradient of an average.
void pool2d_grad(const Tensor& out, const Tensor& grad, const Tensor& places, const Window& window);

namespace winograd {
// Whether it takes this convolution, and saves time on it. `output` may be the output's gradient.
bool suits(const Tensor& output, const Tensor& weight, const Window& window);
void conv2d(const Tensor& out, const Tensor& x, const Tensor& weight, const Tensor& bias, const Window& window);
void conv2d_input_grad(const Tensor& out, const Tensor& grad, const Tensor& weight, const Window& window);
void conv2d_weight_grad(const Tensor& out, const Tensor& grad, const Tensor& x, const Window& window);
}  // namespace winograd

namespace onednn {
// False once exit() may have destroyed a part of the library.
bool usable();
void product(const Product& product, Device device);
void conv2d(const Tensor& out, const Tensor& x, const Tensor& weight, const Tensor& bias, const Window& window);
void conv2d_input_grad(const Tensor& out, const Tensor& grad, const Tensor& weight, const Window& window);
void conv2d_weight_grad(const Tensor& out, const Tensor& grad, const Tensor& x, const Window& window);
}  // namespace onednn

// Kernels::sort.
void sort(const Tensor& out, const Tensor& x, bool descending);

}  // namespace shoal::detail::cpu
