// Which dimension holds the batch after a view or a reduction. formula.h declares these.
#include "engine/autograd/formula.h"

namespace shoal::detail {

void move_batch(const Tensor& out, int dim) {
  BatchMark& batch = impl(out).batch;
  if (batch.place < BatchMark::inner) return;
  const bool is_first = dim == 0 && (batch.place == BatchMark::first || out.size(0) == batch.rows);
  batch = {is_first ? BatchMark::first : BatchMark::inner, batch.rows, dim};
}

void reshape_batch(const Tensor& out, const Tensor& x) {
  const BatchMark& batch = impl(x).batch;
  if (batch.dim() < 0 || batch.dim() >= x.dim() || out.dim() == 0) return;
  // Cutting the first dimension into fewer than the rows, as in {views, rows, ...}, puts the batch behind it.
  if (batch.place == BatchMark::first && (out.size(0) >= x.size(0) || out.size(0) == batch.rows)) return;
  // Each dimension spans the products of the sizes before it, without and with its own.
  std::int64_t from = 1;
  for (int dim = 0; dim < batch.dim(); ++dim) from *= x.size(dim);
  const std::int64_t to = from * x.size(batch.dim());
  int found = -1, candidates = 0;
  std::int64_t before = 1;
  for (int dim = 0; dim < out.dim(); before *= out.size(dim++)) {
    const std::int64_t after = before * out.size(dim);
    const bool holds = before <= from && to <= after && (from != to || before == after);
    if (!holds && (before < from || after > to || out.size(dim) != batch.rows)) continue;
    found = dim;
    ++candidates;
  }
  move_batch(out, candidates == 1 ? found : -1);
}

}  // namespace shoal::detail
