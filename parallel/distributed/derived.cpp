#include "parallel/distributed/derived.h"

#include <cmath>

#include "engine/runtime/warn.h"
#include "parallel/comm/group.h"
#include "parallel/distributed/registry.h"

namespace shoal::detail {
namespace {

using Term = Tally::Term;
using Line = DivisorHistory::Line;
using Filled = std::vector<const Term*>;  // of the shards that have rows; the first has the most

constexpr int steps_beyond_chance = 8;
constexpr int doubt_of_tie = 3;  // so another loss, in the steps between, does not hide a constant

bool is_near(double a, double b, double size) { return std::abs(a - b) <= 1e-6 * size; }
bool is_whole(double x) { return is_near(x, std::round(x), x); }
double rows_in(const Term& term) { return static_cast<double>(term.rows); }

// divisor = constant * count. std::max(count, 1) leaves no trace, but a sum of no items is 0.
bool is_multiple(const Filled& all, std::size_t read, bool are_equal) {
  const auto factor_of = [&](const Term* term) {
    const double count = term->derived.sums[read].value;
    return term->derived.number / (count == 0 && term->is_zero ? 1 : count);
  };
  const double factor = factor_of(all[0]);
  return std::isfinite(factor) && (!are_equal || is_whole(factor) || is_whole(1 / factor)) &&
         std::ranges::all_of(all, [&](const Term* term) { return is_near(factor_of(term), factor, factor); });
}

// divisor = count + guard, which applies once to the whole batch.
bool take_guard(const Filled& all, std::size_t read, Total& total) {
  const Derived& lead = all[0]->derived;
  const double items = lead.sums[read].value, guard = lead.number - items;
  // Where all shards have one divisor, it may be a constant that is near some other number.
  const bool is_count = !total.same_counts || (items == std::floor(items) && (items != 0 || all[0]->is_zero));
  if (guard <= 0 || guard > 0.999 || !is_count) return false;
  double count = guard;
  for (const Term* term : all) {
    const Derived& own = term->derived;
    if (!is_near(own.number - own.sums[read].value, guard, std::max(own.number, lead.number))) return false;
    count += own.sums[read].value;
  }
  total.count = all[0]->count * count / lead.number;
  return true;
}

// Any other line is no count. But two shards always lie on some line, as with their tokens and their right answers.
void check_line(const char* operation, const Filled& all, std::size_t read, Line& line) {
  const auto x = [&](const Term* term) { return term->derived.sums[read].value; };
  const auto y = [](const Term* term) { return term->derived.number; };
  const auto other = std::ranges::find_if(all, [&](const Term* term) { return x(term) != x(all[0]); });
  const double slope = other == all.end() ? 1 : (y(*other) - y(all[0])) / (x(*other) - x(all[0]));
  const double shift = y(all[0]) - slope * x(all[0]), size = 10 * y(all[0]);
  const auto is_on = [&](const Term* term) { return is_near(y(term), slope * x(term) + shift, size); };
  const bool is_per_row = is_near(shift, 0, size) || (all[0]->rows > 1 && is_whole(std::abs(shift) / rows_in(*all[0])));
  const bool fits = slope > 0 && !is_per_row && std::ranges::all_of(all, is_on);
  const bool is_sure =
      fits && !line.was_broken && is_near(slope, 1, size) && shift > 0 && (is_near(shift, 1, size) || !is_whole(shift));
  if (!is_sure && ((fits && other == all.end()) || y(all[0]) == line.last)) return;  // that says nothing new
  const bool repeats = fits && is_near(slope, line.slope, size) && is_near(shift, line.shift, size);
  line = {slope, shift, y(all[0]), repeats ? line.steps + 1 : fits ? 1 : 0, !is_sure};
  if (!is_sure && line.steps < steps_beyond_chance) return;
  line = {};
  warn_of_shift(operation, shift);
}

// As in sum / (rows - 1).
void check_beside_rows(const char* operation, const Filled& all, int& steps) {
  const double shift = all[0]->count - rows_in(*all[0]);
  const auto fits = [&](const Term* term) { return term->count - rows_in(*term) == shift; };
  steps = std::abs(shift) == 1 && all[0]->rows > 3 && std::ranges::all_of(all, fits) ? steps + 1 : 0;
  if (steps < steps_beyond_chance) return;
  steps = 0;
  warn_of_shift(operation, shift);
}

// A fraction is a count too only as a multiple of one, or of the rows.
void check_fraction(const char* operation, const Filled& all) {
  const Derived& lead = all[0]->derived;
  const auto follows_rows = [&](const Term* term) {
    return is_near(term->derived.number / rows_in(*term), lead.number / rows_in(*all[0]), lead.number);
  };
  if (lead.count != 1 || is_whole(lead.number) || std::ranges::all_of(all, follows_rows)) return;
  warn(Warning::unknown_count,
       "{}: the program counts {:g} items on one shard, and divides its sum by {:g}. If that is a running average or a "
       "root of the count, the result is not one device's. Divide by the count itself.",
       operation, lead.sums[0].value, lead.number);
}

// A divisor has no place for a clamp's excess, once it has been multiplied.
void check_clamps(const char* operation, const Filled& all, const Total& total, bool follows_read) {
  const auto hides_clamp = [&](const Term* term) {
    const bool was_raised = std::ranges::any_of(term->derived.sums, &Derived::Sum::excess);
    return !term->is_own && term->count != 0 &&
           (term->is_zero ? was_raised || follows_read : was_raised && !total.same_counts && !total.by_rows);
  };
  if (std::ranges::none_of(all, hides_clamp)) return;
  warn(
      Warning::unknown_count,
      "{}: a shard has clamped a count of 0, which went through item(), and it is not clear which divisor that became, "
      "so the result may not be one device's. Divide by the clamped count while it is a tensor.",
      operation);
}

// Counts may be the same on all shards by chance. That does not happen step after step.
void check_tie(const char* operation, const Term& lead, bool follows_read, DivisorHistory& history, Total& total) {
  const bool is_usual = history.rows == lead.rows && history.least <= lead.count && lead.count <= history.most;
  const bool may_be_computed = lead.derived.count != 0 && total.same_rows;
  const bool may_count = lead.rule == Tally::Rule::divided && is_whole(lead.count) && lead.count != total.rows;
  total.all_own = follows_read || (may_count && (is_usual || may_be_computed));
  if (lead.rule != Tally::Rule::divided && !follows_read) return;
  history.doubt = (std::exchange(history.tied, lead.count) == lead.count ? history.doubt : 0) + doubt_of_tie;
  if (history.doubt < steps_beyond_chance * doubt_of_tie) return;
  history = {};
  warn(Warning::unknown_count,
       "{}: step after step, the loss divides a sum by a number that is the same on every shard, now {}. That is no "
       "count of a shard's items, so the result is not one device's. Divide by the shard's own count, or take mean().",
       operation, lead.count);
}

}  // namespace

void warn_of_shift(const char* operation, double shift) {
  warn(Warning::unknown_count,
       "{}: the loss divides by a count to which {:g} is added on every shard, where one device would add it once. To "
       "guard against a count of 0, clamp it.",
       operation, shift);
}

void explain_divisors(const char* operation, std::span<const Tally* const> shards, std::size_t k, Group* group,
                      Total& total) {
  const Term& lead = shards[0]->terms[k];
  if ((lead.derived.number == 0 && lead.rule != Tally::Rule::divided) || !lead.of_shard || lead.rows == 0 ||
      total.all_own || total.on_gpu || (lead.adds_up && total.same_counts))
    return;
  Filled all;
  std::size_t reads = Derived::most;
  bool per_row = is_whole(lead.count / rows_in(lead));
  // The number that was noted may be a constant, beside another that is the count. Then the rest differs.
  const double rest = lead.count / lead.derived.number;
  for (const Tally* shard : shards) {
    const Term& term = shard->terms[k];
    if (term.rows == 0) continue;
    all.push_back(&term);
    reads = std::min(reads, term.derived.count);
    if (term.count != 0 && lead.count != 0 && !is_near(term.count / term.derived.number, rest, rest)) reads = 0;
    per_row = per_row && is_near(term.count / rows_in(term), lead.count / rows_in(lead), lead.count);
  }
  if (all.size() == 1 && reads == 0) return;
  if (per_row || total.over_rows) return check_clamps(operation, all, total, false);

  thread_local DivisorHistories local;
  const std::shared_ptr<Registry> registry = group != nullptr ? Registry::of(group->shared_from_this()) : nullptr;
  DivisorHistory& history = (registry ? registry->divisors() : local)[{shards.size(), shards[0]->terms.size(), k}];
  bool has_guard = false, multiple = false;
  for (std::size_t read = 0; read < reads && !has_guard; ++read) {
    has_guard = take_guard(all, read, total);
    multiple = multiple || is_multiple(all, read, total.same_counts);
  }
  history.is_no_multiple = history.is_no_multiple || (reads != 0 && !has_guard && !multiple);
  if (!has_guard) check_clamps(operation, all, total, multiple && !history.is_no_multiple);
  if (!has_guard && !multiple && (!total.same_counts || lead.count == lead.derived.number)) {
    for (std::size_t read = 0; read < reads; ++read) check_line(operation, all, read, history.lines[read]);
    check_beside_rows(operation, all, history.beside_rows);
    if (reads != 0 && !total.same_counts) check_fraction(operation, all);
  }
  if (total.same_counts) return check_tie(operation, lead, has_guard || multiple, history, total);
  total.all_own = has_guard || multiple;
  history.doubt = std::max(history.doubt - 1, 0);
  if (std::exchange(history.rows, lead.rows) != lead.rows) history.least = history.most = lead.count;
  for (const Term* term : all) {
    history.least = std::min(history.least, term->count);
    history.most = std::max(history.most, term->count);
  }
}

}  // namespace shoal::detail
