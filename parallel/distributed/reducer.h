// What one rank knows about the modules that it has wrapped in DistributedDataParallel.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <unordered_map>
#include <vector>

#include "engine/autograd/graph.h"
#include "engine/autograd/observer.h"
#include "parallel/comm/group.h"

namespace shoal::detail {

// The part of one wrapper that a backward pass needs.
struct Wrapping {
  std::vector<std::pair<std::string, Tensor>> parameters;
  std::size_t bucket_bytes = 0;
  bool sums = false;  // Reduction::sum
  int no_sync = 0;    // how many guards are alive
};

struct Tracked {
  std::string name;
  Tensor tensor;
  const Wrapping* wrapping = nullptr;  // the first that has it
  // While this is set, the true gradient is the sum of grad() over the ranks. Otherwise every rank holds it whole.
  bool partial = false;
  bool fresh = true;               // no pass has seen it, so any gradient that it has is from before the wrapping
  std::uint64_t version = 0;       // of the data, at the last pass
  std::uint64_t usual_change = 0;  // of the version, between two passes: the optimizer's
};

// There is one for each rank of a group, however many modules are wrapped, since one pass may cross several.
class Reducer : public std::enable_shared_from_this<Reducer> {
 public:
  explicit Reducer(std::shared_ptr<Group> group) : group_(std::move(group)) {}
  static std::shared_ptr<Reducer> of(const std::shared_ptr<Group>& group);

  // An Error if another rank has one of the parameters.
  void add(const Wrapping& wrapping);
  void remove(const Wrapping& wrapping);

  Group& group() const { return *group_; }
  // Each once, in the order of the wrappers and of their modules' lists.
  std::span<Tracked> parameters() { return parameters_; }
  std::optional<std::size_t> index_of(const Node& leaf) const;

  // What has happened to the weights since the last pass. Call it once for each.
  struct Changes {
    std::uint64_t written = 0;  // how many parameters; ranks that differ in this have taken different steps
    bool suspect = false;       // something new has written to them, such as load_state_dict, or a check is overdue
    bool midway = false;        // one was written while its gradient was partial, as by a step under no_sync
  };
  Changes take_changes();

 private:
  void list_parameters();

  std::shared_ptr<Group> group_;
  std::vector<const Wrapping*> wrappings_;
  std::vector<Tracked> parameters_;
  std::unordered_map<const Node*, std::size_t> indices_;
  std::uint64_t passes_ = 0;
};

// One call of a wrapper. It marks every node that the call records.
struct ForwardCall {
  std::weak_ptr<const Wrapping> wrapping;
  std::int64_t rows = 0;
  bool from_loss = false;  // from loss(), whose result is exact under any shares
  bool chained = false;    // its input was computed from the output of another call
};

// The name of the last node of loss().
inline constexpr const char* joined_loss = "loss()";

// The Watch on a wrapped parameter, or on the nodes of a call.
struct Mark final : Observer {
  Mark(std::weak_ptr<Reducer> owner, std::optional<ForwardCall> made_by)
      : reducer(std::move(owner)), call(std::move(made_by)) {}
  std::unique_ptr<PassObserver> begin(std::span<Node* const> order, std::span<Root> roots) override;
  const void* owner() const override { return reducer.lock().get(); }

  std::weak_ptr<Reducer> reducer;
  std::optional<ForwardCall> call;
};

// A collective. An Error names the first parameter that differs between ranks: in any bit if `exactly`, else by more
// than the rounding of unlike processors can explain.
void compare_weights(Group& group, const char* operation, std::span<const std::pair<std::string, Tensor>> parameters,
                     bool exactly);
// The same, not exactly, for the gradients of the fresh parameters. No gradient counts as zeros.
void compare_earlier_gradients(Group& group, std::span<const Tracked> parameters);
// The same, exactly, for those of `stepped` whose gradients have not been summed since a pass under no_sync.
void compare_partial_gradients(Group& group, const char* operation, std::span<const Tensor> stepped);

}  // namespace shoal::detail
