// The random generator. It is per thread; replicas, stages and ranks draw from child streams of their caller's.
// A thread that the program starts has a stream of its own, derived from the main thread's seed when it first draws.
#pragma once

#include <cstdint>

#include "tensor.h"

namespace shoal {

// Restarts this thread's generator. One seed gives the same draws at any thread count, on CPU and GPU.
void manual_seed(std::uint64_t seed);
// The generator as a small int64 tensor on cpu:0, to save with a checkpoint.
Tensor get_rng_state();
void set_rng_state(const Tensor& state);

}  // namespace shoal
