// A divisor that the program has computed on the host, as from a count that it read with item(). One shard cannot tell
// what it is, but all together can: it follows from the same sum, in the same way, on each.
#pragma once

#include <map>

#include "parallel/distributed/totals.h"

namespace shoal::detail {

// What one term's divisors have done in the steps before. All ranks of a group know the same of them.
struct DivisorHistory {
  struct Line {  // divisor = slope * sum + shift, on every shard
    double slope = 0, shift = 0;
    double last = NAN;  // the first shard's divisor
    int steps = 0;      // in a row, with other divisors in each
    bool was_broken = false;
  };
  double least = INFINITY, most = 0;        // of those that differed
  std::int64_t rows = 0;                    // the most that a shard had then
  double tied = 0;                          // the latest that was the same on all shards
  int doubt = 0;                            // grows with each such tie, and fades in the steps between
  bool is_no_multiple = false;              // of any sum that was read
  int beside_rows = 0;                      // steps in a row in which each was its shard's rows, plus or minus 1
  std::array<Line, Derived::most> lines{};  // for each sum that was read
};
using DivisorHistories = std::map<std::array<std::size_t, 3>, DivisorHistory>;  // by shards, terms and term

// Corrects the total of term `k` if its divisors are found to be counts, and warns if they are found to be none.
void explain_divisors(const char* operation, std::span<const Tally* const> shards, std::size_t k, Group* group,
                      Total& total);
void warn_of_shift(const char* operation, double shift);

}  // namespace shoal::detail
