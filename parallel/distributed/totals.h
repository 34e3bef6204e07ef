// One term of a loss over all shards: the sum of its counts, and whether its numbers can be those of a mean.
#pragma once

#include "parallel/distributed/shares.h"

namespace shoal::detail {

struct Total {
  Tally::Rule rule;
  double count = 0, rows = 0;
  bool on_gpu = false, guarded = false;
  // Of the shards that have rows:
  bool same_counts = true, same_rows = true, same_scales = true, same_shifts = true, all_divided = true, all_own = true;
  bool may_be_means = true;
  bool by_rows = true;    // each one's count is its rows
  bool over_rows = true;  // each one's scale is the same number over its rows
};

// Of term `k`, which all the shards have. The first has the most rows. Warns if it cannot be joined.
Total total_of(const char* operation, std::span<const Tally* const> shards, std::size_t k, Group* group);
// The rows of the first term that is known to come from the shard.
std::int64_t rows_of(const Tally& tally);

}  // namespace shoal::detail
