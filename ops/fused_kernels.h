// Kernels that do the work of several others in one launch. Only GPUs have them, so an op that calls one also has a way
// without. The rules of kernels.h hold.
#pragma once

#include <span>

#include "ops/kernels.h"

namespace shoal::detail {

// What attention's gradient needs of its forward pass. `stats` is float32, row-major and [batch, heads, time, 1]; it is
// undefined if there will be no gradient. The others are bfloat16 and [batch, heads, time, width], and not empty. Each
// of their rows is dense and starts at a multiple of 16 bytes.
struct AttentionPass {
  Tensor query, key, value, out, stats;
  float scale;
  bool causal;
};

class FusedKernels {
 public:
  using In = Kernels::In;
  virtual ~FusedKernels() = default;

  // Up to three dense float32 tensors to bfloat16, in their order in memory. The rest of a longer target gets zeros.
  virtual void round_each(std::span<const Tensor> to, std::span<const Tensor> from) const = 0;

  // check_indices, cross_entropy and total_loss, for a table so small that their launches would cost more than their
  // work. False, and nothing is done, for any other.
  virtual bool small_cross_entropy(In total, In count, In stats, In logits, In classes, std::int64_t ignored,
                                   const char* out_of_range) const = 0;

  // These two are false, and write nothing, if there is no kernel for the shapes. `grad` lies as `pass.out` does.
  virtual bool attention(const AttentionPass& pass) const = 0;
  virtual bool attention_grad(In query_grad, In key_grad, In value_grad, In grad, const AttentionPass& pass) const = 0;
};

}  // namespace shoal::detail
