// sort and topk. The kernel finds the places, and gather() gives the values and their gradient.
#include "engine/autograd/formula.h"
#include "ops/index.h"
#include "ops/op.h"
#include "ops/reduce.h"

namespace shoal {

using namespace detail;

namespace {

Sorted first_in_order(const char* name, const Tensor& x, std::optional<std::int64_t> count, int dim, bool descending) {
  const Op op(name, x);
  if (x.dim() == 0) {
    const Sorted one = first_in_order(name, x.unsqueeze(0), count, dim, descending);
    return {one.values.squeeze(0), one.indices.squeeze(0)};
  }
  const int d = op.dim(dim, x);
  const std::int64_t n = x.size(d), k = count.value_or(n);
  op.require(k >= 0 && k <= n, "k is {}, but dimension {} of {} has {} elements.", k, dim, x.shape(), n);
  const Tensor rows = as_contiguous(x.detach().to(wide(facts_of(x.dtype()).summed_as)).transpose(d, -1));
  const Tensor places = empty(with_size(rows.shape(), -1, k), DType::int64, x.device());
  if (places.numel() != 0) op->sort(places.reshape({-1, k}), rows.reshape({-1, n}), descending);
  Sorted result{{}, places.transpose(d, -1).contiguous()};
  follow_batch(name, NodeKind::op, {&result.indices, 1}, {&x, 1});
  if (depends_on_shard(x)) impl(result.indices).batch.indices = BatchMark::chosen;
  mark_if_across_rows(result.indices, x, d, name);
  result.values = gather(x, d, result.indices);
  return result;
}

}  // namespace

template <class>
Sorted sort(const Tensor& x, int dim, bool descending) {
  return first_in_order("sort", x, {}, dim, descending);
}
template <class>
Sorted topk(const Tensor& x, std::int64_t k, int dim, bool largest) {
  return first_in_order("topk", x, k, dim, largest);
}

SHOAL_INSTANTIATE(sort)
SHOAL_INSTANTIATE(topk)

}  // namespace shoal
