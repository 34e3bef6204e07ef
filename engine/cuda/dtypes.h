// What cuBLAS, cuDNN and NCCL call each dtype. A dtype that has no row here does not compile.
#pragma once

#include <cublas_v2.h>
#include <cudnn.h>

#include <optional>

#include "engine/dtype_table.h"
#include "engine/require.h"

#if __has_include(<nccl.h>)
#include <nccl.h>
#else
// So that the table needs no NCCL.
enum ncclDataType_t { ncclUint8, ncclInt64, ncclFloat32, ncclFloat64, ncclBfloat16 };
#endif

namespace shoal::detail {

// For a dtype that cuBLAS and cuDNN compute in.
struct ProductNames {
  cudaDataType cublas;
  cublasComputeType_t cublas_exact;
  cublasComputeType_t cublas_tf32;
  cudnnDataType_t cudnn;
  cudnnTensorFormat_t cudnn_layout;  // float64 has no NHWC kernels
  cudnnMathType_t cudnn_exact;       // cuDNN's default allows TF32
  const void* zero;                  // for alpha and beta, in the type that both libraries read them as
  const void* one;
};

struct CudaNames {
  DType dtype;
  ncclDataType_t nccl;
  std::optional<ProductNames> products;
};

template <class T, int value>
inline constexpr T factor = value;

inline constexpr std::array cuda_dtype_table{
    CudaNames{DType::float32, ncclFloat32,
              ProductNames{CUDA_R_32F, CUBLAS_COMPUTE_32F, CUBLAS_COMPUTE_32F_FAST_TF32, CUDNN_DATA_FLOAT,
                           CUDNN_TENSOR_NHWC, CUDNN_FMA_MATH, &factor<float, 0>, &factor<float, 1>}},
    CudaNames{DType::float64, ncclFloat64,
              ProductNames{CUDA_R_64F, CUBLAS_COMPUTE_64F, CUBLAS_COMPUTE_64F, CUDNN_DATA_DOUBLE, CUDNN_TENSOR_NCHW,
                           CUDNN_DEFAULT_MATH, &factor<double, 0>, &factor<double, 1>}},
    CudaNames{DType::int64, ncclInt64, std::nullopt},
    CudaNames{DType::uint8, ncclUint8, std::nullopt},
    CudaNames{DType::boolean, ncclUint8, std::nullopt},
    CudaNames{DType::bfloat16, ncclBfloat16,
              ProductNames{CUDA_R_16BF, CUBLAS_COMPUTE_32F, CUBLAS_COMPUTE_32F, CUDNN_DATA_BFLOAT16, CUDNN_TENSOR_NHWC,
                           CUDNN_TENSOR_OP_MATH, &factor<float, 0>, &factor<float, 1>}},
};
static_assert(covers_dtypes(cuda_dtype_table));

inline ncclDataType_t nccl_name(DType dtype) { return cuda_dtype_table.at(static_cast<std::size_t>(dtype)).nccl; }

inline const ProductNames& product_names(DType dtype) {
  const auto& names = cuda_dtype_table.at(static_cast<std::size_t>(dtype)).products;
  if (!names) fail("cuBLAS and cuDNN do not compute in {}. Convert the tensors to float32.", facts_of(dtype).name);
  return *names;
}

}  // namespace shoal::detail
