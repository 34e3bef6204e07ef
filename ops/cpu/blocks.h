// Copying and adding blocks of float32 matrices, for our own products.
#pragma once

#include <algorithm>
#include <vector>

#include "engine/cpu/lanes.h"
#include "ops/cpu/tuned.h"

namespace shoal::detail::cpu {

using std::int64_t;

constexpr std::int64_t tile_rows = 6, tile_columns = 2 * lane_count;

// The offsets of `count` rows or columns that lie `step` apart.
inline std::vector<int64_t> multiples(int64_t count, int64_t step, int64_t first = 0) {
  std::vector<int64_t> all(count);
  for (int64_t i = 0; i < count; ++i) all[i] = first + i * step;
  return all;
}

inline Matrix from(Matrix m, int64_t row, int64_t column) {
  m.first += row * m.row_stride + column * m.column_stride;
  return m;
}

// Copies up to 16 columns of b into a panel, with zeros for the rest.
inline void pack(float* panel, const Matrix& b, int64_t depth, int64_t columns) {
  if (columns < tile_columns) std::fill_n(panel, depth * tile_columns, 0.0F);
  if (columns >= lane_count && b.column_stride == 1) {
    for (int64_t k = 0; k < depth; ++k) {
      for (const int64_t j : {int64_t{0}, columns - lane_count})
        store(panel + k * tile_columns + j, load(b.first + k * b.row_stride + j));
    }
  } else if (columns >= lane_count && depth >= lane_count && b.row_stride == 1) {
    for_vectors(columns, [&](int64_t j) {
      for_vectors(depth, [&](int64_t k) {
        transpose_eight(panel + k * tile_columns + j, tile_columns, b.first + j * b.column_stride + k, b.column_stride);
      });
    });
  } else {
    for (int64_t j = 0; j < columns; ++j) {
      for (int64_t k = 0; k < depth; ++k) panel[k * tile_columns + j] = b.first[k * b.row_stride + j * b.column_stride];
    }
  }
}

// Copies a block of m into rows that lie `stride` apart.
inline void copy_block(float* to, int64_t stride, const Matrix& m, int64_t rows, int64_t columns) {
  if (m.column_stride == 1 && columns >= lane_count) {
    for (int64_t i = 0; i < rows; ++i)
      for_vectors(columns, [&](int64_t j) { store(to + i * stride + j, load(from(m, i, j).first)); });
  } else if (m.row_stride == 1 && std::min(rows, columns) >= lane_count) {
    for_vectors(rows, [&](int64_t i) {
      for_vectors(columns, [&](int64_t j) {
        transpose_eight(to + i * stride + j, stride, from(m, i, j).first, m.column_stride);
      });
    });
  } else {
    for (int64_t i = 0; i < rows; ++i) {
      for (int64_t j = 0; j < columns; ++j) to[i * stride + j] = *from(m, i, j).first;
    }
  }
}

inline void add_block(float* to, int64_t to_stride, const float* first, int64_t stride, int64_t rows, int64_t columns) {
  for (int64_t i = 0; i < rows; ++i, to += to_stride, first += stride) {
    int64_t j = 0;
    for (; j + lane_count <= columns; j += lane_count) store(to + j, load(to + j) + load(first + j));
    for (; j < columns; ++j) to[j] += first[j];
  }
}

}  // namespace shoal::detail::cpu
