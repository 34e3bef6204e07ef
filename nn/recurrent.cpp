#include "nn/recurrent.h"

#include <cmath>

#include "engine/autograd/formula.h"
#include "engine/autograd/padding.h"
#include "nn/init.h"
#include "ops/create.h"
#include "ops/index.h"
#include "ops/matmul.h"
#include "ops/normalize.h"
#include "ops/recurrence.h"

namespace shoal {
namespace detail {
namespace {

const char* name_of(Cell cell) { return cell == Cell::lstm ? "LSTM" : "GRU"; }

}  // namespace

Recurrent::Recurrent(Cell cell, std::int64_t input_size, std::int64_t hidden_size, nn::RecurrentOptions options)
    : cell_(cell), options_(options) {
  require(input_size > 0 && hidden_size > 0 && options.num_layers > 0,
          "{}: input_size is {}, hidden_size {} and num_layers {}, but each must be at least 1.", name_of(cell),
          input_size, hidden_size, options.num_layers);
  require(options.dropout >= 0 && options.dropout <= 1, "{}: the dropout is {}, but must be from 0 to 1.",
          name_of(cell), options.dropout);
  const double bound = 1 / std::sqrt(static_cast<double>(hidden_size));
  const auto drawn = [bound](const Shape& shape) {
    const Tensor values = zeros(shape);
    nn::init::uniform_(values, -bound, bound);
    return nn::Parameter(values);
  };
  const std::int64_t directions = options.bidirectional ? 2 : 1, terms = (cell == Cell::lstm ? 4 : 3) * hidden_size;
  for (std::int64_t i = 0; i < options.num_layers * directions; ++i) {
    all_weights.push_back({drawn({terms, i < directions ? input_size : directions * hidden_size}),
                           drawn({terms, hidden_size}), options.bias ? drawn({terms}) : nn::Parameter(),
                           options.bias ? drawn({terms}) : nn::Parameter()});
  }
}

void Recurrent::visit(nn::Visitor& visitor) {
  const std::size_t directions = options_.bidirectional ? 2 : 1;
  for (std::size_t i = 0; i < all_weights.size(); ++i) {
    const std::string names = fmt::format("weight_ih_l{0}{1}, weight_hh_l{0}{1}, bias_ih_l{0}{1}, bias_hh_l{0}{1}",
                                          i / directions, i % directions == 1 ? "_reverse" : "");
    Weights& each = all_weights[i];
    visitor.members(names.c_str(), each.weight_ih, each.weight_hh, each.bias_ih, each.bias_hh);
  }
}

Tensor Recurrent::run(const Tensor& x, std::vector<Tensor>& state) const {
  const Tensor &first_weight = all_weights[0].weight_ih, &h = state.front(), &memory = state.back();
  const Op op(name_of(cell_), x, first_weight, h, memory);
  op.require_floating({x, first_weight, h, memory});
  const bool batched = x.dim() == 3, batch_first = batched && options_.batch_first;
  op.require((batched || x.dim() == 2) && x.size(-1) == first_weight.size(1) && x.size(batch_first ? 1 : 0) > 0,
             "the input has shape {}, but must be [{}, {}] with a time of at least 1.", x.shape(),
             options_.batch_first ? "batch, time" : "time, batch", first_weight.size(1));
  Tensor sequence = batch_first ? x.transpose(0, 1) : batched ? x : x.unsqueeze(1);
  const Shape full{std::ssize(all_weights), sequence.size(1), all_weights[0].weight_hh.size(1)};
  const Shape wanted = batched ? full : without_dim(full, 1);
  op.require(h.defined() == memory.defined(), "the state needs both h and c, or neither.");
  for (const Tensor& given : state) {
    if (!given.defined()) continue;
    op.require(
        given.shape() == wanted,
        "the state has shape {}, but for the input {} it must be {}. It begins with layers * directions, with or "
        "without batch_first.",
        given.shape(), x.shape(), wanted);
  }
  const auto first_state = [&](const Tensor& given, std::int64_t i) {
    return given.defined() ? given.reshape(full)[i] : filled({full[1], full[2]}, 0, x.dtype(), x.device());
  };

  std::vector<Tensor> last_h, last_memory;
  for (std::int64_t layer = 0; layer < options_.num_layers; ++layer) {
    sequence = dropout(sequence, options_.dropout, training() && layer > 0).contiguous();
    const auto pass = [&](bool reverse) {
      const std::int64_t i = std::ssize(last_h);
      const Weights& w = all_weights[i];
      CellState now{first_state(h, i), first_state(memory, i)};
      const Tensor terms = linear(sequence, w.weight_ih, w.bias_ih);
      mark_if_across_rows(terms, x, batch_first ? 1 : 0,
                          "a recurrence along the batch (set .batch_first, or the strategy's .dim)");
      const Op pinned(op.name(), terms, w.weight_hh, w.bias_hh);  // a rank with no rows must fetch sharded ones too
      Tensor out = recur(pinned, cell_, terms, w.weight_hh, w.bias_hh, now, reverse);
      if (impl(terms).batch.dim() == 1) {
        move_batch(out, 1);
        for (const Tensor& last : {now.h, cell_ == Cell::lstm ? now.memory : now.h}) move_batch(last, 0);
      }
      mark_padding(out, padding_along(terms, 0, reverse ? Padding::in_recurrence : Padding::in_last_step));
      const Padding in_state = padding_along(terms, 0, Padding::in_recurrence);
      for (const Tensor& last : {now.h, now.memory}) mark_padding(last, in_state);
      last_h.push_back(now.h);
      last_memory.push_back(now.memory);
      return out;
    };
    const Tensor forward = pass(false);
    sequence = options_.bidirectional ? cat({forward, pass(true)}, 2) : forward;
  }
  state.front() = stack(last_h).reshape(wanted);
  if (cell_ == Cell::lstm) state.back() = stack(last_memory).reshape(wanted);

  if (!batch_first) return batched ? sequence : sequence.squeeze(1);
  return sequence.transpose(0, 1);
}

}  // namespace detail

namespace nn {

LSTM::LSTM(std::int64_t input_size, std::int64_t hidden_size, RecurrentOptions options)
    : Recurrent(detail::Cell::lstm, input_size, hidden_size, options) {}

GRU::GRU(std::int64_t input_size, std::int64_t hidden_size, RecurrentOptions options)
    : Recurrent(detail::Cell::gru, input_size, hidden_size, options) {}

LSTM::Result LSTM::forward(const Tensor& x, const State& state) {
  std::vector tensors{state.first, state.second};
  const Tensor output = run(x, tensors);
  return {output, {tensors[0], tensors[1]}};
}

GRU::Result GRU::forward(const Tensor& x, const Tensor& state) {
  std::vector<Tensor> tensors{state};
  const Tensor output = run(x, tensors);
  return {output, tensors[0]};
}

}  // namespace nn
}  // namespace shoal
