// What differs between the built-in optimizers: their options, their buffers and their updates.
#pragma once

#include <array>
#include <concepts>
#include <span>

#include "engine/require.h"
#include "ops/kernels.h"
#include "optim/optimizer.h"

namespace shoal::detail {

template <class Options>
constexpr bool is_sgd = std::same_as<Options, optim::SGDOptions>;
template <class Options>
constexpr bool is_rmsprop = std::same_as<Options, optim::RMSpropOptions>;
// Whether weight decay shrinks the parameter, and is not added to the gradient.
template <class Options>
constexpr bool is_decoupled = std::same_as<Options, optim::AdamWOptions>;
template <class Options>
constexpr bool is_adam = std::same_as<Options, optim::AdamOptions> || is_decoupled<Options>;
// Whether the update is composed of element-wise kernels, and has none of its own.
template <class Options>
constexpr bool is_composed = !is_sgd<Options> && !is_adam<Options>;

template <class Options>
constexpr const char* name_of = is_sgd<Options>         ? "SGD"
                                : is_decoupled<Options> ? "AdamW"
                                : is_adam<Options>      ? "Adam"
                                : is_rmsprop<Options>   ? "RMSprop"
                                                        : "Adadelta";

// Calls visit(key in the state dict, member) for each option but the learning rate.
template <class Options, class Visit>
void for_each_option(Options& options, Visit visit) {
  using Kind = std::remove_const_t<Options>;
  if constexpr (is_sgd<Kind>) {
    visit("nesterov", options.nesterov);
  } else if constexpr (is_adam<Kind>) {
    visit("beta1", options.beta1);
    visit("beta2", options.beta2);
  } else if constexpr (is_rmsprop<Kind>) {
    visit("alpha", options.alpha);
    visit("centered", options.centered);
  } else {
    visit("rho", options.rho);
  }
  if constexpr (requires { options.momentum; }) visit("momentum", options.momentum);
  if constexpr (requires { options.eps; }) visit("eps", options.eps);
  visit("weight_decay", options.weight_decay);
}

template <class Options>
void check(const Options& options) {
  for_each_option(options, [](std::string_view key, double value) {
    require(value >= 0, "{}: {} is {}, but must be at least 0.", name_of<Options>, key, value);
    require(value < 1 || !key.starts_with("beta"), "{}: {} is {}, but must be at least 0 and below 1.",
            name_of<Options>, key, value);
    require(value <= 1 || (key != "alpha" && key != "rho"), "{}: {} is {}, but must be from 0 to 1.", name_of<Options>,
            key, value);
  });
  if constexpr (is_sgd<Options>)
    require(!options.nesterov || options.momentum > 0, "SGD: nesterov needs a momentum above 0.");
}

using Names = std::span<const char* const>;

template <class Options>
Names buffer_names(const Options& options) {
  static constexpr std::array adam{"exp_avg", "exp_avg_sq"};
  static constexpr std::array adadelta{"square_avg", "acc_delta"};
  static constexpr std::array rmsprop{"momentum_buffer", "square_avg", "grad_avg"};
  if constexpr (is_sgd<Options>) return Names(rmsprop).first(options.momentum != 0 ? 1 : 0);
  if constexpr (is_rmsprop<Options>)
    return Names(rmsprop).first(options.centered ? 3 : 2).subspan(options.momentum != 0 ? 0 : 1);
  return is_adam<Options> ? adam : adadelta;
}

// What may differ between the parameters in one step.
struct StepSettings {
  double lr, weight_decay;
  // Counted from 1, for Adam's corrections. It falls behind where a parameter goes without a gradient.
  std::int64_t step;
  bool operator==(const StepSettings&) const = default;
};

void update(const TensorList& list, const optim::SGDOptions& options, const StepSettings& settings);
void update(const TensorList& list, const optim::AdamOptions& options, const StepSettings& settings);
void update(const TensorList& list, const optim::AdamWOptions& options, const StepSettings& settings);

// One parameter for a composed update, which takes no memory and so cannot fail half way. All are dense, and all but
// `scratch` lie alike. The buffers are in the order of their names.
struct Composed {
  const Tensor &parameter, &grad;
  std::span<const Tensor> buffers;
  const Tensor& scratch;
};
// Two intermediate results.
inline std::int64_t scratch_size(std::int64_t numel) { return 2 * numel; }

void update(const Composed& tensors, const optim::RMSpropOptions& options, const StepSettings& settings);
void update(const Composed& tensors, const optim::AdadeltaOptions& options, const StepSettings& settings);

}  // namespace shoal::detail
