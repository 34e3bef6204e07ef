// The order of an epoch's samples, which every rank computes for itself from the seed and the epoch.
#pragma once

#include <cstdint>
#include <vector>

#include "data/loader.h"
#include "engine/philox.h"

namespace shoal::detail {

class Order {
 public:
  Order(const LoaderPlan& plan, std::int64_t epoch);
  // The index of the sample that comes at this place.
  std::int64_t operator[](std::int64_t place) const;

  // The random streams of a sample and of a batch's collate function. No task's or thread's stream is among them.
  Generator sample_stream(std::int64_t index) const { return root_.child((1ULL << 62U) + index); }
  Generator batch_stream(std::int64_t batch) const { return root_.child((1ULL << 61U) + batch); }

 private:
  Generator root_;
  std::uint64_t samples_;
  bool shuffled_;
  std::vector<std::int64_t> listed_;
};

}  // namespace shoal::detail
