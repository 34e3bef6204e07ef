// Matrix products on cuBLAS. It is column-major, so a row-major C = A B is asked for as C' = B' A'.
#include <cublas_v2.h>

#include "engine/cuda/dtypes.h"
#include "engine/cuda/gpu.h"
#include "engine/gpu_modes.h"
#include "engine/require.h"
#include "engine/tensor_impl.h"
#include "ops/cuda/libraries.h"

namespace shoal::detail {
namespace {

void check_cublas(cublasStatus_t status, const char* call, Device device) {
  if (status == CUBLAS_STATUS_SUCCESS) return;
  cudaGetLastError();
  const std::string message = fmt::format("{} failed on {}: {}.", call, device, cublasGetStatusString(status));
  if (status == CUBLAS_STATUS_ALLOC_FAILED)
    throw OutOfMemory(message + " The device has no room for cuBLAS's workspace.");
  throw Error(message);
}

struct Cublas {
  std::mutex mutex;
  Owned<cublasHandle_t, cublasDestroy> handle;

  explicit Cublas(Device device) {
    const Gpu& gpu = use_gpu(device);
    cublasHandle_t made = nullptr;
    check_cublas(cublasCreate(&made), "cublasCreate", device);
    handle.reset(made);
    check_cublas(cublasSetStream(made, gpu.stream().get()), "cublasSetStream", device);
  }
};

// A batch of matrices, as cuBLAS is told of their transposes.
struct Operand {
  const std::byte* first;
  cublasOperation_t operation;
  std::int64_t leading;
  std::int64_t batch_stride;

  // The stride of a dimension of size 1 means nothing, and cuBLAS may refuse it.
  explicit Operand(const Tensor& x) : first(data(x)), batch_stride(x.dim() == 3 ? strides(x)[0] : 0) {
    const std::int64_t rows = x.size(-2), columns = x.size(-1), down = strides(x)[-2], across = strides(x)[-1];
    const bool in_rows = (columns == 1 || across == 1) && (rows == 1 || down >= columns);
    operation = in_rows ? CUBLAS_OP_N : CUBLAS_OP_T;
    leading = in_rows ? (rows == 1 ? columns : down) : (columns == 1 ? rows : across);
  }
};

// cuBLAS's manual allows no batch stride of 0.
Tensor without_broadcast(const Tensor& x) {
  if (x.dim() == 2 || x.size(0) == 1 || strides(x)[0] != 0) return x;
  Tensor copy = empty(x.shape(), x);
  backend(x.device()).copy(copy, x);
  return copy;
}

void multiply(const Tensor& out, const Tensor& left, const Tensor& right, bool add) {
  const ProductNames& names = product_names(out.dtype());
  const cudaDataType type = names.cublas;
  const cublasComputeType_t compute = get_tf32() ? names.cublas_tf32 : names.cublas_exact;
  const void *alpha = names.one, *beta = add ? names.one : names.zero;
  const Operand a(left), b(right);
  const std::int64_t rows = out.size(-2), columns = out.size(-1), depth = left.size(-1);
  const std::int64_t batch = out.dim() == 3 ? out.size(0) : 1;
  auto& cublas = state_of<Cublas>(out.device());
  const std::lock_guard lock(cublas.mutex);
  if (batch == 1) {
    check_cublas(cublasGemmEx_64(cublas.handle.get(), b.operation, a.operation, columns, rows, depth, alpha, b.first,
                                 type, b.leading, a.first, type, a.leading, beta, data(out), type, columns, compute,
                                 CUBLAS_GEMM_DEFAULT),
                 "cublasGemmEx", out.device());
  } else {
    check_cublas(cublasGemmStridedBatchedEx_64(cublas.handle.get(), b.operation, a.operation, columns, rows, depth,
                                               alpha, b.first, type, b.leading, b.batch_stride, a.first, type,
                                               a.leading, a.batch_stride, beta, data(out), type, columns,
                                               rows * columns, batch, compute, CUBLAS_GEMM_DEFAULT),
                 "cublasGemmStridedBatchedEx", out.device());
  }
}

}  // namespace

void cublas_matmul(const Tensor& out, const Tensor& a, const Tensor& b, const Tensor& bias) {
  Gpu& gpu = use_gpu(out.device());
  if (bias.defined() && data(bias) != data(out))
    gpu.copy(out, view(bias, out.shape(), out.dim() == 3 ? Shape{0, 0, 1} : Shape{0, 1}));
  multiply(out, without_broadcast(a), without_broadcast(b), bias.defined());
}

}  // namespace shoal::detail
