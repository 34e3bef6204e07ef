// Convolution and pooling. Shapes are NCHW (or CHW for one image), whatever the layout in memory.
#pragma once

#include <cstdint>

#include "../engine/tensor.h"

namespace shoal {

// 3 or {3, 5}.
struct Size2d {
  Size2d(std::int64_t both) : height(both), width(both) {}
  Size2d(std::int64_t rows, std::int64_t columns) : height(rows), width(columns) {}
  std::int64_t height, width;
};

// Padding is with zeros, on both sides.
struct Conv2dOptions {
  Size2d stride = 1;
  Size2d padding = 0;
  Size2d dilation = 1;
  std::int64_t groups = 1;
  bool bias = true;  // read by nn::Conv2d only
};

// The padding may be up to half of the kernel.
struct Pool2dOptions {
  Size2d stride = 0;  // 0: the kernel's size
  Size2d padding = 0;
};

// The weight is [out, in / groups, height, width].
Tensor conv2d(const Tensor& input, const Tensor& weight, const Tensor& bias = {}, Conv2dOptions options = {});
// NaN wins, and the first of equals gets the gradient.
Tensor max_pool2d(const Tensor& input, Size2d kernel, Pool2dOptions options = {});
// Padding counts as zeros.
Tensor avg_pool2d(const Tensor& input, Size2d kernel, Pool2dOptions options = {});

}  // namespace shoal
