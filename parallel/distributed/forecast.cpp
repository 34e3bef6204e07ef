#include "parallel/distributed/forecast.h"

#include <cmath>
#include <numeric>

#include "engine/runtime/warn.h"

namespace shoal::detail {

void Forecast::check(int micro_batch, std::span<const Tally> shards) {
  Tally& plan = tallies[micro_batch];
  if (plan.terms.empty()) {
    plan = shards[0];
    for (Tally::Term& term : plan.terms) term.count = rows[micro_batch];
  }
  factors_.resize(plan.terms.size());
  firsts_.resize(plan.terms.size());
  bool holds = true;
  for (std::size_t k = 0; k < plan.terms.size() && holds; ++k) {
    double count = 0;
    for (const Tally& shard : shards) {
      holds = holds && shard.terms.size() == plan.terms.size();
      count += holds ? shard.terms[k].count - shard.terms[k].excess : 0;
    }
    const Tally::Term& term = plan.terms[k];
    if (holds) warn_if_shared(shards[0].terms[k], k);
    if (holds) compare_with_first(shards[0].terms[k], k);
    const auto may_be_one = [&](const Tally& shard) { return shard.terms[k].may_be_one; };
    if (!holds || term.on_gpu || may_be_one(plan) || std::ranges::any_of(shards, may_be_one)) continue;
    const double expected = term.count - term.excess;
    if (term.rule == Tally::Rule::divided && term.of_shard) holds = (expected == 0) == (count == 0);
    const bool counts = term.rule == Tally::Rule::by_count || term.rule == Tally::Rule::if_unequal ||
                        (term.rule == Tally::Rule::divided && shards[0].terms[k].is_own);
    if (!counts || !term.of_shard) continue;
    if (factors_[k] == 0 && expected != 0) factors_[k] = count / expected;
    holds = holds && std::abs(count - factors_[k] * expected) <= 1e-5 * std::abs(count);
  }
  if (!holds) warn_of_unknown_counts();
}

// The plan has not seen the numbers that come from the output.
void Forecast::compare_with_first(const Tally::Term& term, std::size_t k) {
  if (term.rows == 0) return;
  Tally::Facts& first = firsts_[k] ? *firsts_[k] : firsts_[k].emplace(term);
  compare_hashes(operation_, first.hashes, term.hashes);
  const bool same_scale = term.scale == first.scale;
  if (term.of_weights ? !same_scale || term.count != first.count : term.rule == Tally::Rule::by_count && !same_scale)
    warn_of_factor(operation_);
}

// The plan could not tell whether a tensor that divides comes from the targets.
void Forecast::warn_if_shared(const Tally::Term& term, std::size_t k) const {
  const auto has_it = [&](const Tally& plan) {
    return k < plan.terms.size() && (plan.terms[k].on_gpu || plan.terms[k].count == term.count);
  };
  if (term.rule != Tally::Rule::divided || !term.count_is_tensor || term.divisor != 0 || term.rows == 0 ||
      !std::ranges::all_of(tallies, has_it))
    return;
  warn(Warning::unknown_count,
       "{}: the loss divides a sum by {} in every micro-batch, so the result is not one device's. Divide by the "
       "micro-batch's own count, or take mean(): they are weighted already.",
       operation_, term.count);
}

// The other ranks cannot tell a rank's rows from a constant.
void Forecast::warn_if_by_own_rows() const {
  const double all = std::accumulate(rows.begin(), rows.end(), 0.0);
  for (std::size_t k = 0; k < tallies[0].terms.size() && rows[0] != all; ++k) {
    const auto by_all = [&](const Tally& plan) { return k < plan.terms.size() && plan.terms[k].count == all; };
    const Tally::Term& term = tallies[0].terms[k];
    if (term.rule != Tally::Rule::divided || term.is_own || !std::ranges::all_of(tallies, by_all)) continue;
    warn(Warning::unknown_count,
         "{}: the loss divides a sum by {} in every micro-batch, which is the rows of them all, so the result is not "
         "one device's. Divide by the micro-batch's own size(0), or take mean().",
         operation_, all);
  }
}

void Forecast::warn_of_unknown_counts() const {
  warn(Warning::unknown_count,
       "{}: the terms of the loss differ between micro-batches, or a count depends on the model's output, so the "
       "counts are not known before the first backward pass and the micro-batches are weighted wrongly. Take the same "
       "means in every call of the criterion, with counts that the targets decide.",
       operation_);
}

}  // namespace shoal::detail
