// What one rank has wrapped in DistributedDataParallel: its parameters, and the calls of its wrappers.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <unordered_map>
#include <vector>

#include "engine/autograd/observer.h"
#include "parallel/distributed.h"
#include "parallel/distributed/consistency.h"
#include "parallel/distributed/derived.h"
#include "parallel/sharded/periods.h"

namespace shoal::detail {

// The part of one wrapper that a backward pass needs.
struct Wrapping {
  NamedTensors parameters;  // the module's, and then those that were added
  NamedTensors buffers;     // those that must be alike on all ranks, as the latest call left them
  parallel::DistributedOptions options;
  bool sharded = false;
  std::shared_ptr<Shards> shards{};  // then, of the module's parameters
  int no_sync = 0;                   // how many guards are alive
};

struct WrappedParameter {
  std::string name;
  Tensor tensor;
  const Wrapping* wrapping = nullptr;  // the first that has it
  std::size_t place = 0;               // in that one's list
  bool is_new = true;                  // no pass has seen it, so any gradient that it has is from before the wrapping
  bool holds_total = false;            // its partial gradient includes what an earlier pass has summed
  std::uint64_t version = 0;           // of the data, at the last pass
  std::uint64_t usual_change = 0;      // of the version, between two passes: the optimizer's
  int steps = 0;                       // since the last pass

  bool is_sharded() const { return impl(tensor).storage->pager != nullptr; }
};

// There is one for each rank of a group, however many modules are wrapped, since one pass may cross several.
class Registry : public std::enable_shared_from_this<Registry> {
 public:
  explicit Registry(std::shared_ptr<Group> group) : group_(std::move(group)) {}
  static std::shared_ptr<Registry> of(const std::shared_ptr<Group>& group);

  // Also for a wrapping that has gained parameters. An Error if another rank has one of them.
  void add(const Wrapping& wrapping);
  void remove(const Wrapping& wrapping);

  Group& group() const { return *group_; }
  const std::vector<const Wrapping*>& wrappings() const { return wrappings_; }
  // Each once, in the order of the wrappers and of their lists.
  std::span<WrappedParameter> parameters() { return parameters_; }
  std::optional<std::size_t> index_of(const Node& leaf) const;
  // For FullyShardedDataParallel.
  int next_sharded_number() { return ++sharded_; }
  const std::shared_ptr<Periods>& periods() { return periods_; }

  Consistency& consistency() { return consistency_; }
  DivisorHistories& divisors() { return divisors_; }

 private:
  void list_parameters();

  std::shared_ptr<Group> group_;
  std::vector<const Wrapping*> wrappings_;
  std::vector<WrappedParameter> parameters_;
  std::unordered_map<const Node*, std::size_t> indices_;
  int sharded_ = 0;
  std::shared_ptr<Periods> periods_ = std::make_shared<Periods>();
  Consistency consistency_{*this};
  DivisorHistories divisors_;
};

// On a wrapped parameter, and on the nodes that a call of a wrapper records. It brings a backward pass to the registry.
struct RankObserver final : Observer {
  explicit RankObserver(const std::shared_ptr<Registry>& of) : registry(of), address(of.get()) {}
  const void* owner() const override { return address; }
  std::unique_ptr<PassObserver> begin(std::span<Node* const> order, std::span<Root> roots) override;
  void stepping(const Leaf& leaf, double lr) override;

  std::weak_ptr<Registry> registry;
  const void* address;
  // Of a call:
  std::weak_ptr<const Wrapping> wrapping;
  std::int64_t rows = 0;
  bool training = false;
  std::uint64_t input_hash = 0;  // in the first steps
};

}  // namespace shoal::detail
