// Products in which one matrix is large and the other two are thin: a layer's three, on a micro-batch. The large one
// does not fit in a cache, and each of its elements is used only a few dozen times. So these loops pass over it once,
// in its order in memory, and fetch its next part while they multiply. The thin ones stay in the second-level cache.
#include <algorithm>

#include "engine/cpu/threads.h"
#include "engine/tensor_impl.h"
#include "ops/cpu/tile.h"

namespace shoal::detail::cpu {
namespace {

using std::int64_t;

constexpr int64_t line = 16;        // floats in a cache line
constexpr int64_t thin_rows = 128;  // at most

int64_t parts_of(int64_t count, int64_t size) { return (count + size - 1) / size; }

Matrix from(Matrix m, int64_t row, int64_t column) {
  m.first += row * m.row_stride + column * m.column_stride;
  return m;
}

// Asks for some rows of a matrix a few lines at a time, so that the requests do not hold up the arithmetic.
class Prefetch {
 public:
  // `calls` is how often some() is going to be called. There may be no rows.
  Prefetch(const Matrix& m, int64_t top, int64_t bottom, int64_t columns, int64_t calls)
      : m_(m),
        row_(top),
        bottom_(bottom),
        columns_(columns),
        lines_(parts_of((bottom - top) * parts_of(columns, line), calls)) {}

  void some() {
    for (int64_t i = 0; i < lines_ && row_ < bottom_; ++i) {
      __builtin_prefetch(m_.first + row_ * m_.row_stride + column_, 0, 2);
      column_ += line;
      if (column_ >= columns_) column_ = 0, ++row_;
    }
  }

 private:
  Matrix m_;
  int64_t row_, bottom_, columns_, lines_, column_ = 0;
};

// One panel for each 16 columns of m.
void pack_all(float* panels, const Matrix& m, int64_t depth, int64_t columns) {
  vectorized([&] {
    for (int64_t j = 0; j < columns; j += tile_columns)
      pack(panels + j * depth, from(m, 0, j), depth, std::min(tile_columns, columns - j));
  });
}

// Writes a tile's real part to the output, with the bias.
void finish(const Product& p, const Matrix& tile, int64_t top, int64_t rows, int64_t left, int64_t columns) {
  for (int64_t i = 0; i < rows; ++i) {
    float* out = p.out + (top + i) * p.columns + left;
    for (int64_t j = 0; j < columns; ++j) out[j] = *from(tile, i, j).first + (p.bias ? p.bias[left + j] : 0);
  }
}

// b lies in columns, as in a layer's forward pass. Computes the transpose, six columns of b at a time and unpacked.
void stream_columns(const Product& p, float* panels) {
  constexpr int64_t run = 256;
  const Matrix large = p.b.transposed();
  pack_all(panels, p.a.transposed(), p.depth, p.rows);
  parallel_for(parts_of(p.columns, tile_rows), p.rows * p.depth, [&](int64_t begin, int64_t end) {
    vectorized([&] {
      for (int64_t j = begin * tile_rows; j < end * tile_rows; j += tile_rows) {
        const int64_t count = std::min(tile_rows, p.columns - j);
        Prefetch next(large, j + count, std::min(j + 2 * tile_rows, p.columns), p.depth,
                      parts_of(p.rows, tile_columns) * parts_of(p.depth, run));
        for (int64_t i = 0; i < p.rows; i += tile_columns) {
          float tile[tile_rows * tile_columns];
          for (int64_t k = 0; k < p.depth; k += run) {
            next.some();
            multiply_tile(tile, tile_columns, k == 0 ? nullptr : tile, tile_columns, from(large, j, k), count,
                          panels + i * p.depth + k * tile_columns, std::min(run, p.depth - k));
          }
          finish(p, {tile, 0, 1, tile_columns}, i, std::min(tile_columns, p.rows - i), j, count);
        }
      }
    });
  });
}

// b lies in rows, as for the gradient of a layer's input. Each band of its rows adds to all of `sums`.
void stream_rows(const Product& p, float* sums) {
  constexpr int64_t band = 64;
  parallel_for(parts_of(p.columns, tile_columns), p.rows * p.depth, [&](int64_t begin, int64_t end) {
    vectorized([&] {
      const int64_t left = begin * tile_columns, right = std::min(end * tile_columns, p.columns);
      alignas(64) float panel[band * tile_columns], thin[thin_rows * band];
      for (int64_t k = 0; k < p.depth; k += band) {
        const int64_t depth = std::min(band, p.depth - k);
        for (int64_t i = 0; i < p.rows; ++i) {  // rows that lie a power of two apart would evict each other
          for (int64_t d = 0; d < depth; ++d) thin[i * band + d] = *from(p.a, i, k + d).first;
        }
        Prefetch next(from(p.b, 0, left), k + depth, std::min(k + 2 * band, p.depth), right - left,
                      (end - begin) * parts_of(p.rows, tile_rows));
        for (int64_t j = left; j < right; j += tile_columns) {
          const int64_t columns = std::min(tile_columns, right - j);
          float* strip = sums + j * p.rows;
          pack(panel, from(p.b, k, j), depth, columns);
          for (int64_t i = 0; i < p.rows; i += tile_rows) {
            float* tile = strip + i * tile_columns;
            next.some();
            multiply_tile(tile, tile_columns, k == 0 ? nullptr : tile, tile_columns, {thin + i * band, 0, band, 1},
                          std::min(tile_rows, p.rows - i), panel, depth);
          }
          if (k + depth == p.depth) finish(p, {strip, 0, tile_columns, 1}, 0, p.rows, j, columns);
        }
      }
    });
  });
}

// The output is the large one, as for the gradient of a layer's weights.
void stream_output(const Product& p, float* panels) {
  pack_all(panels, p.b, p.depth, p.columns);
  parallel_for(parts_of(p.rows, tile_rows), p.columns * p.depth, [&](int64_t begin, int64_t end) {
    vectorized([&] {
      float thin[thin_rows * tile_rows], edge[tile_rows * tile_columns];
      for (int64_t i = begin * tile_rows; i < end * tile_rows; i += tile_rows) {
        const int64_t rows = std::min(tile_rows, p.rows - i);
        for (int64_t k = 0; k < p.depth; ++k) {
          for (int64_t r = 0; r < rows; ++r) thin[k * tile_rows + r] = *from(p.a, i + r, k).first;
        }
        Prefetch next({p.out, 0, p.columns, 1}, i + rows, std::min(i + 2 * tile_rows, p.rows), p.columns,
                      parts_of(p.columns, tile_columns));
        for (int64_t j = 0; j < p.columns; j += tile_columns) {
          const bool whole = j + tile_columns <= p.columns;
          next.some();
          multiply_tile(whole ? p.out + i * p.columns + j : edge, whole ? p.columns : tile_columns,
                        whole && p.bias ? p.bias + j : nullptr, 0, {thin, 0, 1, tile_rows}, rows, panels + j * p.depth,
                        p.depth);
          if (!whole) finish(p, {edge, 0, tile_columns, 1}, i, rows, j, p.columns - j);
        }
      }
    });
  });
}

// The loop for a product, and the floats of scratch memory that it needs.
struct Plan {
  void (*loop)(const Product&, float* scratch);
  int64_t scratch;
};

Plan plan_for(const Product& p) {
  // More than a second-level cache holds, and not itself thin.
  const auto large = [](int64_t rows, int64_t columns) {
    return rows * columns >= 1 << 18 && std::min(rows, columns) >= 256;
  };
  const auto padded = [](int64_t count) { return parts_of(count, tile_columns) * tile_columns; };
  if (p.batch != 1) return {};
  if (p.rows <= thin_rows && large(p.depth, p.columns)) {
    // A band of longer rows would leave the cache before its turn.
    if (p.b.column_stride == 1 && p.columns <= 2048) return {stream_rows, p.rows * padded(p.columns)};
    if (p.b.row_stride == 1) return {stream_columns, padded(p.rows) * p.depth};
  }
  if (p.depth <= thin_rows && large(p.rows, p.columns)) return {stream_output, p.depth * padded(p.columns)};
  return {};
}

}  // namespace

bool suits_thin_product(const Product& p) {
  const Plan plan = plan_for(p);
  return plan.loop != nullptr && plan.scratch <= 1 << 17;
}

void thin_product(const Product& p, Device device) {
  const Plan plan = plan_for(p);
  const Storage scratch(device, static_cast<std::size_t>(plan.scratch) * sizeof(float));
  plan.loop(p, static_cast<float*>(scratch.block));
}

}  // namespace shoal::detail::cpu
