// The all-gather between replicas. Its gradient is a sum over them.
#include "parallel/bucketed/all_gather.h"

#include <algorithm>

#include "engine/copy.h"
#include "engine/runtime/recorder.h"
#include "ops/op.h"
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

std::vector<Device> devices_of(const std::vector<Tensor>& rows) {
  std::vector<Device> devices;
  for (const Tensor& row : rows) devices.push_back(row.device());
  return devices;
}

std::vector<Tensor> tables_of(GpuCollectives& collectives, const std::vector<Tensor>& rows) {
  const Span span({Activity::phase, "gather", rows[0].device()});
  std::vector<Tensor> parts, tables;
  for (const Tensor& row : rows) {
    parts.push_back(as_contiguous(row));
    tables.push_back(empty(with_size(row.shape(), 0, std::ssize(rows)), row));
  }
  collectives.all_gather(parts, tables);
  return tables;
}

}  // namespace

Tensor gather_rows(const std::vector<Tensor>& rows, Device device) {
  if (rows.size() == 1) return rows[0].to(device);
  const std::vector<Device> devices = devices_of(rows);
  const bool one_dtype = std::ranges::count(rows, rows[0].dtype(), &Tensor::dtype) == std::ssize(rows);
  GpuCollectives* collectives = one_dtype ? gpu_collectives(devices) : nullptr;
  if (collectives == nullptr) return parallel::gather(rows, device);

  Tensor table = tables_of(*collectives, rows)[0];
  record_many("gather", {&table, 1}, rows, [collectives, devices](Gradients& grads, const Node& /*node*/) {
    if (creating_graph()) return parallel::scatter(grads[0], devices);
    Gradients copies{as_contiguous(grads[0])};
    for (const Device other : std::span(devices).subspan(1))
      copies.push_back(empty(grads[0].shape(), grads[0].dtype(), other));
    std::vector<Tensor> buffers(copies.size());
    std::ranges::transform(copies, buffers.begin(), flat_view);
    collectives->broadcast(buffers);
    for (std::size_t i = 0; i < copies.size(); ++i) copies[i] = copies[i].narrow(0, static_cast<std::int64_t>(i), 1);
    return copies;
  });
  return differentiable(table).to(device);
}

std::vector<Tensor> all_gather(const std::vector<Tensor>& rows) {
  const std::vector<Device> devices = devices_of(rows);
  GpuCollectives* collectives = gpu_collectives(devices);
  if (collectives == nullptr) return copies_on(parallel::gather(rows, devices[0]), devices);

  std::vector<Tensor> tables = tables_of(*collectives, rows);
  record_many("all_gather", tables, rows, [collectives](Gradients& grads, const Node& node) {
    return sum_over_replicas(*collectives, grads, node);
  });
  return tables;
}

}  // namespace shoal::detail
