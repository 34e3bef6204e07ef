// Far from zero, a plain sum of squares loses a variance's digits. So each chunk sums the distances from a typical
// element of its own, and in double those sums are moved to one origin for the whole column.
#include "ops/portable/moments.h"

#include "engine/copy.h"
#include "ops/portable/reduce.h"

namespace shoal::detail::SHOAL_BACKEND {
namespace {

// The median of three of the `count` elements that are `step` apart, so that one outlier is never chosen.
template <class T>
SHOAL_ANYWHERE Wide<T> typical(const T* x, int64_t count, int64_t step) {
  const Wide<T> a = x[0], b = x[count / 4 * step], c = x[(count - 1 - count / 4) * step];
  const auto least = [](Wide<T> p, Wide<T> q) { return p < q ? p : q; };
  const auto most = [](Wide<T> p, Wide<T> q) { return p > q ? p : q; };
  const Wide<T> median = most(least(a, b), least(most(a, b), c));
  return median - median == 0 ? median : 0;  // an infinity less itself would make the mean NaN
}

template <class T>
struct ColumnSums {
  using W = Wide<T>;
  using Pair = Values<W, 2>;

  static void moments(In out, In input, Extent extent) {
    const int64_t length = extent.length, inner = extent.inner, columns = extent.outer * inner;
    const T* x = data<T>(input);
    auto* to = data<double>(out);
    const auto origin = [=] SHOAL_DEVICE(RowRange range, int64_t i) {
      return typical(x + range.first * inner + i, range.count, inner);
    };
    const auto common_origin = [=] SHOAL_DEVICE(int64_t table, int64_t i) {
      return double(typical(x + table * length * inner + i, length, inner));
    };
    const auto terms = [] SHOAL_DEVICE(W own, int64_t /*row*/, W value) {
      return values(value - own, (value - own) * (value - own));
    };
    const auto move = [=] SHOAL_DEVICE(RowRange range, int64_t i, W own, Sums<Pair> sums) {
      const double gap = own - common_origin(range.table, i), moved = sums[0] + range.count * gap;
      return values(moved, sums[1] + gap * (sums[0] + moved));
    };
    const auto count = double(length), share = 1 / count;
    const auto finish = [=] SHOAL_DEVICE(int64_t table, int64_t i, Sums<Pair> sums) {
      const int64_t column = table * inner + i;
      const double distance = sums[0] * share, squares = sums[1] - sums[0] * distance;
      to[column] = common_origin(table, i) + distance;
      to[columns + column] = squares < 0 ? 0 : squares;
      if (column == 0) to[2 * columns] = count;
    };
    if (inner != 1) return sum_columns<Pair, T>(out.device(), extent, origin, terms, move, finish, x);
    const auto add = [=] SHOAL_DEVICE(launch::Row threads, RowRange range) {
      const W own = origin(range, 0);
      const auto term = [&](int64_t i, W value) { return terms(own, i, value); };
      return move(range, 0, own, in_double(threads.sum<Pair>(range.count, term, x + range.first)));
    };
    sum_rows<Pair, T>(out.device(), extent.outer, length, add, finish);
  }

  static void gradient(In out, In weight_grad, In bias_grad, In grad, In stats, In input, Extent extent) {
    const int64_t inner = extent.inner, columns = extent.outer * inner;
    const T *grads = data<T>(grad), *xs = data<T>(input);
    const W *means = data<W>(stats), *scales = means + columns;
    W *dw = data<W>(weight_grad), *db = data<W>(bias_grad);
    auto* to = data<double>(out);
    const auto mean_of = [=] SHOAL_DEVICE(RowRange range, int64_t i) { return means[range.table * inner + i]; };
    const auto terms = [] SHOAL_DEVICE(W mean, int64_t /*row*/, W g, W x) { return values(g, g * (x - mean)); };
    const auto finish = [=] SHOAL_DEVICE(int64_t table, int64_t i, Sums<Pair> sums) {
      const int64_t column = table * inner + i;
      const double weighted = sums[1] * scales[column];
      to[column] = sums[0];
      to[columns + column] = weighted;
      if (!dw) return;
      db[column] = W(sums[0]);
      dw[column] = W(weighted);
      if (column == 0) to[2 * columns] = 0;
    };
    if (inner != 1) return sum_columns<Pair, T>(out.device(), extent, mean_of, terms, AsTheyAre{}, finish, grads, xs);
    const auto add = [=] SHOAL_DEVICE(launch::Row threads, RowRange range) {
      const W mean = mean_of(range, 0);
      const auto term = [&](int64_t i, W g, W x) { return terms(mean, i, g, x); };
      return threads.sum<Pair>(range.count, term, grads + range.first, xs + range.first);
    };
    sum_rows<Pair, T>(out.device(), extent.outer, extent.length, add, finish);
  }
};

}  // namespace

void column_moments(In out, In x, Extent extent) {
  if (extent.length == 0) return fill(out, 0);
  dispatch_any_floating(x.dtype(), [&]<class T>(T) { ColumnSums<T>::moments(out, x, extent); });
}

void gradient_sums(In out, In weight_grad, In bias_grad, In grad, In stats, In x, Extent extent) {
  dispatch_any_floating(
      x.dtype(), [&]<class T>(T) { ColumnSums<T>::gradient(out, weight_grad, bias_grad, grad, stats, x, extent); });
}

}  // namespace shoal::detail::SHOAL_BACKEND
