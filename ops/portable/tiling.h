// How tables [outer, rows, columns] are cut up for the launchers that work down columns. It depends on the shape alone,
// so sums are the same at any thread count.
#pragma once

#include <algorithm>
#include <cstdint>

#include "ops/kernels.h"

namespace shoal::detail {

// A chunk: a run of rows of one table.
struct RowRange {
  std::int64_t number;  // among those of all tables
  std::int64_t table;
  std::int64_t first;  // counted through all tables
  int count;
};

// A tile is some columns of one chunk of rows: the work of a block, or a CPU thread's share at a time.
struct Tiling {
  // Longer sums in float32 would lose digits.
  static constexpr std::int64_t most_rows = 2048;

  // About `wanted` tiles, unless that would make them too small to pay.
  Tiling(Extent extent, std::int64_t widest, std::int64_t wanted)
      : rows(extent.length), columns(extent.inner), width(std::min(columns, widest)), across(over(columns, width)) {
    chunks = std::min({rows * width / 8192, rows / 64, wanted / (extent.outer * across)});
    chunks = std::max({chunks, over(rows, most_rows), std::int64_t{1}});
    step = over(rows, chunks);
    if (step > 0) chunks = over(rows, step);
    tiles = extent.outer * chunks * across;
  }

  SHOAL_ANYWHERE RowRange range(std::int64_t number) const {
    const std::int64_t table = chunks == 1 ? number : number / chunks, first = (number - table * chunks) * step;
    return {number, table, table * rows + first, static_cast<int>(rows - first < step ? rows - first : step)};
  }

  std::int64_t rows, columns;
  std::int64_t width, across;  // of a tile, and the tiles side by side
  std::int64_t chunks, step;   // in one table, and the rows of each
  std::int64_t tiles;

 private:
  static std::int64_t over(std::int64_t a, std::int64_t b) { return (a + b - 1) / b; }
};

}  // namespace shoal::detail
