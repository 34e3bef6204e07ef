// The softmax of one row, which attention and cross-entropy need too.
#pragma once

#include <limits>

#include "ops/portable/portable.h"

namespace shoal::detail::SHOAL_BACKEND {

using functor::exp_below_one;

// The maximum of nothing. It is finite so that minus infinity less the maximum is not NaN.
template <class W>
constexpr W no_maximum = std::numeric_limits<W>::lowest();

// A NaN that this drops still reaches the sum of exponentials.
struct Larger {
  template <class W>
  SHOAL_ANYWHERE W operator()(W a, W b) const {
    return b > a ? b : a;
  }
};

template <class T>
SHOAL_DEVICE Wide<T> largest(launch::Row threads, const T* x, int64_t count) {
  return threads.reduce(
      count, no_maximum<Wide<T>>, [&](int64_t i) { return Wide<T>(x[i]); }, Larger{});
}

template <class W>
struct Exponentials {
  W top;    // the largest x
  W total;  // the sum of exp((x - top) * scale)
};

// `x` comes from threads.keep(). A CPU finds the row in its cache for the second pass. A GPU makes only one: each
// thread scales its sum down whenever its maximum has risen.
template <class W, class Threads, class Kept>
SHOAL_DEVICE Exponentials<W> exponentials(Threads threads, Kept& x, int64_t count, W scale) {
  W top = no_maximum<W>;
  const auto term = [&](int64_t /*i*/, W value) { return exp_below_one((value - top) * scale); };
  if constexpr (Threads::is_one_thread) {
    top = largest(threads, x, count);
    return {top, W(threads.template sum<W>(count, term, x))};
  } else {
    W total = 0;
    const auto add = [&](auto elements) {
      const W before = top;
      elements([&](int /*slot*/, int64_t /*i*/, W value) { top = Larger{}(top, value); });
      total = total * term(0, before) + Threads::template stretch_sum<W>(elements, term);
    };
    threads.stretches(count, add, x);
    const W own = top;
    top = threads.across(1, own, Larger{});
    return {top, threads.across(1, total * term(0, own), Plus{})};
  }
}

// y = softmax(from * scale), for a positive scale; or all `otherwise` if the row is all minus infinity. y may be
// `from`.
template <class Threads, class Y, class T, class W>
SHOAL_DEVICE void softmax_row(Threads threads, Y* y, const T* from, int64_t count, W scale, W otherwise) {
  if constexpr (Threads::is_one_thread &&
                std::same_as<Y, W>) {  // a CPU stores an exponential faster than it repeats it
    const W top = largest(threads, from, count);
    threads.each(count, [&](int64_t i) { y[i] = exp_below_one((W(from[i]) - top) * scale); });
    const auto as_it_is = [](int64_t /*i*/, W term) { return term; };
    const W total = W(threads.template sum<W>(count, as_it_is, y));
    const W share = total == 0 ? otherwise : 1 / total;
    threads.each(count, [&](int64_t i) { y[i] *= share; });
  } else {
    auto x = threads.keep(from);
    const Exponentials<W> all = exponentials(threads, x, count, scale);
    const W share = all.total == 0 ? otherwise : 1 / all.total;
    threads.packed(
        count, [&](int64_t /*i*/, W value, Y& out) { out = Y(exp_below_one((value - all.top) * scale) * share); }, x,
        y);
  }
}

}  // namespace shoal::detail::SHOAL_BACKEND
