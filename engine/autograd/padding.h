// A program that pads or trims to its shard's longest row has less padding than on one device. That is harmless until
// an op sees the padding. Such an op leaves its length on the result, and the shards compare those.
#pragma once

#include <bitset>

#include "engine/tensor_impl.h"

namespace shoal::detail {

// `largest` is the largest of these, which may be the lengths of a shard's rows.
void note_lengths(const Tensor& lengths, const Tensor& largest);

// What an op leaves that runs along `dims` of x: nothing, unless one of them is as long as the longest row that the
// program has read with item(). All ops but a sum or a mean must also know that x has shorter rows.
Padding padding_along(const Tensor& x, std::bitset<Shape::max_size> dims, Padding::Use use);
inline Padding padding_along(const Tensor& x, int dim, Padding::Use use) {
  return padding_along(x, std::bitset<Shape::max_size>().set(dim), use);
}
// Whether an op may read x to see if its padding is masked. A GPU is waited for in few of the steps.
bool may_look_at(const Tensor& x);
// padding_along(), unless x may be masked: its first or last element along `dim` is at most `floor` somewhere.
Padding unmasked_padding(const Tensor& x, int dim, double floor, Padding::Use use);

inline void mark_padding(const Tensor& out, Padding padding) {
  Padding& own = impl(out).batch.padding;
  own = std::max(own, padding);
}
// `out` is a / b, which may take the padding out again; and x over a number, which may be the length.
void divide_padding(const Tensor& out, const Tensor& a, const Tensor& b);
void divide_by_length(const Tensor& out, double number);
// `out` is the one step of x at `place` along `dim`. The last, of a recurrence's outputs, has seen the padding.
void pick_step(const Tensor& out, const Tensor& x, int dim, std::int64_t place);

}  // namespace shoal::detail
