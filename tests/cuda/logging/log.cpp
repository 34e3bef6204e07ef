// The functions of the four libraries. Each counts itself, and fills in what its caller reads.
#include "tests/cuda/logging/log.h"

#include <cublasLt.h>
#include <cublas_v2.h>
#include <cudnn.h>
#include <nccl.h>

#include <array>
#include <atomic>
#include <cstdio>
#include <cstring>
#include <mutex>
#include <set>
#include <tuple>
#include <utility>

#include "tests/cuda/stand_in/stand_in.h"

struct cudnnTensorStruct {
  std::array<int, 4> sizes;
};
struct cudnnFilterStruct : cudnnTensorStruct {};
struct cudnnConvolutionStruct {
  std::array<int, 2> padding, stride, dilation;
};

namespace {

std::mutex mutex;
logging::Log& the_log = *new logging::Log;  // never destroyed: static objects call CUDA from their destructors
thread_local int current_device = 0;

// Becomes the status for success, which is 0 in all four libraries.
struct Success {
  template <class Status>
  operator Status() const {
    return Status{};
  }
};

Success count(const char* function, std::size_t copied_bytes = 0) {
  const std::lock_guard lock(mutex);
  ++the_log.calls[function];
  the_log.copied_bytes += static_cast<std::int64_t>(copied_bytes);
  return {};
}

template <class T, class Value>
Success give(const char* function, T* result, Value value) {
  *result = value;
  return count(function);
}

// For device memory or a handle: an address that nothing else has, and that ends the process if it is read.
template <class Pointer>
Success make(const char* function, Pointer* result, std::size_t bytes = 1) {
  static std::atomic<std::uintptr_t> next = std::uintptr_t{1} << 60;
  return give(function, result, reinterpret_cast<Pointer>(next.fetch_add((bytes + 255) / 256 * 256)));  // NOLINT
}

template <class T>
Success destroy(const char* function, T* descriptor) {
  delete descriptor;
  return count(function);
}

// The GPUs are behind the host: an event is not reached when it is first asked about, unless it has been waited for.
bool set_pending(cudaEvent_t event, bool pending) {
  static auto& events = *new std::set<cudaEvent_t>;
  const std::lock_guard lock(mutex);
  return pending ? !events.insert(event).second : events.erase(event) != 0;  // whether it was
}

Success multiply(const char* function, cudaDataType type, std::int64_t leading_dimensions) {
  count(function);
  const std::lock_guard lock(mutex);
  if (type == CUDA_R_16BF && leading_dimensions % 8 != 0) ++the_log.unaligned_products;
  return {};
}

// No offers, so the caller takes its fallback, which needs no workspace.
Success search(const char* function, int* found) { return give(function, found, 0); }

}  // namespace

logging::Log logging::take_log() {
  const std::lock_guard lock(mutex);
  return std::exchange(the_log, {});
}

shoal::detail::AttentionGraph shoal::detail::build_attention_graph(cudnnHandle_t /*handle*/,
                                                                   const AttentionProblem& problem) {
  count(__func__);
  return {.run = [problem](std::span<void* const> /*data*/, void* /*workspace*/) {
    count("cudnnBackendExecute");
    const std::lock_guard lock(mutex);
    the_log.attention_problems.insert(problem);
    return std::string();
  }};
}

// The kernels are the simulated plug-in's, which launch through the stand-in's interface. None of them ever runs.
namespace stand_in {
cudaError_t launch(dim3, dim3, cudaStream_t, std::function<void()>) { return count("cudaLaunchKernelEx"); }  // NOLINT
uint3 threadIdx, blockIdx, blockDim, gridDim;
void sync_block() {}
unsigned shuffle(unsigned, unsigned, unsigned) { return 0; }
}  // namespace stand_in

// clang-format off
// NOLINTBEGIN(readability-named-parameter, readability-inconsistent-declaration-parameter-name)
const char* cudaGetErrorString(cudaError_t) { return ""; }
cudaError_t cudaGetLastError() { return count(__func__); }
cudaError_t cudaDriverGetVersion(int* version) { return give(__func__, version, CUDART_VERSION); }
cudaError_t cudaGetDeviceCount(int* devices) { return give(__func__, devices, 8); }
cudaError_t cudaGetDevice(int* device) { return give(__func__, device, current_device); }
cudaError_t cudaSetDevice(int device) { return give(__func__, &current_device, device); }
cudaError_t cudaDeviceGetPCIBusId(char* id, int size, int device) {
  std::snprintf(id, static_cast<std::size_t>(size), "%d", device);
  return count(__func__);
}
cudaError_t cudaDeviceGetAttribute(int* major, cudaDeviceAttr, int) { return give(__func__, major, 9); }
cudaError_t cudaDeviceCanAccessPeer(int* can, int, int) { return give(__func__, can, 1); }
cudaError_t cudaDeviceEnablePeerAccess(int, unsigned) { return count(__func__); }
cudaError_t cudaMalloc(void** block, size_t bytes) { return make(__func__, block, bytes); }
cudaError_t cudaFree(void*) { return count(__func__); }
cudaError_t cudaHostAlloc(void** block, size_t bytes, unsigned) { return give(__func__, block, new char[bytes]); }
// What the host reads back is large and finite as float32 and float64, so that clipping has work to do.
cudaError_t cudaMemcpyAsync(void* to, const void*, size_t bytes, cudaMemcpyKind kind, cudaStream_t) {
  if (kind == cudaMemcpyDeviceToHost) std::memset(to, 0x42, bytes);
  return count(__func__, bytes);
}
cudaError_t cudaMemcpyPeerAsync(void*, int, const void*, int, size_t bytes, cudaStream_t) { return count(__func__, bytes); }
cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned) { return make(__func__, stream); }
cudaError_t cudaStreamDestroy(cudaStream_t) { return count(__func__); }
cudaError_t cudaStreamSynchronize(cudaStream_t) { return count(__func__); }
cudaError_t cudaStreamWaitEvent(cudaStream_t, cudaEvent_t, unsigned) { return count(__func__); }
cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) { return make(__func__, event); }
cudaError_t cudaEventDestroy(cudaEvent_t) { return count(__func__); }
cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t) {
  set_pending(event, true);
  return count(__func__);
}
cudaError_t cudaEventQuery(cudaEvent_t event) {
  count(__func__);
  return set_pending(event, false) ? cudaErrorNotReady : cudaSuccess;
}
cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  set_pending(event, false);
  return count(__func__);
}
cudaError_t cudaEventElapsedTime(float* elapsed, cudaEvent_t, cudaEvent_t) { return give(__func__, elapsed, 1.0F); }

using Blas = cublasHandle_t;
using Transpose = cublasOperation_t;
const char* cublasGetStatusString(cublasStatus_t) { return ""; }
cublasStatus_t cublasCreate(Blas* handle) { return make(__func__, handle); }
cublasStatus_t cublasDestroy(Blas) { return count(__func__); }
cublasStatus_t cublasSetStream(Blas, cudaStream_t) { return count(__func__); }
cublasStatus_t cublasSetMathMode(Blas, cublasMath_t) { return count(__func__); }
cublasStatus_t cublasGemmEx_64(Blas, Transpose, Transpose, int64_t, int64_t, int64_t, const void*, const void*,
    cudaDataType type, int64_t a, const void*, cudaDataType, int64_t b, const void*, void*, cudaDataType, int64_t c,
    cublasComputeType_t, cublasGemmAlgo_t) { return multiply(__func__, type, a | b | c); }
cublasStatus_t cublasGemmStridedBatchedEx_64(Blas, Transpose, Transpose, int64_t, int64_t, int64_t, const void*,
    const void*, cudaDataType type, int64_t a, long long, const void*, cudaDataType, int64_t b, long long, const void*,
    void*, cudaDataType, int64_t c, long long, int64_t, cublasComputeType_t, cublasGemmAlgo_t) {
  return multiply(__func__, type, a | b | c);
}

using Lt = cublasLtHandle_t;
using Product = cublasLtMatmulDesc_t;
using Layout = cublasLtMatrixLayout_t;
using Wishes = cublasLtMatmulPreference_t;
cublasStatus_t cublasLtCreate(Lt* handle) { return make(__func__, handle); }
cublasStatus_t cublasLtDestroy(Lt) { return count(__func__); }
cublasStatus_t cublasLtMatmulDescCreate(Product* made, cublasComputeType_t, cudaDataType) { return make(__func__, made); }
cublasStatus_t cublasLtMatmulDescDestroy(Product) { return count(__func__); }
cublasStatus_t cublasLtMatmulDescSetAttribute(Product, cublasLtMatmulDescAttributes_t, const void*, size_t) {
  return count(__func__);
}
cublasStatus_t cublasLtMatrixLayoutCreate(Layout* made, cudaDataType type, uint64_t, uint64_t, int64_t leading) {
  return give(__func__, made, new cublasLtMatrixLayoutOpaque_t{{type, static_cast<uint64_t>(leading)}});
}
cublasStatus_t cublasLtMatrixLayoutDestroy(Layout layout) { return destroy(__func__, layout); }
cublasStatus_t cublasLtMatmulPreferenceCreate(Wishes* made) { return make(__func__, made); }
cublasStatus_t cublasLtMatmulPreferenceDestroy(Wishes) { return count(__func__); }
cublasStatus_t cublasLtMatmulPreferenceSetAttribute(Wishes, cublasLtMatmulPreferenceAttributes_t, const void*, size_t) {
  return count(__func__);
}
cublasStatus_t cublasLtMatmulAlgoGetHeuristic(Lt, Product, Layout, Layout, Layout, Layout, Wishes, int,
    cublasLtMatmulHeuristicResult_t* best, int* found) {
  *best = {};
  return give(__func__, found, 1);
}
cublasStatus_t cublasLtMatmul(Lt, Product, const void*, const void*, Layout a, const void*, Layout b, const void*,
    const void*, Layout, void*, Layout d, const cublasLtMatmulAlgo_t*, void*, size_t, cudaStream_t) {
  return multiply(__func__, static_cast<cudaDataType>(a->data[0]),
      static_cast<int64_t>(a->data[1] | b->data[1] | d->data[1]));
}

using Dnn = cudnnHandle_t;
using Image = cudnnTensorDescriptor_t;
using Filter = cudnnFilterDescriptor_t;
using Conv = cudnnConvolutionDescriptor_t;
size_t cudnnGetVersion() { return CUDNN_VERSION; }
const char* cudnnGetErrorString(cudnnStatus_t) { return ""; }
void cudnnGetLastErrorString(char*, size_t) {}
cudnnStatus_t cudnnCreate(Dnn* handle) { return make(__func__, handle); }
cudnnStatus_t cudnnDestroy(Dnn) { return count(__func__); }
cudnnStatus_t cudnnSetStream(Dnn, cudaStream_t) { return count(__func__); }
cudnnStatus_t cudnnCreateTensorDescriptor(Image* x) { return give(__func__, x, new cudnnTensorStruct); }
cudnnStatus_t cudnnCreateFilterDescriptor(Filter* w) { return give(__func__, w, new cudnnFilterStruct); }
cudnnStatus_t cudnnCreateConvolutionDescriptor(Conv* c) { return give(__func__, c, new cudnnConvolutionStruct); }
cudnnStatus_t cudnnDestroyTensorDescriptor(Image x) { return destroy(__func__, x); }
cudnnStatus_t cudnnDestroyFilterDescriptor(Filter w) { return destroy(__func__, w); }
cudnnStatus_t cudnnDestroyConvolutionDescriptor(Conv c) { return destroy(__func__, c); }
cudnnStatus_t cudnnSetTensor4dDescriptor(Image x, cudnnTensorFormat_t, cudnnDataType_t, int n, int c, int h, int w) {
  return give(__func__, &x->sizes, std::array{n, c, h, w});
}
cudnnStatus_t cudnnSetFilter4dDescriptor(Filter f, cudnnDataType_t, cudnnTensorFormat_t, int k, int c, int h, int w) {
  return give(__func__, &f->sizes, std::array{k, c, h, w});
}
cudnnStatus_t cudnnSetConvolution2dDescriptor(Conv c, int pad_y, int pad_x, int stride_y, int stride_x, int dilation_y,
    int dilation_x, cudnnConvolutionMode_t, cudnnDataType_t) {
  return give(__func__, c, cudnnConvolutionStruct{{pad_y, pad_x}, {stride_y, stride_x}, {dilation_y, dilation_x}});
}
cudnnStatus_t cudnnSetConvolutionGroupCount(Conv, int) { return count(__func__); }
cudnnStatus_t cudnnSetConvolutionMathType(Conv, cudnnMathType_t) { return count(__func__); }
cudnnStatus_t cudnnGetConvolution2dForwardOutputDim(Conv c, Image x, Filter f, int* n, int* k, int* h, int* w) {
  const auto side = [&](int axis) {
    const int reach = (f->sizes.at(axis + 2) - 1) * c->dilation.at(axis) + 1;
    return (x->sizes.at(axis + 2) + 2 * c->padding.at(axis) - reach) / c->stride.at(axis) + 1;
  };
  std::tie(*n, *k, *h, *w) = std::tuple(x->sizes[0], f->sizes[0], side(0), side(1));
  return count(__func__);
}
cudnnStatus_t cudnnGetConvolutionForwardAlgorithm_v7(Dnn, Image, Filter, Conv, Image, int, int* found,
    cudnnConvolutionFwdAlgoPerf_t*) { return search(__func__, found); }
cudnnStatus_t cudnnGetConvolutionBackwardDataAlgorithm_v7(Dnn, Filter, Image, Conv, Image, int, int* found,
    cudnnConvolutionBwdDataAlgoPerf_t*) { return search(__func__, found); }
cudnnStatus_t cudnnGetConvolutionBackwardFilterAlgorithm_v7(Dnn, Image, Image, Conv, Filter, int, int* found,
    cudnnConvolutionBwdFilterAlgoPerf_t*) { return search(__func__, found); }
cudnnStatus_t cudnnGetConvolutionForwardWorkspaceSize(Dnn, Image, Filter, Conv, Image, cudnnConvolutionFwdAlgo_t,
    size_t* bytes) { return give(__func__, bytes, 0U); }
cudnnStatus_t cudnnGetConvolutionBackwardDataWorkspaceSize(Dnn, Filter, Image, Conv, Image,
    cudnnConvolutionBwdDataAlgo_t, size_t* bytes) { return give(__func__, bytes, 0U); }
cudnnStatus_t cudnnGetConvolutionBackwardFilterWorkspaceSize(Dnn, Image, Image, Conv, Filter,
    cudnnConvolutionBwdFilterAlgo_t, size_t* bytes) { return give(__func__, bytes, 0U); }
cudnnStatus_t cudnnConvolutionForward(Dnn, const void*, Image, const void*, Filter, const void*, Conv,
    cudnnConvolutionFwdAlgo_t, void*, size_t, const void*, Image, void*) { return count(__func__); }
cudnnStatus_t cudnnConvolutionBackwardData(Dnn, const void*, Filter, const void*, Image, const void*, Conv,
    cudnnConvolutionBwdDataAlgo_t, void*, size_t, const void*, Image, void*) { return count(__func__); }
cudnnStatus_t cudnnConvolutionBackwardFilter(Dnn, const void*, Image, const void*, Image, const void*, Conv,
    cudnnConvolutionBwdFilterAlgo_t, void*, size_t, const void*, Filter, void*) { return count(__func__); }

using Comm = ncclComm_t;
using Type = ncclDataType_t;
using Stream = cudaStream_t;
const char* ncclGetErrorString(ncclResult_t) { return ""; }
const char* ncclGetLastError(Comm) { return ""; }
ncclResult_t ncclGetUniqueId(ncclUniqueId*) { return count(__func__); }
ncclResult_t ncclCommInitRankConfig(Comm* comm, int, ncclUniqueId, int, ncclConfig_t*) { return make(__func__, comm); }
ncclResult_t ncclCommInitAll(Comm* comms, int ranks, const int*) {
  for (int rank = 0; rank < ranks; ++rank) make(__func__, &comms[rank]);
  return ncclSuccess;
}
ncclResult_t ncclCommGetAsyncError(Comm, ncclResult_t* state) { return give(__func__, state, ncclSuccess); }
ncclResult_t ncclCommFinalize(Comm) { return count(__func__); }
ncclResult_t ncclCommDestroy(Comm) { return count(__func__); }
ncclResult_t ncclCommAbort(Comm) { return count(__func__); }
ncclResult_t ncclGroupStart() { return count(__func__); }
ncclResult_t ncclGroupEnd() { return count(__func__); }
ncclResult_t ncclAllReduce(const void*, void*, size_t, Type, ncclRedOp_t, Comm, Stream) { return count(__func__); }
ncclResult_t ncclBroadcast(const void*, void*, size_t, Type, int, Comm, Stream) { return count(__func__); }
ncclResult_t ncclReduce(const void*, void*, size_t, Type, ncclRedOp_t, int, Comm, Stream) { return count(__func__); }
ncclResult_t ncclAllGather(const void*, void*, size_t, Type, Comm, Stream) { return count(__func__); }
ncclResult_t ncclReduceScatter(const void*, void*, size_t, Type, ncclRedOp_t, Comm, Stream) { return count(__func__); }
ncclResult_t ncclSend(const void*, size_t, Type, int, Comm, Stream) { return count(__func__); }
ncclResult_t ncclRecv(void*, size_t, Type, int, Comm, Stream) { return count(__func__); }
// NOLINTEND(readability-named-parameter, readability-inconsistent-declaration-parameter-name)
// clang-format on
