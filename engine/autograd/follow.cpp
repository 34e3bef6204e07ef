// What any op, and any write, passes on of the batch. formula.h declares these.
#include <tuple>

#include "engine/autograd/marking.h"
#include "engine/autograd/unseen.h"

namespace shoal::detail {
namespace {

// What an op's inputs together say of the batch.
struct Inputs {
  void add(std::string_view op, const Tensor& input, const Tensor& output) {
    const Formula* formula = formula_of(input);
    const Storage& storage = *impl(input).storage;
    BatchMark own = impl(input).batch;
    if (own.place == BatchMark::unknown && storage.shard_rows != 0 && formula == nullptr)
      own = {BatchMark::inner, storage.shard_rows};
    if (leading != nullptr && pairs_rows(input, *leading, output)) blame(op, own.rows, false);
    if (formula == nullptr && storage.statistic_rows != 0) blame("a write", storage.statistic_rows, true);
    if (formula != nullptr && !formula->spoiled_by.empty()) {
      cause = {};
      blame(formula->spoiled_by, formula->rows, false);
    } else if (is_of_shard(formula) && !formula->of_one_row) {
      if (is_nonlinear(formula)) cause = {};  // an earlier cause is named
      blame(is_nonlinear(formula) ? formula->nonlinear : op, formula->rows,
            !is_nonlinear(formula) || formula->is_statistic);
    } else if (own.is_shard()) {
      is_statistic = false;
    }
    reduced_rows = std::max(reduced_rows, reduced_rows_of(input));
    merge(own, input);
  }

  void blame(std::string_view op, std::int64_t of_rows, bool statistic) {
    if (cause.empty()) std::tie(cause, rows) = std::pair(op, of_rows);
    is_statistic = is_statistic && statistic;
  }

  void merge(const BatchMark& own, const Tensor& input) {
    const BatchMark before = batch;
    if (own.place > batch.place || (own.place == batch.place && own.dim() > batch.dim())) {
      batch = own;
      leading = &input;
    }
    if (own.is_shard() && before.is_shard() && own.first_row != before.first_row) batch.first_row = -1;
    batch.unseen = before.unseen | own.unseen;
    batch.padding = std::max(before.padding, own.padding);
    batch.is_selected = before.is_selected || own.is_selected;
    batch.indices = std::max(before.indices, own.indices);
    batch.over_rows = false;
  }

  // A collective may join the shards' statistics, but it cannot take one out of the rows again.
  std::shared_ptr<const Formula> nonlinear(bool joined) const {
    return cause.empty() || (joined && is_statistic) ? nullptr : nonlinear_by(cause, rows, is_statistic);
  }

  BatchMark batch;
  const Tensor* leading = nullptr;  // the input that `batch` is from
  std::int64_t reduced_rows = 0;
  std::string_view cause;  // the op that makes the result impossible to join
  std::int64_t rows = 0;
  bool is_statistic = true;
};

}  // namespace

void follow_batch(std::string_view op, NodeKind kind, std::span<const Tensor> outputs, std::span<const Tensor> inputs) {
  if (task_context().in_backward || outputs.empty()) return;
  Inputs all;
  for (const Tensor& input : inputs) {
    if (input.defined()) all.add(op, input, outputs[0]);
  }
  BatchMark batch = all.batch;
  for (const Tensor& input : inputs) {
    if (all.reduced_rows != 0 && batch.is_shard() && may_be_of_shard(input, batch.rows))
      batch.unseen |= hash_of_sample(input);
  }
  const bool joined = kind == NodeKind::collective;
  const std::shared_ptr<const Formula> nonlinear = all.nonlinear(joined);
  if (LossScope* scope = joined ? innermost<LossScope>() : nullptr) scope->joined = true;
  for (const Tensor& output : outputs) {
    impl(output).batch = joined ? BatchMark{BatchMark::whole} : batch;
    if (output.dtype() == DType::boolean || (output.dtype() != DType::int64 && batch.place != BatchMark::unknown))
      impl(output).batch.indices = BatchMark::given;
    if (all.leading != nullptr && output.dim() != all.leading->dim() && batch.inner_dim >= 0)
      impl(output).batch.inner_dim = -1;
    if (all.reduced_rows != 0 && !joined && !nonlinear && !batch.is_shard())
      impl(output).reduced_rows = all.reduced_rows;
    attach(output, nonlinear);
  }
}

void mark_detached(const Tensor& out, const Tensor& x) {
  const Formula* formula = formula_of(x);
  if (formula == nullptr) return;
  if (!formula->apply) return attach(out, impl(x).formula);
  mark_linear(out, {&x, 1}, {}, [](const std::vector<Tensor>& terms) { return terms[0].detach(); });
}

void mark_written(const char* op, const Tensor& target, const Tensor& source, Write write) {
  const Formula *before = formula_of(target), *given = formula_of(source);
  mark_changed(target);
  if (target.requires_grad()) return;
  Storage& storage = *impl(target).storage;
  const bool is_whole = byte_size(target) == storage.bytes, adds = write == Write::adds;
  if (write == Write::replaces && is_whole) forget_writes(storage);
  if (write == Write::replaces) before = nullptr;
  if (!source.defined()) return;
  if (!adds && impl(source).reduced_rows != 0) storage.reduced_rows = impl(source).reduced_rows;
  const auto is_statistic = [](const Formula* formula) { return is_of_shard(formula) && !formula->of_one_row; };
  const bool is_count = (adds || (write == Write::replaces && is_whole)) && given != nullptr && given->is_sum &&
                        !given->apply && (before == nullptr || before->is_sum);
  // Other handles and views of the target have no formula, and learn of the write from the storage.
  if (depends_on_shard(source) && !task_context().in_backward) {
    storage.shard_rows = rows_behind(source);
    if (is_statistic(given) && !(is_count && is_whole)) storage.statistic_rows = given->rows;
  }
  if (is_count) {
    attach(target, impl(source).formula);
  } else if (is_statistic(given) || is_statistic(before)) {
    attach(target, nonlinear_by(op, rows_behind(source), true));
  }
}

void mark_joined(const Tensor& total, const Formula* own, bool is_mean) {
  impl(total).reduced_rows = 0;
  if (own == nullptr || total.requires_grad() || total.numel() != 1 || !own->count) return;
  if (own->count->kind != Count::Kind::sum || own->count->scale != 1) return;
  amend(total, Formula(), [&](Formula& formula) {
    formula.count = Count{.of_ranks = true};
    formula.is_sum = true;
    formula.is_joined = !is_mean;
  });
}

}  // namespace shoal::detail
