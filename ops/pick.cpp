// Picking by index, and adding at indices. Each is the other's gradient.
#include <algorithm>

#include "engine/autograd/formula.h"
#include "ops/create.h"
#include "ops/index.h"
#include "ops/math.h"
#include "ops/op.h"

namespace shoal {

using namespace detail;

namespace {

// Converted to int64, a mask would pick slices 0 and 1.
void refuse_mask(const Op& op, const Tensor& indices) {
  op.require(indices.dtype() != DType::boolean,
             "the indices are a boolean mask, but must be int64 positions. Write x[mask], or keep the shape and write "
             "masked_fill(x, ~mask, 0).");
}

// Picks from a table with any strides, by the place of each element in memory.
void pick_by_places(const Tensor& out, const Tensor& table, int dim, const Tensor& indices, bool each) {
  const Shape single(std::vector<std::int64_t>(table.shape().size(), 1));
  const auto along = [&](int axis, const Tensor& list) { return list.reshape(with_size(single, axis, list.numel())); };
  Tensor places = (each ? indices : along(dim, indices)) * strides(table)[dim];
  std::int64_t last = 0;
  for (int axis = 0; axis < table.dim(); ++axis) {
    const std::int64_t size = table.size(axis), stride = strides(table)[axis];
    if (axis != dim) places = places + along(axis, arange(size, {.device = table.device()})) * stride;
    last += (size - 1) * stride;
  }
  kernels(out.device()).pick(out, view(table, {last + 1}, {1}), as_contiguous(places), {1, last + 1, 1}, false);
}

struct Picking {
  int dim;
  bool each;                  // there is an index for each element, and not for each slice
  std::int64_t skipped = -1;  // this index gets no gradient
};

// `message` formats a bad index and the limit.
Picking checked(const Op& op, const Tensor& x, int dim, const Tensor& indices, bool each, const char* message) {
  op.require(indices.dtype() == DType::int64,
             "the indices are {}, but must be int64. Convert them with to(DType::int64).", indices.dtype());
  op->check_indices(as_contiguous(indices), x.size(dim), x.size(dim) == 0 ? INT64_MIN : 0, message);
  return {dim, each};
}

void add_at(const Tensor& sum, const Tensor& indices, const Tensor& source, Picking how) {
  const Tensor table = as_contiguous(sum);
  kernels(sum.device())
      .pick_grad(table, as_contiguous(source), as_contiguous(indices), extent_around(sum.shape(), how.dim), how.each);
  if (!is_contiguous(sum)) copy_into(sum, table);
}

Tensor added(const char* name, const Tensor& x, const Tensor& indices, const Tensor& source, Picking how);

Tensor picked(const char* name, const Tensor& x, const Tensor& indices, const Shape& shape, Picking how) {
  const Tensor out = empty(shape, x), list = as_contiguous(indices);
  // Copying a data set for each batch would be quadratic. In a backward pass, indices may be skipped ones.
  if (!is_contiguous(x) && out.numel() < x.numel() / 16 && !task_context().in_backward) {
    pick_by_places(out, x, how.dim, list.detach(), how.each);
  } else {
    kernels(x.device()).pick(out, as_contiguous(x), list, extent_around(x.shape(), how.dim), how.each);
  }
  return differentiable(
      record(name, out, {x, indices}, [name, list = saved_for(x, list), how](const Tensor& grad, const Node& node) {
        const Tensor places = how.skipped < 0 ? *list : masked_fill(*list, *list == how.skipped, -1);
        if (creating_graph()) {
          const Tensor zeros = filled({}, 0, grad.dtype(), grad.device()).expand(node.slot_of(0).shape);
          return Gradients{added(name, zeros, places, grad, how), {}};
        }
        add_to_input(node, 0, [&](const Tensor& sum) { add_at(sum, places, grad, how); });
        return Gradients(2);
      }));
}

Tensor added(const char* name, const Tensor& x, const Tensor& indices, const Tensor& source, Picking how) {
  const Tensor out = empty(x.shape(), x);
  copy_into(out, x);
  add_at(out, indices, source, how);
  return differentiable(record(
      name, out, {x, source},
      [name, list = saved_for(source, indices), shape = source.shape(), how](const Tensor& grad, const Node& node) {
        return Gradients{grad, node.needs(1) ? picked(name, grad, *list, shape, how) : Tensor()};
      }));
}

bool are_distinct(std::vector<std::int64_t> places) {
  std::ranges::sort(places);
  return std::ranges::adjacent_find(places) == places.end();
}

// Whether the indices put all of a shard's rows in another order. Those on a GPU are not read.
bool shuffles_rows(const Tensor& x, int dim, const Tensor& indices) {
  const BatchMark& batch = impl(x).batch;
  if (dim != batch.dim() || x.size(dim) != batch.rows || indices.numel() != batch.rows || !indices.device().is_cpu() ||
      depends_on_shard(indices) || in_wrapped_forward())
    return false;
  const auto places = indices.to_vector<std::int64_t>();
  return !std::ranges::is_sorted(places) && are_distinct(places);
}

// Whether each row's part of the places points into that row's part of `size`.
bool stay_in_their_rows(const std::vector<std::int64_t>& places, std::int64_t size, std::int64_t rows) {
  if (size == rows || std::ssize(places) % rows != 0) return false;
  for (std::int64_t i = 0; i < std::ssize(places); ++i) {
    if (places[i] / (size / rows) != i / (std::ssize(places) / rows)) return false;
  }
  return true;
}

// Whether each of a shard's rows or tokens gets others at random, as its negatives.
bool draws_rows(const Tensor& x, int dim, const Tensor& indices) {
  const BatchMark& batch = impl(x).batch;
  const std::int64_t size = x.size(dim);
  if (impl(indices).batch.indices != BatchMark::drawn || dim != batch.dim() || batch.rows == 0 || size == 0 ||
      size % batch.rows != 0 || indices.numel() == 0 || indices.numel() % size != 0)
    return false;
  return size == batch.rows ||
         (indices.device().is_cpu() && !stay_in_their_rows(indices.to_vector<std::int64_t>(), size, batch.rows));
}

Tensor pick(const Op& op, const Tensor& x, int dim, const Tensor& indices, const Shape& shape, bool each,
            const char* message) {
  Tensor out = picked(op.name(), x, indices, shape, checked(op, x, dim, indices, each, message));
  if (draws_rows(x, dim, indices)) mark_nonlinear(out, "picking rows at random");
  if (shuffles_rows(x, dim, indices)) mark_nonlinear(out, "putting the rows in another order");
  return out;
}

// The corner of x that `index` covers. Along `dim`, if there is one, all of x stays.
Tensor corner(const Op& op, Tensor x, const Tensor& index, int dim) {
  for (int d = 0; d < std::max(x.dim(), index.dim()); ++d) {
    op.require(x.dim() == index.dim() && (d == dim || index.size(d) <= x.size(d)),
               "the index {} must have as many dimensions as the tensor {}, and fit into it. Nothing broadcasts: use "
               "expand().",
               index.shape(), x.shape());
    if (d != dim && index.size(d) != x.size(d)) x = x.narrow(d, 0, index.size(d));
  }
  return x;
}

bool autocast_mixes(const Tensor& x, const Tensor& source) {
  return task_context().autocast && is_bfloat16(x) != is_bfloat16(source);
}

void require_addable(const Op& op, const Tensor& x, const Tensor& source) {
  op.require(
      x.dtype() == source.dtype() && size_of(x.dtype()) > 1,
      "the tensor is {} and the source {}, but they must have one dtype, floating or int64. Convert with to(DType).",
      x.dtype(), source.dtype());
}

// Whether the sums are each one row's own: of the nodes of its graph, or of its tokens that an expert has had.
bool keeps_rows_apart(const Tensor& x, const Tensor& indices, const Tensor& source, Picking how) {
  const BatchMark& batch = impl(source).batch;
  const std::int64_t size = x.size(how.dim);
  const bool is_list = !how.each || (how.dim == 0 && indices.dim() == 2 && strides(indices)[1] == 0);
  if (!is_list || batch.rows == 0 || size % batch.rows != 0) return false;
  if (!depends_on_shard(indices)) return batch.is_cut;
  // Only indices that a mask has selected are read on a GPU, where that has made the host wait already.
  const bool is_selected = impl(indices).batch.is_selected;
  if (is_selected ? !batch.is_cut || x.device().is_meta() : !indices.device().is_cpu()) return false;
  const Tensor list = how.each ? view(indices, {indices.size(0)}, {strides(indices)[0]}) : indices;
  const auto places = list.to_vector<std::int64_t>();
  if (!is_selected)
    return stay_in_their_rows(places, size, batch.rows) || (in_wrapped_forward() && are_distinct(places));
  return are_distinct(places) || (size == batch.rows && std::ranges::is_sorted(places));
}

// Sums of a shard's rows by class, say, are not the whole batch's.
Tensor sums_by_index(const Op& op, const Tensor& x, const Tensor& indices, const Tensor& source, Picking how) {
  Tensor out = added(op.name(), x, indices, source, how);
  if (formula_of(indices) != nullptr) follow_all(op.name(), out, {x, source, indices});
  if (how.dim == 0) mark_reduced(out, indices);
  const bool of_rows = how.dim == impl(source).batch.dim() || impl(indices).batch.dim() == (how.each ? how.dim : 0);
  const bool may_be_nodes = in_wrapped_forward() && impl(indices).batch.indices != BatchMark::chosen;
  if (of_rows && !may_be_nodes && !depends_on_shard(x) && !keeps_rows_apart(x, indices, source, how))
    mark_across_rows(out, depends_on_shard(source) ? source : indices, op.name());
  return out;
}

Tensor at_least_1d(const Tensor& x) { return x.dim() == 0 ? x.unsqueeze(0) : x; }

// The rows of x where a 1-D mask is set.
Tensor rows_where(const Op& op, const Tensor& x, const Tensor& mask) {
  const Tensor flags = as_contiguous(mask.detach().to("cpu")), places = empty({mask.numel() + 1}, DType::int64, "cpu");
  const auto* flag = data<std::uint8_t>(flags);
  auto* place = data<std::int64_t>(places);
  std::int64_t count = 0;
  for (std::int64_t i = 0, end = mask.numel(); i < end; count += flag[i++]) place[count] = i;
  const Tensor indices = places.narrow(0, 0, count).to(x.device());
  follow_batch(op.name(), NodeKind::op, {&indices, 1}, {&mask, 1});
  Tensor out = picked(op.name(), x, indices, with_size(x.shape(), 0, count), {0, false});
  impl(out).batch.is_selected = true;
  return out;
}

}  // namespace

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

Tensor embedding(const Tensor& indices, const Tensor& weight) { return embedding(indices, weight, std::nullopt); }

template <class>
Tensor embedding(const Tensor& indices, const Tensor& weight, std::optional<std::int64_t> padding_idx) {
  const Op op("embedding", indices, weight);
  op.require(weight.dim() == 2, "the weight has shape {}, but must be [count, features].", weight.shape());
  Picking picking =
      checked(op, weight, 0, indices, false, "embedding: index {} is out of range for a table of {} rows.");
  if (padding_idx) {
    op.require(*padding_idx >= -weight.size(0) && *padding_idx < weight.size(0),
               "padding_idx is {}, but the table has {} rows.", *padding_idx, weight.size(0));
    picking.skipped = *padding_idx + (*padding_idx < 0 ? weight.size(0) : 0);
  }
  Tensor out = picked(op.name(), weight, indices, with_dim(indices.shape(), indices.dim(), weight.size(1)), picking);
  if (const int batch = impl(indices).batch.dim(); batch > 0) move_batch(out, batch);
  if (draws_rows(weight, 0, indices)) mark_nonlinear(out, "picking rows at random");
  return out;
}

template <class>
Tensor gather(const Tensor& x, int dim, const Tensor& index) {
  const Op op("gather", x, index);
  if (x.dim() == 0 || index.dim() == 0) return gather(at_least_1d(x), dim, at_least_1d(index)).reshape(index.shape());
  refuse_mask(op, index);
  const int d = op.dim(dim, x);
  return pick(op, corner(op, x, index, d), d, index, index.shape(), true,
              "gather: index {} is out of range for a dimension of size {}.");
}

template <class>
Tensor scatter_add(const Tensor& x, int dim, const Tensor& index, const Tensor& source) {
  if (autocast_mixes(x, source)) return scatter_add(widened(x), dim, index, widened(source));
  const Op op("scatter_add", x, index, source);
  if (x.dim() == 0 || index.dim() == 0 || source.dim() == 0)
    return scatter_add(at_least_1d(x), dim, at_least_1d(index), at_least_1d(source)).reshape(x.shape());
  require_addable(op, x, source);
  const int d = op.dim(dim, x);
  const Picking how =
      checked(op, x, d, index, true, "scatter_add: index {} is out of range for a dimension of size {}.");
  Tensor places = index, values = corner(op, source, index, -1);
  corner(op, x.detach(), index, d);
  for (int other = 0; other < x.dim(); ++other) {  // make the index cover all of x, with entries that are skipped
    if (other == d || index.size(other) == x.size(other)) continue;
    const Shape margin = with_size(places.shape(), other, x.size(other) - index.size(other));
    places = cat({places, filled(margin, -1, DType::int64, x.device())}, other);
    values = cat({values, filled(margin, 0, x.dtype(), x.device())}, other);
  }
  return sums_by_index(op, x, places, values, how);
}

template <class>
Tensor index_add(const Tensor& x, int dim, const Tensor& indices, const Tensor& source) {
  if (autocast_mixes(x, source)) return index_add(widened(x), dim, indices, widened(source));
  const Op op("index_add", x, indices, source);
  if (x.dim() == 0) return index_add(at_least_1d(x), dim, indices, at_least_1d(source)).squeeze(0);
  require_addable(op, x, source);
  const int d = op.dim(dim, x);
  op.require(indices.dim() <= 1 && source.shape() == with_size(x.shape(), d, indices.numel()),
             "the source {} must have one slice of the tensor {} along dimension {} for each of the 1-D indices {}.",
             source.shape(), x.shape(), dim, indices.shape());
  return sums_by_index(
      op, x, indices, source,
      checked(op, x, d, indices, false, "index_add: index {} is out of range for a dimension of size {}."));
}

template <class>
Tensor masked_select(const Tensor& x, const Tensor& mask) {
  const Op op("masked_select", x, mask);
  op.require(mask.dtype() == DType::boolean, "the mask is {}, but must be boolean. Write mask != 0.", mask.dtype());
  const Shape shape = broadcast(op, x.shape(), mask.shape());
  return rows_where(op, x.expand(shape).flatten(), mask.expand(shape).flatten());
}

Tensor Tensor::operator[](const Tensor& index) const {
  const Op op("operator[]", *this, index);
  if (index.dtype() == DType::boolean) {
    op.require(index.dim() > 0 && index.dim() <= dim() &&
                   std::equal(index.shape().begin(), index.shape().end(), shape().begin()),
               "the mask {} must have the first dimensions of the tensor {}.", index.shape(), shape());
    return rows_where(op, flatten(0, index.dim() - 1), index.flatten());
  }
  op.require(dim() > 0, "a scalar has no rows.");
  Shape sizes = index.shape();
  for (int d = 1; d < dim(); ++d) sizes.push_back(size(d));
  Tensor out = pick(op, *this, 0, index, sizes, false, "operator[]: index {} is out of range for {} rows.");
  const int batch = impl(*this).batch.dim(), of_index = impl(index).batch.dim();
  if (batch > 0 || (batch < 0 && of_index > 0)) move_batch(out, batch > 0 ? batch + index.dim() - 1 : of_index);
  return out;
}

template Tensor embedding<>(const Tensor&, const Tensor&, std::optional<std::int64_t>);
SHOAL_INSTANTIATE(gather)
SHOAL_INSTANTIATE(scatter_add)
SHOAL_INSTANTIATE(index_add)
SHOAL_INSTANTIATE(masked_select)

}  // namespace shoal
