// DataLoader: every row once an epoch, on any number of ranks, in an order that can be resumed.
#include <doctest/doctest.h>

#include <algorithm>
#include <set>
#include <vector>

#include "shoal.h"

namespace shoal::data {
namespace {

using Rows = std::vector<std::int64_t>;
using Batches = std::vector<Rows>;

// Row i has the target i and the input {2i, 2i + 1}.
DataLoader loader_of(std::int64_t rows, LoaderOptions options) {
  return {arange(2 * rows).reshape({rows, 2}), arange(rows), options};
}

Batches pass(DataLoader& loader) {
  Batches batches;
  for (const Batch& batch : loader) {
    batches.push_back(batch.target.to_vector<std::int64_t>());
    Rows inputs;
    for (const std::int64_t row : batches.back()) inputs.insert(inputs.end(), {2 * row, (2 * row) + 1});
    CHECK(batch.input.to_vector<std::int64_t>() == inputs);
    CHECK(batch.input.device() == current_device());
  }
  return batches;
}

Rows joined(const Batches& batches) {
  Rows rows;
  for (const Rows& batch : batches) rows.insert(rows.end(), batch.begin(), batch.end());
  return rows;
}

TEST_CASE("batches come in order, and the last may be short or dropped") {
  DataLoader keeping = loader_of(5, {.batch_size = 2});
  CHECK(keeping.size() == 3);
  CHECK(pass(keeping) == Batches{{0, 1}, {2, 3}, {4}});
  DataLoader dropping = loader_of(5, {.batch_size = 2, .drop_last = true});
  CHECK(pass(dropping) == Batches{{0, 1}, {2, 3}});
  DataLoader empty = loader_of(0, {.batch_size = 2, .shuffle = true});
  CHECK(pass(empty).empty());
}

TEST_CASE("the ranks share each batch: every sample once an epoch, in a new order each epoch") {
  for (const int world_size : {2, 4, 7}) {
    DataLoader alone = loader_of(10, {.batch_size = 4, .shuffle = true, .seed = 3});
    std::vector<DataLoader> ranks;
    ranks.reserve(world_size);
    for (int rank = 0; rank < world_size; ++rank) {
      ranks.push_back(
          loader_of(10, {.batch_size = 4, .shuffle = true, .seed = 3, .rank = rank, .world_size = world_size}));
    }
    std::set<Rows> orders;
    for (int epoch = 0; epoch < 4; ++epoch) {
      Batches together(3);
      for (DataLoader& rank : ranks) {
        const Batches part = pass(rank);
        REQUIRE(part.size() == 3);
        CHECK(std::ssize(part[0]) <= (4 + world_size - 1) / world_size);
        for (std::size_t i = 0; i < 3; ++i) together[i] = joined({together[i], part[i]});
      }
      CHECK(together == pass(alone));
      CHECK(std::ranges::is_permutation(joined(together), Rows{0, 1, 2, 3, 4, 5, 6, 7, 8, 9}));
      orders.insert(joined(together));
    }
    CHECK(orders.size() == 4);
  }
}

TEST_CASE("set_epoch resumes in the middle of an epoch, and the next one is whole") {
  DataLoader running = loader_of(9, {.batch_size = 2, .shuffle = true});
  pass(running);
  const Batches second = pass(running);
  DataLoader resumed = loader_of(9, {.batch_size = 2, .shuffle = true});
  resumed.set_epoch(1, 3);
  CHECK(pass(resumed) == Batches{second[3], second[4]});
  CHECK(pass(resumed) == pass(running));
}

TEST_CASE("shuffling follows the seed, reaches every order and leaves the global generator alone") {
  const Rows state = get_rng_state().to_vector<std::int64_t>();
  std::set<Batches> orders;
  for (std::uint64_t seed = 0; seed < 60; ++seed) {
    DataLoader loader = loader_of(3, {.batch_size = 3, .shuffle = true, .seed = seed << 32U});
    orders.insert(pass(loader));
  }
  CHECK(orders.size() == 6);
  CHECK(get_rng_state().to_vector<std::int64_t>() == state);
}

TEST_CASE("changing a batch leaves the data set alone") {
  const Tensor inputs = ones({2, 2});
  DataLoader loader(inputs, arange(2, {.device = "cpu:1"}), {.batch_size = 2});
  for (Batch batch : loader) batch.input *= 0;
  CHECK(sum(inputs).item() == 4);
}

TEST_CASE("a loader that cannot work says why") {
  using doctest::Contains;
  CHECK_THROWS_WITH_AS(DataLoader(zeros({3, 2}), zeros({4})), Contains("[3, 2] and targets [4]"), Error);
  CHECK_THROWS_WITH_AS(loader_of(3, {.batch_size = 0}), Contains("batch_size is 0"), Error);
  CHECK_THROWS_WITH_AS(loader_of(3, {.rank = 2, .world_size = 2}), Contains("rank 2"), Error);
  CHECK_THROWS_WITH_AS(loader_of(3, {}).set_epoch(0, 4), Contains("epoch of 3 batches"), Error);
}

}  // namespace
}  // namespace shoal::data
