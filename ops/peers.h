// All that BatchNorm knows of the other replicas or ranks. A strategy enters a scope of this type.
#pragma once

#include "engine/runtime/task_context.h"
#include "engine/tensor.h"

namespace shoal::detail {

class Peers : public Scope {
 public:
  // Every peer's float64 [1, n] row, as [peers, n] in one order on this peer's device. Differentiable: a row's gradient
  // is the sum over the peers of theirs for that row. `layer` is a tensor of the asking layer, if it has any.
  virtual Tensor all_gather(const Tensor& row, const Tensor& layer) = 0;
};

}  // namespace shoal::detail
