// Optimizers, gradient clipping and a learning-rate schedule.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "../nn/state_dict.h"

namespace shoal {
namespace optim {

// The base of every optimizer, a user's own too. A parameter that is listed twice is kept once.
class Optimizer {
 public:
  virtual ~Optimizer();
  // Parameters may lie on several devices; one without a gradient is skipped.
  virtual void step() = 0;
  // Gradients become undefined.
  void zero_grad();
  // The learning rate, which may change between steps.
  double lr() const { return lr_; }
  void set_lr(double lr);
  // A copy on cpu:0 of all that resuming needs, the options and step counts included.
  virtual StateDict state_dict() const;
  // All or nothing.
  virtual void load_state_dict(const StateDict& state);

 protected:
  Optimizer(std::vector<Tensor> parameters, double lr);
  const std::vector<Tensor>& parameters() const { return parameters_; }

 private:
  std::vector<Tensor> parameters_;
  double lr_ = 0;
};

// Each optimizer's options have PyTorch's meanings and defaults.
struct SGDOptions {
  double lr = 1e-3;
  double momentum = 0;
  double weight_decay = 0;
  bool nesterov = false;
};

struct AdamOptions {
  double lr = 1e-3;
  double beta1 = 0.9;
  double beta2 = 0.999;
  double eps = 1e-8;
  double weight_decay = 0;
};

struct AdamWOptions {
  double lr = 1e-3;
  double beta1 = 0.9;
  double beta2 = 0.999;
  double eps = 1e-8;
  double weight_decay = 1e-2;
};

}  // namespace optim

namespace detail {

// What an optimizer keeps for one parameter: how many steps it has had, and buffers of its shape.
struct ParameterState {
  std::int64_t step = 0;
  std::vector<Tensor> buffers;
};

// The built-in optimizers, one for each type of options. The state dict has the scalars "format", "lr" and one per
// option, and for parameter i, once it has had a step, "state.i.step" and a "state.i.<buffer>" each.
template <class Options>
class Stateful : public optim::Optimizer {
 public:
  // If memory runs out, no parameter has stepped.
  void step() override;
  StateDict state_dict() const override;
  void load_state_dict(const StateDict& state) override;

 protected:
  Stateful(std::vector<Tensor> parameters, Options options);

 private:
  Options options_;  // but for the learning rate, which the base keeps
  std::vector<ParameterState> states_;
};

extern template class Stateful<optim::SGDOptions>;
extern template class Stateful<optim::AdamOptions>;
extern template class Stateful<optim::AdamWOptions>;

}  // namespace detail

namespace optim {

// Gradient descent, with momentum if asked.
struct SGD : detail::Stateful<SGDOptions> {
  SGD(std::vector<Tensor> parameters, SGDOptions options = {});
};

// Adam. Its weight decay is added to the gradient.
struct Adam : detail::Stateful<AdamOptions> {
  Adam(std::vector<Tensor> parameters, AdamOptions options = {});
};

// Adam whose weight decay shrinks the parameter directly.
struct AdamW : detail::Stateful<AdamWOptions> {
  AdamW(std::vector<Tensor> parameters, AdamWOptions options = {});
};

// Scales the gradients, on any devices, so that their joint norm is at most `max_norm`. Returns the norm before.
double clip_grad_norm_(const std::vector<Tensor>& parameters, double max_norm);
// The same, but the host does not wait for a GPU: the norm stays a float64 scalar on the first gradient's device.
Tensor clip_grad_norm_on_device_(const std::vector<Tensor>& parameters, double max_norm);
// Rises in a line from 0 at step 0 to `peak` at `warmup_steps`, then falls along a cosine to 0 at `total_steps`.
double cosine_lr(double peak, std::int64_t step, std::int64_t total_steps, std::int64_t warmup_steps = 0);

}  // namespace optim
}  // namespace shoal
