#include "ops/index.h"

#include <algorithm>

#include "engine/autograd/formula.h"
#include "ops/create.h"
#include "ops/math.h"
#include "ops/op.h"

namespace shoal {

using namespace detail;

namespace {

// Uninitialized, and NHWC if `like` is: a joined or padded image then reaches the next convolution with no reorder.
Tensor empty_lying_as(const Tensor& like, const Shape& shape) {
  const bool nhwc = like.dim() == 4 && !is_contiguous(like) && has_strides(like, channels_last(like.shape()));
  return empty(shape, nhwc ? channels_last(shape) : row_major(shape), like.dtype(), like.device());
}

// Where the batch is after a cat() along the first dimension. Outside a strategy's call, the parts are those of
// several.
void follow_rows(BatchMark& batch, const std::vector<Tensor>& parts) {
  const bool one_shard = task_context().scope != nullptr;
  const auto has = [](std::int64_t rows) { return [=](const Tensor& part) { return part.size(0) == rows; }; };
  if (batch.place == BatchMark::row && (parts[0].dim() > 1 || std::ranges::all_of(parts, has(1))) &&
      (batch.rows == std::ssize(parts) || (batch.rows == 1 && !one_shard))) {
    batch = {BatchMark::first, std::ssize(parts)};  // the end of a loop over the rows
  } else if (batch.place == BatchMark::first && !one_shard) {
    batch.rows = 0;
    for (const Tensor& part : parts) batch.rows += impl(part).batch.rows;
  } else if (batch.place == BatchMark::first && parts.size() > 1 && std::ranges::all_of(parts, has(batch.rows))) {
    batch.place = BatchMark::inner;  // all rows, and then all rows again
  }
}

// Converted to int64, a mask would pick slices 0 and 1.
void refuse_mask(const Op& op, const Tensor& indices) {
  op.require(indices.dtype() != DType::boolean,
             "the indices are a boolean mask, but must be int64 positions. List the positions at which "
             "mask.to_vector<bool>() is set, or keep the shape and write masked_fill(x, ~mask, 0).");
}

// Picks from a table with any strides, by the place of each element in memory.
void pick_by_places(const Op& op, const Tensor& out, const Tensor& table, int dim, const Tensor& indices, bool each) {
  const Shape single(std::vector<std::int64_t>(table.shape().size(), 1));
  const auto along = [&](int axis, const Tensor& list) { return list.reshape(with_size(single, axis, list.numel())); };
  Tensor places = (each ? indices : along(dim, indices)) * strides(table)[dim];
  std::int64_t last = 0;
  for (int axis = 0; axis < table.dim(); ++axis) {
    const std::int64_t size = table.size(axis), stride = strides(table)[axis];
    if (axis != dim) places = places + along(axis, arange(size, {.device = table.device()})) * stride;
    last += (size - 1) * stride;
  }
  op->pick(out, view(table, {last + 1}, {1}), as_contiguous(places), {1, last + 1, 1}, false);
}

// `message` formats a bad index and the limit.
Tensor pick(const Op& op, const Tensor& x, int dim, const Tensor& indices, const Shape& shape, bool each,
            const char* message) {
  op.require(indices.dtype() == DType::int64,
             "the indices are {}, but must be int64. Convert them with to(DType::int64).", indices.dtype());
  const Extent extent = extent_around(x.shape(), dim);
  const Tensor list = as_contiguous(indices);
  op->check_indices(list, extent.length, extent.length == 0 ? INT64_MIN : 0, message);
  const Tensor out = empty(shape, x);
  if (!is_contiguous(x) && out.numel() < x.numel() / 16) {  // copying a data set for each batch would be quadratic
    pick_by_places(op, out, x, dim, list.detach(), each);
  } else {
    op->pick(out, as_contiguous(x), list, extent, each);
  }
  return op.record(out, {x, indices}, [list = saved_for(x, list), extent, each](const Tensor& grad, const Node& node) {
    add_to_input(node, 0, [&](const Tensor& sum) {
      const Tensor table = as_contiguous(sum);
      kernels(grad.device()).pick_grad(table, as_contiguous(grad), *list, extent, each);
      if (!is_contiguous(sum)) copy_into(sum, table);
    });
    return Gradients(2);
  });
}

}  // namespace

Tensor cat(const std::vector<Tensor>& tensors, int dim) {
  require(!tensors.empty(), "cat: the list of tensors is empty.");
  const Op op("cat", tensors[0]);
  // As in PyTorch, a tensor of shape [0] joins any other: a result can start as zeros({0}) and grow.
  const auto has_shape = [](const Tensor& part) { return part.shape() != Shape{0}; };
  const auto model = std::ranges::find_if(tensors, has_shape);
  const Tensor& first = model == tensors.end() ? tensors[0] : *model;
  const int d = op.dim(model == tensors.end() ? 0 : dim, first);
  std::vector<Tensor> parts;
  Tensor widest = first;
  std::vector<std::int64_t> starts{0};
  const Shape none = with_size(first.shape(), d, 0);
  for (const Tensor& given : tensors) {
    const Tensor& part = parts.emplace_back(has_shape(given) ? given : given.reshape(none));
    op.same_device(part);
    op.require(part.dim() == first.dim() && with_size(part.shape(), d, 0) == none,
               "tensor {} has shape {} and tensor {} has {}, but they may differ only in dimension {}.",
               starts.size() - 1, part.shape(), &first - tensors.data(), first.shape(), dim);
    if (promote(widest, part) != widest.dtype()) widest = part;
    starts.push_back(starts.back() + part.size(d));
  }
  const Shape shape = with_size(widest.shape(), d, starts.back());
  Tensor out = empty_lying_as(widest, shape);
  for (std::size_t i = 0; i < parts.size(); ++i) {
    parts[i] = parts[i].to(out.dtype());
    copy_into(out.narrow(d, starts[i], parts[i].size(d)), parts[i]);
  }
  record_many("cat", {&out, 1}, parts, [starts, d](Gradients& grads, const Node& /*node*/) {
    Gradients pieces;
    for (std::size_t i = 1; i < starts.size(); ++i)
      pieces.push_back(grads[0].narrow(d, starts[i - 1], starts[i] - starts[i - 1]));
    return pieces;
  });
  if (d == 0) follow_rows(impl(out).batch, parts);
  return linear_in(out, parts, [d](const std::vector<Tensor>& x) { return cat(x, d); });
}

Tensor stack(const std::vector<Tensor>& tensors, int dim) {
  require(!tensors.empty(), "stack: the list of tensors is empty.");
  std::vector<Tensor> parts;
  for (const Tensor& part : tensors) {
    require(part.shape() == tensors[0].shape(), "stack: tensor {} has shape {}, but tensor 0 has {}.", parts.size(),
            part.shape(), tensors[0].shape());
    parts.push_back(part.unsqueeze(dim));
  }
  return cat(parts, dim);
}

std::vector<Tensor> split(const Tensor& x, std::int64_t size, int dim) {
  const Op op("split", x);
  const int d = op.dim(dim, x);
  op.require(size > 0, "the size is {}, but must be at least 1.", size);
  const Tensor whole = x.detach();
  std::vector<Tensor> parts;
  for (std::int64_t first = 0; first < x.size(d) || parts.empty(); first += size) {
    parts.push_back(whole.narrow(d, first, std::min(size, x.size(d) - first)));
  }
  record_many("split", parts, {&x, 1}, [d](Gradients& grads, const Node& node) {
    for (std::size_t i = 0; i < grads.size(); ++i) {
      const Slot& slot = node.outputs[i];
      if (!grads[i].defined()) grads[i] = filled({}, 0, slot.dtype, slot.device).expand(slot.shape);
    }
    return Gradients{cat(grads, d)};
  });
  return parts;
}

Tensor pad(const Tensor& x, const Shape& before_after, double value) {
  const Op op("pad", x);
  const int pairs = static_cast<int>(before_after.size() / 2);
  op.require(before_after.size() % 2 == 0 && pairs <= x.dim(),
             "{} must hold two amounts for each of the last dimensions of {}.", before_after, x.shape());
  require_holds("pad", x.dtype(), value);
  const auto plausible = [](std::int64_t amount) { return amount > INT64_MIN / 4 && amount < INT64_MAX / 4; };
  op.require(std::ranges::all_of(before_after, plausible), "{} has an amount beyond any tensor's size.", before_after);
  Tensor kept = x;
  Shape shape = x.shape();
  Shape corner = row_major(shape);  // where `kept` starts in the result
  for (int dim = 0; dim < x.dim(); ++dim) {
    const std::int64_t pair = x.dim() - 1 - dim;
    const std::int64_t before = pair < pairs ? before_after[2 * pair] : 0;
    const std::int64_t after = pair < pairs ? before_after[2 * pair + 1] : 0;
    const std::int64_t left = x.size(dim) + std::min<std::int64_t>(before, 0) + std::min<std::int64_t>(after, 0);
    op.require(left >= 0, "{} crops more than {} has.", before_after, x.shape());
    if (left != x.size(dim)) kept = kept.narrow(dim, std::max<std::int64_t>(-before, 0), left);
    shape.set(dim, x.size(dim) + before + after);
    corner.set(dim, std::max<std::int64_t>(before, 0));
  }
  const auto inside = [corner, inner = kept.shape()](Tensor padded) {
    for (int dim = 0; dim < padded.dim(); ++dim) padded = padded.narrow(dim, corner[dim], inner[dim]);
    return padded;
  };
  const Tensor out = empty_lying_as(x, shape);
  fill(out, value);
  copy_into(inside(out), kept);
  return op.record(out, {kept}, [inside](const Tensor& grad) { return Gradients{inside(grad)}; });
}

Tensor flip(const Tensor& x, int dim) {
  if (x.defined() && x.dim() == 0) return flip(x.unsqueeze(0), dim).squeeze(0);
  const Op op("flip", x);
  const int d = op.dim(dim, x);
  const Tensor out = empty_like(x);
  const std::int64_t step = strides(x)[d];  // no tensor that outlives this call has a negative one
  copy_into(out, view(x, x.shape(), with_size(strides(x), d, -step), (x.size(d) - 1) * step));
  return op.record(out, {x}, [d](const Tensor& grad) { return Gradients{flip(grad, d)}; });
}

Tensor index_select(const Tensor& x, int dim, const Tensor& indices) {
  if (x.defined() && x.dim() == 0 && indices.numel() == 1) return index_select(x.unsqueeze(0), dim, indices).squeeze(0);
  const Op op("index_select", x, indices);
  refuse_mask(op, indices);
  const int d = op.dim(dim, x);
  op.require(indices.dim() <= 1, "the indices have shape {}, but must be 1-D. embedding() takes any shape.",
             indices.shape());
  return pick(op, x, d, indices, with_size(x.shape(), d, indices.numel()), false,
              "index_select: index {} is out of range for a dimension of size {}.");
}

Tensor take_along_dim(const Tensor& x, const Tensor& indices, int dim) {
  const Op op("take_along_dim", x, indices);
  refuse_mask(op, indices);
  const int d = op.dim(dim, x);
  op.require(indices.dim() == x.dim(), "the indices {} need as many dimensions as the tensor {}. unsqueeze() them?",
             indices.shape(), x.shape());
  const Shape common = broadcast(op, with_size(x.shape(), d, 1), with_size(indices.shape(), d, 1));
  const Shape shape = with_size(common, d, indices.size(d));
  return pick(op, x.expand(with_size(common, d, x.size(d))), d, indices.expand(shape), shape, true,
              "take_along_dim: index {} is out of range for a dimension of size {}.");
}

Tensor embedding(const Tensor& indices, const Tensor& weight) {
  const Op op("embedding", indices, weight);
  op.require(weight.dim() == 2, "the weight has shape {}, but must be [count, features].", weight.shape());
  return pick(op, weight, 0, indices, with_dim(indices.shape(), indices.dim(), weight.size(1)), false,
              "embedding: index {} is out of range for a table of {} rows.");
}

}  // namespace shoal
