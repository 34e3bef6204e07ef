// The backward pass. It first puts the whole graph in one order, the reverse of the forward pass. Then each thread
// that recorded nodes runs its own, in that order, so replicas work side by side; and every sum of gradients follows
// the order too, so a run repeats bit for bit.
#include <algorithm>
#include <array>
#include <atomic>
#include <memory_resource>
#include <unordered_map>

#include "engine/autograd/graph.h"
#include "engine/autograd/observer.h"
#include "engine/copy.h"
#include "engine/require.h"
#include "engine/runtime/recorder.h"
#include "engine/runtime/signal.h"
#include "engine/runtime/workers.h"

namespace shoal {
namespace detail {
namespace {

// A gradient from another thread, which waits until its node runs.
struct Letter {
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
  std::vector<Letter> mail;
};

void check_fits(const Tensor& grad, const Slot& slot, std::string_view source) {
  require(grad.shape() == slot.shape && grad.dtype() == slot.dtype && grad.device() == slot.device,
          "backward: {} gave a gradient that is {} {} on {}, for a tensor that is {} {} on {}.", source, grad.dtype(),
          grad.shape(), grad.device(), slot.dtype, slot.shape, slot.device);
}

// sum += grad, without changing a tensor that anything else can see.
void accumulate(Tensor& sum, Tensor grad) {
  if (!sum.defined()) {
    sum = std::move(grad);
    return;
  }
  if (!is_sole_owner(sum)) sum = copy_of(sum);
  add_into(sum, grad);
}

class Pass {
 public:
  Pass(Edge root, bool retain_graph) : root_(std::move(root)), retain_graph_(retain_graph) { plan(); }

  void run(Tensor grad) {
    if (listening()) report([&](Listener& listener) { listener.graph(order_); });
    const auto watched = std::find_if(order_.begin(), order_.end(), [](Node* node) { return node->watch != nullptr; });
    if (watched != order_.end()) observer_ = (*watched)->watch->begin(order_, grad);
    steps_.at(root_.node.get()).grads[root_.slot] = std::move(grad);
    FirstFailure failure;
    fork_join(threads_.size(), [&](std::size_t i) {
      if (failure.guard([&] { run_nodes_of(threads_[i]); })) return;
      failed_ = true;
      progress_.notify();
    });
    failure.rethrow();
    if (observer_) observer_->finish();
  }

 private:
  void plan() {
    std::pmr::vector<Node*> found({root_.node.get()}, &arena_);
    steps_[found[0]];
    for (std::size_t i = 0; i < found.size(); ++i) {
      require(!found[i]->released,
              "backward: an earlier backward() has freed this graph (at {}). Run the forward pass again, or give the "
              "first call {{.retain_graph = true}}.",
              found[i]->name);
      for (const Edge& edge : found[i]->inputs) {
        if (edge.node && steps_[edge.node.get()].consumers++ == 0) found.push_back(edge.node.get());
      }
    }
    for (auto& entry : steps_) entry.second.waiting = entry.second.consumers;
    std::stable_sort(found.begin(), found.end(), [](Node* a, Node* b) { return a->sequence > b->sequence; });

    // A leaf goes right after its last consumer, so its gradient is complete as early as it can be.
    if (found[0]->as_leaf()) place(*found[0], thread_number());
    for (Node* node : found) {
      if (node->as_leaf()) continue;
      place(*node, node->thread);
      for (const Edge& edge : node->inputs) {
        const bool leaf = edge.node && edge.node->as_leaf();
        if (leaf && --steps_.at(edge.node.get()).consumers == 0) place(*edge.node, node->thread);
      }
    }
    // The caller keeps its own nodes, and worker i gets those of task i again.
    std::sort(threads_.begin(), threads_.end(), [own = thread_number()](std::uint64_t a, std::uint64_t b) {
      return std::pair(a != own, a) < std::pair(b != own, b);
    });
  }

  void place(Node& node, std::uint64_t thread) {
    Step& step = steps_.at(&node);
    step.position = order_.size();
    step.thread = thread;
    step.grads.resize(node.outputs.size());
    if (!node.hooks.empty()) step.hook_turn = hook_turns_++;
    order_.push_back(&node);
    if (std::find(threads_.begin(), threads_.end(), thread) == threads_.end()) threads_.push_back(thread);
  }

  // No thread can wait for ever: the earliest node that has not run waits for nothing.
  void run_nodes_of(std::uint64_t thread) {
    TaskContext& state = task_context();
    const Scoped no_grad(state.recording, false);
    const Scoped inside(state.in_backward, true);
    const Scoped alone(state.whole_pass, threads_.size() == 1);
    for (Node* node : order_) {
      Step& step = steps_.at(node);
      if (step.thread != thread) continue;
      const auto ready = [&] { return failed_ || (step.waiting == 0 && step.hook_turn <= hooks_done_); };
      if (!ready()) {
        const Span span({Activity::wait, "gradient", node->outputs[0].device});
        progress_.wait_until(ready);
      }
      if (failed_) return;
      const Scoped device(state.device, node->outputs[0].device);
      const Scoped threads(state.threads, node->as_leaf() && state.whole_pass ? state.threads : node->threads);
      run_node(*node, step);
    }
  }

  void run_node(Node& node, Step& step) {
    const Span span({Activity::gradient, node.name, node.outputs[0].device});
    std::stable_sort(step.mail.begin(), step.mail.end(), [](auto& a, auto& b) { return a.sender < b.sender; });
    for (Letter& letter : step.mail) accumulate(step.grads[letter.slot], std::move(letter.grad));
    if (step.hook_turn >= 0) run_hooks(node, step.grads);

    const bool any = std::any_of(step.grads.begin(), step.grads.end(), [](auto& grad) { return grad.defined(); });
    Gradients results = any ? node.backward(step.grads) : Gradients(node.inputs.size());
    require(results.size() == node.inputs.size(), "backward: {} gave {} gradients for {} inputs.", node.name,
            results.size(), node.inputs.size());
    step.grads.clear();
    if (!retain_graph_) node.release();
    if (observer_) observer_->ran(node);

    for (std::size_t i = 0; i < results.size(); ++i) {
      if (node.needs(i)) deliver(std::move(results[i]), node.inputs[i], node, step);
    }
    progress_.notify();
  }

  void run_hooks(const Node& node, Gradients& grads) {
    for (const auto& hook : std::vector(node.hooks)) {  // a copy, since a hook may remove itself
      Tensor& grad = grads[hook->slot];
      if (!grad.defined()) continue;
      if (!is_sole_owner(grad)) grad = copy_of(grad);  // a hook may change it in place
      if (const Tensor replaced = hook->call(grad); replaced.defined()) grad = replaced.detach();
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
        const std::lock_guard lock(mail_mutex_);
        to.mail.push_back({from.position, edge.slot, std::move(grad)});
      }
    }
    --to.waiting;
  }

  Edge root_;
  bool retain_graph_;
  std::array<std::byte, 4096> room_;  // so that planning a small graph allocates nothing
  std::pmr::monotonic_buffer_resource arena_{room_.data(), room_.size()};
  std::pmr::unordered_map<const Node*, Step> steps_{&arena_};
  std::pmr::vector<Node*> order_{&arena_};
  std::pmr::vector<std::uint64_t> threads_{&arena_};
  int hook_turns_ = 0;  // hooks run one at a time, in the order
  std::atomic<int> hooks_done_ = 0;
  std::atomic<bool> failed_ = false;
  std::mutex mail_mutex_;
  Signal progress_;
  std::unique_ptr<PassObserver> observer_;
};

}  // namespace
}  // namespace detail

void Tensor::backward(const Tensor& grad, BackwardOptions options) const {
  using namespace detail;
  require(requires_grad(),
          "backward: the tensor has no graph. It was computed under NoGrad, or from tensors of which none requires a "
          "gradient.");
  require(!task_context().in_backward, "backward: called from a hook or a gradient, inside another backward pass.");
  require(grad.defined() || numel() == 1,
          "backward: the tensor has shape {}, not one element. Reduce it with sum() or mean(), or pass its gradient.",
          shape());
  require(!grad.defined() || grad.shape() == shape(), "backward: the gradient has shape {}, but the tensor has {}.",
          grad.defined() ? grad.shape() : shape(), shape());
  const Span span({Activity::phase, "backward", device()});
  Tensor seed = grad.defined() ? grad.detach() : filled(shape(), 1, dtype(), device());
  if (seed.dtype() != dtype() || seed.device() != device()) {
    seed = empty(shape(), *this);
    copy_into(seed, grad);
  }
  Pass(impl(*this).edge, options.retain_graph).run(std::move(seed));
}

}  // namespace shoal
