// A tensor's sizes, strides and storage.
#include <utility>

#include "engine/allocator.h"
#include "engine/autograd/formula.h"
#include "engine/autograd/unseen.h"
#include "engine/copy.h"
#include "engine/require.h"
#include "engine/tensor_impl.h"

namespace shoal {
namespace detail {

namespace {

[[noreturn, gnu::noinline]] void no_such_dim(const char* op, std::int64_t dim, const Shape& shape) {
  fail("{}: a tensor of shape {} has no dimension {}.", op, shape, dim);
}

}  // namespace

Storage::Storage(Device device, std::size_t size) : owner(allocator(device)), bytes(size) { owner.allocate(*this); }
Storage::~Storage() {
  if (!pager) owner.release(*this);
}

void undefined_tensor() {
  fail(
      "an undefined tensor was used. It may be a default-constructed Tensor, or a grad() that backward has not "
      "reached; defined() tells.");
}

void too_wide(std::int64_t value, std::size_t bytes) {
  fail("copy_to: {} does not fit this integer type of {} bits. Read the tensor as std::int64_t.", value, 8 * bytes);
}

std::int64_t count_elements(const Shape& shape) {
  std::int64_t extent = 1;  // without the zeros, since the strides of an empty tensor must not overflow either
  bool any = true;
  for (const std::int64_t size : shape) {
    require(size >= 0, "shape {} has a negative size.", shape);
    const bool overflow = __builtin_mul_overflow(extent, std::max<std::int64_t>(size, 1), &extent);
    require(!overflow && extent < std::int64_t{1} << 59, "shape {} has more elements than any memory holds.", shape);
    any = any && size > 0;
  }
  return any ? extent : 0;
}

Shape row_major(const Shape& shape) {
  Shape strides = shape;
  std::int64_t stride = 1;
  for (auto dim = std::ssize(shape) - 1; dim >= 0; --dim) {
    strides.set(dim, stride);
    stride *= std::max<std::int64_t>(shape[dim], 1);
  }
  return strides;
}

Shape dense_strides(const Tensor& tensor) {
  const TensorImpl& self = impl(tensor);
  Shape strides = row_major(self.shape);
  if (is_contiguous(tensor) || is_expanded(tensor)) return strides;
  for (int dim = 0; dim < tensor.dim(); ++dim) {
    std::int64_t stride = 1;
    for (int other = 0; other < tensor.dim(); ++other) {
      if (std::pair(self.strides[other], -other) < std::pair(self.strides[dim], -dim)) stride *= self.shape[other];
    }
    strides.set(dim, stride);
  }
  return strides;
}

bool has_strides(const Tensor& tensor, const Shape& strides) {
  const TensorImpl& self = impl(tensor);
  for (int dim = 0; dim < std::ssize(self.shape); ++dim) {
    if (self.shape[dim] != 1 && self.strides[dim] != strides[dim]) return self.numel == 0;
  }
  return true;
}

bool is_contiguous(const Tensor& tensor) {
  const TensorImpl& self = impl(tensor);
  std::int64_t stride = 1;
  for (auto size = self.shape.end(), step = self.strides.end(); size != self.shape.begin(); stride *= *size) {
    --size, --step;
    if (*size != 1 && *step != stride) return self.numel == 0;
  }
  return true;
}

bool is_expanded(const Tensor& tensor) {
  const TensorImpl& self = impl(tensor);
  for (int dim = 0; dim < std::ssize(self.shape); ++dim) {
    if (self.shape[dim] > 1 && self.strides[dim] == 0) return true;
  }
  return false;
}

bool is_sole_owner(const Tensor& tensor) {
  // Taking a reference, unlike reading the count, orders this thread after the one that dropped the last other.
  const auto sole = [](auto pointer) { return pointer.use_count() == 2; };
  const TensorImpl& self = impl(tensor);
  return sole(Access::pointer(tensor)) && sole(self.storage) && self.storage->bytes == byte_size(tensor) &&
         !self.edge.node && is_dense(tensor);
}

Tensor empty(const Shape& shape, const Shape& strides, DType dtype, Device device) {
  const std::int64_t numel = count_elements(shape);
  auto storage = make_recycled<Storage>(device, static_cast<std::size_t>(numel) * size_of(dtype));
  return Access::make({std::move(storage), shape, strides, 0, numel, dtype, device});
}

Tensor empty(const Shape& shape, DType dtype, Device device) { return empty(shape, row_major(shape), dtype, device); }
Tensor empty(const Shape& shape, const Tensor& like) { return empty(shape, like.dtype(), like.device()); }
Tensor empty_like(const Tensor& tensor) { return empty_like(tensor, tensor.dtype()); }

Tensor empty_like(const Tensor& tensor, DType dtype) {
  return empty(tensor.shape(), dense_strides(tensor), dtype, tensor.device());
}

Tensor view(const Tensor& tensor, const Shape& shape, const Shape& strides, std::int64_t offset) {
  const TensorImpl& base = impl(tensor);
  return Access::make(
      {base.storage, shape, strides, base.offset + offset, count_elements(shape), base.dtype, base.device});
}

int wrap_dim(const char* op, std::int64_t dim, const Shape& shape) {
  const std::int64_t rank = std::ssize(shape);
  if (dim < -rank || dim >= rank) no_such_dim(op, dim, shape);
  return static_cast<int>(dim < 0 ? dim + rank : dim);
}

}  // namespace detail

using detail::impl;

const Shape& Tensor::shape() const& { return impl(*this).shape; }
Shape Tensor::shape() const&& { return impl(*this).shape; }
std::int64_t Tensor::size(int dim) const {
  const Shape& sizes = impl(*this).shape;
  const auto place = static_cast<std::size_t>(dim < 0 ? dim + std::ssize(sizes) : dim);
  if (place >= sizes.size()) detail::no_such_dim("size", dim, sizes);
  return sizes.begin()[place];
}
int Tensor::dim() const { return static_cast<int>(shape().size()); }
std::int64_t Tensor::numel() const { return impl(*this).numel; }
DType Tensor::dtype() const { return impl(*this).dtype; }
Device Tensor::device() const { return impl(*this).device; }
Tensor Tensor::detach() const {
  Tensor detached = detail::constant_of(*this);
  impl(detached).batch = impl_->batch;
  impl(detached).reduced_rows = impl_->reduced_rows;
  if (impl_->formula) detail::mark_detached(detached, *this);
  return detached;
}

void Tensor::require_one_element() const {
  detail::require(numel() == 1, "item: the tensor has shape {}, not one element. Reduce it, or use to_vector().",
                  shape());
}

void Tensor::read(void* values, std::size_t count, DType dtype) const {
  detail::require(std::cmp_equal(count, numel()), "copy_to: the tensor {} has {} elements, but the span has {}.",
                  shape(), numel(), count);
  detail::to_host(values, dtype, *this);
  if (count != 1 || (!impl_->formula && impl_->reduced_rows == 0)) return;
  detail::dispatch(dtype, [&]<class T>(T) { detail::note_read(*this, static_cast<double>(*static_cast<T*>(values))); });
}

}  // namespace shoal
