// Reducing the middle dimension of [outer, length, inner]. A long one is cut into chunks that depend on the shape
// alone, so the result is the same at any thread count.
#pragma once

#include <algorithm>

#include "ops/portable/portable.h"

#include SHOAL_COLUMN_LAUNCHERS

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

// Room for a T from each of [outer, chunks, inner], unless there is only one chunk.
template <class T>
Tensor room_for_parts(Device device, Extent parts) {
  if (parts.length == 1) return {};
  return empty({parts.outer, parts.length, parts.inner, int64_t{sizeof(T)}}, DType::uint8, device);
}

// Joins the chunks' results, which are [outer, chunks, inner], and calls store(o, i, result).
template <class T, class Join, class Store>
void join_parts(In room, Extent parts, T identity, Join join, Store store) {
  const T* partial = data<T>(room);
  const int64_t width = lesser(parts.inner, launch::join_width), tiles = ceil_div(parts.inner, width);
  launch::rows(room.device(), parts.outer * tiles, parts.length * width,
               [=] SHOAL_DEVICE(int64_t row, launch::Row threads) {
                 const int64_t o = row / tiles, column = row % tiles * width;
                 const T* first = partial + o * parts.length * parts.inner + column;
                 threads.fold(
                     parts.length, lesser(width, parts.inner - column), identity,
                     [&](int64_t j, int64_t i) { return first[j * parts.inner + i]; }, join,
                     [&](int64_t i, T result) { store(o, column + i, result); });
               });
}

// Joins load(o, j, i) over j, and calls store(o * inner + i, result).
template <class T, class Load, class Join, class Store>
void reduce_middle(Device device, Extent extent, T identity, Load load, Join join, Store store) {
  if (extent.outer * extent.inner == 0) return;
  const int64_t width = lesser(extent.inner, launch::Row::max_fold_width);
  const int64_t rows = extent.outer * ceil_div(extent.inner, width);
  const int64_t chunks = std::min({extent.length * width / 8192, extent.length / 32, launch::wanted_parts / rows});
  const Extent parts{extent.outer, std::max<int64_t>(chunks, 1), extent.inner};
  const Tensor room = room_for_parts<T>(device, parts);
  T* partial = data<T>(room);
  reduce_chunks(device, extent, parts.length, identity, load, join, [=] SHOAL_DEVICE(int64_t at, T value) {
    if (!partial) return store(at, value);
    partial[at] = value;
  });
  if (!partial) return;
  join_parts(room, parts, identity, join,
             [=] SHOAL_DEVICE(int64_t o, int64_t i, T value) { store(o * extent.inner + i, value); });
}

// The two functions below are for sums that must be fast: a chunk is read in packs and summed as Terms, which are
// Values, and only the chunks' sums are in double.
template <class Terms>
using Sums = Values<double, Terms::size>;

struct AddSums {
  template <class T>
  SHOAL_ANYWHERE T operator()(T a, T b) const {
    return a + b;
  }
};

// Calls finish(o, 0, sums) with the sums over each o of [outer, length, 1]. add(threads, range) gives a chunk's.
template <class Terms, class T, class Add, class Finish>
void sum_rows(Device device, int64_t outer, int64_t length, Add add, Finish finish) {
  if (outer == 0) return;
  constexpr int64_t unit = 8192;  // whole packs for each thread
  const int64_t step = length <= launch::longest_whole_row
                           ? length
                           : unit * std::clamp<int64_t>(outer * length / unit / launch::wanted_parts, 1, 8);
  const int64_t chunks = step == length ? 1 : ceil_div(length, step);
  const Tensor room = room_for_parts<Sums<Terms>>(device, {outer, chunks, 1});
  auto* partial = data<Sums<Terms>>(room);
  launch::rows<T>(device, outer * chunks, step, [=] SHOAL_DEVICE(int64_t row, launch::Row threads) {
    const int64_t o = partial ? row / chunks : row, first = (row - o * chunks) * step;
    const RowRange range{row, o, o * length + first, static_cast<int>(lesser(step, length - first))};
    const Sums<Terms> sums = in_double(add(threads, range));
    threads.once([&] {
      if (!partial) return finish(o, 0, sums);
      partial[row] = sums;
    });
  });
  if (partial) join_parts(room, {outer, chunks, 1}, Sums<Terms>{}, AddSums{}, finish);
}

// What sum_columns() does with a chunk's sums unless it is told otherwise.
struct AsTheyAre {
  template <class W, class T>
  SHOAL_ANYWHERE T operator()(RowRange /*range*/, int64_t /*column*/, W /*constant*/, T sums) const {
    return sums;
  }
};

// Leaves a chunk's sums for the join, if there is one.
template <class T, class Adjust, class Finish>
struct ChunkEnd {
  template <class W>
  SHOAL_DEVICE void operator()(RowRange range, int64_t column, W constant, T own) const {
    const T sums = adjust(range, column, constant, own);
    if (!partial) return finish(range.table, column, sums);
    partial[range.number * columns + column] = sums;
  }

  T* partial;
  int64_t columns;
  Adjust adjust;
  Finish finish;
};

// Sums term(constant, row, tables[row][i]...) down each chunk of each column, where the constant is prepare(range, i).
// Then adds up adjust(range, i, constant, sums) over the chunks, and calls finish(o, i, sums).
template <class Terms, class T, class Prepare, class Term, class Adjust, class Finish, class... Tables>
void sum_columns(Device device, Extent extent, Prepare prepare, Term term, Adjust adjust, Finish finish,
                 Tables... tables) {
  if (extent.outer * extent.inner == 0) return;
  const Tiling tiling = launch::tiling_for<T>(extent);
  const Extent parts{extent.outer, tiling.chunks, extent.inner};
  const Tensor room = room_for_parts<Sums<Terms>>(device, parts);
  const ChunkEnd<Sums<Terms>, Adjust, Finish> store{data<Sums<Terms>>(room), extent.inner, adjust, finish};
  launch::sum_chunks<Terms>(device, tiling, prepare, term, store, tables...);
  if (room.defined()) join_parts(room, parts, Sums<Terms>{}, AddSums{}, finish);
}

}  // namespace shoal::detail::SHOAL_BACKEND
