// Starting a kernel, and the two element-wise loops on a GPU. For files that nvcc compiles.
#pragma once

#include <algorithm>
#include <cstdint>
#include <utility>

#include "engine/cuda/gpu.h"
#include "engine/cuda/map_plan.h"
#include "engine/packs.h"

namespace shoal::detail {

constexpr int warp_threads = 32;
constexpr int block_threads = 256;

// Starts whole warps, `threads` or more. But the grid's size is capped, so a kernel loops over what is left.
template <class... Parameters, class... Arguments>
void start_kernel(Device device, std::int64_t threads, void (*kernel)(Parameters...), const Arguments&... arguments) {
  if (threads == 0) return;
  const std::int64_t block =
      std::min<std::int64_t>((threads + warp_threads - 1) / warp_threads * warp_threads, block_threads);
  cudaLaunchConfig_t config{};
  config.gridDim = dim3(static_cast<unsigned>(std::min<std::int64_t>((threads + block - 1) / block, 1 << 13)));
  config.blockDim = dim3(static_cast<unsigned>(block));
  config.stream = gpu_of(device).stream().get();
  launch_on(device.index(), [&] { return cudaLaunchKernelEx(&config, kernel, arguments...); });
}

__device__ inline std::int64_t thread_in_grid() { return std::int64_t{blockIdx.x} * blockDim.x + threadIdx.x; }
__device__ inline std::int64_t threads_in_grid() { return std::int64_t{gridDim.x} * blockDim.x; }

// As a grid constant, `f` is read where it lies, and not copied by every thread that indexes an array in it.
template <class F>
__global__ void __launch_bounds__(block_threads) each_kernel(std::int64_t count, const __grid_constant__ F f) {
  for (std::int64_t i = thread_in_grid(); i < count; i += threads_in_grid()) f(i);
}

// f(i) for every i below `count`.
template <class F>
void each_on_gpu(Device device, std::int64_t count, const F& f) {
  start_kernel(device, count, each_kernel<F>, count, f);
}

// One thread's part of a map: `n` elements of each operand, or fewer at the end of a row.
template <int n, class Out, class... In>
struct MapItem {
  template <class F, std::size_t... k>
  __device__ static void run(const MapPlan& plan, int item, const F& f, std::index_sequence<k...> /*inputs*/) {
    int at[1 + sizeof...(In)];
    int left = plan.columns - plan.locate(item, at) * plan.pitch;
    Out* out = plan.element<Out>(0, at[0]);
    if constexpr (n > 1) {
      if (plan.packed && left >= n)
        return in_packs(f, out, fetch(plan.element<In>(k + 1, at[k + 1]), plan.steps[k + 1] == 0)...);
    }
    SHOAL_ROLLED
    for (int j = 0; j < n && (n == 1 || left > 0); ++j, left -= plan.gap)
      out[j * plan.steps[0]] = f(*plan.element<In>(k + 1, at[k + 1] + j * plan.steps[k + 1])...);
  }

  // Nothing here waits for a pack, so those of all inputs are in flight together.
  template <class T>
  __device__ static Words<T, n> fetch(const T* from, bool broadcast) {
    if (!broadcast) return *reinterpret_cast<const Words<T, n>*>(from);
    Elements<T, n> copies;
    for (T& copy : copies.values) copy = *from;
    return copies.words();
  }

  template <class F>
  __device__ static void in_packs(const F& f, Out* out, Words<In, n>... in) {
    Elements<Out, n> results;
    SHOAL_UNROLLED
    for (int j = 0; j < n; ++j) results[j] = f(Elements<In, n>::of(in)[j]...);
    results.store(out);
  }
};

template <int n, class F, class Out, class... In>
__global__ void __launch_bounds__(block_threads) map_kernel(const __grid_constant__ MapPlan plan, const F f) {
  const auto threads = static_cast<int>(threads_in_grid());
  SHOAL_ROLLED
  for (auto item = static_cast<int>(thread_in_grid()); item < plan.items; item += threads)
    MapItem<n, Out, In...>::run(plan, item, f, std::index_sequence_for<In...>{});
}

// The elements of an item: a pack of the narrowest floating operand.
template <class... T>
constexpr int item_length = ((sizeof(T) == 8) || ...) ? 1 : std::max({per_pack<T>...});

// out = f(in...) for tensors of one shape, whose elements are Out and In.... An input may be `out` itself.
template <class Out, class... In, class F, class... Tensors>
void map_on_gpu(const F& f, const Tensor& out, const Tensors&... in) {
  constexpr int n = item_length<Out, In...>;
  for_each_part(StridedLoops({&out, &in...}), [&](const StridedLoops& part) {
    const MapPlan plan(part, n);
    start_kernel(out.device(), plan.items, map_kernel<n, F, Out, In...>, plan, f);
  });
}

}  // namespace shoal::detail
