// Guards against values that would be lost in silence: by a conversion, or by a write to a copy. Defined in view.cpp.
#pragma once

#include "engine/tensor.h"

namespace shoal::detail {

// An Error that names `op` if a value would wrap on its way into `dtype`. A GPU throws it at the next wait.
void require_fits(const char* op, DType dtype, const Tensor& values);
// The tensor in this dtype, unchecked and outside the graph.
Tensor converted(const Tensor& tensor, DType dtype);
// For an op that is about to change `target` in place.
void warn_if_reshape_copied(const char* op, const Tensor& target);

}  // namespace shoal::detail
