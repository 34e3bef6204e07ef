// Making images larger and smaller.
#pragma once

#include <optional>

#include "conv.h"

namespace shoal {

enum class Interpolation { nearest, bilinear };

// Give either the size or the factor.
struct InterpolateOptions {
  Size2d size = 0;
  std::optional<double> scale_factor{};
  Interpolation mode = Interpolation::nearest;
  bool align_corners = false;
};

template <class = void>
Tensor interpolate(const Tensor& input, InterpolateOptions options);
template <class = void>
Tensor adaptive_avg_pool2d(const Tensor& input, Size2d size);

}  // namespace shoal
