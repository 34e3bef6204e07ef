// Where DataParallel's replicas meet in BatchNorm. The first joins everyone's rows with an ordinary gather and sends
// the result back, so the backward pass has plain nodes to run and never blocks inside one.
#pragma once

#include <condition_variable>
#include <mutex>
#include <optional>
#include <vector>

#include "engine/tensor.h"

namespace shoal::detail {

class Rendezvous {
 public:
  explicit Rendezvous(std::vector<Device> devices)
      : devices_(std::move(devices)), rows_(devices_.size()), layers_(devices_.size()) {}

  // Peers::all_gather. `layer` is a number that is the same in all replicas for one layer.
  Tensor all_gather(std::size_t replica, const Tensor& row, std::ptrdiff_t layer);
  // Call it when a replica ends in any way, so that none waits for it.
  void leave(std::size_t replica);

 private:
  void join();

  std::vector<Device> devices_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::vector<Tensor> rows_;  // each replica's own on the way in, and everyone's on the way out
  std::vector<std::ptrdiff_t> layers_;
  std::size_t arrived_ = 0, round_ = 0;
  std::optional<std::size_t> left_;  // the first replica to end
};

}  // namespace shoal::detail
