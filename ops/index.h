// Joining, cutting and picking.
#pragma once

#include <cstdint>
#include <vector>

#include "../engine/tensor.h"

namespace shoal {

// Joins along a dimension that they have, or along a new one.
Tensor cat(const std::vector<Tensor>& tensors, int dim = 0);
Tensor stack(const std::vector<Tensor>& tensors, int dim = 0);
// Views of `size` each; the last may be shorter.
std::vector<Tensor> split(const Tensor& x, std::int64_t size, int dim = 0);
// `before_after` has two amounts per dimension, the last dimension first. A negative one crops.
Tensor pad(const Tensor& x, const Shape& before_after, double value = 0);
// A copy with one dimension reversed.
Tensor flip(const Tensor& x, int dim);
// The slices that the 1-D int64 `indices` name.
Tensor index_select(const Tensor& x, int dim, const Tensor& indices);
// One element along `dim` for each of `indices`, which has x's rank and broadcasts with it elsewhere.
Tensor take_along_dim(const Tensor& x, const Tensor& indices, int dim);
// The rows of `weight` that `indices`, of any shape, name.
Tensor embedding(const Tensor& indices, const Tensor& weight);

}  // namespace shoal
