// A decoder-only transformer: causal self-attention, and an output layer tied to the token embedding.
#pragma once

#include <shoal.h>

#include <cmath>
#include <cstdint>
#include <string>
#include <vector>

namespace models {

struct TransformerOptions {
  std::int64_t vocabulary = 256;
  std::int64_t context = 64;  // the most tokens that it sees at once
  std::int64_t width = 128;   // a multiple of heads
  std::int64_t heads = 4;
  std::int64_t layers = 2;
  double dropout = 0;
};

struct CausalAttention : shoal::nn::Module {
  std::int64_t heads;
  shoal::nn::Linear query_key_value, output;
  SHOAL_MODULE(query_key_value, output)

  CausalAttention(std::int64_t width, std::int64_t heads)
      : heads(heads), query_key_value(width, 3 * width), output(width, width) {
    if (heads < 1 || width % heads != 0) {
      throw shoal::Error("attention: the width " + std::to_string(width) + " must be a multiple of the " +
                         std::to_string(heads) + " heads.");
    }
  }

  // x: [batch, time, width].
  shoal::Tensor forward(const shoal::Tensor& x) {
    const std::int64_t time = x.size(1);
    const std::int64_t head_width = x.size(2) / heads;
    // Query, key and value, each [batch, heads, time, head_width].
    const std::vector<shoal::Tensor> parts =
        split(query_key_value(x).reshape({x.size(0), time, 3 * heads, head_width}).transpose(1, 2), heads, 1);
    const shoal::Tensor mixed = shoal::scaled_dot_product_attention(parts[0], parts[1], parts[2], {.causal = true});
    return output(mixed.transpose(1, 2).reshape(x.shape()));
  }
};

struct TransformerBlock : shoal::nn::Module {
  shoal::nn::LayerNorm norm1, norm2;
  CausalAttention attention;
  shoal::nn::Sequential mlp;
  shoal::nn::Dropout dropout;
  SHOAL_MODULE(norm1, attention, norm2, mlp, dropout)

  explicit TransformerBlock(const TransformerOptions& options)
      : norm1(options.width),
        norm2(options.width),
        attention(options.width, options.heads),
        mlp(shoal::nn::Linear(options.width, 4 * options.width), shoal::nn::GELU(),
            shoal::nn::Linear(4 * options.width, options.width)),
        dropout(options.dropout) {}

  shoal::Tensor forward(const shoal::Tensor& input) {
    const shoal::Tensor x = input + dropout(attention.forward(norm1(input)));
    return x + dropout(mlp(norm2(x)));
  }
};

struct Transformer : shoal::nn::Module {
  shoal::nn::Embedding tokens, positions;
  std::vector<TransformerBlock> blocks;
  shoal::nn::LayerNorm norm;
  shoal::nn::Linear head;
  SHOAL_MODULE(tokens, positions, blocks, norm, head)

  explicit Transformer(const TransformerOptions& options)
      : tokens(options.vocabulary, options.width),
        positions(options.context, options.width),
        norm(options.width),
        head(options.width, options.vocabulary, {.bias = false}) {
    for (std::int64_t i = 0; i < options.layers; ++i) blocks.emplace_back(options);
    head.weight = tokens.weight;
    // Embedding's own N(0, 1) would start the tied logits far from uniform.
    for (const shoal::Tensor& table : {tokens.weight, positions.weight}) {
      shoal::nn::init::normal_(table, 0, 1 / std::sqrt(options.width));
    }
  }

  // ids: [batch, time], int64. Gives the logits of each next token: [batch, time, vocabulary].
  shoal::Tensor forward(const shoal::Tensor& ids) {
    shoal::Tensor x = tokens(ids) + positions(shoal::arange(ids.size(1), {.device = ids.device()}));
    for (TransformerBlock& block : blocks) x = block.forward(x);
    return head(norm(x));
  }
};

}  // namespace models
