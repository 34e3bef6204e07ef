// Views of a part of a tensor. The gradient is added to that part alone, so many slices cost no more than one whole.
#include <algorithm>

#include "engine/autograd/formula.h"
#include "engine/autograd/padding.h"
#include "ops/index.h"
#include "ops/op.h"

namespace shoal {

using namespace detail;

namespace {

template <class Part>
Tensor part_of(const char* name, const Tensor& x, Part part);

// Zeros of this shape, with `values` in the part. It and part_of() are each other's gradient.
template <class Part>
Tensor placed(const char* name, const Tensor& values, const Shape& shape, Part part) {
  const Tensor out = filled(shape, 0, values.dtype(), values.device());
  copy_into(part(out), values);
  return differentiable(
      record(name, out, {values}, [name, part](const Tensor& grad) { return Gradients{part_of(name, grad, part)}; }));
}

// part(x) is a view outside the graph, in which no element comes twice.
template <class Part>
Tensor part_of(const char* name, const Tensor& x, Part part) {
  return differentiable(record(name, part(x), {x}, [name, part](const Tensor& grad, const Node& node) {
    if (creating_graph()) return Gradients{placed(name, grad, node.slot_of(0).shape, part)};
    add_to_input(node, 0, [&](const Tensor& sum) { add_into(part(sum), grad); });
    return Gradients(1);
  }));
}

Tensor stepped(const char* name, const Tensor& x, int dim, std::int64_t first, std::int64_t length, std::int64_t step) {
  const Tensor out = part_of(name, x, [=](const Tensor& whole) {
    const Shape& steps = strides(whole);
    return view(whole, with_size(whole.shape(), dim, length), with_size(steps, dim, steps[dim] * step),
                first * steps[dim]);
  });
  // Every second row is the same choice on a shard as on the whole batch, if all shards have an even number.
  if (step == 1 || (impl(x).batch.is_cut && x.size(dim) % step != 0)) pick_rows(out, x, dim, first);
  if (length == 1) pick_step(out, x, dim, first);
  return linear_in(out, x, [=](const Tensor& terms) { return stepped(name, terms, dim, first, length, step); });
}

// `rows` and `columns` are two different dimensions, counted from the start.
auto diagonal_part(std::int64_t offset, int rows, int columns) {
  return [=](const Tensor& whole) {
    const Shape &sizes = whole.shape(), &steps = strides(whole);
    const std::int64_t row = -std::clamp<std::int64_t>(offset, -sizes[rows], 0),
                       column = std::clamp<std::int64_t>(offset, 0, sizes[columns]);
    const auto joined = [&](const Shape& list, std::int64_t last) {
      Shape rest = without_dim(without_dim(list, std::max(rows, columns)), std::min(rows, columns));
      rest.push_back(last);
      return rest;
    };
    return view(whole, joined(sizes, std::min(sizes[rows] - row, sizes[columns] - column)),
                joined(steps, steps[rows] + steps[columns]), row * steps[rows] + column * steps[columns]);
  };
}

}  // namespace

Tensor Tensor::narrow(int dim, std::int64_t start, std::int64_t length) const {
  const int d = wrap_dim("narrow", dim, shape());
  const std::int64_t first = start < 0 ? start + size(d) : start;
  require(first >= 0 && length >= 0 && length <= size(d) - first,
          "narrow: {} elements from {} do not fit in dimension {} of {}.", length, start, dim, shape());
  return stepped("narrow", *this, d, first, length, 1);
}

Tensor Tensor::operator[](std::int64_t row) const {
  require(dim() > 0 && row >= -size(0) && row < size(0), "operator[]: a tensor of shape {} has no row {}.", shape(),
          row);
  return narrow(0, row, 1).squeeze(0);
}

Tensor Tensor::slice(int dim, std::int64_t start, std::int64_t end, std::int64_t step) const {
  const int d = wrap_dim("slice", dim, shape());
  require(step > 0, "slice: the step is {}, but must be at least 1. flip() reverses a dimension.", step);
  const auto clipped = [&](std::int64_t at) {
    return std::clamp<std::int64_t>(at < 0 ? at + size(d) : at, 0, size(d));
  };
  const std::int64_t span = clipped(end) - clipped(start), length = span > 0 ? (span - 1) / step + 1 : 0;
  return stepped("slice", *this, d, clipped(start), length, length > 1 ? step : 1);
}

template <class>
Tensor diagonal(const Tensor& x, std::int64_t offset, int dim1, int dim2) {
  const int rows = wrap_dim("diagonal", dim1, x.shape()), columns = wrap_dim("diagonal", dim2, x.shape());
  require(rows != columns, "diagonal: {} and {} are one dimension of {}.", dim1, dim2, x.shape());
  Tensor out = part_of("diagonal", x, diagonal_part(offset, rows, columns));
  const int batch = impl(x).batch.dim();
  if (batch == rows || batch == columns) {
    move_batch(out, out.dim() - 1);
    if (x.size(rows) != x.size(columns)) mark_nonlinear(out, "a diagonal across the rows");
  } else if (batch >= 0) {
    move_batch(out, batch - (batch > rows ? 1 : 0) - (batch > columns ? 1 : 0));
  }
  return out;
}

template <class>
Tensor diag(const Tensor& x, std::int64_t offset) {
  require(x.dim() == 1 || x.dim() == 2, "diag: the tensor {} must be a vector or a matrix.", x.shape());
  if (x.dim() == 2) return diagonal(x, offset).clone();
  require(offset > -INT32_MAX && offset < INT32_MAX, "diag: the offset {} is beyond any matrix.", offset);
  const std::int64_t side = x.size(0) + std::abs(offset);
  return placed("diag", x, {side, side}, diagonal_part(offset, 0, 1));
}

SHOAL_INSTANTIATE(diagonal)
SHOAL_INSTANTIATE(diag)

}  // namespace shoal
