// What the products on cuBLAS and on cuBLASLt share. Both are column-major, so a row-major C = A B is asked for as
// C' = B' A'.
#pragma once

#include <cublas_v2.h>

#include "engine/tensor_impl.h"

namespace shoal::detail {

// An Error that names the call and the device, unless the status is success.
void check_cublas(cublasStatus_t status, const char* call, Device device);

// A batch of matrices, as cuBLAS is told of their transposes.
struct Matrices {
  const std::byte* first;
  cublasOperation_t operation;
  std::int64_t leading;
  std::int64_t batch_stride;

  // The stride of a dimension of size 1 means nothing, and cuBLAS may refuse it.
  explicit Matrices(const Tensor& x) : first(data(x)), batch_stride(x.dim() == 3 ? strides(x)[0] : 0) {
    const std::int64_t rows = x.size(-2), columns = x.size(-1), down = strides(x)[-2], across = strides(x)[-1];
    const bool in_rows = (columns == 1 || across == 1) && (rows == 1 || down >= columns);
    operation = in_rows ? CUBLAS_OP_N : CUBLAS_OP_T;
    leading = in_rows ? (rows == 1 ? columns : down) : (columns == 1 ? rows : across);
  }
};

// out = a b + bias in one launch, for single matrices on the current GPU. False if cuBLASLt has no algorithm for them.
bool cublas_lt_matmul(const Tensor& out, const Tensor& a, const Tensor& b, const Tensor& bias);

}  // namespace shoal::detail
