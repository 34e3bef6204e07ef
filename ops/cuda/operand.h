// How a GPU thread reads and writes an array: in packs of 16 bytes, with several loads in flight.
#pragma once

#include <cstdint>
#include <cstring>
#include <type_traits>

#include "engine/cuda/map.h"
#include "ops/portable/values.h"

namespace shoal::detail::gpu::launch {

constexpr int packs_in_flight = 4;

// How many of them start within `left`, if they are `step` apart. The first always does.
__device__ inline int packs_within(int left, int step) {
  return 1 + (left > step) + (left > 2 * step) + (left > 3 * step);
}

// The elements in a pack. Those of 8 bytes go one by one, which is wide enough and compiles faster.
template <class T>
constexpr int pack_size = sizeof(T) < 8 ? 16 / sizeof(T) : 1;
template <class T>
constexpr int pack_size<T*> = pack_size<T>;

// nvcc splits a plain assignment of a word that was put together from elements.
template <class Word>
__device__ void store_whole(Word* to, Word word) {
#ifdef __CUDA_ARCH__
  if constexpr (std::is_same_v<Word, uint4> || std::is_same_v<Word, uint2>) {
    __stwb(to, word);
  } else
#endif
    *to = word;
}

// One pack's elements, as a kernel's function sees them.
template <class T, int size>
struct Unpacked {
  static constexpr std::size_t bytes = size * sizeof(T);
  using Element = std::remove_const_t<T>;
  using Word = std::conditional_t<bytes % 16 == 0, uint4, std::conditional_t<bytes % 8 == 0, uint2, Element>>;
  struct Packed {
    Word words[bytes / sizeof(Word)];
  };

  __device__ Unpacked(T* from, Packed packed) : address(from) { memcpy(at, &packed, bytes); }

  __device__ void store() const {
    if constexpr (!std::is_const_v<T>) {
      Packed packed;
      memcpy(&packed, at, bytes);
      SHOAL_UNROLLED
      for (std::size_t w = 0; w < bytes / sizeof(Word); ++w)
        store_whole(reinterpret_cast<Word*>(address) + w, packed.words[w]);
    }
  }

  T* address;
  Element at[size];
};

// An array, and the packs of it that this thread has in registers. The compiler drops the loads of one that is only
// written.
template <class T, int size = pack_size<T>>
class Operand {
 public:
  using Packed = typename Unpacked<T, size>::Packed;

  __device__ explicit Operand(T* first) : data(first) {}

  __device__ bool is_aligned(int at) const {
    return reinterpret_cast<std::uintptr_t>(data + at) % alignof(Packed) == 0;
  }

  // Turns to the packs that start at `first`, `step` elements apart, and loads `count` of them. If they are `all` of
  // this thread's, the next pass finds them here.
  template <class Step>
  __device__ void fetch(std::int64_t first, Step step, int count, bool all) {
    next_ = data + first;
    if (!ahead || has_all_) return;
    has_all_ = all;
    SHOAL_UNROLLED
    for (int k = 0; k < packs_in_flight; ++k) {
      packs_[k] = k < count ? *reinterpret_cast<const Packed*>(next_ + k * step) : Packed{};
    }
  }

  template <class Step>
  __device__ Unpacked<T, size> unpack(int k, Step step) const {
    T* address = next_ + k * step;
    return {address, ahead ? packs_[k] : *reinterpret_cast<const Packed*>(address)};
  }

  T* data;

 private:
  // Wider packs, as of float32 weights beside bfloat16 rows, would take too many registers.
  static constexpr bool ahead = sizeof(Packed) <= 16;

  T* next_ = nullptr;
  bool has_all_ = false;
  Packed packs_[packs_in_flight]{};
};

template <class T, int size>
constexpr int pack_size<Operand<T, size>> = size;

template <int size, class T>
__device__ Operand<T, size> as_operand(T* data) {
  return Operand<T, size>(data);
}

template <int size, class T>
__device__ Operand<T, size>& as_operand(Operand<T, size>& kept) {
  return kept;
}

// Calls f(e, elements...) for each place in the packs, and stores those that are not const.
template <int size, class F, class... T>
__device__ void for_pack(F f, Unpacked<T, size>... packs) {
  SHOAL_UNROLLED
  for (int e = 0; e < size; ++e) f(e, static_cast<T&>(packs.at[e])...);
  (packs.store(), ...);
}

}  // namespace shoal::detail::gpu::launch
