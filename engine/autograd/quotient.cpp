// A division gives a sum its count. formula.h declares these.
#include <cmath>

#include "engine/autograd/marking.h"
#include "engine/autograd/unseen.h"
#include "engine/copy.h"
#include "engine/runtime/warn.h"

namespace shoal::detail {
namespace {

bool mixes_shard_and_weights(const Formula& formula) {
  const auto of_weights = [](const Tensor& operand) { return operand.requires_grad() && !depends_on_shard(operand); };
  return formula.of_shard && std::ranges::any_of(formula.operands, of_weights);
}

// The sum that the program has read with item(), if the number is that or that plus a guard. A sum that is not whole
// may be near the number by chance, as a loss that is read for a log may, so its guard must be smaller.
const Reads::Sum* read_as(const Reads& reads, double number, std::optional<std::int64_t> rows = {}) {
  const auto* found = std::ranges::find_if(reads.sums, [&](const Reads::Sum& sum) {
    const double guard = number - sum.value, most = sum.value == std::floor(sum.value) ? 0.0101 : 1e-4;
    return guard >= -1e-4 && guard <= most && (rows ? sum.rows == *rows : sum.rows > 0) && sum.rows != 0;
  });
  return found == reads.sums.end() ? nullptr : found;
}

// Gives the count what is known of the read that `number` comes from. False if it comes from none.
bool take_read(Count& count, double number, std::int64_t rows) {
  const Reads& reads = task_context().reads;
  const Reads::Sum* read = read_as(reads, number, rows);
  if (read == nullptr) read = read_as(reads, number, Reads::all_ranks);
  // A total of all ranks that equals the shard's size is more likely a log's.
  if (read != nullptr && read->is_joined && (number == count.length || number == count.elements)) read = nullptr;
  if (read == nullptr) return rows > 1 && read_as(reads, number - static_cast<double>(rows), rows) != nullptr;
  if (number == 0 || count.tensor.defined()) return true;
  count.is_ambiguous = std::ranges::any_of(reads.sums, [&](const Reads::Sum& sum) {
    return sum.rows == read->rows && sum.value == read->value && sum.excess != read->excess;
  });
  count.added = std::max(0.0, 1 - (read->value / number));
  count.excess = count.is_ambiguous ? 0 : read->excess / number;
  count.most = read->most / number;
  count.is_joined = read->is_joined;
  return true;
}

// `count` is of a sum over `rows` rows, which is now divided by this number.
void divide_count(Count& count, double number, std::int64_t rows) {
  const auto shards = static_cast<double>(rows);
  const Reads& reads = task_context().reads;
  if (count.number == 1) count.derived = {};  // what has multiplied the sum is a factor after all
  count.number *= number;
  if (number == count.elements && count.padding.use == Padding::in_sum) count.padding.use = Padding::in_mean;
  if (number >= shards && number == std::floor(number) && count.divisor != shards)
    count.divisor = number == count.elements ? shards : number;
  note_derived(count, number, rows);
  const bool is_own = take_read(count, number, rows) || number == count.elements || number == count.length;
  count.is_own = count.is_own || is_own;
  count.stands_for_none = count.number == 1 && reads.counted_none;
  const auto is_none = [](const Reads::Sum& sum) { return sum.rows > 0 && sum.value == 0; };
  count.may_stand_for_none = count.number == 1 && std::ranges::any_of(reads.sums, is_none);
  const LossScope* scope = innermost<LossScope>();
  if (is_own || !count.is_cut || scope == nullptr || scope->counting || number <= shards ||
      std::fmod(number, shards) == 0 || read_as(scope->before, number) == nullptr)
    return;
  warn(Warning::unknown_count,
       "divide: the criterion divides one shard's sum by {}, which the program has counted before the batch was cut. "
       "It is weighted as a mean is, so the result is not one device's. Count inside the criterion, or take mean().",
       number);
}

// Whether the quotient of two means is that of their sums, times the same number on every shard.
bool count_alike(const Count& a, const Count& b, std::int64_t rows) {
  const auto by_rows = [&](const Count& count) { return std::fmod(count.number, static_cast<double>(rows)) == 0; };
  return !b.tensor.defined() && (a.is_undivided() || a.number == b.number || (by_rows(a) && by_rows(b)));
}

}  // namespace

void note_derived(Count& count, double number, std::int64_t rows) {
  // Of several divisors, a constant is likelier to be the whole one, or the smaller.
  const auto rank = [](double x) { return std::pair(std::abs(x - std::round(x)) > 1e-6 * x, x); };
  if (!std::isfinite(number) || number <= 0 || rank(number) < rank(count.derived.number)) return;
  const Reads& reads = task_context().reads;
  Derived& derived = count.derived = {number};
  for (std::size_t age = 1; age <= std::min(reads.sum_count, reads.sums.size()); ++age) {
    const Reads::Sum& sum = reads.sums[(reads.sum_count - age) % reads.sums.size()];
    const bool of_rows = rows > 0 && sum.rows > 0 && sum.rows % rows == 0;  // which may have been flattened
    if (of_rows && derived.count < Derived::most) derived.sums[derived.count++] = {sum.value, sum.excess};
  }
}

void mark_bounded(const Tensor& out, const Tensor& x, double most) {
  const Formula *sum = formula_of(x), *made = formula_of(out);
  if (sum == nullptr || !sum->is_sum || sum->added != 0 || !sum->spoiled_by.empty() || out.numel() != 1 ||
      out.requires_grad())
    return;
  amend(out, made != nullptr ? *made : Formula(), [&](Formula& formula) {
    if (made == nullptr) formula.count = Count{.of_ranks = sum->count && sum->count->of_ranks};
    formula.rows = sum->rows;
    formula.of_one_row = sum->of_one_row;
    formula.unclamped = copy_of(x);  // the user may go on to all-reduce it for a log
    formula.is_joined = sum->is_joined;
    formula.most = most;
  });
}

void mark_quotient(const Tensor& out, const Tensor& a, const Tensor& b, std::optional<double> number) {
  const Formula *above = formula_of(a), *below = formula_of(b);
  if (task_context().in_backward || is_partial(a) || b.requires_grad() || is_nonlinear(above)) return;
  if (is_nonlinear(below) && !below->unclamped.defined()) return;
  if (a.dim() == 0 && is_one_row(a) && impl(a).batch.rows == 1 && number == 1 && (above == nullptr || above->apply)) {
    return amend(out, Formula(), [](Formula& mean) {  // a loop over one row has ended
      mean.count = Count{.kind = Count::Kind::doubtful, .elements = 1, .divisor = 1, .is_own = true};
      mean.of_shard = mean.is_sum = true;
    });
  }
  // A sum over a divisor; a number made from the rows in another way over a sum; or a mean over another mean.
  const bool of_rows =
      above == nullptr && a.dim() == 0 && impl(a).batch.is_shard() && !is_one_row(a) && below != nullptr;
  const bool of_means = above != nullptr && above->count && !above->count->tensor.defined() && below != nullptr &&
                        below->count && !below->count->is_undivided() && b.numel() == 1;
  if (!of_rows && !of_means && (above == nullptr || !above->is_sum)) return;
  // After a shard's own count, a further divisor is a factor.
  if (above != nullptr && above->count && above->count->tensor.defined() && (!number || above->count->is_own)) return;

  const auto formula = make_recycled<Formula>();
  formula->of_shard = depends_on_shard(a) || depends_on_shard(b);
  const bool by_mean = of_means && below->of_shard && above->count->is_undivided() && above->count->scale == 1 &&
                       below->count->scale == 1;
  const bool is_count = below != nullptr && !(below->count && below->count->of_statistic);
  const bool by_statistic = !is_count && may_be_of_shard(b, rows_behind(a));  // a variance of the targets, say
  const bool is_unlike = of_means && !count_alike(*above->count, *below->count, rows_behind(a));

  const bool by_one_row = is_one_row(b) && impl(b).batch.rows > 1 && !is_one_row(a);
  if (b.numel() != 1 || by_one_row || by_mean || by_statistic || (is_unlike && below->of_shard) ||
      (above != nullptr && mixes_shard_and_weights(*above))) {
    if (formula->of_shard && !is_of_one_row(above)) attach(out, nonlinear_by("divide", rows_behind(a), true));
    return;
  }
  formula->rows = rows_behind(a);
  formula->of_one_row = is_of_one_row(above);
  formula->spoiled_by = cause_of(above).empty() && !is_nonlinear(below) ? cause_of(below) : cause_of(above);
  Count count = above != nullptr && above->count ? *above->count : Count{.elements = NAN};
  // A tensor that comes from no reduction, such as a buffer, is a constant like any number. So is any that a criterion
  // did not compute from its shard, such as the count of the whole batch.
  const LossScope* criterion = innermost<LossScope>();
  const bool from_outside = criterion != nullptr && !criterion->counting && is_of_shard(above);
  const bool is_constant =
      (from_outside || (below == nullptr && impl(b).reduced_rows == 0)) && !depends_on_shard(b) && count.is_undivided();
  count.kind = (number || is_constant) && count.kind != Count::Kind::items ? Count::Kind::doubtful : Count::Kind::items;
  if (above != nullptr) {
    const bool per_row = std::fmod(above->shift, static_cast<double>(formula->rows)) == 0;
    count.offset = above->added + (above->shift == std::floor(above->shift) && !per_row ? std::abs(above->shift) : 0);
    formula->factors = above->factors;
  }
  if (is_unlike && above->of_shard && !task_context().scope) count.unseen |= hash_of_sample(b);
  count.of_weights = above != nullptr && !above->of_shard && (count.of_weights || is_of_weights_alone(a));
  if (number) divide_count(count, *number, formula->rows);
  if (!number) {
    count.tensor = copy_of(b);  // the user may go on to all-reduce it for a log
    if (count.padding.use == Padding::in_mean) count.padding = {};
    count.of_shard = depends_on_shard(b);
    count.is_own = count.of_shard || (below != nullptr && below->rows == formula->rows);
  }
  if (!number && below != nullptr) {
    count.unclamped = below->unclamped;
    count.most = below->most;
    count.added = below->added;
    count.shift = below->shift;
    if (below->count && below->is_sum) count.scale /= below->count->scale;
    count.is_joined = below->is_joined;
  }
  formula->is_sum = !of_means;
  formula->counts_vary = count.tensor.defined();
  formula->count = std::move(count);
  attach(out, formula);
}

}  // namespace shoal::detail
