// Host memory for the small objects that every op makes and drops: tensors, storages and nodes. A step of a small
// model makes dozens, and malloc() would take a fifth of its time. So each thread keeps some freed blocks for reuse.
#pragma once

#include <cstddef>
#include <memory>
#include <utility>
#include <vector>

namespace shoal::detail {

void* take_block(std::size_t bytes);
// From any thread.
void give_back_block(void* block, std::size_t bytes) noexcept;

template <class T>
struct Recycled {
  static_assert(alignof(T) <= __STDCPP_DEFAULT_NEW_ALIGNMENT__);
  using value_type = T;
  Recycled() = default;
  template <class Other>
  Recycled(const Recycled<Other>& /*other*/) {}

  T* allocate(std::size_t count) { return static_cast<T*>(take_block(count * sizeof(T))); }
  void deallocate(T* first, std::size_t count) { give_back_block(first, count * sizeof(T)); }
  bool operator==(const Recycled&) const = default;
};

template <class T>
using RecycledVector = std::vector<T, Recycled<T>>;

template <class T, class... Args>
std::shared_ptr<T> make_recycled(Args&&... args) {
  return std::allocate_shared<T>(Recycled<T>(), std::forward<Args>(args)...);
}

}  // namespace shoal::detail
