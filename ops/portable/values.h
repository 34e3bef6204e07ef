// A few numbers that travel together through a launcher: sums that are made in one pass, or a column's constants.
#pragma once

#include "engine/bfloat16.h"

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

template <class T, int count>
struct Values {
  using Value = T;
  static constexpr int size = count;

  SHOAL_ANYWHERE T& operator[](int i) { return at[i]; }
  SHOAL_ANYWHERE T operator[](int i) const { return at[i]; }
  SHOAL_ANYWHERE friend Values operator+(Values a, Values b) {
    SHOAL_UNROLLED
    for (int i = 0; i < count; ++i) a.at[i] = a.at[i] + b.at[i];
    return a;
  }

  T at[count];
};

template <class T, class... Rest>
SHOAL_ANYWHERE Values<T, 1 + sizeof...(Rest)> values(T first, Rest... rest) {
  return {{first, rest...}};
}

template <class T>
SHOAL_ANYWHERE auto as_values(T given) {
  if constexpr (std::is_arithmetic_v<T>) {
    return values(given);
  } else {
    return given;
  }
}

template <class T, int count>
SHOAL_ANYWHERE Values<double, count> in_double(Values<T, count> given) {
  Values<double, count> result;
  SHOAL_UNROLLED
  for (int i = 0; i < count; ++i) result[i] = given[i];
  return result;
}

}  // namespace shoal::detail
