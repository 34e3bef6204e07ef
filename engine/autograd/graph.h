// The autograd graph: a node for each recorded op, pointing back to the nodes that made its inputs.
#pragma once

#include <cstdint>
#include <functional>
#include <initializer_list>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "engine/function_ref.h"
#include "engine/runtime/task_context.h"
#include "engine/tensor_impl.h"

namespace shoal::detail {

// One gradient per tensor. An undefined one stands for zeros.
using Gradients = std::vector<Tensor>;

// What a tensor's gradient must look like.
struct Slot {
  Shape shape;
  DType dtype;
  Device device;
};

struct Hook {
  std::size_t slot;
  std::function<Tensor(const Tensor&)> call;
};

enum class NodeKind : char {
  op,
  leaf,
  bucket,          // it sums the gradients of several leaves, and so runs as early as they would
  collective,      // all ranks must run it together
  own_statistics,  // a BatchNorm that saw this shard's rows alone
};

class Leaf;
struct Selection;

class Node : public std::enable_shared_from_this<Node> {
 public:
  Node() = default;
  Node(const Node&) = delete;
  Node& operator=(const Node&) = delete;
  virtual ~Node();

  // From the outputs' gradients, which it may take, to the inputs'.
  virtual Gradients backward(Gradients& grads) = 0;
  // Drops what backward() needs.
  virtual void release() {}
  // Null if it is another kind.
  Leaf* as_leaf();
  // Whether anything wants the gradient of this input.
  bool needs(std::size_t input) const;
  // A saved input or output. While creating_graph(), it is put back at its place in the graph.
  Tensor input(std::size_t index, const Tensor& saved) const;
  Tensor output(const Tensor& saved) const;
  // What an input's gradient must look like, if it has one.
  const Slot& slot_of(std::size_t input) const { return inputs[input].node->outputs[inputs[input].slot]; }

  NodeKind kind = NodeKind::op;
  std::string name;  // for messages and traces only
  RecycledVector<Edge> inputs;
  RecycledVector<Slot> outputs;
  std::vector<std::shared_ptr<Hook>> hooks;
  std::shared_ptr<Observer> observer;  // see observer.h
  std::uint64_t sequence = 0;          // above that of its inputs, and of the nodes that its task recorded earlier
  std::uint64_t thread = 0;            // which recorded it
  int threads = 0;                     // that task's share of the CPU threads
  bool released = false;
  bool is_differentiable = false;  // see differentiable()
};

// The end of the graph for a tensor that no op made: it sums and keeps the gradient.
class Leaf final : public Node {
 public:
  Leaf() { kind = NodeKind::leaf; }
  Gradients backward(Gradients& grads) override;

  std::mutex mutex;  // passes on several threads may share a parameter
  Tensor grad;
  bool frozen = false;        // since the graph was recorded
  bool is_parameter = false;  // of a module
  bool holds_rows = false;    // it is a shard of the batch, and so each rank's gradient is complete
  std::string parameter;      // its name in the outermost module that has listed it, for a trace; under the mutex
  Shape strides;              // the tensor's, so that an optimizer can walk both as flat arrays
};

inline Leaf* Node::as_leaf() { return kind == NodeKind::leaf ? static_cast<Leaf*>(this) : nullptr; }

// Where a backward pass starts, and the gradient there.
struct Root {
  Edge edge;
  Tensor grad;
  Tensor tensor{};  // whose edge it is, if that is still at hand
};
// One backward pass from all the roots, which may share a graph. With a selection, it is autograd::grad's.
void run_backward(std::vector<Root> roots, bool retain_graph = false, Selection* selection = nullptr);
// The gradient that a pass starts from: `grad` as the tensor's own would be, or else 1.
Tensor seed_for(const char* operation, const Tensor& tensor, const Tensor& grad);

// Whether this backward pass is itself being recorded, for a gradient of gradients.
inline bool creating_graph() { return task_context().in_backward && task_context().recording; }
// Promises of the op that has just recorded `output` that its gradient is made of recorded ops while creating_graph().
// Such a pass gives an Error at any other op.
inline Tensor differentiable(Tensor output) {
  if (Node* node = impl(output).edge.node.get()) node->is_differentiable = true;
  return output;
}
// For a node with several outputs for each input, output i being a copy of input i % inputs: the recorded sums.
Gradients recorded_sums(const Gradients& grads, const Node& node);
// a + b, recorded.
Tensor recorded_sum(const Tensor& a, const Tensor& b);

// The tensor's Leaf, made if need be and brought up to date with its layout; an Error that names `op` if an op made it.
Leaf& leaf_of(const char* op, const Tensor& tensor);

// For a node's backward() that can add an input's gradient to a sum more cheaply than write it out. If the input is a
// leaf with a row-major sum from earlier passes, and only rounding could tell, this calls add(sum) and is true.
bool add_to_leaf(const Node& node, std::size_t input, FunctionRef<void(const Tensor& sum)> add);

// The same for a node whose gradient is zero but for a small part, as a slice's is. Calls add(sum) on what this pass
// has summed for the input so far, or on zeros. The node then returns no gradient for that input.
void add_to_input(const Node& node, std::size_t input, FunctionRef<void(const Tensor& sum)> add);

// A number for this thread. Threads that first ask later get higher ones.
std::uint64_t thread_number();

// A tensor kept for the backward pass. It holds the data but not the node, so the graph has no cycles.
class Saved {
 public:
  Saved() = default;
  // Keeps nothing if `tensor` is undefined, or is not `needed`, or recording is off.
  explicit Saved(const Tensor& tensor, bool needed = true);
  // An Error if the tensor has been changed in place since.
  Tensor operator*() const;

 private:
  Tensor tensor_;
  std::uint64_t version_ = 0;
  std::function<Tensor()> recompute_;  // in place of tensor_, under a checkpoint or if it is paged
};

// Whether an op on these inputs is recorded. Undefined inputs are allowed.
bool should_record(std::span<const Tensor> inputs);
// Tells a trace and a checkpoint of an op's inputs, and passes on to its outputs what they know of the batch.
void note_op(std::string_view name, NodeKind kind, std::span<const Tensor> outputs, std::span<const Tensor> inputs);
void follow_batch(std::string_view op, NodeKind kind, std::span<const Tensor> outputs, std::span<const Tensor> inputs);
// Puts `node` between the inputs and the outputs, which must be new handles.
void connect(const std::shared_ptr<Node>& node, std::string_view name, NodeKind kind, std::span<const Tensor> inputs,
             std::span<const Tensor> outputs);

// A node whose backward() is a lambda: Gradients(Gradients& grads, const Node& node).
template <class Gradient>
class LambdaNode final : public Node {
 public:
  explicit LambdaNode(Gradient gradient) : gradient_(std::move(gradient)) {}
  Gradients backward(Gradients& grads) override { return (*gradient_)(grads, *this); }
  void release() override {
    if constexpr (!std::is_trivially_destructible_v<Gradient>) {  // one that holds nothing may run again
      gradient_.reset();
      released = true;
    }
  }

 private:
  std::optional<Gradient> gradient_;
};

// Records an op with several outputs. `gradient` must capture tensors only as Saved.
template <class Gradient>
void record_many(std::string_view name, std::span<const Tensor> outputs, std::span<const Tensor> inputs,
                 Gradient gradient, NodeKind kind = NodeKind::op) {
  note_op(name, kind, outputs, inputs);
  if (should_record(inputs))
    connect(make_recycled<LambdaNode<Gradient>>(std::move(gradient)), name, kind, inputs, outputs);
}

// Records an op with one output, and returns that. `gradient` takes (grad) or (grad, node).
template <class Gradient>
Tensor record(const char* name, Tensor output, std::initializer_list<Tensor> inputs, Gradient gradient,
              NodeKind kind = NodeKind::op) {
  auto of_first = [gradient = std::move(gradient)](Gradients& grads, const Node& node) {
    if constexpr (std::is_invocable_v<const Gradient&, const Tensor&>) {
      return gradient(grads[0]);
    } else {
      return gradient(grads[0], node);
    }
  };
  record_many(name, {&output, 1}, inputs, std::move(of_first), kind);
  return output;
}

}  // namespace shoal::detail
