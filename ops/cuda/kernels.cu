// A GPU's table of kernels: the portable ones, but for those that cuBLAS and cuDNN do better.
#include "engine/copy.h"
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

// Each thread rounds eight elements, which are 16 bytes of the target.
struct RoundEach {
  static constexpr int width = 8;
  template <class T>
  struct alignas(16) Eight {
    T values[width];
  };
  struct Part {
    const float* from;
    BFloat16* to;
    std::int64_t first_thread, from_size, to_size;
    std::int64_t aligned_size;  // from_size, or 0 if one of the addresses is no multiple of 16
  };
  Part parts[3];

  __device__ void operator()(std::int64_t thread) const {
    const Part& part = parts[int{thread >= parts[1].first_thread} + int{thread >= parts[2].first_thread}];
    const std::int64_t first = (thread - part.first_thread) * width;
    if (first + width <= part.aligned_size) {
      const auto from = *reinterpret_cast<const Eight<float>*>(part.from + first);
      Eight<BFloat16> to;
      for (int k = 0; k < width; ++k) to.values[k] = BFloat16(from.values[k]);
      *reinterpret_cast<Eight<BFloat16>*>(part.to + first) = to;
      return;
    }
    for (std::int64_t i = first; i < first + width && i < part.to_size; ++i)
      part.to[i] = BFloat16(i < part.from_size ? part.from[i] : 0.0F);
  }
};

class CudaFused final : public FusedKernels {
 public:
  void round_each(std::span<const Tensor> to, std::span<const Tensor> from) const override {
    RoundEach kernel{};
    std::int64_t threads = 0;
    for (std::size_t i = 0; i < std::size(kernel.parts); ++i) {
      kernel.parts[i].first_thread = threads;
      if (i >= to.size()) continue;
      const auto bits = reinterpret_cast<std::uintptr_t>(data(from[i])) | reinterpret_cast<std::uintptr_t>(data(to[i]));
      kernel.parts[i] = {data<float>(from[i]), data<BFloat16>(to[i]), threads,
                         from[i].numel(),      to[i].numel(),         bits % 16 == 0 ? from[i].numel() : 0};
      threads += gpu::ceil_div(to[i].numel(), RoundEach::width);
    }
    if (threads > 0) each_on_gpu(to[0].device(), threads, kernel);
  }

  bool attention(const AttentionPass& pass) const override { return libraries_take(pass.out) && cudnn_attention(pass); }

  bool attention_grad(In query_grad, In key_grad, In value_grad, In grad, const AttentionPass& pass) const override {
    return cudnn_attention(pass, {grad, query_grad, key_grad, value_grad});
  }
};

// For bfloat16, the portable products and convolutions come back here in float32.
class CudaKernels final : public gpu::Portable {
 public:
  void matmul(In out, In a, In b, In bias) const override {
    libraries_take(a) ? cublas_matmul(out, a, b, bias) : Portable::matmul(out, a, b, bias);
  }

  void add_matmul(In out, In a, In b) const override {
    libraries_take(a) ? cublas_matmul(out, a, b, out) : Portable::add_matmul(out, a, b);
  }

  void conv2d(In out, In x, In weight, In bias, const Window& window) const override {
    // cuDNN is fastest when it overwrites its output, but bfloat16 would then be rounded twice.
    const Tensor early_bias = out.dtype() == DType::bfloat16 ? bias : Tensor();
    if (!libraries_take(out) || !cudnn_convolution(Computed::output, x, weight, out, window, early_bias))
      return Portable::conv2d(out, x, as_contiguous(weight), bias, window);
    if (bias.defined() && !early_bias.defined())
      backend(out.device()).add(out, out, view(bias, out.shape(), {0, 1, 0, 0}));
  }

  void conv2d_input_grad(In out, In grad, In weight, const Window& window) const override {
    if (!libraries_take(out) || !cudnn_convolution(Computed::input_grad, out, weight, grad, window))
      Portable::conv2d_input_grad(out, grad, as_contiguous(weight), window);
  }

  void conv2d_weight_grad(In out, In grad, In x, const Window& window) const override {
    if (libraries_take(out) && cudnn_convolution(Computed::weight_grad, x, out, grad, window)) return;
    const Tensor in_rows = is_contiguous(out) ? out : empty(out.shape(), out);
    Portable::conv2d_weight_grad(in_rows, grad, x, window);
    if (!is_contiguous(out)) copy_into(out, in_rows);
  }

  const FusedKernels* fused() const override { return &fused_; }

  void check_indices(In indices, std::int64_t limit, std::int64_t ignored, const char* message) const override {
    flag_bad_index(indices, limit, ignored, message);
  }

 private:
  CudaFused fused_;
};

}  // namespace

const Kernels* Gpu::kernels() const {
  static const auto* const instance = new CudaKernels;  // ops still run after static destructors have
  return instance;
}

}  // namespace shoal::detail
