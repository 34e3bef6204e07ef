// Step 1: cut the batch into shards and send one to each device. The gradient is a gather.
#include <algorithm>

#include "engine/autograd/graph.h"
#include "engine/copy.h"
#include "engine/require.h"
#include "engine/runtime/recorder.h"
#include "parallel/steps.h"

namespace shoal::parallel {

using namespace detail;

std::vector<Tensor> scatter(const Tensor& tensor, const std::vector<Device>& devices, int dim) {
  require(!devices.empty(), "scatter: the list of devices is empty.");
  const Span span({Activity::phase, "scatter", tensor.device()});
  const std::int64_t rows = tensor.size(wrap_dim("scatter", dim, tensor.shape()));
  const std::int64_t count = std::clamp<std::int64_t>(rows, 1, std::ssize(devices));

  std::vector<Tensor> shards;
  for (std::int64_t i = 0; i < count; ++i) {
    const std::int64_t first = items_before(i, rows, count), end = items_before(i + 1, rows, count);
    shards.push_back(tensor.detach().narrow(dim, first, end - first).to(devices[i]));
  }

  record_many("scatter", shards, {&tensor, 1}, [source = tensor.device(), dim](Gradients& grads, const Node& node) {
    for (std::size_t i = 0; i < grads.size(); ++i) {
      const Slot& shard = node.outputs[i];
      if (!grads[i].defined()) grads[i] = filled(shard.shape, 0, shard.dtype, source);  // its replica ignored it
    }
    return Gradients{gather(grads, source, dim)};
  });
  differentiable(shards[0]);
  return shards;
}

}  // namespace shoal::parallel
