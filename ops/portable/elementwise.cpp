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

template <class Out, class T, class F>
void map_binary(F f, In out, In a, In b) {
  launch::map<Out, T, T>([=] SHOAL_DEVICE(T x, T y) { return Out(f.value(Wide<T>(x), Wide<T>(y))); }, out, a, b);
}

template <class T, class F>
void map_binary_grad(F f, Side side, In out, In grad, In a, In b) {
  if (side == Side::left) {
    launch::map<T, T, T, T>([=] SHOAL_DEVICE(T g, T x, T y) { return T(f.template left<Wide<T>>(g, x, y)); }, out, grad,
                            a, b);
  } else {
    launch::map<T, T, T, T>([=] SHOAL_DEVICE(T g, T x, T y) { return T(f.template right<Wide<T>>(g, x, y)); }, out,
                            grad, a, b);
  }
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
    const auto typed = [&]<class T>(T) { map_binary<T, T>(f, out, a, b); };
    if constexpr (functor::FloatingOnly<F>) {
      dispatch_any_floating(a.dtype(), typed);
    } else {
      dispatch_numbers(a.dtype(), typed);
    }
  };
  std::visit(run, op);
}

void Portable::binary_grad(const functor::Binary& op, Side side, In out, In grad, In a, In b) const {
  const auto run = [&]<class F>([[maybe_unused]] F f) {
    if constexpr (functor::HasGradients<F>) {
      dispatch_any_floating(out.dtype(), [&]<class T>(T) { map_binary_grad<T>(f, side, out, grad, a, b); });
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

}  // namespace shoal::detail::SHOAL_BACKEND
