// What loading costs a training loop on one thread, when reading a batch's samples takes as long as the step.
#include <fmt/core.h>
#include <shoal.h>

#include <algorithm>
#include <chrono>
#include <vector>

#include "examples/models/cnn.h"

using namespace shoal;

namespace {

constexpr std::int64_t batch_size = 64, batches = 60, rounds = 11;

template <class Body>
double seconds(const Body& body) {
  const auto start = std::chrono::steady_clock::now();
  body();
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

}  // namespace

int main() {
  set_num_threads(1);
  models::Cnn model;
  optim::Adam optimizer(model.parameters());
  const auto step = [&](const data::Batch& batch) {
    optimizer.zero_grad();
    cross_entropy(model.forward(batch.input), batch.target).backward();
    optimizer.step();
  };
  const data::Batch ready{randn({batch_size, 1, 28, 28}), randint(0, 10, {batch_size})};
  const auto from_memory = [&] {
    for (int i = 0; i < batches; ++i) step(ready);
  };
  from_memory();

  fmt::print("workers  throughput, as a share of that with no loading (the middle half of {} rounds)\n", rounds);
  for (const int workers : {0, 1}) {
    std::vector<double> shares;
    for (int round = 0; round < rounds; ++round) {
      const double ideal = seconds(from_memory);
      const auto read = [&](std::int64_t index) {
        data::Batch sample;
        for (double spent = 0; spent < ideal / (batches * batch_size);) {
          spent += seconds([&] { sample = {randn({1, 28, 28}), full({}, index % 10)}; });
        }
        return sample;
      };
      data::Loader loader(batches * batch_size, read, {.batch_size = batch_size, .workers = workers});
      shares.push_back(ideal / seconds([&] {
                         for (const data::Batch& batch : loader) step(batch);
                       }));
    }
    std::ranges::sort(shares);
    fmt::print("{:<9}{:.3f} ({:.2f}-{:.2f})\n", workers, shares[rounds / 2], shares[rounds / 4],
               shares[3 * rounds / 4]);
  }
}
