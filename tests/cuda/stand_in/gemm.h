// The column-major matrix product that cuBLAS and cuBLASLt share: its rules, and a plain loop.
#pragma once

#include <cublas_v2.h>

#include "tests/cuda/stand_in/machine.h"

namespace stand_in {

// A batch of matrices, `rows` by `columns` after the operation.
struct Matrices {
  const void* data;
  cudaDataType type;
  cublasOperation_t operation;
  std::int64_t rows, columns, leading, stride = 0;

  std::int64_t at(std::int64_t batch, std::int64_t row, std::int64_t column) const {
    return batch * stride + (operation == CUBLAS_OP_N ? row + column * leading : column + row * leading);
  }
  std::size_t element_size() const { return type == CUDA_R_16BF ? 2 : type == CUDA_R_32F ? 4 : 8; }
};

// c = alpha a b + beta c + bias. The members need the machine's mutex.
struct Gemm {
  Matrices a, b, c;
  cublasComputeType_t compute;
  std::int64_t batches = 1;
  const void* bias = nullptr;  // of c's type, one for each of its rows

  // What is wrong with the sizes and types, or null.
  const char* objection() const;
  // What is wrong with the addresses or the stream, or else null, and the product is queued.
  const char* submit(cudaStream_t handle, const void* alpha, const void* beta) const;
};

}  // namespace stand_in
