// The step and the saved state that the built-in optimizers share. What differs between them is in rules.h.
#include <algorithm>
#include <span>

#include "engine/allocator.h"
#include "engine/autograd/gradient_use.h"
#include "ops/create.h"
#include "ops/multi_tensor.h"
#include "ops/op.h"
#include "optim/optimizer.h"
#include "optim/rules.h"
#include "optim/state.h"

namespace shoal {
namespace detail {
namespace {

// The buffer as the parameter lies now: Module::to may have moved that.
Tensor beside(const Tensor& parameter, const Tensor& buffer) {
  Tensor copy = empty_like(parameter);
  copy_into(copy, buffer);
  return copy;
}

// One parameter's part in a step. Its two tensors and the state's buffers lie alike in memory.
struct Operands {
  std::size_t index;
  const Tensor& parameter;
  ParameterState& state;
  Tensor dense;  // the parameter itself, unless that has gaps
  Tensor grad;
  Tensor scratch{};  // for a composed update
};

// One for each device and dtype, which the largest parameter there decides.
void share_scratch(std::vector<Operands>& all) {
  for (const Operands& first : all) {
    if (first.scratch.defined()) continue;
    const auto alike = [&](const Operands& each) {
      return each.dense.device() == first.dense.device() && each.dense.dtype() == first.dense.dtype();
    };
    std::int64_t largest = 0;
    for (const Operands& each : all) largest = std::max(largest, alike(each) ? each.dense.numel() : 0);
    const Tensor scratch = empty({scratch_size(largest)}, first.dense);
    for (Operands& each : all) {
      if (alike(each)) each.scratch = scratch;
    }
  }
}

// Takes all the memory that a step needs, and changes no value.
std::vector<Operands> prepare(const std::vector<Tensor>& parameters, std::vector<ParameterState>& states,
                              std::size_t buffers, bool scratch) try {
  std::vector<Operands> all;
  all.reserve(parameters.size());
  for (std::size_t i = 0; i < parameters.size(); ++i) {
    const Tensor &parameter = parameters[i], grad = parameter.grad();
    if (!grad.defined()) continue;
    Tensor dense = is_dense(parameter) ? parameter : copy_of(parameter);
    const Shape& layout = strides(dense);
    while (states[i].buffers.size() < buffers)
      states[i].buffers.push_back(allocated_as(Role::optimizer_state, [&] { return zeros_like(parameter); }));
    for (Tensor& buffer : states[i].buffers) {
      if (buffer.device() != parameter.device() || buffer.dtype() != parameter.dtype() || !has_strides(buffer, layout))
        buffer = beside(parameter, buffer);
    }
    all.push_back({i, parameter, states[i], std::move(dense), with_strides(grad, layout)});
  }
  if (scratch) share_scratch(all);
  return all;
} catch (const OutOfMemory&) {
  for (ParameterState& state : states) {
    if (state.step == 0) state.buffers.clear();
  }
  throw;
}

// Parameters with equal settings share a launch.
template <class Options>
void update_fused(const std::vector<Operands>& all, const Options& options, const auto& settings_of) {
  std::vector<StepSettings> distinct;
  Launches launches;
  for (const Operands& each : all) {
    TensorList::Entry entry{each.dense.numel(), {data(each.dense), data(each.grad)}};
    std::ranges::transform(each.state.buffers, entry.data.begin() + 2, data<std::byte>);
    const StepSettings settings = settings_of(each);
    const std::int64_t key = std::ranges::find(distinct, settings) - distinct.begin();
    if (key == std::ssize(distinct)) distinct.push_back(settings);
    add_entry(launches, each.dense, entry, key);
  }
  for (const auto& [list, key] : launches) {
    const Span span({Activity::optimizer, name_of<Options>, list.device});
    update(list, options, distinct[key]);
  }
}

}  // namespace

template <class Options>
Stateful<Options>::Stateful(std::vector<Tensor> parameters, Options options)
    : Optimizer(std::move(parameters), options.lr), options_(options), states_(this->parameters().size()) {
  check(options_);
}

template <class Options>
void Stateful<Options>::accept_group(const std::vector<Tensor>& parameters, optim::ParamGroupOptions /*options*/) {
  states_.resize(states_.size() + parameters.size());
}

template <class Options>
void Stateful<Options>::step() {
  const auto lr_of = [&](std::size_t index) { return group_options(index).lr.value_or(lr()); };
  for (std::size_t i = 0; i < states_.size(); ++i)
    before_gradients_are_used(name_of<Options>, {&parameters()[i], 1}, lr_of(i));
  const std::vector<Operands> all = prepare(parameters(), states_, buffer_names(options_).size(), is_composed<Options>);
  const auto settings_of = [&](const Operands& each) {
    return StepSettings{lr_of(each.index), group_options(each.index).weight_decay.value_or(options_.weight_decay),
                        is_adam<Options> ? each.state.step + 1 : 0};
  };
  if constexpr (is_composed<Options>) {
    for (const Operands& each : all) {
      const Span span({Activity::optimizer, name_of<Options>, each.dense.device()});
      if (each.dense.numel() > 0)
        update({each.dense, each.grad, each.state.buffers, each.scratch}, options_, settings_of(each));
    }
  } else {
    update_fused(all, options_, settings_of);
  }
  for (const auto& [index, parameter, state, dense, grad, scratch] : all) {
    ++state.step;
    if (&impl(dense) != &impl(parameter)) copy_into(parameter, dense);
    mark_changed(parameter);
    report_role(parameter, Role::parameter);
    if (impl(grad).storage->role != Role::gradient) report_role(parameter.grad(), Role::gradient);
    for (const Tensor& buffer : state.buffers) report_role(buffer, Role::optimizer_state);
  }
}

template <class Options>
StateDict Stateful<Options>::state_dict() const {
  StateDict state = Optimizer::state_dict();
  for_each_option(options_, [&](const char* key, double value) { state[key] = state_entry(value); });
  if (is_adam<Options>) state["decoupled"] = state_entry(is_decoupled<Options> ? 1.0 : 0.0);
  const Names names = buffer_names(options_);
  const bool lends = innermost<WithoutCopies>() != nullptr;
  for (std::size_t i = 0; i < states_.size(); ++i) {
    if (states_[i].step == 0) continue;
    state[fmt::format("state.{}.step", i)] = state_entry(states_[i].step);
    for (std::size_t k = 0; k < names.size(); ++k)
      state[fmt::format("state.{}.{}", i, names[k])] =
          lends ? states_[i].buffers[k] : copy_of(states_[i].buffers[k], "cpu");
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
  if (is_adam<Options>) {
    require((take("decoupled") != 0) == is_decoupled<Options>,
            "load_state_dict: the state is {}'s, and this is {}, whose weight decay differs.",
            is_decoupled<Options> ? "Adam" : "AdamW", name_of<Options>);
  }
  check(options);
  require_same_shards(state, Optimizer::state_dict());
  require_same_groups(state, Optimizer::state_dict());
  const bool keeps = innermost<WithoutCopies>() != nullptr;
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
      states[i].buffers.push_back(keeps ? entry.mapped() : beside(parameters()[i], entry.mapped()));
    }
  }
  for (const auto& entry : rest) {
    require(entry.first == "format" || entry.first == "lr" || entry.first.starts_with(group_prefix) ||
                entry.first.starts_with(shard_prefix),
            "load_state_dict: \"{}\" does not belong to this {}, which has {} parameters.", entry.first,
            name_of<Options>, states.size());
  }
  Optimizer::load_state_dict(state);
  options_ = options;
  states_ = std::move(states);
}

template class Stateful<optim::SGDOptions>;
template class Stateful<optim::AdamOptions>;
template class Stateful<optim::AdamWOptions>;
template class Stateful<optim::RMSpropOptions>;
template class Stateful<optim::AdadeltaOptions>;

}  // namespace detail

namespace optim {

SGD::SGD(std::vector<Tensor> parameters, SGDOptions options) : Stateful(std::move(parameters), options) {}
Adam::Adam(std::vector<Tensor> parameters, AdamOptions options) : Stateful(std::move(parameters), options) {}
AdamW::AdamW(std::vector<Tensor> parameters, AdamWOptions options) : Stateful(std::move(parameters), options) {}
RMSprop::RMSprop(std::vector<Tensor> parameters, RMSpropOptions options) : Stateful(std::move(parameters), options) {}
Adadelta::Adadelta(std::vector<Tensor> parameters, AdadeltaOptions options)
    : Stateful(std::move(parameters), options) {}

}  // namespace optim
}  // namespace shoal
