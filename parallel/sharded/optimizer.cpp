// Every parameter is cut into one piece per rank, and a plain optimizer runs on views of this rank's pieces. The
// updates are element by element, so the result is the plain optimizer's. Cutting each parameter, and not the list of
// them, keeps the shares even when some are frozen, and lets the all-gather work in place.
#include "parallel/sharded_optimizer.h"

#include <algorithm>

#include "engine/autograd/graph.h"
#include "engine/copy.h"
#include "engine/require.h"
#include "engine/runtime/recorder.h"
#include "parallel/comm/group.h"
#include "parallel/comm/wire.h"
#include "parallel/distributed/reducer.h"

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
  const int ranks = group_.size();
  std::int64_t dealt = 0;
  for (const Tensor& parameter : this->parameters()) {
    Deal& deal = deals_.emplace_back(Deal{dense_strides(parameter), {0}, {}});
    for (int rank = 0; rank < ranks; ++rank) {
      // The ranks take turns at the elements that are left over, so their totals differ by one at most.
      const std::int64_t place = (rank + ranks - dealt % ranks) % ranks;
      deal.bounds.push_back(deal.bounds.back() + parameter.numel() / ranks + (place < parameter.numel() % ranks));
    }
    deal.own = piece_of(parameter, deal);
    dealt += parameter.numel();
  }
}

ShardedOptimizer::ShardedOptimizer(std::vector<Tensor> parameters, ProcessGroup group, optim::SGDOptions options)
    : ShardedOptimizer(std::move(parameters), std::move(group), "SGD", options.lr) {
  plain_ = std::make_unique<optim::SGD>(own_pieces(), options);
}

ShardedOptimizer::ShardedOptimizer(std::vector<Tensor> parameters, ProcessGroup group, optim::AdamOptions options)
    : ShardedOptimizer(std::move(parameters), std::move(group), "Adam", options.lr) {
  plain_ = std::make_unique<optim::Adam>(own_pieces(), options);
}

ShardedOptimizer::ShardedOptimizer(std::vector<Tensor> parameters, ProcessGroup group, optim::AdamWOptions options)
    : ShardedOptimizer(std::move(parameters), std::move(group), "AdamW", options.lr) {
  plain_ = std::make_unique<optim::AdamW>(own_pieces(), options);
}

std::vector<Tensor> ShardedOptimizer::own_pieces() const {
  std::vector<Tensor> pieces;
  for (const Deal& deal : deals_) pieces.push_back(deal.own);
  return pieces;
}

Tensor ShardedOptimizer::piece_of(const Tensor& tensor, const Deal& deal) const {
  return piece(flat_view(with_strides(tensor, deal.order)), deal.bounds, group_.rank());
}

void ShardedOptimizer::complete(const Tensor& tensor, const Deal& deal) const {
  if (group_.size() == 1 || tensor.numel() == 0) return;
  const Span span({Activity::collective, "all_gather", group_.device(), {}, byte_size(tensor)});
  const Tensor flat = flat_view(tensor), staged = flat.to(group_.device());
  if (const Pending pending = GroupAccess::group(group_)->communicator().all_gather(staged, deal.bounds)) pending();
  if (staged.device() != flat.device()) copy_into(flat, staged);
}

// The ranks must be about to gather the same tensors. `what` is what a parameter needs to take part.
void ShardedOptimizer::agree(const char* call, const std::vector<bool>& taking_part, const char* what) const {
  std::string note;
  for (std::size_t i = 0; i < deals_.size(); ++i) {
    const Tensor& parameter = parameters()[i];
    const Shape& order = deals_[i].order;
    note += pack(fmt::format("{} {}{} {} {}", parameter.dtype(), parameter.shape(),
                             order == row_major(parameter.shape()) ? "" : " in strides " + text(order),
                             taking_part[i] ? "with" : "without", what));
  }
  const std::string purpose = fmt::format("{} of {} with lr {} on {} parameters", call, kind_, lr(), deals_.size());
  const std::vector<std::string> notes = GroupAccess::group(group_)->agree(purpose, note);
  const auto other = std::ranges::find_if(notes, [&](const std::string& each) { return each != notes[0]; });
  if (other == notes.end()) return;
  Unpacker first(notes[0]), second(*other);
  for (std::size_t i = 0; i < deals_.size(); ++i) {
    const std::string_view expected = first.string(), found = second.string();
    require(expected == found,
            "{}: parameter {} is {} on rank 0, but {} on rank {}. Every rank needs the same parameters, with "
            "gradients that DistributedDataParallel has reduced.",
            call, i, expected, found, other - notes.begin());
  }
}

void ShardedOptimizer::step() {
  constexpr const char* call = "ShardedOptimizer::step";
  compare_partial_gradients(*GroupAccess::group(group_), call, parameters());
  std::vector<bool> has_grad;
  for (const Tensor& parameter : parameters()) has_grad.push_back(parameter.grad().defined());

  // All in one operation of the group, so that a failure on this rank reaches the others at once.
  GroupAccess::group(group_)->run(call, [&] {
    agree(call, has_grad, "a gradient");
    std::vector<Tensor> dense;
    for (std::size_t i = 0; i < deals_.size(); ++i) {
      const Deal& deal = deals_[i];
      dense.push_back(with_strides(parameters()[i], deal.order));
      // The view is made anew, since Module::to may have given the parameter other memory.
      static_cast<Layout&>(impl(deal.own)) = impl(piece_of(dense[i], deal));
      if (has_grad[i]) deal.own.set_grad(piece_of(parameters()[i].grad(), deal));
    }
    plain_->set_lr(lr());
    plain_->step();
    plain_->zero_grad();
    for (std::size_t i = 0; i < deals_.size(); ++i) {
      if (!has_grad[i]) continue;
      const Tensor& parameter = parameters()[i];
      complete(dense[i], deals_[i]);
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
    std::vector<bool> has_state(deals_.size());
    for (std::size_t i = 0; i < deals_.size(); ++i) {
      for_each_buffer(state, i, [&](const std::string& /*key*/, const Tensor& /*own*/) { has_state[i] = true; });
    }
    agree(call, has_state, "state");
    for (std::size_t i = 0; i < deals_.size(); ++i) {
      for_each_buffer(state, i, [&](const std::string& /*key*/, Tensor& buffer) {
        const Tensor whole = empty(parameters()[i].shape(), deals_[i].order, buffer.dtype(), buffer.device());
        copy_into(piece_of(whole, deals_[i]), buffer);
        complete(whole, deals_[i]);
        buffer = whole;
      });
    }
    return Pending();
  });
  return state;
}

void ShardedOptimizer::load_state_dict(const StateDict& state) {
  StateDict own = state;
  for (std::size_t i = 0; i < deals_.size(); ++i) {
    for_each_buffer(own, i, [&](const std::string& key, Tensor& buffer) {
      require(buffer.shape() == parameters()[i].shape(), "load_state_dict: \"{}\" is {}, but parameter {} is {}.", key,
              buffer.shape(), i, parameters()[i].shape());
      buffer = piece_of(buffer, deals_[i]);
    });
  }
  plain_->load_state_dict(own);
  set_lr(plain_->lr());
}

}  // namespace shoal::parallel
