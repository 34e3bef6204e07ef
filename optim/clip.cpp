// Clipping gradients by their joint norm, which is computed and applied where they lie.
#include "engine/autograd/gradient_use.h"
#include "ops/multi_tensor.h"
#include "ops/op.h"
#include "optim/optimizer.h"
#include "optim/state.h"

namespace shoal::optim {

using namespace detail;

namespace {

class Clipping {
 public:
  Clipping(const char* name, const std::vector<Tensor>& parameters, double max_norm)
      : name_(name), max_norm_(max_norm) {
    require(max_norm >= 0, "{}: the largest norm is {}, but must not be negative.", name, max_norm);
    before_gradients_are_used(name, parameters);
    for (const Tensor& parameter : each_once(parameters)) {
      Tensor grad = parameter.grad();
      if (!grad.defined()) continue;
      Tensor dense = is_dense(grad) ? grad : copy_of(grad);
      add_entry(launches_, dense, {dense.numel(), {data(dense)}});
      grads_.push_back({std::move(grad), std::move(dense)});
    }
  }

  Tensor norm() const {
    const Device home = grads_.empty() ? current_device() : grads_[0].own.device();
    if (launches_.empty()) return filled({}, 0, DType::float64, home);
    if (launches_.size() == 1) return norm_of(launches_[0].list).to(home);
    const Tensor parts = empty({std::ssize(launches_)}, DType::float64, home);
    std::vector<Tensor> norms;  // all are under way before one is fetched
    for (const Launch& launch : launches_) norms.push_back(norm_of(launch.list));
    for (std::int64_t i = 0; i < parts.numel(); ++i) copy_into(view(parts, {}, {}, i), norms[i]);
    return norm_of({home, DType::float64, {{parts.numel(), {data(parts)}}}});
  }

  void scale(const Tensor& norm) const {
    std::vector<Tensor> norms;  // so that running out of memory leaves every gradient as it was
    for (const Launch& launch : launches_) norms.push_back(norm.to(launch.list.device));
    for (std::size_t i = 0; i < norms.size(); ++i) {
      const Span span({Activity::op, name_, norms[i].device()});
      kernels(norms[i].device()).clip_each(launches_[i].list, norms[i], max_norm_);
    }
    for (const auto& [own, dense] : grads_) {
      if (&impl(dense) != &impl(own)) copy_into(own, dense);
      mark_changed(own);
    }
  }

 private:
  struct Gradient {
    Tensor own;
    Tensor dense;  // the same, unless it has gaps
  };

  Tensor norm_of(const TensorList& list) const {
    const Span span({Activity::op, name_, list.device});
    Tensor norm = empty({}, DType::float64, list.device);
    kernels(list.device).joint_norm(norm, list);
    return norm;
  }

  const char* name_;
  double max_norm_;
  std::vector<Gradient> grads_;
  Launches launches_;
};

}  // namespace

double clip_grad_norm_(const std::vector<Tensor>& parameters, double max_norm) {
  const Clipping clipping("clip_grad_norm_", parameters, max_norm);
  const Tensor norm = clipping.norm();
  const double value = norm.item();
  if (!(clip_factor(value, max_norm) >= 1)) clipping.scale(norm);
  return value;
}

Tensor clip_grad_norm_on_device_(const std::vector<Tensor>& parameters, double max_norm) {
  const Clipping clipping("clip_grad_norm_on_device_", parameters, max_norm);
  Tensor norm = clipping.norm();
  clipping.scale(norm);
  return norm;
}

}  // namespace shoal::optim
