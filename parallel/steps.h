// The four steps of DataParallel. Each is differentiable, so backward needs no code of its own.
#pragma once

#include <cstddef>
#include <functional>
#include <vector>

#include "../nn/module.h"

namespace shoal {

namespace detail {
// One copy of the tensor per device, or the same data where it is there already. The gradient is the sum of theirs.
std::vector<Tensor> copies_on(const Tensor& tensor, const std::vector<Device>& devices);
// Gives copies[i], a plain copy of `module`, its tensors on devices[i].
void place_replicas(const nn::Module& module, const std::vector<nn::Module*>& copies,
                    const std::vector<Device>& devices);
// The same, faster: in a few flat buckets. See bucketed/.
void place_replicas_in_buckets(const nn::Module& module, const std::vector<nn::Module*>& copies,
                               const std::vector<Device>& devices);
using PlaceReplicas = decltype(&place_replicas);

template <class M>
std::vector<nn::Module*> addresses_of(std::vector<M>& modules) {
  std::vector<nn::Module*> addresses;
  addresses.reserve(modules.size());
  for (M& module : modules) addresses.push_back(&module);
  return addresses;
}

template <class M>
std::vector<M> replicate_by(PlaceReplicas place, const M& module, const std::vector<Device>& devices) {
  require_exact_type("replicate", module, typeid(M));
  std::vector<M> replicas(devices.size(), module);
  place(module, addresses_of(replicas), devices);
  return replicas;
}

// Each input's device; an Error unless there is one input per module.
std::vector<Device> devices_of(const std::vector<Tensor>& inputs, std::size_t modules);
}  // namespace detail

namespace parallel {

// Deals the rows out as evenly as they go (10 over 4 is 3, 3, 2, 2). With fewer rows than devices the result is
// shorter than `devices`; no rows give one empty shard.
std::vector<Tensor> scatter(const Tensor& tensor, const std::vector<Device>& devices, int dim = 0);

// One replica per device. Their parameters' gradients are summed onto the module's; their buffers are their own.
template <class M>
std::vector<M> replicate(const M& module, const std::vector<Device>& devices) {
  return detail::replicate_by(detail::place_replicas, module, devices);
}

// task(i) for every i, all at once, each with devices[i] current; tasks may share a device. The first failure is
// thrown once all have ended, naming the replica and its device (OutOfMemory stays one).
std::vector<Tensor> parallel_apply(const std::vector<Device>& devices, std::function<Tensor(std::size_t)> task);

// The same for modules[i].forward(inputs[i]), on the inputs' devices. The modules may differ in weights (an ensemble).
template <class M>
std::vector<Tensor> parallel_apply(std::vector<M>& modules, const std::vector<Tensor>& inputs) {
  return parallel_apply(detail::devices_of(inputs, modules.size()),
                        [&](std::size_t i) { return modules[i].forward(inputs[i]); });
}

// Joins the parts along `dim`, on one device.
Tensor gather(const std::vector<Tensor>& parts, Device output_device, int dim = 0);

}  // namespace parallel
}  // namespace shoal
