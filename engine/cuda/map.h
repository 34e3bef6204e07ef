// Starting a kernel, and the two element-wise loops on a GPU. For files that nvcc compiles.
#pragma once

#include <algorithm>
#include <cstdint>
#include <utility>

#include "engine/cuda/gpu.h"
#include "engine/strided.h"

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

template <class F, class Out, class... In>
struct MapElement {
  StridedLoops loops;
  F f;

  __device__ void operator()(std::int64_t i) const { apply(i, std::index_sequence_for<In...>{}); }

  template <std::size_t... k>
  __device__ void apply(std::int64_t i, std::index_sequence<k...> /*inputs*/) const {
    std::byte* at[] = {loops.first[0], loops.first[k + 1]...};
    for (int loop = 0; loop < loops.rank; ++loop) {
      const std::int64_t outer = loop + 1 == loops.rank ? 0 : i / loops.sizes[loop];  // dense tensors divide nothing
      const std::int64_t index = i - outer * loops.sizes[loop];
      at[0] += index * loops.strides[0][loop];
      ((at[k + 1] += index * loops.strides[k + 1][loop]), ...);
      i = outer;
    }
    *reinterpret_cast<Out*>(at[0]) = f(*reinterpret_cast<const In*>(at[k + 1])...);
  }
};

// out = f(in...) for tensors of one shape, whose elements are Out and In.... An input may be `out` itself.
template <class Out, class... In, class F, class... Tensors>
void map_on_gpu(const F& f, const Tensor& out, const Tensors&... in) {
  each_on_gpu(out.device(), out.numel(), MapElement<F, Out, In...>{StridedLoops({&out, &in...}), f});
}

}  // namespace shoal::detail
