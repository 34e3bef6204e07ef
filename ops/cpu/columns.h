// The CPU's launchers for row-major tables whose columns each have constants or sums of their own.
#pragma once

#include <vector>

#include "ops/cpu/launch.h"
#include "ops/portable/tiling.h"

namespace shoal::detail::cpu::launch {

// Into how many parts a long sum is cut, and up to which length a row is not cut at all.
constexpr std::int64_t wanted_parts = 512, longest_whole_row = 16384;
// How many columns of the parts' results one Row joins.
constexpr std::int64_t join_width = Row::max_fold_width;

template <class T>
Tiling tiling_for(Extent extent) {
  return {extent, Row::max_fold_width, wanted_parts / 4};
}

// For each column of each chunk, sums term(constant, row, tables[row][column]...), which gives Terms, and calls
// store(range, column, constant, the sums in double). The constant is prepare(range, column).
template <class Terms, class Prepare, class Term, class Store, class... T>
void sum_chunks(Device device, const Tiling& tiling, Prepare prepare, Term term, Store store, const T*... tables) {
  rows(device, tiling.tiles, tiling.step * tiling.width, [=](std::int64_t tile, Row thread) {
    const RowRange range = tiling.range(tile / tiling.across);
    const std::int64_t first = tile % tiling.across * tiling.width, stride = tiling.columns;
    const std::int64_t width = std::min(tiling.width, stride - first);
    typename Terms::Value constants[Row::max_fold_width];
    double totals[Terms::size][Row::max_fold_width];
    thread.each(width, [&](std::int64_t k) { constants[k] = prepare(range, first + k); });
    for (double* total : totals) std::fill_n(total, width, 0);
    const auto at = [&](std::int64_t row, std::int64_t k) {
      return term(constants[k], row, tables[row * stride + first + k]...);
    };
    const auto add = [&](std::int64_t k, Terms terms) {
      SHOAL_UNROLLED
      for (int j = 0; j < Terms::size; ++j) totals[j][k] += terms[j];
    };
    // Four rows at once, from far apart, so that each continues a stream that the processor prefetches.
    const std::int64_t gap = range.count / 4;
    for (std::int64_t row = range.first; row < range.first + gap; ++row) {
      thread.each(width, [&](std::int64_t k) {
        add(k, (at(row, k) + at(row + gap, k)) + (at(row + 2 * gap, k) + at(row + 3 * gap, k)));
      });
    }
    for (std::int64_t row = range.first + 4 * gap; row < range.first + range.count; ++row)
      thread.each(width, [&](std::int64_t k) { add(k, at(row, k)); });
    for (std::int64_t k = 0; k < width; ++k) {
      Values<double, Terms::size> sums;
      SHOAL_UNROLLED
      for (int j = 0; j < Terms::size; ++j) sums[j] = totals[j][k];
      store(range, first + k, constants[k], sums);
    }
  });
}

// out = f(constants, in...) for tables of one extent; `out` may be one of them. prepare(o * inner + i, once) gives a
// column's Constants. A GPU calls it in many blocks, so it may write only if `once`, which is so in one call, even with
// no rows.
template <class Constants, class Prepare, class F, class Out, class... T>
void map_columns(Device device, Extent extent, Prepare prepare, F f, Out* out, const T*... in) {
  const std::int64_t columns = extent.outer * extent.inner;
  const std::int64_t gap = columns + 16;  // arrays that are a power of two apart would share a few lines of the cache
  std::vector<typename Constants::Value> prepared(Constants::size * gap);
  for (std::int64_t column = 0; column < columns; ++column) {
    const Constants constants = prepare(column, true);
    for (int j = 0; j < Constants::size; ++j) prepared[j * gap + column] = constants[j];
  }
  const auto constants_of = [first = prepared.data(), gap](std::int64_t column) {
    Constants constants;
    SHOAL_UNROLLED
    for (int j = 0; j < Constants::size; ++j) constants[j] = first[j * gap + column];
    return constants;
  };
  // A few whole rows at a time, so that memory is read in order.
  const std::int64_t step = 4096 / extent.inner + 1, runs = (extent.length + step - 1) / step;
  rows(device, extent.outer * runs, std::min(step, extent.length) * extent.inner, [=](std::int64_t run, Row thread) {
    const std::int64_t table = run / runs, first = run % runs * step, column = table * extent.inner;
    for (std::int64_t row = first; row < std::min(first + step, extent.length); ++row) {
      const std::int64_t at = (table * extent.length + row) * extent.inner;
      thread.each(extent.inner, [&](std::int64_t k) { out[at + k] = Out(f(constants_of(column + k), in[at + k]...)); });
    }
  });
}

}  // namespace shoal::detail::cpu::launch
