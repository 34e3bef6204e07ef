// A GPU's launchers for work down the columns of tables; ops/cpu/columns.h says what each must do. A block takes a
// tile, and each of its threads stays with one pack of columns, whose constants and sums are then in registers.
#pragma once

#include "ops/cuda/launch.h"
#include "ops/portable/tiling.h"

namespace shoal::detail::gpu::launch {

// It takes about this many blocks to fill the memory bus. But one gets through 256 KiB in the time of a second launch.
constexpr std::int64_t wanted_parts = 2048, longest_whole_row = 65536;
// Few, so that many blocks share the join.
constexpr std::int64_t join_width = 4;

template <class T>
constexpr int widest_tile = std::max(16 * pack_size<T>, warp_threads);

template <class T>
Tiling tiling_for(Extent extent) {
  return {extent, widest_tile<T>, wanted_parts};
}

// A thread's place in a tile. `span` threads lie side by side, with `size` columns each.
template <int size>
struct Place {
  __device__ Place(const Tiling& tiling, int log_span, std::int64_t tile)
      : range(tiling.range(tile / tiling.across)),
        first_column(tile % tiling.across * tiling.width),
        stride(tiling.columns),
        width(static_cast<int>(stride - first_column < tiling.width ? stride - first_column : tiling.width)),
        column(static_cast<int>(threadIdx.x & ((1U << log_span) - 1)) * size),
        row(static_cast<int>(threadIdx.x >> log_span)),
        down(static_cast<int>(blockDim.x >> log_span)) {}

  // Calls visit(elements) for each few of the thread's rows. elements(f) calls f(e, row, tables[row][column + e]...).
  template <class Visit, class... T>
  __device__ void walk(Visit visit, Operand<T, size>... tables) const {
    const std::int64_t step = down * stride;
    std::int64_t at = (range.first + row) * stride + first_column + column;
    SHOAL_ROLLED
    for (int next = row; next < range.count; next += packs_in_flight * down, at += packs_in_flight * step) {
      const int packs = packs_within(range.count - next, down);
      (tables.fetch(at, step, packs, false), ...);
      visit([&](auto f) {
        SHOAL_UNROLLED
        for (int k = 0; k < packs_in_flight; ++k) {
          if (k > 0 && k >= packs) break;
          for_pack<size>([&](int e, auto&... x) { f(e, range.first + (next + k * down), x...); },
                         tables.unpack(k, step)...);
        }
      });
    }
  }

  RowRange range;
  std::int64_t first_column, stride;
  int width;        // of the tile
  int column, row;  // the thread's first, within the tile
  int down;         // the rows that the block takes at once
};

template <int size, class Terms, class Prepare, class Term, class Store, class... T>
__global__ void __launch_bounds__(block_threads)
    sum_kernel(Tiling tiling, int log_span, Prepare prepare, Term term, Store store, const T*... tables) {
  using W = typename Terms::Value;
  __shared__ W prepared[widest_tile<BFloat16>], partial[Terms::size][block_threads * size];
  for (std::int64_t tile = blockIdx.x; tile < tiling.tiles; tile += gridDim.x) {
    const Place<size> place(tiling, log_span, tile);
    for (int column = threadIdx.x; column < place.width; column += blockDim.x)
      prepared[column] = prepare(place.range, place.first_column + column);
    __syncthreads();
    Values<Terms, size> totals{};
    if (place.column < place.width) {
      W constants[size];
      SHOAL_UNROLLED
      for (int e = 0; e < size; ++e) constants[e] = prepared[place.column + e];
      const auto add = [&](auto elements) {
        Values<Terms, size> few{};
        elements([&](int e, std::int64_t row, auto... x) { few[e] = few[e] + term(constants[e], row, x...); });
        totals = totals + few;
      };
      place.walk(add, Operand<const T, size>(tables)...);
    }
    SHOAL_UNROLLED
    for (int j = 0; j < Terms::size; ++j) {
      SHOAL_UNROLLED
      for (int e = 0; e < size; ++e) partial[j][threadIdx.x * size + e] = totals[e][j];
    }
    __syncthreads();
    for (int column = threadIdx.x; column < place.width; column += blockDim.x) {
      Values<double, Terms::size> sums{};
      SHOAL_ROLLED
      for (int row = 0; row < place.down; row += 4) {  // four at a time, as many GPUs are slow at float64
        SHOAL_UNROLLED
        for (int j = 0; j < Terms::size; ++j) {
          const auto at = [&](int k) { return k < place.down ? partial[j][(k * size << log_span) + column] : W(0); };
          sums[j] += (at(row) + at(row + 1)) + (at(row + 2) + at(row + 3));
        }
      }
      store(place.range, place.first_column + column, prepared[column], sums);
    }
  }
}

template <int size, class Constants, class Prepare, class F, class Out, class... T>
__global__ void __launch_bounds__(block_threads)
    map_columns_kernel(Tiling tiling, int log_span, Prepare prepare, F f, Out* out, const T*... in) {
  __shared__ Constants prepared[widest_tile<Out>];
  for (std::int64_t tile = blockIdx.x; tile < tiling.tiles; tile += gridDim.x) {
    const Place<size> place(tiling, log_span, tile);
    const std::int64_t table = place.range.table, first = table * tiling.columns + place.first_column;
    for (int column = threadIdx.x; column < place.width; column += blockDim.x)
      prepared[column] = prepare(first + column, place.range.first == table * tiling.rows);
    __syncthreads();
    if (place.column < place.width) {
      Constants constants[size];
      SHOAL_UNROLLED
      for (int e = 0; e < size; ++e) constants[e] = prepared[place.column + e];
      const auto apply = [&](auto elements) {
        elements([&](int e, std::int64_t /*row*/, Out& y, auto... x) { y = Out(f(constants[e], x...)); });
      };
      place.walk(apply, Operand<Out, size>(out), Operand<const T, size>(in)...);
    }
    __syncthreads();  // before the next tile's constants are written
  }
}

// Calls start(size, log_span, block), where `size` is a constant: a pack's if the tables allow that, and otherwise 1.
template <class Start, class First, class... Rest>
void arrange(const Tiling& tiling, Start start, const First* first, const Rest*... rest) {
  const auto with = [&](auto size) {
    const auto span = std::bit_ceil(static_cast<unsigned>(tiling.width / size));
    const auto down = std::bit_ceil(static_cast<unsigned>(tiling.step / packs_in_flight));
    start(size, std::countr_zero(span), std::clamp(static_cast<int>(span * down), warp_threads, block_threads));
  };
  const auto addresses = (reinterpret_cast<std::uintptr_t>(first) | ... | reinterpret_cast<std::uintptr_t>(rest));
  if (addresses % 16 == 0 && tiling.columns % pack_size<First> == 0)
    return with(std::integral_constant<int, pack_size<First>>{});
  with(std::integral_constant<int, 1>{});
}

template <class Terms, class Prepare, class Term, class Store, class... T>
void sum_chunks(Device device, const Tiling& tiling, Prepare prepare, Term term, Store store, const T*... tables) {
  const auto start = [&](auto size, int log_span, int block) {
    start_blocks(device, tiling.tiles * block, block,
                 sum_kernel<decltype(size)::value, Terms, Prepare, Term, Store, T...>, tiling, log_span, prepare, term,
                 store, tables...);
  };
  arrange(tiling, start, tables...);
}

template <class Constants, class Prepare, class F, class Out, class... T>
void map_columns(Device device, Extent extent, Prepare prepare, F f, Out* out, const T*... in) {
  const Tiling tiling = tiling_for<Out>(extent);
  const auto start = [&](auto size, int log_span, int block) {
    start_blocks(device, tiling.tiles * block, block,
                 map_columns_kernel<decltype(size)::value, Constants, Prepare, F, Out, T...>, tiling, log_span, prepare,
                 f, out, in...);
  };
  arrange(tiling, start, out, in...);
}

}  // namespace shoal::detail::gpu::launch
