#include "engine/autograd/padding.h"

#include <algorithm>

#include "engine/autograd/formula.h"

namespace shoal::detail {

void note_lengths(const Tensor& lengths, const Tensor& largest) {
  TaskContext& context = task_context();
  const bool in_parallel = context.has_peers || depends_on_shard(lengths);
  if (lengths.dim() != 1 || lengths.numel() > 1 << 16 || lengths.requires_grad() || context.in_backward ||
      !(in_parallel || lengths.device().is_cpu()))
    return;
  thread_local std::uint64_t turn = 0;
  context.reads.waits = turn < 100 || turn % 100 == 0;
  turn += in_parallel ? 1 : 0;
  if (!may_look_at(lengths)) return;
  // Every amax of a list comes here, so on a CPU nothing is copied, and the search ends at the first shorter row.
  const Tensor all = constant_of(lengths).to("cpu");
  const double longest = constant_of(largest).item();
  std::int64_t row = 0;
  dispatch(all.dtype(), [&]<class T>(T) {
    const T* values = data<T>(all);
    while (row < all.numel() && !(static_cast<double>(values[row * strides(all)[0]]) < longest)) ++row;
  });
  context.reads.uneven = row < all.numel() ? longest : 0;
  context.reads.first_short = row;
}

Padding padding_along(const Tensor& x, std::bitset<Shape::max_size> dims, Padding::Use use) {
  Reads& reads = task_context().reads;
  const BatchMark& batch = impl(x).batch;
  if (reads.extreme <= 1 || batch.dim() < 0 || batch.rows == 0 || batch.is_selected ||
      (batch.rows > 1 && is_one_row(x)))
    return {};
  // A criterion that is asked for its counts meets the turns of another forward pass.
  const LossScope* scope = innermost<LossScope>();
  const auto turn = static_cast<std::int16_t>(--reads.turns[use] - (scope != nullptr && scope->counting ? 1 << 14 : 0));
  const bool has_shorter = reads.uneven == reads.extreme && reads.first_short < batch.rows;
  if (use != Padding::in_sum && use != Padding::in_mean && !has_shorter) return {};
  for (int dim = 0; dim < x.dim(); ++dim) {
    const double size = static_cast<double>(x.size(dim)) / static_cast<double>(dim == batch.dim() ? batch.rows : 1);
    if (dims[dim] && size > 1 && std::abs(size - reads.extreme) <= 1 &&
        size == std::floor(size))  // with a token more or less
      return {use, turn, static_cast<std::uint32_t>(size)};
  }
  return {};
}

bool may_look_at(const Tensor& x) {
  return x.device().is_cpu() || (task_context().reads.waits && !x.device().is_meta());
}

Padding unmasked_padding(const Tensor& x, int dim, double floor, Padding::Use use) {
  const Padding padding = padding_along(x, dim, use);
  if (padding.use == Padding::none || x.numel() == 0 || !may_look_at(x)) return {};
  const Tensor ends = constant_of(x).slice(dim, 0, x.size(dim), x.size(dim) - 1);
  return std::ranges::min(ends.to_vector<double>()) > floor ? padding : Padding();
}

void divide_padding(const Tensor& out, const Tensor& a, const Tensor& b) {
  Padding& padding = impl(out).batch.padding;
  const bool by_mask = padding.use == Padding::in_mean && !b.requires_grad() && b.dim() > 0;
  const bool by_weights = padding.use == Padding::in_softmax && impl(a).batch.padding == impl(b).batch.padding;
  if (by_mask || by_weights) padding = {};
}

void divide_by_length(const Tensor& out, double number) {
  const BatchMark& batch = impl(out).batch;
  if (batch.padding.use == Padding::in_sum && number == batch.padding.length)
    impl(out).batch.padding.use = Padding::in_mean;
}

void pick_step(const Tensor& out, const Tensor& x, int dim, std::int64_t place) {
  const BatchMark& batch = impl(x).batch;
  if (batch.padding.use != Padding::in_last_step || x.size(dim) != batch.padding.length || batch.dim() < 0 ||
      dim == batch.dim() || is_one_row(x))
    return;
  impl(out).batch.padding.use = place == x.size(dim) - 1 ? Padding::in_recurrence : Padding::in_loop;
}

}  // namespace shoal::detail
