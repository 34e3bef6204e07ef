#include "engine/pager.h"

#include <vector>

#include "engine/copy.h"
#include "engine/require.h"

namespace shoal::detail {
namespace {

// Gives a tensor on a storage with the same contents as this one's.
std::function<Tensor()> remake_of(const Tensor& tensor) {
  const std::shared_ptr<Storage>& storage = impl(tensor).storage;
  if (!storage->pager) return storage->version == 0 ? storage->remake : nullptr;
  return [paged = constant_of(tensor), version = version_of(*storage)] {
    const Storage& own = *impl(paged).storage;
    if (version_of(own) != version) changed_since_saved(paged.shape());
    Tensor plain = own.pager->page_in(true);
    impl(plain).storage->remake = remake_of(paged);  // for a gradient of gradients, which saves it again
    return plain;
  };
}

}  // namespace

void page_in(const Storage& storage) { storage.pager->page_in(false); }
void tell_pager_of_write(const Storage& storage) { storage.pager->written(); }

Storage& page_out(const Tensor& tensor, std::shared_ptr<Pager> pager) {
  TensorImpl& self = impl(tensor);
  self.storage = make_recycled<Storage>(self.device, 0);
  self.offset = 0;
  self.storage->bytes = byte_size(tensor);
  self.storage->pager = std::move(pager);
  return *self.storage;
}

std::shared_ptr<void> pin(std::span<const Tensor* const> tensors) {
  std::vector<std::shared_ptr<Pager>> pagers;
  for (const Tensor* tensor : tensors) {
    if (tensor->defined() && impl(*tensor).storage->pager) pagers.push_back(impl(*tensor).storage->pager);
  }
  for (const auto& pager : pagers) pager->pin(1);
  const std::shared_ptr<void> pins(nullptr, [pagers](std::nullptr_t) {
    for (const auto& pager : pagers) pager->pin(-1);
  });
  for (const auto& pager : pagers) pager->page_in(true);
  return pins;
}

std::function<Tensor()> fetch_later(const Tensor& tensor) {
  std::function<Tensor()> remake = remake_of(tensor);
  if (!remake) return {};
  return [remake = std::move(remake), shape = tensor.shape(), strides = strides(tensor), offset = impl(tensor).offset] {
    return view(remake(), shape, strides, offset);
  };
}

Tensor copied_from(const Tensor& source, Tensor copy) {
  if (impl(copy).storage == impl(source).storage) return copy;
  if (std::function<Tensor()> fetch = fetch_later(source)) {
    impl(copy).storage->remake = [fetch, shape = copy.shape(), strides = strides(copy), dtype = copy.dtype()] {
      const Tensor from = fetch();
      Tensor again = empty(shape, strides, dtype, from.device());
      if (shape != from.shape()) fill(again, 0);
      copy_into(view(again, from.shape(), strides), from);
      return again;
    };
  }
  return copy;
}

void changed_since_saved(const Shape& shape) {
  fail(
      "backward: a tensor {} that the gradient needs was changed in place after it was used. Change a clone() of it, "
      "or call backward() first (before optimizer.step(), say).",
      shape);
}

}  // namespace shoal::detail
