// Formulas on tensors, and the reductions that make terms.
#include "engine/autograd/marking.h"
#include "engine/autograd/padding.h"
#include "engine/autograd/unseen.h"

namespace shoal::detail {

void attach(const Tensor& out, std::shared_ptr<const Formula> formula) {
  TensorImpl& self = impl(out);
  self.formula = std::move(formula);
  self.formula_version = self.storage->version;
  if (self.formula && self.formula->nonlinear.empty() && !self.formula->of_one_row)
    self.batch = {};  // it has no rows any more
}

std::shared_ptr<const Formula> nonlinear_by(std::string_view op, std::int64_t rows, bool is_statistic) {
  const auto formula = make_recycled<Formula>();
  formula->nonlinear = op;
  formula->is_statistic = is_statistic;
  formula->of_shard = true;
  formula->rows = rows;
  return formula;
}

std::int64_t reduced_rows_of(const Tensor& tensor) {
  return impl(tensor).reduced_rows != 0 ? impl(tensor).reduced_rows : impl(tensor).storage->reduced_rows.load();
}

// Inside a strategy's call every shard is marked, so what is not is of the weights.
bool may_be_of_shard(const Tensor& tensor, std::int64_t rows) {
  return tensor.defined() && rows > 0 && reduced_rows_of(tensor) == rows && !task_context().scope;
}

Formula::~Formula() {
  // As in ~Node: a loss may be a sum of very many terms, and must not be destroyed by recursion.
  thread_local std::vector<Tensor>* doomed = nullptr;
  if (doomed) {
    std::ranges::move(operands, std::back_inserter(*doomed));
    return;
  }
  const Scoped outermost(doomed, &operands);
  while (!operands.empty()) {
    const Tensor last = std::move(operands.back());
    operands.pop_back();
  }
}

const Formula* formula_of(const Tensor& tensor) {
  if (!tensor.defined()) return nullptr;
  const TensorImpl& self = impl(tensor);
  // A write, as for a log, does not change the graph behind a tensor.
  const bool has_graph = self.requires_grad && self.edge.node->kind != NodeKind::leaf;
  if (!self.formula || (self.formula_version != self.storage->version && !has_graph)) return nullptr;
  return self.formula->apply && !self.requires_grad && self.formula->scope.expired() ? nullptr : self.formula.get();
}

bool depends_on_shard(const Tensor& tensor) {
  return tensor.defined() && (impl(tensor).batch.is_shard() || is_of_shard(formula_of(tensor)));
}

std::int64_t rows_behind(const Tensor& tensor) {
  if (impl(tensor).batch.is_shard()) return impl(tensor).batch.rows;
  if (const Formula* formula = formula_of(tensor)) return formula->rows;
  return tensor.dim() == 0 ? 1 : tensor.size(0);
}

Tensor as_shard(const Tensor& tensor, int dim, bool is_cut) {
  Tensor shard = Access::make<const TensorImpl&>(impl(tensor));
  const int own_dim = wrap_dim("shard", dim, tensor.shape());
  impl(shard).batch = {own_dim == 0 ? BatchMark::first : BatchMark::inner, tensor.size(dim), own_dim, is_cut};
  impl(shard).batch.unseen = impl(tensor).batch.unseen;
  impl(shard).batch.padding = impl(tensor).batch.padding;
  if (!is_of_shard(formula_of(shard))) impl(shard).formula = nullptr;
  return shard;
}

void set_batch(const Tensor& tensor, BatchMark mark) {
  impl(tensor).batch = mark;
  impl(tensor).formula = nullptr;
}

bool reduces_batch(const Tensor& x, std::bitset<Shape::max_size> dims, bool all_dimensions) {
  if (task_context().in_backward) return false;
  if (const Formula* formula = formula_of(x); formula != nullptr && !is_nonlinear(formula)) return false;
  const BatchMark& batch = impl(x).batch;
  if (batch.dim() >= 0) return dims[batch.dim()];
  // Where an op has lost track of the rows, they can only be in a dimension that has room for them.
  const auto has_room = [&](std::int64_t size) { return size % batch.rows == 0; };
  if (batch.place == BatchMark::inner && batch.inner_dim == -1 && batch.rows > 1 &&
      std::ranges::count_if(x.shape(), has_room) == 1) {
    const auto* size = std::ranges::find_if(x.shape(), has_room);
    if (*size == batch.rows && dims[size - x.shape().begin()]) return true;
  }
  return (batch.place != BatchMark::row || batch.rows == 1) && all_dimensions;
}

void mark_term(const Tensor& out, const Tensor& x, Count count) {
  const BatchMark batch = impl(x).batch;
  const Formula* made = formula_of(out);
  const bool one_row = is_one_row(x);
  if (is_nonlinear(made) && (made->is_statistic || one_row)) return;
  if (one_row && out.dim() < x.dim()) impl(out).batch.place = BatchMark::row;
  if ((batch.place == BatchMark::row && (!one_row || batch.rows != 1)) || (one_row && out.dim() != 0)) return;
  if (!one_row && batch.first_row >= 0 && batch.is_cut) return mark_across_rows(out, x, "picking rows by their place");
  const auto formula = make_recycled<Formula>();
  formula->of_shard = depends_on_shard(x) || depends_on_shard(out);
  formula->is_sum = count.is_undivided();
  if (count.kind == Count::Kind::library_sum && impl(out).batch.place == BatchMark::whole)
    count.kind = Count::Kind::sum;
  if (formula->is_sum && is_partial(x)) impl(out).storage->is_partial = true;
  formula->is_joined = formula->is_sum && impl(x).batch.place == BatchMark::whole && !x.requires_grad();
  formula->rows = rows_behind(impl(out).batch.is_shard() ? out : x);
  formula->counts_vary = count.tensor.defined();
  formula->may_be_mean = batch.over_rows;
  if (batch.over_rows && count.kind == Count::Kind::sum) count.scale = 1 / static_cast<double>(formula->rows);
  count.elements = static_cast<double>(x.numel());
  count.of_statistic = x.dim() > 0 && x.size(0) > 1 && impl(x).reduced_rows == x.size(0);
  if (const int dim = std::max(batch.dim(), 0); dim < x.dim()) count.length = static_cast<double>(x.size(dim));
  count.is_cut = batch.is_cut;
  count.padding = batch.padding;
  if (!count.tensor.defined()) {
    const Padding::Use use = formula->is_sum ? Padding::in_sum : Padding::in_mean;
    count.padding = std::max(count.padding, padding_along(x, std::bitset<Shape::max_size>().set(), use));
  }
  count.unseen |= impl(out).batch.unseen | batch.unseen;
  if (task_context().reads.rows == formula->rows) count.numbers = task_context().reads.numbers;
  formula->of_one_row = one_row;
  formula->spoiled_by = cause_of(made);
  formula->count = std::move(count);
  attach(out, formula);
}

void mark_mean(const Tensor& out, const Tensor& x, double count) {
  if (const Formula* formula = formula_of(x); formula != nullptr && formula->is_offset) attach(out, nullptr);
  // If the rows' place is not known, an earlier reduction may have taken them unseen.
  const BatchMark& batch = impl(x).batch;
  mark_term(out, x,
            {batch.place == BatchMark::inner && batch.dim() < 0 ? Count::Kind::doubtful : Count::Kind::items, count});
}

void mark_nonlinear(const Tensor& out, const char* op) {
  if (depends_on_shard(out) && !is_nonlinear(formula_of(out))) attach(out, nonlinear_by(op, rows_behind(out)));
}

void mark_statistic(const Tensor& out, const char* op) {
  if (depends_on_shard(out) && !is_nonlinear(formula_of(out))) attach(out, nonlinear_by(op, rows_behind(out), true));
}

void mark_across_rows(const Tensor& out, const Tensor& x, const char* op) {
  attach(out, nonlinear_by(op, rows_behind(x), true));
}

void mark_norm(const Tensor& out, const Tensor& x) {
  if (formula_of(x) != nullptr || !depends_on_shard(x)) return;
  amend(out, *nonlinear_by("norm", rows_behind(x), true),
        [&](Formula& norm) { norm.norm_of = static_cast<double>(x.numel()); });
}

void mark_square(const Tensor& out, const Tensor& x) {
  const Formula* norm = formula_of(x);
  if (norm == nullptr || norm->norm_of == 0) return;
  amend(out, Formula(), [&](Formula& sum) {
    sum.count = Count{.elements = norm->norm_of};
    sum.of_shard = sum.is_sum = true;
    sum.rows = norm->rows;
  });
}

void mark_reduced(const Tensor& out, const Tensor& x) {
  if (x.dim() > 0 && !x.requires_grad() && impl(x).batch.place == BatchMark::unknown && !task_context().scope &&
      !task_context().in_backward)
    impl(out).reduced_rows = x.size(0);
}

void mark_product(const Tensor& out, const Tensor& a, const Tensor& b) {
  const BatchMark &left = impl(a).batch, &right = impl(b).batch;
  if (left.dim() == 0 && right.dim() == 1) return mark_nonlinear(out, "matmul");
  if (left.dim() == 0) note_if_rows(out, b, 1);
  if (right.dim() == 1) note_if_rows(out, a, 0);
  const bool by_left = left.dim() == 1, by_right = right.dim() == 0;
  const bool one_sided = (by_left && !right.is_shard()) || (by_right && !left.is_shard());
  if ((by_left && by_right) || (one_sided && !in_wrapped_forward())) mark_term(out, by_left ? a : b, {});
}

}  // namespace shoal::detail
