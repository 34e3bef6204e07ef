// The all-gather between replicas. Its gradient is a sum over them.
#include "parallel/bucketed/all_gather.h"

#include <algorithm>

#include "engine/autograd/graph.h"
#include "engine/copy.h"
#include "engine/runtime/recorder.h"
#include "parallel/bucketed/gpu_collectives.h"
#include "parallel/steps.h"

namespace shoal::detail {
namespace {

Gradients sum_over_replicas(GpuCollectives& collectives, const Gradients& grads, const Node& node) {
  // BatchNorm's gradient is one row expanded, and then only that row has to travel.
  const bool one_row =
      std::ranges::all_of(grads, [](const Tensor& grad) { return !grad.defined() || strides(grad)[0] == 0; });
  std::vector<Tensor> terms, sums;
  for (std::size_t i = 0; i < grads.size(); ++i) {
    const Slot& table = node.outputs[i];
    const Shape shape{one_row ? 1 : table.shape[0], table.shape[1]};
    terms.push_back(grads[i].defined() ? as_contiguous(grads[i].narrow(0, 0, shape[0]))
                                       : filled(shape, 0, table.dtype, table.device));
    sums.push_back(empty(shape, table.dtype, table.device));
  }
  collectives.all_reduce(terms, sums);
  for (std::size_t i = 0; i < sums.size() && !one_row; ++i)
    sums[i] = sums[i].narrow(0, static_cast<std::int64_t>(i), 1);
  return sums;
}

}  // namespace

std::vector<Tensor> all_gather(const std::vector<Tensor>& rows) {
  std::vector<Device> devices;
  for (const Tensor& row : rows) devices.push_back(row.device());
  GpuCollectives* collectives = gpu_collectives(devices);
  if (collectives == nullptr) return copies_on(parallel::gather(rows, devices[0]), devices);

  const Span span({Activity::phase, "gather", devices[0]});
  std::vector<Tensor> parts, tables;
  for (const Tensor& row : rows) {
    parts.push_back(as_contiguous(row));
    tables.push_back(empty({std::ssize(rows), row.size(1)}, row.dtype(), row.device()));
  }
  collectives->all_gather(parts, tables);
  record_many("all_gather", tables, rows, [collectives](Gradients& grads, const Node& node) {
    return sum_over_replicas(*collectives, grads, node);
  });
  return tables;
}

}  // namespace shoal::detail
