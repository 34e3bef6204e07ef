// Attention.
#pragma once

#include <optional>

#include "../engine/tensor.h"

namespace shoal {

struct AttentionOptions {
  Tensor mask{};  // boolean (true takes part), or added to the scores
  bool causal = false;
  double dropout = 0;
  std::optional<double> scale{};  // 1 / sqrt(width), unless given
};

// For [batch, heads, time, width]. Key and value may have fewer heads. Memory is linear in time.
template <class = void>
Tensor scaled_dot_product_attention(const Tensor& query, const Tensor& key, const Tensor& value,
                                    AttentionOptions options = {});

}  // namespace shoal
