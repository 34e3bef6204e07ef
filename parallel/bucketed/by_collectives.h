// A bucket between distinct GPUs: one broadcast out, and one reduce back that runs beside the rest of backward.
#pragma once

#include <cstddef>
#include <optional>
#include <span>
#include <vector>

#include "parallel/bucketed/gpu_collectives.h"

namespace shoal::detail {

// The GPUs that take part. Rank 0 is the source, which need not have a replica.
struct GpuRanks {
  GpuCollectives* collectives;
  std::vector<Device> devices;
  std::vector<std::optional<std::size_t>> replicas;
};

// None where there are no collectives between the source and the replicas' devices.
std::optional<GpuRanks> gpu_ranks(Device source, const std::vector<Device>& devices);

// Collects buckets and broadcasts them. Nothing can run beside that, so small ones go together, whatever their dtypes.
class Broadcast {
 public:
  explicit Broadcast(std::size_t most_bytes) : most_bytes_(most_bytes) {}
  // `copies` has each replica's in turn. Those that are not on the source are filled in by the next send().
  void add(const GpuRanks& ranks, std::span<const Tensor> originals, std::span<const Tensor> copies);
  void send();

 private:
  std::size_t most_bytes_, bytes_ = 0;
  GpuCollectives* collectives_ = nullptr;
  std::vector<std::vector<Tensor>> tensors_;  // by rank
};

// Makes each original's gradient the sum of its copies'.
void record_reduce(const GpuRanks& ranks, std::span<const Tensor> originals, std::span<const Tensor> copies);

}  // namespace shoal::detail
