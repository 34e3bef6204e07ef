// Every parameter is cut into one piece per rank, and a plain optimizer runs on views of this rank's pieces. The
// updates are element by element, so the result is the plain optimizer's. Cutting each parameter, and not the list of
// them, keeps the shares even when some are frozen, and lets the all-gather work in place.
#include "parallel/sharded_optimizer.h"

#include <algorithm>
#include <bit>

#include "engine/autograd/gradient_use.h"
#include "engine/autograd/observer.h"
#include "engine/copy.h"
#include "engine/require.h"
#include "engine/runtime/recorder.h"
#include "engine/runtime/warn.h"
#include "parallel/comm/group.h"
#include "parallel/comm/wire.h"
#include "parallel/distributed/digest.h"

namespace shoal::parallel {

using namespace detail;

namespace {

std::string prefix_of(std::size_t parameter) { return fmt::format("state.{}.", parameter); }

// Calls visit(key, tensor) for each entry that has one value per element of the parameter.
template <class Visit>
void for_each_buffer(StateDict& state, std::size_t parameter, Visit visit) {
  const std::string prefix = prefix_of(parameter);
  for (auto entry = state.lower_bound(prefix); entry != state.end() && entry->first.starts_with(prefix); ++entry) {
    if (entry->first != prefix + "step") visit(entry->first, entry->second);
  }
}

}  // namespace

ShardedOptimizer::ShardedOptimizer(std::vector<Tensor> parameters, ProcessGroup group, const char* kind, double lr)
    : Optimizer(std::move(parameters), lr), group_(std::move(group)), kind_(kind) {
  splits_ = deal(this->parameters());
}

std::vector<ShardedOptimizer::Split> ShardedOptimizer::deal(const std::vector<Tensor>& parameters) const {
  const int ranks = group_.size();
  std::int64_t dealt = 0;
  for (const Split& split : splits_) dealt += split.bounds.back();
  std::vector<Split> splits;
  for (const Tensor& parameter : parameters) {
    require(!is_piece(parameter),
            "ShardedOptimizer: these are the shards of a FullyShardedDataParallel already. Use a plain optimizer.");
    Split& split = splits.emplace_back(Split{dense_strides(parameter), {0}, {}});
    for (int rank = 0; rank < ranks; ++rank) {
      // The ranks take turns at the elements that are left over, so their totals differ by one at most.
      const std::int64_t place = (rank + ranks - dealt % ranks) % ranks;
      split.bounds.push_back(split.bounds.back() + parameter.numel() / ranks + (place < parameter.numel() % ranks));
    }
    split.own = piece_of(parameter, split);
    dealt += parameter.numel();
  }
  return splits;
}

ShardedOptimizer::ShardedOptimizer(std::vector<Tensor> parameters, ProcessGroup group, optim::SGDOptions options)
    : ShardedOptimizer(std::move(parameters), std::move(group), "SGD", options.lr) {
  plain_ = std::make_unique<optim::SGD>(own_pieces(splits_), options);
}

ShardedOptimizer::ShardedOptimizer(std::vector<Tensor> parameters, ProcessGroup group, optim::AdamOptions options)
    : ShardedOptimizer(std::move(parameters), std::move(group), "Adam", options.lr) {
  plain_ = std::make_unique<optim::Adam>(own_pieces(splits_), options);
}

ShardedOptimizer::ShardedOptimizer(std::vector<Tensor> parameters, ProcessGroup group, optim::AdamWOptions options)
    : ShardedOptimizer(std::move(parameters), std::move(group), "AdamW", options.lr) {
  plain_ = std::make_unique<optim::AdamW>(own_pieces(splits_), options);
}

void ShardedOptimizer::accept_group(const std::vector<Tensor>& parameters, optim::ParamGroupOptions options) {
  const std::vector<Split> added = deal(parameters);
  plain_->set_lr(lr());
  plain_->add_param_group(own_pieces(added), options);
  splits_.insert(splits_.end(), added.begin(), added.end());
}

std::vector<Tensor> ShardedOptimizer::own_pieces(const std::vector<Split>& splits) {
  std::vector<Tensor> pieces;
  for (const Split& split : splits) pieces.push_back(split.own);
  return pieces;
}

Tensor ShardedOptimizer::piece_of(const Tensor& tensor, const Split& split) const {
  return piece(flat_view(with_strides(tensor, split.order)), split.bounds, group_.rank());
}

void ShardedOptimizer::complete(const Tensor& tensor, const Split& split) const {
  GroupAccess::group(group_)->all_gather_in_place(flat_view(tensor), split.bounds);
}

// The ranks must be about to gather the same tensors. `what` is what a parameter needs to take part.
void ShardedOptimizer::agree(const char* call, const std::vector<bool>& taking_part, const char* what) const {
  std::string note;
  for (std::size_t i = 0; i < splits_.size(); ++i) {
    const Tensor& parameter = parameters()[i];
    const Shape& order = splits_[i].order;
    const auto [rate, decay] = group_options(i);
    const std::string own_options = (rate == lr() ? "" : fmt::format(" at lr {}", rate.value_or(0))) +
                                    (decay ? fmt::format(" with weight decay {}", *decay) : "");
    note += pack(fmt::format("{} {}{}{} {} {}", parameter.dtype(), parameter.shape(),
                             order == row_major(parameter.shape()) ? "" : " in strides " + text(order), own_options,
                             taking_part[i] ? "with" : "without", what));
  }
  const std::string purpose = fmt::format("{} of {} with lr {} on {} parameters", call, kind_, lr(), splits_.size());
  Group& group = *GroupAccess::group(group_);
  const auto difference = first_difference(group.agree(purpose, note));
  if (!difference) return;
  fail(
      "{}: parameter {} is {} on rank {}, but {} on rank {}. Every rank needs the same parameters, with gradients that "
      "DistributedDataParallel has reduced.",
      call, difference->line, difference->expected, group.root_rank(0), difference->found,
      group.root_rank(difference->rank));
}

// Gradients that no wrapper has summed may have been summed by hand. Comparing them costs a wait, so it grows rarer.
void ShardedOptimizer::compare_unwrapped_gradients(const char* call) {
  if (group_.size() == 1 || !std::has_single_bit(++steps_)) return;
  NamedTensors gradients;
  for (const Tensor& parameter : parameters()) {
    const bool wrapped = leaf_of(call, parameter).observer != nullptr;
    gradients.emplace_back(std::to_string(gradients.size()), wrapped ? Tensor() : parameter.grad());
  }
  const std::string gradient = first_unlike(*GroupAccess::group(group_), call, gradients, false);
  if (gradient.empty()) return;
  warn(Warning::unwrapped_parameter,
       "{}: the gradient of parameter {}, and each rank would step a piece by its own. Wrap its module in "
       "DistributedDataParallel, or all_reduce() the gradient.",
       call, gradient);
}

void ShardedOptimizer::step() {
  constexpr const char* call = "ShardedOptimizer::step";
  std::vector<bool> has_grad;
  for (const Tensor& parameter : parameters()) {
    // No program can mean this: each piece would step by another rank's part.
    require(!is_partial(parameter.grad()) || !leaf_of(call, parameter).observer,
            "{}: the gradient of parameter {} is from a pass under no_sync, and is not yet summed over the ranks. Run "
            "the last backward() before a step outside the guard.",
            call, has_grad.size());
    has_grad.push_back(parameter.grad().defined());
  }
  before_gradients_are_used(call, parameters(), lr());

  Group& group = *GroupAccess::group(group_);
  group.run(call, [&] { return agree(call, has_grad, "a gradient"), Pending(); });
  compare_unwrapped_gradients(call);

  // All in one operation of the group, so that a failure on this rank reaches the others at once.
  group.run(call, [&] {
    std::vector<Tensor> dense;
    for (std::size_t i = 0; i < splits_.size(); ++i) {
      const Split& split = splits_[i];
      dense.push_back(with_strides(parameters()[i], split.order));
      // The view is made anew, since Module::to may have given the parameter other memory.
      replace_data(split.own, piece_of(dense[i], split));
      if (has_grad[i]) split.own.set_grad(piece_of(parameters()[i].grad(), split));
    }
    plain_->set_lr(lr());
    plain_->step();
    plain_->zero_grad();
    for (std::size_t i = 0; i < splits_.size(); ++i) {
      if (!has_grad[i]) continue;
      const Tensor& parameter = parameters()[i];
      complete(dense[i], splits_[i]);
      if (&impl(dense[i]) != &impl(parameter)) copy_into(parameter, dense[i]);
      mark_changed(parameter);
    }
    return Pending();
  });
}

StateDict ShardedOptimizer::state_dict() const {
  constexpr const char* call = "ShardedOptimizer::state_dict";
  StateDict state;
  GroupAccess::group(group_)->run(call, [&] {
    plain_->set_lr(lr());
    state = plain_->state_dict();
    std::vector<bool> has_state(splits_.size());
    for (std::size_t i = 0; i < splits_.size(); ++i) {
      for_each_buffer(state, i, [&](const std::string& /*key*/, const Tensor& /*own*/) { has_state[i] = true; });
    }
    agree(call, has_state, "state");
    for (std::size_t i = 0; i < splits_.size(); ++i) {
      for_each_buffer(state, i, [&](const std::string& /*key*/, Tensor& buffer) {
        const Tensor whole = empty(parameters()[i].shape(), splits_[i].order, buffer.dtype(), buffer.device());
        copy_into(piece_of(whole, splits_[i]), buffer);
        complete(whole, splits_[i]);
        buffer = whole;
      });
    }
    return Pending();
  });
  return state;
}

void ShardedOptimizer::load_state_dict(const StateDict& state) {
  StateDict own = state;
  for (std::size_t i = 0; i < splits_.size(); ++i) {
    for_each_buffer(own, i, [&](const std::string& key, Tensor& buffer) {
      require(buffer.shape() == parameters()[i].shape(), "load_state_dict: \"{}\" is {}, but parameter {} is {}.", key,
              buffer.shape(), i, parameters()[i].shape());
      buffer = piece_of(buffer, splits_[i]);
    });
  }
  plain_->load_state_dict(own);
  Optimizer::load_state_dict(own);
}

}  // namespace shoal::parallel
