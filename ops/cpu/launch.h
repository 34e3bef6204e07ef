// The CPU's launchers: the three kinds of loop that the kernels in ops/portable/ are written against.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <type_traits>

#include "engine/cpu/map.h"
#include "ops/portable/values.h"

#define SHOAL_DEVICE
#define SHOAL_BACKEND cpu
#define SHOAL_COLUMN_LAUNCHERS "ops/cpu/columns.h"

// glibc has vector forms of these, but only says so under -ffast-math.
#if defined(__x86_64__) && defined(__GLIBC__) && __GLIBC_MINOR__ >= 35 && !defined(__clang__)
extern "C" {
[[gnu::simd("notinbranch")]] float expf(float) noexcept;
[[gnu::simd("notinbranch")]] float expm1f(float) noexcept;
[[gnu::simd("notinbranch")]] float logf(float) noexcept;
[[gnu::simd("notinbranch")]] float log1pf(float) noexcept;
[[gnu::simd("notinbranch")]] float sinf(float) noexcept;
[[gnu::simd("notinbranch")]] float cosf(float) noexcept;
[[gnu::simd("notinbranch")]] float tanhf(float) noexcept;
[[gnu::simd("notinbranch")]] float erff(float) noexcept;
[[gnu::simd("notinbranch")]] float powf(float, float) noexcept;
}
#endif

namespace shoal::detail::cpu::launch {

// out = f(in...) for tensors of one shape and any strides, whose elements are Out and In....
template <class Out, class... In, class F, class... Tensors>
void map(F f, const Tensor& out, const Tensors&... in) {
  map_on_cpu<Out, In...>(f, out, in...);
}

// f(i) for every i below `count`, in any order. One call is about `cost` operations.
template <class F>
void each(Device /*device*/, std::int64_t count, std::int64_t cost, F f) {
  constexpr std::int64_t block = 64;  // whole vectors, so that the thread count cannot move a loop's tail
  parallel_for((count + block - 1) / block, cost * block, [&](std::int64_t begin, std::int64_t end) {
    vectorized([&] {
      const F local = f;  // its captures can now stay in registers
      const std::int64_t last = std::min(end * block, count);
#pragma omp simd
      for (std::int64_t i = begin * block; i < last; ++i) local(i);
    });
  });
}

// The threads that share one row: here one, on a GPU many. All of them run the code between these calls, so it must not
// write. In every each() and reduce(), index i goes to the same thread.
struct Row {
  static constexpr bool is_one_thread = true;
  static constexpr std::int64_t max_fold_width = 512;

  template <class F>
  void once(F f) const {
    f();
  }

  template <class F>
  void each(std::int64_t count, F f) const {
#pragma omp simd
    for (std::int64_t i = 0; i < count; ++i) f(i);
  }

  // Combines load(i) for every i below `count`, in an order that depends on the count alone.
  template <class T, class Load, class Combine>
  T reduce(std::int64_t count, T identity, Load load, Combine combine) const {
    constexpr std::int64_t width = 8;  // few enough to stay in registers
    T result = identity;
    std::int64_t i = 0;
    if (count >= 2 * width) {
      T lanes[width];
      each(width, [&](std::int64_t k) { lanes[k] = identity; });
      for (; i + 2 * width <= count; i += 2 * width) {
        each(width, [&](std::int64_t k) { lanes[k] = combine(lanes[k], combine(load(i + k), load(i + width + k))); });
      }
      const auto pair = [&](int k) { return combine(lanes[k], lanes[k + 4]); };
      result = combine(combine(pair(0), pair(2)), combine(pair(1), pair(3)));
    }
    for (; i < count; ++i) result = combine(result, load(i));
    return result;
  }

  // f(i, arrays[i]...) for every i below `count`. It may write the arrays that are not const. A GPU moves 16 bytes at a
  // time if all are aligned alike, and so gives i to another thread than each() does.
  template <class F, class... T>
  void packed(std::int64_t count, F f, T*... arrays) const {
    each(count, [&](std::int64_t i) { f(i, arrays[i]...); });
  }

  // The sum of what such an f gives: a Term, or several as Values. A few at a time are added as they are, and those
  // sums in double. A GPU's result is a Term.
  template <class Term, class F, class... T>
  auto sum(std::int64_t count, F f, T*... arrays) const {
    const auto term = [&](std::int64_t i) { return as_values(f(i, arrays[i]...)); };
    constexpr int sums = decltype(as_values(Term{}))::size;
    constexpr std::int64_t width = ((sizeof(T) == 2) || ...) ? 16 : 8;  // a vector of the narrowest
    Values<double, sums> result{};
    std::int64_t i = 0;
    if (count >= 16) {
      double lanes[sums][width];
      const auto add = [&](std::int64_t k, auto terms, bool first) {
        SHOAL_UNROLLED
        for (int j = 0; j < sums; ++j) lanes[j][k] = (first ? 0.0 : lanes[j][k]) + terms[j];
      };
      const auto four = [&](std::int64_t at) {
        return (term(at) + term(at + width)) + (term(at + 2 * width) + term(at + 3 * width));
      };
      // The lanes are not zeroed first: a vector's load waits long for narrower stores.
      if (count >= 4 * width) {
        each(width, [&](std::int64_t k) { add(k, four(k), true); });
        for (i = 4 * width; i + 4 * width <= count; i += 4 * width)
          each(width, [&](std::int64_t k) { add(k, four(i + k), false); });
      } else {
        each(width, [&](std::int64_t k) { add(k, term(k), true); });
        i = width;
      }
      for (; i + width <= count; i += width) each(width, [&](std::int64_t k) { add(k, term(i + k), false); });
      SHOAL_UNROLLED
      for (int j = 0; j < sums; ++j) {
        double* own = lanes[j];
        if constexpr (width == 16) each(8, [&](std::int64_t k) { own[k] += own[k + 8]; });
        result[j] = ((own[0] + own[4]) + (own[2] + own[6])) + ((own[1] + own[5]) + (own[3] + own[7]));
      }
    }
    for (; i < count; ++i) result = result + in_double(term(i));
    if constexpr (std::is_arithmetic_v<Term>) {
      return result[0];
    } else {
      return result;
    }
  }

  // An array for several passes of one count. A GPU reads it once if it is short enough to stay in registers.
  template <class T>
  const T* keep(const T* array) const {
    return array;
  }

  // After this, every thread of the row sees what the others wrote.
  void sync() const {}

  // For each of `width` columns, combines load(i, column) for every i below `count`, and calls store(column, result).
  template <class T, class Load, class Combine, class Store>
  void fold(std::int64_t count, std::int64_t width, T identity, Load load, Combine combine, Store store) const {
    T results[max_fold_width];
    std::fill_n(results, width, identity);
    std::int64_t i = 0;
    for (; i + 2 <= count; i += 2) {
      each(width, [&](std::int64_t k) { results[k] = combine(results[k], combine(load(i, k), load(i + 1, k))); });
    }
    for (std::int64_t k = 0; k < width && i < count; ++k) results[k] = combine(results[k], load(i, k));
    for (std::int64_t k = 0; k < width; ++k) store(k, results[k]);
  }
};

// f(row, Row) for every row below `count`, in any order. A row has about `length` elements, of type T.
template <class T = float, class F>
void rows(Device /*device*/, std::int64_t count, std::int64_t length, const F& f) {
  parallel_for(count, 2 * length + 8, [&](std::int64_t begin, std::int64_t end) {
    vectorized([&] {
      const std::conditional_t<(sizeof(F) < 1024), F, const F&> local = f;  // a table is read where it lies
      for (std::int64_t row = begin; row < end; ++row) local(row, Row{});
    });
  });
}

}  // namespace shoal::detail::cpu::launch
