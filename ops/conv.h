// Convolution and pooling. Shapes are NCHW (or CHW for one image), whatever the layout in memory.
#pragma once

#include <cstdint>

#include "../engine/tensor.h"
#include "index.h"

namespace shoal {

// 3 or {3, 5}.
struct Size2d {
  Size2d(std::int64_t both) : height(both), width(both) {}
  Size2d(std::int64_t rows, std::int64_t columns) : height(rows), width(columns) {}
  std::int64_t height, width;
};

// Padding is on both sides.
struct Conv2dOptions {
  Size2d stride = 1;
  Size2d padding = 0;
  Size2d dilation = 1;
  std::int64_t groups = 1;
  bool bias = true;  // read by nn::Conv2d only
  PadMode padding_mode = PadMode::zeros;
};

// The padding may be up to half of the kernel.
struct Pool2dOptions {
  Size2d stride = 0;  // 0: the kernel's size
  Size2d padding = 0;
  bool ceil_mode = false;  // keep a last window that reaches beyond the edge
};

// The weight is [out, in / groups, height, width].
Tensor conv2d(const Tensor& input, const Tensor& weight, const Tensor& bias = {}, Conv2dOptions options = {});
// NaN wins, and the first of equals gets the gradient.
Tensor max_pool2d(const Tensor& input, Size2d kernel, Pool2dOptions options = {});
// Padding counts as zeros.
Tensor avg_pool2d(const Tensor& input, Size2d kernel, Pool2dOptions options = {});

// `output_padding` adds rows and columns at the end, to choose among the sizes that a stride makes equal.
struct ConvTranspose2dOptions {
  Size2d stride = 1, padding = 0, output_padding = 0, dilation = 1;
  std::int64_t groups = 1;
  bool bias = true;  // read by nn::ConvTranspose2d only
};

struct Conv1dOptions {
  std::int64_t stride = 1, padding = 0, dilation = 1, groups = 1;
  bool bias = true;  // read by nn::Conv1d only
  PadMode padding_mode = PadMode::zeros;
};

struct Pool1dOptions {
  std::int64_t stride = 0, padding = 0;
  bool ceil_mode = false;
};

// Templates, so that a program's own functions of these names win.

// The gradient of conv2d by its input. The weight is [in, out / groups, height, width].
template <class = void>
Tensor conv_transpose2d(const Tensor& input, const Tensor& weight, const Tensor& bias = {},
                        ConvTranspose2dOptions options = {});
// For [batch, channels, length], or one [channels, length].
template <class = void>
Tensor conv1d(const Tensor& input, const Tensor& weight, const Tensor& bias = {}, Conv1dOptions options = {});
template <class = void>
Tensor max_pool1d(const Tensor& input, std::int64_t kernel, Pool1dOptions options = {});
template <class = void>
Tensor avg_pool1d(const Tensor& input, std::int64_t kernel, Pool1dOptions options = {});

// Lays out the convolution weights among these parameters as a GPU reads them, which spares a step their transposes.
// Shapes and values stay, but view() may no longer fit. It changes only tensors of four dimensions on a GPU.
template <class = void>
void channels_last_(const std::vector<Tensor>& parameters);

}  // namespace shoal
