// The buffers that data passes through on its way to or from a GPU.
//
// Only the compute stream ever touches a tensor; the copy stream moves large pieces between these buffers. So a tensor
// may be changed or freed as soon as a copy of it has been issued, and the slow part of the copy overlaps the work at
// both ends.
#pragma once

#include <cstddef>
#include <deque>
#include <map>
#include <mutex>
#include <vector>

#include "engine/cuda/runtime.h"

namespace shoal::detail {

// A longer copy goes in pieces of this size.
constexpr std::size_t staging_bytes = std::size_t{8} << 20;

// Buffers on one device, used in turn.
class DeviceRing {
 public:
  struct Slot {
    Owned<void*, cudaFree> memory;
    CudaEvent filled;
    std::map<int, CudaEvent> emptied{};  // by the device that reads the slot, since only that one can record it
    int last_reader = -1;

    // Notes that the stream has been told to read the slot.
    void emptied_by(const CudaStream& stream);
    // Makes the stream wait for the last such read.
    void await_empty(const CudaStream& stream) const;
  };

  static constexpr std::size_t bytes = 4 * staging_bytes;

  explicit DeviceRing(int device);
  Slot& next() { return slots_[turn_++ % slots_.size()]; }

 private:
  std::vector<Slot> slots_;
  std::size_t turn_ = 0;
};

// Page-locked host memory, which a GPU reads and writes while the host goes on.
class PinnedPool {
 public:
  struct Buffer {
    std::size_t size;
    void* memory;  // never freed, since cudaFreeHost waits for the device
    CudaEvent last_use;
  };

  explicit PinnedPool(int device) : device_(device) {}
  // A buffer that the device is done with. Waits only if the host is `most_bytes` of uploads ahead of the device.
  Buffer take(std::size_t bytes);
  void give_back(Buffer buffer);

 private:
  static constexpr std::size_t most_bytes = std::size_t{256} << 20;  // of one size

  int device_;
  std::mutex mutex_;
  std::map<std::size_t, std::deque<Buffer>> buffers_;  // by size, oldest first
};

}  // namespace shoal::detail
