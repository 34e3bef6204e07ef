// A merge sort in which every element finds its own next place: first by counting those that come before it in a short
// run, and then by a binary search in the neighbouring run.
#include "ops/portable/portable.h"

namespace shoal::detail::SHOAL_BACKEND {
namespace {

// NaN is the largest, and of equals the earlier comes first.
template <class T, class Index>
SHOAL_DEVICE bool comes_first(const T* row, Index i, Index j, bool descending) {
  const T a = row[descending ? j : i], b = row[descending ? i : j];
  if (a == b || (a != a && b != b)) return i < j;
  return a < b || b != b;
}

// Counting takes more comparisons than merging, but one launch in place of nine.
constexpr int64_t first_run = 512;

template <class T>
void merge_sort(In out, In x, bool descending) {
  const int64_t n = x.size(1), k = out.size(1);
  const T* values = data<T>(x);
  const Tensor scratch = empty({n > first_run ? 2 : 0, x.numel()}, DType::int64, x.device());
  int64_t* from = data<int64_t>(scratch);
  int64_t* spare = n > first_run ? from + x.numel() : nullptr;
  // The pass that makes one run of a row writes the result, and keeps its first k places.
  int64_t *to = n > first_run ? from : data<int64_t>(out), kept = n > first_run ? n : k;
  launch::each(x.device(), x.numel(), first_run, [=] SHOAL_DEVICE(int64_t i) {
    const int64_t row = i / n, own = i - row * n, start = own / first_run * first_run;
    const T* run = values + row * n + start;
    const auto length = static_cast<int>(lesser(first_run, n - start)), self = static_cast<int>(own - start);
    int before = 0;
    for (int other = 0; other < length; ++other) before += comes_first(run, other, self, descending);
    if (start + before < kept) to[row * kept + start + before] = own;
  });
  for (int64_t run = first_run; run < n; run *= 2, std::swap(from, spare)) {
    to = 2 * run < n ? spare : data<int64_t>(out);
    kept = 2 * run < n ? n : k;
    launch::each(x.device(), x.numel(), 64, [=] SHOAL_DEVICE(int64_t i) {
      const int64_t row = i / n, first = row * n, own = (i - first) & -run, other = lesser(own ^ run, n);
      int64_t low = other;
      for (int64_t high = lesser(other + run, n); low < high;) {
        const int64_t middle = (low + high) / 2;
        comes_first(values + first, from[first + middle], from[i], descending) ? low = middle + 1 : high = middle;
      }
      const int64_t place = i - first - (own & run) + low - other;
      if (place < kept) to[row * kept + place] = from[i];
    });
  }
}

}  // namespace

void Portable::sort(In out, In x, bool descending) const {
  dispatch_wide(x.dtype(), [&]<class T>(T) { merge_sort<T>(out, x, descending); });
}

}  // namespace shoal::detail::SHOAL_BACKEND
