#include "engine/autograd/unseen.h"

#include <cmath>

#include "engine/autograd/formula.h"
#include "engine/copy.h"
#include "engine/runtime/warn.h"

namespace shoal::detail {
namespace {

Noise::Draw next_draw(const Shape& shape) {
  const Generator& state = generator();
  return {shape[0], count_elements(shape), (state.key * 31 + state.offset) * 31 + state.forks + 1};
}

}  // namespace

void note_read(const Tensor& tensor, double value) {
  const Formula* formula = formula_of(tensor);
  const bool of_shard = formula != nullptr && formula->of_shard;
  const LossScope* scope = innermost<LossScope>();
  const bool of_targets = formula != nullptr && scope != nullptr && scope->counting;  // which are not marked there
  const std::int64_t rows = of_targets ? scope->rows : of_shard ? formula->rows : impl(tensor).reduced_rows;
  Reads& reads = task_context().reads;
  const bool of_ranks = formula != nullptr && formula->count && formula->count->of_ranks;
  // What is read after the loss is for a log, and so is what comes from the zeros that stand for an output.
  const bool is_for_log = of_shard && (of_targets || (reads.after_loss && !task_context().scope));
  if ((rows == 0 && !of_ranks) || is_for_log) return;
  const bool is_clamped = formula != nullptr && formula->unclamped.defined();
  const bool is_sum = is_clamped || (formula != nullptr && formula->is_sum);
  if (is_sum) {
    const double excess = is_clamped && !formula->is_joined ? value - constant_of(formula->unclamped).item() : 0;
    reads.sums[reads.sum_count++ % reads.sums.size()] = {value, of_ranks ? Reads::all_ranks : rows, excess,
                                                         of_ranks ? INFINITY : formula->most, formula->is_joined};
  }
  if (of_ranks) return;
  reads.rows = rows;
  reads.counted_none = is_sum && value < 1 && !tensor.requires_grad();
  if (is_sum || value != std::floor(value)) return;
  if (std::exchange(reads.extreme, value) != value) reads.turns = {};
}

void note_number(double number, const Tensor& x) {
  Reads& reads = task_context().reads;
  if (reads.rows == 0 || task_context().in_backward) return;
  if (x.defined() && (x.dim() == 0 || (x.size(0) != reads.rows && impl(x).batch.dim() < 0))) return;
  // A short decimal is a constant, though perhaps in a branch that other shards do not take.
  if (std::abs(number * 100 - std::round(number * 100)) > 1e-9)
    reads.numbers = reads.numbers * 31 + std::hash<double>()(number);
}

void note_divisor(double number, const Tensor& x) {
  const std::int64_t rows = task_context().reads.summed_rows;
  if (rows <= 1 || number != static_cast<double>(rows) || impl(x).storage->role != Role::gradient) return;
  warn(Warning::unknown_count,
       "divide: a gradient that is summed over all ranks' rows is divided by {}. If that stands for this rank's rows "
       "alone, the result is not one device's. Take a mean as the loss, or divide by the rows of the whole batch in "
       "one step.",
       rows);
}

void note_factor(double number, const Tensor& x) {
  const std::int64_t rows = task_context().reads.summed_rows;
  if (is_unlike_a_constant(rows) && std::abs(number * static_cast<double>(rows) - 1) < 1e-6)
    note_divisor(static_cast<double>(rows), x);
}

void note_noise(const Tensor& like) {
  Noise::Draw& first = task_context().noise.like;
  if (first.rows == 0 && like.dim() > 0 && !in_wrapped_forward() && impl(like).storage->role != Role::parameter)
    first = next_draw(like.shape());
}

void note_noise(const Shape& shape) {
  Noise& noise = task_context().noise;
  if (shape.size() == 0 || shape[0] <= 1 || shape[0] != noise.by_shape.rows || in_wrapped_forward()) return;
  if (noise.draws == 0) noise.by_shape = next_draw(shape);
  if (count_elements(shape) == noise.by_shape.elements) ++noise.draws;
}

void note_drawn(const Tensor& numbers) {
  if (task_context().reads.after_forward || task_context().scope) impl(numbers).batch.indices = BatchMark::drawn;
}

std::uint64_t hash_of_sample(const Tensor& tensor) {
  if (tensor.numel() == 0 || tensor.device().is_meta()) return 1;
  std::int64_t span = 1;
  for (int dim = 0; dim < tensor.dim(); ++dim) span += (tensor.size(dim) - 1) * strides(tensor)[dim];
  const Tensor sample = view(tensor, {std::min<std::int64_t>(span, 1024)}, {1});
  std::string bytes(byte_size(sample), '\0');
  to_host(bytes.data(), sample.dtype(), sample);
  return std::hash<std::string>()(bytes) | 1;
}

bool may_hold_rows(const Tensor& tensor, int dim, std::int64_t rows) {
  // Inside a strategy's call every shard is marked.
  return impl(tensor).batch.place == BatchMark::unknown && rows > 1 && tensor.size(dim) == rows &&
         impl(tensor).storage->role != Role::parameter && !task_context().scope;
}

void note_if_rows(const Tensor& out, const Tensor& other, int dim) {
  BatchMark& batch = impl(out).batch;
  if (may_hold_rows(other, dim, batch.rows)) batch.unseen |= hash_of_sample(other);
}

}  // namespace shoal::detail
