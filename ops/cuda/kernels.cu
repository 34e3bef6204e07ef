// A GPU's table of kernels: the portable ones, but for those that cuBLAS and cuDNN do better.
#include "ops/cuda/libraries.h"
#include "ops/portable/portable.h"

namespace shoal::detail {
namespace {

// The first thread to find a bad index reports it, and the host reads the report at its next wait.
void flag_bad_index(const Tensor& indices, std::int64_t limit, std::int64_t ignored, const char* message) {
  const auto* values = data<std::int64_t>(indices);
  BadIndex* report = gpu_of(indices.device()).bad_index();
  each_on_gpu(indices.device(), indices.numel(), [=] __device__(std::int64_t i) {
    const std::int64_t index = values[i];
    if ((index >= 0 && index < limit) || index == ignored) return;
    if (atomicCAS(&report->state, BadIndex::none, BadIndex::claimed) != BadIndex::none) return;
    report->index = index;
    report->limit = limit;
    report->message = message;
    __threadfence_system();
    atomicExch(&report->state, BadIndex::written);
  });
}

class CudaKernels final : public gpu::Portable {
 public:
  void matmul(In out, In a, In b, In bias) const override {
    is_floating(a.dtype()) && a.dtype() != DType::bfloat16 ? cublas_matmul(out, a, b, bias)
                                                           : Portable::matmul(out, a, b, bias);
  }

  void add_matmul(In out, In a, In b) const override {
    a.dtype() != DType::bfloat16 ? cublas_matmul(out, a, b, out) : Portable::add_matmul(out, a, b);
  }

  void conv2d(In out, In x, In weight, In bias, const Window& window) const override {
    if (out.dtype() == DType::bfloat16 || !cudnn_convolution(Computed::output, x, weight, out, window))
      return Portable::conv2d(out, x, weight, bias, window);
    if (bias.defined()) backend(out.device()).add(out, out, view(bias, out.shape(), {0, 1, 0, 0}));
  }

  void conv2d_input_grad(In out, In grad, In weight, const Window& window) const override {
    if (out.dtype() == DType::bfloat16 || !cudnn_convolution(Computed::input_grad, out, weight, grad, window))
      Portable::conv2d_input_grad(out, grad, weight, window);
  }

  void conv2d_weight_grad(In out, In grad, In x, const Window& window) const override {
    if (out.dtype() == DType::bfloat16 || !cudnn_convolution(Computed::weight_grad, x, out, grad, window))
      Portable::conv2d_weight_grad(out, grad, x, window);
  }

  void check_indices(In indices, std::int64_t limit, std::int64_t ignored, const char* message) const override {
    flag_bad_index(indices, limit, ignored, message);
  }
};

}  // namespace

const Kernels* Gpu::kernels() const {
  static const auto* const instance = new CudaKernels;  // ops still run after static destructors have
  return instance;
}

}  // namespace shoal::detail
