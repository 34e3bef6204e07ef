// Matrix products on cuBLAS.
#include "ops/cuda/cublas.h"

#include "engine/cuda/dtypes.h"
#include "engine/cuda/gpu.h"
#include "engine/gpu_modes.h"
#include "engine/require.h"
#include "engine/runtime/warn.h"
#include "engine/tensor_impl.h"
#include "ops/cuda/libraries.h"

namespace shoal::detail {
namespace {

struct Cublas {
  std::mutex mutex;
  Owned<cublasHandle_t, cublasDestroy> handle;

  explicit Cublas(Device device) {
    const Gpu& gpu = use_gpu(device);
    cublasHandle_t made = nullptr;
    check_cublas(cublasCreate(&made), "cublasCreate", device);
    handle.reset(made);
    check_cublas(cublasSetStream(made, gpu.stream().get()), "cublasSetStream", device);
    // Or a sum that is split would keep its parts in bfloat16.
    check_cublas(cublasSetMathMode(made, CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION), "cublasSetMathMode",
                 device);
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
  const ProductNames& names = product_names(left.dtype());
  const cudaDataType type = names.cublas, out_type = product_names(out.dtype()).cublas;
  const cublasComputeType_t compute = get_tf32() ? names.cublas_tf32 : names.cublas_exact;
  const void *alpha = names.one, *beta = add ? names.one : names.zero;
  const Matrices a(left), b(right);
  const std::int64_t rows = out.size(-2), columns = out.size(-1), depth = left.size(-1);
  const std::int64_t batch = out.dim() == 3 ? out.size(0) : 1;
  auto& cublas = state_of<Cublas>(out.device());
  const std::lock_guard lock(cublas.mutex);
  if (batch == 1) {
    check_cublas(cublasGemmEx_64(cublas.handle.get(), b.operation, a.operation, columns, rows, depth, alpha, b.first,
                                 type, b.leading, a.first, type, a.leading, beta, data(out), out_type, columns, compute,
                                 CUBLAS_GEMM_DEFAULT),
                 "cublasGemmEx", out.device());
  } else {
    check_cublas(cublasGemmStridedBatchedEx_64(cublas.handle.get(), b.operation, a.operation, columns, rows, depth,
                                               alpha, b.first, type, b.leading, b.batch_stride, a.first, type,
                                               a.leading, a.batch_stride, beta, data(out), out_type, columns,
                                               rows * columns, batch, compute, CUBLAS_GEMM_DEFAULT),
                 "cublasGemmStridedBatchedEx", out.device());
  }
}

}  // namespace

bool libraries_take(const Tensor& x) {
  if (x.dtype() != DType::bfloat16) return is_floating(x.dtype());
  if (gpu_of(x.device()).has_bfloat16()) return true;
  say_bfloat16_is_slow(x.device());
  return false;
}

void check_cublas(cublasStatus_t status, const char* call, Device device) {
  if (status == CUBLAS_STATUS_SUCCESS) return;
  cudaGetLastError();
  const std::string message = fmt::format("{} failed on {}: {}.", call, device, cublasGetStatusString(status));
  if (status == CUBLAS_STATUS_ALLOC_FAILED)
    throw OutOfMemory(message + " The device has no room for cuBLAS's workspace.");
  throw Error(message);
}

void cublas_matmul(const Tensor& out, const Tensor& a, const Tensor& b, const Tensor& bias) {
  Gpu& gpu = use_gpu(out.device());
  if (bias.defined() && data(bias) != data(out)) {
    if (out.dim() == 2 && cublas_lt_matmul(out, a, b, bias)) return;
    gpu.copy(out, view(bias, out.shape(), out.dim() == 3 ? Shape{0, 0, 1} : Shape{0, 1}));
  }
  multiply(out, without_broadcast(a), without_broadcast(b), bias.defined());
}

}  // namespace shoal::detail
