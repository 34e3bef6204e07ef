// autograd::grad: a backward pass over just the nodes between an output and some inputs, which may itself be recorded.
#include <algorithm>

#include "engine/autograd.h"
#include "engine/autograd/formula.h"
#include "engine/autograd/selection.h"
#include "engine/copy.h"
#include "engine/runtime/warn.h"

namespace shoal {
namespace detail {
namespace {

constexpr const char* operation = "autograd::grad";

Tensor attached(const Tensor& saved, Edge edge) {
  Tensor tensor = constant_of(saved);
  impl(tensor).edge = std::move(edge);
  impl(tensor).requires_grad = true;
  return tensor;
}

bool any_input_in(const std::unordered_set<const Node*>& nodes, const Node& node) {
  return std::ranges::any_of(node.inputs, [&](const Edge& edge) { return nodes.contains(edge.node.get()); });
}

void select(Selection& selection, const Node* root) {
  std::vector<const Node*> nodes{root};
  std::unordered_set<const Node*> seen{root, nullptr};
  for (std::size_t i = 0; i < nodes.size(); ++i) {
    for (const Edge& edge : nodes[i]->inputs) {
      if (seen.insert(edge.node.get()).second) nodes.push_back(edge.node.get());
    }
  }
  std::ranges::sort(nodes, {}, &Node::sequence);  // inputs first
  for (const Node* node : nodes) {
    if (selection.results.contains(node) || any_input_in(selection.wanted, *node)) selection.wanted.insert(node);
  }
}

// The pass is not weighted by shares, which is right for a sum over one shard's rows and for nothing that is joined.
void warn_if_weighted(const Tensor& output, const Selection& selection) {
  const Formula* formula = formula_of(output);
  const bool is_mean = formula != nullptr && formula->of_shard &&
                       !(formula->is_sum && (!formula->count || formula->count->is_undivided()));
  const auto joins = [&](const Node* node) {
    return node->kind == NodeKind::collective && any_input_in(selection.wanted, *node);
  };
  const auto is_wrapped = [](const Node* node) { return node->observer != nullptr; };
  const bool is_joined = !depends_on_shard(output) && std::ranges::any_of(selection.wanted, joins) &&
                         std::ranges::any_of(selection.wanted, is_wrapped);
  if (!is_mean && !is_joined) return;
  warn(Warning::unknown_count,
       "{}: the output is {}, so the result is a multiple of one device's. Differentiate a sum over this shard's rows, "
       "such as a loss with Reduction::sum.",
       operation, is_mean ? "a mean over one shard's rows" : "joined over the ranks, and each of them counts it");
}

}  // namespace

Tensor Node::input(std::size_t index, const Tensor& saved) const {
  return saved.defined() && inputs[index].node && creating_graph() ? attached(saved, inputs[index]) : saved;
}

Tensor Node::output(const Tensor& saved) const {
  return creating_graph() ? attached(saved, {std::const_pointer_cast<Node>(shared_from_this()), 0}) : saved;
}

Tensor recorded_sum(const Tensor& a, const Tensor& b) {
  const Tensor sum = copy_of(a);
  add_into(sum, b);
  return differentiable(record("add", sum, {a, b}, [](const Tensor& grad) { return Gradients{grad, grad}; }));
}

Gradients recorded_sums(const Gradients& grads, const Node& node) {
  Gradients sums(node.inputs.size());
  for (std::size_t i = 0; i < grads.size(); ++i) {
    const std::size_t input = i % sums.size();
    if (!grads[i].defined() || !node.needs(input)) continue;
    const Tensor grad = grads[i].to(node.slot_of(input).device);
    sums[input] = sums[input].defined() ? recorded_sum(sums[input], grad) : grad;
  }
  return sums;
}

void Selection::collect(const Node& node, const Gradients& grads) {
  for (auto [entry, end] = results.equal_range(&node); entry != end; ++entry)
    *entry->second.second = grads[entry->second.first];
}

Gradients Selection::run(Node& node, Gradients& grads) const {
  if (!any_input_in(wanted, node)) return Gradients(node.inputs.size());
  require(!node.released,
          "{}: an earlier pass has freed this graph (at {}). Run the forward pass again, or give the first call "
          "{{.retain_graph = true}}.",
          operation, node.name);
  if (!create_graph) return node.backward(grads);
  require(
      node.is_differentiable,
      "{}: the gradient of {} cannot be differentiated again, as create_graph asks. Write that part with other ops{}.",
      operation, node.name,
      std::string_view(node.name).starts_with("batch_norm") ? ", such as layer_norm or group_norm" : "");
  // What is recorded now belongs to the same wrapper as the node does.
  const auto scope = std::make_shared<Scope>();
  scope->observer = node.observer;
  const auto inside = enter(scope);
  return node.backward(grads);
}

}  // namespace detail

std::vector<Tensor> autograd::grad(const Tensor& output, const std::vector<Tensor>& inputs, GradOptions options) {
  using namespace detail;
  require(task_context().checkpoint == nullptr, "{}: called inside the body of a checkpoint. Call it outside.",
          operation);
  const Tensor seed = seed_for(operation, output, options.grad);
  std::vector<Tensor> results(inputs.size());
  Selection selection;
  selection.create_graph = options.create_graph;
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    require(inputs[i].requires_grad(),
            "{}: input {} needs no gradient. Call requires_grad_() on it before the forward pass.", operation, i);
    const Edge& edge = impl(inputs[i]).edge;
    selection.results.emplace(edge.node.get(), std::pair(edge.slot, &results[i]));
  }
  select(selection, impl(output).edge.node.get());
  warn_if_weighted(output, selection);
  if (!selection.wanted.empty())
    run_backward({{impl(output).edge, seed}}, options.retain_graph || options.create_graph, &selection);

  for (std::size_t i = 0; i < inputs.size(); ++i) {
    require(results[i].defined() || options.allow_unused,
            "{}: the output does not depend on input {}. For an undefined result there, pass {{.allow_unused = true}}.",
            operation, i);
    if (!results[i].defined()) continue;
    if (!is_sole_owner(results[i])) {  // the caller may change it, and it may be shared or expanded
      const Scoped recording(task_context().recording, options.create_graph);
      results[i] = results[i].clone();
    }
    const Leaf* leaf = impl(inputs[i]).edge.node->as_leaf();
    const bool is_wrapped = leaf != nullptr && leaf->observer, holds_rows = leaf != nullptr && leaf->holds_rows;
    impl(results[i]).storage->is_partial = is_wrapped && depends_on_shard(output);
    set_batch(results[i], holds_rows && inputs[i].size(0) == rows_behind(output)
                              ? BatchMark{BatchMark::first, rows_behind(output)}
                              : impl(inputs[i]).batch);
    const bool is_of_weights = inputs[i].dim() == 0 && !depends_on_shard(inputs[i]) && depends_on_shard(output);
    if (is_partial(results[i]) || is_of_weights)
      mark_across_rows(results[i], output, "autograd::grad by a parameter (all-reduce that)");
  }
  return results;
}

}  // namespace shoal
