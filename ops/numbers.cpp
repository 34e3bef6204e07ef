// Arithmetic and comparisons of a tensor with a number, which travels to the kernel by value.
#include "ops/numbers.h"

#include <array>

#include "engine/autograd/formula.h"
#include "engine/autograd/padding.h"
#include "engine/autograd/unseen.h"
#include "ops/math.h"
#include "ops/op.h"

namespace shoal {

using namespace detail;

DType detail::promote(const Tensor& x, Scalar number) {
  DType dtype = x.dtype();
  if (is_floating(number.dtype()) && !is_floating(dtype)) dtype = DType::float32;
  if (number.dtype() == DType::int64 && dtype == DType::boolean) dtype = DType::int64;
  // Arithmetic on uint8 is modulo 256, so a small negative number does what it says.
  require(dtype != DType::uint8 || std::abs(number.as<double>()) < 256,
          "{} is beyond the range of the uint8 tensor that it meets. Convert the tensor with to(DType::int64).",
          number.as<std::int64_t>());
  return dtype;
}

namespace {

Tensor apply(const Op& op, const functor::Arithmetic& f, const Tensor& x, Scalar number, Side side = Side::right) {
  Tensor out = empty_like(x);
  op->with_number(f, out, x, number, side);
  note_number(number.as<double>(), x);
  return out;
}

// Stands for a number in the marks of formula.h, which ask where a factor comes from and never read it.
Tensor unread(const Tensor& like) { return empty({}, like); }

// x + number or x - number; or with the number on the left.
template <class F>
Tensor shifted(const char* name, const Tensor& input, Scalar number, Side side) {
  const auto of_tensors = [side](const std::vector<Tensor>& x) {
    if (std::same_as<F, functor::Add>) return x[0] + x[1];
    return side == Side::right ? x[0] - x[1] : x[1] - x[0];
  };
  const DType dtype = promote(input, number);
  if (dtype == DType::boolean) return of_tensors({input, filled({}, number, dtype, input.device())});
  const Op op(name, input);
  const Tensor x = input.to(dtype);
  Tensor out = differentiable(op.record(apply(op, F{}, x, number, side), {x}, [side](const Tensor& grad) {
    return Gradients{side == Side::left ? -grad : grad};
  }));
  if (!is_followed(input)) return out;
  // A loss that is taken apart has the number as one of its terms, and only then is that read.
  const Tensor term = unread(x);
  linear_in(out, std::array{input, term}, of_tensors);
  if (const Formula* formula = formula_of(out); formula != nullptr && formula->apply) fill(term, number);
  return out;
}

Tensor compare(const char* name, const functor::Comparison& f, const Tensor& input, Scalar number, Side side) {
  const Op op(name, input);
  // The result does not depend on uint8's range, so an integer beyond it must not wrap.
  const bool beyond = input.dtype() == DType::uint8 && number.dtype() == DType::int64 &&
                      number.as<std::int64_t>() != number.as<std::uint8_t>();
  const Tensor x = input.detach().to(beyond ? DType::int64 : promote(input, number));
  Tensor out = empty_like(x, DType::boolean);
  op->compare_with_number(f, out, x, number, side);
  note_number(number.as<double>(), x);
  follow_batch(name, NodeKind::op, {&out, 1}, {&x, 1});
  return out;
}

}  // namespace

Tensor operator+(const Tensor& x, Scalar value) {
  Tensor out = shifted<functor::Add>("add", x, value, Side::right);
  mark_added(out, value.as<double>());
  return out;
}
Tensor operator+(Scalar value, const Tensor& x) { return x + value; }

Tensor operator-(const Tensor& x, Scalar value) {
  Tensor out = shifted<functor::Subtract>("subtract", x, value, Side::right);
  mark_added(out, -value.as<double>());
  return out;
}
Tensor operator-(Scalar value, const Tensor& x) { return shifted<functor::Subtract>("subtract", x, value, Side::left); }

Tensor operator*(const Tensor& input, Scalar value) {
  const Op op("multiply", input);
  const Tensor x = input.to(promote(input, value));
  note_factor(value.as<double>(), x);
  const auto scaled = [value](const Tensor& other) { return other * value; };
  Tensor out = differentiable(op.record(apply(op, functor::Multiply{}, x, value), {x},
                                        [scaled](const Tensor& grad) { return Gradients{scaled(grad)}; }));
  BatchMark& batch = impl(out).batch;
  batch.over_rows =
      impl(x).batch.over_rows || std::abs(value.as<double>() * static_cast<double>(batch.rows) - 1) < 1e-9;
  // A row times 0 only ties the graph together.
  if (value.as<double>() == 0 && out.dim() > 0 && batch.first_row == 0 && batch.rows > 1 && is_one_row(out))
    batch = {BatchMark::whole};
  return is_followed(input) ? linear_in(out, input, scaled, {unread(x), value.as<double>()}) : out;
}
Tensor operator*(Scalar value, const Tensor& x) { return x * value; }

Tensor operator/(const Tensor& input, Scalar value) {
  const Op op("divide", input);
  const Tensor x = is_floating(input.dtype()) ? input : input.to(DType::float32);
  const auto number = value.as<double>();
  note_divisor(number, x);
  // A count may be 0, on a shard with no items. No gradient arrives there, and 0 / 0 must not make one.
  const bool no_items = x.dim() == 0 && number == 0;
  Tensor out = differentiable(op.record(apply(op, functor::Divide{}, x, value), {x}, [=](const Tensor& grad) {
    return Gradients{no_items && !creating_graph() ? where(grad == 0, grad, grad / value) : grad / value};
  }));
  BatchMark& batch = impl(out).batch;
  batch.over_rows = number == static_cast<double>(batch.rows) || number == static_cast<double>(x.numel());
  divide_by_length(out, number);
  if (!is_followed(input) && !is_one_row(input)) return out;
  const Tensor divisor = unread(x);
  linear_in(out, input, [value](const Tensor& other) { return other / value; }, {divisor, 1 / number});
  mark_quotient(out, input, divisor, number);
  return out;
}

Tensor operator/(Scalar value, const Tensor& x) {
  Tensor out = floating_unary("divide", functor::Reciprocal{{}, value.as<double>()}, x);
  if (is_partial(x) && !task_context().in_backward) impl(out).storage->is_partial = true;
  return out;
}

// `side` is the number's when it is written second.
#define SHOAL_COMPARISON(op, name, Functor, side, other_side)                                                     \
  Tensor operator op(const Tensor& x, Scalar value) { return compare(name, functor::Functor{}, x, value, side); } \
  Tensor operator op(Scalar value, const Tensor& x) { return compare(name, functor::Functor{}, x, value, other_side); }
SHOAL_COMPARISON(==, "equal", Equal, Side::right, Side::left)
SHOAL_COMPARISON(!=, "not_equal", NotEqual, Side::right, Side::left)
SHOAL_COMPARISON(<, "less", Less, Side::right, Side::left)
SHOAL_COMPARISON(<=, "less_equal", LessEqual, Side::right, Side::left)
SHOAL_COMPARISON(>, "greater", Less, Side::left, Side::right)
SHOAL_COMPARISON(>=, "greater_equal", LessEqual, Side::left, Side::right)
#undef SHOAL_COMPARISON

}  // namespace shoal
