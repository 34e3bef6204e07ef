// The innermost loop of our own products: 6 x 16 sums that stay in registers while a packed panel goes by.
#pragma once

#include "ops/cpu/blocks.h"

namespace shoal::detail::cpu {

// A matrix whose element (i, k) is first[rows[i] + columns[k]], as the patches of an image are.
struct Gathered {
  const float* first;
  const std::int64_t *rows, *columns;
};

inline const float* row_of(const Matrix& m, std::int64_t i) { return m.first + i * m.row_stride; }
inline const float* row_of(const Gathered& m, std::int64_t i) { return m.first + m.rows[i]; }
inline std::int64_t column_of(const Matrix& m, std::int64_t k) { return k * m.column_stride; }
inline std::int64_t column_of(const Gathered& m, std::int64_t k) { return m.columns[k]; }

// out = start + a panel, for up to 6 rows of a. The panel is `depth` adjacent rows of 16. A null `start` is zeros.
template <class Left>
struct Tile {
  float* out;
  std::int64_t out_stride;
  const float* start;
  std::int64_t start_stride;
  Left a;
  std::int64_t rows;
  const float* panel;
  std::int64_t depth;
};

// Each row has two sums, so that twelve multiply-adds are under way at once. Vectors of 8 floats hold the row's two
// halves; vectors of 16 hold its even and its odd terms.
template <class Vector, std::int64_t height, class Left>
[[gnu::always_inline]] inline void multiply_rows(const Tile<Left>& t) {
  constexpr std::int64_t lanes = sizeof(Vector) / sizeof(float), step = lanes / lane_count;
  const auto real = [&](std::int64_t i) { return i + 1 < height ? i : t.rows - 1; };  // a spare row repeats the last
  Vector sums[height][2]{}, first, second;
  const float* row[height];
#pragma GCC unroll 6
  for (std::int64_t i = 0; i < height; ++i) row[i] = row_of(t.a, real(i));
  std::int64_t k = 0;
#pragma GCC unroll 2
  for (; k + step <= t.depth; k += step) {
    std::memcpy(&first, t.panel + k * tile_columns, sizeof first);
    std::memcpy(&second, t.panel + k * tile_columns + lanes, sizeof second);
#pragma GCC unroll 6
    for (std::int64_t i = 0; i < height; ++i) {
      sums[i][0] += row[i][column_of(t.a, k)] * first;
      sums[i][1] += row[i][column_of(t.a, k + step - 1)] * second;
    }
  }
  if constexpr (step == 2) {
    if (k < t.depth) std::memcpy(&first, t.panel + k * tile_columns, sizeof first);
#pragma GCC unroll 6
    for (std::int64_t i = 0; i < height; ++i) {
      if (k < t.depth) sums[i][0] += row[i][column_of(t.a, k)] * first;
      sums[i][0] += sums[i][1];
    }
  }
  const auto for_sums = [&](auto f) {
#pragma GCC unroll 12
    for (std::int64_t n = 0; n < height * 2; n += step) f(sums[n / 2][n % 2], real(n / 2), n % 2 * lanes);
  };
  if (t.start) {  // last, since a large start would round away each small term
    for_sums([&](Vector& sum, std::int64_t i, std::int64_t j) {
      std::memcpy(&first, t.start + i * t.start_stride + j, sizeof first);
      sum += first;
    });
  }
  for_sums([out = t.out, stride = t.out_stride, &first](Vector& sum, std::int64_t i, std::int64_t j) {
    first = sum;
    std::memcpy(out + i * stride + j, &first, sizeof first);
  });
}

template <class Vector, class Left>
[[gnu::always_inline]] inline void multiply_with(const Tile<Left> tile) {
  if (tile.rows > 4) return multiply_rows<Vector, 6>(tile);
  if (tile.rows > 2) return multiply_rows<Vector, 4>(tile);
  multiply_rows<Vector, 2>(tile);
}

#ifdef __x86_64__
template <class Left>
[[gnu::target("avx512f,fma"), gnu::flatten, gnu::noinline]] void multiply_with_avx512(const Tile<Left> tile) {
  using Sixteen = float __attribute__((vector_size(64)));
  multiply_with<Sixteen>(tile);
}
#endif

template <class Left = Matrix>
void multiply_tile(const Tile<Left> tile) {
#ifdef __x86_64__
  if (avx512_tiles) return multiply_with_avx512(Tile<Left>(tile));
#endif
  multiply_with<Floats>(tile);
}

}  // namespace shoal::detail::cpu
