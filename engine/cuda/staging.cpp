// Allocating and reusing the staging buffers.
#include "engine/cuda/staging.h"

#include <algorithm>
#include <bit>
#include <utility>

namespace shoal::detail {

DeviceRing::DeviceRing(int device) {
  make_current(device);
  while (slots_.size() * staging_bytes < bytes) {
    void* memory = nullptr;
    check(cudaMalloc(&memory, staging_bytes), "cudaMalloc", device);
    slots_.push_back({Owned<void*, cudaFree>(memory), CudaEvent(device)});
  }
}

void DeviceRing::Slot::emptied_by(const CudaStream& stream) {
  emptied.try_emplace(stream.device(), stream.device()).first->second.record(stream);
  last_reader = stream.device();
}

void DeviceRing::Slot::await_empty(const CudaStream& stream) const {
  if (last_reader >= 0) emptied.at(last_reader).block(stream);
}

PinnedPool::Buffer PinnedPool::take(std::size_t bytes) {
  const std::size_t size = std::bit_ceil(std::max<std::size_t>(bytes, 4096));
  std::unique_lock lock(mutex_);
  if (std::deque<Buffer>& used = buffers_[size]; !used.empty()) {
    if (const bool idle = used.front().last_use.reached(); idle || used.size() * size >= most_bytes) {
      Buffer oldest = std::move(used.front());
      used.pop_front();
      lock.unlock();
      if (!idle) oldest.last_use.synchronize();
      return oldest;
    }
  }
  lock.unlock();
  Buffer fresh{size, nullptr, CudaEvent(device_)};
  const std::shared_lock no_launch(memory_calls());
  check(cudaHostAlloc(&fresh.memory, size, cudaHostAllocDefault), "cudaHostAlloc", device_);
  return fresh;
}

void PinnedPool::give_back(Buffer buffer) {
  const std::lock_guard lock(mutex_);
  buffers_[buffer.size].push_back(std::move(buffer));
}

}  // namespace shoal::detail
