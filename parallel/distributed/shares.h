// Exactness: what share of the whole loss each shard's loss is.
//
// A loss is a sum of terms, and most terms are means. The mean over all items is the sum of the shards' means, each
// times its share of the items. So every shard takes its loss apart, the shards compare their counts, and each puts its
// loss together again with every term weighted. The whole loss and its gradient are then plain sums over the shards.
// A shard is a replica's rows, a rank's or a micro-batch.
#pragma once

#include <array>
#include <span>
#include <string>
#include <vector>

#include "engine/autograd/formula.h"
#include "ops/loss.h"

namespace shoal::detail {

class Group;

// What one shard says about its loss.
struct Tally {
  enum class Rule : char {
    by_count,    // its share of the counts
    if_unequal,  // the same if the counts differ between shards, and otherwise by rows
    divided,     // the same, for a sum that was divided by a number
    undivided,   // the same, for a sum whose factor may stand for a divisor
    by_rows,
    unweighted,
  };
  struct Hashes {  // see engine/autograd/unseen.h
    std::uint64_t numbers = 0, tensors = 0, bare = 0, factors = 0;
    Padding padding{};
  };
  // What the ranks tell each other of a term, as it lies in memory. See Count.
  struct Facts {
    double count = 0;
    double excess = 0, added = 0;  // what a guard has added to the count, and how much of that the whole batch gets
    double scale = 1, divisor = 0, shift = 0, most = INFINITY;
    Derived derived{};
    std::int64_t rows = 0;
    Hashes hashes{};
    Rule rule = Rule::by_rows;
    bool of_shard = false, is_joined = false;
    bool on_gpu = false;  // then the count is `gpu_count`, which only its own shard has
    bool is_own = false;
    bool of_weights = false;  // for certain
    bool may_be_one = false;  // its one row has no items, and it divided by 1
    bool adds_up = false;     // under Reduction::sum
    bool over_rows = false;   // a part of `scale` may be 1 / rows
    bool times_rows = false;  // the whole loss was last multiplied by the number of rows
    bool of_end_row = false;  // it is of the first or the last row, and no term is of another row alone
    bool is_zero = false;     // for certain, where the program has counted no items
    bool has_offset = false, may_be_mean = false;
    std::array<char, 2> padding{};
  };
  struct Term : Facts {
    Tensor gpu_count{}, gpu_excess{};
    bool count_is_tensor = false, count_is_of_shard = false;
  };
  std::vector<Term> terms;
  std::string nonlinear;  // the op that keeps it from being joined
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

// Another handle on a loss whose terms have been weighted, which says nothing more of the batch.
Tensor unmarked(const Tensor& loss);

// A loss, taken apart.
class Terms {
 public:
  // With a count, the whole loss is one mean of that many items. With Reduction::sum, sums that nothing divides add up.
  explicit Terms(const Tensor& loss, const Tensor& count = {}, Reduction reduction = Reduction::mean);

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
  // What the ops between a term and the loss multiply it by.
  struct Outer {
    double scale = 1;
    bool over_rows = false, may_be_mean = false;
  };
  void take_apart(const Tensor& loss);
  void add(const Tensor& tensor, bool is_root, Outer outer);
  void hash_bare_terms(std::int64_t rows);
  void note_cause(const Tensor& tensor);
  void find_end_row();

  std::vector<Piece> pieces_;  // each after its operands; the loss is last
  Tally tally_;
};

void warn_if_nonlinear(const char* operation, const Tally& tally);

void warn_of_factor(const char* operation);
// Warns if a term has other hashes than it had on the shards before, which `seen` collects.
void compare_hashes(const char* operation, Tally::Hashes& seen, const Tally::Hashes& hashes);
// The same for the shards' outputs, which are to be gathered.
void compare_padding(const char* operation, std::span<const Tensor> parts);

std::string encode(std::span<const Tally> own);
// The shares of this rank's shards. With a group, `notes` are all ranks' encode(), and it is a collective if a count is
// on a GPU. Warns, alike on all ranks, of a loss that cannot be joined.
std::vector<Shares> shares_of(const char* operation, std::span<const Tally> own, Group* group = nullptr,
                              std::span<const std::string_view> notes = {});

}  // namespace shoal::detail
