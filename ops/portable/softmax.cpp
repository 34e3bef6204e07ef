// softmax, log_softmax and cross-entropy, a row at a time.
#include "ops/portable/portable.h"

namespace shoal::detail::SHOAL_BACKEND {
namespace {

using functor::exp_below_one;

template <class T>
SHOAL_DEVICE T largest(launch::Row threads, const T* x, int64_t count) {
  // A NaN that this drops still reaches the sum of exponentials.
  return threads.reduce(
      count, x[0], [&](int64_t i) { return x[i]; }, [](T a, T b) { return a > b ? a : b; });
}

template <class T>
SHOAL_DEVICE T sum_of_exponentials(launch::Row threads, const T* x, int64_t count, T top) {
  return T(threads.reduce(
      count, 0.0, [&](int64_t i) { return double(exp_below_one(x[i] - top)); }, Plus{}));
}

template <class T>
void softmax_rows(In out, In input, bool log) {
  const int64_t count = input.size(-1);
  const T* from = data<T>(input);
  T* to = data<T>(out);
  launch::rows(out.device(), out.numel() / count, count, [=] SHOAL_DEVICE(int64_t row, launch::Row threads) {
    const T* x = from + row * count;
    T* y = to + row * count;
    const T top = largest(threads, x, count);
    if (log) {
      const T term = std::log(sum_of_exponentials(threads, x, count, top));
      return threads.each(count, [&](int64_t i) { y[i] = x[i] - top - term; });
    }
    threads.each(count, [&](int64_t i) { y[i] = exp_below_one(x[i] - top); });
    const T share = 1 / T(threads.reduce(
                            count, 0.0, [&](int64_t i) { return double(y[i]); }, Plus{}));
    threads.each(count, [&](int64_t i) { y[i] *= share; });
  });
}

template <class T>
void softmax_grad_rows(In out, In grad, In output, bool log) {
  const int64_t count = output.size(-1);
  const T* grads = data<T>(grad);
  const T* outputs = data<T>(output);
  T* to = data<T>(out);
  launch::rows(out.device(), out.numel() / count, count, [=] SHOAL_DEVICE(int64_t row, launch::Row threads) {
    const T* g = grads + row * count;
    const T* y = outputs + row * count;
    T* dx = to + row * count;
    if (log) {
      const T total = T(threads.reduce(
          count, 0.0, [&](int64_t i) { return double(g[i]); }, Plus{}));
      return threads.each(count, [&](int64_t i) { dx[i] = g[i] - exp_below_one(y[i]) * total; });
    }
    const T total = T(threads.reduce(
        count, 0.0, [&](int64_t i) { return double(g[i] * y[i]); }, Plus{}));
    threads.each(count, [&](int64_t i) { dx[i] = y[i] * (g[i] - total); });
  });
}

template <class T>
void cross_entropy_rows(In losses, In stats, In logits, In classes, int64_t ignored) {
  const int64_t count = logits.size(1);
  const T* from = data<T>(logits);
  const auto* targets = data<int64_t>(classes);
  T* loss = data<T>(losses);
  T* kept = data<T>(stats);
  launch::rows(logits.device(), logits.size(0), count, [=] SHOAL_DEVICE(int64_t row, launch::Row threads) {
    const T* x = from + row * count;
    const T top = largest(threads, x, count);
    const T total = sum_of_exponentials(threads, x, count, top);
    threads.once([&] {
      const int64_t target = targets[row];
      loss[row] = target == ignored || target < 0 || target >= count ? T(0) : std::log(total) - (x[target] - top);
      kept[2 * row] = top;
      kept[2 * row + 1] = total;
    });
  });
}

template <class T>
void cross_entropy_grad_rows(In out, In grad, In stats, In logits, In classes, int64_t ignored) {
  const int64_t count = logits.size(1);
  const T* from = data<T>(logits);
  const T* grads = data<T>(grad);
  const T* kept = data<T>(stats);
  const auto* targets = data<int64_t>(classes);
  T* to = data<T>(out);
  launch::rows(logits.device(), logits.size(0), count, [=] SHOAL_DEVICE(int64_t row, launch::Row threads) {
    const T* x = from + row * count;
    T* dx = to + row * count;
    const int64_t target = targets[row];
    if (target == ignored) return threads.each(count, [&](int64_t i) { dx[i] = 0; });
    const T g = grads[row];
    const T top = kept[2 * row];
    const T share = g / kept[2 * row + 1];
    threads.each(count, [&](int64_t i) { dx[i] = exp_below_one(x[i] - top) * share - (i == target ? g : T(0)); });
  });
}

}  // namespace

void Portable::softmax(In out, In x, bool log) const {
  if (x.numel() != 0) dispatch_floating(x.dtype(), [&]<class T>(T) { softmax_rows<T>(out, x, log); });
}

void Portable::softmax_grad(In out, In grad, In y, bool log) const {
  if (y.numel() != 0) dispatch_floating(y.dtype(), [&]<class T>(T) { softmax_grad_rows<T>(out, grad, y, log); });
}

void Portable::cross_entropy(In losses, In stats, In logits, In classes, int64_t ignored) const {
  dispatch_floating(logits.dtype(),
                    [&]<class T>(T) { cross_entropy_rows<T>(losses, stats, logits, classes, ignored); });
}

void Portable::cross_entropy_grad(In out, In grad, In stats, In logits, In classes, int64_t ignored) const {
  dispatch_floating(out.dtype(),
                    [&]<class T>(T) { cross_entropy_grad_rows<T>(out, grad, stats, logits, classes, ignored); });
}

}  // namespace shoal::detail::SHOAL_BACKEND
