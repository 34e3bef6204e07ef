// Addressing NHWC images and the windows over them.
#pragma once

#include "ops/portable/portable.h"

namespace shoal::detail::SHOAL_BACKEND {

struct Pixel {
  int64_t n, y, x, c;
};

struct Image {
  explicit Image(In tensor) : channels(tensor.size(1)), height(tensor.size(2)), width(tensor.size(3)) {}

  SHOAL_ANYWHERE int64_t at(int64_t n, int64_t y, int64_t x, int64_t c) const {
    return ((n * height + y) * width + x) * channels + c;
  }
  SHOAL_ANYWHERE Pixel pixel(int64_t index) const {
    const int64_t place = index / channels, line = place / width, n = line / height;
    return {n, line - n * height, place - line * width, index - place * channels};
  }

  int64_t channels, height, width;
};

// Calls f(place, y, x) for each pixel of `input` that the window of output (out_y, out_x) covers. `place` counts
// through the window row by row.
template <class F>
SHOAL_ANYWHERE void for_inputs(const Window& window, const Image& input, int64_t out_y, int64_t out_x, F f) {
  for (int64_t i = 0; i < window.height; ++i) {
    const int64_t y = out_y * window.stride_y - window.pad_y + i * window.dilation_y;
    for (int64_t j = 0; j < window.width && y >= 0 && y < input.height; ++j) {
      const int64_t x = out_x * window.stride_x - window.pad_x + j * window.dilation_x;
      if (x >= 0 && x < input.width) f(i * window.width + j, y, x);
    }
  }
}

// The reverse: f(place, y, x) for each pixel of `output` whose window covers input (in_y, in_x).
template <class F>
SHOAL_ANYWHERE void for_outputs(const Window& window, const Image& output, int64_t in_y, int64_t in_x, F f) {
  for (int64_t i = 0; i < window.height; ++i) {
    const int64_t top = in_y + window.pad_y - i * window.dilation_y, y = top / window.stride_y;
    if (top < 0 || y * window.stride_y != top || y >= output.height) continue;
    for (int64_t j = 0; j < window.width; ++j) {
      const int64_t left = in_x + window.pad_x - j * window.dilation_x, x = left / window.stride_x;
      if (left >= 0 && x * window.stride_x == left && x < output.width) f(i * window.width + j, y, x);
    }
  }
}

}  // namespace shoal::detail::SHOAL_BACKEND
