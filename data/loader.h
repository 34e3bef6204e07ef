// Batches of rows from two tensors in memory, shuffled and dealt to ranks.
#pragma once

#include <cstdint>

#include "../engine/tensor.h"

namespace shoal::detail {

// Which batch a loader that deals to ranks has last given this thread. The ranks compare it.
struct BatchPlace {
  std::uint64_t is_set = 0, seed = 0;
  std::int64_t epoch = 0, batch = 0;
  bool operator==(const BatchPlace&) const = default;
};
BatchPlace& latest_batch();

}  // namespace shoal::detail

namespace shoal::data {

// Copies of some rows, on the devices of the tensors that they come from.
struct Batch {
  Tensor input, target;
};

struct LoaderOptions {
  std::int64_t batch_size = 1;
  bool shuffle = false;
  std::uint64_t seed = 0;  // with the epoch, all that the order depends on
  bool drop_last = false;
  // Gives this rank's rows of each batch. batch_size stays the size over all ranks, every rank sees
  // the same number of batches (its part of one may be empty), and no row is repeated or lost.
  int rank = 0;
  int world_size = 1;
};

// for (auto [input, target] : loader) is one epoch.
class DataLoader {
 public:
  DataLoader(Tensor inputs, Tensor targets, LoaderOptions options = {});

  // For resuming: the next pass is this epoch, from this batch on. Each pass moves to the next epoch by itself.
  void set_epoch(std::int64_t epoch, std::int64_t first_batch = 0);
  // Batches in a whole epoch.
  std::int64_t size() const;

  // A place in one pass. It is good while the loader lives.
  class Iterator {
   public:
    Batch operator*() const;
    Iterator& operator++();
    bool operator==(const Iterator& other) const { return batch_ == other.batch_; }

   private:
    friend DataLoader;
    const DataLoader* loader_ = nullptr;
    Tensor order_;  // the epoch's row numbers
    std::int64_t epoch_ = 0, batch_ = 0;
  };
  // Starts a pass.
  Iterator begin();
  Iterator end() const;

 private:
  Tensor inputs_, targets_;
  LoaderOptions options_;
  std::int64_t epoch_ = 0;
  std::int64_t first_batch_ = 0;
};

}  // namespace shoal::data
