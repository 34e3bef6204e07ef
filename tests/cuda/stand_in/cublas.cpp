// cuBLAS on the simulated machine: the column-major matrix product, as a plain loop on the handle's stream.
#include <algorithm>

#include "engine/bfloat16.h"
#include "tests/cuda/stand_in/gemm.h"

using shoal::detail::BFloat16;
using shoal::detail::Wide;
using stand_in::current_device;
using stand_in::Gemm;
using stand_in::machine;
using stand_in::Matrices;
using stand_in::refuse;

struct cublasContext {
  int device = 0;
  cudaStream_t stream = nullptr;
  cublasMath_t math = CUBLAS_DEFAULT_MATH;
};

namespace {

template <class In, class Out>
std::function<void()> product(const Gemm& gemm, const void* alpha, const void* beta) {
  return [gemm, alpha = *static_cast<const Wide<In>*>(alpha), beta = *static_cast<const Wide<In>*>(beta)] {
    const Matrices &a = gemm.a, &b = gemm.b, &c = gemm.c;
    const bool tf32 = gemm.compute == CUBLAS_COMPUTE_32F_FAST_TF32;
    const auto load = [&](const Matrices& from, std::int64_t at) -> double {
      const Wide<In> value = static_cast<const In*>(from.data)[at];
      return tf32 ? stand_in::to_tf32(static_cast<float>(value)) : value;
    };
    for (std::int64_t batch = 0; batch < gemm.batches; ++batch) {
      for (std::int64_t j = 0; j < c.columns; ++j) {
        for (std::int64_t i = 0; i < c.rows; ++i) {
          double sum = 0;
          for (std::int64_t l = 0; l < a.columns; ++l) sum += load(a, a.at(batch, i, l)) * load(b, b.at(batch, l, j));
          Out& out = static_cast<Out*>(const_cast<void*>(c.data))[c.at(batch, i, j)];
          sum = alpha * sum + (beta == 0 ? 0 : beta * out);
          if (gemm.bias != nullptr) sum += static_cast<const Out*>(gemm.bias)[i];
          out = Out(static_cast<Wide<Out>>(sum));
        }
      }
    }
  };
}

// Null for types that do not go together.
auto* product_for(const Gemm& gemm) {
  const auto is = [&](cudaDataType in, cudaDataType out, cublasComputeType_t compute) {
    return gemm.a.type == in && gemm.b.type == in && gemm.c.type == out && gemm.compute == compute;
  };
  if (is(CUDA_R_32F, CUDA_R_32F, CUBLAS_COMPUTE_32F)) return &product<float, float>;
  if (is(CUDA_R_32F, CUDA_R_32F, CUBLAS_COMPUTE_32F_FAST_TF32)) return &product<float, float>;
  if (is(CUDA_R_64F, CUDA_R_64F, CUBLAS_COMPUTE_64F)) return &product<double, double>;
  if (is(CUDA_R_16BF, CUDA_R_32F, CUBLAS_COMPUTE_32F)) return &product<BFloat16, float>;
  return is(CUDA_R_16BF, CUDA_R_16BF, CUBLAS_COMPUTE_32F) ? &product<BFloat16, BFloat16> : nullptr;
}

}  // namespace

const char* Gemm::objection() const {
  if (std::min({c.rows, c.columns, a.columns, batches}) < 0) return "a negative size";
  if (a.rows != c.rows || b.columns != c.columns || a.columns != b.rows) return "the sizes do not fit each other";
  for (const Matrices& x : {a, b, c}) {
    if (x.leading < std::max<std::int64_t>(1, x.operation == CUBLAS_OP_N ? x.rows : x.columns))
      return "a leading dimension is too small";
  }
  if (batches > 1 && (a.stride <= 0 || b.stride <= 0)) return "a batch stride is not positive";
  if (batches > 1 && c.stride <= c.at(0, c.rows - 1, c.columns - 1)) return "the outputs overlap";
  if (product_for(*this) == nullptr) return "the types do not go together";
  if (a.type == CUDA_R_16BF && current_device() == machine().settings.old_device) return "bfloat16 before sm_80";
  return nullptr;
}

const char* Gemm::submit(cudaStream_t handle, const void* alpha, const void* beta) const {
  const auto stream = machine().stream(handle);
  if (!stream || stream->device != current_device()) return "the stream is not of the handle's device";
  for (const Matrices& x : {a, b, c}) {
    const auto bytes = static_cast<std::size_t>(x.at(batches - 1, x.rows - 1, x.columns - 1) + 1) * x.element_size();
    if (x.rows > 0 && x.columns > 0 && batches > 0 && !machine().owns(stream->device, x.data, bytes))
      return "a matrix is not inside memory of the handle's device";
  }
  if (bias != nullptr && !machine().owns(stream->device, bias, c.rows * c.element_size()))
    return "the bias is not inside memory of the handle's device";
  Counts& counts = machine().counts;
  ++counts.products;
  counts.bfloat16_products += a.type == CUDA_R_16BF ? 1 : 0;
  machine().enqueue(*stream, {.name = "cublasGemm", .run = product_for(*this)(*this, alpha, beta)});
  return nullptr;
}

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

cublasStatus_t cublasSetMathMode(cublasHandle_t handle, cublasMath_t mode) {
  handle->math = mode;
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
  if (handle->device != current_device()) return invalid("the handle is not of the current device");
  if (Ctype == CUDA_R_16BF && (handle->math & CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION) == 0)
    return invalid("the parts of a sum may be rounded to bfloat16");
  const Gemm gemm{{A, Atype, transa, m, k, lda, strideA},
                  {B, Btype, transb, k, n, ldb, strideB},
                  {C, Ctype, CUBLAS_OP_N, m, n, ldc, strideC},
                  computeType,
                  batchCount};
  if (const char* why = gemm.objection()) return invalid(why);
  if (const char* why = gemm.submit(handle->stream, alpha, beta)) return invalid(why);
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
