// Where DataParallel's replicas meet in BatchNorm. The first joins everyone's rows with an ordinary gather and sends
// the result back, so the backward pass has plain nodes to run and never blocks inside one.
#include <condition_variable>
#include <mutex>

#include "engine/require.h"
#include "engine/runtime/recorder.h"
#include "engine/runtime/task_context.h"
#include "engine/runtime/workers.h"
#include "engine/tensor_impl.h"
#include "ops/peers.h"
#include "parallel/data_parallel.h"

namespace shoal::detail {
namespace {

class Meeting {
 public:
  explicit Meeting(const std::vector<Device>& devices)
      : devices_(devices), rows_(devices.size()), layers_(devices.size()) {}

  Tensor all_gather(std::size_t replica, const Tensor& row, const Tensor& layer) {
    std::unique_lock lock(mutex_);
    rows_[replica] = row;
    layers_[replica] = layer.defined() ? impl(layer).origin : nullptr;
    ++arrived_;
    changed_.notify_all();
    const auto done = [&, round = round_] { return replica == 0 ? arrived_ == devices_.size() : round_ != round; };
    {
      const Span span({Activity::wait, "batch_norm", devices_[replica]});
      changed_.wait(lock, [&] { return done() || left_; });
    }
    if (!done()) {
      throw Abandoned(fmt::format(
          "batch_norm: replica {} ended without reaching this layer. Every replica must run the same BatchNorm layers, "
          "or set {{.sync_batch_norm = false}}.",
          left_.value_or(0)));
    }
    if (replica == 0) join();
    return std::move(rows_[replica]);
  }

  void leave(std::size_t replica) {
    const std::lock_guard lock(mutex_);
    if (!left_) left_ = replica;
    changed_.notify_all();
  }

 private:
  void join() {
    for (std::size_t i = 1; i < rows_.size(); ++i) {
      require(layers_[i] == layers_[0] && rows_[i].shape() == rows_[0].shape(),
              "batch_norm: replica {} has reached another BatchNorm layer than replica 0. Every replica must run the "
              "same ones in the same order, or set {{.sync_batch_norm = false}}.",
              i);
    }
    rows_ = copies_on(parallel::gather(rows_, devices_[0]), devices_);
    arrived_ = 0;
    ++round_;
    changed_.notify_all();
  }

  const std::vector<Device>& devices_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::vector<Tensor> rows_;  // each replica's own on the way in, and everyone's on the way out
  std::vector<const TensorImpl*> layers_;
  std::size_t arrived_ = 0, round_ = 0;
  std::optional<std::size_t> left_;  // the first replica to end
};

// One replica's place at the meeting, given up when the replica ends in any way.
class Seat final : public Peers {
 public:
  Seat(Meeting& meeting, std::size_t replica) : meeting_(meeting), replica_(replica) {}
  Seat(const Seat&) = delete;
  Seat& operator=(const Seat&) = delete;
  Tensor all_gather(const Tensor& row, const Tensor& layer) override {
    return meeting_.all_gather(replica_, row, layer);
  }

 private:
  Meeting& meeting_;
  std::size_t replica_;
};

}  // namespace

void apply_as_peers(const std::vector<Device>& devices, bool peers, std::shared_ptr<void> replicas,
                    std::shared_ptr<void> arguments, const std::function<void(std::size_t)>& task) {
  // An enclosing DataParallel's replicas must live as long.
  struct Kept : Scope {
    std::shared_ptr<void> replicas, arguments;
  };
  const auto kept = std::make_shared<Kept>();
  kept->replicas = std::move(replicas);
  kept->arguments = std::move(arguments);
  const auto inside = enter(kept);
  Meeting meeting(devices);
  parallel::parallel_apply(devices, [&](std::size_t i) {
    const std::shared_ptr<void> leaving(nullptr, [&](std::nullptr_t) { meeting.leave(i); });
    const auto seated =
        enter(peers && devices.size() > 1 ? std::make_shared<Seat>(meeting, i) : std::make_shared<Scope>());
    task(i);
    return Tensor();
  });
}

}  // namespace shoal::detail
