// cuBLASLt on the simulated machine. An algorithm is good only for the shapes and alignments that it was chosen for.
#include <cublasLt.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>

#include "tests/cuda/stand_in/gemm.h"

using stand_in::current_device;
using stand_in::Gemm;
using stand_in::machine;
using stand_in::Matrices;
using stand_in::refuse;

struct cublasLtContext {
  int device = 0;
};

namespace {

constexpr std::size_t workspace_bytes = 4096;

struct Operation {
  cublasComputeType_t compute;
  cudaDataType scale;
  cublasOperation_t on_a = CUBLAS_OP_N, on_b = CUBLAS_OP_N;
  cublasLtEpilogue_t epilogue = CUBLASLT_EPILOGUE_DEFAULT;
  const void* bias = nullptr;
};

// With the defaults of cublasLt.h.
struct Preference {
  std::uint64_t workspace = 0;
  std::uint32_t reductions = CUBLASLT_REDUCTION_SCHEME_MASK;
  std::array<std::uint32_t, 4> alignments{256, 256, 256, 256};  // of A, B, C and D
};

struct Algorithm {
  std::uint64_t fingerprint;
  std::array<std::uint32_t, 5> alignments;  // of A, B, C, D and the bias
  std::uint32_t workspace;
};

// The library's descriptors are opaque blocks, behind whose pointers we keep types of our own.
template <class Own, class Opaque>
Own& as(Opaque* descriptor) {
  return *reinterpret_cast<Own*>(descriptor);
}

template <class Own, class Opaque>
cublasStatus_t create(Opaque** made, Own value) {
  *made = reinterpret_cast<Opaque*>(new Own(value));
  return CUBLAS_STATUS_SUCCESS;
}

template <class Own, class Opaque>
cublasStatus_t destroy(Opaque* descriptor) {
  delete &as<Own>(descriptor);
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t bad_attribute(const char* why) {
  const std::lock_guard lock(machine().mutex);
  return refuse(CUBLAS_STATUS_INVALID_VALUE, "cublasLtSetAttribute", why);
}

template <class T>
cublasStatus_t set(T& attribute, const void* value, std::size_t size) {
  if (size != sizeof(T)) return bad_attribute("the value has the wrong size");
  std::memcpy(static_cast<void*>(&attribute), value, size);
  return CUBLAS_STATUS_SUCCESS;
}

std::uint32_t alignment_of(const void* address) {
  return 1U << std::min(8, std::countr_zero(reinterpret_cast<std::uintptr_t>(address)));
}

Matrices operated(cublasLtMatrixLayout_t layout, cublasOperation_t operation, const void* data) {
  Matrices x = as<Matrices>(layout);
  x.data = data;
  x.operation = operation;
  if (operation == CUBLAS_OP_T) std::swap(x.rows, x.columns);
  return x;
}

std::uint64_t fingerprint(const Gemm& gemm) {
  std::uint64_t hash = gemm.compute;
  for (const Matrices& x : {gemm.a, gemm.b, gemm.c}) {
    for (const std::int64_t part : std::array<std::int64_t, 5>{x.type, x.operation, x.rows, x.columns, x.leading})
      hash = hash * 1'000'003 + static_cast<std::uint64_t>(part);
  }
  return hash;
}

const char* objection(cublasLtHandle_t handle, const Operation& operation, const Gemm& gemm) {
  if (handle->device != current_device()) return "the handle is not of the current device";
  if (operation.scale != (gemm.a.type == CUDA_R_64F ? CUDA_R_64F : CUDA_R_32F)) return "the scale's type is wrong";
  if (operation.epilogue != CUBLASLT_EPILOGUE_BIAS) return "an epilogue that is not simulated";
  if (operation.bias == nullptr) return "the epilogue needs a bias";
  return gemm.objection();
}

}  // namespace

using Layout = cublasLtMatrixLayout_t;

cublasStatus_t cublasLtCreate(cublasLtHandle_t* lightHandle) {
  return create(lightHandle, cublasLtContext{current_device()});
}
cublasStatus_t cublasLtMatmulDescCreate(cublasLtMatmulDesc_t* matmulDesc, cublasComputeType_t computeType,
                                        cudaDataType_t scaleType) {
  return create(matmulDesc, Operation{computeType, scaleType});
}
cublasStatus_t cublasLtMatrixLayoutCreate(Layout* matLayout, cudaDataType type, uint64_t rows, uint64_t cols,
                                          int64_t ld) {
  return create(matLayout, Matrices{nullptr, type, CUBLAS_OP_N, static_cast<std::int64_t>(rows),
                                    static_cast<std::int64_t>(cols), ld});
}
cublasStatus_t cublasLtMatmulPreferenceCreate(cublasLtMatmulPreference_t* pref) { return create(pref, Preference{}); }

cublasStatus_t cublasLtDestroy(cublasLtHandle_t lightHandle) { return destroy<cublasLtContext>(lightHandle); }
cublasStatus_t cublasLtMatmulDescDestroy(cublasLtMatmulDesc_t matmulDesc) { return destroy<Operation>(matmulDesc); }
cublasStatus_t cublasLtMatrixLayoutDestroy(Layout matLayout) { return destroy<Matrices>(matLayout); }
cublasStatus_t cublasLtMatmulPreferenceDestroy(cublasLtMatmulPreference_t pref) { return destroy<Preference>(pref); }

cublasStatus_t cublasLtMatmulDescSetAttribute(cublasLtMatmulDesc_t matmulDesc, cublasLtMatmulDescAttributes_t attr,
                                              const void* buf, size_t sizeInBytes) {
  auto& operation = as<Operation>(matmulDesc);
  if (attr == CUBLASLT_MATMUL_DESC_TRANSA) return set(operation.on_a, buf, sizeInBytes);
  if (attr == CUBLASLT_MATMUL_DESC_TRANSB) return set(operation.on_b, buf, sizeInBytes);
  if (attr == CUBLASLT_MATMUL_DESC_EPILOGUE) return set(operation.epilogue, buf, sizeInBytes);
  if (attr == CUBLASLT_MATMUL_DESC_BIAS_POINTER) return set(operation.bias, buf, sizeInBytes);
  return bad_attribute("an attribute that is not simulated");
}

cublasStatus_t cublasLtMatmulPreferenceSetAttribute(cublasLtMatmulPreference_t pref,
                                                    cublasLtMatmulPreferenceAttributes_t attr, const void* buf,
                                                    size_t sizeInBytes) {
  auto& preference = as<Preference>(pref);
  if (attr == CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES) return set(preference.workspace, buf, sizeInBytes);
  if (attr == CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK) return set(preference.reductions, buf, sizeInBytes);
  if (attr >= CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES && attr <= CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES)
    return set(preference.alignments.at(attr - CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES), buf, sizeInBytes);
  return bad_attribute("an attribute that is not simulated");
}

cublasStatus_t cublasLtMatmulAlgoGetHeuristic(cublasLtHandle_t lightHandle, cublasLtMatmulDesc_t operationDesc,
                                              Layout Adesc, Layout Bdesc, Layout /*Cdesc*/, Layout Ddesc,
                                              cublasLtMatmulPreference_t preference, int requestedAlgoCount,
                                              cublasLtMatmulHeuristicResult_t* heuristicResultsArray,
                                              int* returnAlgoCount) {
  const std::lock_guard lock(machine().mutex);
  const auto invalid = [](const char* why) { return refuse(CUBLAS_STATUS_INVALID_VALUE, "cublasLtHeuristic", why); };
  const auto& operation = as<Operation>(operationDesc);
  const auto& [room, reductions, alignments] = as<Preference>(preference);
  const Gemm gemm{operated(Adesc, operation.on_a, nullptr), operated(Bdesc, operation.on_b, nullptr),
                  as<Matrices>(Ddesc), operation.compute};
  if (const char* why = objection(lightHandle, operation, gemm)) return invalid(why);
  if (requestedAlgoCount <= 0) return invalid("no algorithm is asked for");
  if (gemm.c.type == CUDA_R_16BF && (reductions & ~std::uint32_t{CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE}) != 0)
    return invalid("the parts of a sum may be rounded to bfloat16");
  ++machine().counts.product_searches;
  *returnAlgoCount = machine().settings.no_bias_algorithm ? 0 : 1;
  if (*returnAlgoCount == 0) return CUBLAS_STATUS_SUCCESS;
  const Algorithm algorithm{fingerprint(gemm),
                            {alignments[0], alignments[1], alignments[2], alignments[3], alignment_of(operation.bias)},
                            static_cast<std::uint32_t>(room >= workspace_bytes ? workspace_bytes : 0)};
  *heuristicResultsArray = {.algo = {},
                            .workspaceSize = algorithm.workspace,
                            .state = CUBLAS_STATUS_SUCCESS,
                            .wavesCount = 1,
                            .reserved = {}};
  static_assert(sizeof algorithm <= sizeof(cublasLtMatmulAlgo_t));
  std::memcpy(&heuristicResultsArray->algo, &algorithm, sizeof algorithm);
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmul(cublasLtHandle_t lightHandle, cublasLtMatmulDesc_t computeDesc, const void* alpha,
                              const void* A, Layout Adesc, const void* B, Layout Bdesc, const void* beta, const void* C,
                              Layout Cdesc, void* D, Layout Ddesc, const cublasLtMatmulAlgo_t* algo, void* workspace,
                              size_t workspaceSizeInBytes, cudaStream_t stream) {
  const std::lock_guard lock(machine().mutex);
  const auto invalid = [](const char* why) { return refuse(CUBLAS_STATUS_INVALID_VALUE, "cublasLtMatmul", why); };
  const auto& operation = as<Operation>(computeDesc);
  const Gemm gemm{operated(Adesc, operation.on_a, A),
                  operated(Bdesc, operation.on_b, B),
                  operated(Ddesc, CUBLAS_OP_N, D),
                  operation.compute,
                  1,
                  operation.bias};
  if (const char* why = objection(lightHandle, operation, gemm)) return invalid(why);
  if (C != D || Cdesc != Ddesc || algo == nullptr)
    return invalid("a C apart from D, or no algorithm, is not simulated");
  Algorithm algorithm{};
  std::memcpy(&algorithm, algo, sizeof algorithm);
  if (algorithm.fingerprint != fingerprint(gemm)) return invalid("the algorithm was chosen for another product");
  if (!std::ranges::equal(std::array<const void*, 5>{A, B, C, D, operation.bias}, algorithm.alignments,
                          std::greater_equal(), alignment_of))
    return invalid("an address is less aligned than the heuristic was told");
  if (algorithm.workspace > 0 && (workspaceSizeInBytes < algorithm.workspace || alignment_of(workspace) < 256 ||
                                  !machine().owns(current_device(), workspace, workspaceSizeInBytes)))
    return invalid("the workspace is too small, or not aligned to 256 bytes");
  if (const char* why = gemm.submit(stream, alpha, beta)) return invalid(why);
  const auto scribble = [=] { std::fill_n(static_cast<char*>(workspace), algorithm.workspace, '\xFF'); };
  machine().enqueue(*machine().stream(stream), {.name = "cublasLtMatmul", .run = scribble});
  return CUBLAS_STATUS_SUCCESS;
}
