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
  std::int64_t differed = 0;                // the most rows of a shard, when they last did
  int ties = 0;                             // since then
  int beside_rows = 0;                      // steps in a row in which each was its shard's rows, plus or minus 1
  std::array<Line, Derived::most> lines{};  // for each sum that was read
};
using DivisorHistories = std::map<std::array<std::size_t, 3>, DivisorHistory>;  // by shards, terms and term

// Corrects the total of term `k` if its divisors are found to be counts, and warns if they are found to be none.
void explain_divisors(const char* operation, std::span<const Tally* const> shards, std::size_t k, Group* group,
                      Total& total);
void warn_of_shift(const char* operation, double shift);

}  // namespace shoal::detail
