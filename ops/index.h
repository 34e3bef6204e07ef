// Joining, cutting and picking.
#pragma once

#include <cstdint>
#include <optional>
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

// Templates, so that a program's own functions of these names win.

// What lies beyond an edge: zeros, the mirror image without the edge itself, the edge again, or the other side.
enum class PadMode { zeros, reflect, replicate, circular };
template <class = void>
Tensor pad(const Tensor& x, const Shape& before_after, PadMode mode);
// Up to `chunks` views of one size; the last may be shorter.
template <class = void>
std::vector<Tensor> chunk(const Tensor& x, std::int64_t chunks, int dim = 0);
// Copies side by side, `times` along each dimension. Further entries add dimensions in front.
template <class = void>
Tensor repeat(const Tensor& x, const Shape& times);
// Moves the elements up by `shift`, round the end. With no dimension, as if x were flat.
template <class = void>
Tensor roll(const Tensor& x, std::int64_t shift, std::optional<int> dim = {});
// A view of a diagonal, as the last dimension in place of the two.
template <class = void>
Tensor diagonal(const Tensor& x, std::int64_t offset = 0, int dim1 = 0, int dim2 = 1);
// A matrix from its diagonal, or the diagonal of a matrix.
template <class = void>
Tensor diag(const Tensor& x, std::int64_t offset = 0);

// Has the shape of `index`, which gives each element's place along `dim`. Nothing broadcasts.
template <class = void>
Tensor gather(const Tensor& x, int dim, const Tensor& index);
// A copy of x, with each element of `source` added at the place that gather() would read.
template <class = void>
Tensor scatter_add(const Tensor& x, int dim, const Tensor& index, const Tensor& source);
// The same for whole slices, where index_select() would read.
template <class = void>
Tensor index_add(const Tensor& x, int dim, const Tensor& indices, const Tensor& source);
// The elements where the boolean mask is set, in one dimension. The host waits for a GPU, to learn how many.
template <class = void>
Tensor masked_select(const Tensor& x, const Tensor& mask);
// The row `padding_idx` gets no gradient.
template <class = void>
Tensor embedding(const Tensor& indices, const Tensor& weight, std::optional<std::int64_t> padding_idx);

}  // namespace shoal
