// Where a shard's rows are in a tensor: which dimension holds them, and which of them. formula.h declares these.
#include <unordered_set>

#include "engine/autograd/formula.h"
#include "engine/autograd/unseen.h"

namespace shoal::detail {

void move_batch(const Tensor& out, int dim) {
  BatchMark& batch = impl(out).batch;
  if (batch.place < BatchMark::inner) return;
  const bool is_first = dim == 0 && (batch.place == BatchMark::first || out.size(0) == batch.rows);
  batch.place = is_first ? BatchMark::first : BatchMark::inner;
  batch.inner_dim = dim;
}

void pick_rows(const Tensor& out, const Tensor& x, int dim, std::int64_t first) {
  const BatchMark& batch = impl(x).batch;
  if (dim == batch.dim() && (out.size(dim) < x.size(dim) || batch.rows == 1) &&
      (x.size(dim) == batch.rows || batch.first_row >= 0))
    impl(out).batch.first_row = std::max<std::int64_t>(batch.first_row, 0) + first;
}

bool pairs_rows(const Tensor& a, const Tensor& b, const Tensor& out) {
  const BatchMark &left = impl(a).batch, &right = impl(b).batch;
  // A forward that loops over the first dimension may be going through time.
  if (is_one_row(a) && is_one_row(b) && left.first_row != right.first_row) {
    return out.numel() <= std::max(a.numel(), b.numel()) &&
           (left.is_cut || (left.place == BatchMark::row && !in_wrapped_forward()));
  }
  const auto has_all = [](const Tensor& x, const BatchMark& batch) {
    return batch.first_row < 0 && batch.dim() >= 0 && batch.dim() < x.dim() && x.size(batch.dim()) == batch.rows;
  };
  if (left.rows > 1 && (is_one_row(a) ? has_all(b, right) : is_one_row(b) && has_all(a, left)))  // as in z - z[0]
    return a.shape() == out.shape() && b.shape() == out.shape() && (left.is_cut || !in_wrapped_forward());
  if (left.dim() < 0 || right.dim() < 0 || left.rows <= 1 || a.shape() != b.shape()) return false;
  if (left.dim() != right.dim()) return a.shape() == out.shape();  // as in z.unsqueeze(0) - z.unsqueeze(1)
  // As in z[1:] - z[:-1]. A program that has dealt the rows itself may have put two batches one after the other.
  const std::int64_t shift = std::abs(left.first_row - right.first_row);
  return std::min(left.first_row, right.first_row) >= 0 && shift != 0 && out.numel() <= a.numel() &&
         left.dim() < a.dim() && (left.is_cut || shift < a.size(left.dim()));
}

bool is_of_weights_alone(const Tensor& tensor) {
  if (!tensor.requires_grad()) return false;

  const auto grows = [](const Shape& from, const Shape& to) {
    return to.size() > from.size() || count_elements(to) > count_elements(from);
  };
  std::vector<Node*> nodes{impl(tensor).edge.node.get()};
  std::unordered_set<const Node*> seen;
  for (std::size_t i = 0; i < nodes.size(); ++i) {
    if (const Leaf* leaf = nodes[i]->as_leaf(); leaf != nullptr && !leaf->is_parameter) return false;
    for (const Edge& edge : nodes[i]->inputs) {
      // Weights that are broadcast may get a copy for each row.
      if (!edge.node || (nodes[i]->inputs.size() == 1 && grows(nodes[i]->slot_of(0).shape, nodes[i]->outputs[0].shape)))
        return false;
      if (seen.insert(edge.node.get()).second) nodes.push_back(edge.node.get());
    }
  }
  return true;
}

void mark_broadcast(const Tensor& spread, const Tensor& x, const Tensor& other) {
  const BatchMark &own = impl(x).batch, &others = impl(other).batch;
  if (own.dim() == 0 && own.rows > 1 && spread.dim() > x.dim() && !others.is_shard())
    move_batch(spread, spread.dim() - x.dim());
  const int dim = own.dim(), other_dim = others.place == BatchMark::unknown ? 0 : others.dim();
  if (dim < 0 || dim >= x.dim() || other_dim < 0 || other_dim >= other.dim()) return;
  // Dimensions are matched from the end.
  const auto is_spread = [](const Tensor& t, int from_end) { return -from_end > t.dim() || t.size(from_end) == 1; };
  if (own.rows <= 1 || x.size(dim) != own.rows || other.size(other_dim) != own.rows ||
      !is_spread(other, dim - x.dim()) || !is_spread(x, other_dim - other.dim()))
    return;
  others.is_shard() ? mark_nonlinear(spread, "broadcasting") : note_if_rows(spread, other, 0);
}

bool is_one_row(const Tensor& tensor) {
  const BatchMark& batch = impl(tensor).batch;
  return batch.first_row >= 0 && (batch.place == BatchMark::row ||
                                  (batch.dim() >= 0 && batch.dim() < tensor.dim() && tensor.size(batch.dim()) == 1));
}

void reshape_batch(const Tensor& out, const Tensor& x) {
  const BatchMark& batch = impl(x).batch;
  if (batch.dim() < 0 || batch.dim() >= x.dim() || out.dim() == 0) return;
  if (batch.place == BatchMark::first && out.size(0) == batch.rows) return;
  // Each dimension spans the products of the sizes before it, without and with its own.
  std::int64_t from = 1;
  for (int dim = 0; dim < batch.dim(); ++dim) from *= x.size(dim);
  const std::int64_t to = from * x.size(batch.dim());
  int found = -1, candidates = 0;
  bool straddles = false;  // a dimension joins some of the rows with a part of something else
  std::int64_t before = 1;
  for (int dim = 0; dim < out.dim(); before *= out.size(dim++)) {
    const std::int64_t after = before * out.size(dim);
    straddles =
        straddles || (from < before && before < to && to < after) || (before < from && from < after && after < to);
    const bool holds = before <= from && to <= after && (from != to || before == after);
    if (!holds && (before < from || after > to || out.size(dim) != batch.rows)) continue;
    found = dim;
    ++candidates;
  }
  if (straddles && x.size(batch.dim()) == batch.rows && std::ranges::count(out.shape(), batch.rows) != 0)
    mark_nonlinear(out, "a reshape that mixes the rows (transpose instead)");
  // Cutting the first dimension into fewer than the rows, as in {views, rows, ...}, puts the batch behind it.
  if (batch.place != BatchMark::first || out.size(0) < x.size(0)) move_batch(out, candidates == 1 ? found : -2);
}

}  // namespace shoal::detail
