#include "parallel/losses.h"

#include <cmath>
#include <numeric>

#include "engine/autograd.h"
#include "engine/copy.h"
#include "engine/runtime/warn.h"
#include "ops/index.h"
#include "ops/math.h"
#include "ops/reduce.h"
#include "parallel/bucketed/all_gather.h"
#include "parallel/comm/group.h"
#include "parallel/distributed/forecast.h"
#include "parallel/replicas/call.h"
#include "parallel/steps.h"

namespace shoal::detail {

namespace {

// Stands for a loss that the model computes itself, with as many terms. Their counts are taken to follow the rows.
Tensor placeholder_term(const Tensor& output, const Formula& formula, std::int64_t rows) {
  const Terms terms(output);
  const Tensor shard = filled({}, 0, output.dtype(), output.device()).expand({rows});
  Tensor total;
  for (const Tally::Term& term : terms.tally().terms) {
    const Tensor zero = filled(output.shape(), 0, output.dtype(), output.device());
    const bool is_sum = formula.count && formula.count->is_undivided();
    const Count count =
        is_sum ? *formula.count : Count{Count::Kind::items, term.of_shard ? static_cast<double>(rows) : 1};
    mark_term(zero, term.of_shard ? as_shard(shard, 0) : zero, count);
    total = total.defined() ? total + zero : zero;
  }
  return total;
}

}  // namespace

ShardLoss evaluate_criterion(const Criterion& criterion, const Tensor& output, const Tensor& target) {
  const auto& count_of = CriterionAccess::count(criterion);
  if (!count_of) return {criterion(output, target)};
  const Tensor given = count_of(target);
  require(given.numel() == 1, "Criterion: the count has shape {}, but must be one number.", given.shape());
  const Tensor count = constant_of(given).reshape({}).to(output.device());
  if (const LossScope* scope = innermost<LossScope>(); scope != nullptr && scope->counting)
    return {filled({}, 0, output.dtype(), output.device()), count};
  // A user's mean over no items divides by zero. Masking the output stops that NaN on its way back.
  return {criterion(masked_fill(output, count == 0, 0), target), count};
}

std::optional<std::int64_t> shard_rows(const std::vector<TensorArgument>& arguments) {
  for (const TensorArgument& each : arguments) {
    if (each.tensor->defined() && impl(*each.tensor).batch.is_shard()) return impl(*each.tensor).batch.rows;
  }
  return {};
}

void mark_rows(const std::vector<TensorArgument>& results, std::int64_t rows, int dim) {
  for (const TensorArgument& each : results) {
    Tensor& result = *each.tensor;
    if (!result.defined() || dim != 0 || result.dim() == 0 || result.size(0) != rows || formula_of(result) != nullptr ||
        is_of_weights_alone(result))
      continue;
    const BatchMark& batch = impl(result).batch;
    if (batch.dim() < 0 && batch.place != BatchMark::whole) result = as_shard(result, 0);
  }
}

struct LossJoin::State {
  State(const char* name, Reduction sums, const std::optional<parallel::ProcessGroup>& of)
      : operation(name), reduction(sums), group(of ? GroupAccess::group(*of) : nullptr) {}

  std::vector<Shares> shares_among_ranks(std::span<const Tally> own) const {
    if (!group) return shares_of(operation, own);
    const std::vector<std::string> notes =
        group->exchange(operation, fmt::format("{} of {} shards", operation, own.size()), encode(own));
    return shares_of(operation, own, group.get(), std::vector<std::string_view>(notes.begin(), notes.end()));
  }

  // The sum of the shards' weighted losses. `shares_for` gives their shares from their tallies.
  template <class SharesFor>
  Tensor sum_of(const std::vector<ShardLoss>& shards, Device device, const SharesFor& shares_for) const {
    std::vector<Terms> terms;
    std::vector<Tally> tallies;
    for (const ShardLoss& shard : shards)
      tallies.push_back(terms.emplace_back(shard.loss, shard.count, reduction).tally());
    const std::vector<Shares> shares = shares_for(tallies);
    if (shards.size() == 1) return terms[0].weighted(shares[0]).to(device);
    // If each loss is one mean with its share on a GPU, all are weighted at once, in as many launches as one takes.
    std::vector<Tensor> parts, factors;
    for (std::size_t i = 0; i < shards.size(); ++i) {
      const std::optional<Share> share = terms[i].single(shares[i]);
      if (share && share->number == 1 && share->tensor.defined()) factors.push_back(share->tensor.unsqueeze(0));
    }
    const bool at_once = factors.size() == shards.size();
    for (std::size_t i = 0; i < shards.size(); ++i) {
      const std::optional<Share> share = at_once ? Share() : terms[i].single(shares[i]);
      const Tensor part = share ? times(unmarked(shards[i].loss), *share) : unmarked(terms[i].weighted(shares[i]));
      parts.push_back(part.unsqueeze(0));
    }
    Tensor whole = sum(times(gather_rows(parts, device), {1, at_once ? cat(factors) : Tensor()}));
    set_batch(whole, {});
    return whole;
  }

  const char* operation;
  Reduction reduction;
  std::shared_ptr<Group> group;
  std::shared_ptr<LossScope> scope = make_recycled<LossScope>();
  Scoped<std::shared_ptr<Scope>> inside = enter(scope);

  Forecast forecast{operation};
  std::vector<Shares> planned_shares;
  bool retains_graph = false;  // the input has one, which every micro-batch runs through
  bool counts_unknown = false;
  Tensor items;  // over the micro-batches so far, if their count is a tensor
  bool several_counts = false;
  Tensor total;
};

LossJoin::LossJoin(const char* operation, Reduction reduction, std::optional<parallel::ProcessGroup> group)
    : state_(std::make_unique<State>(operation, reduction, group)) {}
LossJoin::~LossJoin() = default;

Tensor LossJoin::part(const std::vector<ShardLoss>& shards, std::optional<Device> device) {
  const Device to = device.value_or(shards[0].loss.device());
  if (shards.size() == 1 && !state_->group) return shards[0].loss.to(to);
  return state_->sum_of(shards, to, [&](const std::vector<Tally>& own) { return state_->shares_among_ranks(own); });
}

void LossJoin::plan(int micro_batches, const std::function<ShardLoss(int)>& ask) {
  State& state = *state_;
  require(task_context().recording, "{}: called under NoGrad. To evaluate, use loss() or forward().", state.operation);
  if (micro_batches == 1) return;
  state.scope->accumulates = true;
  const auto asking = std::make_shared<LossScope>();
  asking->counting = true;
  const auto inside = enter(asking);
  const NoGrad no_grad;
  const Scoped stream(generator(), generator());
  task_context().reads = state.scope->before;  // without what the first micro-batch has read
  for (int i = 0; i < micro_batches; ++i) {
    try {
      const ShardLoss asked = ask(i);
      const Tally& tally = state.forecast.tallies.emplace_back(Terms(asked.loss, asked.count, state.reduction).tally());
      state.counts_unknown = state.counts_unknown || std::ranges::any_of(tally.terms, &Tally::Term::count_is_of_shard);
    } catch (const std::exception& error) {
      if (state.group && std::ssize(state.forecast.rows) == i + 1 && state.forecast.rows.back() == 0)
        fail_when_empty(error);
      // The counts are then taken to follow the rows, which only a lone process can check.
      require(!state.group && std::ssize(state.forecast.rows) == i + 1,
              "{}: asked for its counts beforehand, with an output of zeros, the criterion failed. Pass it as "
              "Criterion(loss, count). It said: {}",
              state.operation, error.what());
      state.forecast.tallies.emplace_back();
    }
  }
  if (asking->joined) {
    warn(Warning::nonlinear_mean,
         "{}: the criterion joins the ranks' rows, but those of one micro-batch at a time, so the result is not one "
         "device's. Use loss(), with checkpoints if memory is short.",
         state.operation);
  }
  if (std::ranges::any_of(state.forecast.tallies, [](const Tally& tally) { return tally.terms.empty(); })) {
    const double all = std::accumulate(state.forecast.rows.begin(), state.forecast.rows.end(), 0.0);
    for (const double rows : state.forecast.rows) state.planned_shares.push_back({{}, rows / all});
    state.forecast.tallies.assign(micro_batches, {});
  } else {
    state.planned_shares = state.shares_among_ranks(state.forecast.tallies);
    if (state.group) state.forecast.warn_if_by_own_rows();
  }
  if (state.counts_unknown) state.forecast.warn_of_unknown_counts();
}

void LossJoin::fail_when_empty(const std::exception& error) const {
  fail(
      "{}: this rank has fewer rows than micro-batches, and the model or the criterion failed on an empty one. Use "
      "fewer micro-batches, or drop_last. It said: {}",
      state_->operation, error.what());
}

Tensor LossJoin::part_of(int micro_batch, const std::vector<ShardLoss>& shards) {
  State& state = *state_;
  const Formula* formula = formula_of(shards[0].loss);
  const Tensor items =
      shards[0].count.defined() || formula == nullptr || !formula->count ? shards[0].count : formula->count->tensor;
  if (items.defined()) state.items = state.items.defined() ? constant_of(state.items + items) : items;
  state.several_counts = !items.defined() && formula != nullptr && formula->counts_vary;
  if (state.forecast.tallies.empty()) return part(shards);
  return state.sum_of(shards, shards[0].loss.device(), [&](const std::vector<Tally>& own) {
    state.forecast.check(micro_batch, own);
    // A lone shard's loss has not been looked at yet, and may come from a non-linear op inside the model.
    if (own.size() == 1) warn_if_nonlinear(state.operation, own[0]);
    std::vector<Shares> shares = shares_of(state.operation, own);
    for (Shares& inner : shares) inner = state.planned_shares[micro_batch] * inner;
    return shares;
  });
}

Tensor LossJoin::backward(const Tensor& part) {
  const Tensor seed = filled({}, 1, part.dtype(), part.device());
  impl(seed).storage->is_partial = state_->group != nullptr;
  part.backward(seed, {.retain_graph = state_->retains_graph});
  return state_->total = state_->total.defined() ? state_->total + constant_of(part) : constant_of(part);
}

void LossJoin::mark_gradient(const Tensor& grad, std::int64_t rows) const {
  Formula loss;
  loss.of_shard = true;
  loss.rows = rows;
  loss.count = state_->items.defined() ? Count{Count::Kind::items, 1, state_->items} : Count{};
  loss.may_be_mean = true;
  if (state_->several_counts) loss.nonlinear = "a Pipeline's loss of several terms";
  detail::mark_gradient(grad, loss);
}

void LossJoin::make_placeholders(const std::vector<TensorArgument>& outputs, const std::vector<TensorArgument>& targets,
                                 std::int64_t rows, int dim) const {
  state_->forecast.rows.push_back(static_cast<double>(rows));
  innermost<LossScope>()->rows = rows;
  std::optional<Device> device;
  std::int64_t own_rows = 0;
  for (const TensorArgument& each : outputs) {
    if (own_rows == 0 && depends_on_shard(*each.tensor)) own_rows = rows_behind(*each.tensor);
  }
  for (const TensorArgument& each : outputs) {
    Tensor& output = *each.tensor;
    if (!output.defined()) continue;
    if (!device) device = output.device();
    const Formula* formula = formula_of(output);

    Shape shape = output.shape();
    if (formula != nullptr &&
        formula->nonlinear.empty()) {  // a term from inside the model, which can follow only the rows
      state_->counts_unknown = state_->counts_unknown || formula->counts_vary;
      output = placeholder_term(output, *formula, rows);
      continue;
    }
    int along = dim >= -output.dim() && dim < output.dim() && output.size(dim) == own_rows ? dim : 0;
    if (const int known = impl(output).batch.dim(); known >= 0) {
      along = known;
    } else if (impl(output).batch.place == BatchMark::inner && output.dim() > 0 && output.size(along) != own_rows) {
      const auto* found = std::ranges::find(shape, own_rows);
      along = found == shape.end() ? 0 : static_cast<int>(found - shape.begin());
    }
    if (output.dim() > 0 && own_rows != 0 &&
        (depends_on_shard(output) ? output.size(along) % own_rows == 0 : output.size(along) == own_rows))
      shape.set(along, output.size(along) / own_rows * rows);
    const BatchMark mark = impl(output).batch;
    output = filled({}, 0, output.dtype(), output.device()).expand(shape);
    if (mark.is_shard())
      set_batch(output, {.place = mark.place,
                         .rows = rows,
                         .inner_dim = mark.inner_dim,
                         .is_cut = mark.is_cut,
                         .padding = mark.padding});
  }
  for (const TensorArgument& each : targets) {
    if (!each.tensor->defined()) continue;
    // So a count that is marked comes from the output.
    *each.tensor = constant_of(each.tensor->to(device.value_or(each.tensor->device())));
  }
}

std::int64_t LossJoin::cut(const std::vector<TensorArgument>& tensors, int index, int& count, int dim) const {
  require(count > 0, "{}: micro_batches is {}, but must be at least 1.", state_->operation, count);
  const BatchLayout layout = layout_of(state_->operation, tensors, dim, 2);
  if (!state_->group) count = static_cast<int>(std::clamp<std::int64_t>(layout.rows, 1, count));
  state_->scope->accumulates = count > 1;
  const std::int64_t first = items_before(index, layout.rows, count),
                     rows = items_before(index + 1, layout.rows, count) - first;
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    const Tensor& tensor = *tensors[i].tensor;
    if (tensor.defined() && tensor.requires_grad() && impl(tensor).edge.node->as_leaf() == nullptr)
      state_->retains_graph = true;
    if (layout.dims[i]) *tensors[i].tensor = tensors[i].tensor->narrow(*layout.dims[i], first, rows);
    if (layout.dims[i] && !state_->group) *tensors[i].tensor = as_shard(*tensors[i].tensor, *layout.dims[i], count > 1);
  }
  return rows;
}

}  // namespace shoal::detail
