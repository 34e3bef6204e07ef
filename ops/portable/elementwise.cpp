// Element-wise kernels: a functor of ops/functors.h given to launch::map.
#include "ops/portable/portable.h"

namespace shoal::detail::SHOAL_BACKEND {
namespace {

template <class T, class F>
void map_unary(F f, In out, In x) {
  launch::map<T, T>([=] SHOAL_DEVICE(T value) { return T(f.value(Wide<T>(value))); }, out, x);
}

template <class T, class F>
void map_unary_grad(F f, In out, In grad, In kept) {
  launch::map<T, T, T>([=] SHOAL_DEVICE(T g, T value) { return T(f.gradient(Wide<T>(g), Wide<T>(value))); }, out, grad,
                       kept);
}

template <class Out, class A, class B = A, class F>
void map_binary(F f, In out, In a, In b) {
  launch::map<Out, A, B>([=] SHOAL_DEVICE(A x, B y) { return Out(f.value(Wide<A>(x), Wide<B>(y))); }, out, a, b);
}

template <class T, class F>
void map_binary_grad(F f, Side side, In out, In grad, Wide<T> factor, In a, In b) {
  using W = Wide<T>;
  if (side == Side::left) {
    launch::map<T, T, T, T>([=] SHOAL_DEVICE(T g, T x, T y) { return T(f.left(g * factor, W(x), W(y))); }, out, grad, a,
                            b);
  } else {
    launch::map<T, T, T, T>([=] SHOAL_DEVICE(T g, T x, T y) { return T(f.right(g * factor, W(x), W(y))); }, out, grad,
                            a, b);
  }
}

template <class T, class Out, Side side, class F>
void map_with_number(F f, In out, In x, Wide<T> number) {
  const auto apply = [=] SHOAL_DEVICE(T element) {
    const Wide<T> value = element;
    return Out(f.value(side == Side::left ? number : value, side == Side::left ? value : number));
  };
  launch::map<Out, T>(apply, out, x);
}

template <class F>
constexpr bool commutative = std::same_as<F, functor::Add> || std::same_as<F, functor::Multiply> ||
                             std::same_as<F, functor::Equal> || std::same_as<F, functor::NotEqual>;

// A loop that chose the side itself would not be vectorized. Where the side does not matter, one kernel serves both.
template <class T, class Out, class F>
void dispatch_side(F f, In out, In x, Wide<T> number, Side side) {
  if constexpr (!commutative<F>) {
    if (side == Side::left) return map_with_number<T, Out, Side::left>(f, out, x, number);
  }
  map_with_number<T, Out, Side::right>(f, out, x, number);
}

template <class T>
void map_where_with_number(In out, In mask, In x, T number, Side side) {
  const std::uint8_t chosen = side == Side::left;
  launch::map<T, std::uint8_t, T>([=] SHOAL_DEVICE(std::uint8_t on, T value) { return on == chosen ? number : value; },
                                  out, mask, x);
}

template <class T>
void map_where(In out, In mask, In yes, In no) {
  launch::map<T, std::uint8_t, T, T>([] SHOAL_DEVICE(std::uint8_t on, T a, T b) { return on ? a : b; }, out, mask, yes,
                                     no);
}

// A boolean is a uint8 that is 0 or 1.
template <class Body>
void dispatch_numbers(DType dtype, Body body) {
  if (size_of(dtype) == 1) return body(std::uint8_t{});
  if (dtype == DType::bfloat16) return body(BFloat16{});
  dispatch_wide(dtype, body);
}

// The same, for the dtypes that a functor takes.
template <class F, class Body>
void dispatch_for(DType dtype, Body body) {
  if constexpr (functor::FloatingOnly<F>) {
    dispatch_any_floating(dtype, body);
  } else {
    dispatch_numbers(dtype, body);
  }
}

}  // namespace

void Portable::unary(const functor::Unary& op, In out, In x) const {
  std::visit([&](auto f) { dispatch_any_floating(x.dtype(), [&]<class T>(T) { map_unary<T>(f, out, x); }); }, op);
}

void Portable::unary_grad(const functor::Unary& op, In out, In grad, In kept) const {
  std::visit(
      [&](auto f) { dispatch_any_floating(out.dtype(), [&]<class T>(T) { map_unary_grad<T>(f, out, grad, kept); }); },
      op);
}

void Portable::binary(const functor::Binary& op, In out, In a, In b) const {
  const auto run = [&]<class F>(F f) {
    if constexpr (functor::IsArithmetic<F>) {
      if (a.dtype() != out.dtype()) return map_binary<BFloat16, float, BFloat16>(f, out, a, b);
      if (b.dtype() != out.dtype()) return map_binary<BFloat16, BFloat16, float>(f, out, a, b);
    }
    dispatch_for<F>(a.dtype(), [&]<class T>(T) { map_binary<T, T>(f, out, a, b); });
  };
  std::visit(run, op);
}

void Portable::binary_grad(const functor::Binary& op, Side side, In out, In grad, double grad_factor, In a,
                           In b) const {
  const auto run = [&]<class F>([[maybe_unused]] F f) {
    if constexpr (functor::HasGradients<F>) {
      dispatch_any_floating(out.dtype(),
                            [&]<class T>(T) { map_binary_grad<T>(f, side, out, grad, Wide<T>(grad_factor), a, b); });
    }
  };
  std::visit(run, op);
}

void Portable::compare(const functor::Comparison& op, In out, In a, In b) const {
  std::visit(
      [&](auto f) { dispatch_numbers(a.dtype(), [&]<class T>(T) { map_binary<std::uint8_t, T>(f, out, a, b); }); }, op);
}

void Portable::where(In out, In mask, In yes, In no) const {
  dispatch_width(out.dtype(), [&]<class T>(T) { map_where<T>(out, mask, yes, no); });
}

void Portable::with_number(const functor::Arithmetic& op, In out, In x, Scalar number, Side side) const {
  const auto run = [&]<class F>(F f) {
    dispatch_for<F>(x.dtype(), [&]<class T>(T) { dispatch_side<T, T>(f, out, x, number.as<Wide<T>>(), side); });
  };
  std::visit(run, op);
}

void Portable::compare_with_number(const functor::Comparison& op, In out, In x, Scalar number, Side side) const {
  const auto run = [&](auto f) {
    dispatch_numbers(x.dtype(), [&]<class T>(T) { dispatch_side<T, std::uint8_t>(f, out, x, number.as<T>(), side); });
  };
  std::visit(run, op);
}

void Portable::where_with_number(In out, In mask, In x, Scalar number, Side side) const {
  if (x.dtype() == DType::boolean) return map_where_with_number<std::uint8_t>(out, mask, x, number.as<bool>(), side);
  dispatch_numbers(x.dtype(), [&]<class T>(T) { map_where_with_number(out, mask, x, number.as<T>(), side); });
}

}  // namespace shoal::detail::SHOAL_BACKEND
