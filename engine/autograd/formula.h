// What a tensor knows of the batch, so that the losses of several shards can be joined exactly.
//
// A mean knows what it divided by, and a tensor made from means by sums and factors knows how. So a loss can be taken
// apart into its terms and put together again with each term weighted, which parallel/distributed/shares.h does.
// None of this changes what an op computes, and it works under NoGrad too.
#pragma once

#include <algorithm>
#include <bitset>
#include <functional>
#include <string>
#include <vector>

#include "engine/autograd/graph.h"

namespace shoal::detail {

// What one term divided by: `number` times `tensor`.
struct Count {
  enum class Kind : char {
    items,        // the items of a mean
    doubtful,     // perhaps items, perhaps a constant. It is a count only if it differs between shards.
    sum,          // nothing
    library_sum,  // nothing, since a loss was asked for Reduction::sum
  };
  Kind kind = Kind::sum;
  double number = 1;
  Tensor tensor{};         // a scalar that stays on its device
  bool of_shard = false;   // `tensor` was computed from a tensor that is marked as a shard
  bool is_joined = false;  // `tensor` is a sum over all shards

  // A guard against a count of 0 applies once to the whole batch, and not to each shard.
  Tensor unclamped{};  // if `tensor` is clamp(unclamped, 1, ...)
  double added = 0;    // if it is a sum plus this small number

  double scale = 1;     // the product of the numbers that the term has been multiplied by
  double elements = 0;  // that were reduced
  double divisor = 0;   // a part of `number` that could count the shard's items; its rows, for `elements`
};

// One of three things: a term with its count, a linear function of `operands`, or the mark of a non-linear op.
struct Formula {
  using Apply = std::function<Tensor(const std::vector<Tensor>&)>;
  Formula() = default;
  Formula(const Formula&) = default;
  ~Formula();

  std::optional<Count> count;
  std::vector<Tensor> operands;
  Apply apply;
  std::string nonlinear;  // the op that made it impossible to join

  bool of_shard = false;     // it is known to reduce a shard's rows. If not, it may be of the weights alone.
  bool is_sum = false;       // all its terms are sums, so a divisor is their count
  bool may_be_mean = false;  // it has a factor that could be 1 / rows, which would make a mean of a sum
  bool counts_vary = false;  // a count is a tensor, and so need not follow the rows
  std::int64_t terms = 1;
  std::int64_t rows = 1;  // of the shard, which serve where no count is known
  Tensor unclamped;       // as in Count, for when this becomes a divisor
  double added = 0;
  bool is_joined = false;
  std::weak_ptr<Scope> scope;  // the LossScope in which it was made, if it has no graph
};

// Without a graph, a formula keeps its operands only inside one of these. So a running total keeps no history.
struct LossScope : Scope {
  bool counting = false;  // only the counts are wanted, so a costly loss need not be computed
  bool joined = false;    // a collective has run inside
};

// Null if it has none, or has been changed in place since. One with no graph that is left from an earlier loss() is a
// constant by now.
const Formula* formula_of(const Tensor& tensor);
// Whether its values differ from shard to shard, as far as is known.
bool depends_on_shard(const Tensor& tensor);
// The rows of the shard that it comes from; failing that, its own.
std::int64_t rows_behind(const Tensor& tensor);

// Another handle on the tensor, marked as a shard whose rows lie along `dim`.
Tensor as_shard(const Tensor& tensor, int dim);
// Makes the tensor say of the batch what `mark` does, and no more.
void set_batch(const Tensor& tensor, BatchMark mark);
// `grad` is the gradient of `loss` by a shard's rows. A pass that goes on from it needs the loss's count.
void mark_gradient(const Tensor& grad, const Formula& loss);

// The same for the leaves that hold rows, after a pass from `loss` that no strategy has weighted.
void mark_gradients(std::span<Node* const> order, const Tensor& loss);
// `total` now holds the sum over all shards of what `own` was.
void mark_joined(const Tensor& total, const Formula* own);

// The rest is for ops, after record(). That has taken the op for a non-linear one that leaves the batch in place.

// Whether a reduction of `x` over these dimensions is one over the batch.
bool reduces_batch(const Tensor& x, std::bitset<Shape::max_size> dims, bool all_dimensions);
// `out` is a reduction of `x` over the batch.
void mark_term(const Tensor& out, const Tensor& x, Count count);
void mark_nonlinear(const Tensor& out, const char* op);
// The same for an `out` that is not marked as a shard, and comes from all the rows behind `x`.
void mark_across_rows(const Tensor& out, const Tensor& x, const char* op);
// The same if `out` comes from all of x's elements along `dim`, and that is the batch.
inline void mark_if_across_rows(const Tensor& out, const Tensor& x, int dim, const char* op) {
  if (dim == impl(x).batch.dim()) mark_nonlinear(out, op);
}
// `out` comes from all of x's rows, which may or may not be a shard's.
void mark_reduced(const Tensor& out, const Tensor& x);
// `out` is the product of two matrices, which may sum over the rows, or pair them.
void mark_product(const Tensor& out, const Tensor& a, const Tensor& b);
void mark_detached(const Tensor& out, const Tensor& x);
// `out` is a tensor plus this number.
void mark_added(const Tensor& out, double number);
// `out` is a / b. `number` is b's value, if the user gave that as a number.
void mark_quotient(const Tensor& out, const Tensor& a, const Tensor& b, std::optional<double> number);
// `out` is x, kept within bounds.
void mark_bounded(const Tensor& out, const Tensor& x);
// mark_changed(target), for an op in place that has read `source`.
void mark_written(const char* op, const Tensor& target, const Tensor& source, bool adds = false);
// The batch of `out`, if it has one, now lies in this dimension; -1 if that is not known.
void move_batch(const Tensor& out, int dim);
// The same, where `out` is x in another shape.
void reshape_batch(const Tensor& out, const Tensor& x);
// Inside a wrapper's forward, rows may be the parts of a sample, such as the nodes of a graph.
inline bool in_wrapped_forward() { return task_context().scope && task_context().scope->observer; }

struct Factor {
  Tensor tensor{};
  std::optional<double> number{};  // its value, if the user gave that as a number
};
void mark_linear(const Tensor& out, std::span<const Tensor> operands, const Factor& by, Formula::Apply apply);
inline bool is_followed(const Tensor& tensor) {
  return tensor.defined() && (impl(tensor).formula || is_partial(tensor));
}

// `out` is apply(operands), which is linear in them. With one operand it may multiply by `factor`. Returns `out`.
template <class Apply>
Tensor linear_in(Tensor out, std::span<const Tensor> operands, Apply apply) {
  if (std::ranges::any_of(operands, is_followed)) mark_linear(out, operands, {}, apply);
  return out;
}
template <class Apply>
Tensor linear_in(Tensor out, const Tensor& operand, Apply apply, const Factor& factor = {}) {
  if (!is_followed(operand) && !is_followed(factor.tensor)) return out;
  mark_linear(out, {&operand, 1}, factor, [apply](const std::vector<Tensor>& x) { return apply(x[0]); });
  return out;
}

}  // namespace shoal::detail
