// A GPU's launchers for the kernels in ops/portable/; ops/cpu/launch.h says what each must do. Shuffles, barriers and
// shared memory are used in launchers and nowhere else.
#pragma once

#include <bit>
#include <cmath>
#include <cstring>

#include "engine/cuda/map.h"
#include "ops/cuda/operand.h"

#define SHOAL_DEVICE __device__
#define SHOAL_BACKEND gpu
#define SHOAL_COLUMN_LAUNCHERS "ops/cuda/columns.h"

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
  static constexpr bool is_one_thread = false;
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

  template <class F, class... Arrays>
  __device__ void packed(std::int64_t count, F f, Arrays&&... arrays) const {
    stretches(
        count, [&](auto elements) { elements([&](int /*slot*/, std::int64_t i, auto&... x) { f(i, x...); }); },
        arrays...);
  }

  // All in T: a thread has few terms, and adds them as a tree.
  template <class T, class F, class... Arrays>
  __device__ T sum(std::int64_t count, F f, Arrays&&... arrays) const {
    T total{};
    stretches(
        count, [&](auto elements) { total = total + stretch_sum<T>(elements, f); }, arrays...);
    return across(1, total, [](T a, T b) { return a + b; });
  }

  template <class T>
  __device__ Operand<const T> keep(const T* array) const {
    return Operand<const T>(array);
  }

  __device__ void sync() const { lanes > warp_threads ? __syncthreads() : __syncwarp(members()); }

  // Calls visit(elements) for each stretch of this thread's part of the row, which is then in registers. elements(f)
  // calls f(slot, i, arrays[i]...) for all of the stretch; the slot says which of the packs in flight holds i.
  template <class Visit, class First, class... Rest>
  __device__ void stretches(std::int64_t count, Visit visit, First&& first, Rest&&... rest) const {
    constexpr int size = pack_size<std::remove_cvref_t<First>>;
    walk<size>(count, visit, as_operand<size>(first), as_operand<size>(rest)...);
  }

  template <class T, class Elements, class F>
  __device__ static T stretch_sum(Elements elements, F f) {
    static_assert(packs_in_flight == 4);
    T parts[packs_in_flight]{};
    elements([&](int slot, std::int64_t i, auto&... x) { parts[slot] = parts[slot] + f(i, x...); });
    return (parts[0] + parts[1]) + (parts[2] + parts[3]);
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
    for (int at = lane % warp_threads + warp_threads; at < lanes; at += warp_threads)
      value = combine(value, partial[at]);
    __syncthreads();  // before the next call writes it again
    return value;
  }

 private:
  __device__ unsigned members() const {
    return lanes >= warp_threads ? ~0U : ((1U << lanes) - 1) << (threadIdx.x % warp_threads - lane);
  }

  // The value of the lane whose number differs from this one's by `bit`.
  template <class T>
  __device__ T exchange(T value, int bit) const {
    static_assert(sizeof(T) % sizeof(unsigned) == 0);
    unsigned words[sizeof(T) / sizeof(unsigned)];
    memcpy(words, &value, sizeof(T));
    for (unsigned& word : words) word = __shfl_xor_sync(members(), word, bit);
    memcpy(&value, words, sizeof(T));
    return value;
  }

  // The packs start where the first array is aligned. The elements around them go one by one, as do all if another
  // array is not aligned there.
  template <int size, class Visit, class First, class... Rest>
  __device__ void walk(std::int64_t count, Visit visit, First&& first, Rest&&... rest) const {
    const auto address = reinterpret_cast<std::uintptr_t>(first.data);
    const int head = static_cast<int>((0 - address) / sizeof(*first.data) % size);
    std::int64_t in_packs = 0;
    if constexpr (size > 1) {
      if (count > head && (rest.is_aligned(head) && ...)) in_packs = (count - head) & -size;
      const int step = lanes * size, reach = packs_in_flight * step;
      std::int64_t at = head + lane * size;
      SHOAL_ROLLED
      for (std::int64_t left = in_packs - lane * size; left > 0; left -= reach, at += reach) {
        const int packs = packs_within(left < reach ? static_cast<int>(left) : reach, step);
        first.fetch(at, step, packs, in_packs <= reach);
        (rest.fetch(at, step, packs, in_packs <= reach), ...);
        visit([&](auto f) {
          SHOAL_UNROLLED
          for (int k = 0; k < packs_in_flight; ++k) {
            if (k > 0 && k >= packs) break;
            for_pack<size>([&](int e, auto&... x) { f(k, at + (k * step + e), x...); }, first.unpack(k, step),
                           rest.unpack(k, step)...);
          }
        });
      }
    }
    SHOAL_ROLLED
    for (std::int64_t single = lane; single < count - in_packs; single += lanes) {
      const std::int64_t i = single < head ? single : single + in_packs;
      visit([&](auto f) { f(0, i, first.data[i], rest.data[i]...); });
    }
  }
};

// Starts `threads` or more, in blocks of `block`. The grid's size is capped, so a kernel loops over what is left.
template <class... Parameters, class... Arguments>
void start_blocks(Device device, std::int64_t threads, int block, void (*kernel)(Parameters...),
                  const Arguments&... arguments) {
  if (threads == 0) return;
  cudaLaunchConfig_t config{};
  config.gridDim = dim3(static_cast<unsigned>(std::min<std::int64_t>((threads + block - 1) / block, 1 << 16)));
  config.blockDim = dim3(static_cast<unsigned>(block));
  config.stream = gpu_of(device).stream().get();
  launch_on(device.index(), [&] { return cudaLaunchKernelEx(&config, kernel, arguments...); });
}

template <class F>
__global__ void __launch_bounds__(block_threads)
    rows_kernel(std::int64_t count, int log_lanes, const __grid_constant__ F f) {
  const int lanes = 1 << log_lanes;
  const Row threads{lanes, static_cast<int>(threadIdx.x) & (lanes - 1)};
  for (std::int64_t row = thread_in_grid() >> log_lanes; row < count; row += threads_in_grid() >> log_lanes)
    f(row, threads);
}

// A row gets up to a warp while each lane has four elements, and more only if their registers could not hold it.
template <class T = float, class F>
void rows(Device device, std::int64_t count, std::int64_t length, F f) {
  constexpr unsigned held = packs_in_flight * std::max(pack_size<T>, 4);
  const auto capped = static_cast<unsigned>(std::min<std::int64_t>(length, held * block_threads));
  const unsigned lanes =
      std::bit_ceil(std::max(std::min(capped / 4, unsigned{warp_threads}), (capped + held - 1) / held));
  const std::int64_t threads = count * lanes, warps = (threads + warp_threads - 1) / warp_threads;
  const auto block = lanes > warp_threads ? lanes : std::min<std::int64_t>(warps * warp_threads, block_threads);
  start_blocks(device, threads, static_cast<int>(block), rows_kernel<F>, count, std::countr_zero(lanes), f);
}

}  // namespace shoal::detail::gpu::launch
