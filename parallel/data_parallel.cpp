// The parts of DataParallel that do not depend on the module's type.
#include "parallel/data_parallel.h"

#include <algorithm>

#include "engine/copy.h"
#include "engine/require.h"
#include "engine/tensor_impl.h"
#include "nn/tree.h"
#include "ops/math.h"
#include "ops/reduce.h"

namespace shoal::detail {

Scattered scatter_arguments(const std::vector<Found>& tensors, const std::vector<Device>& devices, int dim) {
  const Found* lead = nullptr;
  for (const Found& found : tensors) {
    if (found.whole || !found.tensor->defined()) continue;
    if (!lead) lead = &found;
    const Tensor& tensor = *found.tensor;
    require(
        dim >= -tensor.dim() && dim < tensor.dim() && tensor.size(dim) == lead->tensor->size(dim),
        "DataParallel: argument {} has shape {}, which cannot be cut along dimension {} with argument {}, {}. If it "
        "has no batch dimension, pass parallel::whole(tensor).",
        found.argument, tensor.shape(), dim, lead->argument, lead->tensor->shape());
  }
  if (!lead)
    fail(
        "DataParallel: no argument is a tensor to scatter. They are found in a pair, tuple, vector or optional, but "
        "not in a struct.");

  const auto count = std::clamp<std::int64_t>(lead->tensor->size(dim), 1, std::ssize(devices));
  Scattered scattered{{devices.begin(), devices.begin() + count}, std::vector<std::vector<Tensor>>(count)};
  for (const Found& found : tensors) {
    const std::vector<Tensor> parts = !found.tensor->defined() ? std::vector<Tensor>(count)
                                      : found.whole            ? copies_on(*found.tensor, scattered.devices)
                                                               : parallel::scatter(*found.tensor, devices, dim);
    for (std::size_t i = 0; i < parts.size(); ++i) scattered.shards[i].push_back(parts[i]);
  }
  return scattered;
}

Scattered scatter_batch(const Tensor& input, const Tensor& target, const std::vector<Device>& devices, int dim) {
  const int input_dim = wrap_dim("DataParallel::loss", dim, input.shape());
  // A target for each sequence of [time, batch, ...] has the batch first.
  const int target_dim = input_dim < target.dim() && target.size(input_dim) == input.size(input_dim) ? input_dim : 0;
  require(target.dim() > 0 && target.size(target_dim) == input.size(input_dim),
          "DataParallel::loss: the input {} and the target {} must have one size along the batch dimension, {}.",
          input.shape(), target.shape(), dim);
  const std::vector<Tensor> inputs = parallel::scatter(input, devices, input_dim);
  const std::vector<Tensor> targets = parallel::scatter(target, devices, target_dim);
  Scattered scattered{{}, {}, target_dim};
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    scattered.devices.push_back(devices[i]);
    scattered.shards.push_back({inputs[i], targets[i]});
  }
  return scattered;
}

void write_back_buffers(nn::Module& module, const nn::Module& first) {
  const ModuleTree own(module), replica(first);
  require(own.tensors.size() == replica.tensors.size(),
          "DataParallel: forward changed the number of the module's tensors from {} to {}. Create them all beforehand.",
          own.tensors.size(), replica.tensors.size());
  for (std::size_t i = 0; i < own.tensors.size(); ++i) {
    Tensor& buffer = *own.tensors[i].tensor;
    const Tensor& changed = *replica.tensors[i].tensor;
    if (own.tensors[i].is_parameter) continue;
    if (!changed.defined()) {
      buffer = changed;
    } else if (!buffer.defined() || impl(changed).origin != &impl(buffer)) {
      buffer = copy_of(changed, buffer.defined() ? buffer.device() : changed.device());
    } else if (impl(changed).storage->version != 0) {
      copy_into(buffer, changed);
      mark_changed(buffer);
    }
  }
}

void gather_results(const std::vector<std::vector<Found>>& results, Device output_device, int dim) {
  for (std::size_t i = 0; i < results.size(); ++i) {
    require(results[i].size() == results[0].size(),
            "DataParallel: replica {} returned {} tensors, but replica 0 returned {}.", i, results[i].size(),
            results[0].size());
  }
  for (std::size_t k = 0; k < results[0].size(); ++k) {
    std::vector<Tensor> parts;
    for (const std::vector<Found>& result : results) {
      if (result[k].tensor->defined()) parts.push_back(*result[k].tensor);
    }
    require(parts.empty() || parts.size() == results.size(),
            "DataParallel: tensor {} of the result is undefined on some replicas only.", k);
    if (!parts.empty()) *results[0][k].tensor = parallel::gather(parts, output_device, dim);
  }
}

Tensor join_means(const std::vector<Tensor>& totals, const std::vector<Tensor>& counts, Device output_device) {
  const auto sum_of = [&](std::vector<Tensor> numbers) {
    for (Tensor& number : numbers) number = number.unsqueeze(0);
    return sum(parallel::gather(numbers, output_device));
  };
  return sum_of(totals) / sum_of(counts).to(totals[0].dtype());
}

}  // namespace shoal::detail
