// Matrix products that add their bias as they write the result, on cuBLASLt.
#include <cublasLt.h>

#include <array>
#include <optional>

#include "engine/cuda/dtypes.h"
#include "engine/cuda/gpu.h"
#include "engine/gpu_modes.h"
#include "ops/cuda/cublas.h"
#include "ops/cuda/libraries.h"

namespace shoal::detail {
namespace {

constexpr std::uint64_t most_workspace = std::uint64_t{32} << 20;  // what cuBLAS's manual asks for on Hopper

// The heuristic takes every address for a multiple of 256 unless it is told otherwise, and a view can start anywhere.
std::uint32_t alignment_of(const void* address) {
  const std::uintptr_t bits = reinterpret_cast<std::uintptr_t>(address) | 256U;
  return static_cast<std::uint32_t>(bits & (~bits + 1));
}

// In cuBLASLt's terms: D = A B + bias, of m by n, where A is the row-major product's second factor.
struct Product {
  const Tensor &out, &bias;
  Matrices a, b;
  DType dtype;
  std::int64_t m, n, k;
  bool tf32 = get_tf32();

  using Key = std::array<std::int64_t, 14>;
  Key key() const {
    return {m,
            n,
            k,
            a.operation,
            b.operation,
            a.leading,
            b.leading,
            static_cast<int>(dtype),
            static_cast<int>(out.dtype()),
            tf32,
            alignment_of(a.first),
            alignment_of(b.first),
            alignment_of(data(out)),
            alignment_of(data(bias))};
  }
};

// A product's descriptors, and the algorithm that the heuristic chose for them.
class Plan {
 public:
  Plan(cublasLtHandle_t handle, const Product& p)
      : device_(p.out.device()),
        a_(layout(p.dtype, p.a.operation, p.m, p.k, p.a.leading)),
        b_(layout(p.dtype, p.b.operation, p.k, p.n, p.b.leading)),
        d_(layout(p.out.dtype(), CUBLAS_OP_N, p.m, p.n, p.m)) {
    const ProductNames& names = product_names(p.dtype);
    cublasLtMatmulDesc_t made = nullptr;
    check(cublasLtMatmulDescCreate(&made, p.tf32 ? names.cublas_tf32 : names.cublas_exact,
                                   product_names(wide(p.dtype)).cublas));
    operation_.reset(made);
    set(CUBLASLT_MATMUL_DESC_TRANSA, p.a.operation);
    set(CUBLASLT_MATMUL_DESC_TRANSB, p.b.operation);
    set(CUBLASLT_MATMUL_DESC_EPILOGUE, CUBLASLT_EPILOGUE_BIAS);
    set(CUBLASLT_MATMUL_DESC_BIAS_POINTER, data(p.bias));  // the heuristic reads the bias's alignment from it
    choose(handle, p);
  }

  bool run(cublasLtHandle_t handle, const Product& p) {
    if (!choice_) return false;
    const ProductNames& names = product_names(p.dtype);
    const Tensor workspace = empty({static_cast<std::int64_t>(choice_->workspaceSize)}, DType::uint8, device_);
    set(CUBLASLT_MATMUL_DESC_BIAS_POINTER, data(p.bias));
    const cublasStatus_t status =
        cublasLtMatmul(handle, operation_.get(), names.one, p.a.first, a_.get(), p.b.first, b_.get(), names.zero,
                       data(p.out), d_.get(), data(p.out), d_.get(), &choice_->algo, data(workspace),
                       choice_->workspaceSize, gpu_of(device_).stream().get());
    if (status == CUBLAS_STATUS_NOT_SUPPORTED) choice_.reset();
    if (choice_) check_cublas(status, "cublasLtMatmul", device_);
    return choice_.has_value();
  }

 private:
  using Layout = Owned<cublasLtMatrixLayout_t, cublasLtMatrixLayoutDestroy>;

  void check(cublasStatus_t status) const { check_cublas(status, "describing a product to cuBLASLt", device_); }

  // The sizes are those after the operation, and cuBLASLt wants those in memory.
  Layout layout(DType dtype, cublasOperation_t operation, std::int64_t rows, std::int64_t columns,
                std::int64_t leading) const {
    if (operation == CUBLAS_OP_T) std::swap(rows, columns);
    cublasLtMatrixLayout_t made = nullptr;
    check(cublasLtMatrixLayoutCreate(&made, product_names(dtype).cublas, static_cast<std::uint64_t>(rows),
                                     static_cast<std::uint64_t>(columns), leading));
    return Layout(made);
  }

  template <class T>
  void set(cublasLtMatmulDescAttributes_t attribute, T value) const {
    check(cublasLtMatmulDescSetAttribute(operation_.get(), attribute, static_cast<const void*>(&value), sizeof(T)));
  }

  void choose(cublasLtHandle_t handle, const Product& p) {
    cublasLtMatmulPreference_t made = nullptr;
    check(cublasLtMatmulPreferenceCreate(&made));
    const Owned<cublasLtMatmulPreference_t, cublasLtMatmulPreferenceDestroy> preference(made);
    const auto prefer = [&](cublasLtMatmulPreferenceAttributes_t attribute, auto value) {
      check(cublasLtMatmulPreferenceSetAttribute(made, attribute, &value, sizeof value));
    };
    prefer(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, most_workspace);
    // The other ways to split a sum keep its parts in the output's dtype.
    prefer(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, std::uint32_t{CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE});
    prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, alignment_of(p.a.first));
    prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, alignment_of(p.b.first));
    prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, alignment_of(data(p.out)));
    prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, alignment_of(data(p.out)));
    cublasLtMatmulHeuristicResult_t best{};
    int found = 0;
    const cublasStatus_t status = cublasLtMatmulAlgoGetHeuristic(handle, operation_.get(), a_.get(), b_.get(), d_.get(),
                                                                 d_.get(), made, 1, &best, &found);
    if (status == CUBLAS_STATUS_NOT_SUPPORTED) return;
    check_cublas(status, "cublasLtMatmulAlgoGetHeuristic", device_);
    if (found > 0 && best.state == CUBLAS_STATUS_SUCCESS) choice_ = best;
  }

  Device device_;
  Layout a_, b_, d_;
  Owned<cublasLtMatmulDesc_t, cublasLtMatmulDescDestroy> operation_;
  std::optional<cublasLtMatmulHeuristicResult_t> choice_;
};

struct CublasLt {
  std::mutex mutex;
  Owned<cublasLtHandle_t, cublasLtDestroy> handle;
  std::map<Product::Key, Plan> plans;

  explicit CublasLt(Device device) {
    cublasLtHandle_t made = nullptr;
    check_cublas(cublasLtCreate(&made), "cublasLtCreate", device);
    handle.reset(made);
  }
};

}  // namespace

bool cublas_lt_matmul(const Tensor& out, const Tensor& a, const Tensor& b, const Tensor& bias) {
  const Product product{out, bias, Matrices(b), Matrices(a), a.dtype(), out.size(1), out.size(0), a.size(1)};
  auto& lt = state_of<CublasLt>(out.device());
  const std::lock_guard lock(lt.mutex);
  if (lt.plans.size() >= 10'000) lt.plans.clear();  // shapes that never repeat
  return lt.plans.try_emplace(product.key(), lt.handle.get(), product).first->second.run(lt.handle.get(), product);
}

}  // namespace shoal::detail
