// Matrix products.
#pragma once

#include "../engine/tensor.h"

namespace shoal {

// Of vectors, matrices, and batches of matrices that broadcast.
Tensor matmul(const Tensor& a, const Tensor& b);
// input [..., in] times the transpose of weight [out, in], plus bias [out].
Tensor linear(const Tensor& input, const Tensor& weight, const Tensor& bias = {});

}  // namespace shoal
