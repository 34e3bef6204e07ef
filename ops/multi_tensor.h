// Working on many tensors with few launches. Nothing here records a gradient or marks a change.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "ops/kernels.h"

namespace shoal::detail {

// to[i] = from[i] for tensors of one shape, or zeros where from[i] is undefined. No target may overlap another tensor.
// Any devices, dtypes and strides are right. Pairs that are dense and alike share a launch, and what they take from one
// device to another goes as one copy.
void copy_each(std::span<const Tensor> to, std::span<const Tensor> from);
// The same for to[i] += from[i], where each pair has one floating dtype.
void add_each(std::span<const Tensor> to, std::span<const Tensor> from);

// What one call of a kernel works on. Entries that need other arguments have another key.
struct Launch {
  TensorList list;
  std::int64_t key;
};
using Launches = std::vector<Launch>;

// Adds an entry, unless it is empty, to a launch with the same device, dtype and key. It writes `tensor`, its first;
// entries that write the same memory go to different launches.
void add_entry(Launches& launches, const Tensor& tensor, const TensorList::Entry& entry, std::int64_t key = 0);

}  // namespace shoal::detail
