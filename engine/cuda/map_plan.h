// How an element-wise kernel finds its elements, with indices of 32 bits and no division. The host works it out.
#pragma once

#include <cstddef>
#include <cstdint>

#include "engine/divisor.h"
#include "engine/function_ref.h"
#include "engine/packs.h"
#include "engine/strided.h"

namespace shoal::detail {

// Nested loops, of which 0 is the innermost. One pass through their body is an item, and is a thread's work.
struct ItemLoops {
  static constexpr int max_operands = StridedLoops::max_operands;

  // An item for each element.
  explicit ItemLoops(const StridedLoops& loops);
  // Makes `length` steps of this loop one item. Its start moves by `pitch` of them.
  void group(int loop, int length, int pitch);

  // Sets where the item starts in the first `n` operands, and gives its index in loop 0.
  template <int n>
  SHOAL_ANYWHERE int locate(int item, int (&offsets)[n]) const {
    int outer = item / sizes[0];
    const int innermost = item - outer * sizes[0];
    for (int k = 0; k < n; ++k) offsets[k] = innermost * strides[k][0];
    SHOAL_ROLLED
    for (int loop = 1; loop < rank; ++loop) {
      const int next = outer / sizes[loop], index = outer - next * sizes[loop];
      for (int k = 0; k < n; ++k) offsets[k] += index * strides[k][loop];
      outer = next;
    }
    return innermost;
  }

  template <class T>
  SHOAL_ANYWHERE T* element(int operand, int offset) const {
    return reinterpret_cast<T*>(first[operand]) + offset;
  }

  int items, rank;
  Divisor sizes[Shape::max_size];
  int strides[max_operands][Shape::max_size]{};  // in elements
  std::byte* first[max_operands]{};
};

// An item is up to `length` elements of one row. They are neighbours if each operand then has a pack there, or one
// value for all. Otherwise they are spread over the row, so that neighbouring threads still get neighbouring elements.
struct MapPlan : ItemLoops {
  MapPlan(const StridedLoops& loops, int length);

  int columns;
  int pitch, gap;             // in columns: from item to item, and between the elements of one
  int steps[max_operands]{};  // the gap, in each operand's elements
  bool packed = true;
};

// For a copy whose target lies along loop 0 and whose source lies along loop 1. An item is a square tile.
struct TilePlan : ItemLoops {
  static constexpr int side = 64;
  explicit TilePlan(const StridedLoops& loops);

  int columns, rows;
  int row_step, column_step;  // in the target, and in the source
};

// Whether tiles pay for a copy. If so, this moves the loop that the source lies along to place 1.
bool arrange_for_tiles(StridedLoops& loops);

// Calls `launch` on parts that together are the loops, and whose indices and offsets fit 32 bits. Most are one part.
void for_each_part(const StridedLoops& loops, FunctionRef<void(const StridedLoops&)> launch);

}  // namespace shoal::detail
