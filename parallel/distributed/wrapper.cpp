// DistributedDataParallel outside the backward pass: wrapping a module, and what is current during a forward call.
#include <algorithm>
#include <unordered_set>

#include "ops/index.h"
#include "ops/math.h"
#include "ops/peers.h"
#include "ops/reduce.h"
#include "parallel/comm/wire.h"
#include "parallel/distributed.h"
#include "parallel/distributed/reducer.h"

namespace shoal::detail {
namespace {

constexpr const char* wrapper_name = "DistributedDataParallel";

bool same_tensor(const Tensor& a, const Tensor& b) { return &impl(a) == &impl(b); }

// A line for each tensor. The order of a parameter's elements in memory is their order in a bucket, so it must match.
std::string describe(const nn::Module& module, const Wrapping& wrapping) {
  std::string lines = pack(fmt::format("bucket_bytes = {}", wrapping.bucket_bytes));
  const auto add = [&](const std::string& name, const Tensor& tensor) {
    const std::string layout = is_contiguous(tensor) ? "" : fmt::format(" with strides {}", dense_strides(tensor));
    lines += pack(fmt::format("{} {} {}{}", name, tensor.dtype(), tensor.shape(), layout));
  };
  for (const auto& [name, tensor] : wrapping.parameters) add(name, tensor);
  for (const auto& [name, tensor] : module.state_dict()) add(name, tensor);  // buffers, and tied names
  return lines;
}

void require_same_model(Group& group, const std::string& description) {
  const std::vector<std::string> all = group.exchange(wrapper_name, "wrapping a module", description);
  const auto other = std::ranges::find_if(all, [&](const std::string& lines) { return lines != all[0]; });
  if (other == all.end()) return;
  Unpacker first(all[0]), second(*other);
  std::string_view expected, found;
  while (expected == found) {
    expected = first.string();
    found = second.string();
  }
  const auto shown = [](std::string_view line) { return line.empty() ? "nothing more" : line; };
  fail("{}: the ranks' models differ: rank 0 has {} where rank {} has {}. Build the same model on every rank.",
       wrapper_name, shown(expected), other - all.begin(), shown(found));
}

// Whether a call of a wrapper has had a part in computing `tensor`.
bool descends_from_call(const Tensor& tensor) {
  if (!tensor.requires_grad()) return false;
  std::vector<Node*> left{impl(tensor).edge.node.get()};
  std::unordered_set<const Node*> seen;
  while (!left.empty()) {
    Node* node = left.back();
    left.pop_back();
    if (node == nullptr || node->as_leaf() != nullptr || !seen.insert(node).second) continue;
    if (dynamic_cast<const Mark*>(node->observer.get()) != nullptr) return true;
    for (const Edge& edge : node->inputs) left.push_back(edge.node.get());
  }
  return false;
}

// BatchNorm's peers are the ranks. The layer's name is part of the call, so two layers are never mixed up.
class RankPeers final : public Peers {
 public:
  RankPeers(std::shared_ptr<Group> group, const nn::Module& module) : group_(std::move(group)) {
    for (const auto& [name, tensor] : module.state_dict()) purposes_.emplace(&impl(tensor), " for " + name);
  }
  Tensor all_gather(const Tensor& row, const Tensor& layer) override {
    const auto found = purposes_.find(layer.defined() ? &impl(layer) : nullptr);
    return detail::all_gather(group_, row,
                              found == purposes_.end() ? " for BatchNorm" : std::string_view(found->second));
  }

 private:
  std::shared_ptr<Group> group_;
  std::unordered_map<const TensorImpl*, std::string> purposes_;
};

// What is current inside a call of the wrapper.
class Inside {
 public:
  Inside(const Group& group, std::shared_ptr<Scope> scope, bool training)
      : state_(task_context()),
        device_(state_.device, group.device()),
        scope_(detail::enter(std::move(scope))),
        generator_(std::exchange(state_.generator, state_.generator.child(group.rank()))),
        training_(training) {}
  Inside(const Inside&) = delete;
  Inside& operator=(const Inside&) = delete;

  // The caller's random stream moves on alike on all ranks, however many numbers each has drawn, so one rank's saved
  // state resumes them all. A validation that draws nothing, perhaps on one rank only, does not move it.
  ~Inside() {
    if (training_ || state_.generator.offset != 0 || state_.generator.forks != 0) ++generator_.forks;
    state_.generator = generator_;
  }

 private:
  TaskContext& state_;
  Scoped<Device> device_;
  Scoped<std::shared_ptr<Scope>> scope_;
  Generator generator_;
  bool training_;
};

// Claims a module's parameters for this rank while it lives.
class Claim {
 public:
  Claim(const std::shared_ptr<Group>& group, const Wrapping& wrapping)
      : reducer_(Reducer::of(group)), wrapping_(wrapping) {
    reducer_->add(wrapping_);
  }
  Claim(const Claim&) = delete;
  Claim& operator=(const Claim&) = delete;
  ~Claim() { reducer_->remove(wrapping_); }
  const std::shared_ptr<Reducer>& reducer() const { return reducer_; }

 private:
  std::shared_ptr<Reducer> reducer_;
  const Wrapping& wrapping_;
};

}  // namespace

// In a group of one there is no claim and there are no peers: the wrapper only moves tensors.
struct Distributed::State {
  nn::Module* module;
  std::shared_ptr<Group> group;
  Wrapping wrapping;
  std::optional<Claim> claim{};
  std::optional<RankPeers> peers{};

  void require_unchanged() const {
    const std::vector<Tensor> now = module->parameters();
    require(std::ranges::equal(now, wrapping.parameters, same_tensor, {}, &std::pair<std::string, Tensor>::second),
            "{}: the module's parameters have changed since it was wrapped, by tying, adding or replacing one. Finish "
            "the module first, or wrap it again.",
            wrapper_name);
    for (const auto& [name, parameter] : wrapping.parameters) {
      require(parameter.device() == group->device(), "{}: {} has been moved to {}, but this rank computes on {}.",
              wrapper_name, name, parameter.device(), group->device());
    }
  }
};

Distributed::Distributed(nn::Module& module, const parallel::ProcessGroup& group, parallel::DistributedOptions options)
    : state_(std::make_shared<State>()) {
  require(options.reduction != Reduction::none, "{}: the reduction is none, but must be mean or sum.", wrapper_name);
  State& state = *state_;
  state.module = &module;
  state.group = GroupAccess::group(group);
  state.wrapping = {module.named_parameters(), options.bucket_bytes, options.reduction == Reduction::sum};
  if (group.size() > 1) {
    // Before the module is moved, since another rank may be about to do that too.
    state.claim.emplace(state.group, state.wrapping);
    state.group->exchange(wrapper_name, "wrapping a module");
  }
  module.to(group.device());
  if (group.size() == 1) return;
  require_same_model(*state.group, describe(module, state.wrapping));
  for (const auto& entry : module.state_dict()) group.broadcast(entry.second.detach());
  if (options.sync_batch_norm) state.peers.emplace(state.group, module);
}

std::shared_ptr<void> Distributed::enter(const std::vector<Found>& arguments, bool from_loss) const {
  State& state = *state_;
  ForwardCall call{{std::shared_ptr<const Wrapping>(state_, &state.wrapping)}, 1, from_loss};
  const auto first =
      std::ranges::find_if(arguments, [](const Found& found) { return !found.whole && found.tensor->defined(); });
  if (first != arguments.end()) {
    const Tensor& data = *first->tensor;
    if (data.dim() > 0) call.rows = data.size(0);
    call.chained = state.claim && descends_from_call(data);
  }
  for (const Found& found : arguments) {
    if (found.tensor->defined()) *found.tensor = found.tensor->to(state.group->device());
  }
  if (!state.claim) return std::make_shared<DeviceGuard>(state.group->device());
  state.require_unchanged();
  const auto scope = state.peers ? std::make_shared<RankPeers>(*state.peers) : std::make_shared<Scope>();
  scope->observer = std::make_shared<Mark>(state.claim->reducer(), std::move(call));
  return std::make_shared<Inside>(*state.group, scope, state.module->training());
}

// Every rank computes the whole loss from the gathered parts. The backward pass weights the ranks' copies by shares
// that add up to 1, and all_gather's gradient adds those up again, so the loss counts exactly once.
Tensor Distributed::join_loss(const Criterion& criterion, const Tensor& output, const Tensor& target) const {
  const Tensor own_target = target.to(output.device());
  if (!state_->claim) return criterion(output, own_target);
  const Tensor count = Parts::count(criterion, own_target);
  const Tensor total = Parts::total(criterion, output, own_target, count);
  const Tensor parts = all_gather(state_->group, stack({total.to(DType::float64), count}).unsqueeze(0), " for loss()");
  const Tensor sums = sum(parts, 0);
  const Tensor loss = (sums[0] / sums[1].detach()).to(total.dtype());
  // Under Reduction::sum the pass gives every copy the weight 1.
  const int copies = state_->wrapping.sums ? state_->group->size() : 1;
  return record(joined_loss, loss.detach(), {loss},
                [copies](const Tensor& grad) { return Gradients{copies == 1 ? grad : grad / copies}; });
}

std::shared_ptr<void> Distributed::defer() const {
  ++state_->wrapping.no_sync;
  return {nullptr, [state = state_](std::nullptr_t) { --state->wrapping.no_sync; }};
}

void Distributed::check_sync() const {
  if (state_->claim) compare_weights(*state_->group, "check_sync", state_->module->named_parameters(), true);
}

}  // namespace shoal::detail
