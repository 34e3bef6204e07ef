// Step 3: run the replicas at the same time, each on a worker thread. It needs no gradient of its own: every node
// remembers the thread that recorded it, and the backward pass runs it there again.
#include "engine/require.h"
#include "engine/runtime/recorder.h"
#include "engine/runtime/workers.h"
#include "parallel/steps.h"

namespace shoal {

std::vector<Tensor> parallel::parallel_apply(const std::vector<Device>& devices,
                                             std::function<Tensor(std::size_t)> task) {
  if (devices.empty()) return {};
  const detail::Span span({detail::Activity::phase, "parallel_apply", devices[0]});
  std::vector<Tensor> outputs(devices.size());
  detail::run_tasks(devices, [&](std::size_t i) { outputs[i] = task(i); });
  return outputs;
}

std::vector<Device> detail::devices_of(const std::vector<Tensor>& inputs, std::size_t modules) {
  require(
      inputs.size() == modules,
      "parallel_apply: there are {} modules but {} inputs. With fewer rows than devices scatter gives fewer shards: "
      "replicate onto the shards' devices only.",
      modules, inputs.size());
  std::vector<Device> devices;
  devices.reserve(inputs.size());
  for (const Tensor& input : inputs) devices.push_back(input.device());
  return devices;
}

}  // namespace shoal
