// The CUDA runtime on the simulated machine. Devices 0 and 1, 2 and 3 and so on can reach each other as peers.
#include <cstdio>
#include <cstring>
#include <set>
#include <utility>

#include "tests/cuda/stand_in/machine.h"

using stand_in::current_device;
using stand_in::machine;
using stand_in::refuse;

struct CUevent_st {
  using Time = std::chrono::steady_clock::time_point;
  int device = 0;
  bool timed = false;
  stand_in::Mark mark{};
  bool asked = false;
  std::shared_ptr<Time> time{};
  double slow_milliseconds = 0;
};

namespace {

using Lock = std::unique_lock<std::mutex>;

thread_local cudaError_t last_error = cudaSuccess;

struct Runtime {
  std::map<cudaEvent_t, std::unique_ptr<CUevent_st>> events;
  std::map<const char*, std::vector<char>, std::greater<>> pinned;
  std::set<std::pair<int, int>> peers;
};
Runtime& runtime() {
  static Runtime& instance = *new Runtime;  // lives as long as the machine
  return instance;
}

// What every call shares: the lock, injected and sticky errors, and the thread's last error.
template <class Body>
cudaError_t call(std::string_view name, Body body) {
  Lock lock(machine().mutex);
  cudaError_t status = cudaErrorUnknown;
  if (machine().settings.failing_call == name) {
    machine().settings.failing_call.clear();
  } else {
    status = machine().fault.empty() ? body(lock) : cudaSuccess;
  }
  if (status == cudaSuccess && !machine().fault.empty()) status = cudaErrorLaunchFailure;
  if (status != cudaSuccess) last_error = status;
  return status;
}

template <class Body>
cudaError_t on_stream(std::string_view name, cudaStream_t handle, Body body) {
  return call(name, [&](Lock& lock) {
    const auto stream = machine().stream(handle);
    return stream ? body(lock, stream)
                  : refuse(cudaErrorInvalidResourceHandle, name, "the default stream, or a dead one");
  });
}

template <class Body>
cudaError_t on_event(std::string_view name, cudaEvent_t event, Body body) {
  return call(name, [&](Lock& lock) {
    return runtime().events.contains(event) ? body(lock) : refuse(cudaErrorInvalidResourceHandle, name, "a dead event");
  });
}

bool exists(int device) { return device >= 0 && device < machine().devices; }
bool can_reach(int device, int peer) { return device != peer && device / 2 == peer / 2; }

bool is_pinned(const void* data, std::size_t size) {
  const auto* first = static_cast<const char*>(data);
  const auto found = runtime().pinned.lower_bound(first);
  return found != runtime().pinned.end() && first + size <= found->first + found->second.size();
}

bool known_to_host(const stand_in::Mark& mark) {
  return !mark.stream || machine().host[mark.stream->id] >= mark.clock.at(mark.stream->id);
}

}  // namespace

cudaError_t stand_in::launch(dim3 grid, dim3 block, cudaStream_t stream, std::function<void()> kernel) {
  constexpr const char* name = "cudaLaunchKernelEx";
  return on_stream(name, stream, [&](Lock&, const auto& queue) {
    if (queue->device != current_device()) {
      if (machine().settings.program_sets_device) return cudaErrorInvalidResourceHandle;
      return refuse(cudaErrorInvalidResourceHandle, name, "the stream is not of the current device");
    }
    if (grid.x == 0 || grid.x > INT32_MAX || block.x == 0 || block.x > 1024 ||
        grid.y * grid.z * block.y * block.z != 1) {
      return refuse(cudaErrorInvalidConfiguration, name, "the grid or the block is empty or too large");
    }
    ++machine().counts.launches;
    machine().enqueue(*queue, {.name = "a kernel", .run = [=] { run_threads(grid.x, block.x, kernel); }});
    return cudaSuccess;
  });
}

cudaError_t cudaGetLastError() { return std::exchange(last_error, cudaSuccess); }

const char* cudaGetErrorString(cudaError_t error) {
  const Lock lock(machine().mutex);
  thread_local std::string text;
  text = machine().fault.empty() ? "simulated error " + std::to_string(error) : machine().fault;
  return text.c_str();
}

cudaError_t cudaDriverGetVersion(int* driverVersion) {
  *driverVersion = CUDART_VERSION;
  return cudaSuccess;
}

cudaError_t cudaGetDeviceCount(int* count) {
  return call("cudaGetDeviceCount", [&](Lock&) {
    if (machine().devices == 0) return cudaErrorNoDevice;
    *count = machine().devices;
    return cudaSuccess;
  });
}

cudaError_t cudaGetDevice(int* device) {
  *device = current_device();
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int device) {
  return call("cudaSetDevice", [&](Lock&) {
    if (!exists(device)) return cudaErrorInvalidDevice;
    current_device() = device;
    machine().contexts[device] = true;
    return cudaSuccess;
  });
}

cudaError_t cudaDeviceGetPCIBusId(char* pciBusId, int len, int device) {
  std::snprintf(pciBusId, static_cast<std::size_t>(len), "0000:%02x:00.0", device);
  return call("cudaDeviceGetPCIBusId", [&](Lock&) { return exists(device) ? cudaSuccess : cudaErrorInvalidDevice; });
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attr, int device) {
  return call("cudaDeviceGetAttribute", [&](Lock&) {
    if (attr != cudaDevAttrComputeCapabilityMajor) return cudaErrorInvalidValue;
    *value = device == machine().settings.old_device ? 7 : 8;
    return exists(device) ? cudaSuccess : cudaErrorInvalidDevice;
  });
}

cudaError_t cudaDeviceCanAccessPeer(int* canAccessPeer, int device, int peerDevice) {
  *canAccessPeer = can_reach(device, peerDevice) ? 1 : 0;
  return call("cudaDeviceCanAccessPeer",
              [&](Lock&) { return exists(device) && exists(peerDevice) ? cudaSuccess : cudaErrorInvalidDevice; });
}

cudaError_t cudaDeviceEnablePeerAccess(int peerDevice, unsigned int flags) {
  return call("cudaDeviceEnablePeerAccess", [&](Lock&) {
    if (flags != 0) return cudaErrorInvalidValue;
    if (!exists(peerDevice) || !can_reach(current_device(), peerDevice)) return cudaErrorInvalidDevice;
    return runtime().peers.emplace(current_device(), peerDevice).second ? cudaSuccess
                                                                        : cudaErrorPeerAccessAlreadyEnabled;
  });
}

cudaError_t cudaMalloc(void** devPtr, size_t size) {
  return call("cudaMalloc", [&](Lock&) {
    ++machine().counts.mallocs;
    if (machine().half_launched > 0) ++machine().counts.risky_mallocs;
    *devPtr = size == 0 ? nullptr : machine().allocate(current_device(), size);
    return *devPtr != nullptr || size == 0 ? cudaSuccess : cudaErrorMemoryAllocation;
  });
}

// The real one may wait for the device and need not, so this counts as a wait and orders nothing.
cudaError_t cudaFree(void* devPtr) {
  return call("cudaFree", [&](Lock&) {
    ++machine().counts.host_waits;
    if (devPtr == nullptr || machine().release(devPtr)) return cudaSuccess;
    return refuse(cudaErrorInvalidValue, "cudaFree", "not a live allocation");
  });
}

cudaError_t cudaHostAlloc(void** pHost, size_t size, unsigned int /*flags*/) {
  return call("cudaHostAlloc", [&](Lock&) {
    ++machine().counts.mallocs;
    if (machine().half_launched > 0) ++machine().counts.risky_mallocs;
    std::vector<char> memory(size, '\xFF');
    *pHost = memory.data();
    runtime().pinned[static_cast<char*>(*pHost)] = std::move(memory);
    return cudaSuccess;
  });
}

cudaError_t cudaMemcpyAsync(void* dst, const void* src, size_t count, cudaMemcpyKind kind, cudaStream_t stream) {
  constexpr const char* name = "cudaMemcpyAsync";
  return on_stream(name, stream, [&](Lock& lock, const auto& queue) {
    const bool upload = kind == cudaMemcpyHostToDevice;
    const bool download = kind == cudaMemcpyDeviceToHost;
    const auto fits = [&](const void* data, bool on_host) {
      return on_host ? machine().block_at(data) == nullptr : machine().owns(queue->device, data, count);
    };
    if (!fits(dst, download) || !fits(src, upload)) {
      return refuse(cudaErrorInvalidValue, name, "a range is not where the kind and the stream's device say");
    }
    const auto* first = static_cast<const char*>(src);
    machine().enqueue(*queue, {.name = name, .run = [=, given = std::vector(first, first + (upload ? count : 0))] {
                                 if (!std::equal(given.begin(), given.end(), first)) {
                                   machine().report("the host changed a buffer before its upload had run");
                                 }
                                 std::memcpy(dst, src, count);
                               }});
    if ((upload || download) && !is_pinned(upload ? src : dst, count)) machine().wait(lock, machine().mark(queue));
    return cudaSuccess;
  });
}

cudaError_t cudaMemcpyPeerAsync(void* dst, int dstDevice, const void* src, int srcDevice, size_t count,
                                cudaStream_t stream) {
  constexpr const char* name = "cudaMemcpyPeerAsync";
  return on_stream(name, stream, [&](Lock&, const auto& queue) {
    if (!machine().owns(dstDevice, dst, count) || !machine().owns(srcDevice, src, count)) {
      return refuse(cudaErrorInvalidValue, name, "a range is not on the device named for it");
    }
    const auto copy = [=, direct = runtime().peers.contains({srcDevice, dstDevice})] {
      std::memcpy(dst, src, count);
      ++(direct ? machine().counts.direct_peer_copies : machine().counts.staged_peer_copies);
    };
    machine().enqueue(*queue, {.name = name, .run = copy, .crosses_devices = true});
    return cudaSuccess;
  });
}

cudaError_t cudaMemsetAsync(void* devPtr, int value, size_t count, cudaStream_t stream) {
  constexpr const char* name = "cudaMemsetAsync";
  return on_stream(name, stream, [&](Lock&, const auto& queue) {
    if (!machine().owns(queue->device, devPtr, count)) {
      return refuse(cudaErrorInvalidValue, name, "the range is not on the stream's device");
    }
    machine().enqueue(*queue, {.name = name, .run = [=] { std::memset(devPtr, value, count); }});
    return cudaSuccess;
  });
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* pStream, unsigned int /*flags*/) {
  return call("cudaStreamCreateWithFlags", [&](Lock&) {
    *pStream = machine().create_stream(current_device());
    return cudaSuccess;
  });
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
  return on_stream("cudaStreamDestroy", stream, [&](Lock&, const auto&) {
    machine().destroy_stream(stream);
    return cudaSuccess;
  });
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  return on_stream("cudaStreamSynchronize", stream, [&](Lock& lock, const auto& queue) {
    machine().wait(lock, machine().mark(queue));
    return cudaSuccess;
  });
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned int /*flags*/) {
  constexpr const char* name = "cudaStreamWaitEvent";
  return on_stream(name, stream, [&](Lock&, const auto& queue) {
    if (!runtime().events.contains(event) || !event->mark.stream) {
      return refuse(cudaErrorInvalidResourceHandle, name, "a dead event, or one never recorded, which orders nothing");
    }
    machine().enqueue(*queue, {.name = name, .ready = [mark = event->mark] { return mark.reached(); }});
    stand_in::join(queue->clock, event->mark.clock);
    return cudaSuccess;
  });
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned int flags) {
  return call("cudaEventCreateWithFlags", [&](Lock&) {
    auto made = std::make_unique<CUevent_st>(CUevent_st{current_device(), (flags & cudaEventDisableTiming) == 0});
    *event = made.get();
    runtime().events[*event] = std::move(made);
    return cudaSuccess;
  });
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  return on_event("cudaEventDestroy", event, [&](Lock&) {
    runtime().events.erase(event);
    return cudaSuccess;
  });
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  constexpr const char* name = "cudaEventRecord";
  return on_stream(name, stream, [&](Lock&, const auto& queue) {
    if (!runtime().events.contains(event) || event->device != queue->device) {
      return refuse(cudaErrorInvalidResourceHandle, name, "the event is not of the stream's device");
    }
    if (event->timed) {
      event->time = std::make_shared<CUevent_st::Time>();
      machine().enqueue(*queue,
                        {.name = name, .run = [time = event->time] { *time = std::chrono::steady_clock::now(); }});
      machine().drain();  // so that the time is near that of the work before it
    }
    event->mark = machine().mark(queue);
    event->asked = false;
    event->slow_milliseconds = queue->slow_milliseconds;
    return cudaSuccess;
  });
}

// The device lags behind the host: its latest operations are never done at the first asking.
cudaError_t cudaEventQuery(cudaEvent_t event) {
  return on_event("cudaEventQuery", event, [&](Lock& lock) {
    machine().wait_until(
        lock, [&] { return !machine().settings.queries_held; },
        "cudaEventQuery is held up behind an NCCL kernel that nobody aborts");
    if (known_to_host(event->mark)) return cudaSuccess;
    const bool recent = event->mark.stream->queued - event->mark.queued < 16;
    if (!std::exchange(event->asked, true) && recent) return cudaErrorNotReady;
    machine().drain();
    if (!event->mark.reached()) return cudaErrorNotReady;
    stand_in::join(machine().host, event->mark.clock);
    return cudaSuccess;
  });
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  return on_event("cudaEventSynchronize", event, [&](Lock& lock) {
    machine().wait(lock, stand_in::Mark(event->mark));  // a copy: the event may be recorded again meanwhile
    return cudaSuccess;
  });
}

cudaError_t cudaEventElapsedTime(float* ms, cudaEvent_t start, cudaEvent_t end) {
  constexpr const char* name = "cudaEventElapsedTime";
  return on_event(name, start, [&](Lock&) {
    if (!runtime().events.contains(end) || !start->time || !end->time || start->device != end->device) {
      return refuse(cudaErrorInvalidResourceHandle, name, "needs two recorded timing events of one device");
    }
    if (!known_to_host(start->mark) || !known_to_host(end->mark)) return cudaErrorNotReady;
    *ms = std::chrono::duration<float, std::milli>(*end->time - *start->time).count();
    if (start->mark.stream == end->mark.stream)
      *ms += static_cast<float>(end->slow_milliseconds - start->slow_milliseconds);
    return cudaSuccess;
  });
}
