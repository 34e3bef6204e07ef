// Checked calls into the CUDA runtime.
#include "engine/cuda/runtime.h"

#include <cstdlib>
#include <string_view>

#include "engine/require.h"

namespace shoal::detail {
namespace {

thread_local int last_chosen = -1;

}  // namespace

void check(cudaError_t status, const char* call, int device) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // or the next caller to ask would take the blame
  const std::string message = fmt::format("{} failed on cuda:{}: {} (CUDA error {}).", call, device,
                                          cudaGetErrorString(status), static_cast<int>(status));
  if (status == cudaErrorMemoryAllocation)
    throw OutOfMemory(message + " Use a smaller batch, or a GPU with more room.");
  if (status == cudaErrorNoKernelImageForDevice || status == cudaErrorUnsupportedPtxVersion) {
    throw Error(message + " Add this GPU's architecture to the build option gpu_architectures.");
  }
  const bool sticky = status >= cudaErrorIllegalAddress && status <= cudaErrorLaunchFailure;
  throw Error(message + (sticky ? " An earlier kernel may be the cause: CUDA_LAUNCH_BLOCKING=1 finds it." : ""));
}

void make_current(int device) {
  check(cudaSetDevice(device), "cudaSetDevice", device);
  last_chosen = device;
}

void keep_current(int device) {
  if (device != last_chosen) make_current(device);
}

void have_current(int device) {
  if (last_chosen < 0) make_current(device);
}

void launch_on(int device, FunctionRef<cudaError_t()> launch) {
  keep_current(device);
  cudaError_t status = launch();
  if (int current = device; status != cudaSuccess && cudaGetDevice(&current) == cudaSuccess && current != device) {
    cudaGetLastError();  // the program has called cudaSetDevice itself, and a launch on another GPU's stream fails
    make_current(device);
    status = launch();
  }
  check(status, "cudaLaunchKernelEx", device);
}

std::shared_mutex& memory_calls() {
  static auto* const mutex = new std::shared_mutex;  // tensors are still freed after static destructors have run
  return *mutex;
}

bool nccl_allowed() {
  const char* setting = std::getenv("SHOAL_NCCL");
  return setting == nullptr || setting != std::string_view("0");
}

CudaStream::CudaStream(int device) : device_(device) {
  make_current(device);
  cudaStream_t stream = nullptr;
  check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "cudaStreamCreateWithFlags", device);
  stream_.reset(stream);
}

void CudaStream::copy(void* to, const void* from, std::size_t bytes, cudaMemcpyKind kind) const {
  check(cudaMemcpyAsync(to, from, bytes, kind, get()), "cudaMemcpyAsync", device_);
}

void CudaStream::synchronize() const { check(cudaStreamSynchronize(get()), "cudaStreamSynchronize", device_); }

CudaEvent::CudaEvent(int device, unsigned flags) : device_(device) {
  make_current(device);
  cudaEvent_t event = nullptr;
  check(cudaEventCreateWithFlags(&event, flags), "cudaEventCreateWithFlags", device);
  event_.reset(event);
}

void CudaEvent::record(const CudaStream& stream) {
  check(cudaEventRecord(event_.get(), stream.get()), "cudaEventRecord", device_);
  recorded_ = true;
}

void CudaEvent::block(const CudaStream& stream) const {
  if (recorded_) check(cudaStreamWaitEvent(stream.get(), event_.get()), "cudaStreamWaitEvent", device_);
}

bool CudaEvent::reached() const {
  const cudaError_t status = cudaEventQuery(event_.get());
  if (status == cudaErrorNotReady) {
    cudaGetLastError();
    return false;
  }
  check(status, "cudaEventQuery", device_);
  return true;
}

void CudaEvent::synchronize() const { check(cudaEventSynchronize(event_.get()), "cudaEventSynchronize", device_); }

float CudaEvent::milliseconds_since(const CudaEvent& start) const {
  float elapsed = 0;
  check(cudaEventElapsedTime(&elapsed, start.event_.get(), event_.get()), "cudaEventElapsedTime", device_);
  return elapsed;
}

}  // namespace shoal::detail
