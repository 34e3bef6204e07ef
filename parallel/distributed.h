// DistributedDataParallel: every rank has its own copy of a module, and backward() sums their gradients.
#pragma once

#include <cstddef>
#include <memory>
#include <tuple>
#include <type_traits>
#include <utility>
#include <vector>

#include "../nn/module.h"
#include "../ops/loss.h"
#include "nested.h"
#include "process_group.h"

namespace shoal {

namespace parallel {

struct DistributedOptions {
  std::size_t bucket_bytes = 25 << 20;    // gradients are all-reduced in buckets of up to this size
  bool sync_batch_norm = true;            // if not, each rank normalizes its own rows
  Reduction reduction = Reduction::mean;  // sum: each rank's loss is a sum, and they add unweighted
};

}  // namespace parallel

namespace detail {

// All of DistributedDataParallel that does not depend on the module's type. Copies share their state.
class Distributed {
 public:
  Distributed(nn::Module& module, const parallel::ProcessGroup& group, parallel::DistributedOptions options);

  // Moves the arguments to the group's device. While the result lives, this thread is inside a call of the wrapper.
  [[nodiscard]] std::shared_ptr<void> enter(const std::vector<Found>& arguments, bool from_loss) const;
  // The mean over all ranks' items, from this rank's output.
  Tensor join_loss(const Criterion& criterion, const Tensor& output, const Tensor& target) const;
  // While the result lives, backward passes send no gradients.
  [[nodiscard]] std::shared_ptr<void> defer() const;
  void check_sync() const;

 private:
  struct State;
  std::shared_ptr<State> state_;
};

}  // namespace detail

namespace parallel {

// Moves `module` to the group's device and gives it rank 0's weights; tensor arguments are moved there too. After
// backward() of a loss that is a mean over this rank's rows (dimension 0 of the first tensor argument), every rank
// holds the gradient of the mean over all ranks' rows, however they were dealt. Unused parameters need no flag.
template <class M>
class DistributedDataParallel {
 public:
  // A collective. Refers to `module`, which stays the thing to optimize, save and switch to eval().
  DistributedDataParallel(M& module, ProcessGroup group, DistributedOptions options = {})
      : module_(&module), distributed_(module, group, options) {}

  // module.forward(args...). Tensors are found also inside a pair, tuple, vector or optional.
  template <class... Args>
  auto forward(const Args&... args) -> decltype(std::declval<M&>().forward(args...)) {
    return call(false, args...);
  }
  template <class... Args>
  auto operator()(const Args&... args) -> decltype(std::declval<M&>().forward(args...)) {
    return call(false, args...);
  }

  // The criterion's mean over all ranks' items: one value on every rank, and its exact gradient. A collective.
  Tensor loss(const Criterion& criterion, const Tensor& input, const Tensor& target) {
    return distributed_.join_loss(criterion, call(true, input), target);
  }

  // While it lives, gradients only accumulate on this rank. The first backward() after it sums them all.
  struct NoSync {
    NoSync(const NoSync&) = delete;
    NoSync& operator=(const NoSync&) = delete;
    ~NoSync() = default;

   private:
    friend class DistributedDataParallel;
    explicit NoSync(std::shared_ptr<void> guard) : guard_(std::move(guard)) {}
    std::shared_ptr<void> guard_;
  };
  [[nodiscard]] NoSync no_sync() { return NoSync(distributed_.defer()); }

  // A collective. An Error names the first parameter that differs between ranks.
  void check_sync() { distributed_.check_sync(); }

 private:
  template <class... Args>
  decltype(auto) call(bool from_loss, const Args&... args) {
    std::tuple<std::conditional_t<std::is_copy_constructible_v<Args>, Args, const Args&>...> arguments(args...);
    const std::shared_ptr<void> inside = distributed_.enter(detail::tensors_in(arguments), from_loss);
    return std::apply([this](const auto&... each) -> decltype(auto) { return module_->forward(each...); }, arguments);
  }

  M* module_;
  detail::Distributed distributed_;
};

}  // namespace parallel
}  // namespace shoal
