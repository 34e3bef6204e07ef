// What nvcc gives a .cu file without being asked. Included ahead of the kernels, it lets g++ compile them unchanged.
#pragma once

#include <atomic>
#include <cstring>
#include <type_traits>

#include "tests/cuda/stand_in/stand_in.h"

#undef __shared__
#define __shared__ static  // one block runs at a time
#undef __grid_constant__
#define __grid_constant__
#undef __launch_bounds__
#define __launch_bounds__(threads)

using stand_in::blockDim;
using stand_in::blockIdx;
using stand_in::gridDim;
using stand_in::threadIdx;

inline void __syncthreads() { stand_in::sync_block(); }
inline void __syncwarp(unsigned members) { stand_in::shuffle(members, 0, 0); }
inline void __threadfence_system() { std::atomic_signal_fence(std::memory_order_seq_cst); }

inline unsigned __shfl_xor_sync(unsigned members, unsigned value, int lane_mask) {
  return stand_in::shuffle(members, value, static_cast<unsigned>(lane_mask));
}

inline int atomicCAS(int* address, int expected, int desired) {
  std::atomic_ref(*address).compare_exchange_strong(expected, desired);
  return expected;
}
inline int atomicExch(int* address, int value) { return std::atomic_ref(*address).exchange(value); }

template <class... Parameters>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Parameters...),
                               std::type_identity_t<Parameters>... arguments) {
  static_assert((std::is_trivially_copyable_v<Parameters> && ...), "a kernel's arguments are copied as bytes");
  static_assert((sizeof(Parameters) + ...) <= 4096, "a kernel's arguments take at most 4 KiB");
  return stand_in::launch(config->gridDim, config->blockDim, config->stream, [=] { kernel(arguments...); });
}
