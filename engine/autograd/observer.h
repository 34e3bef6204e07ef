// How a layer above follows the backward passes that cross its nodes. DistributedDataParallel does, to sum gradients
// over the ranks as soon as they are complete.
#pragma once

#include <memory>
#include <span>

#include "engine/tensor.h"

namespace shoal::detail {

class PassObserver {
 public:
  virtual ~PassObserver() = default;
  // After each node, on the thread that ran it.
  virtual void ran(const Node& node) = 0;
  // After the last node, unless the pass has failed.
  virtual void finish() = 0;
};

// A mark on a node. The first that a pass finds speaks for all.
class Watch {
 public:
  virtual ~Watch() = default;
  // The pass will run these nodes in this order. Its root's gradient may be replaced.
  virtual std::unique_ptr<PassObserver> begin(std::span<Node* const> order, Tensor& root_grad) = 0;
};

}  // namespace shoal::detail
