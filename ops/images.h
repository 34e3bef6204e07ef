// What convolution and pooling share. Images go to the kernels as NHWC and come back so: convolution, ReLU and pooling
// then chain with no reorder.
#pragma once

#include "ops/op.h"

namespace shoal::detail {

inline Tensor as_image(const Tensor& x) { return with_strides(x, channels_last(x.shape())); }

inline Tensor empty_image(const Shape& shape, DType dtype, Device device) {
  return empty(shape, channels_last(shape), dtype, device);
}

// A new image that `kernel` fills, unless there is nothing to fill.
template <class Kernel>
Tensor computed_image(const Shape& shape, const Tensor& like, const Kernel& kernel) {
  Tensor out = empty_image(shape, like.dtype(), like.device());
  if (out.numel() != 0) kernel(kernels(like.device()), out);
  return out;
}

inline void require_image(const Op& op, const Tensor& x) {
  op.require(x.dim() == 4, "the input has shape {}, but must be [batch, channels, height, width].", x.shape());
  op.require(x.size(1) > 0 && x.size(2) > 0 && x.size(3) > 0, "of the input {}, only the batch may be empty.",
             x.shape());
}

inline Shape output_shape(const Op& op, const Tensor& x, std::int64_t channels, const Window& w,
                          bool ceil_mode = false) {
  op.require(std::min({w.height, w.width, w.stride_y, w.stride_x, w.dilation_y, w.dilation_x}) > 0 &&
                 std::min(w.pad_y, w.pad_x) >= 0,
             "the kernel {}, stride {} and dilation {} must be positive, and the padding {} not negative.",
             Shape{w.height, w.width}, Shape{w.stride_y, w.stride_x}, Shape{w.dilation_y, w.dilation_x},
             Shape{w.pad_y, w.pad_x});
  // Beyond this a window is all padding: it would overflow the libraries' sizes, or take for ever.
  constexpr std::int64_t margin = 1 << 16;
  op.require(std::max({w.height, w.stride_y, w.dilation_y, w.pad_y}) - margin <= x.size(2) &&
                 std::max({w.width, w.stride_x, w.dilation_x, w.pad_x}) - margin <= x.size(3),
             "the kernel {}, stride {}, dilation {} and padding {} may exceed the sides of the input {} by at most {}.",
             Shape{w.height, w.width}, Shape{w.stride_y, w.stride_x}, Shape{w.dilation_y, w.dilation_x},
             Shape{w.pad_y, w.pad_x}, x.shape(), margin);
  const Shape reach{(w.height - 1) * w.dilation_y + 1, (w.width - 1) * w.dilation_x + 1};
  const Shape padded{x.size(2) + 2 * w.pad_y, x.size(3) + 2 * w.pad_x};
  const Shape slack = ceil_mode ? Shape{w.stride_y - 1, w.stride_x - 1} : Shape{0, 0};
  op.require(reach[0] <= padded[0] + slack[0] && reach[1] <= padded[1] + slack[1],
             "the kernel covers {}, but the input {} is only {} with its padding. Pad more, or use a smaller kernel.",
             reach, x.shape(), padded);
  const auto windows = [&](int side, std::int64_t stride, std::int64_t padding) {
    const std::int64_t steps = (padded[side] + slack[side] - reach[side]) / stride;
    return ceil_mode && steps * stride >= padded[side] - padding ? steps : steps + 1;  // none starts beyond the image
  };
  return {x.size(0), channels, windows(0, w.stride_y, w.pad_y), windows(1, w.stride_x, w.pad_x)};
}

// function(x as an image of one row), for an op on [batch, channels, length] or [channels, length].
template <class Function>
Tensor as_one_row(const char* name, const Tensor& x, double least_length, const Function& function) {
  require(x.dim() == 2 || x.dim() == 3, "{}: the input has shape {}, but must be [batch, channels, length].", name,
          x.shape());
  require(static_cast<double>(x.size(-1)) >= least_length,
          "{}: the input {} is too short: the kernel needs a length of {}. Pad more, or use a smaller kernel.", name,
          x.shape(), least_length);
  Op(name, x).require_floating({x});
  return function(x.unsqueeze(-2)).squeeze(-2);
}

}  // namespace shoal::detail
