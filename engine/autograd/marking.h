// What the files that carry out formula.h share.
#pragma once

#include "engine/autograd/formula.h"

namespace shoal::detail {

inline bool is_of_shard(const Formula* formula) { return formula != nullptr && formula->of_shard; }

inline bool is_nonlinear(const Formula* formula) { return formula != nullptr && !formula->nonlinear.empty(); }

inline bool is_of_one_row(const Formula* formula) { return formula != nullptr && formula->of_one_row; }

inline std::string_view cause_of(const Formula* formula) {
  return formula == nullptr ? std::string_view() : is_nonlinear(formula) ? formula->nonlinear : formula->spoiled_by;
}

void attach(const Tensor& out, std::shared_ptr<const Formula> formula);
// Attaches a changed copy of the tensor's formula.
template <class Change>
void amend(const Tensor& tensor, const Formula& formula, const Change& change) {
  const auto copy = make_recycled<Formula>(formula);
  change(*copy);
  attach(tensor, copy);
}
std::shared_ptr<const Formula> nonlinear_by(std::string_view op, std::int64_t rows, bool is_statistic = false);
// A sum over so many rows is divided by this number.
void note_derived(Count& count, double number, std::int64_t rows);
// Whether it may be a statistic of a shard of so many rows, though it is not marked as one.
bool may_be_of_shard(const Tensor& tensor, std::int64_t rows);

}  // namespace shoal::detail
