// cuDNN on the simulated machine: descriptors, and the three convolution passes as one plain loop.
#include <cudnn.h>

#include <algorithm>
#include <array>
#include <cstdio>
#include <cstring>
#include <tuple>

#include "engine/bfloat16.h"
#include "tests/cuda/stand_in/machine.h"

using shoal::detail::BFloat16;
using shoal::detail::Wide;
using stand_in::current_device;
using stand_in::machine;
using stand_in::refuse;

struct cudnnContext {
  int device = 0;
  cudaStream_t stream = nullptr;
};

struct cudnnTensorStruct {
  cudnnTensorFormat_t format = CUDNN_TENSOR_NCHW;
  cudnnDataType_t type = CUDNN_DATA_FLOAT;
  std::int64_t n = 0, c = 0, h = 0, w = 0;

  std::int64_t at(std::int64_t image, std::int64_t channel, std::int64_t y, std::int64_t x) const {
    return format == CUDNN_TENSOR_NCHW ? ((image * c + channel) * h + y) * w + x
                                       : ((image * h + y) * w + x) * c + channel;
  }
  std::size_t elements() const { return static_cast<std::size_t>(n * c * h * w); }
  std::size_t bytes() const {
    return elements() * (type == CUDNN_DATA_BFLOAT16 ? 2 : type == CUDNN_DATA_FLOAT ? 4 : 8);
  }
};

struct cudnnFilterStruct : cudnnTensorStruct {};

struct cudnnConvolutionStruct {
  std::array<int, 2> padding{}, stride{}, dilation{};
  cudnnConvolutionMode_t mode = CUDNN_CONVOLUTION;
  cudnnDataType_t type = CUDNN_DATA_FLOAT;
  cudnnMathType_t math = CUDNN_DEFAULT_MATH;
  int groups = 1;

  std::int64_t output(int axis, std::int64_t input, std::int64_t filter) const {
    const std::int64_t room = input + std::int64_t{2} * padding.at(axis) - ((filter - 1) * dilation.at(axis) + 1);
    return room < 0 ? 0 : room / stride.at(axis) + 1;
  }
};

namespace {

// Which of x, w and y a pass computes from the other two.
enum Pass : std::uint8_t { backward_data, backward_filter, forward };

// What the heuristic offers, best first. Each but the last has a catch that a caller must notice. The numbers are
// valid in all three passes, and 0 is the one that does not repeat when going backward.
struct Algorithm {
  int number;
  cudnnStatus_t status;
  std::size_t workspace;
};
constexpr std::array<Algorithm, 4> algorithms{{{2, CUDNN_STATUS_NOT_SUPPORTED, 0},
                                               {5, CUDNN_STATUS_SUCCESS, std::size_t{1} << 40},
                                               {0, CUDNN_STATUS_SUCCESS, 2048},
                                               {1, CUDNN_STATUS_SUCCESS, 1024}}};

const Algorithm* usable(int number, cudnnDataType_t type) {
  const stand_in::Settings& settings = machine().settings;
  if (settings.no_algorithm || (settings.no_bfloat16_algorithm && type == CUDNN_DATA_BFLOAT16)) return nullptr;
  const auto* found = std::ranges::find(algorithms, number, &Algorithm::number);
  return found != algorithms.end() && found->status == CUDNN_STATUS_SUCCESS ? found : nullptr;
}

struct Problem {
  cudnnTensorStruct x, w, y;
  cudnnConvolutionStruct convolution;

  const char* objection(cudnnHandle_t handle) const {
    const auto stream = machine().stream(handle->stream);
    if (handle->device != current_device()) return "the handle is not of the current device";
    if (!stream || stream->device != handle->device) return "the stream is not of the handle's device";
    const bool bfloat16 = x.type == CUDNN_DATA_BFLOAT16;  // is computed in float
    if (x.type != w.type || x.type != y.type || convolution.type != (bfloat16 ? CUDNN_DATA_FLOAT : x.type))
      return "the types differ";
    if (bfloat16 && handle->device == machine().settings.old_device) return "bfloat16 before sm_80";
    if (bfloat16 && convolution.math == CUDNN_FMA_MATH) return "bfloat16 is kept off the tensor cores";
    if (x.format != w.format || x.format != y.format) return "the layouts differ, which few algorithms support";
    if (x.format == CUDNN_TENSOR_NHWC && x.type == CUDNN_DATA_DOUBLE) return "NHWC in double is not supported";
    if (x.c != w.c * convolution.groups || w.n % convolution.groups != 0) return "the channels do not fit the groups";
    const bool fits =
        y.n == x.n && y.c == w.n && y.h == convolution.output(0, x.h, w.h) && y.w == convolution.output(1, x.w, w.w);
    return fits && y.elements() > 0 ? nullptr : "the output's shape does not follow from the input's";
  }

  // Calls term({index in x, index in w, index in y}) for every product in the convolution's definition,
  // starting at any element of y.
  template <class Term>
  void each_term(std::int64_t start, Term term) const {
    const auto& [padding, stride, dilation, mode, type, math, groups] = convolution;
    const bool flip = mode == CUDNN_CONVOLUTION;
    const auto count = static_cast<std::int64_t>(y.elements());
    for (std::int64_t step = 0; step < count; ++step) {
      const std::int64_t i = (start + step) % count;
      const std::int64_t q = i % y.w, p = i / y.w % y.h, k = i / (y.w * y.h) % y.c, n = i / (y.w * y.h * y.c);
      const std::int64_t first_channel = k / (w.n / groups) * w.c;
      for (std::int64_t tap = 0; tap < w.h * w.w; ++tap) {
        const std::int64_t r = tap / w.w, s = tap % w.w;
        const std::int64_t row = p * stride[0] - padding[0] + (flip ? w.h - 1 - r : r) * dilation[0];
        const std::int64_t column = q * stride[1] - padding[1] + (flip ? w.w - 1 - s : s) * dilation[1];
        if (row < 0 || row >= x.h || column < 0 || column >= x.w) continue;
        for (std::int64_t c = 0; c < w.c; ++c) {
          term(std::array{x.at(n, first_channel + c, row, column), w.at(k, c, r, s), y.at(n, k, p, q)});
        }
      }
    }
  }
};

template <Pass pass, class T>
std::function<void()> loop(const Problem& problem, std::array<const void*, 3> data, const void* alpha, const void* beta,
                           std::int64_t start) {
  return [=, alpha = *static_cast<const Wide<T>*>(alpha), beta = *static_cast<const Wide<T>*>(beta)] {
    const bool tf32 = sizeof(T) == 4 && problem.convolution.math != CUDNN_FMA_MATH;
    std::vector<double> sums(std::array{problem.x, problem.w, problem.y}[pass].elements());
    problem.each_term(start, [&](const std::array<std::int64_t, 3>& at) {
      const auto load = [&](int which) -> double {
        const Wide<T> value = static_cast<const T*>(data[which])[at[which]];
        return tf32 ? stand_in::to_tf32(static_cast<float>(value)) : value;
      };
      sums[at[pass]] += load((pass + 1) % 3) * load((pass + 2) % 3);
    });
    T* out = static_cast<T*>(const_cast<void*>(data[pass]));
    for (std::size_t i = 0; i < sums.size(); ++i)
      out[i] = T(static_cast<Wide<T>>(alpha * sums[i] + (beta == 0 ? 0 : beta * out[i])));
  };
}

template <Pass pass>
cudnnStatus_t convolve(cudnnHandle_t handle, const Problem& problem, std::array<const void*, 3> data, int number,
                       void* workspace, std::size_t workspace_bytes, const void* alpha, const void* beta) {
  const std::lock_guard lock(machine().mutex);
  const auto invalid = [](const char* why) { return refuse(CUDNN_STATUS_BAD_PARAM, "cudnnConvolution", why); };
  if (const char* why = problem.objection(handle)) return invalid(why);
  if (machine().settings.cudnn_status != 0) return static_cast<cudnnStatus_t>(machine().settings.cudnn_status);
  const Algorithm* algorithm = usable(number, problem.x.type);
  if (algorithm == nullptr) return CUDNN_STATUS_NOT_SUPPORTED;
  const auto owns = [&](const void* first, std::size_t bytes) { return machine().owns(handle->device, first, bytes); };
  if (workspace_bytes < algorithm->workspace || !owns(workspace, workspace_bytes))
    return invalid("too little workspace");
  if (!owns(data[0], problem.x.bytes()) || !owns(data[1], problem.w.bytes()) || !owns(data[2], problem.y.bytes())) {
    return invalid("a tensor is not inside memory of the handle's device");
  }
  ++machine().counts.convolutions;
  // As atomic additions would, it adds in another order each time.
  const std::int64_t start = number == 0 && pass != forward ? ++machine().counts.unrepeatable_convolutions : 0;
  if (number == machine().settings.slow_algorithm) machine().stream(handle->stream)->slow_milliseconds += 1e6;
  auto* typed_loop = problem.x.type == CUDNN_DATA_FLOAT ? loop<pass, float> : loop<pass, double>;
  if (problem.x.type == CUDNN_DATA_BFLOAT16) typed_loop = loop<pass, BFloat16>;
  const auto compute = typed_loop(problem, data, alpha, beta, start);
  machine().enqueue(*machine().stream(handle->stream), {.name = "cudnnConvolution", .run = [=] {
                                                          std::memset(workspace, 0xFF, algorithm->workspace);
                                                          compute();
                                                        }});
  return CUDNN_STATUS_SUCCESS;
}

template <class Result>
cudnnStatus_t search(Pass pass, cudnnHandle_t handle, const Problem& problem, int wanted, int* found, Result* results) {
  const std::lock_guard lock(machine().mutex);
  if (const char* why = problem.objection(handle))
    return refuse(CUDNN_STATUS_BAD_PARAM, "cudnnGetConvolutionAlgorithm", why);
  ++machine().counts.algorithm_searches;
  *found = std::min(wanted, static_cast<int>(algorithms.size()));
  for (int i = 0; i < *found; ++i) {
    const auto [number, status, workspace] = algorithms.at(i);
    const auto determinism = number == 0 && pass != forward ? CUDNN_NON_DETERMINISTIC : CUDNN_DETERMINISTIC;
    // The math type is one that allows TF32, whatever the descriptor asked for.
    results[i] = {
        static_cast<decltype(Result::algo)>(number), status, -1, workspace, determinism, CUDNN_DEFAULT_MATH, {}};
  }
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t workspace_size(int number, cudnnDataType_t type, std::size_t* bytes) {
  const std::lock_guard lock(machine().mutex);
  if (usable(number, type) == nullptr) return CUDNN_STATUS_NOT_SUPPORTED;
  *bytes = usable(number, type)->workspace;
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t describe(cudnnTensorStruct& descriptor, const cudnnTensorStruct& value) {
  if (std::min({value.n, value.c, value.h, value.w}) <= 0) return CUDNN_STATUS_BAD_PARAM;
  if (static_cast<double>(value.n * value.c) * static_cast<double>(value.h * value.w) > INT32_MAX) {
    return CUDNN_STATUS_NOT_SUPPORTED;
  }
  descriptor = value;
  return CUDNN_STATUS_SUCCESS;
}

template <class T>
cudnnStatus_t create(T** made) {
  *made = new T;
  return CUDNN_STATUS_SUCCESS;
}

template <class T>
cudnnStatus_t destroy(T* made) {
  delete made;
  return CUDNN_STATUS_SUCCESS;
}

}  // namespace

size_t cudnnGetVersion() { return CUDNN_VERSION; }
const char* cudnnGetErrorString(cudnnStatus_t /*status*/) { return cudaGetErrorString(cudaErrorUnknown); }
void cudnnGetLastErrorString(char* message, size_t max_size) { std::snprintf(message, max_size, "simulated"); }

cudnnStatus_t cudnnCreate(cudnnHandle_t* handle) {
  *handle = new cudnnContext{current_device()};
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnSetStream(cudnnHandle_t handle, cudaStream_t streamId) {
  handle->stream = streamId;
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnGetStream(cudnnHandle_t handle, cudaStream_t* streamId) {
  *streamId = handle->stream;
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnDestroy(cudnnHandle_t handle) { return destroy(handle); }
cudnnStatus_t cudnnCreateTensorDescriptor(cudnnTensorDescriptor_t* tensorDesc) { return create(tensorDesc); }
cudnnStatus_t cudnnDestroyTensorDescriptor(cudnnTensorDescriptor_t tensorDesc) { return destroy(tensorDesc); }
cudnnStatus_t cudnnCreateFilterDescriptor(cudnnFilterDescriptor_t* filterDesc) { return create(filterDesc); }
cudnnStatus_t cudnnDestroyFilterDescriptor(cudnnFilterDescriptor_t filterDesc) { return destroy(filterDesc); }
cudnnStatus_t cudnnCreateConvolutionDescriptor(cudnnConvolutionDescriptor_t* convDesc) { return create(convDesc); }
cudnnStatus_t cudnnDestroyConvolutionDescriptor(cudnnConvolutionDescriptor_t convDesc) { return destroy(convDesc); }

cudnnStatus_t cudnnSetTensor4dDescriptor(cudnnTensorDescriptor_t tensorDesc, cudnnTensorFormat_t format,
                                         cudnnDataType_t dataType, int n, int c, int h, int w) {
  return describe(*tensorDesc, {format, dataType, n, c, h, w});
}

cudnnStatus_t cudnnGetTensor4dDescriptor(cudnnTensorDescriptor_t tensorDesc, cudnnDataType_t* dataType, int* n, int* c,
                                         int* h, int* w, int* nStride, int* cStride, int* hStride, int* wStride) {
  const cudnnTensorStruct& x = *tensorDesc;
  *dataType = x.type;
  std::tie(*n, *c, *h, *w) = std::tie(x.n, x.c, x.h, x.w);
  std::tie(*nStride, *cStride, *hStride, *wStride) =
      std::tuple(x.at(1, 0, 0, 0), x.at(0, 1, 0, 0), x.at(0, 0, 1, 0), x.at(0, 0, 0, 1));
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnSetFilter4dDescriptor(cudnnFilterDescriptor_t filterDesc, cudnnDataType_t dataType,
                                         cudnnTensorFormat_t format, int k, int c, int h, int w) {
  return describe(*filterDesc, {format, dataType, k, c, h, w});
}

cudnnStatus_t cudnnSetConvolution2dDescriptor(cudnnConvolutionDescriptor_t convDesc, int pad_h, int pad_w, int u, int v,
                                              int dilation_h, int dilation_w, cudnnConvolutionMode_t mode,
                                              cudnnDataType_t computeType) {
  if (std::min(pad_h, pad_w) < 0 || std::min({u, v, dilation_h, dilation_w}) <= 0) return CUDNN_STATUS_BAD_PARAM;
  *convDesc = {{pad_h, pad_w}, {u, v}, {dilation_h, dilation_w}, mode, computeType, convDesc->math, convDesc->groups};
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnSetConvolutionGroupCount(cudnnConvolutionDescriptor_t convDesc, int groupCount) {
  convDesc->groups = groupCount;
  return groupCount > 0 ? CUDNN_STATUS_SUCCESS : CUDNN_STATUS_BAD_PARAM;
}

cudnnStatus_t cudnnSetConvolutionMathType(cudnnConvolutionDescriptor_t convDesc, cudnnMathType_t mathType) {
  convDesc->math = mathType;
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnGetConvolutionMathType(cudnnConvolutionDescriptor_t convDesc, cudnnMathType_t* mathType) {
  *mathType = convDesc->math;
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnGetConvolution2dForwardOutputDim(cudnnConvolutionDescriptor_t convDesc,
                                                    cudnnTensorDescriptor_t inputTensorDesc,
                                                    cudnnFilterDescriptor_t filterDesc, int* n, int* c, int* h,
                                                    int* w) {
  *n = static_cast<int>(inputTensorDesc->n);
  *c = static_cast<int>(filterDesc->n);
  *h = static_cast<int>(convDesc->output(0, inputTensorDesc->h, filterDesc->h));
  *w = static_cast<int>(convDesc->output(1, inputTensorDesc->w, filterDesc->w));
  const bool fits = *h > 0 && *w > 0 && inputTensorDesc->c == filterDesc->c * convDesc->groups;
  return fits ? CUDNN_STATUS_SUCCESS : CUDNN_STATUS_BAD_PARAM;
}

// The passes differ in the order of their arguments, so all three name them x, w and y.
using Handle = cudnnHandle_t;
using Image = cudnnTensorDescriptor_t;
using Filter = cudnnFilterDescriptor_t;
using Convolution = cudnnConvolutionDescriptor_t;

cudnnStatus_t cudnnGetConvolutionForwardAlgorithm_v7(Handle handle, Image x, Filter w, Convolution c, Image y,
                                                     int wanted, int* found, cudnnConvolutionFwdAlgoPerf_t* results) {
  return search(forward, handle, {*x, *w, *y, *c}, wanted, found, results);
}
cudnnStatus_t cudnnGetConvolutionBackwardDataAlgorithm_v7(Handle handle, Filter w, Image y, Convolution c, Image x,
                                                          int wanted, int* found,
                                                          cudnnConvolutionBwdDataAlgoPerf_t* results) {
  return search(backward_data, handle, {*x, *w, *y, *c}, wanted, found, results);
}
cudnnStatus_t cudnnGetConvolutionBackwardFilterAlgorithm_v7(Handle handle, Image x, Image y, Convolution c, Filter w,
                                                            int wanted, int* found,
                                                            cudnnConvolutionBwdFilterAlgoPerf_t* results) {
  return search(backward_filter, handle, {*x, *w, *y, *c}, wanted, found, results);
}

cudnnStatus_t cudnnGetConvolutionForwardWorkspaceSize(Handle, Image, Filter w, Convolution, Image,
                                                      cudnnConvolutionFwdAlgo_t algo, size_t* bytes) {
  return workspace_size(algo, w->type, bytes);
}
cudnnStatus_t cudnnGetConvolutionBackwardDataWorkspaceSize(Handle, Filter w, Image, Convolution, Image,
                                                           cudnnConvolutionBwdDataAlgo_t algo, size_t* bytes) {
  return workspace_size(algo, w->type, bytes);
}
cudnnStatus_t cudnnGetConvolutionBackwardFilterWorkspaceSize(Handle, Image, Image, Convolution, Filter w,
                                                             cudnnConvolutionBwdFilterAlgo_t algo, size_t* bytes) {
  return workspace_size(algo, w->type, bytes);
}

cudnnStatus_t cudnnConvolutionForward(Handle handle, const void* alpha, Image x, const void* x_data, Filter w,
                                      const void* w_data, Convolution c, cudnnConvolutionFwdAlgo_t algo,
                                      void* workspace, size_t bytes, const void* beta, Image y, void* y_data) {
  return convolve<forward>(handle, {*x, *w, *y, *c}, {x_data, w_data, y_data}, algo, workspace, bytes, alpha, beta);
}
cudnnStatus_t cudnnConvolutionBackwardData(Handle handle, const void* alpha, Filter w, const void* w_data, Image y,
                                           const void* y_data, Convolution c, cudnnConvolutionBwdDataAlgo_t algo,
                                           void* workspace, size_t bytes, const void* beta, Image x, void* x_data) {
  return convolve<backward_data>(handle, {*x, *w, *y, *c}, {x_data, w_data, y_data}, algo, workspace, bytes, alpha,
                                 beta);
}
cudnnStatus_t cudnnConvolutionBackwardFilter(Handle handle, const void* alpha, Image x, const void* x_data, Image y,
                                             const void* y_data, Convolution c, cudnnConvolutionBwdFilterAlgo_t algo,
                                             void* workspace, size_t bytes, const void* beta, Filter w, void* w_data) {
  return convolve<backward_filter>(handle, {*x, *w, *y, *c}, {x_data, w_data, y_data}, algo, workspace, bytes, alpha,
                                   beta);
}
