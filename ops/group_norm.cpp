#include "ops/group_norm.h"

#include "engine/autograd/formula.h"
#include "ops/math.h"
#include "ops/norm_layers.h"
#include "ops/op.h"
#include "ops/reduce.h"

namespace shoal {

using namespace detail;

namespace {

// `x` and `grad` are [N, C, S].
struct GroupNormGradient {
  Saved x, weight, stats;
  std::int64_t groups;
  double eps;

  Gradients operator()(const Tensor& grad, const Node& node) const {
    if (grad.numel() == 0) return {grad, wide_sum(grad, {0, 2}), wide_sum(grad, {0, 2})};
    if (creating_graph()) {
      Gradients grads = from_ops(widened(grad), widened(node.input(0, *x)), node.input(1, *weight));
      grads[0] = grads[0].to(grad.dtype());
      return grads;
    }
    const Tensor input = *x, sums = empty({2, input.size(0), input.size(1)}, DType::float64, grad.device());
    const Tensor out = node.needs(0) ? empty(input.shape(), strides(input), input.dtype(), input.device()) : Tensor();
    kernels(grad.device())
        .group_norm_grad(out, sums, with_strides(grad, strides(input)), *stats, input, *weight, groups);
    const Tensor totals = sum(sums, 1).to(wide(grad.dtype()));
    return {out, totals[1], totals[0]};
  }

  Gradients from_ops(const Tensor& grad, const Tensor& input, const Tensor& w) const {
    const Shape grouped{input.size(0), groups, input.size(1) / groups, input.size(2)};
    const auto average = [](const Tensor& t) { return mean(t, {2, 3}, true); };
    const Tensor centred = input.reshape(grouped) - average(input.reshape(grouped));
    const Tensor scale = rsqrt(average(centred * centred) + eps), normalized = centred * scale;
    const Tensor g = (grad * w.unsqueeze(1)).reshape(grouped);
    return {(scale * (g - average(g) - normalized * average(g * normalized))).reshape(input.shape()),
            sum(grad * normalized.reshape(input.shape()), {0, 2}), sum(grad, {0, 2})};
  }
};

}  // namespace

template <class>
Tensor group_norm(const Tensor& x, std::int64_t groups, const Tensor& weight, const Tensor& bias, double eps) {
  if (is_bfloat16(weight) || is_bfloat16(bias)) return group_norm(x, groups, widened(weight), widened(bias), eps);
  const Op op("group_norm", x, weight, bias);
  op.require_floating({x});
  op.require(x.dim() >= 2, "the input has shape {}, but must be [batch, channels, ...].", x.shape());
  op.require(groups > 0 && x.size(1) % groups == 0, "the {} channels of the input {} cannot be cut into {} groups.",
             x.size(1), x.shape(), groups);
  require_per_feature(op, x, 1, {weight, bias});
  const auto per_channel = [&](const Tensor& vector, double otherwise) {
    return vector.defined() ? as_contiguous(vector) : filled({x.size(1)}, otherwise, wide(x.dtype()), x.device());
  };
  const Tensor scale = per_channel(weight, 1), shift = per_channel(bias, 0);
  const Tensor planes = x.dim() == 2 ? x.unsqueeze(2) : x.flatten(2);
  const Shape steps = strides(x)[1] == 1 ? channels_last(planes.shape()) : row_major(planes.shape());
  const Tensor input = view(with_strides(planes, steps), planes.shape(), steps);
  const Tensor out = empty(planes.shape(), steps, x.dtype(), x.device());
  const Tensor stats = empty({2, x.size(0), x.size(1)}, scale);
  if (out.numel() != 0) op->group_norm(out, stats, input, scale, shift, groups, eps);
  const GroupNormGradient gradient{Saved(input), Saved(scale), Saved(stats), groups, eps};
  differentiable(op.record(out, {planes, weight, bias}, gradient));
  const BatchMark& batch = impl(x).batch;
  if (batch.dim() > 1 || (batch.dim() == 1 && batch.rows > 1 && groups % batch.rows != 0))
    mark_nonlinear(out, op.name());
  return out.reshape(x.shape());
}
SHOAL_INSTANTIATE(group_norm)

template <class>
Tensor rms_norm(const Tensor& x, const Tensor& weight, double eps) {
  if (is_bfloat16(x) || is_bfloat16(weight)) return rms_norm(widened(x), widened(weight), eps).to(x.dtype());
  const Op op("rms_norm", x, weight);
  op.require_floating({x, weight});
  op.require(x.dim() > 0, "the input has shape {}, but must be [..., features].", x.shape());
  require_per_feature(op, x, -1, {weight});
  const Tensor normalized = x * rsqrt(mean(pow(x, 2), -1, true) + eps);
  return weight.defined() ? normalized * weight : normalized;
}
SHOAL_INSTANTIATE(rms_norm)

}  // namespace shoal
