// A CUDA runtime, cuBLAS, cuDNN and NCCL with eight GPUs, which count each call and do nothing else. So a step of any
// size takes a moment, and its values mean nothing. The plug-in links to this alone, so it can make no call unseen.
#pragma once

#include <cstdint>
#include <map>
#include <string>

namespace logging {

struct Log {
  std::map<std::string, std::int64_t> calls;  // by function
  std::int64_t copied_bytes = 0;
};

// All since the last call, from every thread.
Log take_log();

}  // namespace logging
