// The three kernels that the engine needs itself: a strided copy with a cast, fill and add.
#include "engine/cuda/map.h"
#include "engine/tensor_impl.h"

namespace shoal::detail {
namespace {

// A block reads a tile along the source's rows into shared memory, and writes it along the target's.
template <class To, class From>
__global__ void __launch_bounds__(block_threads) transpose_kernel(const __grid_constant__ TilePlan plan) {
  constexpr int side = TilePlan::side, lines = block_threads / side;
  __shared__ To tile[side][side + 4 / sizeof(To)];  // a word of padding puts a column's elements in different banks
  const int along = static_cast<int>(threadIdx.x) % side, line = static_cast<int>(threadIdx.x) / side;
  for (auto item = static_cast<int>(blockIdx.x); item < plan.items; item += static_cast<int>(gridDim.x)) {
    int offsets[2];
    const int columns = plan.columns - plan.locate(item, offsets) * side;
    const int band = item / plan.sizes[0], rows = plan.rows - (band - band / plan.sizes[1] * plan.sizes[1]) * side;
    const From* from = plan.element<From>(1, offsets[1]);
    To* to = plan.element<To>(0, offsets[0]);

    From values[side / lines]{};  // all loads are in flight before the first is used
    for (int j = 0, column = line; j < side / lines; ++j, column += lines) {
      if (column < columns && along < rows) values[j] = from[column * plan.column_step + along];
    }
    for (int j = 0; j < side / lines; ++j) tile[line + j * lines][along] = convert<To>(values[j]);
    __syncthreads();
    for (int j = 0, row = line; j < side / lines; ++j, row += lines) {
      if (row < rows && along < columns) to[row * plan.row_step + along] = tile[along][row];
    }
    __syncthreads();  // before the next tile is written there
  }
}

template <class T>
constexpr bool has_tiles = per_pack<T> > 1;

template <class To, class From>
void copy_as(const Tensor& to, const Tensor& from) {
  if constexpr (has_tiles<To> && has_tiles<From>) {
    if (StridedLoops loops({&to, &from}); arrange_for_tiles(loops)) {
      return for_each_part(loops, [&](const StridedLoops& part) {
        const TilePlan plan(part);
        start_kernel(to.device(), std::int64_t{plan.items} * block_threads, transpose_kernel<To, From>, plan);
      });
    }
  }
  map_on_gpu<To, From>([] __device__(From value) { return convert<To>(value); }, to, from);
}

template <class T>
void fill_as(const Tensor& to, T value) {
  map_on_gpu<T>([=] __device__() { return value; }, to);
}

template <class T>
void add_as(const Tensor& to, const Tensor& a, const Tensor& b) {
  map_on_gpu<T, T, T>([] __device__(T x, T y) { return T(x + y); }, to, a, b);
}

}  // namespace

void Gpu::copy(const Tensor& to, const Tensor& from) {
  dispatch(to.dtype(),
           [&]<class To>(To) { dispatch(from.dtype(), [&]<class From>(From) { copy_as<To, From>(to, from); }); });
}

void Gpu::fill(const Tensor& to, Scalar value) {
  dispatch(to.dtype(), [&]<class T>(T) { fill_as(to, value.as<T>()); });
}

void Gpu::add(const Tensor& to, const Tensor& a, const Tensor& b) {
  dispatch_any_floating(to.dtype(), [&]<class T>(T) { add_as<T>(to, a, b); });
}

}  // namespace shoal::detail
