// Eight floats as one value, for loops that a compiler does not vectorize by itself. Inside vectorized() it is one
// register.
#pragma once

#include <cstdint>
#include <cstring>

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

}  // namespace shoal::detail::cpu
