// The backward pass. It first puts the whole graph in one order, the reverse of the forward pass. Then each thread
// that recorded nodes runs its own, in that order, so replicas work side by side; and every sum of gradients follows
// the order too, so a run repeats bit for bit.
#include <algorithm>
#include <array>
#include <atomic>
#include <memory_resource>
#include <unordered_map>

#include "engine/autograd/formula.h"
#include "engine/autograd/graph.h"
#include "engine/autograd/observer.h"
#include "engine/autograd/selection.h"
#include "engine/copy.h"
#include "engine/require.h"
#include "engine/runtime/recorder.h"
#include "engine/runtime/signal.h"
#include "engine/runtime/workers.h"

namespace shoal {
namespace detail {
namespace {

// A gradient from another thread, which waits until its node runs.
struct Delivery {
  std::size_t sender, slot;  // the sender's position in the order
  Tensor grad;
};

// One node's part in one pass.
struct Step {
  std::size_t position = 0;
  std::uint64_t thread = 0;
  int consumers = 0;             // edges to this node whose source has no position yet
  std::atomic<int> waiting = 0;  // edges to this node whose source has not run yet
  int hook_turn = -1;
  Gradients grads;
  std::vector<Delivery> deliveries;
};

void check_fits(const Tensor& grad, const Slot& slot, std::string_view source) {
  require(grad.shape() == slot.shape && grad.dtype() == slot.dtype && grad.device() == slot.device,
          "backward: {} gave a gradient that is {} {} on {}, for a tensor that is {} {} on {}. If a module was moved "
          "with to(), run its forward pass again.",
          source, grad.dtype(), grad.shape(), grad.device(), slot.dtype, slot.shape, slot.device);
}

// sum += grad, without changing a tensor that anything else can see.
void accumulate(Tensor& sum, Tensor grad) {
  if (!sum.defined()) {
    sum = std::move(grad);
    return;
  }
  if (creating_graph()) {
    sum = recorded_sum(sum, grad);
    return;
  }
  if (!is_sole_owner(sum)) sum = copy_of(sum);
  add_into(sum, grad);
}

bool runs_early(const Node& node) { return node.kind == NodeKind::leaf || node.kind == NodeKind::bucket; }

}  // namespace

class Pass {
 public:
  Pass(std::vector<Root> roots, bool retain_graph, Selection* selection)
      : roots_(std::move(roots)), retain_graph_(retain_graph), selection_(selection) {}

  void run() {
    plan();
    if (!selection_) tell_observers();
    if (listening()) report([&](Listener& listener) { listener.graph(order_); });
    for (Root& root : roots_) {
      accumulate(steps_.at(root.edge.node.get()).grads[root.edge.slot], records() ? root.grad : constant_of(root.grad));
      root.grad = {};
    }
    FirstFailure failure;
    fork_join(threads_.size(), [&](std::size_t i) {
      if (failure.guard([&] { run_nodes_of(threads_[i]); })) return;
      failed_ = true;
      progress_.notify();
    });
    failure.rethrow();
    for (const auto& observer : observers_) observer->finish();
    if (observers_.empty() && !selection_) mark_gradients(order_, roots_[0].tensor);
  }

  bool on_one_thread() const { return threads_.size() == 1; }
  bool reaches_leaves() const { return selection_ == nullptr; }
  bool wants(const Edge& edge) const {
    return edge.node && (!selection_ || selection_->wanted.contains(edge.node.get()));
  }

  // The sum that this thread's gradients for an input go to, which nothing else can see.
  Tensor own_sum(const Node& node, std::size_t input) {
    const Edge& edge = node.inputs[input];
    Step &from = steps_.at(&node), &to = steps_.at(edge.node.get());
    const std::lock_guard lock(deliveries_mutex_);
    Tensor* sum = &to.grads[edge.slot];
    if (to.thread != from.thread) {
      const auto own = std::ranges::find_if(to.deliveries, [&](const Delivery& delivery) {
        return delivery.slot == edge.slot && steps_.at(order_[delivery.sender]).thread == from.thread;
      });
      sum = own != to.deliveries.end() ? &own->grad
                                       : &to.deliveries.emplace_back(Delivery{from.position, edge.slot, {}}).grad;
    }
    const Slot& slot = edge.node->outputs[edge.slot];
    if (!sum->defined()) *sum = filled(slot.shape, 0, slot.dtype, slot.device);
    if (!is_sole_owner(*sum)) *sum = copy_of(*sum);
    return *sum;
  }

 private:
  bool records() const { return selection_ != nullptr && selection_->create_graph; }

  void plan() {
    std::pmr::vector<Node*> found(&arena_);
    found.reserve(16);
    for (const Root& root : roots_) {
      if (steps_.try_emplace(root.edge.node.get()).second) found.push_back(root.edge.node.get());
    }
    for (std::size_t i = 0; i < found.size(); ++i) {
      require(!found[i]->released || selection_,
              "backward: an earlier backward() has freed this graph (at {}). Run the forward pass again, or give the "
              "first call {{.retain_graph = true}}.",
              found[i]->name);
      for (const Edge& edge : found[i]->inputs) {
        if (!wants(edge)) continue;
        const auto [entry, is_new] = steps_.try_emplace(edge.node.get());
        ++entry->second.consumers;
        if (is_new) found.push_back(edge.node.get());
      }
    }
    for (auto& entry : steps_) entry.second.waiting.store(entry.second.consumers, std::memory_order_relaxed);
    const auto later = [](Node* a, Node* b) { return a->sequence > b->sequence; };
    if (!std::ranges::is_sorted(found, later)) std::stable_sort(found.begin(), found.end(), later);  // which allocates
    order_.reserve(found.size());

    for (Node* node : found) {
      if (runs_early(*node) && steps_.at(node).waiting > 0) continue;  // its last consumer places it
      place(*node, node->as_leaf() ? thread_number() : node->thread);
    }
    // The caller keeps its own nodes, and worker i gets those of task i again.
    std::sort(threads_.begin(), threads_.end(), [own = thread_number()](std::uint64_t a, std::uint64_t b) {
      return std::pair(a != own, a) < std::pair(b != own, b);
    });
  }

  void tell_observers() {
    std::vector<Observer*> found;
    for (const Node* node : order_) {
      if (node->observer && std::ranges::count(found, node->observer->owner(), &Observer::owner) == 0)
        found.push_back(node->observer.get());
    }
    if (found.empty()) return;
    const std::vector<Root> given = roots_;  // keeps the nodes of the order alive
    for (Observer* observer : found) observers_.push_back(observer->begin(order_, roots_));
    const auto node_of = [](const Root& root) { return root.edge.node.get(); };
    if (std::ranges::equal(given, roots_, {}, node_of, node_of)) return;
    steps_.clear();
    order_.clear();
    threads_.clear();
    hook_turns_ = 0;
    plan();
  }

  void place(Node& node, std::uint64_t thread) {
    Step& step = steps_.at(&node);
    step.position = order_.size();
    step.thread = thread;
    step.grads.resize(node.outputs.size());
    if (!node.hooks.empty()) step.hook_turn = hook_turns_++;
    order_.push_back(&node);
    if (std::find(threads_.begin(), threads_.end(), thread) == threads_.end()) threads_.push_back(thread);
    // A leaf goes right after its last consumer, so its gradient is complete as early as it can be. So does a bucket.
    for (const Edge& edge : node.inputs) {
      if (wants(edge) && runs_early(*edge.node) && --steps_.at(edge.node.get()).consumers == 0)
        place(*edge.node, edge.node->as_leaf() ? thread : edge.node->thread);
    }
  }

  // No thread can wait for ever: the earliest node that has not run waits for nothing.
  void run_nodes_of(std::uint64_t thread) {
    TaskContext& context = task_context();
    const Scoped recording(context.recording, records());
    const Scoped as_recorded(context.autocast, false);  // a gradient has the dtype of its tensor
    context.clock = clock_;
    const Scoped inside(context.in_backward, true);
    const Scoped current(context.pass, this);
    for (Node* node : order_) {
      Step& step = steps_.at(node);
      if (step.thread != thread) continue;
      const auto ready = [&] { return failed_ || (step.waiting == 0 && step.hook_turn <= hooks_done_); };
      if (!on_one_thread() && !ready()) {
        const Span span({Activity::wait, "gradient", node->outputs[0].device});
        progress_.wait_until(ready);
      }
      if (failed_) return;
      const Scoped device(context.device, node->outputs[0].device);
      const Scoped threads(context.threads, node->as_leaf() && on_one_thread() ? context.threads : node->threads);
      for (const auto& observer : observers_) observer->running(*node);
      run_node(*node, step);
    }
  }

  void run_node(Node& node, Step& step) {
    const Span span(
        {.activity = Activity::gradient, .name = node.name, .device = node.outputs[0].device, .node = &node});
    if (step.deliveries.size() > 1) std::ranges::stable_sort(step.deliveries, {}, &Delivery::sender);
    for (Delivery& delivery : step.deliveries) accumulate(step.grads[delivery.slot], std::move(delivery.grad));
    if (step.hook_turn >= 0) run_hooks(node, step.grads);
    if (selection_) selection_->collect(node, step.grads);

    const bool any = std::any_of(step.grads.begin(), step.grads.end(), [](auto& grad) { return grad.defined(); });
    Gradients results = !any         ? Gradients(node.inputs.size())
                        : selection_ ? selection_->run(node, step.grads)
                                     : node.backward(step.grads);
    require(results.size() == node.inputs.size(), "backward: {} gave {} gradients for {} inputs.", node.name,
            results.size(), node.inputs.size());
    step.grads.clear();
    const bool has_run = !selection_ || std::ranges::any_of(node.inputs, [&](const Edge& edge) { return wants(edge); });
    if (!retain_graph_ && has_run) node.release();
    for (const auto& observer : observers_) observer->ran(node);

    for (std::size_t i = 0; i < results.size(); ++i) {
      if (wants(node.inputs[i])) deliver(std::move(results[i]), node.inputs[i], node, step);
    }
    progress_.notify();
  }

  bool sees_part(const Node& node) const {
    const LossScope* scope = innermost<LossScope>();
    return node.kind == NodeKind::leaf && !selection_ && (node.observer || (scope != nullptr && scope->accumulates));
  }

  void run_hooks(const Node& node, Gradients& grads) {
    for (const auto& hook : std::vector(node.hooks)) {  // a copy, since a hook may remove itself
      Tensor& grad = grads[hook->slot];
      if (!grad.defined()) continue;
      const Span span({Activity::range, "hook", grad.device()});
      if (!is_sole_owner(grad)) grad = grad.clone();  // a hook may change it in place
      const Tensor replaced = sees_part(node) ? call_on_part(*hook, grad) : hook->call(grad);
      if (replaced.defined()) grad = records() ? replaced : replaced.detach();
      check_fits(grad, node.outputs[hook->slot], "a hook");
    }
    ++hooks_done_;
    progress_.notify();
  }

  void deliver(Tensor grad, const Edge& edge, const Node& sender, const Step& from) {
    Step& to = steps_.at(edge.node.get());
    if (grad.defined()) {
      check_fits(grad, edge.node->outputs[edge.slot], sender.name);
      if (to.thread == from.thread) {
        accumulate(to.grads[edge.slot], std::move(grad));
      } else {
        const std::lock_guard lock(deliveries_mutex_);
        to.deliveries.push_back({from.position, edge.slot, std::move(grad)});
      }
    }
    if (!on_one_thread()) --to.waiting;
  }

  std::vector<Root> roots_;
  bool retain_graph_;
  Selection* selection_;
  std::uint64_t clock_ = task_context().clock;
  std::array<std::byte, 4096> room_;  // so that planning a small graph allocates nothing
  std::pmr::monotonic_buffer_resource arena_{room_.data(), room_.size()};
  std::pmr::unordered_map<const Node*, Step> steps_{&arena_};
  std::pmr::vector<Node*> order_{&arena_};
  std::pmr::vector<std::uint64_t> threads_{&arena_};
  int hook_turns_ = 0;  // hooks run one at a time, in the order
  std::atomic<int> hooks_done_ = 0;
  std::atomic<bool> failed_ = false;
  std::mutex deliveries_mutex_;
  Signal progress_;
  std::vector<std::unique_ptr<PassObserver>> observers_;
};

bool Node::needs(std::size_t input) const {
  const Pass* pass = task_context().pass;
  return pass != nullptr ? pass->wants(inputs[input]) : inputs[input].node != nullptr;
}

void run_backward(std::vector<Root> roots, bool retain_graph, Selection* selection) {
  require(!task_context().in_backward && task_context().pass == nullptr,
          "backward: called from a hook or a gradient, inside another backward pass.");
  if (roots.empty()) return;
  const Span span({Activity::phase, "backward", roots[0].grad.device()});
  Pass(std::move(roots), retain_graph, selection).run();
}

bool add_to_leaf(const Node& node, std::size_t input, FunctionRef<void(const Tensor& sum)> add) {
  Leaf* leaf = node.inputs[input].node->as_leaf();
  // A hook must see the pass's own part, and several threads would add in the order of arrival.
  const Pass& pass = *task_context().pass;
  if (!leaf || !leaf->hooks.empty() || !pass.on_one_thread() || !pass.reaches_leaves()) return false;
  const std::lock_guard lock(leaf->mutex);
  const Tensor& sum = leaf->grad;
  if (leaf->frozen || !sum.defined() || !is_sole_owner(sum) || !is_contiguous(sum)) return false;
  if (sum.dtype() != node.outputs[0].dtype || sum.device() != node.outputs[0].device) return false;  // moved since
  add(sum);
  report_role(sum, Role::gradient);
  return true;
}

void add_to_input(const Node& node, std::size_t input, FunctionRef<void(const Tensor& sum)> add) {
  const Tensor sum = task_context().pass->own_sum(node, input);
  require(sum.dtype() == node.outputs[0].dtype && sum.device() == node.outputs[0].device,
          "backward: the input of {} has become {} on {}. If a module was moved with to(), run its forward pass again.",
          node.name, sum.dtype(), sum.device());
  add(sum);
}

Tensor seed_for(const char* operation, const Tensor& tensor, const Tensor& grad) {
  require(tensor.requires_grad(),
          "{}: the tensor has no graph. It was computed under NoGrad, or from tensors of which none requires a "
          "gradient. A result of autograd::grad has a graph only with {{.create_graph = true}}.",
          operation);
  require(grad.defined() || tensor.numel() == 1,
          "{}: the tensor has shape {}, not one element. Reduce it with sum() or mean(), or pass its gradient.",
          operation, tensor.shape());
  if (!grad.defined()) return filled(tensor.shape(), 1, tensor.dtype(), tensor.device());
  require(grad.shape() == tensor.shape(), "{}: the gradient has shape {}, but the tensor has {}.", operation,
          grad.shape(), tensor.shape());
  Tensor seed = grad.to(tensor.device()).to(tensor.dtype());
  impl(seed).storage->is_partial = is_partial(grad);
  return seed;
}

}  // namespace detail

void Tensor::backward(const Tensor& grad, BackwardOptions options) const {
  std::vector<detail::Root> roots;
  roots.push_back({detail::impl(*this).edge, detail::seed_for("backward", *this, grad), *this});
  detail::run_backward(std::move(roots), options.retain_graph);
}

}  // namespace shoal
