// One bucket's way out to the replicas, and its gradients' way back.
#pragma once

#include <vector>

#include "parallel/bucketed/by_collectives.h"

namespace shoal::detail {

// Copies of the originals for devices[0], then for devices[1], and so on. An original's gradient is the sum of its
// copies'. The originals have one device and dtype, and all or none require a gradient. Parameters that are on a
// replica's device already are not copied; buffers are, since forward may write them. Between distinct GPUs
// the copies have their values only after broadcast.send().
std::vector<Tensor> replicate_bucket(const std::vector<Tensor>& originals, const std::vector<Device>& devices,
                                     bool parameters, Broadcast& broadcast);

}  // namespace shoal::detail
