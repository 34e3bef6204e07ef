// DataParallel: the four steps in a row, giving the result of one device.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "../ops/loss.h"
#include "nested.h"
#include "steps.h"

namespace shoal {

namespace parallel {

struct DataParallelOptions {
  std::optional<Device> output_device{};  // the first device, unless given
  int dim = 0;                            // the batch dimension
  bool sync_batch_norm = true;            // if not, each replica normalizes its own shard
};

}  // namespace parallel

namespace detail {

// shards[i] holds replica i's part of each of the arguments' tensors.
struct Scattered {
  std::vector<Device> devices;  // those that have rows
  std::vector<std::vector<Tensor>> shards;
  int target_dim = 0;  // along which scatter_batch cut the target
};
Scattered scatter_arguments(const std::vector<Found>& tensors, const std::vector<Device>& devices, int dim);
// The same for an input and its target.
Scattered scatter_batch(const Tensor& input, const Tensor& target, const std::vector<Device>& devices, int dim);
// parallel_apply, with the tasks as each other's BatchNorm peers if asked. A checkpoint inside keeps the replicas and
// their arguments alive, since its body may refer to both.
void apply_as_peers(const std::vector<Device>& devices, bool peers, std::shared_ptr<void> replicas,
                    std::shared_ptr<void> arguments, const std::function<void(std::size_t)>& task);
// Copies to the module the buffers that its first replica has changed.
void write_back_buffers(nn::Module& module, const nn::Module& first);
// Replaces each of the first result's tensors by the gather of all results'.
void gather_results(const std::vector<std::vector<Found>>& results, Device output_device, int dim);
// The mean over all items, from each replica's total and count.
Tensor join_means(const std::vector<Tensor>& totals, const std::vector<Tensor>& counts, Device output_device);

}  // namespace detail

namespace parallel {

// Refers to `module`, which stays the thing to optimize, save and switch to eval(). Outputs, gradients and BatchNorm
// statistics are those of one device given the whole batch. Of what forward changes in its own module, the first
// replica's buffers are kept, and plain members are not. It must not write its parameters.
template <class M>
class DataParallel {
 public:
  // With no devices, every call is a plain one.
  DataParallel(M& module, std::vector<Device> devices, DataParallelOptions options = {})
      : module_(&module), devices_(std::move(devices)), options_(options) {}

  // Tensors are scattered, also inside a pair, tuple, vector or optional, and the rest is copied. Tensors in the
  // result are gathered likewise, and the rest is the first replica's.
  template <class... Args>
  auto forward(const Args&... args) -> decltype(std::declval<M&>().forward(args...)) {
    using Result = std::remove_cv_t<decltype(module_->forward(args...))>;
    static_assert(std::is_object_v<Result>, "forward must return its result by value");
    if (devices_.empty()) return module_->forward(args...);
    if (std::is_arithmetic_v<Result>) {
      throw Error("DataParallel: forward returns a number, which has no rows to join. For a loss, use dp.loss().");
    }

    std::tuple<std::decay_t<const Args&>...> arguments(args...);
    const detail::Scattered scattered =
        detail::scatter_arguments(detail::tensors_in(arguments), devices_, options_.dim);
    std::vector<std::optional<Result>> results(scattered.devices.size());
    std::vector<std::vector<detail::Found>> outputs(results.size());
    const auto copies = std::make_shared<std::vector<decltype(arguments)>>(results.size(), arguments);
    on_replicas(scattered.devices, copies, [&](M& replica, std::size_t i) {
      auto& own = (*copies)[i];
      const Tensor* shard = scattered.shards[i].data();
      for (const detail::Found& found : detail::tensors_in(own)) *found.tensor = *shard++;
      results[i].emplace(std::apply([&](const auto&... each) { return replica.forward(each...); }, own));
      detail::find_tensors<true>(*results[i], outputs[i]);
    });
    detail::gather_results(outputs, output_device(), options_.dim);
    return std::move(*results[0]);
  }

  template <class... Args>
  auto operator()(const Args&... args) -> decltype(std::declval<M&>().forward(args...)) {
    return forward(args...);
  }

  // criterion(module.forward(input), target), computed on each replica, so that only one number is gathered and no
  // device holds the whole output.
  Tensor loss(const Criterion& criterion, const Tensor& input, const Tensor& target) {
    if (devices_.empty()) return criterion(module_->forward(input), target);
    const auto batch =
        std::make_shared<detail::Scattered>(detail::scatter_batch(input, target, devices_, options_.dim));
    std::vector<Tensor> totals(batch->devices.size()), counts(totals.size());
    on_replicas(batch->devices, batch, [&](M& replica, std::size_t i) {
      const std::vector<Tensor>& shard = batch->shards[i];
      counts[i] = detail::Parts::count(criterion, shard[1], batch->target_dim);
      totals[i] = detail::Parts::total(criterion, replica.forward(shard[0]), shard[1], counts[i]);
    });
    return detail::join_means(totals, counts, output_device());
  }

 private:
  template <class Task>
  void on_replicas(const std::vector<Device>& devices, std::shared_ptr<void> arguments, const Task& task) {
    const auto replicas = std::make_shared<std::vector<M>>(replicate(*module_, devices));
    detail::apply_as_peers(devices, options_.sync_batch_norm, replicas, std::move(arguments),
                           [&](std::size_t i) { task((*replicas)[i], i); });
    detail::write_back_buffers(*module_, replicas->front());
  }

  Device output_device() const { return options_.output_device.value_or(devices_[0]); }

  M* module_;
  std::vector<Device> devices_;
  DataParallelOptions options_;
};

// The four steps in a row, with BatchNorm summing its statistics over the replicas (a bare parallel_apply leaves each
// to its own). No devices: a plain call. The output goes to devices[0] unless told.
template <class M>
Tensor data_parallel(M& module, const Tensor& input, const std::vector<Device>& devices,
                     std::optional<Device> output_device = {}) {
  if (devices.empty()) return module.forward(input);
  const auto shards = std::make_shared<std::vector<Tensor>>(scatter(input, devices));
  const std::vector<Device> busy(devices.begin(), devices.begin() + std::ssize(*shards));
  const auto replicas = std::make_shared<std::vector<M>>(replicate(module, busy));
  std::vector<Tensor> outputs(busy.size());
  detail::apply_as_peers(busy, true, replicas, shards,
                         [&](std::size_t i) { outputs[i] = (*replicas)[i].forward((*shards)[i]); });
  detail::write_back_buffers(module, replicas->front());
  return gather(outputs, output_device.value_or(devices[0]));
}

}  // namespace parallel
}  // namespace shoal
