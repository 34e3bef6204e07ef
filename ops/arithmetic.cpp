// Element-wise ops of two tensors, and their forms in place. numbers.cpp has those of a tensor and a number.
#include <array>
#include "engine/autograd/formula.h"
#include "engine/autograd/gradient_use.h"
#include "engine/autograd/padding.h"
#include "engine/autograd/unseen.h"
#include "ops/convert.h"
#include "ops/math.h"
#include "ops/numbers.h"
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
    a = left.to(dtype);
    b = right.to(dtype);
    if (left.shape() == right.shape()) return;
    const Shape shape = broadcast(op, left.shape(), right.shape());
    a = a.expand(shape);
    b = b.expand(shape);
    if (impl(left).batch.is_shard()) mark_broadcast(a, left, right);
    if (impl(right).batch.is_shard()) mark_broadcast(b, right, left);
  }

  // For arithmetic, in which a float32 constant with no dimensions is not rounded to the other's bfloat16.
  static Operands unrounded(const Op& op, const Tensor& left, const Tensor& right, bool floating = false) {
    const auto stays = [](const Tensor& constant, const Tensor& other) {
      return is_bfloat16(other) && other.dim() > 0 && constant.defined() && constant.dim() == 0 &&
             constant.dtype() == DType::float32 && !constant.requires_grad();
    };
    return stays(left, right) || stays(right, left) ? Operands(left, right) : Operands(op, left, right, floating);
  }

  Tensor output(DType dtype) const { return empty_like(is_expanded(a) ? b : a, dtype); }
  Tensor apply(const Op& op, const functor::Binary& f) const {
    const bool mixed = a.dtype() != b.dtype();
    Tensor out = mixed ? empty_like(is_bfloat16(a) ? a : b) : output(a.dtype());
    mixed ? op->binary(f, out, spread(a, out), spread(b, out)) : op->binary(f, out, a, b);
    return out;
  }

  Tensor a, b;

 private:
  static Tensor spread(const Tensor& x, const Tensor& out) { return constant_of(x).expand(out.shape()); }
  Operands(Tensor left, Tensor right) : a(std::move(left)), b(std::move(right)) {}
};

// The sum of a dense tensor over `divisor`, outside the graph.
Tensor total(const Tensor& x, double divisor) {
  Tensor out = empty({}, x);
  kernels(x.device()).reduce(Reducer::sum, out, x, {1, x.numel(), 1}, divisor);
  return out;
}

// scalar.expand(shape), outside the graph.
Tensor spread_over(const Tensor& scalar, const Shape& shape) {
  Shape steps;
  while (steps.size() < shape.size()) steps.push_back(0);
  return view(scalar, shape, steps);
}

Tensor with_gradients(const Op& op, const functor::Binary& f, const Operands& in, std::optional<double> divisor = {}) {
  const bool needed = in.a.requires_grad() || in.b.requires_grad();
  return differentiable(
      op.record(divisor ? total(in.apply(op, f), *divisor) : in.apply(op, f), {in.a, in.b},
                [f, divisor, a = Saved(in.a, needed), b = Saved(in.b, needed)](const Tensor& whole, const Node& node) {
                  Gradients grads(2);
                  const Tensor left = node.input(0, *a), right = node.input(1, *b);
                  const Tensor grad = !divisor           ? whole
                                      : creating_graph() ? (whole / *divisor).expand(left.shape())
                                                         : spread_over(whole, left.shape());
                  for (const std::size_t i : {0, 1}) {
                    if (!node.needs(i)) continue;
                    const Side side = i == 0 ? Side::left : Side::right;
                    if (creating_graph()) {
                      grads[i] = recorded_gradient(f, side, grad, left, right);
                      continue;
                    }
                    grads[i] = empty_like(i == 0 ? left : right);
                    kernels(grad.device()).binary_grad(f, side, grads[i], grad, 1 / divisor.value_or(1), left, right);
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

Tensor multiply(const Tensor& a, const Tensor& b) {
  const Op op("multiply", a, b);
  const auto in = Operands::unrounded(op, a, b);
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
  return linear_in(out, b_is_term ? b : a, [factor](const Tensor& x) { return x * factor; }, {factor});
}

// A divisor that is a count may be 0, on a shard with no items. No gradient arrives there, and 0 / 0 must not make one.
Tensor over_count(const Tensor& grad, const Tensor& count) { return where(grad == 0, grad, grad / count); }

Tensor divide(const Tensor& a, const Tensor& b) {
  const Op op("divide", a, b);
  const auto in = b.defined() && b.requires_grad() ? Operands(op, a, b, true) : Operands::unrounded(op, a, b, true);
  const bool may_be_no_items = a.dim() == 0 && b.dim() == 0;
  Tensor out =
      in.b.requires_grad()
          ? with_gradients(op, functor::Divide{}, in)
          : differentiable(op.record(
                in.apply(op, functor::Divide{}), {in.a, in.b},
                [b = saved_for(in.a, in.b), may_be_no_items](const Tensor& grad) {
                  return Gradients{may_be_no_items && !creating_graph() ? over_count(grad, *b) : grad / *b, {}};
                }));
  linear_in(out, a, [b](const Tensor& x) { return x / b; }, {b});
  divide_padding(out, a, b);
  if (impl(a).formula || impl(b).formula) mark_quotient(out, a, b, {});
  return out;
}

Tensor bound(const char* name, const functor::Binary& f, const Tensor& a, const Tensor& b) {
  const Op op(name, a, b);
  Tensor out = with_gradients(op, f, Operands(op, a, b));
  if (!impl(a).formula == !impl(b).formula) return out;
  const Tensor &x = impl(a).formula ? a : b, &limit = impl(a).formula ? b : a;
  const bool is_upper = std::holds_alternative<functor::Minimum>(f) && limit.numel() == 1 && limit.device().is_cpu();
  mark_bounded(out, x, is_upper ? constant_of(limit).item() : INFINITY);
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
  const auto in = Operands::unrounded(op, a, b);
  if (in.a.dtype() == DType::boolean) return a | b;
  Tensor out = differentiable(op.record(in.apply(op, functor::Add{}), {in.a, in.b}, [](const Tensor& grad) {
    return Gradients{grad, grad};
  }));
  linear_in(out, std::array{a, b}, [](const std::vector<Tensor>& x) { return x[0] + x[1]; });
  if (is_one_row(a) || is_one_row(b)) mark_sum_of_rows(out, a, b);
  return out;
}

Tensor operator-(const Tensor& a, const Tensor& b) {
  const Op op("subtract", a, b);
  const auto in = Operands::unrounded(op, a, b);
  op.require(in.a.dtype() != DType::boolean,
             "masks cannot be subtracted. Write a & ~b, or convert them with to(DType).");
  Tensor out = differentiable(
      op.record(in.apply(op, functor::Subtract{}), {in.a, in.b}, [](const Tensor& grad, const Node& node) {
        return Gradients{grad, node.needs(1) ? -grad : Tensor()};
      }));
  linear_in(out, std::array{a, b}, [](const std::vector<Tensor>& x) { return x[0] - x[1]; });
  if (is_one_row(a) || is_one_row(b)) mark_sum_of_rows(out, a, b);
  return out;
}

Tensor operator*(const Tensor& a, const Tensor& b) { return multiply(a, b); }
Tensor operator/(const Tensor& a, const Tensor& b) { return divide(a, b); }

Tensor maximum(const Tensor& a, const Tensor& b) { return bound("maximum", functor::Maximum{}, a, b); }
Tensor minimum(const Tensor& a, const Tensor& b) { return bound("minimum", functor::Minimum{}, a, b); }

Tensor operator==(const Tensor& a, const Tensor& b) { return compare("equal", functor::Equal{}, a, b); }
Tensor operator!=(const Tensor& a, const Tensor& b) { return compare("not_equal", functor::NotEqual{}, a, b); }
Tensor operator<(const Tensor& a, const Tensor& b) { return compare("less", functor::Less{}, a, b); }
Tensor operator<=(const Tensor& a, const Tensor& b) { return compare("less_equal", functor::LessEqual{}, a, b); }
Tensor operator>(const Tensor& a, const Tensor& b) { return compare("greater", functor::Less{}, b, a); }
Tensor operator>=(const Tensor& a, const Tensor& b) { return compare("greater_equal", functor::LessEqual{}, b, a); }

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

// Checks that `target` can hold the result of F on it and something of dtype `other`.
template <class F>
void require_holds_result(const Op& op, const char* instead, const Tensor& target, DType other) {
  const bool fits = is_floating(target.dtype()) || (!functor::FloatingOnly<F> && !is_floating(other));
  op.require(fits, "the result is float32, which a tensor of {} cannot hold. Write {}.", target.dtype(), instead);
  op.require(target.dtype() != DType::boolean || (other == DType::boolean && !std::same_as<F, functor::Subtract>),
             "a mask cannot hold the result. Convert it with to(DType::int64), or use &, | and ~.");
}

template <class F>
Tensor& update(const char* name, const char* instead, F f, Tensor& target, const Tensor& other) {
  const Op op(name, target, other);
  require_holds_result<F>(op, instead, target, other.dtype());
  const Tensor source = prepare_write(op, instead, target, other);
  constexpr bool adds = std::same_as<F, functor::Add>;
  const DType dtype = source.dtype() == wide(target.dtype()) ? source.dtype() : target.dtype();
  op->binary(adds && dtype == DType::boolean ? functor::Binary(functor::Maximum{}) : f, target, target,
             converted(source, dtype).expand(target.shape()));
  mark_written(name, target, other, adds ? Write::adds : Write::other);
  return target;
}

template <class F>
Tensor& update(const char* name, const char* instead, F f, Tensor& target, Scalar number) {
  const DType dtype = promote(target, number);
  if (dtype == DType::boolean) return update(name, instead, f, target, filled({}, number, dtype, target.device()));
  const Op op(name, target);
  require_holds_result<F>(op, instead, target, dtype);
  prepare_write(op, instead, target, {});
  op->with_number(f, target, target, number, Side::right);
  impl(target).formula ? mark_written(name, target, empty({}, target), Write::other) : mark_changed(target);
  return target;
}

}  // namespace

Tensor& Tensor::copy_(const Tensor& source) {
  const Op op("copy_", *this);
  op.require(source.defined(), "the source is undefined.");
  const Tensor from = prepare_write(op, "x = y.clone()", *this, source);
  require_fits("copy_", dtype(), from);
  copy_into(*this, from.shape() == shape() ? from : from.to(device()).expand(shape()));
  mark_written(op.name(), *this, source, Write::replaces);
  return *this;
}

Tensor& Tensor::fill_(Scalar value) {
  const Op op("fill_", *this);
  prepare_write(op, "x = full(x.shape(), value)", *this, {});
  require_holds("fill_", dtype(), value);
  fill(*this, value);
  mark_written(op.name(), *this, {}, Write::replaces);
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
Tensor& Tensor::operator+=(Scalar other) { return update("operator+=", "x = x + y", functor::Add{}, *this, other); }
Tensor& Tensor::operator-=(Scalar other) {
  return update("operator-=", "x = x - y", functor::Subtract{}, *this, other);
}
Tensor& Tensor::operator*=(Scalar other) {
  note_factor(other.as<double>(), *this);
  return update("operator*=", "x = x * y", functor::Multiply{}, *this, other);
}

Tensor& Tensor::operator/=(Scalar other) {
  require(is_floating(dtype()),
          "operator/=: the result is float32, which a tensor of {} cannot hold. Write x = x / {}.", dtype(),
          other.as<double>());
  note_divisor(other.as<double>(), *this);
  return update("operator/=", "x = x / y", functor::Divide{}, *this, other);
}

}  // namespace shoal
