// The base of every optimizer, and the learning-rate schedule.
#include "optim/optimizer.h"

#include <cmath>
#include <numbers>

#include "ops/op.h"
#include "optim/state.h"

namespace shoal::optim {

using namespace detail;

namespace {

constexpr std::int64_t state_format = 1;

}  // namespace

Optimizer::Optimizer(std::vector<Tensor> parameters, double lr) : parameters_(each_once(std::move(parameters))) {
  require(!parameters_.empty(),
          "Optimizer: the list of parameters is empty. Does SHOAL_MODULE list the model's members?");
  for (const Tensor& parameter : parameters_) leaf_of("Optimizer", parameter);
  set_lr(lr);
}

Optimizer::~Optimizer() = default;

void Optimizer::zero_grad() {
  for (const Tensor& parameter : parameters_) parameter.set_grad({});
}

void Optimizer::set_lr(double lr) {
  require(lr >= 0 && std::isfinite(lr), "Optimizer: the learning rate is {}, but must be a number from 0 up.", lr);
  lr_ = lr;
}

StateDict Optimizer::state_dict() const { return {{"format", state_entry(state_format)}, {"lr", state_entry(lr_)}}; }

void Optimizer::load_state_dict(const StateDict& state) {
  const double format = number_in(state, "format");
  require(format == state_format, "load_state_dict: the optimizer state has format {}, and this shoal reads format {}.",
          format, state_format);
  set_lr(number_in(state, "lr"));
}

double cosine_lr(double peak, std::int64_t step, std::int64_t total_steps, std::int64_t warmup_steps) {
  require(step >= 0 && warmup_steps >= 0 && total_steps > 0 && warmup_steps <= total_steps,
          "cosine_lr: step {} of {} with {} of warm-up: none may be negative, nor the warm-up longer than the whole.",
          step, total_steps, warmup_steps);
  if (step >= total_steps) return 0;
  if (step < warmup_steps) return peak * static_cast<double>(step) / static_cast<double>(warmup_steps);
  const double progress = static_cast<double>(step - warmup_steps) / static_cast<double>(total_steps - warmup_steps);
  return peak * (1 + std::cos(std::numbers::pi * progress)) / 2;
}

}  // namespace shoal::optim
