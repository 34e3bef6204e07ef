#include "engine/autograd/padding.h"

#include <algorithm>

#include "engine/autograd/formula.h"

namespace shoal::detail {

void note_lengths(const Tensor& lengths) {
  TaskContext& context = task_context();
  const bool in_parallel = context.has_peers || depends_on_shard(lengths);
  if (lengths.dim() != 1 || lengths.numel() > 1 << 16 || lengths.requires_grad() || context.in_backward ||
      !(in_parallel || lengths.device().is_cpu()))
    return;
  thread_local std::uint64_t turn = 0;
  context.reads.waits = turn < 100 || turn % 100 == 0;
  turn += in_parallel ? 1 : 0;
  if (!may_look_at(lengths)) return;
  const auto [shortest, longest] = std::ranges::minmax(lengths.to_vector<double>());
  context.reads.uneven = shortest < longest ? longest : 0;
}

Padding padding_along(const Tensor& x, std::bitset<Shape::max_size> dims, Padding::Use use) {
  const Reads& reads = task_context().reads;
  const BatchMark& batch = impl(x).batch;
  if (reads.extreme <= 1 || batch.dim() < 0 || batch.rows == 0 || batch.is_selected ||
      (use != Padding::in_mean && reads.uneven != reads.extreme))
    return {};
  for (int dim = 0; dim < x.dim(); ++dim) {
    const double size = static_cast<double>(x.size(dim)) / static_cast<double>(dim == batch.dim() ? batch.rows : 1);
    if (dims[dim] && size > 1 && (size == reads.extreme || size == reads.extreme - 1))  // tokens may be shifted by one
      return {use, static_cast<std::uint16_t>(x.dim() * Shape::max_size + dim), static_cast<std::uint32_t>(size)};
  }
  return {};
}

bool may_look_at(const Tensor& x) {
  return x.device().is_cpu() || (task_context().reads.waits && !x.device().is_meta());
}

void pick_step(const Tensor& out, const Tensor& x, int dim, std::int64_t place) {
  const BatchMark& batch = impl(x).batch;
  if (batch.padding.use != Padding::in_last_step || x.size(dim) != batch.padding.length || batch.dim() < 0 ||
      dim == batch.dim() || is_one_row(x))
    return;
  bool& loops = task_context().reads.loops_over_steps;
  loops = loops || place != x.size(dim) - 1;
  if (!loops) impl(out).batch.padding.use = Padding::seen;
}

}  // namespace shoal::detail
