// The kernels of attention, recurrence, resizing and group_norm. See kernels.h.
#pragma once

#include <cstdint>

namespace shoal::detail {

enum class Cell : char { lstm, gru };

// One term of a weighted sum of places along a dimension.
struct Tap {
  std::int64_t target, source;
  double weight;
};

}  // namespace shoal::detail

// clang-format off
#define SHOAL_LAYER_KERNELS(KERNEL)                                                                                    \
  /* In place: the softmax of scores * scale under the mask, or zeros where no key is left. `scores` has five */       \
  /* dimensions and ends in [queries, keys]; `mask` has that shape and any strides, or is undefined. Query i sees */   \
  /* at most the first `visible` + i keys. */                                                                          \
  KERNEL(attention_weights(In scores, In mask, double scale, std::int64_t visible))                                    \
  /* One time step, of [batch, ...] tensors. The two `from_` are the gates' linear terms. `memory` is an LSTM's c, */  \
  /* and a GRU's h again; `before` is the last step's. `gates` is [batch, 4 * hidden], and is for the gradient. */     \
  KERNEL(cell(Cell cell, In h, In memory, In gates, In from_input, In from_hidden, In before))                         \
  /* h's gradient is grad + later. `carried` is the gradient of `memory`, and becomes that of `before`. */             \
  /* An LSTM's two terms have one gradient, so it does not write `to_hidden`. */                                       \
  KERNEL(cell_grad(Cell cell, In to_input, In to_hidden, In carried, In grad, In later, In gates, In memory,           \
                   In before))                                                                                         \
  /* Both are dense, and `extent` is x's in memory. Place i is the sum of the Taps from starts[i] to starts[i + 1]. */ \
  KERNEL(resample(In out, In x, In starts, In taps, Extent extent))                                                    \
  /* x is [N, C, S] and not empty; it and those like it are row-major, or all have the channels innermost. */          \
  /* `stats` is [2, N, C]: the mean of each channel's group, and one over its deviation. `sums` is float64 of that */  \
  /* shape: each channel's sum of grad, and of grad * normalized x. group_norm_grad may be given no `out`. */          \
  /* x and those like it may be bfloat16, and the rest is then float32. */                                             \
  KERNEL(group_norm(In out, In stats, In x, In weight, In bias, std::int64_t groups, double eps))                      \
  KERNEL(group_norm_grad(In out, In sums, In grad, In stats, In x, In weight, std::int64_t groups))
// clang-format on
