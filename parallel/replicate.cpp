// Step 2: give each device a copy of the module. The gradient is the sum of the copies' gradients, on the source.
#include "engine/autograd/graph.h"
#include "engine/copy.h"
#include "engine/runtime/recorder.h"
#include "nn/tree.h"
#include "parallel/steps.h"

namespace shoal::detail {

std::vector<Tensor> copies_on(const Tensor& tensor, const std::vector<Device>& devices) {
  std::vector<Tensor> copies;
  copies.reserve(devices.size());
  for (const Device device : devices) copies.push_back(tensor.detach().to(device));

  record_many("replicate", copies, {&tensor, 1}, [source = tensor.device()](Gradients& grads, const Node& node) {
    if (creating_graph()) return recorded_sums(grads, node);
    // Each is added as it is fetched, so the source never holds them all. A replica that did not use it has none.
    Tensor sum;
    for (Tensor& slot : grads) {
      const Tensor grad = std::move(slot);
      if (!grad.defined()) continue;
      if (node.inputs[0].node->as_leaf()) report_role(grad, Role::gradient);
      if (sum.defined()) {
        add_into(sum, grad);
      } else {
        sum = grad.device() == source && is_sole_owner(grad) ? grad : copy_of(grad, source);
      }
    }
    return Gradients{sum};
  });
  if (!copies.empty()) differentiable(copies[0]);
  return copies;
}

void place_replicas(const nn::Module& module, const std::vector<nn::Module*>& copies,
                    const std::vector<Device>& devices) {
  if (devices.empty()) return;
  const Span span({Activity::phase, "replicate", devices[0]});
  const ModuleTree source(module);
  const std::vector<std::size_t> firsts = source.first_of_each();
  std::vector<ModuleTree> replicas;
  replicas.reserve(copies.size());
  for (const nn::Module* copy : copies) replicas.push_back(source.of_copy("replicate", *copy));

  for (std::size_t i = 0; i < firsts.size(); ++i) {
    const Tensor& original = *source.tensors[i].tensor;
    if (!original.defined()) continue;
    if (firsts[i] != i) {  // tied to an earlier one
      for (const ModuleTree& replica : replicas) *replica.tensors[i].tensor = *replica.tensors[firsts[i]].tensor;
      continue;
    }
    const std::vector<Tensor> placed = copies_on(original, devices);
    for (std::size_t r = 0; r < replicas.size(); ++r) {
      // forward may write a buffer, so even the replica on the module's device has its own.
      const bool shares_buffer = !source.tensors[i].is_parameter && devices[r] == original.device();
      Tensor& member = *replicas[r].tensors[i].tensor;
      member = shares_buffer ? placed[r].clone() : placed[r];
      if (source.tensors[i].is_parameter) report_role(member, Role::parameter);
    }
  }
}

}  // namespace shoal::detail
