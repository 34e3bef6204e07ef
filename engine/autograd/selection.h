// The part of a graph that autograd::grad runs, and the gradients that it collects on the way.
#pragma once

#include <unordered_map>
#include <unordered_set>

#include "engine/autograd/graph.h"

namespace shoal::detail {

struct Selection {
  // A node's outputs have their whole gradients. Threads may call it at once, for different nodes.
  void collect(const Node& node, const Gradients& grads);
  // node.backward(grads), unless no input of it is wanted.
  Gradients run(Node& node, Gradients& grads) const;

  std::unordered_set<const Node*> wanted;  // those from which an input can be reached
  std::unordered_multimap<const Node*, std::pair<std::size_t, Tensor*>> results;  // by slot
  bool create_graph = false;
};

}  // namespace shoal::detail
