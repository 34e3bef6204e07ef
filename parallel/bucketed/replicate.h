// DataParallel's replicate step, with the module's tensors travelling in buckets. parallel/replicate.cpp is the plain
// step that does the same, a tensor at a time.
#pragma once

#include <cstddef>
#include <vector>

#include "parallel/steps.h"

namespace shoal::detail {

// place_replicas_in_buckets(), but a bucket is full at `bucket_bytes`. 0 chooses by the size of the module.
void place_replicas_in_buckets_of(std::size_t bucket_bytes, const nn::Module& module,
                                  const std::vector<nn::Module*>& copies, const std::vector<Device>& devices);

}  // namespace shoal::detail
