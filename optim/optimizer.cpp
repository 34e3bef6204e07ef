#include "optim/optimizer.h"

#include <cmath>
#include <numbers>
#include <unordered_set>

#include "ops/create.h"
#include "ops/math.h"
#include "ops/op.h"
#include "ops/reduce.h"

namespace shoal {

using namespace detail;

namespace {

constexpr std::int64_t state_format = 1;

Tensor scalar(Scalar value) { return filled({}, value, value.dtype(), "cpu"); }

double number_in(const StateDict& state, const std::string& key) {
  const auto entry = state.find(key);
  require(entry != state.end() && entry->second.defined() && entry->second.numel() == 1,
          "load_state_dict: the state has no number \"{}\". Was it saved by this kind of optimizer?", key);
  return entry->second.item();
}

std::vector<Tensor> each_once(std::vector<Tensor> tensors) {
  std::unordered_set<const TensorImpl*> seen;
  std::erase_if(tensors, [&](const Tensor& tensor) { return !seen.insert(&impl(tensor)).second; });
  return tensors;
}

// The buffers that an optimizer with these options keeps.
std::vector<const char*> buffer_names(const std::map<std::string, double>& options) {
  if (options.contains("beta1")) return {"exp_avg", "exp_avg_sq"};
  if (options.at("momentum") != 0) return {"momentum_buffer"};
  return {};
}

// The buffer as the parameter lies now: Module::to may have moved that.
Tensor beside(const Tensor& parameter, const Tensor& buffer) {
  Tensor copy = empty_like(parameter);
  copy_into(copy, buffer);
  return copy;
}

template <class Options>
std::map<std::string, double> adam_options(const Options& options) {
  return {{"beta1", options.beta1},
          {"beta2", options.beta2},
          {"eps", options.eps},
          {"weight_decay", options.weight_decay},
          {"decoupled", std::is_same_v<Options, optim::AdamWOptions>}};
}

}  // namespace

Stateful::Stateful(const char* name, std::vector<Tensor> parameters, double lr, Options options)
    : Optimizer(std::move(parameters), lr),
      name_(name),
      options_(std::move(options)),
      states_(this->parameters().size()) {
  check(options_);
}

void Stateful::check(const Options& options) const {
  for (const auto& [key, value] : options) {
    const bool beta = key.starts_with("beta");
    require(value >= 0 && (!beta || value < 1), "{}: {} is {}, but must be at least 0{}.", name_, key, value,
            beta ? " and below 1" : "");
    if (key == "nesterov")
      require(value == 0 || options.at("momentum") > 0, "{}: nesterov needs a momentum above 0.", name_);
  }
}

void Stateful::update_each(const Update& update) {
  for (std::size_t i = 0; i < states_.size(); ++i) {
    const Tensor& parameter = parameters()[i];
    const Tensor grad = parameter.grad();
    if (!grad.defined()) continue;
    const Span span(
        {.activity = Activity::optimizer, .name = name_, .device = parameter.device(), .index = std::int64_t(i)});
    State& state = states_[i];
    while (state.step == 0 && state.buffers.size() < buffer_names(options_).size())
      state.buffers.push_back(zeros_like(parameter));
    for (Tensor& buffer : state.buffers) {
      if (buffer.device() != parameter.device() || buffer.dtype() != parameter.dtype())
        buffer = beside(parameter, buffer);
    }
    const Shape layout = dense_strides(parameter);
    const Tensor dense = with_strides(parameter, layout), dense_grad = with_strides(grad, layout);
    ++state.step;
    update(dense, dense_grad, state);
    if (&impl(dense) != &impl(parameter)) copy_into(parameter, dense);
    mark_changed(parameter);
    report_role(parameter, Role::parameter);
    report_role(grad, Role::gradient);
    for (const Tensor& buffer : state.buffers) report_role(buffer, Role::optimizer_state);
  }
}

void Stateful::adam_step() {
  const bool decoupled = option("decoupled") != 0;
  const double beta1 = option("beta1"), beta2 = option("beta2"), eps = option("eps"), decay = option("weight_decay");
  update_each([&](const Tensor& parameter, const Tensor& grad, const State& state) {
    const auto count = static_cast<double>(state.step);
    const AdamStep step{lr() / (1 - std::pow(beta1, count)),
                        beta1,
                        beta2,
                        eps,
                        std::sqrt(1 - std::pow(beta2, count)),
                        decoupled ? 0 : decay,
                        decoupled ? 1 - lr() * decay : 1};
    kernels(grad.device()).adam(parameter, state.buffers[0], state.buffers[1], grad, step);
  });
}

StateDict Stateful::state_dict() const {
  StateDict state = Optimizer::state_dict();
  for (const auto& [key, value] : options_) state[key] = scalar(value);
  const std::vector<const char*> names = buffer_names(options_);
  for (std::size_t i = 0; i < states_.size(); ++i) {
    if (states_[i].step == 0) continue;
    state[fmt::format("state.{}.step", i)] = scalar(states_[i].step);
    for (std::size_t k = 0; k < names.size(); ++k)
      state[fmt::format("state.{}.{}", i, names[k])] = copy_of(states_[i].buffers[k], "cpu");
  }
  return state;
}

void Stateful::load_state_dict(const StateDict& state) {
  Options options = options_;
  StateDict rest = state;
  for (auto& [key, value] : options) {
    const double saved = number_in(state, key);
    require(key != "decoupled" || saved == value,
            "load_state_dict: the state is {}'s, and this is {}, whose weight decay differs.",
            saved != 0 ? "AdamW" : "Adam", name_);
    value = saved;
    rest.erase(key);
  }
  check(options);
  std::vector<State> states(states_.size());
  for (std::size_t i = 0; i < states.size(); ++i) {
    const std::string prefix = fmt::format("state.{}.", i);
    if (rest.erase(prefix + "step") == 0) continue;
    const double step = number_in(state, prefix + "step");
    require(step >= 1 && step < 1e18, "load_state_dict: \"{}step\" is {}, but must be at least 1.", prefix, step);
    states[i].step = static_cast<std::int64_t>(step);
    for (const char* name : buffer_names(options)) {
      const auto entry = rest.extract(prefix + name);
      require(!entry.empty(), "load_state_dict: the state has no \"{}{}\".", prefix, name);
      require(entry.mapped().shape() == parameters()[i].shape(),
              "load_state_dict: \"{}\" is {}, but parameter {} is {}.", entry.key(), entry.mapped().shape(), i,
              parameters()[i].shape());
      states[i].buffers.push_back(beside(parameters()[i], entry.mapped()));
    }
  }
  for (const auto& entry : rest) {
    require(entry.first == "format" || entry.first == "lr",
            "load_state_dict: \"{}\" does not belong to this {}, which has {} parameters.", entry.first, name_,
            states.size());
  }
  Optimizer::load_state_dict(state);
  options_ = std::move(options);
  states_ = std::move(states);
}

namespace optim {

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

StateDict Optimizer::state_dict() const { return {{"format", scalar(state_format)}, {"lr", scalar(lr_)}}; }

void Optimizer::load_state_dict(const StateDict& state) {
  const double format = number_in(state, "format");
  require(format == state_format, "load_state_dict: the optimizer state has format {}, and this shoal reads format {}.",
          format, state_format);
  set_lr(number_in(state, "lr"));
}

SGD::SGD(std::vector<Tensor> parameters, SGDOptions options)
    : Stateful(
          "SGD", std::move(parameters), options.lr,
          {{"momentum", options.momentum}, {"weight_decay", options.weight_decay}, {"nesterov", options.nesterov}}) {}

void SGD::step() {
  const SgdStep step{lr(), option("momentum"), option("weight_decay"), option("nesterov") != 0};
  update_each([&](const Tensor& parameter, const Tensor& grad, const State& state) {
    kernels(grad.device()).sgd(parameter, state.buffers.empty() ? Tensor() : state.buffers[0], grad, step);
  });
}

Adam::Adam(std::vector<Tensor> parameters, AdamOptions options)
    : Stateful("Adam", std::move(parameters), options.lr, adam_options(options)) {}

AdamW::AdamW(std::vector<Tensor> parameters, AdamWOptions options)
    : Stateful("AdamW", std::move(parameters), options.lr, adam_options(options)) {}

double clip_grad_norm_(const std::vector<Tensor>& parameters, double max_norm) {
  require(max_norm >= 0, "clip_grad_norm_: the largest norm is {}, but must not be negative.", max_norm);
  std::vector<Tensor> grads, squares;  // all sums are under way before the host waits for one
  for (const Tensor& parameter : each_once(parameters)) {
    if (!parameter.grad().defined()) continue;
    squares.push_back(sum(pow(grads.emplace_back(parameter.grad()), 2)));
  }
  double total = 0;
  for (const Tensor& square : squares) total += square.item();
  const double norm = std::sqrt(total);
  if (const double scale = max_norm / (norm + 1e-6); !(scale >= 1)) {
    for (Tensor& grad : grads) grad *= scale;
  }
  return norm;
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

}  // namespace optim
}  // namespace shoal
