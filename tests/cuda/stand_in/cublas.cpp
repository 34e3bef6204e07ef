// cuBLAS on the simulated machine: the column-major matrix product, as a plain loop on the handle's stream.
#include <cublas_v2.h>

#include <algorithm>

#include "tests/cuda/stand_in/machine.h"

using stand_in::current_device;
using stand_in::machine;
using stand_in::refuse;

struct cublasContext {
  int device = 0;
  cudaStream_t stream = nullptr;
};

namespace {

// A batch of matrices, `rows` by `columns` after the operation.
struct Matrices {
  const void* data;
  cublasOperation_t operation;
  std::int64_t rows, columns, leading, stride;

  std::int64_t at(std::int64_t batch, std::int64_t row, std::int64_t column) const {
    return batch * stride + (operation == CUBLAS_OP_N ? row + column * leading : column + row * leading);
  }
  bool leading_fits() const { return leading >= std::max<std::int64_t>(1, operation == CUBLAS_OP_N ? rows : columns); }
};

template <class T>
std::function<void()> product(Matrices a, Matrices b, Matrices c, std::int64_t batches, const void* alpha,
                              const void* beta, bool tf32) {
  return [=, alpha = *static_cast<const T*>(alpha), beta = *static_cast<const T*>(beta)] {
    const auto load = [&](const Matrices& from, std::int64_t at) -> double {
      const T value = static_cast<const T*>(from.data)[at];
      return tf32 ? stand_in::to_tf32(static_cast<float>(value)) : value;
    };
    for (std::int64_t batch = 0; batch < batches; ++batch) {
      for (std::int64_t j = 0; j < c.columns; ++j) {
        for (std::int64_t i = 0; i < c.rows; ++i) {
          double sum = 0;
          for (std::int64_t l = 0; l < a.columns; ++l) sum += load(a, a.at(batch, i, l)) * load(b, b.at(batch, l, j));
          T& out = static_cast<T*>(const_cast<void*>(c.data))[c.at(batch, i, j)];
          out = static_cast<T>(alpha * sum + (beta == 0 ? 0 : beta * out));
        }
      }
    }
  };
}

}  // namespace

const char* cublasGetStatusString(cublasStatus_t /*status*/) { return cudaGetErrorString(cudaErrorUnknown); }

cublasStatus_t cublasCreate(cublasHandle_t* handle) {
  *handle = new cublasContext{current_device()};
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasDestroy(cublasHandle_t handle) {
  delete handle;
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasSetStream(cublasHandle_t handle, cudaStream_t streamId) {
  handle->stream = streamId;
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasGemmStridedBatchedEx_64(cublasHandle_t handle, cublasOperation_t transa, cublasOperation_t transb,
                                             int64_t m, int64_t n, int64_t k, const void* alpha, const void* A,
                                             cudaDataType Atype, int64_t lda, long long strideA, const void* B,
                                             cudaDataType Btype, int64_t ldb, long long strideB, const void* beta,
                                             void* C, cudaDataType Ctype, int64_t ldc, long long strideC,
                                             int64_t batchCount, cublasComputeType_t computeType,
                                             cublasGemmAlgo_t /*algo*/) {
  const std::lock_guard lock(machine().mutex);
  const auto invalid = [](const char* why) { return refuse(CUBLAS_STATUS_INVALID_VALUE, "cublasGemm", why); };
  const auto stream = machine().stream(handle->stream);
  if (handle->device != current_device()) return invalid("the handle is not of the current device");
  if (!stream || stream->device != handle->device) return invalid("the stream is not of the handle's device");
  if (m < 0 || n < 0 || k < 0 || batchCount < 0) return invalid("a negative size");

  const Matrices a{A, transa, m, k, lda, strideA};
  const Matrices b{B, transb, k, n, ldb, strideB};
  const Matrices c{C, CUBLAS_OP_N, m, n, ldc, strideC};
  if (!a.leading_fits() || !b.leading_fits() || !c.leading_fits()) return invalid("a leading dimension is too small");
  if (batchCount > 1 && (strideA <= 0 || strideB <= 0)) return invalid("a batch stride is not positive");
  if (batchCount > 1 && strideC <= c.at(0, m - 1, n - 1)) return invalid("the outputs overlap");

  const bool tf32 = computeType == CUBLAS_COMPUTE_32F_FAST_TF32;
  const bool single = Atype == CUDA_R_32F && (computeType == CUBLAS_COMPUTE_32F || tf32);
  if (Atype != Btype || Atype != Ctype || !(single || (Atype == CUDA_R_64F && computeType == CUBLAS_COMPUTE_64F))) {
    return invalid("the types do not go together");
  }
  for (const Matrices& x : {a, b, c}) {
    const auto bytes = static_cast<std::size_t>(x.at(batchCount - 1, x.rows - 1, x.columns - 1) + 1) * (single ? 4 : 8);
    if (x.rows > 0 && x.columns > 0 && batchCount > 0 && !machine().owns(handle->device, x.data, bytes)) {
      return invalid("a matrix is not inside memory of the handle's device");
    }
  }
  const auto multiply = (single ? product<float> : product<double>)(a, b, c, batchCount, alpha, beta, tf32);
  machine().enqueue(*stream, {.name = "cublasGemm", .run = multiply});
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasGemmEx_64(cublasHandle_t handle, cublasOperation_t transa, cublasOperation_t transb, int64_t m,
                               int64_t n, int64_t k, const void* alpha, const void* A, cudaDataType Atype, int64_t lda,
                               const void* B, cudaDataType Btype, int64_t ldb, const void* beta, void* C,
                               cudaDataType Ctype, int64_t ldc, cublasComputeType_t computeType,
                               cublasGemmAlgo_t algo) {
  return cublasGemmStridedBatchedEx_64(handle, transa, transb, m, n, k, alpha, A, Atype, lda, 0, B, Btype, ldb, 0, beta,
                                       C, Ctype, ldc, 0, 1, computeType, algo);
}
