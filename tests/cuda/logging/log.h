// A CUDA runtime, cuBLAS, cuDNN and NCCL with eight GPUs, which count each call and do nothing else. So a step of any
// size takes a moment, and its values mean nothing. The plug-in links to this alone, so it can make no call unseen.
#pragma once

#include <cstdint>
#include <map>
#include <set>
#include <string>

#include "ops/cuda/attention_graph.h"

namespace logging {

struct Log {
  std::map<std::string, std::int64_t> calls;  // by function
  std::int64_t copied_bytes = 0;
  std::int64_t unaligned_products = 0;  // in bfloat16, with lines of a matrix that do not start at 16 bytes
  std::set<shoal::detail::AttentionProblem> attention_problems;  // that were run
};

// All since the last call, from every thread.
Log take_log();

}  // namespace logging
