// One direction of one layer of an LSTM or a GRU, over all its time steps.
#pragma once

#include "ops/op.h"

namespace shoal::detail {

// `memory` is an LSTM's c, and a GRU's h again. Both are [batch, hidden].
struct CellState {
  Tensor h, memory;
};

// `from_input` is [time, batch, gates * hidden]: the input's share of each gate. `weight` and `bias` make h's share.
// Returns h at each time, and replaces the first state by the last. The caller has checked the tensors.
Tensor recur(const Op& op, Cell cell, const Tensor& from_input, const Tensor& weight, const Tensor& bias,
             CellState& state, bool reverse);

}  // namespace shoal::detail
