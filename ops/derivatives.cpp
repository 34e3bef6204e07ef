// The gradients of ops/functors.h once more, as recorded ops. They serve only for gradients of gradients.
#include "ops/create.h"
#include "ops/math.h"
#include "ops/op.h"

namespace shoal::detail {
namespace {

using namespace functor;
using In = const Tensor&;

// The slope at the input x, or at the output y where the functor keeps that.
// clang-format off
Tensor slope(Exp /*f*/, In y)      { return y; }
Tensor slope(Log /*f*/, In x)      { return 1 / x; }
Tensor slope(Log1p /*f*/, In x)    { return 1 / (1 + x); }
Tensor slope(Sqrt /*f*/, In y)     { return 0.5 / y; }
Tensor slope(Rsqrt /*f*/, In y)    { return -0.5 * pow(y, 3); }
Tensor slope(Sin /*f*/, In x)      { return cos(x); }
Tensor slope(Cos /*f*/, In x)      { return -sin(x); }
Tensor slope(Tanh /*f*/, In y)     { return 1 - y * y; }
Tensor slope(Sigmoid /*f*/, In y)  { return y * (1 - y); }
Tensor slope(Square /*f*/, In x)   { return 2 * x; }
Tensor slope(Cube /*f*/, In x)     { return 3 * pow(x, 2); }
Tensor slope(Pow f, In x)          { return f.exponent == 0 ? zeros_like(x) : f.exponent * pow(x, f.exponent - 1); }
Tensor slope(Reciprocal f, In x)   { return -f.numerator / x / x; }
Tensor slope(Elu f, In x)          { return where(x > 0, 1, f.alpha * exp(where(x < 0, x, 0))); }
Tensor slope(Softplus f, In x)     { return where(x * f.beta > f.threshold, 1, sigmoid(x * f.beta)); }
// clang-format on

Tensor slope(Exponential f, In y) {
  return f.base == 0 ? y * masked_fill(zeros_like(y), y > 1, f.log_base) : y * f.log_base;
}

Tensor slope(Silu /*f*/, In x) {
  const Tensor gate = sigmoid(x);
  return gate * (1 + x * (1 - gate));
}

Tensor slope(TanhGelu /*f*/, In x) {
  const Tensor square = x * x, step = tanh(TanhGelu::scale * x * (1 + TanhGelu::cubic * square));
  return 0.5 * (1 + step + x * (1 - step * step) * TanhGelu::scale * (1 + 3 * TanhGelu::cubic * square));
}

// A functor's own gradient as one recorded op. It is linear in `grad`; curvature(x) is its slope's slope, if not 0.
Tensor by_kernel(const char* name, const Unary& f, In grad, In x, Tensor (*curvature)(In) = nullptr) {
  const Tensor out = empty_like(x);
  kernels(x.device()).unary_grad(f, out, grad, x);
  return differentiable(record(
      name, out, {grad, x}, [=, grad = Saved(grad, curvature != nullptr), x = Saved(x)](In outer, const Node& node) {
        const Tensor at = node.input(1, *x);
        Gradients grads{node.needs(0) ? by_kernel(name, f, outer, at, curvature) : Tensor(), {}};
        if (node.needs(1))
          grads[1] = curvature != nullptr ? outer * node.input(0, *grad) * curvature(at) : zeros_like(at);
        return grads;
      }));
}

Tensor gelu_curvature(In x) { return 0.39894228040143268 * exp(-0.5 * x * x) * (2 - x * x); }

template <class F, class... Any>
constexpr bool is_one_of = (std::same_as<F, Any> || ...);

Tensor ties_halved(In grad, In tied, In lost) { return masked_fill(where(tied, grad / 2, grad), lost, 0); }

// The gradient of `a`, or else of `b`.
// clang-format off
Tensor gradient(Maximum /*f*/, bool left, In grad, In a, In b)       { return ties_halved(grad, a == b, left ? a < b : b < a); }
Tensor gradient(Minimum /*f*/, bool left, In grad, In a, In b)       { return ties_halved(grad, a == b, left ? a > b : b > a); }
Tensor gradient(Divide /*f*/, bool left, In grad, In a, In b)        { return left ? grad / b : -grad * (a / b / b); }
Tensor gradient(SquaredError /*f*/, bool left, In grad, In a, In b)  { return 2 * grad * (left ? a - b : b - a); }
Tensor gradient(AbsoluteError /*f*/, bool left, In grad, In a, In b) { return grad * sign(left ? a - b : b - a); }
Tensor gradient(SmoothL1 /*f*/, bool left, In grad, In a, In b)      { return grad * clamp(left ? a - b : b - a, -1, 1); }
Tensor gradient(LogisticLoss /*f*/, bool left, In grad, In a, In b)  { return grad * (left ? sigmoid(a) - b : -a); }
Tensor gradient(Divergence /*f*/, bool left, In grad, In a, In b)    { return grad * (left ? -b : log(b) + 1 - a); }
// clang-format on

Tensor gradient(LogLoss /*f*/, bool left, In grad, In p, In target) {
  return grad * (left ? (p - target) / clamp_min(p * (1 - p), LogLoss::least_variance) : log1p(-p) - log(p));
}

Tensor gradient(Power /*f*/, bool left, In grad, In a, In b) {
  if (left) return grad * b * pow(a, masked_fill(b - 1, (a == 0) & (b == 0), 0));
  return grad * pow(a, b) * log(masked_fill(a, (a == 0) & (b >= 0), 1));
}

}  // namespace

Tensor recorded_gradient(const Node& node, const Unary& functor, In grad, In kept) {
  const auto of = [&]<class F>(F f) -> Tensor {
    const Tensor at = F::keeps_output ? node.output(kept) : node.input(0, kept);
    if constexpr (is_one_of<F, Abs, Relu, LeakyRelu, Clamp, Floor, Round, Sign>) {
      return by_kernel("slope", f, grad, at);
    } else if constexpr (std::same_as<F, functor::Gelu>) {
      return by_kernel("slope", f, grad, at, gelu_curvature);
    } else if constexpr (requires { slope(f, at); }) {
      return grad * slope(f, at);
    } else {
      fail("autograd::grad: the gradient of {} cannot be differentiated again, as create_graph asks.", node.name);
    }
  };
  return std::visit(of, functor);
}

Tensor recorded_gradient(const Binary& functor, Side side, In grad, In a, In b) {
  const auto of = [&]<class F>([[maybe_unused]] F f) -> Tensor {
    if constexpr (HasGradients<F>) return gradient(f, side == Side::left, grad, a, b);
    return {};
  };
  return std::visit(of, functor);
}

}  // namespace shoal::detail
