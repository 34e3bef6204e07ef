// Eight floats as one value, for loops that a compiler does not vectorize by itself. Inside vectorized() it is one
// register.
#pragma once

#include <cstdint>
#include <cstring>
#include <initializer_list>

namespace shoal::detail::cpu {

constexpr std::int64_t lane_count = 8;
using Floats = float __attribute__((vector_size(32)));
using Ints = std::int32_t __attribute__((vector_size(32)));

inline Floats load(const float* from) {
  Floats value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

inline void store(float* to, Floats value) { std::memcpy(to, &value, sizeof value); }

// Calls f(first) for vectors that cover [0, count), which is at least 8. The last may overlap the one before.
template <class F>
void for_vectors(std::int64_t count, F f) {
  for (std::int64_t first = 0; first < count; first += lane_count)
    f(first + lane_count > count ? count - lane_count : first);
}

// Writes the transpose of eight rows of eight.
inline void transpose_eight(float* to, std::int64_t to_stride, const float* from, std::int64_t from_stride) {
  Floats v[lane_count], w[lane_count];
#pragma GCC unroll 8
  for (std::int64_t i = 0; i < lane_count; ++i) v[i] = load(from + i * from_stride);
  const auto interleave = [](Floats* out, const Floats* in) {
#pragma GCC unroll 4
    for (const int i : {0, 1, 4, 5}) {
      out[i / 4 * 4 + i % 4 * 2] = __builtin_shufflevector(in[i], in[i + 2], 0, 8, 1, 9, 4, 12, 5, 13);
      out[i / 4 * 4 + i % 4 * 2 + 1] = __builtin_shufflevector(in[i], in[i + 2], 2, 10, 3, 11, 6, 14, 7, 15);
    }
  };
  interleave(w, v);
  interleave(v, w);
#pragma GCC unroll 4
  for (std::int64_t i = 0; i < 4; ++i) {
    store(to + i * to_stride, __builtin_shufflevector(v[i], v[i + 4], 0, 1, 2, 3, 8, 9, 10, 11));
    store(to + (i + 4) * to_stride, __builtin_shufflevector(v[i], v[i + 4], 4, 5, 6, 7, 12, 13, 14, 15));
  }
}

}  // namespace shoal::detail::cpu
