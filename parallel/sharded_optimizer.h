// ShardedOptimizer: each rank updates its own share of the weights, and the ranks then exchange the results.
#pragma once

#include <concepts>
#include <cstdint>
#include <memory>
#include <vector>

#include "../optim/optimizer.h"
#include "process_group.h"

namespace shoal::parallel {

// ZeRO stage 1: each rank keeps optimizer state for an equal share of the elements only. It expects gradients that are
// already reduced, as DistributedDataParallel leaves them, so clip_grad_norm_ works as on one device.
class ShardedOptimizer : public optim::Optimizer {
 public:
  // The options' type chooses the optimizer.
  ShardedOptimizer(std::vector<Tensor> parameters, ProcessGroup group, optim::SGDOptions options);
  ShardedOptimizer(std::vector<Tensor> parameters, ProcessGroup group, optim::AdamOptions options);
  ShardedOptimizer(std::vector<Tensor> parameters, ProcessGroup group, optim::AdamWOptions options);
  // Templates, so that a bare {.lr = 0.1, .momentum = 0.9} means SGD.
  template <std::same_as<optim::RMSpropOptions> Options>
  ShardedOptimizer(std::vector<Tensor> parameters, ProcessGroup group, Options options)
      : ShardedOptimizer(std::move(parameters), std::move(group), "RMSprop", options.lr) {
    plain_ = std::make_unique<optim::RMSprop>(own_pieces(splits_), options);
  }
  template <std::same_as<optim::AdadeltaOptions> Options>
  ShardedOptimizer(std::vector<Tensor> parameters, ProcessGroup group, Options options)
      : ShardedOptimizer(std::move(parameters), std::move(group), "Adadelta", options.lr) {
    plain_ = std::make_unique<optim::Adadelta>(own_pieces(splits_), options);
  }

  // A collective.
  void step() override;
  // A collective. Every rank gets the whole state, in the plain optimizer's format.
  StateDict state_dict() const override;
  // Takes the whole state, from a plain optimizer or from any number of ranks, and keeps this rank's share.
  void load_state_dict(const StateDict& state) override;

 protected:
  void accept_group(const std::vector<Tensor>& parameters, optim::ParamGroupOptions options) override;

 private:
  // How one parameter is dealt out.
  struct Split {
    Shape order;                       // the strides by which its elements are counted
    std::vector<std::int64_t> bounds;  // rank r has the elements from bounds[r] up to bounds[r + 1]
    Tensor own;                        // this rank's, as the plain optimizer sees them
  };

  ShardedOptimizer(std::vector<Tensor> parameters, ProcessGroup group, const char* kind, double lr);
  // For parameters that follow those of splits_.
  std::vector<Split> deal(const std::vector<Tensor>& parameters) const;
  static std::vector<Tensor> own_pieces(const std::vector<Split>& splits);
  // This rank's elements of a tensor that has the parameter's shape.
  Tensor piece_of(const Tensor& tensor, const Split& split) const;
  // Fills in the other ranks' elements of a tensor that lies in the split's order.
  void complete(const Tensor& tensor, const Split& split) const;
  void agree(const char* call, const std::vector<bool>& taking_part, const char* what) const;
  void compare_unwrapped_gradients(const char* call);

  ProcessGroup group_;
  std::uint64_t steps_ = 0;
  const char* kind_;
  std::vector<Split> splits_;
  std::unique_ptr<optim::Optimizer> plain_;  // its parameter i is splits_[i].own
};

}  // namespace shoal::parallel
