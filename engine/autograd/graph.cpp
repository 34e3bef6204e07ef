// Building the graph, and a tensor's view of it.
#include "engine/autograd/graph.h"

#include <algorithm>

#include "engine/autograd.h"
#include "engine/autograd/checkpoint.h"
#include "engine/autograd/observer.h"
#include "engine/copy.h"
#include "engine/pager.h"
#include "engine/require.h"
#include "engine/runtime/recorder.h"

namespace shoal {
namespace detail {
namespace {

Role role_of(const Tensor& tensor) { return impl(tensor).storage->role.load(std::memory_order_relaxed); }

// What is computed from data alone is data. A view stays what its input is.
void pass_on_role(const Tensor& output, std::span<const Tensor> inputs, bool of_data) {
  const auto shares = [&](const Tensor& x) { return x.defined() && impl(x).storage == impl(output).storage; };
  if (std::ranges::none_of(inputs, shares)) report_role(output, of_data ? Role::data : Role::activation);
}

}  // namespace

Node::~Node() {
  // Letting each node destroy its inputs would recurse as deep as the graph, so the outermost one keeps a list.
  thread_local RecycledVector<Edge>* doomed = nullptr;
  if (doomed) {
    std::move(inputs.begin(), inputs.end(), std::back_inserter(*doomed));
    return;
  }
  const Scoped outermost(doomed, &inputs);
  while (!inputs.empty()) {
    const Edge last = std::move(inputs.back());
    inputs.pop_back();
  }
}

Gradients Leaf::backward(Gradients& grads) {
  const std::lock_guard lock(mutex);
  if (frozen) return {};
  if (grad.defined()) {
    add_into(grad, grads[0]);
    mark_changed(grad);
  } else if (is_sole_owner(grads[0]) && has_strides(grads[0], strides)) {
    grad = std::move(grads[0]);
  } else {
    grad = empty(outputs[0].shape, strides, outputs[0].dtype, outputs[0].device);
    copy_into(grad, grads[0]);
  }
  report_role(grad, Role::gradient);
  return {};
}

Leaf& leaf_of(const char* op, const Tensor& tensor) {
  TensorImpl& self = impl(tensor);
  if (!self.edge.node) {
    self.edge.node = std::make_shared<Leaf>();
    self.edge.node->name = "leaf";
  }
  Leaf* leaf = self.edge.node->as_leaf();
  require(leaf != nullptr,
          "{}: the tensor {} is the result of {}, not a leaf. Make it one with x = x.detach().requires_grad_(), before "
          "the forward pass that uses it.",
          op, self.shape, self.edge.node->name);
  const Slot* slot = leaf->outputs.empty() ? nullptr : leaf->outputs.data();
  if (!slot || slot->dtype != self.dtype || slot->device != self.device) {
    leaf->outputs = {{self.shape, self.dtype, self.device}};
    leaf->strides = dense_strides(tensor);
  }
  return *leaf;
}

std::uint64_t thread_number() {
  static std::atomic<std::uint64_t> next = 0;
  thread_local const std::uint64_t number = next++;
  return number;
}

Saved::Saved(const Tensor& tensor, bool needed) {
  const TaskContext& context = task_context();
  if (!needed || !context.recording || !tensor.defined()) return;
  if (context.checkpoint) recompute_ = context.checkpoint->save(tensor);
  const Storage& storage = *impl(tensor).storage;
  if (!recompute_ && (storage.pager || storage.remake)) recompute_ = fetch_later(tensor);
  if (recompute_) return;
  tensor_ = constant_of(tensor);
  version_ = storage.version;
}

Tensor Saved::operator*() const {
  if (recompute_) return recompute_();
  if (tensor_.defined() && impl(tensor_).storage->version != version_) changed_since_saved(tensor_.shape());
  return tensor_;
}

bool should_record(std::span<const Tensor> inputs) {
  const auto tracked = [](const Tensor& input) { return input.defined() && impl(input).requires_grad; };
  return std::any_of(inputs.begin(), inputs.end(), tracked) && task_context().recording;
}

void note_op(std::string_view name, NodeKind kind, std::span<const Tensor> outputs, std::span<const Tensor> inputs) {
  const TaskContext& context = task_context();
  if (context.recording && context.checkpoint) context.checkpoint->use(inputs);
  bool knows_batch = kind == NodeKind::collective, of_data = !inputs.empty() && !context.in_backward;
  for (const Tensor& input : inputs) {
    if (!input.defined()) continue;
    const TensorImpl& self = impl(input);
    knows_batch = knows_batch || self.formula || self.reduced_rows != 0 || self.batch.place != BatchMark::unknown ||
                  self.batch.indices != BatchMark::given || self.storage->shard_rows != 0 ||
                  self.storage->reduced_rows != 0;
    of_data = of_data && role_of(input) == Role::data;
  }
  for (const Tensor& output : outputs) {
    if (output.defined() && role_of(output) == (of_data ? Role::activation : Role::data))
      pass_on_role(output, inputs, of_data);
  }
  if (listening()) report([&](Listener& listener) { listener.computed(name, outputs, inputs); });
  if (knows_batch) follow_batch(name, kind, outputs, inputs);
}

void connect(const std::shared_ptr<Node>& node, std::string_view name, NodeKind kind, std::span<const Tensor> inputs,
             std::span<const Tensor> outputs) {
  TaskContext& context = task_context();
  node->kind = kind;
  node->name = name;
  node->inputs.reserve(inputs.size());
  for (const Tensor& input : inputs) {
    const bool tracked = input.defined() && impl(input).requires_grad;
    node->inputs.push_back(tracked ? impl(input).edge : Edge{});
    if (tracked) context.clock = std::max(context.clock, impl(input).edge.node->sequence);
  }
  node->sequence = ++context.clock;
  node->thread = thread_number();
  node->threads = context.threads;
  if (context.scope) node->observer = context.scope->observer;
  node->outputs.reserve(outputs.size());
  for (const Tensor& output : outputs) {
    TensorImpl& self = impl(output);
    self.requires_grad = is_floating(self.dtype);
    if (self.requires_grad) self.edge = {node, node->outputs.size()};
    node->outputs.push_back({self.shape, self.dtype, self.device});
  }
  if (listening()) report([&](Listener& listener) { listener.recorded(*node); });
}

}  // namespace detail

using detail::impl;
using detail::require;

bool Tensor::requires_grad() const { return impl(*this).requires_grad; }

Tensor& Tensor::requires_grad_(bool on) {
  if (on == requires_grad()) return *this;
  require(
      detail::is_floating(dtype()),
      "requires_grad_: the tensor is {}, and only floating ones have gradients. Convert it with to(DType::float32).",
      dtype());
  detail::Leaf& leaf = detail::leaf_of("requires_grad_", *this);
  leaf.frozen = !on;
  leaf.holds_rows = impl(*this).batch.is_shard();
  impl(*this).requires_grad = on;
  if (on && detail::role_of(*this) == detail::Role::data) detail::report_role(*this, detail::Role::parameter);
  return *this;
}

Tensor Tensor::grad() const {
  detail::Node* node = impl(*this).edge.node.get();
  detail::Leaf* leaf = node ? node->as_leaf() : nullptr;
  if (!leaf) return {};
  if (const auto& pager = impl_->storage->pager) pager->refuse_gradient("grad");
  const std::lock_guard lock(leaf->mutex);
  if (leaf->observer && leaf->grad.defined() && leaf->observer->rank_and_size().second > 1)
    impl(leaf->grad).storage->is_piece = true;
  return leaf->grad;
}

void Tensor::set_grad(const Tensor& grad) const {
  if (const auto& pager = impl(*this).storage->pager) {
    if (grad.defined()) pager->refuse_gradient("set_grad");
    return pager->kept().set_grad({});
  }
  if (!grad.defined() && (!impl_->edge.node || impl_->edge.node->as_leaf() == nullptr)) return;
  Tensor kept = grad;
  if (grad.defined()) {
    require(grad.shape() == shape() && grad.dtype() == dtype() && grad.device() == device(),
            "set_grad: the gradient is {} {} on {}, but the tensor is {} {} on {}.", grad.dtype(), grad.shape(),
            grad.device(), dtype(), shape(), device());
    kept = detail::is_expanded(grad) ? detail::copy_of(grad)
                                     : detail::constant_of(grad);  // later passes add to it in place
  }
  detail::Leaf& leaf = detail::leaf_of("set_grad", *this);
  const std::lock_guard lock(leaf.mutex);
  leaf.grad = std::move(kept);
}

namespace {

// In mixed precision, a user's gradient may be float32 for a bfloat16 tensor, or the reverse.
Tensor in_precision_of(const Tensor& grad, const Tensor& tensor) {
  const bool mixes = grad.defined() && tensor.defined() && detail::wide(grad.dtype()) == detail::wide(tensor.dtype());
  return mixes ? grad.to(tensor.dtype()) : grad;
}

}  // namespace

HookHandle Tensor::register_hook(std::function<Tensor(const Tensor&)> hook) const {
  require(requires_grad(), "register_hook: the tensor {} needs no gradient, so the hook would never run.", shape());
  require(hook != nullptr, "register_hook: the hook is empty.");
  const detail::Edge& edge = impl(*this).edge;
  auto fitted = [hook = std::move(hook)](const Tensor& grad) { return in_precision_of(hook(grad), grad); };
  HookHandle handle;
  handle.node_ = edge.node;
  handle.hook_ =
      edge.node->hooks.emplace_back(std::make_shared<detail::Hook>(detail::Hook{edge.slot, std::move(fitted)}));
  return handle;
}

void HookHandle::remove() {
  if (const auto node = node_.lock()) std::erase(node->hooks, hook_.lock());
}

Tensor autograd::function(std::string name, const std::vector<Tensor>& inputs, std::function<Tensor()> forward,
                          Backward backward) {
  require(forward && backward, "{}: autograd::function needs both a forward and a backward.", name);
  Tensor output;
  {
    const bool located = !inputs.empty() && inputs[0].defined();
    const detail::Span span({detail::Activity::op, name, located ? inputs[0].device() : current_device()});
    const NoGrad no_grad;
    output = forward();
  }
  require(output.defined(), "{}: forward returned an undefined tensor.", name);
  output = detail::constant_of(output);  // it may be one of the inputs
  std::vector<detail::Saved> saved(inputs.begin(), inputs.end());
  auto gradient = [saved = std::move(saved), result = detail::Saved(output), backward = std::move(backward),
                   autocast = detail::task_context().autocast](detail::Gradients& grads, const detail::Node& /*node*/) {
    std::vector<Tensor> arguments;
    arguments.reserve(saved.size());
    for (const detail::Saved& input : saved) arguments.push_back(*input);
    // A gradient may be shared between nodes, and users may change theirs in place.
    const Tensor& grad = detail::is_sole_owner(grads[0]) ? grads[0] : detail::copy_of(grads[0]);
    const detail::Scoped as_in_forward(detail::task_context().autocast, autocast);
    std::vector<Tensor> results = backward(grad, arguments, *result);
    for (std::size_t i = 0; i < std::min(results.size(), arguments.size()); ++i)
      results[i] = in_precision_of(results[i], arguments[i]);
    return results;
  };
  detail::record_many(name, {&output, 1}, inputs, std::move(gradient));
  return output;
}

}  // namespace shoal
