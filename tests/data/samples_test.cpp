// Loader: the same batches from any number of workers and ranks, of samples of any form.
#include <doctest/doctest.h>
#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <latch>
#include <set>
#include <thread>

#include "shoal.h"
#include "tests/check.h"

namespace shoal::data {
namespace {

using Values = std::vector<double>;

// Sample i has the target i, and 1 + i % 4 random numbers.
Batch ragged(std::int64_t index) { return {rand({1 + (index % 4)}), full({}, index)}; }
Batch noisy(std::int64_t index) { return {randn({3}), full({}, index)}; }

// Mixes the rows of a batch, so that no rank could make its part alone.
Batch mixed(std::vector<Batch> samples) {
  const Batch batch = Stack{}(std::move(samples));
  return {batch.input + (flip(batch.input, 0) * rand({1})), batch.target};
}

// The inputs of each batch of two epochs, with the ranks' parts joined.
template <class Collate>
std::vector<Values> inputs_of(Batch (*read)(std::int64_t), Collate collate, int workers, int ranks) {
  std::vector<std::vector<Tensor>> parts(6);
  for (int rank = 0; rank < ranks; ++rank) {
    Loader loader(11, read,
                  {.batch_size = 5, .shuffle = true, .seed = 7, .rank = rank, .world_size = ranks, .workers = workers},
                  collate);
    std::size_t step = 0;
    for (int epoch = 0; epoch < 2; ++epoch) {
      for (const auto [input, target] : loader) {
        CHECK(input.device() == current_device());
        CHECK(target.shape() == Shape{input.size(0)});
        parts.at(step++).push_back(input);
      }
    }
  }
  std::vector<Values> batches;
  batches.reserve(parts.size());
  for (const auto& batch : parts) batches.push_back(cat(batch).to_vector<double>());
  return batches;
}

TEST_CASE("batches have the same bits for any number of workers and ranks") {
  const auto stacked = inputs_of(noisy, Stack{}, 0, 1), padded = inputs_of(ragged, Pad{}, 0, 1),
             blended = inputs_of(noisy, mixed, 0, 1);
  for (const int workers : {0, 1, 4}) {
    for (const int ranks : {1, 2, 3, 7}) {
      CHECK(inputs_of(noisy, Stack{}, workers, ranks) == stacked);
      CHECK(inputs_of(ragged, Pad{}, workers, ranks) == padded);
      CHECK(inputs_of(noisy, mixed, workers, ranks) == blended);
    }
  }
}

TEST_CASE("a sample's random numbers follow the seed, the epoch and its index, and nothing else") {
  const auto noise = [](LoaderOptions options, std::int64_t epoch) {
    Loader loader(6, noisy, options);
    loader.set_epoch(epoch);
    Values by_index(6);
    for (const auto [input, target] : loader) {
      for (int row = 0; row < target.size(0); ++row) by_index.at(target[row].item<int>()) = input[row][0].item();
    }
    return by_index;
  };
  const Values state = get_rng_state().to_vector<double>();
  CHECK(noise({.batch_size = 4, .shuffle = true}, 0) == noise({}, 0));
  std::set<double> all;
  for (const Values& each : {noise({}, 0), noise({}, 1), noise({.seed = 1}, 0)}) all.insert(each.begin(), each.end());
  CHECK(all.size() == 18);
  CHECK(get_rng_state().to_vector<double>() == state);
}

TEST_CASE("a loader with workers resumes in the middle of an epoch") {
  const auto unbroken = inputs_of(noisy, Stack{}, 0, 1);
  Loader loader(11, noisy, {.batch_size = 5, .shuffle = true, .seed = 7, .workers = 2});
  loader.set_epoch(1, 1);
  std::vector<Values> rest;
  for (const Batch& batch : loader) rest.push_back(batch.input.to_vector<double>());
  CHECK(rest == std::vector{unbroken[4], unbroken[5]});
}

TEST_CASE("Loader and DataLoader shuffle alike, in the order that checkpoints of 0.1.0 resume in") {
  const LoaderOptions options{.batch_size = 10, .shuffle = true, .seed = 3, .workers = 1, .device = "cpu:2"};
  const Batch rows = *DataLoader(arange(10), arange(10), options).begin();
  CHECK(rows.input.device() == "cpu:2");
  CHECK(rows.target.to_vector<double>() == Values{9, 7, 1, 6, 0, 4, 3, 2, 8, 5});
  CHECK_CLOSE((*Loader(10, noisy, options).begin()).target, rows.target, 0);
}

TEST_CASE("a data set too large to list is shuffled all the same") {
  const auto first_batch = [](std::int64_t size, std::int64_t epoch) {
    Loader loader(size, noisy, {.batch_size = 4000, .shuffle = true});
    loader.set_epoch(epoch);
    return (*loader.begin()).target.to_vector<std::int64_t>();
  };
  for (const std::int64_t size : {(std::int64_t{1} << 22) + 1, std::int64_t{3} << 40}) {
    const auto indices = first_batch(size, 0);
    CHECK(std::set(indices.begin(), indices.end()).size() == 4000);  // a mere hash would repeat two of the smaller set
    std::vector<int> by_quarter(4);
    for (const std::int64_t index : indices) ++by_quarter.at(index * 4 / size);
    for (const int count : by_quarter) CHECK(std::abs(count - 1000) < 120);
    CHECK(first_batch(size, 1) != indices);
  }
}

struct Sentence {
  Tensor ids, unused;
  std::pair<Tensor, Tensor> labels;
};

TEST_CASE("samples may be tensors, tuples or structs, and each tensor has its own padding") {
  const auto read = [](std::int64_t i) { return Sentence{arange(i + 1) + 1, {}, {ones({2 - i, i + 1}), full({}, i)}}; };
  const Sentence batch = *Loader(2, read, {.batch_size = 2}, Pad{{0, 0, -100, 0}}).begin();
  CHECK_CLOSE(batch.ids, tensor({1, 0, 1, 2}).reshape({2, 2}));
  CHECK(!batch.unused.defined());
  CHECK_CLOSE(batch.labels.first, tensor({1., -100., 1., -100., 1., 1., -100., -100.}).reshape({2, 2, 2}));
  CHECK_CLOSE(batch.labels.second, tensor({0, 1}));

  const auto one = [](std::int64_t i) { return full({}, i); };
  CHECK_CLOSE(*Loader(3, one, {.batch_size = 3}).begin(), arange(3));
  const auto three = [&](std::int64_t i) { return std::tuple(one(0), one(1), std::vector{one(i)}); };
  CHECK_CLOSE(std::get<2>(*Loader(3, three, {.batch_size = 3}).begin()).at(0), arange(3));
}

TEST_CASE("a collate function takes samples of any type, and with collate_parts only this rank's") {
  std::atomic<int> reads = 0;
  const auto word = [&](std::int64_t i) { return ++reads, std::string(i, 'a'); };
  const auto letters = [](const std::vector<std::string>& words) {
    std::string all;
    for (const std::string& each : words) all += each;
    return tensor(std::vector<int>(all.begin(), all.end()), {std::ssize(all)});
  };
  LoaderOptions options{.batch_size = 4, .rank = 1, .world_size = 2};
  CHECK_ERROR(*Loader(4, word, options, letters).begin(), "[6] of 4 samples", "collate_parts");
  options.collate_parts = true;
  reads = 0;
  CHECK((*Loader(4, word, options, letters).begin()).numel() == 2 + 3);
  CHECK(reads == 2);
}

TEST_CASE("an exception reaches the caller at its batch, with the sample's index") {
  const auto read = [](std::int64_t i) { return i == 7 ? throw std::out_of_range("no such file") : full({}, i); };
  for (const int workers : {0, 3}) {
    Loader loader(12, read, {.batch_size = 2, .workers = workers});
    auto at = loader.begin();
    for (int batch = 0; batch < 3; ++batch, ++at) CHECK((*at)[0].item() == 2 * batch);
    CHECK_ERROR(*at, "sample 7: no such file");
    CHECK((*++at)[0].item() == 8);
  }
  CHECK_ERROR(*Loader(9, ragged, {.batch_size = 2}).begin(), "samples 0 and 1", "[1]", "[2]", "Pad");
  CHECK_ERROR(*Loader(9, ragged, {.batch_size = 2}, Pad{{1, 2, 3}}).begin(), "3 values", "2 tensors");
  const auto byte = [](std::int64_t) { return zeros({1}, {DType::uint8}); };
  CHECK_ERROR(*Loader(1, byte, {}, Pad{{-100}}).begin(), "-100");
  CHECK_ERROR(*Loader(1, byte, {}, Pad{{0.5}}).begin(), "cannot hold the padding 0.5");
  const auto mask = [](std::int64_t) { return zeros({1}, {DType::boolean}); };
  CHECK_ERROR(*Loader(1, mask, {}, Pad{{-100}}).begin(), "cannot hold the padding -100");
  CHECK_ERROR(Loader(9, noisy, {.workers = -1}), "workers is -1");
}

TEST_CASE("workers read side by side, a bounded way ahead, and end with the loop") {
  std::latch together(3);
  std::atomic<int> reads = 0;
  const auto read = [&](std::int64_t i) {
    if (i < 3) together.arrive_and_wait();
    ++reads;
    return full({}, i);
  };
  Loader loader(1000, read, {.workers = 3});
  {
    const auto at = loader.begin();
    CHECK((*at).item() == 0);
    while (reads < 7) std::this_thread::yield();  // the batch in use, and two for each worker
  }
  CHECK(reads == 7);
}

TEST_CASE("with workers an iterator may still be copied, read twice and skip") {
  Loader loader(20, noisy, {.workers = 2});
  const auto first = loader.begin();
  auto at = first;
  for (int i = 0; i < 15; ++i) ++at;
  CHECK((*at).target.item() == 15);
  CHECK_CLOSE((*at).input, (*at).input, 0);
  CHECK((*first).target.item() == 0);
  CHECK_ERROR(*loader.end(), "no more batches");
}

TEST_CASE("the child of a fork goes on with a pass whose workers it does not have") {
  if (current_device().is_cuda()) return;  // CUDA does not survive a fork
  std::atomic<int> reads = 0;
  Loader loader(20, [&](std::int64_t i) { return ++reads, full({}, i); }, {.workers = 1});
  auto at = loader.begin();
  while (reads < 2) std::this_thread::yield();
  const pid_t child = fork();
  double total = 0;
  for (; at != loader.end(); ++at) total += (*at).item();
  at = loader.end();
  if (child == 0) _exit(total == 190 ? 0 : 1);
  int status = -1;
  waitpid(child, &status, 0);
  CHECK(status == 0);
  CHECK(total == 190);
}

TEST_CASE("a run whose step chooses its place resumes exactly, though it looks at a batch first") {
  const auto seen = [](std::int64_t step) {
    Loader loader(8, noisy, {.batch_size = 2, .shuffle = true});
    std::ignore = *loader.begin();
    std::vector<Values> batches;
    while (step < 8) {
      loader.set_epoch(step / loader.size(), step % loader.size());
      for (const auto [input, target] : loader) ++step, batches.push_back(input.to_vector<double>());
    }
    return batches;
  };
  const auto whole = seen(0);
  CHECK(seen(2) == std::vector(whole.begin() + 2, whole.end()));
}

}  // namespace
}  // namespace shoal::data
