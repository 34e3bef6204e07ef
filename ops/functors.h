// Element-wise ops as scalar functions: each is written once, for the CPU's loops and the GPU's kernels alike.
#pragma once

#include <cmath>
#include <cstdint>
#include <variant>

#include "engine/dispatch.h"

namespace shoal::detail::functor {

// exp(x) for x <= 0. On the CPU, float32's is written out: the library's vector form is a call that spills every
// register, and slow where it underflows, as it does for each masked attention score.
template <class T>
SHOAL_ANYWHERE T exp_below_one(T x) {
#ifndef __CUDA_ARCH__
  if constexpr (sizeof(T) == 4) {
    // exp(x) = 2^n exp(r), with |r| <= ln(2) / 2. Adding 1.5 * 2^23 rounds, and leaves n in the low bits.
    const float shifted = x * 1.44269504F + 0x1.8p23F, n = shifted - 0x1.8p23F;
    const float r = x - n * 0x1.62e4p-1F - n * 0x1.7f7d1cp-20F;  // ln(2) in two parts; n times the first is exact
    const float tail = 1 / 24.0F + r * (1 / 120.0F + r * (1 / 720.0F + r * (1 / 5040.0F)));
    const float series = 1 + r * (1 + r * (1 / 2.0F + r * (1 / 6.0F + r * tail)));
    const auto power = __builtin_bit_cast(float, (__builtin_bit_cast(std::uint32_t, shifted) + 127) << 23);
    return x < -87 ? 0 : series * power;
  }
#endif
  return std::exp(x);
}

// One input. gradient(grad, kept) is given the output if `keeps_output`, and otherwise the input.
struct FromInput {
  static constexpr bool keeps_output = false;
};
struct FromOutput {
  static constexpr bool keeps_output = true;
};

// clang-format off
#define SHOAL_SCALAR template <class T> SHOAL_ANYWHERE

struct Exp : FromOutput {
  SHOAL_SCALAR T value(T x) const { return std::exp(x); }
  SHOAL_SCALAR T gradient(T grad, T y) const { return grad * y; }
};
struct Log : FromInput {
  SHOAL_SCALAR T value(T x) const { return std::log(x); }
  SHOAL_SCALAR T gradient(T grad, T x) const { return grad / x; }
};
struct Sqrt : FromOutput {
  SHOAL_SCALAR T value(T x) const { return std::sqrt(x); }
  SHOAL_SCALAR T gradient(T grad, T y) const { return grad / (2 * y); }
};
struct Sin : FromInput {
  SHOAL_SCALAR T value(T x) const { return std::sin(x); }
  SHOAL_SCALAR T gradient(T grad, T x) const { return grad * std::cos(x); }
};
struct Cos : FromInput {
  SHOAL_SCALAR T value(T x) const { return std::cos(x); }
  SHOAL_SCALAR T gradient(T grad, T x) const { return -grad * std::sin(x); }
};
struct Tanh : FromOutput {
  SHOAL_SCALAR T value(T x) const { return std::tanh(x); }
  SHOAL_SCALAR T gradient(T grad, T y) const { return grad * (1 - y * y); }
};
struct Sigmoid : FromOutput {
  SHOAL_SCALAR T value(T x) const { return 1 / (1 + std::exp(-x)); }
  SHOAL_SCALAR T gradient(T grad, T y) const { return grad * y * (1 - y); }
};

struct Log1p : FromInput {
  SHOAL_SCALAR T value(T x) const { return std::log1p(x); }
  SHOAL_SCALAR T gradient(T grad, T x) const { return grad / (1 + x); }
};
struct Rsqrt : FromOutput {
  SHOAL_SCALAR T value(T x) const { return 1 / std::sqrt(x); }
  SHOAL_SCALAR T gradient(T grad, T y) const { return T(-0.5) * grad * y * y * y; }
};
struct Silu : FromInput {
  SHOAL_SCALAR T value(T x) const { return x / (1 + std::exp(-x)); }
  SHOAL_SCALAR T gradient(T grad, T x) const {
    const T gate = Sigmoid{}.value(x);
    return grad * gate * (1 + x * (1 - gate));
  }
};

// Each line defines the public function `Tensor name(const Tensor&)`, which ops/math.h declares.
#define SHOAL_UNARY_OPS(OP) \
  OP(exp, Exp)              \
  OP(log, Log)              \
  OP(sqrt, Sqrt)            \
  OP(sin, Sin)              \
  OP(cos, Cos)              \
  OP(tanh, Tanh)            \
  OP(sigmoid, Sigmoid)

// These take arguments or integers too, so ops/math.cpp spells their functions out.
struct Abs : FromInput {
  SHOAL_SCALAR T value(T x) const { return std::fabs(x); }
  SHOAL_SCALAR T gradient(T grad, T x) const { return grad * (x > 0 ? T(1) : x < 0 ? T(-1) : T(0)); }
};
struct Relu : FromOutput {
  SHOAL_SCALAR T value(T x) const { return x < 0 ? T(0) : x; }  // NaN stays NaN
  SHOAL_SCALAR T gradient(T grad, T y) const { return y <= 0 ? T(0) : grad; }
};
struct LeakyRelu : FromInput {
  double slope;
  SHOAL_SCALAR T value(T x) const { return x > 0 ? x : x * T(slope); }
  SHOAL_SCALAR T gradient(T grad, T x) const { return x > 0 ? grad : grad * T(slope); }
};
struct Elu : FromInput {
  double alpha;
  SHOAL_SCALAR T value(T x) const {
    const T below = T(alpha) * std::expm1(x > 0 ? T(0) : x);
    return x > 0 ? x : below;
  }
  SHOAL_SCALAR T gradient(T grad, T x) const {
    const T below = T(alpha) * exp_below_one(x > 0 ? T(0) : x);
    return x <= 0 ? grad * below : grad;
  }
};
struct Softplus : FromInput {
  double beta, threshold;
  SHOAL_SCALAR T value(T x) const {
    const T z = x * T(beta), smooth = ((z > 0 ? z : T(0)) + std::log1p(exp_below_one(-std::fabs(z)))) / T(beta);
    return z > T(threshold) ? x : smooth;
  }
  SHOAL_SCALAR T gradient(T grad, T x) const {
    const T z = x * T(beta), slope = Sigmoid{}.value(z);
    return z > T(threshold) ? grad : grad * slope;
  }
};
struct Stepwise : FromInput {
  SHOAL_SCALAR T gradient(T /*grad*/, T /*x*/) const { return 0; }
};
struct Floor : Stepwise { SHOAL_SCALAR T value(T x) const { return std::floor(x); } };
struct Round : Stepwise { SHOAL_SCALAR T value(T x) const { return std::rint(x); } };
struct Sign : Stepwise { SHOAL_SCALAR T value(T x) const { return x > 0 ? T(1) : x < 0 ? T(-1) : T(0); } };
struct Gelu : FromInput {
  SHOAL_SCALAR T below(T x) const { return T(0.5) + T(0.5) * std::erf(x * T(0.70710678118654752)); }
  SHOAL_SCALAR T value(T x) const { return x * below(x); }
  SHOAL_SCALAR T gradient(T grad, T x) const {
    return grad * (below(x) + x * T(0.39894228040143268) * exp_below_one(T(-0.5) * x * x));
  }
};
struct TanhGelu : FromInput {
  static constexpr double scale = 0.79788456080286536, cubic = 0.044715;
  SHOAL_SCALAR T step(T x) const { return std::tanh(T(scale) * (x + T(cubic) * x * x * x)); }
  SHOAL_SCALAR T value(T x) const { return T(0.5) * x * (1 + step(x)); }
  SHOAL_SCALAR T gradient(T grad, T x) const {
    const T t = step(x);
    return grad * T(0.5) * (1 + t + x * (1 - t * t) * T(scale) * (1 + T(3 * cubic) * x * x));
  }
};
struct Square : FromInput {
  SHOAL_SCALAR T value(T x) const { return x * x; }
  SHOAL_SCALAR T gradient(T grad, T x) const { return grad * 2 * x; }
};
struct Cube : FromInput {
  SHOAL_SCALAR T value(T x) const { return x * x * x; }
  SHOAL_SCALAR T gradient(T grad, T x) const { return grad * 3 * x * x; }
};
struct Pow : FromInput {
  double exponent;
  SHOAL_SCALAR T value(T x) const { return std::pow(x, T(exponent)); }
  SHOAL_SCALAR T gradient(T grad, T x) const {
    const T slope = T(exponent) * std::pow(x, T(exponent - 1));
    return T(exponent) == 0 ? T(0) : grad * slope;
  }
};
struct Reciprocal : FromInput {
  double numerator;
  SHOAL_SCALAR T value(T x) const { return T(numerator) / x; }
  SHOAL_SCALAR T gradient(T grad, T x) const { return -grad * (T(numerator) / x / x); }
};
struct Exponential : FromOutput {
  double base, log_base;
  SHOAL_SCALAR T value(T x) const { return std::pow(T(base), x); }
  SHOAL_SCALAR T gradient(T grad, T y) const { return grad * y * (T(base) == 0 && y <= 1 ? T(0) : T(log_base)); }
};
struct Clamp : FromInput {
  double low, high;
  SHOAL_SCALAR T value(T x) const {
    const T raised = x < T(low) ? T(low) : x;
    return raised > T(high) ? T(high) : raised;
  }
  SHOAL_SCALAR T gradient(T grad, T x) const { return x >= T(low) && x <= T(high) ? grad : T(0); }
};

// Two inputs. Those that are `floating` take no integers; left() and right() are the gradients of a and b.
struct Add { SHOAL_SCALAR T value(T a, T b) const { return T(a + b); } };
struct Subtract { SHOAL_SCALAR T value(T a, T b) const { return T(a - b); } };
struct Multiply { SHOAL_SCALAR T value(T a, T b) const { return T(a * b); } };
struct Equal { SHOAL_SCALAR bool value(T a, T b) const { return a == b; } };
struct NotEqual { SHOAL_SCALAR bool value(T a, T b) const { return a != b; } };
struct Less { SHOAL_SCALAR bool value(T a, T b) const { return a < b; } };
struct LessEqual { SHOAL_SCALAR bool value(T a, T b) const { return a <= b; } };
struct Maximum {
  SHOAL_SCALAR T value(T a, T b) const { return a > b || a != a ? a : b; }
  SHOAL_SCALAR T left(T grad, T a, T b) const { return a == b ? grad / 2 : a < b ? T(0) : grad; }
  SHOAL_SCALAR T right(T grad, T a, T b) const { return left(grad, b, a); }
};
struct Minimum {
  SHOAL_SCALAR T value(T a, T b) const { return a < b || a != a ? a : b; }
  SHOAL_SCALAR T left(T grad, T a, T b) const { return a == b ? grad / 2 : a > b ? T(0) : grad; }
  SHOAL_SCALAR T right(T grad, T a, T b) const { return left(grad, b, a); }
};
struct Divide {
  static constexpr bool floating = true;
  SHOAL_SCALAR T value(T a, T b) const { return a / b; }
  SHOAL_SCALAR T left(T grad, T /*a*/, T b) const { return grad / b; }
  SHOAL_SCALAR T right(T grad, T a, T b) const { return -grad * (a / b / b); }
};
struct SquaredError {
  static constexpr bool floating = true;
  SHOAL_SCALAR T value(T a, T b) const { return (a - b) * (a - b); }
  SHOAL_SCALAR T left(T grad, T a, T b) const { return 2 * (a - b) * grad; }
  SHOAL_SCALAR T right(T grad, T a, T b) const { return left(grad, b, a); }
};
struct SmoothL1 {
  static constexpr bool floating = true;
  SHOAL_SCALAR T value(T a, T b) const {
    const T distance = std::fabs(a - b);
    return distance < 1 ? T(0.5) * distance * distance : distance - T(0.5);
  }
  SHOAL_SCALAR T left(T grad, T a, T b) const { return grad * Clamp{{}, -1, 1}.value(a - b); }
  SHOAL_SCALAR T right(T grad, T a, T b) const { return left(grad, b, a); }
};
struct LogisticLoss {
  static constexpr bool floating = true;
  SHOAL_SCALAR T value(T logit, T target) const {
    const T slope = logit < 0 ? -target : 1 - target;  // 0 where the logit is right, which may then be infinite
    return slope * (slope == 0 ? T(0) : logit) + std::log1p(std::exp(-std::fabs(logit)));
  }
  SHOAL_SCALAR T left(T grad, T logit, T target) const { return grad * (Sigmoid{}.value(logit) - target); }
  SHOAL_SCALAR T right(T grad, T logit, T /*target*/) const { return -grad * logit; }
};
struct AbsoluteError {
  static constexpr bool floating = true;
  SHOAL_SCALAR T value(T a, T b) const { return std::fabs(a - b); }
  SHOAL_SCALAR T left(T grad, T a, T b) const { return grad * Sign{}.value(a - b); }
  SHOAL_SCALAR T right(T grad, T a, T b) const { return left(grad, b, a); }
};
// The bounds are PyTorch's, and keep a probability of 0 or 1 from making the loss infinite.
struct LogLoss {
  static constexpr bool floating = true;
  static constexpr double least_log = -100, least_variance = 1e-12;
  SHOAL_SCALAR T bounded(T log) const { return log < T(least_log) ? T(least_log) : log; }
  SHOAL_SCALAR T value(T p, T target) const {
    return (target - 1) * bounded(std::log1p(-p)) - target * bounded(std::log(p));
  }
  SHOAL_SCALAR T left(T grad, T p, T target) const {
    return grad * (p - target) / Maximum{}.value(p * (1 - p), T(least_variance));
  }
  SHOAL_SCALAR T right(T grad, T p, T /*target*/) const { return grad * (std::log1p(-p) - std::log(p)); }
};
struct Divergence {
  static constexpr bool floating = true;
  SHOAL_SCALAR T value(T log_q, T p) const { return p * std::log(p == 0 ? T(1) : p) - p * log_q; }
  SHOAL_SCALAR T left(T grad, T /*log_q*/, T p) const { return -grad * p; }
  SHOAL_SCALAR T right(T grad, T log_q, T p) const { return grad * (std::log(p) + 1 - log_q); }
};
struct Power {
  static constexpr bool floating = true;
  SHOAL_SCALAR T value(T a, T b) const { return std::pow(a, b); }
  SHOAL_SCALAR T left(T grad, T a, T b) const { return grad * b * std::pow(a, b == 0 ? T(0) : b - 1); }
  SHOAL_SCALAR T right(T grad, T a, T b) const { return grad * std::pow(a, b) * std::log(a == 0 && b >= 0 ? T(1) : a); }
};

#undef SHOAL_SCALAR
#define SHOAL_FUNCTOR(name, Functor) Functor,
using Unary = std::variant<SHOAL_UNARY_OPS(SHOAL_FUNCTOR) Abs, Relu, LeakyRelu, Gelu, TanhGelu, Square, Cube,
                           Pow, Clamp, Log1p, Rsqrt, Silu, Elu, Softplus, Floor, Round, Sign, Reciprocal, Exponential>;
#undef SHOAL_FUNCTOR
// clang-format on
using Binary = std::variant<Add, Subtract, Multiply, Maximum, Minimum, Divide, SquaredError, SmoothL1, LogisticLoss,
                            AbsoluteError, LogLoss, Divergence, Power>;
using Arithmetic = std::variant<Add, Subtract, Multiply, Divide>;
using Comparison = std::variant<Equal, NotEqual, Less, LessEqual>;

template <class F>
concept IsArithmetic = std::is_constructible_v<Arithmetic, F>;
template <class F>
concept FloatingOnly = F::floating;
template <class F>
concept HasGradients = requires(F f) {
  f.left(0.0, 0.0, 0.0);
};

}  // namespace shoal::detail::functor
