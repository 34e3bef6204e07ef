// A whole sequence is one node, so that the weight's gradient is one large product instead of one for each step.
#include "ops/recurrence.h"

#include "ops/matmul.h"
#include "ops/reduce.h"

namespace shoal::detail {
namespace {

// The order of the steps. The states are kept in time + 1 rows: step t goes from row t to t + 1, or in reverse back.
struct Steps {
  std::int64_t count;
  bool reverse;

  std::int64_t time(std::int64_t step) const { return reverse ? count - 1 - step : step; }
  std::int64_t before(std::int64_t time) const { return reverse ? time + 1 : time; }
  std::int64_t after(std::int64_t time) const { return reverse ? time : time + 1; }
};

// x[index] of a row-major tensor, outside the graph.
Tensor row(const Tensor& x, std::int64_t index) {
  return view(x, {x.size(1), x.size(2)}, {x.size(2), 1}, index * x.size(1) * x.size(2));
}

Tensor dense_or_zeros(const Tensor& grad, const Slot& slot) {
  return grad.defined() ? as_contiguous(grad) : filled(slot.shape, 0, slot.dtype, slot.device);
}

struct RecurrenceGradient {
  Cell cell;
  Steps steps;
  Saved h, memory, gates, weight;

  Gradients operator()(Gradients& grads, const Node& node) const {
    const Tensor grad = dense_or_zeros(grads[0], node.outputs[0]), w = as_contiguous(*weight);
    const Tensor carried = copy_of(dense_or_zeros(grads[1], node.outputs[1])),
                 later = dense_or_zeros({}, node.outputs[1]);
    const Tensor to_input = empty(with_size(grad.shape(), 2, w.size(0)), grad);
    const Tensor to_hidden = cell == Cell::lstm ? to_input : empty_like(to_input);
    const Tensor memories = *memory, kept = *gates;
    const Kernels& k = kernels(grad.device());
    for (std::int64_t step = steps.count - 1; step >= 0 && grad.numel() != 0; --step) {
      const std::int64_t t = steps.time(step);
      k.cell_grad(cell, row(to_input, t), row(to_hidden, t), carried, row(grad, t), later, row(kept, t),
                  row(memories, steps.after(t)), row(memories, steps.before(t)));
      if (step > 0 || node.needs(3)) k.matmul(later, row(to_hidden, t), w, {});
    }
    const Tensor terms = to_hidden.flatten(0, 1), earlier = (*h).narrow(0, steps.before(0), steps.count).flatten(0, 1);
    return {to_input, node.needs(1) ? matmul(terms.transpose(0, 1), earlier) : Tensor(),
            node.needs(2) ? sum(terms, 0) : Tensor(), later, carried};
  }
};

}  // namespace

Tensor recur(const Op& op, Cell cell, const Tensor& from_input, const Tensor& weight, const Tensor& bias,
             CellState& state, bool reverse) {
  const std::vector inputs{from_input, weight, bias, state.h, state.memory};
  if (std::ranges::any_of(inputs, is_bfloat16)) {  // rounding the state at each step would add up
    state = {widened(state.h), widened(state.memory)};
    const Tensor out = recur(op, cell, widened(from_input), widened(weight), widened(bias), state, reverse);
    state = {state.h.to(weight.dtype()), state.memory.to(weight.dtype())};
    return out.to(weight.dtype());
  }
  const bool needed = should_record(inputs);
  const Steps steps{from_input.size(0), reverse};
  const std::int64_t batch = from_input.size(1), hidden = weight.size(1);
  const Tensor terms = as_contiguous(from_input), shift = bias.defined() ? as_contiguous(bias) : bias;
  const Tensor h = empty({steps.count + 1, batch, hidden}, terms), memory = empty_like(h);
  const Tensor gates = empty({needed ? steps.count : 1, batch, 4 * hidden}, terms);
  const Tensor from_hidden = empty({batch, weight.size(0)}, terms);
  // A product is faster with a row-major matrix, which over a few steps repays the copy.
  const Tensor transposed = as_contiguous(weight.detach()).transpose(0, 1);
  const Tensor w = steps.count >= 4 ? as_contiguous(transposed) : transposed;

  copy_into(row(h, steps.before(steps.time(0))), state.h);
  copy_into(row(memory, steps.before(steps.time(0))), state.memory);
  for (std::int64_t step = 0; step < steps.count && batch != 0; ++step) {
    const std::int64_t t = steps.time(step);
    op->matmul(from_hidden, row(h, steps.before(t)), w, shift);
    op->cell(cell, row(h, steps.after(t)), row(memory, steps.after(t)), row(gates, needed ? t : 0), row(terms, t),
             from_hidden, row(memory, steps.before(t)));
  }

  const std::int64_t last = steps.time(steps.count - 1);
  const std::vector outputs{h.narrow(0, steps.after(0), steps.count), row(memory, steps.after(last))};
  record_many(op.name(), outputs, inputs,
              RecurrenceGradient{cell, steps, Saved(h, needed), Saved(memory, needed), Saved(gates, needed),
                                 Saved(weight, needed)});
  state = {cell == Cell::lstm ? outputs[0][last] : outputs[1], outputs[1]};
  return outputs[0];
}

}  // namespace shoal::detail
