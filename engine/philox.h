// Philox-4x32-10, a counter-based generator: block n of a stream is a function of (key, n) alone, so any thread of any
// device can compute any part of it.
#pragma once

#include <cstdint>

#include "engine/dispatch.h"

namespace shoal::detail {

struct RandomBlock {
  std::uint32_t a, b, c, d;
};

SHOAL_ANYWHERE inline RandomBlock philox(std::uint64_t key, std::uint64_t counter, std::uint64_t counter_high = 0) {
  const auto low = [](std::uint64_t word) { return static_cast<std::uint32_t>(word); };
  const auto high = [](std::uint64_t word) { return static_cast<std::uint32_t>(word >> 32); };
  RandomBlock block{low(counter), high(counter), low(counter_high), high(counter_high)};
#ifndef __CUDACC__
#pragma GCC unroll 10
#endif
  for (std::uint32_t round = 0; round < 10; ++round) {
    const std::uint64_t first = std::uint64_t{0xD2511F53} * block.a;
    const std::uint64_t second = std::uint64_t{0xCD9E8D57} * block.c;
    block = {high(second) ^ block.b ^ (low(key) + round * 0x9E3779B9U), low(second),
             high(first) ^ block.d ^ (high(key) + round * 0xBB67AE85U), low(first)};
  }
  return block;
}

// A position in a stream.
struct Generator {
  std::uint64_t key = 0;
  std::uint64_t offset = 0;  // blocks drawn
  std::uint64_t forks = 0;  // counted apart from the draws, so that a parallel call does not shift the caller's numbers

  // Sets `blocks` aside, and returns the position of the first.
  Generator take(std::int64_t blocks) {
    const Generator first = *this;
    offset += static_cast<std::uint64_t>(blocks);
    return first;
  }

  // Child stream `index` of the current fork. Add one to `forks` once its children are made.
  Generator child(std::uint64_t index) const {
    const RandomBlock block = philox(key, forks, index + 1);  // draws have a high counter of 0
    return {.key = std::uint64_t{block.a} << 32 | block.b};
  }
};

}  // namespace shoal::detail
