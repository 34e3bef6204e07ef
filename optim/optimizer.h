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

}  // namespace optim

namespace detail {

// An optimizer with named options, and for each parameter a step count and buffers of its shape. Its state dict has
// the scalars "format", "lr" and one per option, and for parameter i, once it has had a step, "state.i.step" and a
// "state.i.<buffer>" each.
class Stateful : public optim::Optimizer {
 public:
  StateDict state_dict() const override;
  void load_state_dict(const StateDict& state) override;

 protected:
  using Options = std::map<std::string, double>;
  struct State {
    std::int64_t step = 0;
    std::vector<Tensor> buffers;
  };
  using Update = std::function<void(const Tensor& parameter, const Tensor& grad, const State& state)>;

  Stateful(const char* name, std::vector<Tensor> parameters, double lr, Options options);
  double option(const char* name) const { return options_.at(name); }
  // Counts a step for each parameter that has a gradient, and calls `update` with tensors that lie alike in memory.
  void update_each(const Update& update);
  void adam_step();

 private:
  void check(const Options& options) const;

  const char* name_;
  Options options_;
  std::vector<State> states_;
};

}  // namespace detail

namespace optim {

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

// Gradient descent, with momentum if asked.
struct SGD : detail::Stateful {
  SGD(std::vector<Tensor> parameters, SGDOptions options = {});
  void step() override;
};

// Adam. Its weight decay is added to the gradient.
struct Adam : detail::Stateful {
  Adam(std::vector<Tensor> parameters, AdamOptions options = {});
  void step() override { adam_step(); }
};

// Adam whose weight decay shrinks the parameter directly.
struct AdamW : detail::Stateful {
  AdamW(std::vector<Tensor> parameters, AdamWOptions options = {});
  void step() override { adam_step(); }
};

// Scales the gradients, on any devices, so that their joint norm is at most `max_norm`. Returns the norm before.
double clip_grad_norm_(const std::vector<Tensor>& parameters, double max_norm);
// Rises in a line from 0 at step 0 to `peak` at `warmup_steps`, then falls along a cosine to 0 at `total_steps`.
double cosine_lr(double peak, std::int64_t step, std::int64_t total_steps, std::int64_t warmup_steps = 0);

}  // namespace optim
}  // namespace shoal
