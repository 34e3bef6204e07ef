// What the normalizing ops share with each other and with their layers.
#pragma once

#include <initializer_list>

#include "ops/normalize.h"

namespace shoal::detail {

class Op;

// Each vector that is defined must have an entry for each place along x's `dim`. Beside bfloat16 it may be float32.
void require_per_feature(const Op& op, const Tensor& x, int dim, std::initializer_list<Tensor> vectors);

// batch_norm, which also adds 1 to `batches` whenever it updates the running statistics, if that is defined.
Tensor counted_batch_norm(const Tensor& x, const Tensor& running_mean, const Tensor& running_var, const Tensor& weight,
                          const Tensor& bias, Tensor batches, BatchNormOptions options);

}  // namespace shoal::detail
