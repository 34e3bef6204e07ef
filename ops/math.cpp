// Element-wise functions of one tensor, and choosing by a mask.
#include "ops/math.h"

#include <algorithm>

#include "engine/autograd.h"
#include "engine/autograd/formula.h"
#include "engine/autograd/unseen.h"
#include "ops/create.h"
#include "ops/op.h"

namespace shoal {

using namespace detail;

Tensor detail::floating_unary(const char* name, const functor::Unary& f, const Tensor& input) {
  const Op op(name, input);
  const Tensor x = is_floating(input.dtype()) ? input : input.to(DType::float32);
  const Tensor out = empty_like(x);
  op->unary(f, out, x);
  const bool keeps_output = std::visit([](auto chosen) { return chosen.keeps_output; }, f);
  return differentiable(
      op.record(out, {x}, [f, kept = saved_for(x, keeps_output ? out : x)](const Tensor& grad, const Node& node) {
        const Tensor value = *kept;
        if (creating_graph()) return Gradients{recorded_gradient(node, f, grad, value)};
        // Writing over a gradient that nothing else holds saves a trip to memory.
        const bool reuse = is_sole_owner(grad) && has_strides(grad, dense_strides(value));
        const Tensor result = reuse ? grad : empty_like(value);
        kernels(grad.device()).unary_grad(f, result, grad, value);
        return Gradients{result};
      }));
}

namespace {

Tensor constant(Scalar value, const Tensor& like) { return filled({}, value, like.dtype(), like.device()); }

// The dtype of an op on a tensor and a number, which must hold that number.
DType holding(const char* name, const Tensor& x, Scalar value) {
  const Op op(name, x);
  const bool wider = facts_of(value.dtype()).kind > facts_of(x.dtype()).kind;
  const DType dtype = !wider ? x.dtype() : is_floating(value.dtype()) ? DType::float32 : value.dtype();
  require_holds(name, dtype, value);
  return dtype;
}

void require_mask(const Op& op, const Tensor& mask) {
  op.require(mask.dtype() == DType::boolean, "the mask is {}, but must be boolean. Write mask != 0.", mask.dtype());
}

// where(mask, number, x) if the number's side is the left, and otherwise where(mask, x, number).
Tensor where_with_number(const Tensor& mask, const Tensor& input, Scalar number, Side side) {
  const Op op("where", mask, input);
  require_mask(op, mask);
  const Shape shape = broadcast(op, mask.shape(), input.shape());
  const Tensor on = mask.expand(shape), x = input.expand(shape);
  Tensor out = empty_like(x);
  op->where_with_number(out, on, x, number, side);
  differentiable(op.record(out, {x}, [on = saved_for(x, on), side](const Tensor& grad) {
    return Gradients{where_with_number(*on, grad, 0, side)};
  }));
  follow_all("where", out, {x, on});
  note_number(number.as<double>(), x);
  if (number.as<double>() != 0 || x.dim() == 0) return out;
  return linear_in(out, input, [mask, side](const Tensor& terms) { return where_with_number(mask, terms, 0, side); },
                   {mask});
}

Tensor triangle(const char* name, const Tensor& x, std::int64_t diagonal, bool lower) {
  const Op op(name, x);
  op.require(x.dim() >= 2, "the tensor has shape {}, but needs at least two dimensions.", x.shape());
  // Each row of the mask is the one above, moved by one. So all are windows on one line.
  const std::int64_t rows = x.size(-2), columns = x.size(-1), edge = rows + std::clamp(diagonal, -rows, columns);
  const Tensor places = arange(rows + columns, {.device = x.device()});
  const Tensor mask = empty({rows, columns}, DType::boolean, x.device());
  copy_into(mask, view(lower ? places > edge : places < edge, mask.shape(), {-1, 1}, rows));
  Tensor out = masked_fill(x, mask, 0);
  if (x.requires_grad()) mark_if_across_rows(out, x, x.dim() - 2, name);
  return out;
}

}  // namespace

#define SHOAL_DEFINE(name, Functor) \
  Tensor name(const Tensor& x) { return floating_unary(#name, functor::Functor{}, x); }
SHOAL_UNARY_OPS(SHOAL_DEFINE)
#undef SHOAL_DEFINE

Tensor leaky_relu(const Tensor& x, double slope) {
  return floating_unary("leaky_relu", functor::LeakyRelu{{}, slope}, x);
}

Tensor gelu(const Tensor& x, Gelu form) {
  return form == Gelu::exact ? floating_unary("gelu", functor::Gelu{}, x)
                             : floating_unary("gelu", functor::TanhGelu{}, x);
}

Tensor pow(const Tensor& x, double exponent) {
  if (exponent == 2) {
    Tensor out = floating_unary("pow", functor::Square{}, x);
    mark_square(out, x);
    return out;
  }
  if (exponent == 3) return floating_unary("pow", functor::Cube{}, x);
  if (exponent == 0.5) return floating_unary("pow", functor::Sqrt{}, x);
  return floating_unary("pow", functor::Pow{{}, exponent}, x);
}

Tensor abs(const Tensor& x) {
  if (is_floating(x.dtype())) return floating_unary("abs", functor::Abs{}, x);
  return x.dtype() == DType::int64 ? maximum(x, -x) : x.clone();
}

Tensor relu(const Tensor& x) {
  return !x.defined() || is_floating(x.dtype()) ? floating_unary("relu", functor::Relu{}, x)
                                                : maximum(x, constant(0, x));
}

Tensor clamp(const Tensor& x, Scalar low, Scalar high) {
  if (std::isnan(low.as<double>()) || std::isnan(high.as<double>())) return x * 0 + NAN;
  if (is_floating(x.dtype()) || is_floating(low.dtype()) || is_floating(high.dtype())) {
    Tensor out = floating_unary("clamp", functor::Clamp{{}, low.as<double>(), high.as<double>()}, x);
    mark_bounded(out, x, high.as<double>());
    for (const Scalar bound : {low, high}) note_number(bound.as<double>(), x);
    return out;
  }
  if (x.dtype() == DType::uint8) {
    // What the ends of uint8's range become. A bound beyond them that is never reached does no harm.
    const auto clamped = [&](std::int64_t end) {
      const Scalar result = std::min(std::max(end, low.as<std::int64_t>()), high.as<std::int64_t>());
      require_holds("clamp", DType::uint8, result);
      return constant(result, x);
    };
    return minimum(maximum(x, clamped(0)), clamped(255));
  }
  const bool flags = low.dtype() == DType::boolean && high.dtype() == DType::boolean;
  const Tensor wide = flags ? x : x.to(DType::int64);
  Tensor out = minimum(maximum(wide, constant(low, wide)), constant(high, wide));
  mark_bounded(out, x, high.as<double>());
  return out;
}

Tensor where(const Tensor& mask, const Tensor& yes, const Tensor& no) {
  const Op op("where", mask, yes, no);
  require_mask(op, mask);
  const Shape shape = broadcast(op, mask.shape(), broadcast(op, yes.shape(), no.shape()));
  const DType dtype = promote(yes, no);
  const Tensor on = mask.expand(shape), a = yes.to(dtype).expand(shape), b = no.to(dtype).expand(shape);
  Tensor out = empty_like(is_expanded(a) ? b : a);
  op->where(out, on, a, b);
  differentiable(op.record(out, {a, b}, [on = Saved(on)](const Tensor& grad, const Node& node) {
    return Gradients{node.needs(0) ? where_with_number(*on, grad, 0, Side::right) : Tensor(),
                     node.needs(1) ? where_with_number(*on, grad, 0, Side::left) : Tensor()};
  }));
  follow_all("where", out, {a, b, on});
  return out;
}

Tensor masked_fill(const Tensor& x, const Tensor& mask, Scalar value) {
  const Op op("masked_fill", x, mask);
  require_mask(op, mask);
  require_holds("masked_fill", x.dtype(), value);
  broadcast(op, x.shape(), mask.shape());
  return where_with_number(mask, x, value, Side::left);
}

Tensor tril(const Tensor& x) { return triangle("tril", x, 0, true); }

bool allclose(const Tensor& a, const Tensor& b, double rtol, double atol) {
  const NoGrad no_grad;
  const Shape shape = broadcast(Op("allclose", a), a.shape(), b.shape());
  const auto left = a.expand(shape).to_vector<double>();
  const auto right = b.expand(shape).to_vector<double>();
  return std::equal(left.begin(), left.end(), right.begin(), [&](double x, double y) {
    return x == y || (std::isfinite(x - y) && std::abs(x - y) <= atol + rtol * std::abs(y));
  });
}

template <class>
Tensor silu(const Tensor& x) {
  return floating_unary("silu", functor::Silu{}, x);
}
template <class>
Tensor softplus(const Tensor& x, Scalar beta, Scalar threshold) {
  return floating_unary("softplus", functor::Softplus{{}, beta.as<double>(), threshold.as<double>()}, x);
}
template <class>
Tensor elu(const Tensor& x, Scalar alpha) {
  return floating_unary("elu", functor::Elu{{}, alpha.as<double>()}, x);
}
template <class>
Tensor log1p(const Tensor& x) {
  return floating_unary("log1p", functor::Log1p{}, x);
}
template <class>
Tensor rsqrt(const Tensor& x) {
  return floating_unary("rsqrt", functor::Rsqrt{}, x);
}
template <class>
Tensor floor(const Tensor& x) {
  return is_floating(x.dtype()) ? floating_unary("floor", functor::Floor{}, x) : x.clone();
}
template <class>
Tensor round(const Tensor& x) {
  return is_floating(x.dtype()) ? floating_unary("round", functor::Round{}, x) : x.clone();
}
template <class>
Tensor sign(const Tensor& x) {
  if (is_floating(x.dtype())) return floating_unary("sign", functor::Sign{}, x);
  return x.dtype() == DType::boolean ? x.clone() : clamp(x, -1, 1);
}

template <class>
Tensor pow(const Tensor& x, const Tensor& exponent) {
  return floating_binary("pow", functor::Power{}, x, exponent);
}
template <class>
Tensor pow(Scalar base, const Tensor& exponent) {
  const auto number = base.as<double>();
  return floating_unary("pow", functor::Exponential{{}, number, std::log(number)}, exponent);
}

template <class>
Tensor clamp(const Tensor& x, std::optional<Scalar> low, std::optional<Scalar> high) {
  require(low || high, "clamp: both sides are open. Give a low or a high bound.");
  if (low && high) return clamp(x, *low, *high);
  const bool whole = !is_floating(x.dtype()) && !is_floating((low ? low : high)->dtype());
  return clamp(x, low.value_or(whole ? Scalar(INT64_MIN) : Scalar(-INFINITY)),
               high.value_or(whole ? Scalar(INT64_MAX) : Scalar(INFINITY)));
}
template <class>
Tensor clamp_min(const Tensor& x, Scalar low) {
  return clamp(x, low, std::nullopt);
}
template <class>
Tensor clamp_max(const Tensor& x, Scalar high) {
  return clamp(x, std::nullopt, high);
}

template <class>
Tensor isnan(const Tensor& x) {
  return x != x;
}  // NOLINT(misc-redundant-expression)
template <class>
Tensor isfinite(const Tensor& x) {
  const NoGrad no_grad;
  return is_floating(x.dtype()) ? abs(x) < INFINITY : ~isnan(x);
}

template <class>
Tensor where(const Tensor& mask, const Tensor& yes, Scalar no) {
  return where_with_number(mask, yes.to(holding("where", yes, no)), no, Side::right);
}
template <class>
Tensor where(const Tensor& mask, Scalar yes, const Tensor& no) {
  return where_with_number(mask, no.to(holding("where", no, yes)), yes, Side::left);
}
template <class>
Tensor where(const Tensor& mask, Scalar yes, Scalar no) {
  return where(mask, full({}, yes, {.device = mask.device()}), no);
}

template <class>
Tensor tril(const Tensor& x, std::int64_t diagonal) {
  return triangle("tril", x, diagonal, true);
}
template <class>
Tensor triu(const Tensor& x, std::int64_t diagonal) {
  return triangle("triu", x, diagonal, false);
}

template Tensor pow<>(const Tensor&, const Tensor&);
template Tensor pow<>(Scalar, const Tensor&);
template Tensor where<>(const Tensor&, const Tensor&, Scalar);
template Tensor where<>(const Tensor&, Scalar, const Tensor&);
template Tensor where<>(const Tensor&, Scalar, Scalar);
SHOAL_INSTANTIATE(silu)
SHOAL_INSTANTIATE(softplus)
SHOAL_INSTANTIATE(elu)
SHOAL_INSTANTIATE(log1p)
SHOAL_INSTANTIATE(rsqrt)
SHOAL_INSTANTIATE(floor)
SHOAL_INSTANTIATE(round)
SHOAL_INSTANTIATE(sign)
SHOAL_INSTANTIATE(clamp)
SHOAL_INSTANTIATE(clamp_min)
SHOAL_INSTANTIATE(clamp_max)
SHOAL_INSTANTIATE(isnan)
SHOAL_INSTANTIATE(isfinite)
SHOAL_INSTANTIATE(tril)
SHOAL_INSTANTIATE(triu)

}  // namespace shoal
