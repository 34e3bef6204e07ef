#include "engine/autograd/formula.h"

#include <cmath>

namespace shoal::detail {
namespace {

void attach(const Tensor& out, std::shared_ptr<const Formula> formula) {
  TensorImpl& self = impl(out);
  self.formula = std::move(formula);
  self.formula_version = self.storage->version;
  if (self.formula && self.formula->nonlinear.empty()) self.batch = {};  // it has no rows any more
}

bool is_of_shard(const Formula* formula) { return formula != nullptr && formula->of_shard; }
bool is_nonlinear(const Formula* formula) { return formula != nullptr && !formula->nonlinear.empty(); }

std::shared_ptr<const Formula> nonlinear_by(std::string_view op, std::int64_t rows) {
  const auto formula = std::make_shared<Formula>();
  formula->nonlinear = op;
  formula->of_shard = true;
  formula->rows = rows;
  return formula;
}

std::shared_ptr<Scope> loss_scope() {
  const LossScope* wanted = innermost<LossScope>();
  if (wanted == nullptr) return {};
  std::shared_ptr<Scope> scope = task_context().scope;
  while (scope.get() != wanted) scope = scope->outer;
  return scope;
}

// The sum that a divisor such as clamp(sum(mask), 1, ...) or sum(mask) + eps guards against being 0.
Tensor sum_behind(const Tensor& tensor) {
  const Formula* formula = formula_of(tensor);
  if (formula == nullptr || tensor.requires_grad()) return {};
  if (formula->guarded_sum.defined()) return formula->guarded_sum;
  return formula->is_sum ? tensor.detach() : Tensor();
}

bool mixes_shard_and_weights(const Formula& formula) {
  const auto of_weights = [](const Tensor& operand) { return operand.requires_grad() && !depends_on_shard(operand); };
  return formula.of_shard && std::ranges::any_of(formula.operands, of_weights);
}

bool may_divide_by(std::int64_t rows, const Factor& factor) {
  if (!factor.number) return factor.tensor.defined() && !factor.tensor.requires_grad();
  const double times = 1 / std::abs(*factor.number * static_cast<double>(rows));
  return !(std::abs(times - std::round(times)) > 1e-6 * times);
}

}  // namespace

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
  if (!self.formula || self.formula_version != self.storage->version) return nullptr;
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

Tensor as_shard(const Tensor& tensor, int dim) {
  Tensor shard = Access::make<const TensorImpl&>(impl(tensor));
  const bool is_first = wrap_dim("shard", dim, tensor.shape()) == 0;
  impl(shard).batch = {is_first ? BatchMark::first : BatchMark::inner, tensor.size(dim)};
  if (!is_of_shard(formula_of(shard))) impl(shard).formula = nullptr;
  return shard;
}

void set_batch(const Tensor& tensor, BatchMark mark) {
  impl(tensor).batch = mark;
  impl(tensor).formula = nullptr;
}

void mark_gradient(const Tensor& grad, const Formula& loss) {
  if (loss.apply && !loss.counts_vary) return;  // the rows will serve
  attach(grad, loss.apply ? nonlinear_by("a backward() in two steps, of several terms,", loss.rows)
                          : std::make_shared<Formula>(loss));
}

void follow_batch(std::string_view op, NodeKind kind, std::span<const Tensor> outputs, std::span<const Tensor> inputs) {
  if (task_context().in_backward) return;
  BatchMark batch;
  std::shared_ptr<const Formula> nonlinear;
  for (const Tensor& input : inputs) {
    if (!input.defined()) continue;
    const BatchMark& own = impl(input).batch;
    if (own.place > batch.place) batch = own;
    const Formula* formula = formula_of(input);
    if (!is_of_shard(formula) || nonlinear) continue;
    nonlinear = is_nonlinear(formula) ? impl(input).formula : nonlinear_by(op, formula->rows);
  }
  const bool joined = kind == NodeKind::collective;
  for (const Tensor& output : outputs) {
    impl(output).batch = joined ? BatchMark{BatchMark::whole} : batch;
    attach(output, joined ? nullptr : nonlinear);
  }
}

bool reduces_batch(const Tensor& x, bool first_dimension, bool all_dimensions) {
  if (task_context().in_backward) return false;
  if (const Formula* formula = formula_of(x); formula != nullptr && !is_nonlinear(formula)) return false;
  const BatchMark::Place place = impl(x).batch.place;
  return place == BatchMark::first ? first_dimension : place != BatchMark::row && all_dimensions;
}

void mark_term(const Tensor& out, const Tensor& x, Count count) {
  if (is_nonlinear(formula_of(out)) || impl(x).batch.place == BatchMark::row) return;
  const auto formula = std::make_shared<Formula>();
  formula->of_shard = depends_on_shard(x) || depends_on_shard(out);
  formula->is_sum = count.kind == Count::Kind::sum || count.kind == Count::Kind::library_sum;
  if (formula->is_sum && is_partial(x)) impl(out).storage->is_partial = true;
  formula->rows = rows_behind(impl(out).batch.is_shard() ? out : x);
  formula->counts_vary = count.tensor.defined();
  count.elements = static_cast<double>(x.numel());
  formula->count = std::move(count);
  attach(out, formula);
}

void mark_nonlinear(const Tensor& out, const char* op) {
  if (depends_on_shard(out) && !is_nonlinear(formula_of(out))) attach(out, nonlinear_by(op, rows_behind(out)));
}

void mark_written(const char* op, const Tensor& target, const Tensor& source) {
  const bool holds_statistic = is_of_shard(formula_of(source)) || is_of_shard(formula_of(target));
  mark_changed(target);
  if (holds_statistic) attach(target, nonlinear_by(op, rows_behind(source)));
}

void mark_bounded(const Tensor& out, const Tensor& x) {
  const Tensor sum = sum_behind(x);
  if (!sum.defined() || out.numel() != 1 || out.requires_grad()) return;
  const Formula* made = formula_of(out);
  const auto formula = made != nullptr ? std::make_shared<Formula>(*made) : std::make_shared<Formula>();
  if (made == nullptr) formula->count = Count{};
  formula->guarded_sum = sum;
  attach(out, formula);
}

void mark_linear(const Tensor& out, std::span<const Tensor> operands, const Factor& by, Formula::Apply apply) {
  if (task_context().in_backward) return;
  const Tensor& factor = by.tensor;
  if (std::ranges::all_of(operands, is_partial) || is_partial(factor)) impl(out).storage->is_partial = true;

  const auto formula = std::make_shared<Formula>();
  formula->terms = 0;
  formula->is_sum = true;
  const Formula* chosen = nullptr;  // the operand that stands for all, where they are not kept
  int followed = 0;
  for (const Tensor& operand : operands) {
    const Formula* own = formula_of(operand);
    if (own != nullptr && operands.size() == 1 && own->guarded_sum.defined()) mark_bounded(out, operand);
    if (is_nonlinear(own) || (impl(operand).batch.is_shard() && operand.numel() != 1)) return;
    formula->of_shard = formula->of_shard || depends_on_shard(operand);
    if (own == nullptr) continue;
    formula->terms += own->terms;
    formula->counts_vary = formula->counts_vary || own->counts_vary;
    formula->is_sum = formula->is_sum && own->is_sum && (!own->count || own->count->kind >= Count::Kind::sum);
    formula->guarded_sum = ++followed == 1 ? sum_behind(operand) : Tensor();
    if (chosen == nullptr || (own->of_shard && !chosen->of_shard)) chosen = own;
  }
  // Centering weights on their mean, say, makes no term, and must not keep large tensors alive.
  if (chosen == nullptr || depends_on_shard(factor) || (!formula->of_shard && out.numel() > formula->terms)) return;

  formula->rows = chosen->rows;
  formula->may_be_mean = formula->is_sum && may_divide_by(formula->rows, by);
  const bool one_term = operands.size() == 1 && chosen->count && !(factor.defined() && factor.requires_grad());
  const std::shared_ptr<Scope> scope = one_term || out.requires_grad() ? nullptr : loss_scope();
  if (!one_term && (out.requires_grad() || scope)) {
    formula->operands.assign(operands.begin(), operands.end());
    formula->apply = std::move(apply);
    formula->scope = scope;
  } else {
    formula->count = chosen->count.value_or(Count{});
    formula->is_sum = chosen->is_sum;
    formula->terms = 1;
    formula->may_be_mean = formula->may_be_mean || chosen->may_be_mean;
    if (factor.defined() && formula->count->kind == Count::Kind::library_sum) formula->count->kind = Count::Kind::sum;
  }
  attach(out, formula);
}

void mark_quotient(const Tensor& out, const Tensor& a, const Tensor& b, std::optional<double> number) {
  const Formula *above = formula_of(a), *below = formula_of(b);
  if (task_context().in_backward || is_partial(a) || b.requires_grad() || is_nonlinear(above)) return;
  if (is_nonlinear(below) && !below->guarded_sum.defined()) return;
  // A sum over a divisor; a number made from the rows in another way over a sum; or a mean over another mean.
  const bool of_rows = above == nullptr && impl(a).batch.is_shard() && a.dim() == 0 && below != nullptr;
  const bool of_means = above != nullptr && above->count && !above->count->tensor.defined() && below != nullptr &&
                        below->count && below->count->kind < Count::Kind::sum && b.numel() == 1;
  if (!of_rows && !of_means && (above == nullptr || !above->is_sum)) return;
  if (above != nullptr && above->count && above->count->tensor.defined() && !number) return;

  const auto formula = std::make_shared<Formula>();
  formula->of_shard = depends_on_shard(a) || depends_on_shard(b);
  if (b.numel() != 1 || (above != nullptr && mixes_shard_and_weights(*above))) {
    if (formula->of_shard) attach(out, nonlinear_by("divide", rows_behind(a)));
    return;
  }
  formula->rows = rows_behind(a);
  Count count = above != nullptr && above->count ? *above->count : Count{};
  count.kind = number && count.kind != Count::Kind::items ? Count::Kind::doubtful : Count::Kind::items;
  count.number *= number.value_or(1);
  const auto rows = static_cast<double>(formula->rows);
  if (number && *number >= rows && *number == std::floor(*number) && count.divisor != rows)
    count.divisor = *number == count.elements ? rows : *number;
  if (!number) count.tensor = b.detach();
  if (!number) count.of_shard = depends_on_shard(b);
  if (!number && below != nullptr) count.zero_where = below->guarded_sum;
  formula->is_sum = !of_means;
  formula->counts_vary = count.tensor.defined();
  formula->count = std::move(count);
  attach(out, formula);
}

}  // namespace shoal::detail
