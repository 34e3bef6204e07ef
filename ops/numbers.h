// What the ops of a tensor and a number share with their forms in place.
#pragma once

#include "engine/tensor.h"

namespace shoal::detail {

// The dtype of an op on the two: a number promotes a tensor only if it is of a higher kind. An Error if it is far
// beyond the range of a uint8 tensor.
DType promote(const Tensor& x, Scalar number);

}  // namespace shoal::detail
