#include "engine/allocator.h"

#include <algorithm>
#include <bit>
#include <utility>

#include "engine/require.h"
#include "engine/runtime/recorder.h"

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#else
#define ASAN_POISON_MEMORY_REGION(block, bytes) static_cast<void>(0)
#define ASAN_UNPOISON_MEMORY_REGION(block, bytes) static_cast<void>(0)
#endif

namespace shoal::detail {
namespace {

// Class c holds blocks of (9 + c % 8) << (c / 8) bytes.
std::size_t class_bytes(std::size_t size_class) { return (9 + size_class % 8) << (size_class / 8); }

std::size_t class_of(std::size_t bytes) {
  const std::size_t last = std::max<std::size_t>(bytes, 512) - 1;
  const auto shift = static_cast<std::size_t>(std::bit_width(last)) - 4;
  return shift * 8 + (last >> shift) - 8;
}

}  // namespace

void* Allocator::allocate(std::size_t bytes) {
  if (bytes == 0) return nullptr;
  void* block = nullptr;
  {
    const std::lock_guard lock(mutex_);
    if (limit_ != 0 && stats_.allocated + bytes > limit_) out_of_memory(bytes, true);
    const std::size_t size_class = class_of(bytes);
    if (std::vector<void*>& cached = cache_[size_class]; !cached.empty()) {
      block = cached.back();  // the latest is the likeliest to be in the processor's cache
      cached.pop_back();
    } else {
      block = new_block(class_bytes(size_class));
      if (!block) out_of_memory(bytes, false);
    }
    stats_.allocated += bytes;
    stats_.peak = std::max(stats_.peak, stats_.allocated);
  }
  if (backend_.on_host()) ASAN_UNPOISON_MEMORY_REGION(block, bytes);
  if (listening()) report([&](Listener& listener) { listener.allocated(device_, block, bytes); });
  return block;
}

void Allocator::release(void* block, std::size_t bytes) {
  if (!block) return;
  if (listening()) report([&](Listener& listener) { listener.released(device_, block, bytes); });
  if (backend_.on_host()) ASAN_POISON_MEMORY_REGION(block, bytes);
  const std::lock_guard lock(mutex_);
  cache_[class_of(bytes)].push_back(block);
  stats_.allocated -= bytes;
}

void* Allocator::new_block(std::size_t block_bytes) {
  // Shapes that keep changing would otherwise leave blocks of every size behind.
  const std::size_t roomy = 4 * stats_.peak + (std::size_t{256} << 20);
  if (stats_.reserved > roomy || (limit_ != 0 && stats_.reserved > 2 * limit_ + (1 << 20))) empty_cache();
  void* block = backend_.allocate(block_bytes);
  if (!block) {
    empty_cache();
    block = backend_.allocate(block_bytes);
  }
  if (block) stats_.reserved += block_bytes;
  if (block && backend_.on_host()) ASAN_POISON_MEMORY_REGION(block, block_bytes);
  return block;
}

void Allocator::empty_cache() {
  for (std::size_t size_class = 0; size_class < cache_.size(); ++size_class) {
    for (void* block : std::exchange(cache_[size_class], {})) {
      backend_.release(block);
      stats_.reserved -= class_bytes(size_class);
    }
  }
}

void Allocator::out_of_memory(std::size_t bytes, bool by_limit) const {
  throw OutOfMemory(
      fmt::format("out of memory on {}: {} more was asked for, with {} in use{}. If activations fill it, use a smaller "
                  "batch, more devices or autograd::checkpoint. If weights do, use a Pipeline.",
                  device_, bytes_text(bytes), bytes_text(stats_.allocated),
                  by_limit ? " and a limit of " + bytes_text(limit_) : ""));
}

MemoryStats Allocator::stats() {
  const std::lock_guard lock(mutex_);
  return stats_;
}

void Allocator::reset_peak() {
  const std::lock_guard lock(mutex_);
  stats_.peak = stats_.allocated;
}

void Allocator::set_limit(std::size_t bytes) {
  const std::lock_guard lock(mutex_);
  limit_ = bytes;
  if (limit_ != 0 && stats_.reserved > limit_) empty_cache();
}

std::string bytes_text(std::size_t bytes) {
  if (bytes < 1024) return fmt::format("{} B", bytes);
  const auto power = (static_cast<std::size_t>(std::bit_width(bytes)) - 1) / 10;
  return fmt::format("{:.1f} {}iB", static_cast<double>(bytes) / static_cast<double>(std::size_t{1} << (10 * power)),
                     "KMGTPE"[power - 1]);
}

}  // namespace shoal::detail
