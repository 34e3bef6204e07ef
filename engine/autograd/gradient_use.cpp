#include "engine/autograd/gradient_use.h"

#include "engine/autograd/observer.h"
#include "engine/runtime/warn.h"

namespace shoal::detail {
namespace {

Leaf* leaf_behind(const Tensor& tensor) { return impl(tensor).edge.node ? impl(tensor).edge.node->as_leaf() : nullptr; }

void warn_if_partial(const char* operation, const Leaf& leaf, const Tensor& grad) {
  if (!is_partial(grad) || leaf.holds_rows) return;
  if (leaf.observer) {
    warn(Warning::partial_gradient,
         "{}: the gradient of a parameter {} is from a pass under no_sync or from autograd::grad, and is not yet "
         "summed over the ranks. Run "
         "the last backward() before a step outside the guard.",
         operation, leaf.outputs[0].shape);
  } else {
    warn(Warning::unwrapped_parameter,
         "{}: the gradient of a parameter {} is this rank's part alone, since no wrapper has that parameter, so the "
         "ranks would drift apart. Pass it to the wrapper's add_parameters(), or wrap its module.",
         operation, leaf.outputs[0].shape);
  }
}

}  // namespace

void before_gradients_are_used(const char* operation, std::span<const Tensor> parameters, std::optional<double> lr) {
  for (const Tensor& parameter : parameters) {
    const Leaf* leaf = leaf_behind(parameter);
    if (leaf == nullptr || !leaf->grad.defined()) continue;
    warn_if_partial(operation, *leaf, leaf->grad);
    if (lr && leaf->observer) leaf->observer->stepping(*leaf, *lr);
  }
}

void before_update(const char* operation, const Tensor& target, const Tensor& source) {
  const Leaf* leaf = leaf_behind(target);
  if (leaf == nullptr) return;
  // A step by hand may have put the gradient through any function, such as sign().
  warn_if_partial(operation, *leaf, is_partial(source) || leaf->observer ? source : leaf->grad);
}

}  // namespace shoal::detail
