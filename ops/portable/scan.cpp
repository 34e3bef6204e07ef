// Running sums and products, in double. Each line is one thread's, from its first element to its last.
#include "ops/portable/portable.h"

namespace shoal::detail::SHOAL_BACKEND {
namespace {

template <class T, bool has_a, bool has_b>
void recur(In out, In factors, In terms, Extent extent, bool reverse) {
  using Total = std::conditional_t<std::integral<T>, T, double>;
  const T *a = data<T>(factors), *b = data<T>(terms);
  T* to = data<T>(out);
  const int64_t length = extent.length, inner = extent.inner;
  const int64_t first = reverse ? (length - 1) * inner : 0, step = reverse ? -inner : inner;
  const Total start = has_b ? 0 : 1;
  const auto next = [=] SHOAL_DEVICE(Total before, int64_t at) {
    const Total product = has_a ? before * Total(a[at]) : before, total = has_b ? product + Total(b[at]) : product;
    to[at] = T(total);
    return total;
  };
  if (inner == 1) {
    return launch::each(out.device(), extent.outer, 4 * length, [=] SHOAL_DEVICE(int64_t o) {
      Total total = start;
      for (int64_t j = 0; j < length; ++j) total = next(total, o * length + first + j * step);
    });
  }
  const Tensor scratch = empty({extent.outer, inner}, dtype_of<Total>, out.device());
  auto* totals = data<Total>(scratch);
  const int64_t width = lesser(inner, 512), tiles = ceil_div(inner, width);
  launch::rows(out.device(), extent.outer * tiles, length * width, [=] SHOAL_DEVICE(int64_t row, launch::Row threads) {
    const int64_t o = row / tiles, column = row % tiles * width, count = lesser(width, inner - column);
    Total* own = totals + o * inner + column;
    threads.each(count, [&](int64_t i) { own[i] = start; });
    for (int64_t j = 0; j < length; ++j)
      threads.each(count,
                   [&](int64_t i) { own[i] = next(own[i], o * length * inner + first + j * step + column + i); });
  });
}

}  // namespace

void Portable::recurrence(In out, In a, In b, Extent extent, bool reverse) const {
  if (out.numel() == 0) return;
  dispatch_wide(out.dtype(), [&]<class T>(T) {
    if (!a.defined()) return recur<T, false, true>(out, a, b, extent, reverse);
    b.defined() ? recur<T, true, true>(out, a, b, extent, reverse) : recur<T, true, false>(out, a, b, extent, reverse);
  });
}

}  // namespace shoal::detail::SHOAL_BACKEND
