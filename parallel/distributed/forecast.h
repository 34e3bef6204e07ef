// The counts that a criterion gave for each micro-batch before any had run, and the checks that they came true.
#pragma once

#include "parallel/distributed/shares.h"

namespace shoal::detail {

class Forecast {
 public:
  explicit Forecast(const char* operation) : operation_(operation) {}

  // Warns unless the micro-batch's counts are those that were given, up to a factor for each term.
  void check(int micro_batch, std::span<const Tally> shards);
  void warn_if_by_own_rows() const;
  void warn_of_unknown_counts() const;

  std::vector<Tally> tallies;  // by micro-batch; none if there is only one
  std::vector<double> rows;    // by micro-batch

 private:
  void compare_with_first(const Tally::Term& term, std::size_t k);
  void warn_if_shared(const Tally::Term& term, std::size_t k) const;

  const char* operation_;
  std::vector<double> factors_;                      // by term
  std::vector<std::optional<Tally::Facts>> firsts_;  // by term: as the first micro-batch with rows had it
};

}  // namespace shoal::detail
