// In which order a pipeline's stage does its work.
#pragma once

#include <vector>

namespace shoal::detail {

enum class Direction { forward, backward };

// One micro-batch's pass through one stage. Before it can start, the neighbour must have had the same turn.
struct Turn {
  Direction direction;
  int micro_batch;
  bool operator==(const Turn&) const = default;
};

// All forwards, then all backwards. A stage holds the activations of every micro-batch at once.
std::vector<Turn> gpipe(int micro_batches);
// Just enough forwards to keep the later stages busy, then one backward for each further forward. That takes as long
// as GPipe, but a stage holds the activations of at most `stages - stage` micro-batches.
std::vector<Turn> one_f_one_b(int micro_batches, int stage, int stages);

}  // namespace shoal::detail
