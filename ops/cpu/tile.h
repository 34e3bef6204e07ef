// The innermost loop of our own products: 6 x 16 sums that stay in registers while a packed panel goes by.
#pragma once

#include <algorithm>

#include "engine/cpu/lanes.h"
#include "ops/cpu/tuned.h"

namespace shoal::detail::cpu {

constexpr std::int64_t tile_rows = 6, tile_columns = 2 * lane_count;

// Copies up to 16 columns of b into a panel, with zeros for the rest.
inline void pack(float* panel, const Matrix& b, std::int64_t depth, std::int64_t columns) {
  if (columns < tile_columns) std::fill_n(panel, depth * tile_columns, 0.0F);
  if (columns >= lane_count && b.column_stride == 1) {
    for (std::int64_t k = 0; k < depth; ++k) {
      for (const std::int64_t j : {std::int64_t{0}, columns - lane_count})
        store(panel + k * tile_columns + j, load(b.first + k * b.row_stride + j));
    }
  } else if (columns >= lane_count && depth >= lane_count && b.row_stride == 1) {
    for_vectors(columns, [&](std::int64_t j) {
      for_vectors(depth, [&](std::int64_t k) {
        transpose_eight(panel + k * tile_columns + j, tile_columns, b.first + j * b.column_stride + k, b.column_stride);
      });
    });
  } else {
    for (std::int64_t j = 0; j < columns; ++j) {
      for (std::int64_t k = 0; k < depth; ++k)
        panel[k * tile_columns + j] = b.first[k * b.row_stride + j * b.column_stride];
    }
  }
}

template <std::int64_t height>
void multiply_rows(float* out, std::int64_t out_stride, const float* start, std::int64_t start_stride, const Matrix& a,
                   std::int64_t rows, const float* panel, std::int64_t depth) {
  const auto real = [&](std::int64_t i) { return i + 1 < height ? i : rows - 1; };  // a spare row repeats the last
  Floats sums[height][2]{};
  const float* row[height];
#pragma GCC unroll 6
  for (std::int64_t i = 0; i < height; ++i) row[i] = a.first + real(i) * a.row_stride;
#pragma GCC unroll 2
  for (std::int64_t k = 0; k < depth; ++k) {
    const Floats low = load(panel + k * tile_columns), high = load(panel + k * tile_columns + lane_count);
#pragma GCC unroll 6
    for (std::int64_t i = 0; i < height; ++i) {
      sums[i][0] += row[i][k * a.column_stride] * low;
      sums[i][1] += row[i][k * a.column_stride] * high;
    }
  }
  if (start) {  // last, since a large start would round away each small term
#pragma GCC unroll 6
    for (std::int64_t i = 0; i < height; ++i) {
      sums[i][0] += load(start + real(i) * start_stride);
      sums[i][1] += load(start + real(i) * start_stride + lane_count);
    }
  }
#pragma GCC unroll 6
  for (std::int64_t i = 0; i < height; ++i) {
    float* to = out + real(i) * out_stride;
    store(to, sums[i][0]);
    store(to + lane_count, sums[i][1]);
  }
}

// out = start + a panel, for up to 6 rows of a. The panel is `depth` adjacent rows of 16. A null `start` is zeros.
inline void multiply_tile(float* out, std::int64_t out_stride, const float* start, std::int64_t start_stride,
                          const Matrix& a, std::int64_t rows, const float* panel, std::int64_t depth) {
  if (rows > 4) return multiply_rows<6>(out, out_stride, start, start_stride, a, rows, panel, depth);
  if (rows > 2) return multiply_rows<4>(out, out_stride, start, start_stride, a, rows, panel, depth);
  multiply_rows<2>(out, out_stride, start, start_stride, a, rows, panel, depth);
}

}  // namespace shoal::detail::cpu
