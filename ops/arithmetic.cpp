// Element-wise ops of two tensors, and their forms in place.
#include <array>
#include "engine/autograd/formula.h"
#include "engine/autograd/gradient_use.h"
#include "ops/convert.h"
#include "ops/math.h"
#include "ops/op.h"

namespace shoal {

using namespace detail;

namespace {

// Two tensors brought to one dtype and shape. Casting and expanding are recorded, so their gradients undo them.
struct Operands {
  Operands(const Op& op, const Tensor& left, const Tensor& right, bool floating = false) {
    op.require(right.defined(), "the second tensor is undefined.");
    DType dtype = promote(left, right);
    if (floating && !is_floating(dtype)) dtype = DType::float32;
    const Shape shape = broadcast(op, left.shape(), right.shape());
    a = left.to(dtype).expand(shape);
    b = right.to(dtype).expand(shape);
  }

  Tensor output(DType dtype) const { return empty_like(is_expanded(a) ? b : a, dtype); }
  Tensor apply(const Op& op, const functor::Binary& f) const {
    Tensor out = output(a.dtype());
    op->binary(f, out, a, b);
    return out;
  }

  Tensor a, b;
};

// A number as a tensor that promotes `other` only if it is of a higher kind.
Tensor beside(const Tensor& other, Scalar value) {
  DType dtype = other.dtype();
  if (is_floating(value.dtype()) && !is_floating(dtype)) dtype = DType::float32;
  if (value.dtype() == DType::int64 && dtype == DType::boolean) dtype = DType::int64;
  // Arithmetic on uint8 is modulo 256, so a small negative number does what it says.
  require(dtype != DType::uint8 || std::abs(value.as<double>()) < 256,
          "{} is beyond the range of the uint8 tensor that it meets. Convert the tensor with to(DType::int64).",
          value.as<std::int64_t>());
  return filled({}, value, dtype, other.device());
}

// For ops whose result does not depend on uint8's range, where an integer beyond it must not wrap.
Tensor widened(const Tensor& x, Scalar value) {
  const bool beyond = value.dtype() == DType::int64 && value.as<std::int64_t>() != value.as<std::uint8_t>();
  return x.dtype() == DType::uint8 && beyond ? x.to(DType::int64) : x;
}

// The sum of a dense tensor over `divisor`, outside the graph.
Tensor total(const Tensor& x, double divisor) {
  Tensor out = empty({}, x);
  kernels(x.device()).reduce(Reducer::sum, out, x, {1, x.numel(), 1}, divisor);
  return out;
}

Tensor with_gradients(const Op& op, const functor::Binary& f, const Operands& in, std::optional<double> divisor = {}) {
  const bool needed = in.a.requires_grad() || in.b.requires_grad();
  return differentiable(
      op.record(divisor ? total(in.apply(op, f), *divisor) : in.apply(op, f), {in.a, in.b},
                [f, divisor, a = Saved(in.a, needed), b = Saved(in.b, needed)](const Tensor& whole, const Node& node) {
                  Gradients grads(2);
                  const Tensor left = node.input(0, *a), right = node.input(1, *b);
                  const Tensor each = !divisor ? whole : creating_graph() ? whole / *divisor : total(whole, *divisor);
                  const Tensor grad = each.expand(left.shape());
                  for (const std::size_t i : {0, 1}) {
                    if (!node.needs(i)) continue;
                    const Side side = i == 0 ? Side::left : Side::right;
                    if (creating_graph()) {
                      grads[i] = recorded_gradient(f, side, grad, left, right);
                      continue;
                    }
                    grads[i] = empty_like(i == 0 ? left : right);
                    kernels(grad.device()).binary_grad(f, side, grads[i], grad, left, right);
                  }
                  return grads;
                }));
}

Tensor compare(const char* name, const functor::Comparison& f, const Tensor& a, const Tensor& b) {
  const Op op(name, a, b);
  const Operands in(op, a.detach(), b.detach());
  Tensor out = in.output(DType::boolean);
  op->compare(f, out, in.a, in.b);
  follow_batch(name, NodeKind::op, {&out, 1}, std::array{in.a, in.b});
  return out;
}

Tensor multiply(const Tensor& a, const Tensor& b, std::optional<double> number = {}) {
  const Op op("multiply", a, b);
  const Operands in(op, a, b);
  Tensor out = differentiable(
      op.record(in.apply(op, functor::Multiply{}), {in.a, in.b},
                [a = saved_for(in.b, in.a), b = saved_for(in.a, in.b)](const Tensor& grad, const Node& node) {
                  return Gradients{node.needs(0) ? grad * node.input(1, *b) : Tensor(),
                                   node.needs(1) ? grad * node.input(0, *a) : Tensor()};
                }));
  if (!is_followed(a) && !is_followed(b)) return out;
  const bool b_is_term =
      formula_of(b) != nullptr && (formula_of(a) == nullptr || (depends_on_shard(b) && !depends_on_shard(a)));
  const Tensor& factor = b_is_term ? a : b;
  return linear_in(out, b_is_term ? b : a, [factor](const Tensor& x) { return x * factor; }, {factor, number});
}

// A divisor that is a count may be 0, on a shard with no items. No gradient arrives there, and 0 / 0 must not make one.
Tensor over_count(const Tensor& grad, const Tensor& count) { return where(grad == 0, grad, grad / count); }

Tensor divide(const Tensor& a, const Tensor& b, std::optional<double> number = {}) {
  const Op op("divide", a, b);
  const Operands in(op, a, b, true);
  const bool may_be_no_items = a.dim() == 0 && b.dim() == 0 && number.value_or(0) == 0;
  Tensor out =
      in.b.requires_grad()
          ? with_gradients(op, functor::Divide{}, in)
          : differentiable(op.record(
                in.apply(op, functor::Divide{}), {in.a, in.b},
                [b = saved_for(in.a, in.b), may_be_no_items](const Tensor& grad) {
                  return Gradients{may_be_no_items && !creating_graph() ? over_count(grad, *b) : grad / *b, {}};
                }));
  linear_in(out, a, [b](const Tensor& x) { return x / b; }, {b, number ? std::optional(1 / *number) : number});
  if (impl(a).formula || impl(b).formula) mark_quotient(out, a, b, number);
  return out;
}

Tensor bound(const char* name, const functor::Binary& f, const Tensor& a, const Tensor& b) {
  const Op op(name, a, b);
  Tensor out = with_gradients(op, f, Operands(op, a, b));
  if (impl(a).formula || impl(b).formula) mark_bounded(out, impl(a).formula ? a : b);
  return out;
}

void require_masks(const char* name, const Tensor& a, const Tensor& b) {
  require(a.dtype() == DType::boolean && b.dtype() == DType::boolean,
          "{}: it takes boolean masks, but got {}. Write mask != 0.", name,
          a.dtype() == DType::boolean ? b.dtype() : a.dtype());
}

}  // namespace

Tensor detail::floating_binary(const char* name, const functor::Binary& functor, const Tensor& a, const Tensor& b,
                               std::optional<double> divisor) {
  const Op op(name, a, b);
  return with_gradients(op, functor, Operands(op, a, b, true), divisor);
}

Tensor operator+(const Tensor& a, const Tensor& b) {
  const Op op("add", a, b);
  const Operands in(op, a, b);
  if (in.a.dtype() == DType::boolean) return a | b;
  const Tensor out = differentiable(op.record(in.apply(op, functor::Add{}), {in.a, in.b}, [](const Tensor& grad) {
    return Gradients{grad, grad};
  }));
  return linear_in(out, std::array{a, b}, [](const std::vector<Tensor>& x) { return x[0] + x[1]; });
}

Tensor operator+(const Tensor& x, Scalar value) {
  Tensor out = x + beside(x, value);
  mark_added(out, value.as<double>());
  return out;
}
Tensor operator+(Scalar value, const Tensor& x) { return x + value; }

Tensor operator-(const Tensor& a, const Tensor& b) {
  const Op op("subtract", a, b);
  const Operands in(op, a, b);
  op.require(in.a.dtype() != DType::boolean,
             "masks cannot be subtracted. Write a & ~b, or convert them with to(DType).");
  const Tensor out = differentiable(
      op.record(in.apply(op, functor::Subtract{}), {in.a, in.b}, [](const Tensor& grad, const Node& node) {
        return Gradients{grad, node.needs(1) ? -grad : Tensor()};
      }));
  return linear_in(out, std::array{a, b}, [](const std::vector<Tensor>& x) { return x[0] - x[1]; });
}

Tensor operator*(const Tensor& a, const Tensor& b) { return multiply(a, b); }
Tensor operator*(const Tensor& x, Scalar value) { return multiply(x, beside(x, value), value.as<double>()); }
Tensor operator*(Scalar value, const Tensor& x) { return multiply(beside(x, value), x, value.as<double>()); }

Tensor operator/(const Tensor& a, const Tensor& b) { return divide(a, b); }
Tensor operator/(const Tensor& x, Scalar value) {
  const Tensor wide = widened(x, value);
  return divide(wide, beside(wide, value), value.as<double>());
}
Tensor operator/(Scalar value, const Tensor& x) {
  const Tensor wide = widened(x, value);
  return divide(beside(wide, value), wide);
}

Tensor maximum(const Tensor& a, const Tensor& b) { return bound("maximum", functor::Maximum{}, a, b); }
Tensor minimum(const Tensor& a, const Tensor& b) { return bound("minimum", functor::Minimum{}, a, b); }

Tensor operator==(const Tensor& a, const Tensor& b) { return compare("equal", functor::Equal{}, a, b); }
Tensor operator!=(const Tensor& a, const Tensor& b) { return compare("not_equal", functor::NotEqual{}, a, b); }
Tensor operator<(const Tensor& a, const Tensor& b) { return compare("less", functor::Less{}, a, b); }
Tensor operator<=(const Tensor& a, const Tensor& b) { return compare("less_equal", functor::LessEqual{}, a, b); }
Tensor operator>(const Tensor& a, const Tensor& b) { return compare("greater", functor::Less{}, b, a); }
Tensor operator>=(const Tensor& a, const Tensor& b) { return compare("greater_equal", functor::LessEqual{}, b, a); }

#define SHOAL_WITH_SCALAR(op, prepared)               \
  Tensor operator op(const Tensor& x, Scalar value) { \
    const Tensor tensor = prepared;                   \
    return tensor op beside(tensor, value);           \
  }                                                   \
  Tensor operator op(Scalar value, const Tensor& x) { \
    const Tensor tensor = prepared;                   \
    return beside(tensor, value) op tensor;           \
  }
// NOLINTBEGIN(performance-unnecessary-copy-initialization)

SHOAL_WITH_SCALAR(-, x)
// NOLINTEND(performance-unnecessary-copy-initialization)
SHOAL_WITH_SCALAR(==, widened(x, value))
SHOAL_WITH_SCALAR(!=, widened(x, value))
SHOAL_WITH_SCALAR(<, widened(x, value))
SHOAL_WITH_SCALAR(<=, widened(x, value))
SHOAL_WITH_SCALAR(>, widened(x, value))
SHOAL_WITH_SCALAR(>=, widened(x, value))
#undef SHOAL_WITH_SCALAR

Tensor operator-(const Tensor& x) {
  require(x.dtype() != DType::boolean, "negate: a mask has no negative. Write ~mask.");
  return x * -1;
}

Tensor operator&(const Tensor& a, const Tensor& b) {
  require_masks("operator&", a, b);
  return minimum(a, b);
}

Tensor operator|(const Tensor& a, const Tensor& b) {
  require_masks("operator|", a, b);
  return maximum(a, b);
}

Tensor operator~(const Tensor& mask) {
  require_masks("operator~", mask, mask);
  return mask == Scalar(false);
}

namespace {

// Checks that `target` may be written from `source`, and returns a source that the writing cannot disturb.
Tensor prepare_write(const Op& op, const char* instead, const Tensor& target, const Tensor& source) {
  const bool tracked = target.requires_grad() || (source.defined() && source.requires_grad());
  if (tracked && task_context().recording) {
    // NoGrad is right for a parameter, but would cut a computed value off from the graph.
    const bool part = byte_size(target) != impl(target).storage->bytes;
    fail(
        "{}: a tensor that requires a gradient cannot take part in a change in place. {}. Only where no gradient "
        "should "
        "pass, as in setting a parameter, use a NoGrad scope.",
        op.name(),
        part ? "To fill a tensor part by part, keep the parts in a vector and join them with stack() or cat()"
             : fmt::format("Write {}", instead));
  }
  warn_if_reshape_copied(op.name(), target);
  op.require(!is_expanded(target), "the tensor {} comes from expand(), so its elements share memory. clone() it.",
             target.shape());
  if (!source.defined()) return source;
  before_update(op.name(), target, source);
  op.require(broadcast(op, target.shape(), source.shape()) == target.shape(), "{} does not fit into {}. Write {}.",
             source.shape(), target.shape(), instead);
  const bool same_view =
      data(source) == data(target) && source.shape() == target.shape() && strides(source) == strides(target);
  const bool may_overlap = impl(source).storage == impl(target).storage && !same_view;
  return may_overlap ? copy_of(source) : source;
}

Tensor& update(const char* name, const char* instead, const functor::Binary& f, Tensor& target, const Tensor& other) {
  const Op op(name, target, other);
  const bool divides = std::holds_alternative<functor::Divide>(f);
  const bool fits = is_floating(target.dtype()) || (!divides && !is_floating(other.dtype()));
  op.require(fits, "the result is float32, which a tensor of {} cannot hold. Write {}.", target.dtype(), instead);
  const bool mask = target.dtype() == DType::boolean;
  op.require(!mask || (other.dtype() == DType::boolean && !std::holds_alternative<functor::Subtract>(f)),
             "a mask cannot hold the result. Convert it with to(DType::int64), or use &, | and ~.");
  const Tensor source = prepare_write(op, instead, target, other);
  const bool either = mask && std::holds_alternative<functor::Add>(f);
  op->binary(either ? functor::Maximum{} : f, target, target, converted(source, target.dtype()).expand(target.shape()));
  mark_written(op.name(), target, other, std::holds_alternative<functor::Add>(f));
  return target;
}

}  // namespace

Tensor& Tensor::copy_(const Tensor& source) {
  const Op op("copy_", *this);
  op.require(source.defined(), "the source is undefined.");
  const Tensor from = prepare_write(op, "x = y.clone()", *this, source);
  require_fits("copy_", dtype(), from);
  copy_into(*this, from.shape() == shape() ? from : from.to(device()).expand(shape()));
  mark_written(op.name(), *this, source);
  return *this;
}

Tensor& Tensor::fill_(Scalar value) {
  const Op op("fill_", *this);
  prepare_write(op, "x = full(x.shape(), value)", *this, {});
  require_holds("fill_", dtype(), value);
  fill(*this, value);
  mark_changed(*this);
  return *this;
}

Tensor& Tensor::operator+=(const Tensor& other) {
  return update("operator+=", "x = x + y", functor::Add{}, *this, other);
}
Tensor& Tensor::operator-=(const Tensor& other) {
  return update("operator-=", "x = x - y", functor::Subtract{}, *this, other);
}
Tensor& Tensor::operator*=(const Tensor& other) {
  return update("operator*=", "x = x * y", functor::Multiply{}, *this, other);
}
Tensor& Tensor::operator/=(const Tensor& other) {
  return update("operator/=", "x = x / y", functor::Divide{}, *this, other);
}
Tensor& Tensor::operator+=(Scalar other) { return *this += beside(*this, other); }
Tensor& Tensor::operator-=(Scalar other) { return *this -= beside(*this, other); }
Tensor& Tensor::operator*=(Scalar other) { return *this *= beside(*this, other); }

Tensor& Tensor::operator/=(Scalar other) {
  require(is_floating(dtype()),
          "operator/=: the result is float32, which a tensor of {} cannot hold. Write x = x / {}.", dtype(),
          other.as<double>());
  return *this /= beside(*this, other);
}

}  // namespace shoal
