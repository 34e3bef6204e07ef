// Values whose origin shoal cannot follow: a number that has been through item(), and a tensor that entered no wrapper.
// Either may be a constant, or may come from this shard's rows alone. A constant is the same on every shard. So where
// such a value meets the rows it is hashed, and the shards compare the hashes along with their counts.
#pragma once

#include "engine/tensor_impl.h"

namespace shoal::detail {

// Whether a factor that equals a shard's rows is likely to stand for them. Constants are small or round.
inline bool is_unlike_a_constant(std::int64_t rows) { return rows > 5 && rows % 5 != 0; }

// The program has read `value` from this tensor of one element.
void note_read(const Tensor& tensor, double value);
// An op combines the elements of `x` with this number. With no `x`, the number becomes a tensor.
void note_number(double number, const Tensor& x = {});
// `x` is about to be divided by this number, which warns if that is a sum of gradients over the rank's own rows.
void note_divisor(double number, const Tensor& x);
// The same, if `x` is about to be multiplied by one over those rows.
void note_factor(double number, const Tensor& x);
// Random numbers are about to be drawn, one for each element of `like`, or of this shape.
void note_noise(const Tensor& like);
void note_noise(const Shape& shape);
// These numbers have been drawn. Before a forward pass they are data, and after its start they may pick rows.
void note_drawn(const Tensor& numbers);

// Of the tensor's first elements; never 0. It waits for a GPU.
std::uint64_t hash_of_sample(const Tensor& tensor);
// Whether a tensor that no strategy has seen may have a shard's rows along `dim`.
bool may_hold_rows(const Tensor& tensor, int dim, std::int64_t rows);
// `out` comes from a shard and from `other`, in a way that pairs rows if `other` has the shard's along `dim`.
void note_if_rows(const Tensor& out, const Tensor& other, int dim);

}  // namespace shoal::detail
