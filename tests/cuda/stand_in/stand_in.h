// A strict host stand-in for the CUDA runtime, cuBLAS, cuDNN and NCCL, with SHOAL_SIMULATED_DEVICES devices (4 by
// default). It defines the real headers' functions; this file is what a test can ask of it besides.
#pragma once

#include <cuda_runtime_api.h>

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <string>

namespace stand_in {

// Queues a kernel, which is called once for each thread of a one-dimensional grid.
cudaError_t launch(dim3 grid, dim3 block, cudaStream_t stream, std::function<void()> kernel);
// For a running kernel. `members` are the lanes of the warp that take part, as bits.
extern uint3 threadIdx, blockIdx, blockDim, gridDim;
void sync_block();
unsigned shuffle(unsigned members, unsigned value, unsigned lane_mask);

// Runs all that is queued, then returns the first fault and forgets it. Until then a fault fails every call, as a
// sticky error does; one that is never taken fails the process at exit.
std::string take_fault();

struct Counts {
  std::int64_t mallocs = 0;        // of device or pinned memory
  std::int64_t risky_mallocs = 0;  // while only some ranks had called a collective, which can deadlock on real GPUs
  std::int64_t host_waits = 0;
  std::int64_t launches = 0;
  std::int64_t direct_peer_copies = 0;  // these two once they have run
  std::int64_t staged_peer_copies = 0;
  std::int64_t products = 0;  // by cuBLAS or cuBLASLt
  std::int64_t bfloat16_products = 0;
  std::int64_t product_searches = 0;
  std::int64_t attention_graphs = 0;
  std::int64_t attention_passes = 0;
  std::int64_t unrepeatable_attention_passes = 0;
  std::int64_t algorithm_searches = 0;
  std::int64_t convolutions = 0;
  std::int64_t unrepeatable_convolutions = 0;
  std::int64_t collectives = 0;
  std::int64_t grouped_by_one_thread = 0;  // collectives, each counted once for all its GPUs
  std::int64_t aborts = 0;
};
Counts counts();

// The NVTX ranges since the last call, as "<outer<inner>>".
std::string take_ranges();

// Whether cudaSetDevice has chosen it, which on a real device takes memory there.
bool has_context(int device);

struct Settings {
  std::size_t capacity = std::size_t{16} << 30;  // bytes on each device
  std::chrono::milliseconds patience{60'000};    // a host wait that lasts longer is a deadlock
  bool link_down = false;                        // collectives never finish, and NCCL does not notice
  bool peer_lost = false;                        // collectives never finish, and NCCL reports a remote error
  std::chrono::milliseconds late_launch{0};      // by how much the last rank's NCCL calls are delayed
  bool no_algorithm = false;                     // cuDNN supports no convolution
  bool no_bfloat16_algorithm = false;            // or none in bfloat16
  bool no_bias_algorithm = false;                // cuBLASLt's heuristic finds nothing
  bool attention_fails = false;                  // when a graph is run
  int old_device = -1;                           // is an sm_75, which has no bfloat16; the others are sm_89
  int cudnn_status = 0;                          // if not 0, what every convolution returns
  int slow_algorithm = 1;                        // of cuDNN's 0 and 1, the one that events time as the slower
  bool queries_held = false;                     // cudaEventQuery does not return until NCCL is aborted
  bool program_sets_device = false;              // so a launch on another device's stream fails, but is no fault
  cudaStream_t stalled = nullptr;                // runs nothing
  std::string failing_call{};                    // the next call of this runtime function, or of ncclCommInitAll, fails
};
void configure(const Settings& settings);

}  // namespace stand_in
