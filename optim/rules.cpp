// The optimizers' updates. SGD and Adam have kernels; RMSprop and Adadelta are composed of element-wise ones.
#include "optim/rules.h"

#include <cmath>

#include "engine/copy.h"
#include "engine/tensor_impl.h"

namespace shoal::detail {
namespace {

constexpr functor::Add add;
constexpr functor::Subtract subtract;
constexpr functor::Multiply multiply;
constexpr functor::Divide divide;

template <class Options>
void update_adam(const TensorList& list, const Options& options, const StepSettings& settings) {
  const auto step = static_cast<double>(settings.step);
  kernels(list.device)
      .adam(list, {.step_size = settings.lr / (1 - std::pow(options.beta1, step)),
                   .beta1 = options.beta1,
                   .beta2 = options.beta2,
                   .eps = options.eps,
                   .root_correction = std::sqrt(1 - std::pow(options.beta2, step)),
                   .weight_decay = is_decoupled<Options> ? 0 : settings.weight_decay,
                   .shrink = is_decoupled<Options> ? 1 - settings.lr * settings.weight_decay : 1});
}

// Arithmetic on one parameter's elements, within memory that is taken already. Each result goes to the tensor that is
// named before the operands.
struct InPlace {
  InPlace(const Composed& tensors, double weight_decay)
      : parameter(flat_view(tensors.parameter)),
        grad(flat_view(tensors.grad)),
        direction(view(tensors.scratch, grad.shape(), {1})),
        temporary(view(tensors.scratch, grad.shape(), {1}, grad.numel())) {
    if (weight_decay == 0) return;
    apply(multiply, direction, parameter, weight_decay);
    apply(add, direction, direction, grad);
    grad = direction;
  }

  static void apply(const functor::Binary& op, const Tensor& out, const Tensor& a, const Tensor& b) {
    kernels(out.device()).binary(op, out, a, b);
  }
  static void apply(const functor::Arithmetic& op, const Tensor& out, const Tensor& a, double b) {
    kernels(out.device()).with_number(op, out, a, b, Side::right);
  }
  static void root(const Tensor& out, const Tensor& x) { kernels(out.device()).unary(functor::Sqrt{}, out, x); }

  // average = keep * average + (1 - keep) * x
  void blend(const Tensor& average, const Tensor& x, double keep) const {
    apply(multiply, temporary, x, 1 - keep);
    apply(multiply, average, average, keep);
    apply(add, average, average, temporary);
  }
  void blend_square(const Tensor& average, const Tensor& x, double keep) const {
    apply(multiply, temporary, x, x);
    blend(average, temporary, keep);
  }
  void descend(const Tensor& along, double lr) const {
    apply(multiply, temporary, along, lr);
    apply(subtract, parameter, parameter, temporary);
  }

  Tensor parameter;
  Tensor grad;  // with the weight decay; good until `direction` is written
  Tensor direction, temporary;
};

}  // namespace

void update(const TensorList& list, const optim::SGDOptions& options, const StepSettings& settings) {
  kernels(list.device).sgd(list, {settings.lr, options.momentum, settings.weight_decay, options.nesterov});
}

void update(const TensorList& list, const optim::AdamOptions& options, const StepSettings& settings) {
  update_adam(list, options, settings);
}

void update(const TensorList& list, const optim::AdamWOptions& options, const StepSettings& settings) {
  update_adam(list, options, settings);
}

// direction = grad / (sqrt(square_avg - grad_avg^2) + eps)
void update(const Composed& tensors, const optim::RMSpropOptions& options, const StepSettings& settings) {
  const InPlace on(tensors, settings.weight_decay);
  const Tensor square_avg = flat_view(tensors.buffers[options.momentum != 0 ? 1 : 0]), &divisor = on.temporary;
  on.blend_square(square_avg, on.grad, options.alpha);
  if (options.centered) {
    const Tensor grad_avg = flat_view(tensors.buffers.back());
    on.blend(grad_avg, on.grad, options.alpha);
    InPlace::apply(multiply, divisor, grad_avg, grad_avg);
    InPlace::apply(subtract, divisor, square_avg, divisor);
    // Rounding can take a steady gradient's variance below 0.
    kernels(divisor.device()).unary(functor::Relu{}, divisor, divisor);
  }
  InPlace::root(divisor, options.centered ? divisor : square_avg);
  InPlace::apply(add, divisor, divisor, options.eps);
  InPlace::apply(divide, on.direction, on.grad, divisor);
  if (options.momentum == 0) return on.descend(on.direction, settings.lr);
  const Tensor velocity = flat_view(tensors.buffers.front());
  InPlace::apply(multiply, velocity, velocity, options.momentum);
  InPlace::apply(add, velocity, velocity, on.direction);
  on.descend(velocity, settings.lr);
}

// direction = grad / sqrt(square_avg + eps) * sqrt(acc_delta + eps)
void update(const Composed& tensors, const optim::AdadeltaOptions& options, const StepSettings& settings) {
  const InPlace on(tensors, settings.weight_decay);
  const Tensor square_avg = flat_view(tensors.buffers[0]), acc_delta = flat_view(tensors.buffers[1]);
  const auto root_of = [&](const Tensor& average) {
    InPlace::apply(add, on.temporary, average, options.eps);
    InPlace::root(on.temporary, on.temporary);
    return on.temporary;
  };
  on.blend_square(square_avg, on.grad, options.rho);
  InPlace::apply(divide, on.direction, on.grad, root_of(square_avg));
  InPlace::apply(multiply, on.direction, on.direction, root_of(acc_delta));
  on.blend_square(acc_delta, on.direction, options.rho);
  on.descend(on.direction, settings.lr);
}

}  // namespace shoal::detail
