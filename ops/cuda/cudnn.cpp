// Convolution on cuDNN. The first call with a shape chooses the algorithm: the fastest of those that cuDNN offers, or
// in deterministic mode the first that repeats.
#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <optional>
#include <span>
#include <vector>

#include "engine/copy.h"
#include "engine/cuda/dtypes.h"
#include "engine/cuda/gpu.h"
#include "engine/gpu_modes.h"
#include "engine/require.h"
#include "engine/runtime/warn.h"
#include "engine/tensor_impl.h"
#include "ops/cuda/cudnn_handle.h"
#include "ops/cuda/libraries.h"

namespace shoal::detail {
namespace {

constexpr std::size_t most_workspace = std::size_t{1} << 30;  // some algorithms ask for more than the device has

// cuDNN's calls for each pass. All have the form f(handle, a, b, convolution, ...) for a result computed from a and b.
struct Forward {
  using Offer = cudnnConvolutionFwdAlgoPerf_t;
  static constexpr const char* name = "cudnnConvolutionForward";
  static constexpr auto search = cudnnGetConvolutionForwardAlgorithm_v7;
  static constexpr auto measure = cudnnGetConvolutionForwardWorkspaceSize;
  static constexpr auto run = cudnnConvolutionForward;
  static constexpr auto fallback = CUDNN_CONVOLUTION_FWD_ALGO_IMPLICIT_PRECOMP_GEMM;
  static auto order(const Descriptors& d) { return std::tuple(d.x.get(), d.weight.get(), d.y.get()); }
};
struct BackwardData {
  using Offer = cudnnConvolutionBwdDataAlgoPerf_t;
  static constexpr const char* name = "cudnnConvolutionBackwardData";
  static constexpr auto search = cudnnGetConvolutionBackwardDataAlgorithm_v7;
  static constexpr auto measure = cudnnGetConvolutionBackwardDataWorkspaceSize;
  static constexpr auto run = cudnnConvolutionBackwardData;
  static constexpr auto fallback = CUDNN_CONVOLUTION_BWD_DATA_ALGO_1;
  static auto order(const Descriptors& d) { return std::tuple(d.weight.get(), d.y.get(), d.x.get()); }
};
struct BackwardFilter {
  using Offer = cudnnConvolutionBwdFilterAlgoPerf_t;
  static constexpr const char* name = "cudnnConvolutionBackwardFilter";
  static constexpr auto search = cudnnGetConvolutionBackwardFilterAlgorithm_v7;
  static constexpr auto measure = cudnnGetConvolutionBackwardFilterWorkspaceSize;
  static constexpr auto run = cudnnConvolutionBackwardFilter;
  static constexpr auto fallback = CUDNN_CONVOLUTION_BWD_FILTER_ALGO_1;
  static auto order(const Descriptors& d) { return std::tuple(d.x.get(), d.y.get(), d.weight.get()); }
};

struct Choice {
  int algorithm;
  std::size_t workspace;
};

struct Plan {
  Descriptors descriptors;
  bool deterministic;
  bool searched = false;
  std::optional<Choice> choice{};  // none after the search, if cuDNN has no algorithm
};

struct Cudnn {
  using Key = std::array<std::int64_t, 20>;
  std::mutex mutex;
  CudnnHandle handle;
  std::map<Key, Plan> plans;

  explicit Cudnn(Device device) : handle(make_cudnn_handle(device)) {}

  Plan& plan(Computed computed, const Tensor& input, const Tensor& weight, const Window& w, bool has_bias) {
    const bool tf32 = get_tf32(), deterministic = get_deterministic();
    const Shape &x = input.shape(), &k = weight.shape();
    const Key key{x[0],
                  x[1],
                  x[2],
                  x[3],
                  k[0],
                  k[1],
                  k[2],
                  k[3],
                  w.stride_y,
                  w.stride_x,
                  w.pad_y,
                  w.pad_x,
                  w.dilation_y,
                  w.dilation_x,
                  w.groups,
                  static_cast<int>(input.dtype()),
                  static_cast<int>(computed),
                  has_bias,
                  tf32,
                  deterministic};
    if (const auto found = plans.find(key); found != plans.end()) return found->second;
    if (plans.size() >= 10'000) plans.clear();  // shapes that never repeat
    return plans.emplace(key, Plan{{x, k, w, input.dtype(), tf32, input.device()}, deterministic}).first->second;
  }
};

// False if cuDNN does not support this convolution with this algorithm. Any other failure is an Error.
bool supported(cudnnStatus_t status, const char* call, Device device) {
  if (CUDNN_STATUS_CATEGORY(status) == CUDNN_STATUS_NOT_SUPPORTED && !is_broken_install(status)) return false;
  check_cudnn(status, call, device);
  return true;
}

// In the order of cuDNN's heuristic. An offer's own math type is ignored, since it could bring TF32 back.
template <class Pass>
std::vector<Choice> candidates(cudnnHandle_t handle, const Plan& plan, Device device) {
  constexpr const char* call = "cuDNN's choice of an algorithm";
  const auto [a, b, result] = Pass::order(plan.descriptors);
  auto* convolution = plan.descriptors.convolution.get();
  std::vector<Choice> choices;
  const auto consider = [&, a = a, b = b, result = result](auto algorithm) {
    if (std::ranges::count(choices, algorithm, &Choice::algorithm) != 0) return;
    std::size_t bytes = 0;
    const cudnnStatus_t status = Pass::measure(handle, a, b, convolution, result, algorithm, &bytes);
    if (supported(status, call, device) && bytes <= most_workspace) choices.push_back({algorithm, bytes});
  };
  std::array<typename Pass::Offer, 16> offers{};
  int count = 0;
  const cudnnStatus_t status =
      Pass::search(handle, a, b, convolution, result, static_cast<int>(offers.size()), &count, offers.data());
  if (!supported(status, call, device)) count = 0;
  for (const auto& offer : std::span(offers).first(static_cast<std::size_t>(count))) {
    if (is_broken_install(offer.status)) check_cudnn(offer.status, call, device);
    const bool allowed = !plan.deterministic || offer.determinism == CUDNN_DETERMINISTIC;
    if (offer.status == CUDNN_STATUS_SUCCESS && allowed) consider(offer.algo);
  }
  consider(Pass::fallback);
  return choices;
}

// One pass over given tensors, which overwrites `out`, and so may run any number of times.
template <class Pass>
struct Convolution {
  cudnnHandle_t handle;
  const Plan& plan;
  Tensor out, first, second, bias;

  cudnnStatus_t run(Choice choice) const {
    const auto [a, b, result] = Pass::order(plan.descriptors);
    const ProductNames& names = product_names(out.dtype());
    const Tensor workspace = empty({static_cast<std::int64_t>(choice.workspace)}, DType::uint8, out.device());
    if (bias.defined()) copy_into(out, view(bias, out.shape(), {0, 1, 0, 0}));
    return Pass::run(handle, names.one, a, data(first), b, data(second), plan.descriptors.convolution.get(),
                     static_cast<std::remove_const_t<decltype(Pass::fallback)>>(choice.algorithm), data(workspace),
                     choice.workspace, bias.defined() ? names.one : names.zero, result, data(out));
  }

  // The host waits for it. cudnnFind...Ex would do the same, but it also times TF32 and ranks by that.
  float milliseconds(Choice choice) const {
    const Gpu& gpu = use_gpu(out.device());
    CudaEvent start(gpu.index(), cudaEventDefault), end(gpu.index(), cudaEventDefault);
    start.record(gpu.stream());
    check_cudnn(run(choice), Pass::name, out.device());
    end.record(gpu.stream());
    end.synchronize();
    return end.milliseconds_since(start);
  }

  std::optional<Choice> choose() const {
    const std::vector<Choice> choices = candidates<Pass>(handle, plan, out.device());
    std::optional<Choice> best;
    float shortest = INFINITY;
    std::exception_ptr no_room;
    for (const Choice choice : choices) {
      // Trials round their workspaces up, so that they leave few sizes of block in the allocator's cache.
      const Choice trial{choice.algorithm, plan.deterministic ? choice.workspace : std::bit_ceil(choice.workspace)};
      try {
        if (!supported(run(trial), Pass::name, out.device())) continue;  // also loads its kernels, before the timing
        if (plan.deterministic || choices.size() == 1) return choice;
        if (const float time = milliseconds(trial); time < shortest) std::tie(best, shortest) = std::pair(choice, time);
      } catch (const OutOfMemory&) {
        if (plan.deterministic) throw;  // or the result would depend on how much memory was free
        no_room = std::current_exception();
      }
    }
    if (!best && no_room) std::rethrow_exception(no_room);
    return best;
  }
};

// cuDNN's kernels may load 16 bytes at a time, and a view can start anywhere.
bool suits_cudnn(const Tensor& x) {
  return has_strides(x, cudnn_strides(x.shape(), x.dtype())) && reinterpret_cast<std::uintptr_t>(data(x)) % 16 == 0;
}

Tensor room_for(const Tensor& x) {
  return suits_cudnn(x) ? x : empty(x.shape(), cudnn_strides(x.shape(), x.dtype()), x.dtype(), x.device());
}

Tensor laid_out(const Tensor& x) {
  Tensor room = room_for(x);
  if (data(room) != data(x)) copy_into(room, x);
  return room;
}

template <class Pass>
bool compute(cudnnHandle_t handle, Plan& plan, const Tensor& out, const Tensor& a, const Tensor& b,
             const Tensor& bias = {}) {
  if (plan.searched && !plan.choice) return false;
  const Convolution<Pass> convolution{handle, plan, room_for(out), laid_out(a), laid_out(b), bias};
  if (!plan.searched) plan.choice = convolution.choose();
  plan.searched = true;
  if (!plan.choice) return false;
  check_cudnn(convolution.run(*plan.choice), Pass::name, out.device());
  if (data(convolution.out) != data(out)) copy_into(out, convolution.out);
  return true;
}

bool try_cudnn(Computed computed, const Tensor& x, const Tensor& weight, const Tensor& y, const Window& window,
               const Tensor& bias) {
  use_gpu(x.device());
  auto& cudnn = state_of<Cudnn>(x.device());
  const std::lock_guard lock(cudnn.mutex);
  Plan& plan = cudnn.plan(computed, x, weight, window, bias.defined());
  require(plan.descriptors.y_shape == y.shape(), "conv2d: cuDNN expects an output of {}, not {}.",
          plan.descriptors.y_shape, y.shape());
  if (computed == Computed::output) return compute<Forward>(cudnn.handle.get(), plan, y, x, weight, bias);
  if (computed == Computed::input_grad) return compute<BackwardData>(cudnn.handle.get(), plan, x, weight, y);
  return compute<BackwardFilter>(cudnn.handle.get(), plan, weight, x, y);
}

}  // namespace

bool cudnn_convolution(Computed computed, const Tensor& x, const Tensor& weight, const Tensor& y, const Window& window,
                       const Tensor& bias) {
  if (std::max({x.numel(), weight.numel(), y.numel()}) > INT32_MAX) {
    warn(Warning::slow_convolution,
         "conv2d: cuDNN takes tensors of under 2^31 elements, so input {}, weight {} and output {} run on a plain "
         "kernel, which is many times slower. Use a smaller batch.",
         x.shape(), weight.shape(), y.shape());
    return false;
  }
  if (try_cudnn(computed, x, weight, y, window, bias)) return true;
  if (x.dtype() == DType::bfloat16) {
    warn(Warning::slow_convolution,
         "conv2d: cuDNN has no bfloat16 algorithm for input {} and weight {} on {}, so they run in float32.", x.shape(),
         weight.shape(), x.device());
    return false;
  }
  warn(Warning::slow_convolution,
       "conv2d: cuDNN has no algorithm for input {} and weight {} in {} on {}, so they run on a plain kernel, which is "
       "many times slower. CUDNN_LOGLEVEL_DBG=2 CUDNN_LOGDEST_DBG=stderr makes cuDNN say why.",
       x.shape(), weight.shape(), facts_of(x.dtype()).name, x.device());
  return false;
}

}  // namespace shoal::detail
