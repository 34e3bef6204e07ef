// One pass of attention as a cuDNN graph. cudnn_frontend.cpp implements this, and so do the tests' stand-ins. It
// includes nothing of shoal's, since that file takes a minute to compile.
#pragma once

#include <cudnn.h>

#include <array>
#include <compare>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <span>
#include <string>
#include <vector>

namespace shoal::detail {

struct AttentionProblem {
  // Inference has the first four, the forward pass of training five, and the backward pass all.
  enum Role : std::uint8_t { query, key, value, output, stats, output_grad, query_grad, key_grad, value_grad };

  // [batch, heads, time, width] in bfloat16. The last stride is 1, and the other strides and the address are multiples
  // of 16 bytes. `stats` is float32, row-major and of width 1: the logarithm of each query's sum of exponentials.
  struct Operand {
    std::array<std::int64_t, 4> sizes, strides;
    auto operator<=>(const Operand&) const = default;
  };

  std::vector<Operand> operands;  // by Role
  float scale;
  bool causal;         // query i sees the first i + 1 keys
  bool deterministic;  // otherwise the backward pass adds with atomics

  bool is_backward() const { return operands.size() > output_grad; }
  auto operator<=>(const AttentionProblem&) const = default;
};

struct AttentionGraph {
  std::string refusal{};  // why cuDNN has no kernel for the problem; empty if it has
  std::size_t workspace = 0;
  // Queues the pass on the handle's stream. `data` is by Role. The result is what went wrong, or empty.
  std::function<std::string(std::span<void* const> data, void* workspace)> run{};
};

// Slow, since cuDNN compiles a kernel. The handle's GPU must be current.
AttentionGraph build_attention_graph(cudnnHandle_t handle, const AttentionProblem& problem);

// The refusal that a GPU of this compute capability (90 for sm_90) would get. It needs no GPU, only cuDNN's JSON
// description of one.
std::string attention_refusal(const AttentionProblem& problem, int capability, const std::string& device_json);

}  // namespace shoal::detail
