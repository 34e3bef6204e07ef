// DataParallel: the four steps in a row, giving the result of one device.
#pragma once

#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "losses.h"
#include "replicas/call.h"
#include "steps.h"

namespace shoal {

namespace parallel {

struct DataParallelOptions {
  std::optional<Device> output_device{};  // the first device, unless given
  int dim = 0;                            // the batch dimension
  bool sync_batch_norm = true;            // if not, each replica normalizes its own shard
  Reduction reduction = Reduction::mean;  // sum: in a criterion, the shards' undivided sums add up
};

}  // namespace parallel

namespace detail {

// The core, of which all below are thin uses. `arguments` is a tuple; task(replica, its shard of them, i) runs on each
// device; and gather(their results) gives the answer. If `targets` is not 0, that argument holds targets.
template <class M, class Arguments, class Task, class Gather>
auto run_replicas(M& module, const Arguments& arguments, std::size_t targets, const std::vector<Device>& devices,
                  const parallel::DataParallelOptions& options, PlaceReplicas place, const Task& task,
                  const Gather& gather) {
  const auto shards = std::make_shared<std::vector<Arguments>>(scatter_each(arguments, targets, devices, options.dim));
  const std::vector<Device> busy(devices.begin(), devices.begin() + std::ssize(*shards));
  const auto replicas = std::make_shared<std::vector<M>>(replicate_by(place, module, busy));

  const ReplicaCall call(module, addresses_of(*replicas), busy, options.sync_batch_norm, {replicas, shards});
  std::vector<std::optional<decltype(task(module, arguments, 0))>> results(busy.size());
  parallel::parallel_apply(busy, [&](std::size_t i) {
    const auto inside = call.enter(i);  // makes the replicas BatchNorm's peers
    results[i].emplace(task((*replicas)[i], (*shards)[i], i));
    return Tensor();
  });
  call.write_back();
  return gather(results);
}

// module.forward(args...) by the core.
template <class M, class... Args>
auto forward_on_replicas(M& module, const std::vector<Device>& devices, const parallel::DataParallelOptions& options,
                         PlaceReplicas place, const Args&... args) {
  std::tuple<std::decay_t<const Args&>...> arguments(args...);
  const auto forward = [](M& replica, const auto& shard, std::size_t /*i*/) {
    return std::apply([&](const auto&... each) { return replica.forward(each...); }, shard);
  };
  return run_replicas(module, arguments, 0, devices, options, place, forward, [&](auto& results) {
    return gather_each(results, tensors_in(arguments), options.output_device.value_or(devices[0]), options.dim);
  });
}

}  // namespace detail

namespace parallel {

// The four steps in a row, with the plain replicate. BatchNorm sums its statistics over the replicas (a bare
// parallel_apply leaves each to its own). No devices: a plain call. The output goes to devices[0] unless told.
template <class M>
Tensor data_parallel(M& module, const Tensor& input, const std::vector<Device>& devices,
                     std::optional<Device> output_device = {}) {
  if (devices.empty()) return module.forward(input);
  return detail::forward_on_replicas(module, devices, {output_device}, detail::place_replicas, input);
}

// The same with weights and gradients in flat buckets, for any forward. Refers to `module`, which stays the thing to
// optimize, save and switch to eval(). Outputs, gradients and BatchNorm statistics are those of one device given the
// whole batch. Of what forward changes in its own module, the first replica's buffers are kept, and plain members are
// not.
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
    using Result = decltype(module_->forward(args...));
    static_assert(std::is_object_v<Result>, "forward must return its result by value");
    if (devices_.empty()) return module_->forward(args...);
    if (std::is_arithmetic_v<Result>) {
      throw Error("DataParallel: forward returns a number, which has no rows to join. For a loss, use dp.loss().");
    }
    return detail::forward_on_replicas(*module_, devices_, options_, detail::place_replicas_in_buckets, args...);
  }
  template <class... Args>
  auto operator()(const Args&... args) -> decltype(std::declval<M&>().forward(args...)) {
    return forward(args...);
  }

  // criterion(module.forward(input), target), computed on each replica, so that only one number is gathered and no
  // device holds the whole output. A tuple is several inputs or targets.
  template <class F = Criterion, class Input = Tensor, class Target = Tensor>
  Tensor loss(const F& criterion, const Input& input, const Target& target) {
    if (devices_.empty()) return detail::evaluate(criterion, detail::forward_with(*module_, input), target).loss;
    detail::LossJoin join("DataParallel::loss", options_.reduction);
    return join.part(shard_losses(criterion, input, target, [](const auto&) {}), options_.output_device);
  }

  // Gradient accumulation: loss(...).backward(), a micro-batch at a time. Returns the loss.
  template <class F = Criterion, class Input = Tensor, class Target = Tensor>
  Tensor forward_backward(const F& criterion, const Input& input, const Target& target, int micro_batches) {
    detail::LossJoin join("DataParallel::forward_backward", options_.reduction);
    return detail::accumulate(join, criterion, input, target, micro_batches, options_.dim,
                              [&](int /*index*/, const auto&... rest) { return shard_losses(criterion, rest...); });
  }

 private:
  template <class F, class Input, class Target, class Show>
  std::vector<detail::ShardLoss> shard_losses(const F& criterion, const Input& input, const Target& target,
                                              const Show& show_output) {
    const auto shard_loss = [&](M& replica, const std::tuple<Input, Target>& shard, std::size_t i) {
      const auto output = detail::forward_shard(replica, std::get<0>(shard), options_.dim);
      if (i == 0) show_output(output);
      return detail::evaluate(criterion, output, std::get<1>(shard));
    };
    std::tuple<Input, Target> batch(input, target);
    if (devices_.empty()) return {shard_loss(*module_, batch, 0)};
    return detail::run_replicas(*module_, batch, 2, devices_, options_, detail::place_replicas_in_buckets, shard_loss,
                                [](auto& losses) {
                                  std::vector<detail::ShardLoss> all;
                                  for (auto& loss : losses) all.push_back(*loss);
                                  return all;
                                });
  }

  M* module_;
  std::vector<Device> devices_;
  DataParallelOptions options_;
};

}  // namespace parallel
}  // namespace shoal
