// What a gradient knows of the loss and the shard that it comes from. formula.h declares these.
#include "engine/autograd/marking.h"
#include "engine/runtime/warn.h"

namespace shoal::detail {
namespace {

// Whether two losses of one shard get the same share.
bool same_count(const Formula& a, const Formula& b) {
  if (!a.counts_vary && !b.counts_vary) return !is_nonlinear(&a);
  const auto count = [](const Formula& loss) { return loss.count && loss.counts_vary ? loss.count->tensor : Tensor(); };
  if (!count(a).defined() || !count(b).defined()) return false;
  return count(a).device().is_meta() || count(a).item() == count(b).item();
}

}  // namespace

void mark_gradient(const Tensor& grad, const Formula& loss) {
  if (!loss.spoiled_by.empty()) return attach(grad, nonlinear_by(loss.spoiled_by, loss.rows));
  if (loss.apply && !loss.counts_vary) return;  // the rows will serve
  attach(grad, loss.apply ? nonlinear_by("a backward() in two steps, of several terms,", loss.rows)
                          : make_recycled<Formula>(loss));
}

bool has_rows_of(const Leaf& leaf, const Tensor& loss) {
  const Shape& shape = leaf.outputs[0].shape;
  return !leaf.is_parameter && depends_on_shard(loss) && count_elements(shape) != 1 && shape[0] == rows_behind(loss);
}

void mark_gradients(std::span<Node* const> order, const Tensor& loss) {
  const Formula* formula = formula_of(loss);
  Formula joined;  // every rank has the whole loss, so each copy counts alike
  joined.of_shard = true;
  joined.count = Count{Count::Kind::items};
  if (!is_of_shard(formula) && std::ranges::count(order, NodeKind::collective, &Node::kind) == 0) return;
  for (Node* node : order) {
    const Leaf* leaf = node->as_leaf();
    if (leaf == nullptr || !leaf->grad.defined()) continue;
    if (!leaf->holds_rows) {
      // A parameter that learns from this rank's rows.
      if (is_of_shard(formula) && task_context().has_peers && !task_context().scope && !has_rows_of(*leaf, loss))
        impl(leaf->grad).storage->is_partial = true;
      continue;
    }
    const Formula &own = is_of_shard(formula) ? *formula : joined, *earlier = impl(leaf->grad).formula.get();
    if (earlier != nullptr && !same_count(*earlier, own)) {
      attach(leaf->grad, nonlinear_by("a backward() in two steps, of several losses,", own.rows));
    } else {
      mark_gradient(leaf->grad, own);
    }
  }
}

Tensor call_on_part(const Hook& hook, const Tensor& grad) {
  const Tensor part = constant_of(grad);
  amend(part, Formula(), [](Formula& sum) {
    sum.count = Count{};
    sum.of_shard = true;
  });
  const Scoped followed(task_context().in_backward, false);
  const Tensor result = hook.call(part);
  if (!result.defined()) return {};
  if (const Formula* formula = formula_of(result);
      !cause_of(formula).empty() && impl(result).storage != impl(part).storage) {
    warn(Warning::partial_gradient,
         "backward: a hook applies {} to one rank's or one micro-batch's part of the gradient of a parameter {}, so "
         "their sum is not one device's. Change grad() after backward() instead, as in p.set_grad(clamp(p.grad(), -1, "
         "1)).",
         cause_of(formula), grad.shape());
  }
  return constant_of(result);
}

}  // namespace shoal::detail
