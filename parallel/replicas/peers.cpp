#include "parallel/replicas/peers.h"

#include "engine/require.h"
#include "engine/runtime/recorder.h"
#include "engine/runtime/workers.h"
#include "parallel/bucketed/all_gather.h"

namespace shoal::detail {

Tensor Rendezvous::all_gather(std::size_t replica, const Tensor& row, std::ptrdiff_t layer) {
  std::unique_lock lock(mutex_);
  rows_[replica] = row;
  layers_[replica] = layer;
  ++arrived_;
  changed_.notify_all();
  const auto done = [&, round = round_] { return replica == 0 ? arrived_ == devices_.size() : round_ != round; };
  {
    const Span span({Activity::wait, "batch_norm", devices_[replica]});
    changed_.wait(lock, [&] { return done() || left_; });
  }
  if (!done()) {
    throw Abandoned(
        fmt::format("batch_norm: replica {} ended without reaching this layer. Every replica must run the same "
                    "BatchNorm layers, or set {{.sync_batch_norm = false}}.",
                    left_.value_or(0)));
  }
  if (replica == 0) join();
  return std::move(rows_[replica]);
}

void Rendezvous::leave(std::size_t replica) {
  const std::lock_guard lock(mutex_);
  if (!left_) left_ = replica;
  changed_.notify_all();
}

void Rendezvous::join() {
  for (std::size_t i = 1; i < rows_.size(); ++i) {
    require(layers_[i] == layers_[0] && rows_[i].shape() == rows_[0].shape(),
            "batch_norm: replica {} has reached another BatchNorm layer than replica 0. Every replica must run the "
            "same ones in the same order, or set {{.sync_batch_norm = false}}.",
            i);
  }
  rows_ = detail::all_gather(rows_);
  arrived_ = 0;
  ++round_;
  changed_.notify_all();
}

}  // namespace shoal::detail
