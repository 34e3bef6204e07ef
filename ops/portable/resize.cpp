// Weighted sums along one dimension.
#include "ops/portable/portable.h"

namespace shoal::detail::SHOAL_BACKEND {
namespace {

template <class T>
void sum_taps(In out, In input, In starts, In taps, Extent extent) {
  const int64_t places = starts.numel() - 1, length = extent.length, inner = extent.inner;
  const auto* start = data<int64_t>(starts);
  const auto* tap = data<Tap>(taps);
  const T* from = data<T>(input);
  T* to = data<T>(out);
  if (inner == 1) {
    return launch::rows(out.device(), extent.outer, places, [=] SHOAL_DEVICE(int64_t row, launch::Row threads) {
      threads.each(places, [&](int64_t place) {
        T total = 0;
        for (int64_t t = start[place]; t < start[place + 1]; ++t)
          total += T(tap[t].weight) * from[row * length + tap[t].source];
        to[row * places + place] = total;
      });
    });
  }
  launch::rows(out.device(), extent.outer * places, inner, [=] SHOAL_DEVICE(int64_t row, launch::Row threads) {
    const int64_t outer = row / places, first = start[row - outer * places], end = start[row - outer * places + 1];
    T* y = to + row * inner;
    if (first == end) threads.each(inner, [&](int64_t i) { y[i] = 0; });
    for (int64_t t = first; t < end; ++t) {
      const T *x = from + (outer * length + tap[t].source) * inner, weight = T(tap[t].weight);
      if (t == first) threads.each(inner, [&](int64_t i) { y[i] = weight * x[i]; });
      if (t != first) threads.each(inner, [&](int64_t i) { y[i] += weight * x[i]; });
    }
  });
}

}  // namespace

void Portable::resample(In out, In x, In starts, In taps, Extent extent) const {
  dispatch_floating(x.dtype(), [&]<class T>(T) { sum_taps<T>(out, x, starts, taps, extent); });
}

}  // namespace shoal::detail::SHOAL_BACKEND
