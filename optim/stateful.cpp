// SGD, Adam and AdamW: what differs between them, then the step and the saved state that they share.
#include <algorithm>
#include <cmath>
#include <span>

#include "engine/autograd/gradient_use.h"
#include "ops/create.h"
#include "ops/multi_tensor.h"
#include "ops/op.h"
#include "optim/optimizer.h"
#include "optim/state.h"

namespace shoal {
namespace detail {
namespace {

using optim::AdamOptions, optim::AdamWOptions, optim::SGDOptions;
using Names = std::span<const char* const>;

template <class Options>
constexpr bool is_sgd = std::same_as<Options, SGDOptions>;
// Whether weight decay shrinks the parameter, and is not added to the gradient.
template <class Options>
constexpr bool is_decoupled = std::same_as<Options, AdamWOptions>;
template <class Options>
constexpr const char* name_of = is_sgd<Options> ? "SGD" : (is_decoupled<Options> ? "AdamW" : "Adam");

// Calls visit(key in the state dict, member) for each option but the learning rate.
template <class Options, class Visit>
void for_each_option(Options& options, Visit visit) {
  if constexpr (is_sgd<std::remove_const_t<Options>>) {
    visit("momentum", options.momentum);
    visit("nesterov", options.nesterov);
  } else {
    visit("beta1", options.beta1);
    visit("beta2", options.beta2);
    visit("eps", options.eps);
  }
  visit("weight_decay", options.weight_decay);
}

template <class Options>
void check(const Options& options) {
  for_each_option(options, [](const char* key, double value) {
    require(value >= 0, "{}: {} is {}, but must be at least 0.", name_of<Options>, key, value);
  });
  if constexpr (is_sgd<Options>) {
    require(!options.nesterov || options.momentum > 0, "SGD: nesterov needs a momentum above 0.");
  } else {
    for (const auto& [key, beta] : {std::pair("beta1", options.beta1), std::pair("beta2", options.beta2)})
      require(beta < 1, "{}: {} is {}, but must be at least 0 and below 1.", name_of<Options>, key, beta);
  }
}

template <class Options>
Names buffer_names(const Options& options) {
  static constexpr std::array velocity{"momentum_buffer"};
  static constexpr std::array averages{"exp_avg", "exp_avg_sq"};
  if constexpr (is_sgd<Options>) return options.momentum != 0 ? velocity : Names();
  return averages;
}

// Gives each parameter in the list its step number `step`, counted from 1.
template <class Options>
void update(const TensorList& list, const Options& options, double lr, [[maybe_unused]] std::int64_t step) {
  const double decay = options.weight_decay;
  if constexpr (is_sgd<Options>) {
    kernels(list.device).sgd(list, {lr, options.momentum, decay, options.nesterov});
  } else {
    kernels(list.device)
        .adam(list, {.step_size = lr / (1 - std::pow(options.beta1, static_cast<double>(step))),
                     .beta1 = options.beta1,
                     .beta2 = options.beta2,
                     .eps = options.eps,
                     .root_correction = std::sqrt(1 - std::pow(options.beta2, static_cast<double>(step))),
                     .weight_decay = is_decoupled<Options> ? 0 : decay,
                     .shrink = is_decoupled<Options> ? 1 - lr * decay : 1});
  }
}

// The buffer as the parameter lies now: Module::to may have moved that.
Tensor beside(const Tensor& parameter, const Tensor& buffer) {
  Tensor copy = empty_like(parameter);
  copy_into(copy, buffer);
  return copy;
}

// One parameter's part in a step. Its two tensors and the state's buffers lie alike in memory.
struct Operands {
  const Tensor& parameter;
  ParameterState& state;
  Tensor dense;  // the parameter itself, unless that has gaps
  Tensor grad;
};

// Takes all the memory that a step needs, and changes no value.
std::vector<Operands> prepare(const std::vector<Tensor>& parameters, std::vector<ParameterState>& states,
                              std::size_t buffers) try {
  std::vector<Operands> all;
  all.reserve(parameters.size());
  for (std::size_t i = 0; i < parameters.size(); ++i) {
    const Tensor &parameter = parameters[i], grad = parameter.grad();
    if (!grad.defined()) continue;
    Tensor dense = is_dense(parameter) ? parameter : copy_of(parameter);
    const Shape& layout = strides(dense);
    while (states[i].buffers.size() < buffers) states[i].buffers.push_back(zeros_like(parameter));
    for (Tensor& buffer : states[i].buffers) {
      if (buffer.device() != parameter.device() || buffer.dtype() != parameter.dtype() || !has_strides(buffer, layout))
        buffer = beside(parameter, buffer);
    }
    all.push_back({parameter, states[i], std::move(dense), with_strides(grad, layout)});
  }
  return all;
} catch (const OutOfMemory&) {
  for (ParameterState& state : states) {
    if (state.step == 0) state.buffers.clear();
  }
  throw;
}

}  // namespace

template <class Options>
Stateful<Options>::Stateful(std::vector<Tensor> parameters, Options options)
    : Optimizer(std::move(parameters), options.lr), options_(options), states_(this->parameters().size()) {
  check(options_);
}

template <class Options>
void Stateful<Options>::step() {
  before_gradients_are_used(name_of<Options>, parameters(), lr());
  const std::vector<Operands> all = prepare(parameters(), states_, buffer_names(options_).size());
  Launches launches;
  for (const auto& [parameter, state, dense, grad] : all) {
    TensorList::Entry entry{dense.numel(), {data(dense), data(grad)}};
    std::ranges::transform(state.buffers, entry.data.begin() + 2, data<std::byte>);
    // Adam's corrections depend on the count of steps, which differs where a parameter has gone without a gradient.
    add_entry(launches, dense, entry, is_sgd<Options> ? 0 : state.step + 1);
  }
  for (const auto& [list, step] : launches) {
    const Span span({Activity::optimizer, name_of<Options>, list.device});
    update(list, options_, lr(), step);
  }
  for (const auto& [parameter, state, dense, grad] : all) {
    ++state.step;
    if (&impl(dense) != &impl(parameter)) copy_into(parameter, dense);
    mark_changed(parameter);
    if (!listening()) continue;
    report_role(parameter, Role::parameter);
    report_role(parameter.grad(), Role::gradient);
    for (const Tensor& buffer : state.buffers) report_role(buffer, Role::optimizer_state);
  }
}

template <class Options>
StateDict Stateful<Options>::state_dict() const {
  StateDict state = Optimizer::state_dict();
  for_each_option(options_, [&](const char* key, double value) { state[key] = state_entry(value); });
  if (!is_sgd<Options>) state["decoupled"] = state_entry(is_decoupled<Options> ? 1.0 : 0.0);
  const Names names = buffer_names(options_);
  for (std::size_t i = 0; i < states_.size(); ++i) {
    if (states_[i].step == 0) continue;
    state[fmt::format("state.{}.step", i)] = state_entry(states_[i].step);
    for (std::size_t k = 0; k < names.size(); ++k)
      state[fmt::format("state.{}.{}", i, names[k])] = copy_of(states_[i].buffers[k], "cpu");
  }
  return state;
}

template <class Options>
void Stateful<Options>::load_state_dict(const StateDict& state) {
  Options options = options_;
  StateDict rest = state;
  const auto take = [&](const std::string& key) {
    rest.erase(key);
    return number_in(state, key);
  };
  for_each_option(options, [&]<class T>(const char* key, T& value) { value = static_cast<T>(take(key)); });
  if (!is_sgd<Options>) {
    require((take("decoupled") != 0) == is_decoupled<Options>,
            "load_state_dict: the state is {}'s, and this is {}, whose weight decay differs.",
            is_decoupled<Options> ? "Adam" : "AdamW", name_of<Options>);
  }
  check(options);
  std::vector<ParameterState> states(states_.size());
  for (std::size_t i = 0; i < states.size(); ++i) {
    const std::string prefix = fmt::format("state.{}.", i);
    if (!rest.contains(prefix + "step")) continue;
    const double step = take(prefix + "step");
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
            "load_state_dict: \"{}\" does not belong to this {}, which has {} parameters.", entry.first,
            name_of<Options>, states.size());
  }
  Optimizer::load_state_dict(state);
  options_ = options;
  states_ = std::move(states);
}

template class Stateful<SGDOptions>;
template class Stateful<AdamOptions>;
template class Stateful<AdamWOptions>;

}  // namespace detail

namespace optim {

SGD::SGD(std::vector<Tensor> parameters, SGDOptions options) : Stateful(std::move(parameters), options) {}
Adam::Adam(std::vector<Tensor> parameters, AdamOptions options) : Stateful(std::move(parameters), options) {}
AdamW::AdamW(std::vector<Tensor> parameters, AdamWOptions options) : Stateful(std::move(parameters), options) {}

}  // namespace optim
}  // namespace shoal
