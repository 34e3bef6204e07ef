// Normalizing within each sample.
#pragma once

#include <cstdint>

#include "../engine/tensor.h"

namespace shoal {

// For [batch, channels, ...]: each sample's channels are normalized in `groups` groups.
template <class = void>
Tensor group_norm(const Tensor& x, std::int64_t groups, const Tensor& weight = {}, const Tensor& bias = {},
                  double eps = 1e-5);
// x over the root of the mean square of its last dimension.
template <class = void>
Tensor rms_norm(const Tensor& x, const Tensor& weight = {}, double eps = 1e-6);

}  // namespace shoal
