// The layers of a transformer, with PyTorch's defaults, initial weights and state-dict names.
#pragma once

#include <cstdint>

#include "layers.h"

namespace shoal::nn {

struct MultiheadAttentionOptions {
  double dropout = 0;
  bool bias = true;
  bool batch_first = false;  // [batch, time, features] instead of [time, batch, features]
};

// What a query may not look at. A mask is added to the scores, or is boolean, where true is left out: as in PyTorch,
// that is the opposite of scaled_dot_product_attention's.
struct AttentionMasks {
  Tensor attn_mask{};         // [queries, keys] or [batch * heads, queries, keys]
  Tensor key_padding_mask{};  // [batch, keys]
  bool is_causal = false;     // needs no mask
};

// The inputs may also be one sequence, [time, features].
struct MultiheadAttention : Module {
  MultiheadAttention(std::int64_t embed_dim, std::int64_t num_heads, MultiheadAttentionOptions options = {});
  Parameter in_proj_weight, in_proj_bias;
  Linear out_proj;
  SHOAL_MODULE(in_proj_weight, in_proj_bias, out_proj)

  Tensor forward(const Tensor& query, const Tensor& key, const Tensor& value, const AttentionMasks& masks = {});
  Tensor operator()(const Tensor& query, const Tensor& key, const Tensor& value, const AttentionMasks& masks = {}) {
    return forward(query, key, value, masks);
  }
  // How much each query attends to each key, before dropout: [batch, heads, queries, keys].
  Tensor weights(const Tensor& query, const Tensor& key, const AttentionMasks& masks = {});

 private:
  std::int64_t heads_;
  MultiheadAttentionOptions options_;
};

enum class Activation { relu, gelu };

struct TransformerEncoderLayerOptions {
  std::int64_t dim_feedforward = 2048;
  double dropout = 0.1;
  Activation activation = Activation::relu;
  double layer_norm_eps = 1e-5;
  bool batch_first = false;
  bool norm_first = false;
  bool bias = true;
};

// Self-attention and then two Linear layers, each part with a residual connection and a LayerNorm.
struct TransformerEncoderLayer : Module {
  TransformerEncoderLayer(std::int64_t d_model, std::int64_t nhead, TransformerEncoderLayerOptions options = {});
  MultiheadAttention self_attn;
  Linear linear1, linear2;
  LayerNorm norm1, norm2;
  SHOAL_MODULE(self_attn, linear1, linear2, norm1, norm2)

  Tensor forward(const Tensor& x, const AttentionMasks& masks = {});
  Tensor operator()(const Tensor& x, const AttentionMasks& masks = {}) { return forward(x, masks); }

 private:
  TransformerEncoderLayerOptions options_;
};

}  // namespace shoal::nn
