// Collectives between several GPUs of one process, driven by one thread. The CUDA plug-in does them by NCCL.
#pragma once

#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "engine/tensor.h"

namespace shoal::detail {

// For one list of two or more distinct GPUs, of which the first is the source. buffers[i] is on GPU i of the list; all
// are 1-D, contiguous, not empty, and of one size and dtype. Any thread may call, several at once too, and meanwhile
// others allocate and launch kernels. A call starts after each GPU's work so far, and the host does not wait for it.
class GpuCollectives {
 public:
  virtual ~GpuCollectives() = default;

  // Copies buffers[0], of any dtype, to the others. Each GPU's later work comes after it, as after a kernel.
  virtual void broadcast(std::span<const Tensor> buffers) = 0;
  // Sums floating buffers into buffers[0], the same way every time, and leaves the others unchanged. The GPUs' later
  // work runs beside it, until the returned function makes them wait. The caller calls that once, on any thread, and
  // holds the buffers until then.
  virtual std::function<void()> reduce(std::span<const Tensor> buffers) = 0;

  // These two take any shapes, and are ordered like broadcast. Each result gets all the parts, in the list's order.
  virtual void all_gather(std::span<const Tensor> parts, std::span<const Tensor> results) = 0;
  // Each result gets the sum of the floating terms.
  virtual void all_reduce(std::span<const Tensor> terms, std::span<const Tensor> results) = 0;
};

// The plug-in sets this when it is opened, if it has NCCL. It is asked once for each list, and what it makes is never
// destroyed. It may decline by giving null; then buckets are copied.
using GpuCollectivesMaker = std::unique_ptr<GpuCollectives> (*)(const std::vector<Device>& gpus);
GpuCollectivesMaker& gpu_collectives_maker();

// What the maker has made for these devices. Null unless they are two or more distinct GPUs, and there is a maker.
GpuCollectives* gpu_collectives(const std::vector<Device>& devices);

}  // namespace shoal::detail
