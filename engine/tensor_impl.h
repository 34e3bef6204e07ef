// What a Tensor handle points to, and how the library makes tensors and views. Nothing here records a gradient.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <functional>
#include <memory>

#include "engine/dispatch.h"
#include "engine/role.h"
#include "engine/runtime/recycled.h"
#include "engine/tensor.h"

namespace shoal::detail {

class Allocator;
class Pager;
struct Formula;

// A block of one device's memory, shared by a tensor and its views.
struct Storage {
  Storage(Device device, std::size_t size);
  Storage(const Storage&) = delete;
  Storage& operator=(const Storage&) = delete;
  ~Storage();

  Allocator& owner;
  std::size_t bytes;
  void* block = nullptr;
  Storage *older = nullptr, *newer = nullptr;  // in its owner's list
  std::atomic<Role> role = Role::activation;

  std::atomic<std::uint64_t> version = 0;  // counts changes in place
  std::atomic<bool> is_partial = false;    // it holds one rank's term of a sum over the ranks, as a gradient may
  std::atomic<bool> is_piece = false;      // it holds one rank's piece of a gradient that is sharded
  // What has been written into it, perhaps through a view: elements of a shard of this many rows; a statistic of such
  // a shard; and one of rows that no strategy has seen.
  std::atomic<std::int64_t> shard_rows = 0, statistic_rows = 0, reduced_rows = 0;
  std::weak_ptr<Storage> reshaped_from;  // if reshape() had to copy: the data that a write here does not reach
  std::shared_ptr<Pager> pager;          // if set, `block` is its to give and take: see pager.h
  std::function<Tensor()> remake;        // if it is a copy of paged data: makes that copy again
};
inline void forget_writes(Storage& storage) {
  for (auto* rows : {&storage.shard_rows, &storage.statistic_rows, &storage.reduced_rows})
    rows->store(0, std::memory_order_relaxed);
}
void page_in(const Storage& storage);
void tell_pager_of_write(const Storage& storage);

// Where a tensor's elements are. Strides and the offset count elements, and are never negative.
struct Layout {
  std::shared_ptr<Storage> storage;
  Shape shape, strides;
  std::int64_t offset, numel;
  DType dtype;
  Device device;
};

// One output of a node of the autograd graph.
struct Edge {
  std::shared_ptr<Node> node{};
  std::size_t slot = 0;
};

// An op has run along a dimension that may be as long as the shard's longest row. See autograd/padding.h.
struct Padding {
  enum Use : std::uint16_t {
    none,
    in_sum,        // harmless unless that is divided by its size
    in_last_step,  // of a recurrence's outputs; harmless unless that is picked
    in_mean,       // harmful from here on, unless that is divided by the mean of a mask
    in_softmax,    // unless that is divided by its sum
    in_attention,
    in_recurrence,
    in_loss,
    in_loop,  // over a recurrence's outputs, of which the last is then no result; harmless
  };
  Use use = none;
  std::int16_t turn = 0;  // which of the ops of that use, counted down
  std::uint32_t length = 0;
  auto operator<=>(const Padding&) const = default;
};

// Where the batch is in a tensor, if a strategy has cut it into shards. See autograd/formula.h.
struct BatchMark {
  enum Place : char {
    unknown,  // not known to come from the batch, as a weight is not
    whole,    // joined over all shards, and so the same on each
    row,      // from one of a shard's rows
    inner,    // a shard, behind the first dimension or mixed into it
    first,    // a shard, along the first dimension
  };
  enum Indices : char {  // where numbers come from that may serve as indices
    given,
    chosen,  // by the values, as argmax does
    drawn,   // at random, for this step's rows
  };
  Place place = unknown;
  std::int64_t rows = 0;     // of the shard
  int inner_dim = -1;        // which dimension that is; -1 if that is not known, and -2 if it may be several
  bool is_cut = false;       // a strategy chose the shard's rows, so the program cannot know their places
  bool over_rows = false;    // the op that made it divided by the rows
  bool is_selected = false;  // a mask has chosen the elements, so none is padding
  Indices indices = given;
  Padding padding{};
  std::int64_t first_row = -1;  // if it holds only some of the shard's rows, picked by their place
  std::uint64_t unseen = 0;     // a hash of the tensors from outside that may have mixed the rows: see unseen.h
  bool is_shard() const { return place >= row; }
  int dim() const { return place == first ? 0 : place == inner ? inner_dim : -1; }
};

struct TensorImpl : Layout {
  explicit TensorImpl(const Layout& layout) : Layout(layout) {}
  explicit TensorImpl(Layout&& layout) : Layout(std::move(layout)) {}

  Edge edge{};  // where this tensor's gradient goes: to the op that made it, or to its own Leaf
  bool requires_grad = false;
  BatchMark batch{};
  std::shared_ptr<const Formula> formula{};
  std::uint64_t formula_version = 0;  // of the storage, when the formula was true
  // If it comes from a reduction over this many rows that no strategy has seen. It may yet meet a shard of as many.
  std::int64_t reduced_rows = 0;
};

[[noreturn]] void undefined_tensor();

struct Access {
  static const std::shared_ptr<TensorImpl>& pointer(const Tensor& tensor) { return tensor.impl_; }
  template <class From = Layout>
  static Tensor make(From&& layout) {
    Tensor tensor;
    tensor.impl_ = make_recycled<TensorImpl>(std::forward<From>(layout));
    return tensor;
  }
};

inline TensorImpl& impl(const Tensor& tensor) {
  if (!tensor.defined()) undefined_tensor();
  return *Access::pointer(tensor);
}

// detach(), as a constant: it says nothing of the batch.
inline Tensor constant_of(const Tensor& tensor) { return Access::make<const Layout&>(impl(tensor)); }

// The first element's address, on the tensor's device. Null for an undefined tensor.
template <class T = std::byte>
T* data(const Tensor& tensor) {
  if (!tensor.defined()) return nullptr;
  const TensorImpl& self = impl(tensor);
  if (self.numel == 0) return nullptr;
  if (self.storage->pager) page_in(*self.storage);
  auto* first =
      static_cast<std::byte*>(self.storage->block) + static_cast<std::size_t>(self.offset) * size_of(self.dtype);
  return static_cast<T*>(static_cast<void*>(first));
}

inline const Shape& strides(const Tensor& tensor) { return impl(tensor).strides; }
inline std::size_t byte_size(const Tensor& tensor) {
  return static_cast<std::size_t>(impl(tensor).numel) * size_of(impl(tensor).dtype);
}
inline bool is_partial(const Tensor& tensor) { return tensor.defined() && impl(tensor).storage->is_partial; }
// Call after changing a tensor that others may hold, so that a backward pass that saved it notices.
inline void mark_changed(const Tensor& tensor) {
  Storage& storage = *impl(tensor).storage;
  ++storage.version;
  if (storage.pager) tell_pager_of_write(storage);
}

// Makes all handles of `tensor` refer to the data of `source`. Its place in the graph stays.
inline void replace_data(const Tensor& tensor, const Tensor& source) {
  static_cast<Layout&>(impl(tensor)) = impl(source);
}

// The number of elements; an Error if a size is negative or the count overflows.
std::int64_t count_elements(const Shape& shape);
// How many of `count` items come before part `part`, when they are dealt to `parts` as evenly as they go: 10 over 4 is
// 3, 3, 2, 2, and so this gives 0, 3, 6, 8 and 10.
constexpr std::int64_t items_before(std::int64_t part, std::int64_t count, std::int64_t parts) {
  return count / parts * part + std::min(part, count % parts);
}
Shape row_major(const Shape& shape);
// Strides without gaps that keep the tensor's order of dimensions in memory.
Shape dense_strides(const Tensor& tensor);
// Whether the tensor lies in memory as these strides say; dimensions of size 1 do not count.
bool has_strides(const Tensor& tensor, const Shape& strides);
bool is_contiguous(const Tensor& tensor);
inline bool is_dense(const Tensor& tensor) {
  return is_contiguous(tensor) || has_strides(tensor, dense_strides(tensor));
}
// Whether expand() has made several elements share an address.
bool is_expanded(const Tensor& tensor);
// Whether this handle is the only way to reach its dense data, which may then be overwritten or kept.
bool is_sole_owner(const Tensor& tensor);

// Uninitialized tensors. `strides` must be dense.
Tensor empty(const Shape& shape, const Shape& strides, DType dtype, Device device);
Tensor empty(const Shape& shape, DType dtype, Device device);
// Row-major, with another tensor's dtype and device.
Tensor empty(const Shape& shape, const Tensor& like);
// With the tensor's order of dimensions in memory.
Tensor empty_like(const Tensor& tensor, DType dtype);
Tensor empty_like(const Tensor& tensor);

// Other sizes and strides on the same storage, starting `offset` elements after the tensor's first.
Tensor view(const Tensor& tensor, const Shape& shape, const Shape& strides, std::int64_t offset = 0);
// A dense tensor's elements in their order in memory.
inline Tensor flat_view(const Tensor& dense) { return view(dense, {impl(dense).numel}, {1}); }

// `dim` counted from the start; an Error that names `op` if a tensor of this shape has no such dimension.
int wrap_dim(const char* op, std::int64_t dim, const Shape& shape);

}  // namespace shoal::detail
