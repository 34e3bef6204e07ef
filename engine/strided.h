// Reduces a walk over several tensors of one shape to the fewest nested loops. Every kind of device uses it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <initializer_list>

#include "engine/tensor.h"

namespace shoal::detail {

// Plain arrays, so that a GPU kernel can take it by value. Loop 0 is the innermost, and there is at least one.
struct StridedLoops {
  static constexpr int max_operands = 4;

  // The order of the loops follows the first operand in memory.
  explicit StridedLoops(std::initializer_list<const Tensor*> tensors);

  int operands = 0;
  int rank = 0;
  std::int64_t numel = 0;
  std::int64_t sizes[Shape::max_size];
  std::int64_t strides[max_operands][Shape::max_size];  // in bytes
  std::int64_t widths[max_operands];                    // of an element, in bytes
  std::byte* first[max_operands];
};

}  // namespace shoal::detail
