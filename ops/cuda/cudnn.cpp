// Convolution on cuDNN. Its heuristic picks an algorithm once per shape; timing them all would make the host wait.
#include <array>
#include <optional>
#include <span>
#include <vector>

#include "engine/copy.h"
#include "engine/cuda/gpu.h"
#include "engine/gpu_modes.h"
#include "engine/require.h"
#include "engine/tensor_impl.h"
#include "ops/cuda/descriptors.h"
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
  std::optional<Choice> choice{};
};

struct Cudnn {
  using Key = std::array<std::int64_t, 19>;
  std::mutex mutex;
  Owned<cudnnHandle_t, cudnnDestroy> handle;
  std::map<Key, Plan> plans;

  explicit Cudnn(Device device) {
    const std::size_t version = cudnnGetVersion();
    require(version / 10000 == CUDNN_MAJOR,
            "conv2d: shoal was built with cuDNN {}, but version {} is loaded. Check LD_LIBRARY_PATH.", CUDNN_VERSION,
            version);
    const Gpu& gpu = use_gpu(device);
    cudnnHandle_t made = nullptr;
    check_cudnn(cudnnCreate(&made), "cudnnCreate", device);
    handle.reset(made);
    check_cudnn(cudnnSetStream(made, gpu.stream().get()), "cudnnSetStream", device);
  }

  Plan& plan(Computed computed, const Tensor& input, const Tensor& weight, const Window& w) {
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
                  tf32,
                  deterministic};
    if (const auto found = plans.find(key); found != plans.end()) return found->second;
    if (plans.size() >= 10'000) plans.clear();  // shapes that never repeat
    return plans.emplace(key, Plan{{x, k, w, input.dtype(), tf32, input.device()}, deterministic}).first->second;
  }
};

// Best first. An offer's own math type is ignored, since it could bring TF32 back.
template <class Pass>
std::vector<Choice> candidates(cudnnHandle_t handle, const Plan& plan, Device device) {
  const auto [a, b, result] = Pass::order(plan.descriptors);
  auto* convolution = plan.descriptors.convolution.get();
  std::vector<Choice> choices;
  const auto consider = [&, a = a, b = b, result = result](auto algorithm) {
    std::size_t bytes = 0;
    const bool supported = Pass::measure(handle, a, b, convolution, result, algorithm, &bytes) == CUDNN_STATUS_SUCCESS;
    if (supported && bytes <= most_workspace) choices.push_back({algorithm, bytes});
  };
  std::array<typename Pass::Offer, 16> offers{};
  int count = 0;
  check_cudnn(Pass::search(handle, a, b, convolution, result, static_cast<int>(offers.size()), &count, offers.data()),
              "cuDNN's choice of an algorithm", device);
  for (const auto& offer : std::span(offers).first(static_cast<std::size_t>(count))) {
    const bool allowed = !plan.deterministic || offer.determinism == CUDNN_DETERMINISTIC;
    if (offer.status == CUDNN_STATUS_SUCCESS && allowed) consider(offer.algo);
  }
  consider(Pass::fallback);
  return choices;
}

template <class Pass, class T>
cudnnStatus_t attempt(cudnnHandle_t handle, const Plan& plan, Choice choice, const Tensor& out, const Tensor& first,
                      const Tensor& second) {
  const auto [a, b, result] = Pass::order(plan.descriptors);
  const T alpha = 1, beta = 0;
  const Tensor workspace = empty({static_cast<std::int64_t>(choice.workspace)}, DType::uint8, out.device());
  return Pass::run(handle, &alpha, a, data(first), b, data(second), plan.descriptors.convolution.get(),
                   static_cast<std::remove_const_t<decltype(Pass::fallback)>>(choice.algorithm), data(workspace),
                   choice.workspace, &beta, result, data(out));
}

// The first algorithm that runs is the plan's from then on. False if there is none.
template <class Pass>
bool choose_and_run(cudnnHandle_t handle, Plan& plan, const Tensor& out, const Tensor& a, const Tensor& b) {
  const auto run = out.dtype() == DType::float32 ? attempt<Pass, float> : attempt<Pass, double>;
  if (plan.choice) {
    check_cudnn(run(handle, plan, *plan.choice, out, a, b), Pass::name, out.device());
    return true;
  }
  std::exception_ptr no_room;
  for (const Choice choice : candidates<Pass>(handle, plan, out.device())) {
    try {
      const cudnnStatus_t status = run(handle, plan, choice, out, a, b);
      if (CUDNN_STATUS_CATEGORY(status) == CUDNN_STATUS_NOT_SUPPORTED) continue;
      check_cudnn(status, Pass::name, out.device());
      plan.choice = choice;
      return true;
    } catch (const OutOfMemory&) {
      if (plan.deterministic) throw;  // or the result would depend on how much memory was free
      no_room = std::current_exception();
    }
  }
  if (no_room) std::rethrow_exception(no_room);
  return false;
}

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
bool compute(cudnnHandle_t handle, Plan& plan, const Tensor& out, const Tensor& a, const Tensor& b) {
  const Tensor result = room_for(out);
  if (!choose_and_run<Pass>(handle, plan, result, laid_out(a), laid_out(b))) return false;
  if (data(result) != data(out)) copy_into(out, result);
  return true;
}

}  // namespace

bool cudnn_convolution(Computed computed, const Tensor& x, const Tensor& weight, const Tensor& y,
                       const Window& window) {
  if (std::max({x.numel(), weight.numel(), y.numel()}) > INT32_MAX) return false;
  use_gpu(x.device());
  auto& cudnn = state_of<Cudnn>(x.device());
  const std::lock_guard lock(cudnn.mutex);
  Plan& plan = cudnn.plan(computed, x, weight, window);
  require(plan.descriptors.y_shape == y.shape(), "conv2d: cuDNN expects an output of {}, not {}.",
          plan.descriptors.y_shape, y.shape());
  if (computed == Computed::output) return compute<Forward>(cudnn.handle.get(), plan, y, x, weight);
  if (computed == Computed::input_grad) return compute<BackwardData>(cudnn.handle.get(), plan, x, weight, y);
  return compute<BackwardFilter>(cudnn.handle.get(), plan, weight, x, y);
}

}  // namespace shoal::detail
