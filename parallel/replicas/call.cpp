// What is current in a replica, and what becomes of the changes that its forward makes.
#include "parallel/replicas/call.h"

#include "engine/autograd/formula.h"
#include "engine/copy.h"
#include "engine/runtime/warn.h"
#include "nn/tree.h"
#include "ops/multi_tensor.h"
#include "ops/peers.h"
#include "parallel/replicas/peers.h"

namespace shoal::detail {
namespace {

// A replica's tensor as it was handed over.
struct Given {
  Tensor tensor;
  std::uint64_t version = 0;

  bool is_replaced_by(const Tensor& now) const { return Access::pointer(tensor) != Access::pointer(now); }
  bool is_written() const { return tensor.defined() && impl(tensor).storage->version != version; }
};

}  // namespace

struct ReplicaCall::State {
  std::vector<nn::Module*> replicas;
  std::vector<std::shared_ptr<void>> referred_to;
  std::vector<std::vector<Given>> given;  // by replica, in the order of ModuleTree
  std::optional<Rendezvous> rendezvous;
};

namespace {

struct ReplicaScope : Scope {
  std::shared_ptr<ReplicaCall::State> call;
};

struct ReplicaPeers : Peers {
  Tensor all_gather(const Tensor& row, const Tensor& layer) override {
    const std::vector<Given>& own = call->given[replica];
    const auto found = std::ranges::find_if(own, [&](const Given& given) { return !given.is_replaced_by(layer); });
    return call->rendezvous->all_gather(replica, row, found - own.begin());
  }
  std::shared_ptr<ReplicaCall::State> call;
  std::size_t replica = 0;
};

// A task's time as a replica. The others stop waiting for it when it ends in any way.
struct InReplica {
  InReplica(ReplicaCall::State& of, std::size_t index, std::shared_ptr<Scope> own)
      : call(of), replica(index), scope(enter(std::move(own))) {}
  InReplica(const InReplica&) = delete;
  InReplica& operator=(const InReplica&) = delete;
  ~InReplica() {
    if (call.rendezvous) call.rendezvous->leave(replica);
  }
  ReplicaCall::State& call;
  std::size_t replica;
  Scoped<std::shared_ptr<Scope>> scope;
};

void warn_of_parameter(const Member& member) {
  warn(Warning::replica_state,
       "DataParallel: forward changed the parameter {}, and the replicas' changes cannot be joined. Change it outside "
       "forward, under NoGrad.",
       member.name);
}

void warn_if_of_shard(const Member& member) {
  const Tensor& tensor = *member.tensor;
  if (!tensor.defined()) return;
  if (!tensor.requires_grad() && !depends_on_shard(tensor) && impl(tensor).storage->shard_rows == 0) return;
  warn(Warning::replica_state,
       "DataParallel: forward computed the member {} from one replica's rows. The module gets the first replica's, "
       "without its gradient, which is not the whole batch's. Return it from forward, and use it in the criterion of "
       "dp.loss().",
       member.name);
}

}  // namespace

ReplicaCall::ReplicaCall(nn::Module& module, const std::vector<nn::Module*>& replicas,
                         const std::vector<Device>& devices, bool sync_batch_norm,
                         std::vector<std::shared_ptr<void>> referred_to)
    : module_(module), state_(std::make_shared<State>()) {
  state_->replicas = replicas;
  state_->referred_to = std::move(referred_to);
  for (const nn::Module* replica : replicas) {
    std::vector<Given>& given = state_->given.emplace_back();
    for (const Tensor* tensor : ModuleTree::tensors_of(*replica))
      given.push_back({*tensor, tensor->defined() ? impl(*tensor).storage->version.load() : 0});
  }
  if (sync_batch_norm && replicas.size() > 1) state_->rendezvous.emplace(devices);
}

std::shared_ptr<void> ReplicaCall::enter(std::size_t replica) const {
  if (!state_->rendezvous) {
    const auto scope = std::make_shared<ReplicaScope>();
    scope->call = state_;
    return std::make_shared<InReplica>(*state_, replica, scope);
  }
  const auto peers = std::make_shared<ReplicaPeers>();
  peers->call = state_;
  peers->replica = replica;
  return std::make_shared<InReplica>(*state_, replica, peers);
}

void ReplicaCall::write_back() const {
  const std::vector<Given>& given = state_->given[0];
  const std::vector<Tensor*> now = ModuleTree::tensors_of(*state_->replicas[0]);
  require(now.size() == given.size(),
          "DataParallel: forward changed the number of the module's tensors from {} to {}. Create them all beforehand.",
          given.size(), now.size());
  const auto is_changed = [&](std::size_t i) {
    return given[i].is_replaced_by(*now[i]) ||
           std::ranges::any_of(state_->given, [&](auto& own) { return own[i].is_written(); });
  };
  std::size_t first = 0;
  while (first < now.size() && !is_changed(first)) ++first;
  if (first == now.size()) return;

  const ModuleTree own(module_), replica(*state_->replicas[0]);
  const bool alone = state_->replicas.size() == 1;
  std::vector<Tensor> to, from;
  for (std::size_t i = first; i < now.size(); ++i) {
    if (!is_changed(i)) continue;
    Tensor& kept = *own.tensors[i].tensor;
    const Tensor& changed = *now[i];
    const bool replaced = given[i].is_replaced_by(changed);
    if (own.tensors[i].is_parameter) {
      if (!alone || replaced || impl(changed).storage != impl(kept).storage) warn_of_parameter(own.tensors[i]);
      continue;
    }
    if (!alone && (replaced || !changed.requires_grad())) warn_if_of_shard(replica.tensors[i]);
    if (!replaced) {
      to.push_back(kept);
      from.push_back(changed);
    } else if (!changed.defined()) {
      kept = changed;
    } else {
      const Device device = kept.defined() ? kept.device() : changed.device();
      kept = alone && changed.requires_grad() ? changed.to(device) : copy_of(changed, device);
    }
  }
  copy_each(to, from);
  for (const Tensor& buffer : to) mark_changed(buffer);
}

}  // namespace shoal::detail
