// Tensor's members that move data or look at it another way.
#include <algorithm>
#include <optional>

#include "engine/autograd/formula.h"
#include "engine/backend.h"
#include "engine/runtime/warn.h"
#include "ops/convert.h"
#include "ops/math.h"
#include "ops/op.h"
#include "ops/reduce.h"

namespace shoal {

using namespace detail;

namespace {

// Strides under which the tensor's memory reads as `shape`, if there are any. A run of dimensions that is evenly
// spaced in memory may be cut up in any way; no new dimension may span two runs.
std::optional<Shape> strides_as(const Tensor& tensor, const Shape& shape) {
  Shape result = row_major(shape);
  if (is_contiguous(tensor)) return result;
  auto next = std::ssize(shape) - 1;
  for (int dim = tensor.dim() - 1; dim >= 0;) {
    const std::int64_t step = strides(tensor)[dim];
    std::int64_t run = tensor.size(dim--);
    if (run == 1) continue;
    while (dim >= 0 && (tensor.size(dim) == 1 || strides(tensor)[dim] == run * step)) run *= tensor.size(dim--);
    std::int64_t covered = 1;
    for (; covered < run; covered *= shape[next--]) result.set(next, covered * step);
    if (covered != run) return std::nullopt;
  }
  return result;
}

Gradients unchanged(const Tensor& grad) { return {grad}; }

}  // namespace

void detail::require_fits(const char* op, DType dtype, const Tensor& values) {
  const DTypeFacts &to = facts_of(dtype), &from = facts_of(values.dtype());
  const bool narrows = to.kind == NumberKind::integer && (from.kind > to.kind || from.size > to.size);
  if (!narrows || values.numel() == 0) return;
  const Tensor lowest = amin(values.detach()), highest = amax(values.detach());
  const bool bytes = dtype == DType::uint8;
  if (backend(values.device()).on_host()) {
    for (const double value : {lowest.item(), highest.item()}) {
      require(bytes ? holds<std::uint8_t>(value) : holds<std::int64_t>(value),
              "{}: {} cannot hold the value {}. clamp() the tensor first, and replace any NaN with where().", op, dtype,
              value);
    }
    return;
  }
  // Reading the two would make the host wait, so the device reports a misfit as it does a bad index.
  const Tensor fits = bytes ? (lowest > -1) & (highest < 256) : (lowest >= -0x1p63) & (highest < 0x1p63);
  require_all(fits,
              bytes ? "cast: uint8 cannot hold a value. clamp() the tensor first, and replace any NaN with where()."
                    : "cast: int64 cannot hold a value. clamp() the tensor first, and replace any NaN with where().");
}

Tensor detail::converted(const Tensor& tensor, DType dtype) {
  if (dtype == tensor.dtype()) return tensor;
  Tensor out = empty_like(tensor, dtype);
  copy_into(out, tensor);
  return out;
}

void detail::warn_if_reshape_copied(const char* op, const Tensor& target) {
  if (impl(target).storage->reshaped_from.expired()) return;  // then nobody can miss the change
  warn(
      Warning::reshape_copied,
      "{}: the tensor {} comes from a reshape() or flatten() that had to copy, so the original does not change. Change "
      "the original itself, or make it row-major first with x = x.contiguous(). To change a copy, clone() it.",
      op, target.shape());
}

Tensor Tensor::to(Device device) const {
  if (device == this->device()) return *this;
  const Tensor out =
      differentiable(record("to", copy_of(*this, device), {*this},
                            [source = this->device()](const Tensor& grad) { return Gradients{grad.to(source)}; }));
  return linear_in(out, *this, [device](const Tensor& x) { return x.to(device); });
}

Tensor Tensor::to(DType dtype) const {
  if (dtype == this->dtype()) return *this;
  const Op op("cast", *this);
  require_fits("cast", dtype, *this);
  Tensor out = converted(*this, dtype);
  differentiable(
      op.record(out, {*this}, [source = this->dtype()](const Tensor& grad) { return Gradients{grad.to(source)}; }));
  // A count is often made an integer, which is linear only if that cuts nothing off.
  if (is_followed(*this) && numel() == 1 && device().is_cpu() && !is_floating(dtype) &&
      constant_of(*this).item() != constant_of(out).item())
    return out;
  return linear_in(out, *this, [dtype](const Tensor& x) { return x.to(dtype); });
}

Tensor Tensor::clone() const {
  return linear_in(differentiable(Op("clone", *this).record(copy_of(*this), {*this}, unchanged)), *this,
                   std::identity());
}

Tensor Tensor::contiguous() const {
  if (is_contiguous(*this)) return *this;
  const Op op("contiguous", *this);
  return linear_in(differentiable(op.record(as_contiguous(*this), {*this}, unchanged)), *this, std::identity());
}

Tensor Tensor::reshape(const Shape& shape) const {
  Shape sizes = shape;
  if (const auto* open = std::find(shape.begin(), shape.end(), -1); open != shape.end()) {
    sizes.set(open - shape.begin(), 1);
    // An empty shard's rows would have as many elements as another's.
    if (numel() == 0 && impl(*this).batch.dim() == 0 && size(0) == 0 && sizes[0] == 0) {
      const Shape own = without_dim(this->shape(), 0), known = without_dim(sizes, 0);
      if (count_elements(known) != 0)
        return reshape(
            with_size(sizes, static_cast<int>(open - shape.begin()), count_elements(own) / count_elements(known)));
    }
    const bool decided = *std::min_element(sizes.begin(), sizes.end()) > 0;
    require(decided, "reshape: in {}, the size that -1 stands for is not decided. Give it for this {}.", shape,
            this->shape());
    sizes.set(open - shape.begin(), numel() / count_elements(sizes));
  }
  require(count_elements(sizes) == numel(), "reshape: the {} elements of {} do not fill {}.", numel(), this->shape(),
          shape);
  const std::optional<Shape> steps = strides_as(*this, sizes);
  if (!steps) {
    const Tensor copy = contiguous();
    impl(copy).storage->reshaped_from = impl(*this).storage;
    return copy.reshape(sizes);
  }
  const Tensor out = differentiable(
      record("reshape", detail::view(*this, sizes, *steps), {*this}, [source = this->shape()](const Tensor& grad) {
        // A copy that becomes a leaf's gradient is the user's to change.
        return Gradients{(strides_as(grad, source) ? grad : grad.contiguous()).reshape(source)};
      }));
  reshape_batch(out, *this);
  return linear_in(out, *this, [sizes](const Tensor& x) { return x.reshape(sizes); });
}

Tensor Tensor::view(const Shape& shape) const {
  Tensor out = reshape(shape);
  require(impl(out).storage == impl(*this).storage,
          "view: the elements of {} do not lie in memory as {} needs. Use reshape(), which copies them.", this->shape(),
          shape);
  return out;
}

Tensor Tensor::flatten(int start_dim, int end_dim) const {
  if (dim() == 0) return reshape({1}).flatten(start_dim, end_dim);
  const int first = wrap_dim("flatten", start_dim, shape());
  const int last = wrap_dim("flatten", end_dim, shape());
  require(first <= last, "flatten: dimension {} of {} comes after dimension {}.", start_dim, shape(), end_dim);
  Shape sizes;
  for (int i = 0; i < dim(); ++i) i > first&& i <= last ? sizes.set(-1, sizes[-1] * size(i)) : sizes.push_back(size(i));
  return reshape(sizes);
}

Tensor Tensor::permute(const Shape& dims) const {
  Shape sizes = shape(), steps = shape(), inverse = shape();
  unsigned seen = 0;
  for (int i = 0; i < dim() && dims.size() == shape().size(); ++i) {
    const int from = wrap_dim("permute", dims[i], shape());
    seen |= 1U << from;
    sizes.set(i, size(from));
    steps.set(i, strides(*this)[from]);
    inverse.set(from, i);
  }
  require(dims.size() == shape().size() && seen + 1 == 1U << dim(),
          "permute: {} does not name each dimension of {} once.", dims, shape());
  const Tensor out = differentiable(record("permute", detail::view(*this, sizes, steps), {*this},
                                           [inverse](const Tensor& grad) { return Gradients{grad.permute(inverse)}; }));
  if (const int batch = impl(*this).batch.dim(); batch >= 0 && batch < dim())
    move_batch(out, static_cast<int>(inverse[batch]));
  return linear_in(out, *this, [dims](const Tensor& x) { return x.permute(dims); });
}

Tensor Tensor::transpose(int dim0, int dim1) const {
  if (dim() == 0) return unsqueeze(0).transpose(dim0, dim1).squeeze(0);
  const int a = wrap_dim("transpose", dim0, shape());
  const int b = wrap_dim("transpose", dim1, shape());
  Shape dims;
  for (int i = 0; i < dim(); ++i) dims.push_back(i == a ? b : i == b ? a : i);
  return permute(dims);
}

Tensor Tensor::squeeze(int dim) const {
  if (this->dim() == 0 && (dim == 0 || dim == -1)) return *this;
  const int d = wrap_dim("squeeze", dim, shape());
  if (size(d) != 1) return *this;
  Tensor out = reshape(without_dim(shape(), d));
  const int batch = impl(*this).batch.dim();
  if (batch >= 0 && batch != d) move_batch(out, batch > d ? batch - 1 : batch);
  if (BatchMark& mark = impl(out).batch; batch == d && mark.is_shard()) {
    mark.place = d == 0 ? BatchMark::row : BatchMark::inner;
    mark.inner_dim = -1;
    if (mark.rows == 1) mark.first_row = 0;
  }
  return out;
}

Tensor Tensor::unsqueeze(int dim) const {
  const int rank = this->dim() + 1;
  require(dim >= -rank && dim < rank, "unsqueeze: a tensor of shape {} cannot get a dimension {}.", shape(), dim);
  const int d = dim < 0 ? dim + rank : dim;
  Tensor out = reshape(with_dim(shape(), d, 1));
  if (const int batch = impl(*this).batch.dim(); batch >= 0) move_batch(out, batch >= d ? batch + 1 : batch);
  return out;
}

Tensor Tensor::expand(const Shape& shape) const {
  if (shape == this->shape()) return *this;
  const int added = static_cast<int>(shape.size()) - dim();
  require(added >= 0, "expand: {} has fewer dimensions than the tensor {}.", shape, this->shape());
  Shape sizes = shape, steps = shape;
  Dims spread;
  for (int i = 0; i < std::ssize(shape); ++i) {
    const std::int64_t own = i < added ? 1 : size(i - added);
    if (shape[i] == -1 && i >= added) sizes.set(i, own);
    require(sizes[i] == own || (own == 1 && sizes[i] >= 0), "expand: {} cannot become {}: only a size of 1 can grow.",
            this->shape(), shape);
    steps.set(i, sizes[i] == own && i >= added ? strides(*this)[i - added] : 0);
    if (sizes[i] != own) spread.list.push_back(i);
  }
  const Tensor out = differentiable(record(
      "expand", detail::view(*this, sizes, steps), {*this}, [source = this->shape(), spread](const Tensor& grad) {
        return Gradients{(spread.list.size() == 0 ? grad : grad.sum(spread, true)).reshape(source)};
      }));
  // What was taken for rows may be a mask or positions, as long as the batch by chance.
  const BatchMark& batch = impl(*this).batch;
  const bool is_certain = batch.dim() > 0 || (batch.dim() == 0 && (batch.is_cut || requires_grad()));
  if (added > 0) move_batch(out, is_certain ? batch.dim() + added : -1);
  return linear_in(out, *this, [sizes](const Tensor& x) { return x.expand(sizes); });
}

}  // namespace shoal
