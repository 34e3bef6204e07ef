#include "engine/runtime/recycled.h"

#include <array>

#include "engine/runtime/lifetime.h"

namespace shoal::detail {
namespace {

#ifdef __SANITIZE_ADDRESS__
constexpr std::size_t sizes = 0;  // it must see every free
#else
constexpr std::size_t sizes = 16;
#endif
constexpr std::size_t size_step = 64;

// Freed blocks of one size.
struct Shelf {
  Shelf() = default;
  Shelf(const Shelf&) = delete;
  Shelf& operator=(const Shelf&) = delete;
  ~Shelf() {
    while (count > 0) ::operator delete(blocks[--count]);
  }
  std::size_t count = 0;
  std::array<void*, 63> blocks{};
};

Shelf* shelf_for(std::size_t bytes) {
  const std::size_t size = (bytes - 1) / size_step;
  return size + 1 <= sizes ? &per_thread<std::array<Shelf, sizes>>()[size] : nullptr;
}

}  // namespace

void* take_block(std::size_t bytes) {
  Shelf* shelf = shelf_for(bytes);
  if (shelf == nullptr) return ::operator new(bytes);
  return shelf->count > 0 ? shelf->blocks[--shelf->count] : ::operator new(((bytes - 1) / size_step + 1) * size_step);
}

void give_back_block(void* block, std::size_t bytes) noexcept {
  Shelf* shelf = shelf_for(bytes);
  if (shelf == nullptr || shelf->count == shelf->blocks.size()) return ::operator delete(block);
  shelf->blocks[shelf->count++] = block;
}

}  // namespace shoal::detail
