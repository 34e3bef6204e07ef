// Up to a few million samples the order is a shuffled list. Beyond that the list would be as large as the data (a token
// file has a sample at every token), so each place is computed when it is asked for.
#include "data/order.h"

#include <bit>
#include <numeric>
#include <random>

namespace shoal::detail {

Order::Order(const LoaderPlan& plan, std::int64_t epoch)
    : root_{.key = plan.options.seed, .forks = static_cast<std::uint64_t>(epoch)},
      samples_(static_cast<std::uint64_t>(plan.samples)),
      shuffled_(plan.options.shuffle) {
  constexpr std::uint64_t longest_list = 1 << 22;
  if (!shuffled_ || (samples_ > longest_list && !plan.lists_order)) return;
  listed_.resize(samples_);
  std::iota(listed_.begin(), listed_.end(), 0);
  // The standard fixes mt19937_64 and seed_seq but not std::shuffle, and a resumed run needs the same order.
  std::seed_seq words{root_.key, root_.key >> 32U, root_.forks, root_.forks >> 32U};
  std::mt19937_64 generator(words);
  for (std::size_t left = samples_; left > 1; --left) std::swap(listed_[left - 1], listed_[generator() % left]);
}

std::int64_t Order::operator[](std::int64_t place) const {
  if (!shuffled_) return place;
  if (!listed_.empty()) return listed_[place];
  // A Feistel network: changing one half of the bits by a hash of the other can be undone, so it permutes all numbers
  // of that width. A result past the end goes through again, which leaves a permutation of the samples.
  const int half = (static_cast<int>(std::bit_width(samples_ - 1)) + 1) / 2;
  const std::uint64_t mask = (std::uint64_t{1} << half) - 1, key = root_.child(1ULL << 60U).key;
  auto index = static_cast<std::uint64_t>(place);
  do {
    for (std::uint64_t round = 0; round < 6; ++round) {
      index = (index & mask) << half | (((index >> half) ^ philox(key, index & mask, round).a) & mask);
    }
  } while (index >= samples_);
  return static_cast<std::int64_t>(index);
}

}  // namespace shoal::detail
