// Filling a tensor from this thread's generator.
#pragma once

#include "ops/kernels.h"

namespace shoal::detail {

// `out` must be dense. `name` is the caller's, for errors and the trace.
void draw(const char* name, const Tensor& out, Distribution distribution, double a, double b);

}  // namespace shoal::detail
