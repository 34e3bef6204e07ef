// DistributedDataParallel outside the backward pass: wrapping a module, and what is current during a forward call.
#include <algorithm>

#include "engine/autograd/formula.h"
#include "nn/tree.h"
#include "ops/math.h"
#include "ops/peers.h"
#include "parallel/comm/group.h"
#include "parallel/comm/wire.h"
#include "parallel/distributed.h"
#include "parallel/distributed/registry.h"
#include "parallel/distributed/shares.h"
#include "parallel/sharded/shards.h"

namespace shoal::detail {
namespace {

// A line for each tensor. The order of a parameter's elements in memory is their order in a bucket, so it must match.
template <class Named>
std::string describe(const Named& tensors) {
  std::string lines;
  for (const auto& [name, tensor] : tensors) {
    const std::string layout = is_contiguous(tensor) ? "" : fmt::format(" with strides {}", dense_strides(tensor));
    const char* place = tensor.device().is_meta() ? " on meta" : "";
    lines += pack(fmt::format("{} {} {}{}{}", name, tensor.dtype(), tensor.shape(), layout, place));
  }
  return lines;
}

void require_same_model(const char* wrapper_name, Group& group, const std::string& description) {
  const auto difference = first_difference(group.exchange(wrapper_name, "wrapping a module", description));
  if (!difference) return;
  const bool strided =
      fmt::format("{}{}", difference->expected, difference->found).find("strides") != std::string::npos;
  fail("{}: the ranks' models differ: rank {} has {} where rank {} has {}. Build the same model on every rank.{}",
       wrapper_name, group.root_rank(0), difference->expected, group.root_rank(difference->rank), difference->found,
       strided ? " If one is on a CPU, leave out channels_last_, which changes only weights on a GPU." : "");
}

bool is_batch_norm_statistic(std::string_view name) {
  return name.ends_with("running_mean") || name.ends_with("running_var") || name.ends_with("num_batches_tracked");
}

// BatchNorm's peers are the ranks. The layer's name is part of the call, so two layers are never mixed up.
using LayerNames = std::unordered_map<const TensorImpl*, std::string>;
class RankPeers final : public Peers {
 public:
  RankPeers(std::shared_ptr<Group> group, std::shared_ptr<const LayerNames> names)
      : group_(std::move(group)), names_(std::move(names)) {}
  Tensor all_gather(const Tensor& row, const Tensor& layer) override {
    const auto found = names_->find(layer.defined() ? &impl(layer) : nullptr);
    return detail::all_gather(group_, row, found == names_->end() ? " for BatchNorm" : std::string_view(found->second));
  }

 private:
  std::shared_ptr<Group> group_;
  std::shared_ptr<const LayerNames> names_;
};

// Inside a call each rank draws from a stream of its own. The caller's moves on alike on all ranks, however many
// numbers each has drawn, so one rank's saved state resumes them all. A validation that draws nothing, perhaps on one
// rank only, does not move it.
class RankStream {
 public:
  RankStream(int rank, bool training) : callers_(generator()), training_(training) {
    generator() = callers_.child(rank);
  }
  RankStream(const RankStream&) = delete;
  RankStream& operator=(const RankStream&) = delete;
  ~RankStream() {
    if (training_ || generator().offset != 0 || generator().forks != 0) ++callers_.forks;
    generator() = callers_;
  }

 private:
  Generator callers_;
  bool training_;
};

}  // namespace

// In a group of one there is no registry and there are no peers: the wrapper only moves tensors.
struct Distributed::State {
  State(nn::Module& wrapped, parallel::ProcessGroup of) : module(&wrapped), handle(std::move(of)) {}
  State(const State&) = delete;
  State& operator=(const State&) = delete;
  ~State() {
    if (registry) registry->remove(wrapping);
  }

  // Checks that the parameters are the wrapped ones, and finds the buffers, which forward may have replaced.
  void survey_module() {
    const auto is_listed = [](const Tensor* tensor, const auto& entry) {
      return Access::pointer(*tensor) == Access::pointer(entry.second);
    };
    // Without buffers and ties, there is no need for names.
    if (wrapping.buffers.empty() && std::ranges::equal(ModuleTree::tensors_of(*module), wrapping.parameters, is_listed))
      return;
    const ModuleTree tree(*module);
    const std::vector<std::size_t> firsts = tree.first_of_each();
    std::size_t count = 0;
    bool same = true;
    wrapping.buffers.clear();
    for (std::size_t i = 0; i < firsts.size(); ++i) {
      const Member& member = tree.tensors[i];
      const Tensor& tensor = *member.tensor;
      if (!member.is_parameter) {
        if (!wrapping.options.sync_batch_norm && is_batch_norm_statistic(member.name)) continue;
        // A result that forward keeps for the caller, with its graph, is rightly this rank's own.
        wrapping.buffers.emplace_back(member.name, tensor.defined() && tensor.requires_grad() ? Tensor() : tensor);
      } else if (tensor.defined() && firsts[i] == i) {
        same = same && count < own_parameters && &impl(wrapping.parameters[count].second) == &impl(tensor);
        ++count;
      }
    }
    require(same && count == own_parameters,
            "{}: the module's parameters have changed since it was wrapped, by tying, adding or replacing one. Finish "
            "the module first, or wrap it again.",
            wrapper_name);
  }

  void require_on_device() const {
    for (const auto& [name, parameter] : wrapping.parameters) {
      require(parameter.device() == group->device(), "{}: {} has been moved to {}, but this rank computes on {}.",
              wrapper_name, name, parameter.device(), group->device());
    }
  }

  const char* wrapper_name = nullptr;
  bool on_own_devices = false;
  nn::Module* module;
  parallel::ProcessGroup handle;
  std::shared_ptr<Group> group = GroupAccess::group(handle);
  Wrapping wrapping;
  std::size_t own_parameters = 0;  // the module's come first
  std::shared_ptr<Registry> registry;
  std::shared_ptr<LayerNames> layer_names;
};

Distributed::Distributed(nn::Module& module, const parallel::ProcessGroup& group, parallel::DistributedOptions options,
                         const char* name, const std::function<void()>& place, bool sharded)
    : state_(std::make_shared<State>(module, group)) {
  require(options.reduction == Reduction::mean || options.reduction == Reduction::sum,
          "{}: the reduction is none or batchmean, but must be mean or sum.", name);
  State& state = *state_;
  state.wrapper_name = name;
  state.on_own_devices = place != nullptr;
  state.wrapping = {module.named_parameters(), {}, options, sharded};
  state.own_parameters = state.wrapping.parameters.size();
  if (group.size() > 1) {
    // Before the module is moved, since another rank may be about to do that too.
    state.registry = Registry::of(state.group);
    state.registry->add(state.wrapping);
    state.group->exchange(name, "wrapping a module");
  }
  if (!sharded) place ? place() : module.to(group.device());
  const StateDict tensors = module.state_dict();  // with the buffers, and tied names
  if (group.size() > 1) {
    require_same_model(name, *state.group,
                       pack(std::string(name)) + pack(fmt::format("bucket_bytes = {}", options.bucket_bytes)) +
                           pack(fmt::format("bfloat16_gradients = {}", options.bfloat16_gradients)) +
                           describe(state.wrapping.parameters) + describe(tensors));
  }
  if (sharded) {
    const int number = state.registry ? state.registry->next_sharded_number() : 1;
    state.wrapping.shards = Shards::take(module, state.group, options.bucket_bytes, number,
                                         state.registry ? state.registry->periods() : nullptr);
  } else if (group.size() > 1) {
    for (const auto& entry : tensors) group.broadcast(entry.second.detach());
  }
  if (group.size() == 1 || !options.sync_batch_norm) return;
  state.layer_names = std::make_shared<LayerNames>();
  for (const auto& [key, tensor] : tensors) state.layer_names->emplace(&impl(tensor), " for " + key);
}

void Distributed::add_parameters(const std::vector<Tensor>& parameters) const {
  State& state = *state_;
  NamedTensors added;
  for (const Tensor& parameter : parameters) {
    leaf_of("add_parameters", parameter);
    require(state.on_own_devices || parameter.device() == state.group->device(),
            "add_parameters: the parameter {} is on {}, but this rank computes on {}. Create it there, or move its "
            "module with to().",
            parameter.shape(), parameter.device(), state.group->device());
    const std::size_t number = state.wrapping.parameters.size() - state.own_parameters + added.size();
    added.emplace_back(fmt::format("added.{}", number), parameter);
  }
  if (state.registry) require_same_model(state.wrapper_name, *state.group, describe(added));
  Wrapping grown = state.wrapping;
  grown.parameters.insert(grown.parameters.end(), added.begin(), added.end());
  std::swap(state.wrapping, grown);
  if (!state.registry) return;
  try {
    state.registry->add(state.wrapping);
  } catch (const Error&) {
    state.wrapping = grown;
    throw;
  }
  for (const Tensor& parameter : parameters) state.handle.broadcast(parameter.detach());
}

const NamedTensors& Distributed::named_parameters() const { return state_->wrapping.parameters; }
bool Distributed::is_sharded() const { return state_->wrapping.sharded; }
Shards& Distributed::shards() const { return *state_->wrapping.shards; }

std::vector<Tensor> Distributed::take_in(const std::vector<TensorArgument>& arguments) const {
  const int dim = state_->wrapping.options.dim;
  std::vector<Tensor> data;
  std::optional<std::int64_t> rows;
  for (const TensorArgument& argument : arguments) {
    Tensor& tensor = *argument.tensor;
    if (!tensor.defined()) continue;
    const Tensor given = std::exchange(tensor, tensor.to(state_->group->device()));
    const BatchMark before = impl(tensor).batch;
    if (argument.whole && !tensor.requires_grad()) tensor = constant_of(tensor);
    if (!state_->registry || argument.whole || tensor.dim() == 0 || before.place == BatchMark::whole) continue;
    const int own_dim =
        dim >= -tensor.dim() && dim < tensor.dim() && tensor.size(dim) == rows.value_or(tensor.size(dim)) ? dim : 0;
    if (!rows) rows = tensor.size(own_dim);
    if (tensor.size(own_dim) != *rows) continue;
    const LossScope* scope = innermost<LossScope>();
    tensor = as_shard(tensor, own_dim, scope != nullptr && scope->accumulates);
    if (*rows > 1 && reduced_rows_of(tensor) == *rows) mark_nonlinear(tensor, "a step before the wrapper");
    Leaf* leaf = given.requires_grad() ? impl(given).edge.node->as_leaf() : nullptr;
    if (leaf != nullptr && !leaf->is_parameter) leaf->holds_rows = true;
    if (!before.is_shard()) data.push_back(tensor);
  }
  return data;
}

// What is current during a call, in a group of several.
struct Distributed::Call::Entered {
  Entered(const State& state, std::shared_ptr<Scope> own)
      : scope(enter(std::move(own))), stream(state.group->rank(), state.module->training()) {}
  Scoped<std::shared_ptr<Scope>> scope;
  RankStream stream;
  std::optional<Shards::Sweep> sweep;
  std::shared_ptr<RankObserver> observer;
  bool saw_rows = false;
  std::optional<std::int64_t> rows;
};

Distributed::Call::Call(const Distributed& wrapper, const std::vector<TensorArgument>& arguments)
    : state_(*wrapper.state_), device_(state_.group->device()) {
  if (wrapper.is_sharded()) wrapper.shards().require_values(state_.wrapper_name);
  const std::vector<Tensor> data = wrapper.take_in(arguments);
  if (!state_.registry) return;
  if (!state_.on_own_devices) state_.require_on_device();
  task_context().has_peers = true;
  if (Reads& reads = task_context().reads; task_context().recording) {
    reads.after_loss = false;
    reads.after_forward = true;
  }
  const auto observer = std::make_shared<RankObserver>(state_.registry);
  observer->wrapping = std::shared_ptr<const Wrapping>(wrapper.state_, &state_.wrapping);
  if (trains()) observer->input_hash = state_.registry->consistency().hash_input(data);
  const auto scope =
      state_.layer_names ? std::make_shared<RankPeers>(state_.group, state_.layer_names) : std::make_shared<Scope>();
  scope->observer = observer;
  entered_ = std::make_unique<Entered>(state_, scope);
  if (wrapper.is_sharded()) entered_->sweep.emplace(wrapper.shards(), Shards::Sweep::forward);
  entered_->observer = observer;
  entered_->rows = shard_rows(arguments);
  observer->training = state_.module->training();
  observer->rows = entered_->rows.value_or(0);
  entered_->saw_rows = std::ranges::any_of(arguments, [](const TensorArgument& argument) {
    return (argument.whole && argument.argument == 1) ||
           (argument.tensor->defined() && impl(*argument.tensor).batch.place != BatchMark::unknown);
  });
}

Distributed::Call::~Call() = default;

bool Distributed::Call::trains() const { return task_context().recording && state_.module->training(); }

void Distributed::Call::finish(const std::vector<TensorArgument>& results) const {
  if (!entered_) return;
  state_.survey_module();
  if (entered_->rows) mark_rows(results, *entered_->rows, state_.wrapping.options.dim);
  if (entered_->saw_rows || results.empty()) return;
  // The rows came in where they cannot be seen, as in a struct. The first result stands for them.
  Tensor& output = *results[0].tensor;
  if (!output.defined() || output.dim() == 0 || impl(output).batch.place != BatchMark::unknown) return;
  output = as_shard(output, 0);
  if (trains()) entered_->observer->input_hash = state_.registry->consistency().hash_input({&output, 1});
}

std::optional<parallel::ProcessGroup> Distributed::peers() const {
  return state_->registry ? std::optional(state_->handle) : std::nullopt;
}

const parallel::DistributedOptions& Distributed::options() const { return state_->wrapping.options; }

// Every rank goes on with the whole loss. The backward pass gives each copy the weight 1 / N, and all_sum's gradient
// adds those up again, so the loss counts exactly once.
Tensor Distributed::sum_parts(const Tensor& part) const {
  if (!state_->registry) return part;
  Tensor loss = state_->handle.all_sum(unmarked(part));
  mark_term(loss, loss, {Count::Kind::items});  // so a factor that differs between the ranks is noticed
  if (state_->wrapping.options.reduction == Reduction::mean) return loss;
  // Under Reduction::sum the pass gives every copy the weight 1.
  return record("loss", loss.detach(), {loss},
                [copies = state_->group->size()](const Tensor& grad) { return Gradients{grad / copies}; });
}

std::shared_ptr<void> Distributed::defer() const {
  ++state_->wrapping.no_sync;
  return {nullptr, [state = state_](std::nullptr_t) { --state->wrapping.no_sync; }};
}

void Distributed::check_sync() const {
  if (!state_->registry) return;
  state_->survey_module();
  state_->registry->consistency().compare_all("check_sync", true);
}

}  // namespace shoal::detail
