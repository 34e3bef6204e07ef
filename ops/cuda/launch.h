// A GPU's launchers for the kernels in ops/portable/; ops/cpu/launch.h says what each must do. Shuffles, barriers and
// shared memory are used here and nowhere else.
#pragma once

#include <bit>
#include <cmath>
#include <cstring>

#include "engine/cuda/map.h"

#define SHOAL_DEVICE __device__
#define SHOAL_BACKEND gpu

namespace shoal::detail::gpu::launch {

template <class Out, class... In, class F, class... Tensors>
void map(F f, const Tensor& out, const Tensors&... in) {
  map_on_gpu<Out, In...>(f, out, in...);
}

template <class F>
void each(Device device, std::int64_t count, std::int64_t /*cost*/, F f) {
  each_on_gpu(device, count, f);
}

// The threads that share one row: a power of two of a warp's, or a whole block.
struct Row {
  static constexpr std::int64_t max_fold_width = warp_threads;
  int lanes;
  int lane;

  template <class F>
  __device__ void once(F f) const {
    if (lane == 0) f();
  }

  template <class F>
  __device__ void each(std::int64_t count, F f) const {
    for (std::int64_t i = lane; i < count; i += lanes) f(i);
  }

  template <class T, class Load, class Combine>
  __device__ T reduce(std::int64_t count, T identity, Load load, Combine combine) const {
    T result = identity;
    each(count, [&](std::int64_t i) { result = combine(result, load(i)); });
    return across(1, result, combine);
  }

  // Neighbouring lanes take neighbouring columns, and the lanes left over share the count.
  template <class T, class Load, class Combine, class Store>
  __device__ void fold(std::int64_t count, std::int64_t width, T identity, Load load, Combine combine,
                       Store store) const {
    int span = 1;
    while (span < width && span < lanes) span *= 2;
    for (int first = 0; first < width; first += span) {
      const int column = first + lane % span;
      T result = identity;
      for (std::int64_t i = lane / span; i < count && column < width; i += lanes / span)
        result = combine(result, load(i, column));
      result = across(span, result, combine);
      if (lane < span && column < width) store(column, result);
    }
  }

 private:
  // The value of the lane whose number differs from this one's by `bit`.
  template <class T>
  __device__ T exchange(T value, int bit) const {
    static_assert(sizeof(T) % sizeof(unsigned) == 0);
    const unsigned members = lanes >= warp_threads ? ~0U : ((1U << lanes) - 1) << (threadIdx.x % warp_threads - lane);
    unsigned words[sizeof(T) / sizeof(unsigned)];
    memcpy(words, &value, sizeof(T));
    for (unsigned& word : words) word = __shfl_xor_sync(members, word, bit);
    memcpy(&value, words, sizeof(T));
    return value;
  }

  // Combines the values of the lanes that are a multiple of `span` apart. All of them get the same bits.
  template <class T, class Combine>
  __device__ T across(int span, T value, Combine combine) const {
    for (int bit = span; bit < lanes && bit < warp_threads; bit *= 2) {
      const T other = exchange(value, bit);
      value = (lane & bit) == 0 ? combine(value, other) : combine(other, value);
    }
    if (lanes <= warp_threads) return value;
    __shared__ T partial[block_threads];
    partial[lane] = value;
    __syncthreads();
    value = partial[lane % warp_threads];
    for (int at = lane % warp_threads + warp_threads; at < block_threads; at += warp_threads)
      value = combine(value, partial[at]);
    __syncthreads();  // before the next call writes it again
    return value;
  }
};

template <class F>
__global__ void __launch_bounds__(block_threads)
    rows_kernel(std::int64_t count, int lanes, const __grid_constant__ F f) {
  const Row threads{lanes, static_cast<int>(threadIdx.x) % lanes};
  for (std::int64_t row = thread_in_grid() / lanes; row < count; row += threads_in_grid() / lanes) f(row, threads);
}

template <class F>
void rows(Device device, std::int64_t count, std::int64_t length, F f) {
  const int lanes = length > 1024
                        ? block_threads
                        : std::min(static_cast<int>(std::bit_ceil(static_cast<unsigned>(length) / 4)), warp_threads);
  start_kernel(device, count * lanes, rows_kernel<F>, count, lanes, f);
}

inline std::int64_t stripes() { return 256; }

}  // namespace shoal::detail::gpu::launch
