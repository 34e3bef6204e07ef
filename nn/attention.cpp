#include "nn/attention.h"

#include <cmath>

#include "engine/autograd/formula.h"
#include "nn/init.h"
#include "ops/attention.h"
#include "ops/create.h"
#include "ops/index.h"
#include "ops/matmul.h"
#include "ops/normalize.h"
#include "ops/op.h"

namespace shoal::nn {

using namespace detail;

namespace {

std::int64_t checked_width(std::int64_t embed_dim, std::int64_t heads, double dropout) {
  require(heads > 0 && embed_dim > 0 && embed_dim % heads == 0,
          "MultiheadAttention: the {} features must be a positive multiple of the {} heads.", embed_dim, heads);
  require(dropout >= 0 && dropout <= 1, "MultiheadAttention: the dropout is {}, but must be from 0 to 1.", dropout);
  return embed_dim;
}

// Query, key and value as [batch, heads, time, width].
std::vector<Tensor> project(const Op& op, const MultiheadAttention& layer, const std::vector<Tensor>& inputs,
                            std::int64_t heads, bool batch_first) {
  const Tensor &weight = layer.in_proj_weight, &bias = layer.in_proj_bias, &query = inputs[0];
  const std::int64_t features = weight.size(1);
  const int batch_dim = batch_first ? 0 : 1;
  for (const Tensor& x : inputs) {
    op.require(x.defined(), "the key or the value is undefined. For self-attention, give the input three times.");
    op.require_floating({x, weight});
    op.require((x.dim() == 2 || x.dim() == 3) && x.dim() == query.dim() && x.size(-1) == features &&
                   (x.dim() == 2 || x.size(batch_dim) == query.size(batch_dim)),
               "the query has shape {} and an input {}, but each must be [{}, {}], with one batch.", query.shape(),
               x.shape(), batch_first ? "batch, time" : "time, batch", features);
  }
  op.require(inputs[1].shape() == inputs[2].shape(), "the key {} and the value {} must have one shape.",
             inputs[1].shape(), inputs[2].shape());

  const auto is_query = [&](const Tensor& x) { return Access::pointer(x) == Access::pointer(query); };
  std::vector<Tensor> parts;
  if (std::ranges::all_of(inputs, is_query)) parts = split(linear(query, weight, bias), features, -1);  // one product
  for (auto i = std::ssize(parts); i < 3; ++i) {
    const auto third = [&](const Tensor& x) { return x.defined() ? x.narrow(0, i * features, features) : x; };
    parts.push_back(linear(inputs[i], third(weight), third(bias)));
  }
  mark_if_across_rows(parts[1], inputs[1], batch_first && query.dim() != 2 ? 1 : 0,
                      "attention along the batch (set .batch_first, or the strategy's .dim)");
  for (Tensor& part : parts) {
    if (part.dim() == 2) part = part.unsqueeze(batch_dim);
    part =
        part.reshape({part.size(0), part.size(1), heads, features / heads}).permute({batch_dim, 2, 1 - batch_dim, 3});
  }
  return parts;
}

// The two masks as one for scaled_dot_product_attention.
Tensor joined_mask(const Op& op, const AttentionMasks& masks, const Tensor& q, const Tensor& k, bool batched) {
  const std::int64_t batch = q.size(0), heads = q.size(1), queries = q.size(2), keys = k.size(2);
  std::vector<Tensor> given;
  if (const Tensor& mask = masks.attn_mask; mask.defined()) {
    const Shape shared{queries, keys}, each{batch * heads, queries, keys};
    op.require(mask.shape() == shared || mask.shape() == each, "attn_mask has shape {}, but must be {} or {}.",
               mask.shape(), shared, each);
    given.push_back(mask.dim() == 2 ? mask : mask.reshape({batch, heads, queries, keys}));
  }
  if (const Tensor& mask = masks.key_padding_mask; mask.defined()) {
    const Shape wanted = batched ? Shape{batch, keys} : Shape{keys};
    op.require(mask.shape() == wanted, "key_padding_mask has shape {}, but must be {}.", mask.shape(), wanted);
    given.push_back(mask.reshape({batch, 1, 1, keys}));
  }
  for (const Tensor& mask : given) {
    op.require(mask.dtype() == DType::boolean || is_floating(mask.dtype()),
               "a mask is {}, but must be boolean or floating. Write mask != 0.", mask.dtype());
  }
  if (given.empty()) return {};
  if (given.size() == 1) return is_floating(given[0].dtype()) ? given[0] : ~given[0];
  const auto added = [&](const Tensor& mask) {
    if (is_floating(mask.dtype())) return mask;
    return masked_fill(filled(mask.shape(), 0, q.dtype(), q.device()), mask, -INFINITY);
  };
  return added(given[0]) + added(given[1]);
}

}  // namespace

MultiheadAttention::MultiheadAttention(std::int64_t embed_dim, std::int64_t num_heads,
                                       MultiheadAttentionOptions options)
    : in_proj_weight(zeros({3 * checked_width(embed_dim, num_heads, options.dropout), embed_dim})),
      in_proj_bias(options.bias ? Parameter(zeros({3 * embed_dim})) : Parameter()),
      out_proj(embed_dim, embed_dim, {.bias = options.bias}),
      heads_(num_heads),
      options_(options) {
  init::xavier_uniform_(in_proj_weight);
  if (options.bias) init::constant_(out_proj.bias, 0);
}

Tensor MultiheadAttention::forward(const Tensor& query, const Tensor& key, const Tensor& value,
                                   const AttentionMasks& masks) {
  const Op op("MultiheadAttention", query, key, value, in_proj_weight, masks.attn_mask, masks.key_padding_mask);
  const std::vector<Tensor> qkv = project(op, *this, {query, key, value}, heads_, options_.batch_first);
  const Tensor out = scaled_dot_product_attention(qkv[0], qkv[1], qkv[2],
                                                  {.mask = joined_mask(op, masks, qkv[0], qkv[1], query.dim() == 3),
                                                   .causal = masks.is_causal,
                                                   .dropout = training() ? options_.dropout : 0});
  return out_proj(out.permute(options_.batch_first ? Shape{0, 2, 1, 3} : Shape{2, 0, 1, 3}).reshape(query.shape()));
}

Tensor MultiheadAttention::weights(const Tensor& query, const Tensor& key, const AttentionMasks& masks) {
  const Op op("MultiheadAttention", query, key, in_proj_weight, masks.attn_mask, masks.key_padding_mask);
  const std::vector<Tensor> qkv = project(op, *this, {query, key, key}, heads_, options_.batch_first);
  const Tensor &q = qkv[0], &k = qkv[1];
  // Attending to the rows of the identity gives the weights themselves.
  const Tensor positions = arange(k.size(2), {.device = k.device()});
  const Tensor identity = (positions == positions.unsqueeze(1)).to(k.dtype()).expand({heads_, k.size(2), k.size(2)});
  const Tensor out = scaled_dot_product_attention(
      q, k, identity, {.mask = joined_mask(op, masks, q, k, query.dim() == 3), .causal = masks.is_causal});
  return query.dim() == 3 ? out : out.squeeze(0);
}

TransformerEncoderLayer::TransformerEncoderLayer(std::int64_t d_model, std::int64_t nhead,
                                                 TransformerEncoderLayerOptions options)
    : self_attn(d_model, nhead, {.dropout = options.dropout, .bias = options.bias, .batch_first = options.batch_first}),
      linear1(d_model, options.dim_feedforward, {.bias = options.bias}),
      linear2(options.dim_feedforward, d_model, {.bias = options.bias}),
      norm1(d_model, {.eps = options.layer_norm_eps}),
      norm2(d_model, {.eps = options.layer_norm_eps}),
      options_(options) {
  if (!options.bias) norm1.bias = norm2.bias = Parameter();
}

Tensor TransformerEncoderLayer::forward(const Tensor& x, const AttentionMasks& masks) {
  const auto dropped = [&](const Tensor& y) { return dropout(y, options_.dropout, training()); };
  const auto attend = [&](const Tensor& y) { return dropped(self_attn(y, y, y, masks)); };
  const auto feed_forward = [&](const Tensor& y) {
    return dropped(linear2(dropped(options_.activation == Activation::relu ? relu(linear1(y)) : gelu(linear1(y)))));
  };
  if (options_.norm_first) {
    const Tensor y = x + attend(norm1(x));
    return y + feed_forward(norm2(y));
  }
  const Tensor y = norm1(x + attend(x));
  return norm2(y + feed_forward(y));
}

}  // namespace shoal::nn
