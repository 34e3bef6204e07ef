// Attention in one kernel for each pass, which never writes the scores out. Nothing here records a gradient.
#pragma once

#include <optional>
#include <vector>

#include "ops/fused_kernels.h"

namespace shoal::detail {

// For [batch, heads, time, width]. Nothing if the device has no such kernel for these tensors. The result's query, key
// and value are copies where the kernel could not read the originals.
std::optional<AttentionPass> fused_attention(const Tensor& query, const Tensor& key, const Tensor& value, double scale,
                                             bool causal, bool for_gradient);

// Those of query, key and value, or none if the device has no kernel for them.
std::vector<Tensor> fused_attention_gradients(const Tensor& grad, const AttentionPass& pass);

}  // namespace shoal::detail
