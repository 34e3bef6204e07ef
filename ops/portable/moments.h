// The sums that BatchNorm and GroupNorm need, each pair in one pass. They run down the columns of x, which lies in
// memory as `extent`. A result is float64, and has one number for each of the outer * inner columns, then another.
#pragma once

#include "ops/portable/portable.h"

namespace shoal::detail::SHOAL_BACKEND {

// The means, the sums of squared deviations, and last the length.
void column_moments(In out, In x, Extent extent);

// The sums of grad, and of grad * normalized x. `stats` has the means, then one over the deviations. If the two
// gradients are defined, they get the same sums, and `out` gets a last zero.
void gradient_sums(In out, In weight_grad, In bias_grad, In grad, In stats, In x, Extent extent);

}  // namespace shoal::detail::SHOAL_BACKEND
