// A row from each replica, given to all of them as BatchNorm needs it, or to one device as a loss does.
#pragma once

#include <vector>

#include "engine/tensor.h"

namespace shoal::detail {

// From floating [1, n] rows on any devices, a [rows, n] table of them all on each row's device. Differentiable. Between
// distinct GPUs it is one NCCL call each way.
std::vector<Tensor> all_gather(const std::vector<Tensor>& rows);
// parallel::gather of one row from each device, likewise.
Tensor gather_rows(const std::vector<Tensor>& rows, Device device);

}  // namespace shoal::detail
