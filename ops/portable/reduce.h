// Reducing the middle dimension of [outer, length, inner]. A long one is cut into chunks that depend on the shape
// alone, so the result is the same at any thread count.
#pragma once

#include <algorithm>

#include "ops/portable/portable.h"

namespace shoal::detail::SHOAL_BACKEND {

// Calls store((o * chunks + chunk) * inner + i, result) for each chunk of each column.
template <class T, class Load, class Join, class Store>
void reduce_chunks(Device device, Extent extent, int64_t chunks, T identity, Load load, Join join, Store store) {
  const int64_t step = ceil_div(extent.length, chunks);
  if (extent.inner == 1) {
    launch::rows(device, extent.outer * chunks, step, [=] SHOAL_DEVICE(int64_t row, launch::Row threads) {
      const int64_t o = chunks == 1 ? row : row / chunks;
      const int64_t first = (row - o * chunks) * step;
      const int64_t count = lesser(step, extent.length - first);
      const T result = threads.reduce(
          count, identity, [&](int64_t j) { return load(o, first + j, 0); }, join);
      threads.once([&] { store(row, result); });
    });
    return;
  }
  const int64_t width = lesser(extent.inner, launch::Row::max_fold_width);
  const int64_t tiles = ceil_div(extent.inner, width);
  launch::rows(device, extent.outer * chunks * tiles, step * width, [=] SHOAL_DEVICE(int64_t row, launch::Row threads) {
    const int64_t part = row / tiles;
    const int64_t o = part / chunks;
    const int64_t first = part % chunks * step;
    const int64_t column = row % tiles * width;
    threads.fold(
        lesser(step, extent.length - first), lesser(width, extent.inner - column), identity,
        [&](int64_t j, int64_t i) { return load(o, first + j, column + i); }, join,
        [&](int64_t i, T result) { store(part * extent.inner + column + i, result); });
  });
}

// Joins load(o, j, i) over j, and calls store(o * inner + i, result).
template <class T, class Load, class Join, class Store>
void reduce_middle(Device device, Extent extent, T identity, Load load, Join join, Store store) {
  if (extent.outer * extent.inner == 0) return;
  const int64_t width = lesser(extent.inner, launch::Row::max_fold_width);
  const int64_t rows = extent.outer * ceil_div(extent.inner, width);
  const int64_t chunks = std::min({extent.length * width / 8192, extent.length / 32, 512 / rows});
  if (chunks < 2) return reduce_chunks(device, extent, 1, identity, load, join, store);

  const Tensor scratch = empty({extent.outer, chunks, extent.inner, int64_t{sizeof(T)}}, DType::uint8, device);
  T* partial = data<T>(scratch);
  reduce_chunks(device, extent, chunks, identity, load, join,
                [=] SHOAL_DEVICE(int64_t at, T value) { partial[at] = value; });
  reduce_chunks(
      device, {extent.outer, chunks, extent.inner}, 1, identity,
      [=] SHOAL_DEVICE(int64_t o, int64_t j, int64_t i) { return partial[(o * chunks + j) * extent.inner + i]; }, join,
      store);
}

// Sums load(row, column) over the rows, in double, and stores the sums over `divisor`.
template <class Out, class Load>
void sum_columns(Device device, Out* out, int64_t rows, int64_t columns, double divisor, Load load) {
  reduce_middle(
      device, {1, rows, columns}, 0.0,
      [=] SHOAL_DEVICE(int64_t /*o*/, int64_t row, int64_t column) { return static_cast<double>(load(row, column)); },
      Plus{}, [=] SHOAL_DEVICE(int64_t column, double sum) { out[column] = static_cast<Out>(sum / divisor); });
}

}  // namespace shoal::detail::SHOAL_BACKEND
