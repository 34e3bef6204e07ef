// One backward pass of DistributedDataParallel, which joins its three parts. The ranks exchange one message. With it
// they check that they are consistent, and weigh the loss by their shares. From then on the true gradient is the plain
// sum over the ranks, even where BatchNorm or all_gather has mixed them, and the buckets compute that sum.
// FullyShardedDataParallel differs in the last step alone.
#include <fmt/compile.h>

#include <algorithm>
#include <unordered_set>

#include "engine/copy.h"
#include "engine/runtime/warn.h"
#include "ops/math.h"
#include "ops/reduce.h"
#include "parallel/comm/wire.h"
#include "parallel/distributed/buckets.h"
#include "parallel/distributed/registry.h"
#include "parallel/distributed/shares.h"
#include "parallel/sharded/gradients.h"

namespace shoal::detail {
namespace {

template <class T>
std::shared_ptr<T> require_wrapper(const std::weak_ptr<T>& part) {
  std::shared_ptr<T> alive = part.lock();
  require(alive != nullptr,
          "backward: the DistributedDataParallel that computed this loss has been destroyed, so the gradients would "
          "not be synchronized. Keep it until backward() returns.");
  return alive;
}

// What the graph of a pass holds.
struct Survey {
  Survey(Registry& registry, std::span<Node* const> order, const Tensor& loss)
      : in_graph(registry.parameters().size()) {
    std::unordered_set<const Observer*> seen;
    for (Node* node : order) {
      if (node->kind == NodeKind::collective) ++collectives;
      if (node->kind == NodeKind::own_statistics && !node->observer) bare_batch_norm = true;
      if (Leaf* leaf = node->as_leaf(); leaf != nullptr && !leaf->observer) {
        if (has_rows_of(*leaf, loss)) leaf->holds_rows = true;  // so its gradient is complete
        reaches_rows = reaches_rows || leaf->holds_rows;
      }
      if (!node->observer || node->observer->holds_pieces()) continue;  // which has an Error of its own
      if (node->as_leaf() != nullptr) {
        const auto index = registry.index_of(*node);
        require_one_group(index.has_value());
        in_graph[*index] = true;
        continue;
      }
      if (seen.insert(node->observer.get()).second) add_call(registry, *node->observer);
      for (const Edge& edge : node->inputs) {
        const Leaf* leaf = edge.node ? edge.node->as_leaf() : nullptr;
        if (leaf != nullptr && leaf->is_parameter && !leaf->observer) unlisted = leaf;
      }
    }
    if (!seen.empty()) return;
    const WrappedParameter& used = registry.parameters()[std::ranges::find(in_graph, true) - in_graph.begin()];
    require(depends_on_shard(loss),  // as on a detached result of the wrapper
            "backward: the loss uses {}, which is wrapped in DistributedDataParallel, but comes from no call of the "
            "wrapper. Call the wrapper and not the bare module, and add a penalty on the weights to that loss.",
            used.name);
    reduction = used.wrapping->options.reduction;
  }

  static void require_one_group(bool same) {
    require(same,
            "backward: the loss comes from modules wrapped for different groups or ranks. Use one group for all.");
  }

  void add_call(const Registry& registry, const Observer& observer) {
    const auto* call = dynamic_cast<const RankObserver*>(&observer);
    if (call == nullptr) return;
    const parallel::DistributedOptions options = require_wrapper(call->wrapping)->options;
    require_one_group(call->owner() == &registry);
    require(reduction.value_or(options.reduction) == options.reduction,
            "backward: the loss comes from wrappers with both Reduction::mean and Reduction::sum. Give all the same.");
    reduction = options.reduction;
    sync_batch_norm = sync_batch_norm && options.sync_batch_norm;
    calls.input_hash = calls.input_hash * 31 + call->input_hash;
    calls.rows = call->rows;
    calls.training = calls.training || call->training;
  }

  void warn_of_layers() const {
    if (bare_batch_norm && sync_batch_norm) {
      warn(Warning::bare_module,
           "backward: the loss comes from a BatchNorm that ran outside DistributedDataParallel, and so saw this rank's "
           "rows alone. Call the wrapper and not the bare module, or put that layer in eval().");
    }
    if (unlisted != nullptr) {
      warn(Warning::unlisted_layer,
           "backward: the wrapped module uses a parameter {} that its SHOAL_MODULE does not list, so that is neither "
           "summed over the ranks nor saved. List its layer, or pass it to the wrapper's add_parameters().",
           unlisted->outputs[0].shape);
    }
  }

  std::vector<bool> in_graph;  // by parameter
  int collectives = 0;

  std::optional<Reduction> reduction;
  Consistency::Calls calls;
  bool sync_batch_norm = true, bare_batch_norm = false, reaches_rows = false;
  const Leaf* unlisted = nullptr;
};

// The loss that the roots stand for. A gradient that is passed in may itself be weighted, or know its count.
Terms terms_of(std::span<const Root> roots) {
  const Root& root = roots[0];
  const Formula* known = formula_of(root.grad);
  const bool by_gradient =
      is_partial(root.grad) || (known != nullptr && known->of_shard && !known->apply) || !root.tensor.defined();
  return Terms(by_gradient ? root.grad : root.tensor);
}

// sum(ddp(x)).backward() is a way to try a model out, and asks for no exact scale, unless of x's gradient.
bool is_sum_of_output(const Root& root) {
  const RecycledVector<Edge>& inputs = root.edge.node->inputs;
  return inputs.size() == 1 && inputs[0].node && inputs[0].node->observer &&
         inputs[0].node->outputs[inputs[0].slot].shape.size() > 1 && formula_of(root.tensor) != nullptr &&
         formula_of(root.tensor)->count;
}

bool is_sum(const Tensor& loss) {
  const Formula* formula = formula_of(loss);
  return formula != nullptr && formula->count && formula->count->is_undivided() && formula->count->scale == 1;
}

// losses.backward(ones_like(losses)) is sum(losses).backward().
bool sums_by_seed(const Root& root) {
  return root.tensor.defined() && root.tensor.dim() > 0 && impl(root.tensor).batch.is_shard() &&
         !root.edge.node->observer && !is_followed(root.grad) && !root.grad.device().is_meta() &&
         all(root.grad == 1).item<bool>();
}

// Under Reduction::sum a pass weighs nothing, which cannot be right for both a mean and a sum.
void warn_if_mixed(const Tensor& loss) {
  if (!loss.defined() || task_context().scope) return;  // forward_backward() has weighted it
  const Terms terms(loss, {}, Reduction::sum);
  const auto has = [&](Tally::Rule rule) {
    return std::ranges::any_of(terms.tally().terms, [&](auto& term) { return term.of_shard && term.rule == rule; });
  };
  if (!has(Tally::Rule::by_count) || !has(Tally::Rule::unweighted)) return;
  warn(Warning::unknown_count,
       "backward: the loss has a mean over this rank's rows beside a sum, and under Reduction::sum the ranks' means "
       "add up too, so the result is not one device's. Use the wrapper's loss(), which weighs each term.");
}

void weigh(std::span<Root> roots, const Terms& terms, const Shares& shares) {
  if (const std::optional<Share> share = terms.single(shares)) {
    for (Root& root : roots) root.grad = times(constant_of(root.grad), *share);
    return;
  }
  const Scoped recording(task_context().recording, true);
  roots[0].tensor = terms.weighted(shares);
  roots[0].edge = impl(roots[0].tensor).edge;
}

// A leaf's gradient is this rank's. If it has `rows` rows, they are a shard.
void mark_part(const Tensor& grad, std::int64_t rows) {
  impl(grad).storage->is_partial = true;
  if (rows != 0 && grad.dim() > 0 && grad.size(0) == rows) impl(grad).batch = {BatchMark::first, rows};
}

// Before a pass adds its part, a whole gradient from earlier passes becomes partial: rank 0 has it, and no other.
void make_partial(const Tensor& parameter, int rank) {
  Tensor grad = parameter.grad();
  if (!grad.defined() || is_partial(grad)) return;
  if (rank != 0) return parameter.set_grad({});
  if (impl(grad).storage->bytes != byte_size(grad)) parameter.set_grad(grad = copy_of(grad));  // out of its bucket
  impl(grad).storage->is_partial = true;
}

class RankPass final : public PassObserver {
 public:
  RankPass(std::shared_ptr<Registry> registry, std::span<Node* const> order, std::span<Root> roots)
      : registry_(std::move(registry)), survey_(*registry_, order, roots[0].tensor) {
    Group& group = registry_->group();
    if (std::ranges::any_of(registry_->wrappings(), &Wrapping::sharded)) sharded_.emplace(*registry_);
    std::optional<Terms> terms;
    if (survey_.reduction == Reduction::mean) terms.emplace(terms_of(roots));
    if (survey_.reduction == Reduction::sum) warn_if_mixed(roots[0].tensor);
    Tally tally = terms ? terms->tally() : Tally();
    for (Tally::Term& term : tally.terms) {
      if (term.rule == Tally::Rule::undivided && is_sum_of_output(roots[0]) && !survey_.reaches_rows)
        term.rule = Tally::Rule::by_rows;
      if (term.rule == Tally::Rule::by_rows && sums_by_seed(roots[0])) term.rule = Tally::Rule::undivided;
    }

    const std::vector<std::string> notes =
        group.exchange("backward", description(),
                       pack(contributions(), registry_->consistency().fingerprint(survey_.calls), encode({&tally, 1}),
                            sharded_ ? sharded_->first_uses(order) : ""));
    const std::size_t ranks = notes.size();
    std::vector<std::string_view> table(4 * ranks);
    const std::span contributed(table.data(), ranks), fingerprints(contributed.end(), ranks),
        tallies(fingerprints.end(), ranks), uses(tallies.end(), ranks);
    for (std::size_t rank = 0; rank < ranks; ++rank) {
      Unpacker fields(notes[rank]);
      for (const auto& list : {contributed, fingerprints, tallies, uses}) list[rank] = fields.string();
    }

    survey_.warn_of_layers();
    registry_->consistency().compare(fingerprints);
    if (terms) weigh(roots, *terms, shares_of("backward", {&tally, 1}, &group, tallies)[0]);
    if (ranks > 1 && is_sum(roots[0].tensor)) task_context().reads.summed_rows = survey_.calls.rows;
    prepare_buckets(contributed, uses);
  }

  void running(const Node& node) override {
    if (sharded_) sharded_->running(node);
  }

  void ran(Node& node) override {
    if (node.kind != NodeKind::leaf && node.kind != NodeKind::collective) return;
    const std::lock_guard lock(mutex_);
    if (const Leaf* leaf = node.as_leaf()) {
      if (leaf->grad.defined()) mark_part(leaf->grad, leaf->holds_rows ? survey_.calls.rows : 0);
      if (const auto index = registry_->index_of(node); index && places_[*index]) ready_.push_back(*places_[*index]);
    } else {
      --survey_.collectives;
    }
    // All ranks must make their calls in one order, whatever their graphs: first the collective nodes and any
    // sharded gradients, then the buckets.
    if (survey_.collectives != 0 || (sharded_ && sharded_->expects_any())) return;
    for (const std::size_t place : ready_) buckets_->gradient_ready(place);
    ready_.clear();
  }

  void finish() override {
    if (sharded_) sharded_->finish();
    buckets_->finish();
  }

 private:
  std::string description() const {
    const auto deferred = [](const WrappedParameter& parameter) { return parameter.wrapping->no_sync > 0; };
    return fmt::format(FMT_COMPILE("the start of backward() for {} parameters, {} of them under no_sync{}"),
                       registry_->parameters().size(), std::ranges::count_if(registry_->parameters(), deferred),
                       survey_.reduction == Reduction::sum ? ", with Reduction::sum" : "");
  }

  // By parameter: whether this rank has, or is about to get, a part of its gradient; and whether it has a whole one.
  static constexpr char has_part = 1, has_whole = 2;
  std::string contributions() const {
    std::string flags;
    for (const WrappedParameter& parameter : registry_->parameters()) {
      const Tensor grad = leaf_of("backward", parameter.tensor).grad;
      const bool part = survey_.in_graph[flags.size()] || is_partial(grad), whole = grad.defined() && !is_partial(grad);
      flags.push_back(static_cast<char>((part ? has_part : 0) | (whole ? has_whole : 0)));
    }
    return flags;
  }

  // A parameter that no rank has used stays out, and keeps an undefined gradient.
  void prepare_buckets(std::span<const std::string_view> contributed, std::span<const std::string_view> uses) {
    const std::span<WrappedParameter> parameters = registry_->parameters();
    std::vector<Buckets::Parameter> summed;
    std::size_t bucket_bytes = SIZE_MAX;
    summed.reserve(parameters.size());
    ready_.reserve(parameters.size());
    places_.resize(parameters.size());
    for (std::size_t i = parameters.size(); i-- > 0;) {
      WrappedParameter& parameter = parameters[i];
      parameter.is_new = false;
      const auto any_rank = [&](char flag) {
        return std::ranges::any_of(contributed, [&](std::string_view flags) { return (flags[i] & flag) != 0; });
      };
      if (!any_rank(has_part)) continue;
      if (parameter.is_sharded()) {
        sharded_->expect(i, uses);
        continue;
      }
      if (any_rank(has_whole)) parameter.holds_total = true;
      make_partial(parameter.tensor, registry_->group().rank());
      if (parameter.wrapping->no_sync > 0) continue;
      if (!survey_.in_graph[i]) ready_.push_back(summed.size());
      places_[i] = summed.size();
      const DType exact = wide(parameter.tensor.dtype());
      // A running total that was rounded to bfloat16 in every pass would stop growing.
      const bool halved = !std::exchange(parameter.holds_total, false) && exact == DType::float32 &&
                          parameter.wrapping->options.bfloat16_gradients;
      summed.push_back({parameter.name, parameter.tensor, halved ? DType::bfloat16 : exact});
      bucket_bytes = std::min(bucket_bytes, parameter.wrapping->options.bucket_bytes);
    }
    buckets_.emplace(registry_->group(), std::move(summed), bucket_bytes);
  }

  std::shared_ptr<Registry> registry_;
  Survey survey_;
  std::optional<Buckets> buckets_;
  std::optional<ShardGradients> sharded_;           // if the rank has such a wrapper
  std::vector<std::optional<std::size_t>> places_;  // by parameter: its place in the buckets' list
  std::vector<std::size_t> ready_;                  // places that the buckets have not been told of
  std::mutex mutex_;  // a DataParallel inside the module runs its nodes on several threads
};

}  // namespace

std::unique_ptr<PassObserver> RankObserver::begin(std::span<Node* const> order, std::span<Root> roots) {
  return std::make_unique<RankPass>(require_wrapper(registry), order, roots);
}

}  // namespace shoal::detail
