// bfloat16: the upper half of a float32. It has the same range and 8 bits of precision, and is only for storing.
// Arithmetic converts it to float.
#pragma once

#include <concepts>
#include <cstdint>
#include <cstring>
#include <type_traits>

// Marks a function that both the host and a GPU kernel call.
#ifdef __CUDACC__
#define SHOAL_ANYWHERE __host__ __device__
#else
#define SHOAL_ANYWHERE
#endif

namespace shoal::detail {

struct BFloat16 {
  BFloat16() = default;

  // To the nearest, and a tie to the even one.
  SHOAL_ANYWHERE explicit BFloat16(float value) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(value));
#else
    std::uint32_t word;
    memcpy(&word, &value, sizeof word);
    const std::uint32_t rounded = word + 0x7FFF + (word >> 16 & 1);
    bits = static_cast<std::uint16_t>((value != value ? 0x7FC00000 : rounded) >> 16);  // a NaN's carry could end it
#endif
  }

  SHOAL_ANYWHERE operator float() const {
    const std::uint32_t word = std::uint32_t{bits} << 16;
    float value;
    memcpy(&value, &word, sizeof value);
    return value;
  }

  std::uint16_t bits;
};

// The type in which arithmetic on a T is done.
template <class T>
using Wide = std::conditional_t<std::same_as<T, BFloat16>, float, T>;

}  // namespace shoal::detail
