#include "parallel/distributed/totals.h"

#include <cmath>

#include "engine/autograd/unseen.h"
#include "engine/runtime/warn.h"
#include "parallel/distributed/derived.h"

namespace shoal::detail {
namespace {

using Rule = Tally::Rule;
using Term = Tally::Term;

void check_divisor(const char* operation, const Term& lead, const Total& total, std::size_t shards) {
  const auto rows = static_cast<double>(lead.rows);
  if (total.rule == Rule::undivided && !total.all_own &&
      (lead.of_shard ? total.same_counts && !(total.all_divided && total.same_rows)
                     : total.same_counts && !total.same_rows)) {
    warn(Warning::unknown_count,
         "{}: the loss has a sum over the rows that nothing divides. It is weighted as a mean is, so the result is not "
         "one device's. Divide it by the shard's own size(0), in a step of its own. If its sums are meant to add up, "
         "give the wrapper {{.reduction = Reduction::sum}}.",
         operation);
  }
  const bool is_whole_batch = lead.divisor == total.rows && total.rows != rows;
  if (lead.rule == Rule::divided && lead.of_shard && total.same_counts && lead.count != 0 && !total.on_gpu &&
      !total.over_rows && !total.all_own && total.rule != Rule::unweighted &&
      (lead.divisor == 0 || !total.same_rows || is_whole_batch)) {
    warn(Warning::unknown_count,
         "{}: the loss divides a sum by {:g} on every shard. Unless that counts each shard's own items, the result is "
         "not one device's. Take mean(), or divide by the shard's own count in a step of its own, apart from any "
         "constant.",
         operation, lead.count);
  }
  if (lead.is_joined && lead.of_shard && std::abs(lead.scale) != static_cast<double>(shards)) {
    warn(Warning::unknown_count,
         "{}: the loss divides this rank's sum by a count of all {} ranks' items. It is weighted as a mean is, so the "
         "gradient is too small. Divide by this rank's own count.",
         operation, shards);
  }
  if (lead.shift != 0 && total.same_shifts && !(total.same_rows && std::fmod(lead.shift, rows) == 0))
    warn_of_shift(operation, lead.shift);
  if (lead.of_shard && !lead.is_joined && !total.on_gpu && total.count > lead.most) {
    warn(Warning::nonlinear_mean,
         "{}: the loss divides by a count with an upper bound of {}, which the whole batch's {} is above, so the "
         "result is not one device's. Bound the count only from below.",
         operation, lead.most, total.count);
  }
  if (lead.has_offset && lead.of_shard && innermost<LossScope>() != nullptr) {
    warn(Warning::unknown_count,
         "{}: the loss adds a constant to a sum before it divides that, and so has it once for each shard. The result "
         "is not one device's. Apply it to the result of loss(), or gather the rows first.",
         operation);
  }
}

void check_factor(const char* operation, const Term& lead, const Total& total) {
  // Equal shards do not show whether a factor is their rows.
  const bool is_mean = lead.rule == Rule::by_count || lead.rule == Rule::if_unequal || lead.rule == Rule::divided;
  if (is_mean && lead.of_shard && lead.times_rows && total.same_rows && is_unlike_a_constant(lead.rows) &&
      std::abs(lead.scale) != total.rows) {
    warn(Warning::unknown_count,
         "{}: the loss is multiplied by {}. If that stands for a shard's rows, the result is not one device's: "
         "multiply it by the {} rows of the whole batch. If it is a constant, all is well.",
         operation, lead.rows, total.rows);
  }
  if ((is_mean || total.rule == Rule::unweighted) && !total.same_scales &&
      !(lead.rule == Rule::divided && total.same_counts && total.over_rows))
    warn_of_factor(operation);
}

void check_penalty(const char* operation, std::span<const Tally* const> all, std::size_t k, const Total& total) {
  const Term& lead = all[0]->terms[k];
  if (lead.of_weights && !(total.same_counts && total.same_scales)) {
    warn(Warning::unknown_count,
         "{}: a term of the weights alone has a factor or a divisor that differs between the shards, as their number "
         "of rows does, so the result is not one device's. Take that of the whole batch.",
         operation);
  }
  const bool by_rows = std::ranges::all_of(all, [&](const Tally* shard) {
    return shard->terms[k].count == static_cast<double>(rows_of(*shard)) || rows_of(*shard) == 0;
  });
  const bool of_weights = lead.of_weights || (!lead.of_shard && lead.rows != rows_of(*all[0]));
  if (lead.rule == Rule::divided && of_weights && by_rows && lead.count > 2) {
    warn(Warning::unknown_count,
         "{}: the loss divides a sum of the weights alone by a shard's {} rows, so the result is not one device's. "
         "Divide it by the size of the whole batch.",
         operation, lead.count);
  }
}

void check_end_row(const char* operation, std::span<const Tally* const> all, std::size_t k) {
  if (std::ranges::all_of(all, [&](const Tally* shard) { return shard->terms[k].of_end_row; })) {
    warn(Warning::nonlinear_mean,
         "{}: a term of the loss is of each shard's first or last row alone, where one device would have one such "
         "row. Pick the row by a mask, or pass it as an input of its own, with parallel::whole().",
         operation);
  }
}

}  // namespace

std::int64_t rows_of(const Tally& tally) {
  const auto known = std::ranges::find_if(tally.terms, &Term::of_shard);
  return known != tally.terms.end() ? known->rows : tally.terms.front().rows;
}

Total total_of(const char* operation, std::span<const Tally* const> shards, std::size_t k, Group* group) {
  const Term& lead = shards[0]->terms[k];
  Total total{lead.rule, lead.added};
  Tally::Hashes hashes;
  for (const Tally* shard : shards) {
    const Term& term = shard->terms[k];
    total.count += term.count - term.excess;
    total.rows += static_cast<double>(term.rows);
    total.on_gpu = total.on_gpu || term.on_gpu;
    total.guarded = total.guarded || term.excess != 0;
    if (term.rows == 0) continue;
    total.same_counts = total.same_counts && term.count == lead.count;
    total.same_rows = total.same_rows && term.rows == lead.rows;
    total.same_scales = total.same_scales && term.scale == lead.scale;
    total.all_divided = total.all_divided && term.divisor != 0;
    const double per_row = term.scale * static_cast<double>(term.rows) / (lead.scale * static_cast<double>(lead.rows));
    total.over_rows = total.over_rows && term.over_rows && std::abs(per_row - 1) < 1e-9;
    compare_hashes(operation, hashes, term.hashes);
    total.by_rows = total.by_rows && (term.may_be_one || term.count - term.excess == static_cast<double>(term.rows));
    total.may_be_means = total.may_be_means && term.may_be_mean;
    total.all_own = total.all_own && term.is_own;
    total.same_shifts = total.same_shifts && term.shift == lead.shift;
  }
  explain_divisors(operation, shards, k, group, total);
  if (lead.rule == Rule::undivided && total.may_be_means && !total.all_own) total.rule = Rule::by_rows;
  if (lead.adds_up && lead.rule == Rule::divided && total.same_counts && !total.by_rows) total.rule = Rule::unweighted;
  check_divisor(operation, lead, total, shards.size());
  check_penalty(operation, shards, k, total);
  check_factor(operation, lead, total);
  check_end_row(operation, shards, k);
  const bool are_counts = (!total.same_counts || total.all_own) && !total.by_rows && std::isfinite(total.count);
  if (total.rule == Rule::if_unequal || total.rule == Rule::divided || total.rule == Rule::undivided)
    total.rule = are_counts ? Rule::by_count : Rule::by_rows;
  return total;
}

void warn_if_nonlinear(const char* operation, const Tally& tally) {
  if (tally.nonlinear.empty()) return;
  warn(Warning::nonlinear_mean,
       "{}: the loss comes, by {}, from several of one shard's rows at once, as from their mean, sum or extreme. That "
       "is not the whole batch's, so the result is not one device's. Apply it to the result of loss(), or gather the "
       "rows first.",
       operation, tally.nonlinear);
}

void warn_of_factor(const char* operation) {
  warn(Warning::unknown_count,
       "{}: a mean in the loss has a factor that differs between the shards, as their number of rows does, so the "
       "result is not one device's. Leave it out: shards are weighted already. To accumulate, use forward_backward(). "
       "Draw a random factor alike on all ranks.",
       operation);
}

void compare_hashes(const char* operation, Tally::Hashes& seen, const Tally::Hashes& hashes) {
  const auto differs = [](std::uint64_t& first, std::uint64_t own) {
    if (first == 0) first = own;
    return own != 0 && own != first;
  };
  if (differs(seen.numbers, hashes.numbers)) {
    warn(Warning::nonlinear_mean,
         "{}: the program reads a statistic of one shard's rows with item(), and then applies a number to those rows "
         "that differs between the shards, so the result is not one device's. Take the statistic of the whole batch: "
         "before it is cut, or after all_gather().",
         operation);
  }
  // Only one op's lengths are compared, since another's may be a number of features that fits by chance.
  constexpr std::array names{"a mean", "a softmax", "attention", "a recurrence", "a loss over classes"};
  const Padding &own = hashes.padding, &first = seen.padding;
  if (own.use >= Padding::in_mean && own.use != Padding::in_loop && own.use == first.use && own.turn == first.turn &&
      own.length != first.length) {
    warn(Warning::unknown_count,
         "{}: {} runs over the length of each shard's longest row, {} on one and {} on another. One device would "
         "have more padding in it, so the result is not one device's. Leave the padding out with a mask, or pad all "
         "shards to one length.",
         operation, names[own.use - Padding::in_mean], first.length, own.length);
  }
  seen.padding = std::max(first, own);
  if (differs(seen.factors, hashes.factors)) warn_of_factor(operation);
  if (differs(seen.bare, hashes.bare)) {
    warn(Warning::unknown_count,
         "{}: a term of the loss differs between the ranks, but comes from no call of the wrapper and is no mean, so "
         "the result is not one device's. Call the wrapper and not the bare module.",
         operation);
  }
  if (differs(seen.tensors, hashes.tensors)) {
    warn(Warning::nonlinear_mean,
         "{}: the loss pairs this rank's rows with those of a tensor from outside the wrapper, or uses a statistic of "
         "that tensor's rows. They are not the whole batch's, so the result is not one device's. all_gather() them "
         "first.",
         operation);
  }
}

void compare_padding(const char* operation, std::span<const Tensor> parts) {
  Tally::Hashes seen;
  for (const Tensor& part : parts) compare_hashes(operation, seen, {.padding = impl(part).batch.padding});
}

}  // namespace shoal::detail
