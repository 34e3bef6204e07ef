// A merge sort in which every element finds its own next place, by a binary search in the neighbouring run.
#include "ops/portable/portable.h"

namespace shoal::detail::SHOAL_BACKEND {
namespace {

// NaN is the largest, and of equals the earlier comes first.
template <class T>
SHOAL_DEVICE bool comes_first(const T* row, int64_t i, int64_t j, bool descending) {
  const T a = row[descending ? j : i], b = row[descending ? i : j];
  if (a == b || (a != a && b != b)) return i < j;
  return a < b || b != b;
}

template <class T>
void merge_sort(In out, In x, bool descending) {
  const int64_t n = x.size(1), k = out.size(1);
  const T* values = data<T>(x);
  const Tensor scratch = empty({2, x.numel()}, DType::int64, x.device());
  int64_t *from = data<int64_t>(scratch), *to = from + x.numel(), *result = data<int64_t>(out);
  launch::each(x.device(), x.numel(), 1, [=] SHOAL_DEVICE(int64_t i) { from[i] = i % n; });
  for (int64_t run = 1; run < n; run *= 2, std::swap(from, to)) {
    launch::each(x.device(), x.numel(), 64, [=] SHOAL_DEVICE(int64_t i) {
      const int64_t row = i / n * n, own = (i - row) / run * run, other = lesser(own ^ run, n);
      int64_t low = other;
      for (int64_t high = lesser(other + run, n); low < high;) {
        const int64_t middle = (low + high) / 2;
        comes_first(values + row, from[row + middle], from[i], descending) ? low = middle + 1 : high = middle;
      }
      to[i - (own & run) + low - other] = from[i];
    });
  }
  launch::each(x.device(), out.numel(), 1, [=] SHOAL_DEVICE(int64_t i) { result[i] = from[i / k * n + i % k]; });
}

}  // namespace

void Portable::sort(In out, In x, bool descending) const {
  dispatch_wide(x.dtype(), [&]<class T>(T) { merge_sort<T>(out, x, descending); });
}

}  // namespace shoal::detail::SHOAL_BACKEND
