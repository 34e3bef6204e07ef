// Reductions that are made of others.
#include <cmath>

#include "ops/math.h"
#include "ops/op.h"
#include "ops/reduce.h"

namespace shoal {

using namespace detail;

namespace {

// x to a power, with the gradient 0 at x = 0, where it would be infinite.
Tensor root(const Tensor& x, double power) {
  if (!should_record({&x, 1}) || power <= 0 || power >= 1) return pow(x, power);
  const Tensor is_zero = x == 0;
  return masked_fill(pow(masked_fill(x, is_zero, 1), power), is_zero, 0);
}

}  // namespace

template <class>
Tensor logsumexp(const Tensor& x, const Dims& dims, bool keepdim) {
  if (is_bfloat16(x)) return as_statistic(logsumexp(widened(x), dims, keepdim));
  const Op op("logsumexp", x);
  if (x.numel() == 0) return log(sum(exp(x), dims, keepdim));
  const Tensor values = is_floating(x.dtype()) ? x : x.to(DType::float32), top = amax(values.detach(), dims, true);
  const Tensor shift = where(isfinite(top), top, 0), logs = log(sum(exp(values - shift), dims, keepdim));
  return logs + shift.reshape(logs.shape());
}

template <class>
Tensor stddev(const Tensor& x, const Dims& dims, VarOptions options) {
  if (is_bfloat16(x)) return as_statistic(stddev(widened(x), dims, options));
  const Op op("stddev", x);
  op.require_floating({x});
  return root(var(x, dims, options), 0.5);
}

template <class>
Tensor norm(const Tensor& x, double p, const Dims& dims, bool keepdim) {
  if (is_bfloat16(x)) return as_statistic(norm(widened(x), p, dims, keepdim));
  const Op op("norm", x);
  op.require_floating({x});
  if (p == 2) return two_norm(x, dims, keepdim);
  if (p == 1) return sum(abs(x), dims, keepdim);
  if (p == 0) return sum(masked_fill(abs(sign(x)), isnan(x), 1), dims, keepdim);
  if (std::isinf(p)) return p > 0 ? amax(abs(x), dims, keepdim) : amin(abs(x), dims, keepdim);
  const Tensor sizes = p < 0 ? masked_fill(abs(x), x == 0, 0) : abs(x);  // a 0 gets no gradient
  return root(sum(root(sizes, p), dims, keepdim), 1 / p);
}

template <class>
Tensor normalize(const Tensor& x, double p, int dim, double eps) {
  if (is_bfloat16(x)) return as_statistic(normalize(widened(x), p, dim, eps));
  return x / clamp_min(norm(x, p, dim, true), eps);
}

SHOAL_INSTANTIATE(logsumexp)
SHOAL_INSTANTIATE(stddev)
SHOAL_INSTANTIATE(norm)
SHOAL_INSTANTIATE(normalize)

}  // namespace shoal
