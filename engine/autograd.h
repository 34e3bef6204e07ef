// Switching recording off, and extending or checking what is recorded.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "tensor.h"

namespace shoal {

// No graph is recorded while it lives. Per thread, and carried into replicas, stages and ranks.
class NoGrad {
 public:
  [[nodiscard]] NoGrad();
  NoGrad(const NoGrad&) = delete;
  NoGrad& operator=(const NoGrad&) = delete;
  ~NoGrad();

 private:
  bool previous_;
};

namespace autograd {

// Returns one gradient per input (undefined for none).
using Backward =
    std::function<std::vector<Tensor>(const Tensor& grad, const std::vector<Tensor>& inputs, const Tensor& output)>;
// A user's own differentiable operation. `forward` runs without recording.
Tensor function(std::string name, const std::vector<Tensor>& inputs, std::function<Tensor()> forward,
                Backward backward);

// Keeps no activations of `body`: runs it again in the backward pass, with the same random numbers. What `body`
// refers to must live until then; data_parallel sees to that for its replicas.
Tensor checkpoint(std::function<Tensor(const Tensor&)> body, const Tensor& input);

struct GradOptions {
  Tensor grad{};              // of the output, unless that has one element
  bool create_graph = false;  // record the pass, so that its results can be differentiated. It retains the graph.
  bool retain_graph = false;
  bool allow_unused = false;  // an input that the output does not depend on gets an undefined tensor, not an Error
};
// The gradients of `output` by `inputs`. It touches no leaf's grad().
std::vector<Tensor> grad(const Tensor& output, const std::vector<Tensor>& inputs, GradOptions options = {});

// Compares gradients with finite differences; an Error names the worst element. It checks the inputs that require a
// gradient (all floating ones, if none does), and they must be float64.
void gradcheck(std::function<Tensor(const std::vector<Tensor>&)> function, const std::vector<Tensor>& inputs);

}  // namespace autograd
}  // namespace shoal
