// The CUDA runtime's statuses as Errors, and owners of its streams and events.
#pragma once

#include <cuda_runtime_api.h>

#include <memory>
#include <shared_mutex>
#include <type_traits>

#include "engine/function_ref.h"

namespace shoal::detail {

// An Error that names the call and the device, unless the status is success.
void check(cudaError_t status, const char* call, int device);

// For this thread. The device before it is not restored, since choosing a GPU takes memory on it, and a rank must
// touch no GPU but its own.
void make_current(int device);
// The same with no call, if it is the last that shoal chose on this thread. The program may have chosen another since,
// so this is only for calls that name a stream or an event, and then work all the same or fail.
void keep_current(int device);
// For such calls, any GPU that is in use may be the current one. So this chooses only if this thread has none yet.
void have_current(int device);

// Makes a launch on that GPU, and checks it.
void launch_on(int device, FunctionRef<cudaError_t()> launch);

// Taking or freeing memory may wait for every GPU's kernels, and meanwhile hold up other threads' launches. If only
// some ranks of this process have launched a collective, that is a deadlock. So those calls share this lock, and the
// launch has it alone.
std::shared_mutex& memory_calls();

// False under SHOAL_NCCL=0.
bool nccl_allowed();

// Owns a handle of one of NVIDIA's libraries.
template <auto destroy>
struct Destroy {
  void operator()(auto* handle) const { static_cast<void>(destroy(handle)); }
};
template <class Handle, auto destroy>
using Owned = std::unique_ptr<std::remove_pointer_t<Handle>, Destroy<destroy>>;

// A queue of work on one device, with no order against CUDA's default stream.
class CudaStream {
 public:
  explicit CudaStream(int device);
  int device() const { return device_; }
  cudaStream_t get() const { return stream_.get(); }
  void copy(void* to, const void* from, std::size_t bytes, cudaMemcpyKind kind) const;
  void synchronize() const;

 private:
  int device_;
  Owned<cudaStream_t, cudaStreamDestroy> stream_;
};

// A point in a stream of one device. Until it is recorded, it lies in the past.
class CudaEvent {
 public:
  explicit CudaEvent(int device, unsigned flags = cudaEventDisableTiming);
  void record(const CudaStream& stream);
  // Makes the stream, of any device, wait for the latest record. The host goes on.
  void block(const CudaStream& stream) const;
  bool reached() const;
  void synchronize() const;
  // Both must have been reached, and made with timing.
  float milliseconds_since(const CudaEvent& start) const;

 private:
  int device_;
  bool recorded_ = false;
  Owned<cudaEvent_t, cudaEventDestroy> event_;
};

}  // namespace shoal::detail
