// Sums and multiples of terms. formula.h declares these.
#include <cmath>

#include "engine/autograd/marking.h"
#include "engine/autograd/unseen.h"
#include "engine/copy.h"

namespace shoal::detail {
namespace {

std::shared_ptr<Scope> loss_scope() {
  const LossScope* wanted = innermost<LossScope>();
  if (wanted == nullptr) return {};
  std::shared_ptr<Scope> scope = task_context().scope;
  while (scope.get() != wanted) scope = scope->outer;
  return scope;
}

// Whether a linear op has added to a shard's rows nothing but means that have as many items for each row.
bool is_offset(const Tensor& out, std::span<const Tensor> operands, const Factor& by) {
  const BatchMark& batch = impl(out).batch;
  if (!is_nonlinear(formula_of(out)) || batch.dim() < 0 || batch.first_row >= 0 || (by.tensor.defined() && !by.number))
    return false;
  return std::ranges::any_of(operands, formula_of) && std::ranges::all_of(operands, [&](const Tensor& operand) {
           const Formula* own = formula_of(operand);
           if (!is_of_shard(own) || own->is_offset) return true;
           return own->count && own->count->kind == Count::Kind::items && !own->counts_vary && operand.dim() == 0 &&
                  (batch.rows == 0 || std::fmod(own->count->number, static_cast<double>(batch.rows)) == 0);
         });
}

// 1 / rows, or 1 over as many of the elements as have the rows among their dimensions, or half of that.
bool may_divide_by_rows(const Formula& sum, const Factor& factor) {
  if (!factor.number) return factor.tensor.defined() && !factor.tensor.requires_grad();
  const auto rows = static_cast<double>(sum.rows);
  const auto is_whole = [](double times) { return !(std::abs(times - std::round(times)) > 1e-6 * times); };
  const double divisor = 1 / std::abs(*factor.number);
  return is_whole(divisor / rows) &&
         (!sum.count || divisor < 1.5 * rows || is_whole(2 * sum.count->elements / divisor));
}

}  // namespace

void mark_linear(const Tensor& out, std::span<const Tensor> operands, const Factor& by, Formula::Apply apply) {
  if (task_context().in_backward) return;
  const Tensor& factor = by.tensor;
  if (std::ranges::all_of(operands, is_partial) || is_partial(factor)) impl(out).storage->is_partial = true;

  if (is_offset(out, operands, by)) return amend(out, *formula_of(out), [](Formula& rows) { rows.is_offset = true; });
  const auto is_guarded = [](const Tensor& operand) {
    const Formula* count = formula_of(operand);
    return count != nullptr && !operand.requires_grad() && (count->unclamped.defined() || count->added != 0);
  };
  // A sum of counts has no place for a guard on each.
  if (operands.size() > 1 && std::ranges::all_of(operands, formula_of) && std::ranges::any_of(operands, is_guarded))
    return;

  const auto formula = make_recycled<Formula>();
  formula->terms = 0;
  formula->is_sum = true;
  const Formula* chosen = nullptr;  // the operand that stands for all, where they are not kept

  for (const Tensor& operand : operands) {
    const Formula* own = formula_of(operand);
    if (own != nullptr && operands.size() == 1 && own->unclamped.defined() && !out.requires_grad()) {
      return amend(out, *own, [&](Formula& guarded) {
        guarded.unclamped = constant_of(apply({own->unclamped}));
        guarded.is_joined = guarded.is_joined && !factor.defined();
        guarded.most = !factor.defined() ? guarded.most : by.number > 0 ? guarded.most * *by.number : INFINITY;
      });
    }
    if ((is_nonlinear(own) || impl(operand).batch.is_shard()) && operand.dim() != 0) return;
    if (formula->spoiled_by.empty()) formula->spoiled_by = cause_of(own);
    if (is_nonlinear(own)) {
      formula->of_shard = true;
      formula->is_sum = false;
      continue;
    }
    formula->of_shard = formula->of_shard || depends_on_shard(operand);
    if (own == nullptr) continue;
    formula->terms += own->terms;
    formula->factors |= own->factors;
    formula->counts_vary = formula->counts_vary || own->counts_vary;
    formula->is_sum = formula->is_sum && own->is_sum && (!own->count || own->count->is_undivided());

    if (chosen == nullptr || (own->of_shard && !chosen->of_shard)) chosen = own;
  }
  if (chosen == nullptr || depends_on_shard(factor) || (!chosen->of_shard && !formula->spoiled_by.empty())) return;
  // Centering weights on their mean, say, makes no term, and must not keep large tensors alive.
  if (!formula->of_shard && out.numel() > formula->terms) return;

  if (chosen->of_shard && may_be_of_shard(factor, chosen->rows)) return;
  formula->of_one_row = is_one_row(out) && std::ranges::all_of(operands, [](const Tensor& operand) {
                          return is_one_row(operand) || !depends_on_shard(operand);
                        });
  if (formula->of_one_row && impl(out).batch.rows != 1 && !chosen->of_one_row) return;
  if ((formula->of_one_row || chosen->of_one_row) && out.dim() != 0) return;

  formula->rows = chosen->rows;
  formula->factor = by.number;
  if (chosen->of_shard && !by.number && factor.defined() && !factor.requires_grad() && factor.device().is_cpu())
    formula->factors |= hash_of_sample(factor);
  formula->is_joined = chosen->is_joined && !factor.defined();
  formula->added = operands.size() == 1 ? chosen->added * by.number.value_or(1) : 0;
  formula->shift = operands.size() == 1 ? chosen->shift * by.number.value_or(1) : 0;
  formula->may_be_mean = formula->is_sum && may_divide_by_rows(*chosen, by);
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
    formula->count->scale *= by.number.value_or(1);
    if (by.number && formula->count->is_undivided())
      note_derived(*formula->count, 1 / std::abs(*by.number), chosen->rows);
    if (chosen->of_shard && !by.number && factor.defined() && factor.dim() > 0 &&
        may_hold_rows(factor, 0, chosen->rows))
      formula->count->unseen |= hash_of_sample(factor);
    formula->may_be_mean = formula->may_be_mean || chosen->may_be_mean;
    if (factor.defined() && by.number != 1 && formula->count->kind == Count::Kind::library_sum)
      formula->count->kind = Count::Kind::sum;
  }
  attach(out, formula);
}

void mark_added(const Tensor& out, double number) {
  const Formula* formula = formula_of(out);
  if (formula != nullptr && formula->is_sum && number != 0)
    amend(out, *formula, [&](Formula& sum) { (number > 0 && number <= 1 ? sum.added : sum.shift) += number; });
}

void mark_sum_of_rows(const Tensor& out, const Tensor& a, const Tensor& b) {
  const auto rows_in = [](const Tensor& x) {
    const Formula* sum = formula_of(x);
    if (sum == nullptr || sum->of_one_row) return is_one_row(x) ? 1.0 : 0.0;
    return sum->count && sum->count->by_loop && sum->count->kind == Count::Kind::sum ? sum->count->length : 0.0;
  };
  const BatchMark &left = impl(a).batch, &right = impl(b).batch, &row = is_one_row(b) ? right : left;
  if (rows_in(a) == 0 || rows_in(b) == 0 || left.first_row == right.first_row || task_context().in_backward) return;
  if (out.dim() > 0 && !row.is_cut && (row.place != BatchMark::row || in_wrapped_forward()))
    return;  // see pairs_rows()
  amend(out, Formula(), [&](Formula& sum) {
    sum.count = Count{.elements = NAN, .length = rows_in(a) + rows_in(b), .is_cut = row.is_cut, .by_loop = true};
    sum.count->unseen = left.unseen | right.unseen;
    sum.of_shard = sum.is_sum = true;
    sum.may_be_mean = row.over_rows;
    sum.rows = row.rows;
  });
}

}  // namespace shoal::detail
