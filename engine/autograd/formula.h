// What a tensor knows of the batch, so that the losses of several shards can be joined exactly.
//
// A mean knows what it divided by, and a tensor made from means by sums and factors knows how. So a loss can be taken
// apart into its terms and put together again with each term weighted, which parallel/distributed/shares.h does.
// None of this changes what an op computes, and it works under NoGrad too.
#pragma once

#include <algorithm>
#include <bitset>
#include <cmath>
#include <functional>
#include <string>
#include <vector>

#include "engine/autograd/graph.h"

namespace shoal::detail {

// A number that divides, and the sums over the shard that the program had read with item().
struct Derived {
  static constexpr std::size_t most = 3;
  struct Sum {
    double value = 0, excess = 0;  // as in Reads
  };
  double number = 0;
  std::array<Sum, most> sums{};  // the latest first
  std::size_t count = 0;
};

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
  bool is_joined = false;  // it is a sum over all shards
  bool of_ranks = false;   // the term itself has been all-reduced

  // A guard against a count of 0 applies once to the whole batch, and not to each shard.
  Tensor unclamped{};      // if `tensor` is clamp(unclamped, 1, ...)
  double added = 0;        // if it is a sum plus this small number
  double most = INFINITY;  // the upper bound of that clamp
  double excess = 0;       // the part of `number` that such a clamp added before item()

  double shift = 0;   // if it is a sum plus any other number
  double offset = 0;  // a constant that was added to the sum above the line

  // What tells a count from a constant.
  double scale = 1;     // the product of the numbers that the term has been multiplied by
  double elements = 0;  // that were reduced
  double length = 0;    // their size along the batch
  double divisor = 0;   // a part of `number` that could count the shard's items; its rows, for `elements`
  Derived derived{};
  bool is_ambiguous = false;        // `number` has been read twice, as a true count and as a clamped count of 0
  bool is_own = false;              // the divisor is known to count this shard's items
  bool stands_for_none = false;     // `number` is a 1, as from std::max, where the program has counted less
  bool may_stand_for_none = false;  // the same, of a count before the latest

  // What was reduced.
  std::uint64_t numbers = 0, unseen = 0;  // hashes: see unseen.h
  Padding padding{};                      // as in BatchMark
  bool is_cut = false;                    // likewise
  bool of_weights = false;                // it has no data in it
  bool of_statistic = false;              // it had met a statistic of its own rows, as y - mean(y) has
  bool by_loop = false;                   // the program has added the rows up one by one

  bool is_undivided() const { return kind == Kind::sum || kind == Kind::library_sum; }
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

  bool of_shard = false;  // it is known to reduce a shard's rows. If not, it may be of the weights alone.
  std::int64_t rows = 1;  // of the shard, which serve where no count is known

  // Of a term or a linear function.
  std::int64_t terms = 1;
  std::optional<double> factor;  // the number by which the op that made it multiplied
  std::uint64_t factors = 0;     // a hash of the tensors on CPUs that are factors in it
  bool is_sum = false;           // all its terms are sums, so a divisor is their count
  bool may_be_mean = false;      // it has a factor that could be 1 / rows, which would make a mean of a sum
  bool counts_vary = false;      // a count is a tensor, and so need not follow the rows
  bool of_one_row = false;       // it comes from one row that was picked, so any function of it is that row's own
  std::string spoiled_by;        // a non-linear op behind a term. The counts are kept, since the user may allow it.
  std::weak_ptr<Scope> scope;    // the LossScope in which it was made, if it has no graph

  // As in Count, for when this becomes a divisor.
  Tensor unclamped;
  double added = 0, shift = 0, most = INFINITY;
  bool is_joined = false;

  // Of a non-linear op, whose result may yet be joined.
  bool is_statistic = false;  // it has not been mixed back into the rows, so a collective may join it
  bool is_offset = false;     // it is a shard's rows plus their mean, so its own mean is a term
  double norm_of = 0;         // it is the 2-norm of this many elements, so its square is a sum
};

// Without a graph, a formula keeps its operands only inside one of these. So a running total keeps no history.
struct LossScope : Scope {
  bool counting = false;     // only the counts are wanted, so a costly loss need not be computed
  bool joined = false;       // a collective has run inside
  bool accumulates = false;  // over several micro-batches
  std::int64_t rows = 0;     // of the micro-batch that is being counted
  Reads before = task_context().reads;
};

// Null if it has none, or has been changed in place since. One with no graph that is left from an earlier loss() is a
// constant by now.
const Formula* formula_of(const Tensor& tensor);
// Whether its values differ from shard to shard, as far as is known.
bool depends_on_shard(const Tensor& tensor);
// The rows of the shard that it comes from; failing that, its own.
std::int64_t rows_behind(const Tensor& tensor);

// TensorImpl::reduced_rows, or that of what has been written into it.
std::int64_t reduced_rows_of(const Tensor& tensor);

// Another handle on the tensor, marked as a shard whose rows lie along `dim`.
Tensor as_shard(const Tensor& tensor, int dim, bool is_cut = false);
// Whether its graph shows that no data has gone into it.
bool is_of_weights_alone(const Tensor& tensor);
// Makes the tensor say of the batch what `mark` does, and no more.
void set_batch(const Tensor& tensor, BatchMark mark);
// `grad` is the gradient of `loss` by a shard's rows. A pass that goes on from it needs the loss's count.
void mark_gradient(const Tensor& grad, const Formula& loss);

// Whether the leaf has a row for each of the shard's, as a perturbation of the input has.
bool has_rows_of(const Leaf& leaf, const Tensor& loss);
// mark_gradient() for the leaves that hold rows, after a pass from `loss` that no strategy has weighted.
void mark_gradients(std::span<Node* const> order, const Tensor& loss);
// hook(grad), where `grad` is one shard's part of a parameter's gradient. Warns unless that is linear.
Tensor call_on_part(const Hook& hook, const Tensor& grad);
// `total` now holds the sum, or the mean, over all shards of what `own` was.
void mark_joined(const Tensor& total, const Formula* own, bool is_mean = false);

// The rest is for ops, after record(). That has taken the op for a non-linear one that leaves the batch in place.

// Whether a reduction of `x` over these dimensions is one over the batch.
bool reduces_batch(const Tensor& x, std::bitset<Shape::max_size> dims, bool all_dimensions);
// `out` also comes from inputs that have no gradient, such as a mask. `inputs` are all of them.
inline void follow_all(const char* op, const Tensor& out, std::initializer_list<Tensor> inputs) {
  follow_batch(op, NodeKind::op, {&out, 1}, inputs);
}
// `out` is the mean of `x` over the batch, which divided by `count`.
void mark_mean(const Tensor& out, const Tensor& x, double count);
// `out` is a reduction of `x` over the batch.
void mark_term(const Tensor& out, const Tensor& x, Count count);
void mark_nonlinear(const Tensor& out, const char* op);
// The same for a reduction of the rows, which a program may still join with those of the other shards.
void mark_statistic(const Tensor& out, const char* op);
// The same for an `out` that is not marked as a shard, and comes from all the rows behind `x`.
void mark_across_rows(const Tensor& out, const Tensor& x, const char* op);
// `out` comes from all of x's rows, which may or may not be a shard's.
void mark_reduced(const Tensor& out, const Tensor& x);
// mark_nonlinear(), if `out` comes from all of x's elements along `dim` and that is the batch.
inline void mark_if_across_rows(const Tensor& out, const Tensor& x, int dim, const char* op) {
  if (dim == impl(x).batch.dim()) mark_nonlinear(out, op);
}
// The same for an op that a program would not use to prepare its data, as it would a sort.
inline void mark_mixing(const Tensor& out, const Tensor& x, int dim, const char* op) {
  mark_if_across_rows(out, x, dim, op);
  if (dim == 0) mark_reduced(out, x);
}
// `out` is the 2-norm of x over the batch; and the square of x.
void mark_norm(const Tensor& out, const Tensor& x);
void mark_square(const Tensor& out, const Tensor& x);
// `out` is the product of two matrices, which may sum over the rows, or pair them.
void mark_product(const Tensor& out, const Tensor& a, const Tensor& b);
void mark_detached(const Tensor& out, const Tensor& x);
// `out` is a + b or a - b, which may be a step of a loop over the rows.
void mark_sum_of_rows(const Tensor& out, const Tensor& a, const Tensor& b);
// `out` is a tensor plus this number.
void mark_added(const Tensor& out, double number);
// `out` is a / b. `number` is b's value, if the user gave that as a number.
void mark_quotient(const Tensor& out, const Tensor& a, const Tensor& b, std::optional<double> number);
// `out` is x, kept within bounds, of which `most` is the upper.
void mark_bounded(const Tensor& out, const Tensor& x, double most);
// mark_changed(target), for an op in place that has read `source`, if that is defined.
enum class Write : char { replaces, adds, other };
void mark_written(const char* op, const Tensor& target, const Tensor& source, Write write);
// The batch of `out`, if it has one, now lies in this dimension; negative if that is not known.
void move_batch(const Tensor& out, int dim);
// `out` is x's elements along `dim`, from `first` on.
void pick_rows(const Tensor& out, const Tensor& x, int dim, std::int64_t first);
// Whether an element-wise op on the two combines different rows of a shard.
bool pairs_rows(const Tensor& a, const Tensor& b, const Tensor& out);
// `spread` is x, broadcast against `other`. That pairs the rows if the other's lie along another dimension.
void mark_broadcast(const Tensor& spread, const Tensor& x, const Tensor& other);
// Whether it comes from just one of a shard's rows, which was picked by its place.
bool is_one_row(const Tensor& tensor);
// move_batch(), where `out` is x in another shape.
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
