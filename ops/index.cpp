// Joining and cutting. pick.cpp has the rest of index.h.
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
  const bool stacked = parts[0].dim() > 1 || std::ranges::all_of(parts, has(1));
  if (batch.place == BatchMark::row && batch.rows == 1) {
    if (stacked && (parts.size() == 1 || !one_shard)) batch = {BatchMark::first, std::ssize(parts), 0, batch.is_cut};
  } else if (batch.place == BatchMark::row && (batch.first_row < 0 || (stacked && parts.size() == 1))) {
    // The end of a loop over the rows, which may have left some out.
    batch.place = batch.rows == std::ssize(parts) ? BatchMark::first : BatchMark::inner;
    batch.inner_dim = 0;
    batch.first_row = -1;
  } else if (batch.place == BatchMark::first && !one_shard) {
    batch.first_row = -1;
    batch.rows = 0;
    for (const Tensor& part : parts) batch.rows += impl(part).batch.rows;
  } else if (batch.place == BatchMark::first && parts.size() > 1 && std::ranges::all_of(parts, has(batch.rows))) {
    batch.place = BatchMark::inner;  // all rows, and then all rows again
    batch.inner_dim = 0;
  }
}

// The same along a later dimension, where a loop over the rows may end too.
void follow_rows_behind(BatchMark& batch, const std::vector<Tensor>& parts, int dim) {
  if (batch.place == BatchMark::row && batch.first_row < 0 && batch.rows == std::ssize(parts))
    batch = {BatchMark::inner, batch.rows, dim, batch.is_cut};
}

// As cat({z[1:], z[:1]}) does.
bool rotates_rows(const std::vector<Tensor>& parts, int dim) {
  const BatchMark &first = impl(parts.front()).batch, &last = impl(parts.back()).batch;
  return parts.size() == 2 && first.dim() == dim && last.first_row == 0 && first.first_row == parts.back().size(dim) &&
         (first.is_cut || parts.front().size(dim) != parts.back().size(dim));
}

// cat(parts, dim) as a view, if they already lie one after another in one storage. Otherwise undefined.
Tensor joined_in_place(const std::vector<Tensor>& parts, int dim) {
  const TensorImpl& first = impl(parts[0]);
  std::int64_t length = 0;
  for (const Tensor& part : parts) {
    if (impl(part).storage != first.storage || !has_strides(part, first.strides) ||
        impl(part).offset != first.offset + length * first.strides[dim])
      return {};
    length += part.size(dim);
  }
  Tensor whole = view(parts[0], with_size(first.shape, dim, length), first.strides);
  return is_dense(whole) ? whole : Tensor();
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
  differentiable(out);
  if (d == 0) follow_rows(impl(out).batch, parts);
  if (d != 0) follow_rows_behind(impl(out).batch, parts, d);
  if (rotates_rows(parts, d)) mark_nonlinear(out, "putting the rows in another order");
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
    const Tensor whole = creating_graph() ? Tensor() : joined_in_place(grads, d);  // as fused attention's are
    return Gradients{whole.defined() ? whole : cat(grads, d)};
  });
  differentiable(parts[0]);
  for (std::int64_t i = 0; i < std::ssize(parts); ++i) pick_rows(parts[i], x, d, i * size);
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
  Tensor out = empty_lying_as(x, shape);
  fill(out, value);
  copy_into(inside(out), kept);
  differentiable(op.record(out, {kept}, [inside](const Tensor& grad) { return Gradients{inside(grad)}; }));
  if (const int batch = impl(x).batch.dim(); batch >= 0 && batch < x.dim() && corner[batch] != 0)
    mark_nonlinear(out, op.name());
  return out;
}

Tensor flip(const Tensor& x, int dim) {
  if (x.defined() && x.dim() == 0) return flip(x.unsqueeze(0), dim).squeeze(0);
  const Op op("flip", x);
  const int d = op.dim(dim, x);
  Tensor out = empty_like(x);
  const std::int64_t step = strides(x)[d];  // no tensor that outlives this call has a negative one
  copy_into(out, view(x, x.shape(), with_size(strides(x), d, -step), (x.size(d) - 1) * step));
  differentiable(op.record(out, {x}, [d](const Tensor& grad) { return Gradients{flip(grad, d)}; }));
  mark_mixing(out, x, d, op.name());
  return out;
}

template <class>
Tensor pad(const Tensor& x, const Shape& before_after, PadMode mode) {
  if (mode == PadMode::zeros) return pad(x, before_after);
  const int pairs = static_cast<int>(before_after.size() / 2);
  require(before_after.size() % 2 == 0 && pairs <= x.dim(),
          "pad: {} must hold two amounts for each of the last dimensions of {}.", before_after, x.shape());
  Tensor out = x;
  for (int pair = 0; pair < pairs; ++pair) {
    const int d = x.dim() - 1 - pair;
    const std::int64_t size = x.size(d), before = before_after[2L * pair], after = before_after[2L * pair + 1];
    const std::int64_t most = mode == PadMode::reflect                 ? size - 1
                              : mode == PadMode::circular || size == 0 ? size
                                                                       : INT32_MAX;
    require(std::max(before, after) <= std::max<std::int64_t>(most, 0),
            "pad: dimension {} of {} cannot get {} and {} more in this mode. Each may be at most {}.", d, x.shape(),
            before, after, most);
    require(std::min(before, after) >= -size && size + before + after >= 0, "pad: {} crops more than {} has.",
            before_after, x.shape());
    const auto cropped = [&](std::int64_t length) { return out.narrow(d, std::max<std::int64_t>(-before, 0), length); };
    const bool crops = before < 0 || after < 0, wraps = mode == PadMode::circular;
    if (crops && wraps) out = cropped(size + std::min<std::int64_t>(before, 0) + std::min<std::int64_t>(after, 0));
    const auto edge = [&](std::int64_t amount, bool at_end) {
      if (amount <= 0) return out.narrow(d, 0, 0);
      if (wraps) return out.narrow(d, at_end ? 0 : -amount, amount);
      if (mode == PadMode::reflect) return flip(out.narrow(d, at_end ? size - 1 - amount : 1, amount), d);
      return out.narrow(d, at_end ? size - 1 : 0, 1).expand(with_size(out.shape(), d, amount));
    };
    out = cat({edge(before, false), out, edge(after, true)}, d);
    if (crops && !wraps) out = cropped(size + before + after);
  }
  return out;
}

template <class>
std::vector<Tensor> chunk(const Tensor& x, std::int64_t chunks, int dim) {
  require(chunks > 0, "chunk: the number of chunks is {}, but must be at least 1.", chunks);
  const std::int64_t size = x.size(wrap_dim("chunk", dim, x.shape()));
  return size == 0 ? std::vector(chunks, x) : split(x, (size - 1) / chunks + 1, dim);
}

template <class>
Tensor repeat(const Tensor& x, const Shape& times) {
  require(std::ssize(times) >= x.dim() && std::ranges::all_of(times, [](std::int64_t n) { return n >= 0; }),
          "repeat: {} must have a count, which is not negative, for each dimension of {}.", times, x.shape());
  Tensor out = x;
  while (out.dim() < std::ssize(times)) out = out.unsqueeze(0);
  BatchMark batch = impl(out).batch;
  if (batch.place == BatchMark::first && times[0] > 1) {
    batch.place = BatchMark::inner;  // as after cat()
    batch.inner_dim = 0;
  }
  for (int d = out.dim() - 1; d >= 0; --d) {
    if (times[d] == 1) continue;
    const Shape shape = out.shape();
    const Extent around = extent_around(shape, d);
    const std::int64_t block = around.length * around.inner;
    const Tensor copies = out.reshape({around.outer, 1, block}).expand({around.outer, times[d], block});
    out = copies.contiguous().reshape(with_size(shape, d, shape[d] * times[d]));
  }
  if (impl(out).storage == impl(x).storage) out = out.clone();
  if (batch.is_shard()) impl(out).batch = batch;
  if (batch.dim() == 0 && batch.rows > 4 && times[0] == batch.rows) mark_nonlinear(out, "repeat, once for each row");
  return out;
}

template <class>
Tensor roll(const Tensor& x, std::int64_t shift, std::optional<int> dim) {
  if (!dim) return roll(x.flatten(), shift, 0).reshape(x.shape());
  const int d = wrap_dim("roll", *dim, x.shape());
  const std::int64_t size = x.size(d), moved = size == 0 ? 0 : (shift % size + size) % size;
  const Op op("roll", x);
  const Tensor source = constant_of(x);
  Tensor out = empty_like(x);
  copy_into(out.narrow(d, 0, moved), source.narrow(d, size - moved, moved));
  copy_into(out.narrow(d, moved, size - moved), source.narrow(d, 0, size - moved));
  differentiable(op.record(out, {x}, [=](const Tensor& grad) { return Gradients{roll(grad, -moved, d)}; }));
  if (shift != 0) mark_mixing(out, x, d, "roll");
  return out;
}

template Tensor pad<>(const Tensor&, const Shape&, PadMode);
SHOAL_INSTANTIATE(chunk)
SHOAL_INSTANTIATE(repeat)
SHOAL_INSTANTIATE(roll)

}  // namespace shoal
