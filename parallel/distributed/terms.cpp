// Taking a loss apart into its terms, and putting it together again with each weighted.
#include <cmath>
#include <unordered_map>
#include <unordered_set>

#include "engine/autograd.h"
#include "engine/autograd/unseen.h"
#include "engine/copy.h"
#include "ops/math.h"
#include "parallel/distributed/shares.h"

namespace shoal::detail {
namespace {

using Rule = Tally::Rule;

Rule rule_for(const Tensor& term, const Formula* formula, bool is_root) {
  if (is_partial(term)) return Rule::unweighted;  // it has been weighted before
  if (formula == nullptr || !formula->count) return Rule::by_rows;
  switch (formula->count->kind) {
    case Count::Kind::items:
      return Rule::by_count;
    case Count::Kind::doubtful:
      return formula->is_sum ? Rule::divided : Rule::if_unequal;
    case Count::Kind::library_sum:
      return is_root ? Rule::unweighted : Rule::undivided;
    case Count::Kind::sum:
      break;
  }
  return Rule::undivided;
}

// A count on a GPU stays there, since reading it would make the host wait. A divisor that may be no count is read.
// On a meta device nothing can be, and such a divisor is taken for a count.
void set_count(Tally::Term& term, const Count& count) {
  term.count = term.rule == Rule::undivided ? 1 / std::abs(count.scale) : count.number;
  term.scale = count.scale;
  term.divisor = count.divisor;
  term.is_joined = count.is_joined;
  term.is_own = count.is_own;
  term.shift = count.shift;
  if (!count.tensor.defined() && (term.rule == Rule::divided || term.rule == Rule::undivided))
    term.derived = count.derived;
  if (count.number > 0) term.most = count.most * count.number;
  term.has_offset = count.offset > 1e-4;
  term.hashes = {.numbers = count.numbers, .tensors = count.unseen, .padding = count.padding};
  term.count_is_tensor = count.tensor.defined();
  term.count_is_of_shard = count.of_shard;
  term.added = count.added * count.number;
  term.excess = term.added + count.excess * count.number;
  if (!count.tensor.defined() || count.number == 0) return;
  const Tensor &tensor = count.tensor, &unclamped = count.unclamped;
  if (tensor.device().is_cpu() || (term.rule == Rule::divided && !tensor.device().is_meta())) {
    term.count *= tensor.item();
    if (unclamped.defined()) term.excess = term.count - count.number * unclamped.item();
    // Where a strategy has cut the batch, any other multiple of the rows is the whole batch's count.
    const auto rows = static_cast<double>(term.rows);
    const bool fits =
        count.is_cut ? tensor.item() == rows || tensor.item() == count.elements : std::fmod(tensor.item(), rows) == 0;
    if (term.rule == Rule::divided && fits) term.divisor = tensor.item();
    return;
  }
  const NoGrad no_grad;
  const auto entry = [&](const Tensor& value) {
    const Tensor wide = constant_of(value).to(DType::float64).reshape({1, 1});
    return count.number == 1 ? wide : wide * count.number;
  };
  term.on_gpu = true;
  if (term.rule == Rule::divided) term.divisor = static_cast<double>(term.rows);
  term.gpu_count = entry(tensor);
  if (unclamped.defined()) term.gpu_excess = term.gpu_count - entry(unclamped);
}

bool is_zero(const Tensor& value) { return value.numel() == 1 && constant_of(value).item() == 0; }

// In max(count, 1), a 1 may stand for no items. Then nothing has been summed.
bool has_no_items(const Tally::Term& term, const Count& count, const Tensor& value) {
  if (term.count != 1 || count.excess != 0 || term.on_gpu ||
      (term.rule != Rule::divided && term.rule != Rule::if_unequal))
    return false;
  if (term.rows == 0 || count.elements == 0) return true;
  if (term.rows == 1 && count.may_stand_for_none) return is_zero(value);  // see may_be_one
  if ((term.rows == 1 || count.elements == 1 || (count.is_own && !count.is_ambiguous && !count.tensor.defined())) &&
      !count.stands_for_none)
    return false;
  // With zeros for an output, many a loss is 0.
  const LossScope* scope = innermost<LossScope>();
  const bool counting = scope != nullptr && scope->counting;
  return (count.stands_for_none || count.may_stand_for_none || (!counting && value.device().is_cpu())) &&
         is_zero(value);
}

bool is_over_rows(const Formula& formula) {
  const double times = 1 / (std::abs(formula.factor.value_or(INFINITY)) * static_cast<double>(formula.rows));
  return times > 0.5 && std::abs(times - std::round(times)) < 1e-6 * times;
}

const Formula* with_operands(const Tensor& tensor) {
  const Formula* formula = formula_of(tensor);
  return formula != nullptr && formula->apply && !is_partial(tensor) ? formula : nullptr;
}

void take_over_hooks(const Tensor& tensor, const Tensor& original) {
  Node *node = impl(tensor).edge.node.get(), *before = impl(original).edge.node.get();
  if (node != nullptr && before != nullptr)
    node->hooks.insert(node->hooks.end(), before->hooks.begin(), before->hooks.end());
}

}  // namespace

Tensor times(const Tensor& tensor, const Share& share) {
  if (share.number == 0) return masked_fill(tensor, filled({}, true, DType::boolean, tensor.device()), 0);
  Tensor scaled = share.number == 1 ? tensor : tensor * share.number;
  if (!share.tensor.defined()) return scaled;
  const Tensor factor =
      share.tensor.to(tensor.device()).to(is_floating(tensor.dtype()) ? tensor.dtype() : DType::float32);
  return masked_fill(scaled, factor == 0, 0) * factor;
}

Tensor unmarked(const Tensor& loss) {
  Tensor plain = Access::make<const TensorImpl&>(impl(loss));
  set_batch(plain, {});
  return plain;
}

Shares operator*(const Shares& outer, const Shares& inner) {
  Shares product{{}, outer.rest * inner.rest};
  for (std::size_t k = 0; k < std::max(outer.terms.size(), inner.terms.size()); ++k) {
    const Share a = k < outer.terms.size() ? outer.terms[k] : Share{outer.rest};
    const Share b = k < inner.terms.size() ? inner.terms[k] : Share{inner.rest};
    const bool both = a.tensor.defined() && b.tensor.defined();
    product.terms.push_back({a.number * b.number, both                 ? a.tensor.to(b.tensor.device()) * b.tensor
                                                  : a.tensor.defined() ? a.tensor
                                                                       : b.tensor});
  }
  return product;
}

Terms::Terms(const Tensor& loss, const Tensor& count, Reduction reduction) {
  tally_.device = loss.device();
  if (count.defined()) {
    pieces_.push_back({loss, 0});
    set_count(
        tally_.terms.emplace_back(Tally::Term{{.rows = rows_behind(loss), .rule = Rule::by_count, .of_shard = true}}),
        {.tensor = count});
    note_cause(loss);
  } else {
    take_apart(loss);
    find_end_row();
  }
  for (Tally::Term& term : tally_.terms) {
    term.adds_up = reduction == Reduction::sum && term.of_shard && !term.count_is_tensor;
    if (term.rule == Rule::undivided && reduction == Reduction::sum && term.of_shard) term.rule = Rule::unweighted;
  }
  task_context().reads = {.after_loss = true};
}

// With a stack of its own, since a loss may be a sum of very many terms.
void Terms::take_apart(const Tensor& loss) {
  struct Visit {
    Tensor tensor;
    Outer outer{};
    std::size_t next = 0;  // operand
  };
  std::vector<Visit> path{{loss}};
  std::unordered_set<const TensorImpl*> seen;
  while (!path.empty()) {
    Visit& visit = path.back();
    const Formula* formula = with_operands(visit.tensor);
    if (formula != nullptr && visit.next < formula->operands.size()) {
      const Tensor& operand = formula->operands[visit.next++];
      const Outer outer{visit.outer.scale * formula->factor.value_or(1),
                        visit.outer.over_rows || is_over_rows(*formula),
                        visit.outer.may_be_mean || formula->may_be_mean};
      if (seen.insert(&impl(operand)).second) path.push_back({operand, outer});
      continue;
    }

    add(visit.tensor, path.size() == 1, visit.outer);
    path.pop_back();
  }
  hash_bare_terms(rows_behind(loss));
  const Formula* whole = formula_of(loss);
  for (Tally::Term& term : tally_.terms) {
    term.hashes.factors = whole != nullptr ? whole->factors : 0;
    term.times_rows = whole != nullptr && whole->factor == static_cast<double>(term.rows);
  }
  // A shard with no rows may have divided by that number. It then counts for nothing.
  const auto is_void = [](const Tally::Term& term) { return term.rows == 0 && !std::isfinite(term.scale); };
  if (std::ranges::none_of(tally_.terms, is_void) || pieces_.size() == 1) return;
  pieces_ = {{loss, 0}};
  tally_.terms = {{{.of_shard = true}}};
}

// A part of the loss that comes from no shard and is no mean must be a penalty on the weights, and so the same on all
// ranks. It is not if the program has given a rank's data to the bare module.
void Terms::hash_bare_terms(std::int64_t rows) {
  if (task_context().scope || tally_.terms.empty()) return;
  for (const Piece& piece : pieces_) {
    const Tensor& tensor = piece.tensor;
    if (!tensor.requires_grad() || depends_on_shard(tensor) || with_operands(tensor) != nullptr) continue;
    const Tally::Term* term = piece.term == no_term ? nullptr : &tally_.terms[piece.term];
    const bool sums_rows = term != nullptr && term->rule == Rule::undivided && term->rows == rows && !term->may_be_mean;
    if ((term == nullptr || sums_rows) && impl(tensor).batch.place == BatchMark::unknown &&
        !is_of_weights_alone(tensor))
      tally_.terms[0].hashes.bare |= hash_of_sample(tensor);
  }
}

void Terms::note_cause(const Tensor& tensor) {
  const Formula* formula = formula_of(tensor);
  if (formula != nullptr && tally_.nonlinear.empty()) tally_.nonlinear = formula->nonlinear + formula->spoiled_by;
}

void Terms::find_end_row() {
  Tally::Term* found = nullptr;
  std::int64_t row = -1;
  for (const Piece& piece : pieces_) {
    if (piece.term == no_term) continue;
    if (!is_one_row(piece.tensor)) continue;
    const std::int64_t own = impl(piece.tensor).batch.first_row;
    if (found != nullptr && own != row) return;  // a loop over the rows
    found = &tally_.terms[piece.term];
    row = own;
  }
  if (found != nullptr) found->of_end_row = found->rows > 2 && (row == 0 || row == found->rows - 1);
}

void Terms::add(const Tensor& tensor, bool is_root, Outer outer) {
  pieces_.push_back({tensor});
  const Formula* formula = formula_of(tensor);
  if (with_operands(tensor) != nullptr || (formula == nullptr && !is_root && !depends_on_shard(tensor))) return;
  pieces_.back().term = std::ssize(tally_.terms);
  Tally::Term& term = tally_.terms.emplace_back(Tally::Term{
      {.rows = rows_behind(tensor), .rule = rule_for(tensor, formula, is_root), .of_shard = depends_on_shard(tensor)}});
  term.hashes.tensors = impl(tensor).batch.unseen;
  if (formula == nullptr || term.rule == Rule::unweighted) return;
  note_cause(tensor);
  if (!formula->count) return;
  set_count(term, *formula->count);
  term.scale *= outer.scale;
  term.may_be_mean = outer.may_be_mean || formula->may_be_mean || term.scale == 0;
  term.over_rows = outer.over_rows || is_over_rows(*formula);
  term.of_weights = formula->count->of_weights || (!term.of_shard && is_of_weights_alone(tensor));
  if (term.count == 0 && tensor.device().is_cpu() && tensor.numel() == 1 && std::isinf(tensor.item()))
    tally_.nonlinear = "dividing by a count of 0 (clamp the count)";  // a share of 0 would drop the sum

  if (has_no_items(term, *formula->count, tensor)) {
    term.count = 0;
    term.may_be_one = term.rows == 1 && !formula->count->stands_for_none;
  } else if (formula->count->is_ambiguous || (formula->count->may_stand_for_none && is_zero(tensor))) {
    tally_.nonlinear = "dividing by a 1 that may be a clamped count of 0 (divide by the count while it is a tensor)";
  }
  if (formula->count->stands_for_none && term.rule == Rule::divided && term.rows > 1 && !term.is_own &&
      tensor.numel() == 1 && !is_zero(tensor))
    tally_.nonlinear = "dividing by 1 in place of a count of 0 (divide by clamp_min(count, 1) while it is a tensor)";
  const auto is_none = [](const Derived::Sum& sum) { return sum.value == sum.excess; };
  term.is_zero =
      std::ranges::any_of(std::span(term.derived.sums).first(term.derived.count), is_none) && is_zero(tensor);
  if (term.rule == Rule::undivided && formula->may_be_mean) term.divisor = term.count;
}

std::optional<Share> Terms::single(const Shares& shares) const {
  if (pieces_.size() != 1) return {};
  return shares.terms.empty() ? Share{shares.rest} : shares.terms[0];
}

Tensor Terms::weighted(const Shares& shares) const {
  if (const std::optional<Share> share = single(shares)) return times(pieces_[0].tensor, *share);
  std::unordered_map<const TensorImpl*, Tensor> weighted;
  Tensor result;
  for (const Piece& piece : pieces_) {
    if (const Formula* formula = with_operands(piece.tensor)) {
      std::vector<Tensor> operands;
      for (const Tensor& operand : formula->operands) operands.push_back(weighted.at(&impl(operand)));
      result = formula->apply(operands);
      take_over_hooks(result, piece.tensor);
    } else {
      const bool has_own = piece.term != no_term && piece.term < std::ssize(shares.terms);
      result = times(piece.tensor, has_own ? shares.terms[piece.term] : Share{shares.rest});
    }
    weighted.emplace(&impl(piece.tensor), result);
  }
  return result;
}

}  // namespace shoal::detail
