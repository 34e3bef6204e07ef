// Neighbouring elements that one thread reads or writes at once. A GPU fills its memory bus only with accesses of 16
// bytes, and their address must be a multiple of that.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <type_traits>

#include "engine/dispatch.h"

// Before a loop of a few turns whose arrays must stay in registers, and before one that is not worth more code.
#if defined(__CUDA_ARCH__)
#define SHOAL_UNROLLED _Pragma("unroll")
#define SHOAL_ROLLED _Pragma("unroll 1")
#elif defined(__device__)  // nvcc's pass for the host, or the simulation
#define SHOAL_UNROLLED
#define SHOAL_ROLLED
#else
#define SHOAL_UNROLLED _Pragma("GCC unroll 4")
#define SHOAL_ROLLED
#endif

namespace shoal::detail {

constexpr std::size_t pack_bytes = 16;

// How many Ts fill a pack. Only float32 and bfloat16 are worth the time that the longer code takes to compile.
template <class T>
constexpr int per_pack = sizeof(T) == 2 || sizeof(T) == 4 ? pack_bytes / sizeof(T) : 1;

// Whether a pack of `bytes` may lie at this address, or this far from another.
inline bool suits_packs(std::uintptr_t address, std::size_t bytes = pack_bytes) {
  return address % std::min(bytes, pack_bytes) == 0;
}
inline bool suits_packs(const void* address) { return suits_packs(reinterpret_cast<std::uintptr_t>(address)); }

// `n` elements in the form that they have in memory. As words, since nvcc joins at most four elements into one access.
template <class T, int n>
struct [[gnu::may_alias]] alignas(n * sizeof(T) < pack_bytes ? n * sizeof(T) : pack_bytes) Words {
  std::conditional_t<n == 1, T, std::uint32_t> words[n == 1 ? 1 : n * sizeof(T) / 4];
};

// The same elements, for computing with.
template <class T, int n>
struct Elements {
  T values[n];

  SHOAL_ANYWHERE T& operator[](int j) { return values[j]; }
  SHOAL_ANYWHERE const T& operator[](int j) const { return values[j]; }

  SHOAL_ANYWHERE static Elements of(Words<T, n> words) {
    Elements elements;
    memcpy(&elements, &words, sizeof words);
    return elements;
  }
  SHOAL_ANYWHERE Words<T, n> words() const {
    Words<T, n> words;
    memcpy(&words, this, sizeof words);
    return words;
  }

  SHOAL_ANYWHERE static Elements load(const T* from) { return of(*reinterpret_cast<const Words<T, n>*>(from)); }
  SHOAL_ANYWHERE void store(T* to) const { *reinterpret_cast<Words<T, n>*>(to) = words(); }
};

}  // namespace shoal::detail
