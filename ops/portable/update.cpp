// The optimizers' updates, each in one pass over a parameter.
#include "ops/portable/portable.h"

namespace shoal::detail::SHOAL_BACKEND {
namespace {

template <class T>
void sgd_update(In parameter, In velocity, In grad, const SgdStep& step) {
  const T lr = T(step.lr), momentum = T(step.momentum), decay = T(step.weight_decay);
  const bool nesterov = step.nesterov;
  const T* grads = data<T>(grad);
  T *p = data<T>(parameter), *v = data<T>(velocity);
  if (!v) {
    launch::each(grad.device(), grad.numel(), 2,
                 [=] SHOAL_DEVICE(int64_t i) { p[i] -= lr * (grads[i] + (decay == 0 ? T(0) : decay * p[i])); });
    return;
  }
  launch::each(grad.device(), grad.numel(), 3, [=] SHOAL_DEVICE(int64_t i) {
    const T g = grads[i] + (decay == 0 ? T(0) : decay * p[i]);
    const T speed = momentum * v[i] + g;
    v[i] = speed;
    p[i] -= lr * (nesterov ? g + momentum * speed : speed);
  });
}

template <class T>
void adam_update(In parameter, In average, In square_average, In grad, const AdamStep& step) {
  const T size = T(step.step_size), eps = T(step.eps), correction = T(1 / step.root_correction);
  const T beta2 = T(step.beta2), rate1 = T(1 - step.beta1), rate2 = T(1 - step.beta2);
  const T decay = T(step.weight_decay), shrink = T(step.shrink);
  const T* grads = data<T>(grad);
  T *p = data<T>(parameter), *m = data<T>(average), *v = data<T>(square_average);
  launch::each(grad.device(), grad.numel(), 4, [=] SHOAL_DEVICE(int64_t i) {
    const T weight = p[i];
    const T g = grads[i] + (decay == 0 ? T(0) : decay * weight);
    const T first = m[i] + rate1 * (g - m[i]);
    const T second = beta2 * v[i] + rate2 * g * g;
    m[i] = first;
    v[i] = second;
    p[i] = weight * shrink - size * first / (std::sqrt(second) * correction + eps);
  });
}

}  // namespace

void Portable::sgd(In parameter, In velocity, In grad, const SgdStep& step) const {
  dispatch_floating(grad.dtype(), [&]<class T>(T) { sgd_update<T>(parameter, velocity, grad, step); });
}

void Portable::adam(In parameter, In average, In square_average, In grad, const AdamStep& step) const {
  dispatch_floating(grad.dtype(), [&]<class T>(T) { adam_update<T>(parameter, average, square_average, grad, step); });
}

}  // namespace shoal::detail::SHOAL_BACKEND
