// Exactness: what share of the whole loss each shard's loss is.
//
// A loss is a sum of terms, and most terms are means. The mean over all items is the sum of the shards' means, each
// times its share of the items. So every shard takes its loss apart, the shards compare their counts, and each puts its
// loss together again with every term weighted. The whole loss and its gradient are then plain sums over the shards.
// A shard is a replica's rows, a rank's or a micro-batch.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "engine/autograd/formula.h"

namespace shoal::detail {

class Group;

// What one shard says about its loss.
struct Tally {
  enum class Rule : char {
    by_count,    // its share of the counts
    if_unequal,  // the same if the counts differ between shards, and otherwise by rows
    divided,     // the same, for a sum that was divided by a number
    by_rows,
    unweighted,
  };
  struct Term {
    Rule rule = Rule::by_rows;
    bool of_shard = false;
    std::int64_t rows = 0;
    double count = 0, divisor = 0;  // as in Count
    bool on_gpu = false;            // then the count is `gpu_count`, which only its own shard has
    Tensor gpu_count{};
    bool count_is_of_shard = false;
  };
  std::vector<Term> terms;
  std::string nonlinear;       // the op that keeps it from being joined
  bool has_plain_sum = false;  // a sum over the rows that nothing divides
  Device device = "cpu";
};

// A number, times a scalar on a GPU if there is one.
struct Share {
  double number = 1;
  Tensor tensor{};
};
struct Shares {
  std::vector<Share> terms;  // empty: `rest` serves for all
  double rest = 1;           // of what is the same on all shards
};
Shares operator*(const Shares& outer, const Shares& inner);
// tensor * share, which is 0 for a share of 0 even if the tensor is NaN, as the mean of no items is.
Tensor times(const Tensor& tensor, const Share& share);

// A loss, taken apart.
class Terms {
 public:
  // With a count, the whole loss is one mean of that many items.
  explicit Terms(const Tensor& loss, const Tensor& count = {});

  const Tally& tally() const { return tally_; }
  // The share of the whole loss, if one serves.
  std::optional<Share> single(const Shares& shares) const;
  // This shard's part of the whole loss. Differentiable.
  Tensor weighted(const Shares& shares) const;

 private:
  static constexpr std::ptrdiff_t no_term = -1;
  struct Piece {
    Tensor tensor;
    std::ptrdiff_t term = no_term;
  };
  void add(const Tensor& tensor, bool is_root);

  std::vector<Piece> pieces_;  // each after its operands; the loss is last
  Tally tally_;
};

// Warns of what keeps one shard's loss from being joined with others.
void warn_of_terms(const char* operation, const Tally& tally);

std::string encode(std::span<const Tally> own);
// The shares of this rank's shards. With a group, `notes` are all ranks' encode(), and it is a collective if a count is
// on a GPU. Warns, alike on all ranks, of a loss that cannot be joined.
std::vector<Shares> shares_of(const char* operation, std::span<const Tally> own, Group* group = nullptr,
                              std::span<const std::string_view> notes = {});

}  // namespace shoal::detail
