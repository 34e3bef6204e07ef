// Small collectives between processes. A ring takes N (N - 1) messages or twice that, whatever their size, and for a
// small buffer that is all of its time. So such a buffer goes to rank 0 and back, in 2 (N - 1).
#pragma once

#include "parallel/comm/ring.h"

namespace shoal::detail {

// Up to about what a link carries in the time that one message costs.
bool is_small(const Tensor& buffer);

// Gives the bits that the ring would, and leaves large buffers to it.
class Star : public Ring {
 public:
  using Ring::Ring;

  Pending all_reduce(const Tensor& buffer, ReduceOp op) final;
  Pending all_gather(const Tensor& buffer, Bounds bounds) final;
  Pending reduce_scatter(const Tensor& buffer, Bounds bounds, ReduceOp op) final;
};

}  // namespace shoal::detail
