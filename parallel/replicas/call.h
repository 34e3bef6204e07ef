// What DataParallel does around the four steps: scatter and gather for nested arguments, and what a forward may change.
#pragma once

#include <memory>
#include <optional>
#include <tuple>
#include <utility>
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

// A list of numbers is copied to each replica, which is wrong if it has an entry for each row.
void warn_if_list_of_rows(std::size_t length, const std::vector<TensorArgument>& tensors, int dim);
template <class T>
constexpr bool is_list_of_numbers = false;
template <class T>
constexpr bool is_list_of_numbers<std::vector<T>> = std::is_arithmetic_v<T>;

// A copy of the tuple for each shard, with its tensors scattered.
template <class Arguments>
std::vector<Arguments> scatter_each(Arguments arguments, std::size_t targets, const std::vector<Device>& devices,
                                    int dim) {
  const std::vector<TensorArgument> tensors = tensors_in(arguments);
  const auto parts = scatter_tensors(tensors, targets, devices, dim);
  [[maybe_unused]] const auto check = [&]<class T>([[maybe_unused]] const T& argument) {
    if constexpr (is_list_of_numbers<T>) warn_if_list_of_rows(argument.size(), tensors, dim);
  };
  if (parts.size() > 1) std::apply([&](const auto&... each) { (check(each), ...); }, arguments);
  std::vector<Arguments> shards(parts.size(), arguments);
  for (std::size_t i = 0; i < parts.size(); ++i) {
    const Tensor* part = parts[i].data();
    for (const TensorArgument& argument : tensors_in(shards[i])) *argument.tensor = *part++;
  }
  return shards;
}

// Whether two results differ in a number that stands beside their tensors.
template <class T>
bool numbers_differ([[maybe_unused]] const T& a, [[maybe_unused]] const T& b) {
  if constexpr (std::is_arithmetic_v<T>) {
    return a < b || b < a;
  } else if constexpr (requires { std::tuple_size<T>::value; }) {
    return [&]<std::size_t... i>(std::index_sequence<i...> /*places*/) {
      return (numbers_differ(std::get<i>(a), std::get<i>(b)) || ...);
    }
    (std::make_index_sequence<std::tuple_size_v<T>>());
  } else {
    return false;
  }
}
void warn_of_numbers();

// The first result, with its tensors gathered from all.
template <class Result>
Result gather_each(std::vector<std::optional<Result>>& results, const std::vector<TensorArgument>& arguments,
                   Device output_device, int dim) {
  std::vector<std::vector<TensorArgument>> tensors(results.size());
  for (std::size_t i = 0; i < results.size(); ++i) find_tensors<Search::results>(*results[i], tensors[i]);
  for (const std::optional<Result>& result : results) {
    if (numbers_differ(*results[0], *result)) warn_of_numbers();
  }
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
