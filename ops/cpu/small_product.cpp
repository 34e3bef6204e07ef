// Products of small matrices, and of a matrix with a vector.
#include <algorithm>
#include <vector>

#include "engine/cpu/threads.h"
#include "ops/cpu/tile.h"

namespace shoal::detail::cpu {
namespace {

constexpr int64_t panel_depth = 256;  // so that a panel stays in the first-level cache

// Rows [top, bottom) of 16 columns of one product of the batch.
void multiply_strip(const Product& p, int64_t batch, int64_t top, int64_t bottom, int64_t left) {
  const int64_t columns = std::min(tile_columns, p.columns - left);
  alignas(64) float panel[panel_depth * tile_columns];
  float bias[tile_columns]{}, edge[tile_rows * tile_columns];  // its first tile starts from the bias
  if (p.bias) copy_block(bias, 0, {p.bias + left, 0, 0, 1}, 1, columns);
  for (int64_t k = 0; k < p.depth; k += panel_depth) {
    const int64_t depth = std::min(panel_depth, p.depth - k);
    Matrix a = p.a, b = p.b;
    b.first += batch * b.batch_stride + k * b.row_stride + left * b.column_stride;
    pack(panel, b, depth, columns);
    for (int64_t i = top; i < bottom; i += tile_rows) {
      const int64_t rows = std::min(tile_rows, bottom - i);
      a.first = p.a.first + batch * a.batch_stride + i * a.row_stride + k * a.column_stride;
      float* out = p.out + (batch * p.rows + i) * p.columns + left;
      const bool whole = columns == tile_columns;
      float* to = whole ? out : edge;
      const int64_t stride = whole ? p.columns : tile_columns;
      if (!whole && k > 0) copy_block(edge, stride, {out, 0, p.columns, 1}, rows, columns);
      multiply_tile({to, stride, k == 0 ? bias : to, k == 0 ? 0 : stride, a, rows, panel, depth});
      if (!whole) copy_block(out, p.columns, {edge, 0, stride, 1}, rows, columns);
    }
  }
}

// Lane i of the result is the sum of v[i]'s lanes.
Floats sum_each(const Floats* v) {
  const auto pairs = [](Floats a, Floats b) {
    return __builtin_shufflevector(a, b, 0, 2, 8, 10, 4, 6, 12, 14) +
           __builtin_shufflevector(a, b, 1, 3, 9, 11, 5, 7, 13, 15);
  };
  const Floats low = pairs(pairs(v[0], v[1]), pairs(v[2], v[3])), high = pairs(pairs(v[4], v[5]), pairs(v[6], v[7]));
  return __builtin_shufflevector(low, high, 0, 1, 2, 3, 8, 9, 10, 11) +
         __builtin_shufflevector(low, high, 4, 5, 6, 7, 12, 13, 14, 15);
}

// The dot products of 8 rows with x. Both have at least 8 adjacent elements.
Floats dot_eight(const float* first, int64_t stride, const float* x, int64_t depth) {
  Floats sums[lane_count]{};
  int64_t k = 0;
  for (; k + lane_count <= depth; k += lane_count) {
#pragma GCC unroll 8
    for (int64_t i = 0; i < lane_count; ++i) sums[i] += load(first + i * stride + k) * load(x + k);
  }
  if (k < depth) {  // the last 8 again, without those that are counted
    const int64_t last = depth - lane_count;
    const Ints fresh = Ints{0, 1, 2, 3, 4, 5, 6, 7} >= static_cast<std::int32_t>(k - last);
#pragma GCC unroll 8
    for (int64_t i = 0; i < lane_count; ++i)
      sums[i] += Floats(Ints(load(first + i * stride + last) * load(x + last)) & fresh);
  }
  return sum_each(sums);
}

// out = the sum of x[k] times row k, for up to 32 of at least 8 adjacent columns.
void weigh_rows(float* out, const float* first, int64_t stride, int64_t columns, const float* x, int64_t depth) {
  int64_t at[4];
  for (int64_t v = 0; v < 4; ++v) at[v] = std::min(v * lane_count, columns - lane_count);
  Floats even[4]{}, odd[4]{};
  const auto add = [&](Floats* sums, int64_t k) {
#pragma GCC unroll 4
    for (int64_t v = 0; v < 4; ++v) sums[v] += x[k] * load(first + k * stride + at[v]);
  };
  for (int64_t k = 0; k + 1 < depth; k += 2) {
    add(even, k);
    add(odd, k + 1);
  }
  if (depth % 2 != 0) add(even, depth - 1);
#pragma GCC unroll 4
  for (int64_t v = 0; v < 4; ++v) store(out + at[v], even[v] + odd[v]);
}

// out = m x, where m's rows are adjacent in memory.
void dot_rows(float* out, const Matrix& m, const float* x, int64_t count, int64_t depth) {
  parallel_for(count / lane_count, depth * 4, [&](int64_t begin, int64_t end) {
    vectorized([&] {
      const int64_t rows = (end == count / lane_count ? count : end * lane_count) - begin * lane_count;
      const float* first = m.first + begin * lane_count * m.row_stride;
      for_vectors(rows, [&](int64_t i) {
        store(out + begin * lane_count + i, dot_eight(first + i * m.row_stride, m.row_stride, x, depth));
      });
    });
  });
}

// The same where its columns are. Long sums go in fixed chunks, which are then added in double.
void sum_columns(float* out, const Matrix& m, const float* x, int64_t count, int64_t depth) {
  const int64_t chunk = count > 32 ? 64 : 512, chunks = (depth + chunk - 1) / chunk;
  std::vector<float> partial(static_cast<std::size_t>(chunks * count));
  parallel_for(chunks, chunk * count / 2, [&](int64_t begin, int64_t end) {
    vectorized([&] {
      for (int64_t c = begin; c < end; ++c) {
        for (int64_t j = 0; j < count; j += 32) {
          const int64_t left = std::min(j, count - lane_count), k = c * chunk;
          weigh_rows(&partial[c * count + left], m.first + k * m.column_stride + left, m.column_stride, count - left,
                     x + k, std::min(chunk, depth - k));
        }
      }
    });
  });
  std::vector<double> totals(static_cast<std::size_t>(count));
  for (int64_t c = 0; c < chunks; ++c) {
#pragma omp simd
    for (int64_t j = 0; j < count; ++j) totals[j] += partial[c * count + j];
  }
  std::copy(totals.begin(), totals.end(), out);
}

}  // namespace

void small_product(const Product& p) {
  constexpr int64_t band = 32 * tile_rows;
  const int64_t strips = (p.columns + tile_columns - 1) / tile_columns, bands = (p.rows + band - 1) / band;
  parallel_for(p.batch * bands * strips, std::min(p.rows, band) * p.depth, [&](int64_t begin, int64_t end) {
    vectorized([&] {
      for (int64_t i = begin; i < end; ++i) {
        const int64_t top = i / strips % bands * band;
        multiply_strip(p, i / strips / bands, top, std::min(top + band, p.rows), i % strips * tile_columns);
      }
    });
  });
}

void vector_product(const Product& p) {
  const bool column = p.columns == 1;
  const Matrix m = column ? p.a : p.b.transposed(), x = column ? p.b.transposed() : p.a;
  const int64_t count = p.rows * p.columns;
  if (count < lane_count || p.depth < lane_count || x.column_stride != 1) return small_product(p);
  m.column_stride == 1 ? dot_rows(p.out, m, x.first, count, p.depth) : sum_columns(p.out, m, x.first, count, p.depth);
  if (!p.bias) return;
  parallel_for(count, 2, [&](int64_t begin, int64_t end) {
    vectorized([out = p.out, bias = p.bias, begin, end, column] {
      const float only = bias[0];
      const auto add = [&](auto term) {
#pragma omp simd
        for (int64_t i = begin; i < end; ++i) out[i] += term(i);
      };
      column ? add([&](int64_t) { return only; }) : add([&](int64_t i) { return bias[i]; });
    });
  });
}

}  // namespace shoal::detail::cpu
