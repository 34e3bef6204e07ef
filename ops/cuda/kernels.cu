// A GPU's table of kernels: the portable ones, but for those that cuBLAS and cuDNN do better.
#include "engine/copy.h"
#include "ops/cuda/libraries.h"
#include "ops/portable/softmax.h"
#include "ops/portable/values.h"

namespace shoal::detail {
namespace {

// The first thread to find a bad index reports it, and the host reads the report at its next wait.
struct IndexCheck {
  IndexCheck(Device device, std::int64_t count, std::int64_t skipped, const char* text)
      : report(gpu_of(device).bad_index()), limit(count), ignored(skipped), message(text) {}

  // Whether the index picks something.
  __device__ bool operator()(std::int64_t index) const {
    if (index == ignored) return false;
    if (index >= 0 && index < limit) return true;
    if (atomicCAS(&report->state, BadIndex::none, BadIndex::claimed) != BadIndex::none) return false;
    report->index = index;
    report->limit = limit;
    report->message = message;
    __threadfence_system();
    atomicExch(&report->state, BadIndex::written);
    return false;
  }

  BadIndex* report;
  std::int64_t limit, ignored;
  const char* message;
};

void flag_bad_index(const Tensor& indices, IndexCheck check) {
  const auto* values = data<std::int64_t>(indices);
  each_on_gpu(indices.device(), indices.numel(), [=] __device__(std::int64_t i) { check(values[i]); });
}

// One block, each of whose threads takes whole rows.
template <class T>
void cross_entropy_in_a_block(const Tensor& total, const Tensor& count, const Tensor& stats, const Tensor& logits,
                              const Tensor& classes, IndexCheck check) {
  const std::int64_t rows = logits.size(0), choices = logits.size(1);
  const T* from = data<T>(logits);
  const auto* targets = data<std::int64_t>(classes);
  float *to = data<float>(total), *kept = data<float>(stats);
  auto* items = data<std::int64_t>(count);
  gpu::launch::rows(logits.device(), 1, rows * 16, [=] __device__(std::int64_t /*block*/, gpu::launch::Row threads) {
    const auto loss_and_count = [&](std::int64_t row) {
      const T* x = from + row * choices;
      float top = gpu::no_maximum<float>, sum = 0;
      for (std::int64_t i = 0; i < choices; ++i) top = gpu::Larger{}(top, float(x[i]));
      for (std::int64_t i = 0; i < choices; ++i) sum += functor::exp_below_one(x[i] - top);
      kept[2 * row] = top;
      kept[2 * row + 1] = sum;
      return check(targets[row]) ? values(std::log(sum) - (x[targets[row]] - top), 1.0F) : values(0.0F, 0.0F);
    };
    const auto sums = threads.reduce(rows, values(0.0F, 0.0F), loss_and_count, [](auto a, auto b) { return a + b; });
    threads.once([&] {
      *to = items ? sums[0] / sums[1] : sums[0];
      if (items) *items = static_cast<std::int64_t>(sums[1]);
    });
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

  bool small_cross_entropy(In total, In count, In stats, In logits, In classes, std::int64_t ignored,
                           const char* out_of_range) const override {
    if (total.dtype() != DType::float32 || logits.numel() == 0 || logits.size(0) > 1024 || logits.size(1) > 32)
      return false;
    const auto kernel =
        logits.dtype() == DType::float32 ? cross_entropy_in_a_block<float> : cross_entropy_in_a_block<BFloat16>;
    kernel(total, count, stats, logits, classes, {logits.device(), logits.size(1), ignored, out_of_range});
    return true;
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
    flag_bad_index(indices, {indices.device(), limit, ignored, message});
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
