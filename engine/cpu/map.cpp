#include "engine/cpu/map.h"

#include <algorithm>
#include <array>
#include <cstring>

namespace shoal::detail {
namespace {

constexpr std::int64_t buffer_size = 1024;   // elements
constexpr std::int64_t scattered_run = 256;  // so that the cache lines of a transposed operand last for a band
constexpr std::int64_t band_size = 16;     // rows that go together, so that a transposed operand uses whole cache lines
constexpr std::int64_t piece_size = 8192;  // of a long row. Fixed, so that the thread count cannot move a loop's tail.

template <std::size_t width>
void move_elements(std::byte* to, std::int64_t to_stride, const std::byte* from, std::int64_t from_stride,
                   std::int64_t count) {
  if (from_stride == 0 && to_stride == width) {
    std::array<std::byte, 32> pattern;
    for (std::size_t at = 0; at < pattern.size(); at += width) std::memcpy(&pattern[at], from, width);
    for (; count >= std::int64_t{32 / width}; count -= 32 / width, to += 32) std::memcpy(to, pattern.data(), 32);
  }
  if (width == 4 && from_stride == -4 && to_stride == 4) {  // for flip(), from the end: processors prefetch upwards
    for (; count >= 4; count -= 4) {
      using Four = std::uint32_t __attribute__((vector_size(16)));
      Four values;
      std::memcpy(&values, from - 4 * (count - 1), 16);
      values = __builtin_shufflevector(values, values, 3, 2, 1, 0);
      std::memcpy(to + 4 * (count - 4), &values, 16);
    }
  }
#pragma GCC unroll 4
  for (std::int64_t i = 0; i < count; ++i) std::memcpy(to + i * to_stride, from + i * from_stride, width);
}

void move_elements(std::int64_t width, std::byte* to, std::int64_t to_stride, const std::byte* from,
                   std::int64_t from_stride, std::int64_t count) {
  if (width == 4) return move_elements<4>(to, to_stride, from, from_stride, count);
  if (width == 8) return move_elements<8>(to, to_stride, from, from_stride, count);
  if (width == 2) return move_elements<2>(to, to_stride, from, from_stride, count);
  move_elements<1>(to, to_stride, from, from_stride, count);
}

// One thread's walk over parts of the two innermost loops.
class Walker {
 public:
  using Pointers = std::array<std::byte*, StridedLoops::max_operands>;

  Walker(const StridedLoops& loops, Run run) : loops_(loops), run_(run) {
    for (int k = 0; k < loops.operands; ++k) {
      direct_ = direct_ && adjacent(k);
      if (loops.strides[k][0] > loops.widths[k]) buffered_run_ = scattered_run;
    }
  }

  // `columns` elements of each of `rows` rows.
  void walk(const Pointers& corner, std::int64_t rows, std::int64_t columns) {
    const std::int64_t step = direct_ ? columns : buffered_run_;
    for (std::int64_t column = 0; column < columns; column += step) {
      Pointers at{};
      for (int k = 0; k < loops_.operands; ++k) at[k] = corner[k] + column * loops_.strides[k][0];
      for (std::int64_t row = 0;;) {
        const std::int64_t count = std::min(step, columns - column);
        direct_ ? run_(at.data(), count) : run_buffered(at, count);
        if (++row == rows) break;
        for (int k = 0; k < loops_.operands; ++k) at[k] += loops_.strides[k][1];
      }
    }
  }

 private:
  bool adjacent(int k) const { return loops_.strides[k][0] == loops_.widths[k]; }

  void run_buffered(const Pointers& at, std::int64_t count) {
    Pointers pointers = at;
    for (int k = 0; k < loops_.operands; ++k) {
      if (adjacent(k)) continue;
      pointers[k] = buffers_[k];
      if (k == 0 || (held_[k] == at[k] && held_count_[k] >= count)) continue;  // a broadcast value is spread only once
      move_elements(loops_.widths[k], buffers_[k], loops_.widths[k], at[k], loops_.strides[k][0], count);
      held_[k] = at[k];
      held_count_[k] = count;
    }
    run_(pointers.data(), count);
    if (!adjacent(0))
      move_elements(loops_.widths[0], at[0], loops_.strides[0][0], buffers_[0], loops_.widths[0], count);
  }

  const StridedLoops& loops_;
  Run run_;
  bool direct_ = true;
  std::int64_t buffered_run_ = buffer_size;
  Pointers held_{};
  std::array<std::int64_t, StridedLoops::max_operands> held_count_{};
  alignas(64) std::byte buffers_[StridedLoops::max_operands][buffer_size * 8];
};

}  // namespace

void for_each_run(const StridedLoops& loops, std::int64_t cost, Run run) {
  if (loops.numel == 0) return;
  const std::int64_t columns = loops.sizes[0];
  if (loops.rank == 1 && columns <= piece_size) {  // a small tensor's whole time would go on the divisions below
    Walker::Pointers first{};
    std::copy_n(loops.first, loops.operands, first.begin());
    return Walker(loops, run).walk(first, 1, columns);
  }
  const std::int64_t rows = loops.rank > 1 ? loops.sizes[1] : 1;
  const std::int64_t pieces = (columns + piece_size - 1) / piece_size;
  const std::int64_t bands = (rows + band_size - 1) / band_size;
  const std::int64_t tiles = loops.numel / (rows * columns) * bands * pieces;
  parallel_for(tiles, loops.numel / tiles * cost, [&](std::int64_t begin, std::int64_t end) {
    Walker walker(loops, run);
    for (std::int64_t tile = begin; tile < end; ++tile) {
      const std::int64_t column = tile % pieces * piece_size;
      const std::int64_t row = tile / pieces % bands * band_size;
      Walker::Pointers corner{};
      std::int64_t rest = tile / pieces / bands;
      for (int k = 0; k < loops.operands; ++k) corner[k] = loops.first[k];
      for (int loop = 0; loop < loops.rank; ++loop) {
        const std::int64_t index = loop == 0 ? column : loop == 1 ? row : rest % loops.sizes[loop];
        if (loop > 1) rest /= loops.sizes[loop];
        for (int k = 0; k < loops.operands; ++k) corner[k] += index * loops.strides[k][loop];
      }
      walker.walk(corner, std::min(band_size, rows - row), std::min(piece_size, columns - column));
    }
  });
}

}  // namespace shoal::detail
