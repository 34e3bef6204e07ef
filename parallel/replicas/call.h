// What DataParallel does around the four steps: scatter and gather for nested arguments, and what a forward may change.
#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "../../nn/module.h"
#include "../nested.h"

namespace shoal::detail {

// The rows of a batch, and along which dimension each of its tensors has them. One that is passed whole has none.
struct BatchLayout {
  std::int64_t rows = 0;
  std::vector<std::optional<int>> dims;
};
// A tensor of the argument `targets` may have the batch first whatever `dim` is.
BatchLayout layout_of(const char* operation, const std::vector<TensorArgument>& tensors, int dim, std::size_t targets);
// For each device that gets rows, its part of each tensor.
std::vector<std::vector<Tensor>> scatter_tensors(const std::vector<TensorArgument>& tensors, std::size_t targets,
                                                 const std::vector<Device>& devices, int dim);
// Warns if a shard's output depends on a statistic of that shard.
void warn_if_nonlinear(const char* operation, const Tensor& output);
// Replaces each of the first result's tensors by the gather of all results'.
void gather_tensors(const std::vector<std::vector<TensorArgument>>& results,
                    const std::vector<TensorArgument>& arguments, Device output_device, int dim);

// A copy of the tuple for each shard, with its tensors scattered.
template <class Arguments>
std::vector<Arguments> scatter_each(Arguments arguments, std::size_t targets, const std::vector<Device>& devices,
                                    int dim) {
  const auto parts = scatter_tensors(tensors_in(arguments), targets, devices, dim);
  std::vector<Arguments> shards(parts.size(), arguments);
  for (std::size_t i = 0; i < parts.size(); ++i) {
    const Tensor* part = parts[i].data();
    for (const TensorArgument& argument : tensors_in(shards[i])) *argument.tensor = *part++;
  }
  return shards;
}

// The first result, with its tensors gathered from all.
template <class Result>
Result gather_each(std::vector<std::optional<Result>>& results, const std::vector<TensorArgument>& arguments,
                   Device output_device, int dim) {
  std::vector<std::vector<TensorArgument>> tensors(results.size());
  for (std::size_t i = 0; i < results.size(); ++i) find_tensors<Search::results>(*results[i], tensors[i]);
  gather_tensors(tensors, arguments, output_device, dim);
  return std::move(*results[0]);
}

// The replicas during one call.
class ReplicaCall {
 public:
  // A checkpoint inside the call keeps `referred_to` alive, since its body may refer to the replicas and their shards.
  ReplicaCall(nn::Module& module, const std::vector<nn::Module*>& replicas, const std::vector<Device>& devices,
              bool sync_batch_norm, std::vector<std::shared_ptr<void>> referred_to);
  // While the result lives, this task is that replica.
  [[nodiscard]] std::shared_ptr<void> enter(std::size_t replica) const;
  // Copies to the module the buffers that its first replica has changed, and warns of changes that are lost.
  void write_back() const;

  struct State;

 private:
  nn::Module& module_;
  std::shared_ptr<State> state_;
};

}  // namespace shoal::detail
