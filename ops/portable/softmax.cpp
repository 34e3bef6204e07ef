// softmax, log_softmax and cross-entropy, a row at a time. x is a T and the softmax a Y; arithmetic is in W.
#include "ops/portable/softmax.h"

#include "ops/portable/reduce.h"

namespace shoal::detail::SHOAL_BACKEND {
namespace {

template <class T, class Y>
struct Softmax {
  using W = Wide<T>;

  static void forward(In out, In input) {
    const int64_t count = input.size(-1);
    const T* x = data<T>(input);
    Y* y = data<Y>(out);
    launch::rows<T>(out.device(), out.numel() / count, count, [=] SHOAL_DEVICE(int64_t row, launch::Row threads) {
      softmax_row(threads, y + row * count, x + row * count, count, W(1), W(NAN));
    });
  }

  static void log_forward(In out, In input) {
    const int64_t count = input.size(-1);
    const T* from = data<T>(input);
    Y* to = data<Y>(out);
    launch::rows<T>(out.device(), out.numel() / count, count, [=] SHOAL_DEVICE(int64_t row, launch::Row threads) {
      auto x = threads.keep(from + row * count);
      const Exponentials<W> all = exponentials(threads, x, count, W(1));
      const W term = std::log(all.total);
      threads.packed(
          count, [&](int64_t /*i*/, W value, Y& y) { y = Y(value - all.top - term); }, x, to + row * count);
    });
  }

  template <bool log>
  static void backward(In out, In grad, In output) {
    const int64_t count = output.size(-1);
    const Y *grads = data<Y>(grad), *outputs = data<Y>(output);
    T* to = data<T>(out);
    launch::rows<Y>(out.device(), out.numel() / count, count, [=] SHOAL_DEVICE(int64_t row, launch::Row threads) {
      auto gs = threads.keep(grads + row * count), ys = threads.keep(outputs + row * count);
      const W total = W(threads.sum<W>(
          count, [](int64_t /*i*/, W g, W y) { return log ? g : g * y; }, gs, ys));
      const auto gradient = [&](int64_t /*i*/, W g, W y, T& dx) {
        dx = T(log ? g - exp_below_one(y) * total : y * (g - total));
      };
      threads.packed(count, gradient, gs, ys, to + row * count);
    });
  }
};

template <class T>
struct CrossEntropy {
  using W = Wide<T>;

  static void forward(In losses, In stats, In logits, In classes, int64_t ignored) {
    const int64_t count = logits.size(1);
    const T* from = data<T>(logits);
    const auto* targets = data<int64_t>(classes);
    W *loss = data<W>(losses), *kept = data<W>(stats);
    launch::rows<T>(logits.device(), logits.size(0), count, [=] SHOAL_DEVICE(int64_t row, launch::Row threads) {
      auto x = threads.keep(from + row * count);
      const Exponentials<W> all = exponentials(threads, x, count, W(1));
      threads.once([&] {
        const int64_t target = targets[row];
        const bool counts = target != ignored && target >= 0 && target < count;
        loss[row] = counts ? std::log(all.total) - (W(from[row * count + target]) - all.top) : W(0);
        kept[2 * row] = all.top;
        kept[2 * row + 1] = all.total;
      });
    });
  }

  static void total(In out, In count, In losses, In classes, int64_t ignored) {
    using Terms = Values<W, 2>;
    const W* from = data<W>(losses);
    const auto* targets = data<int64_t>(classes);
    W* to = data<W>(out);
    auto* items = data<int64_t>(count);
    const auto add = [=] SHOAL_DEVICE(launch::Row threads, RowRange range) {
      const auto term = [&](int64_t /*i*/, W loss, int64_t target) {
        return values(loss, target == ignored ? W(0) : W(1));
      };
      return threads.sum<Terms>(range.count, term, from + range.first, targets + range.first);
    };
    sum_rows<Terms, W>(out.device(), 1, losses.numel(), add, [=] SHOAL_DEVICE(int64_t, int64_t, Sums<Terms> sums) {
      *to = W(items ? sums[0] / sums[1] : sums[0]);
      if (items) *items = static_cast<int64_t>(sums[1]);
    });
  }

  static void backward(In out, In grad, In items, In stats, In logits, In classes, int64_t ignored) {
    const int64_t count = logits.size(1), step = grad.numel() == 1 ? 0 : 1;
    const T* from = data<T>(logits);
    const W *grads = data<W>(grad), *kept = data<W>(stats);
    const auto *targets = data<int64_t>(classes), *divisor = data<int64_t>(items);
    T* to = data<T>(out);
    launch::rows<T>(logits.device(), logits.size(0), count, [=] SHOAL_DEVICE(int64_t row, launch::Row threads) {
      const T* x = from + row * count;
      T* dx = to + row * count;
      const int64_t target = targets[row];
      if (target == ignored) {
        return threads.packed(
            count, [](int64_t /*i*/, T& zero) { zero = T(0); }, dx);
      }
      const W g = divisor ? grads[row * step] / W(*divisor) : grads[row * step];
      const W top = kept[2 * row], share = g / kept[2 * row + 1];
      threads.packed(
          count, [&](int64_t /*i*/, W value, T& result) { result = T(exp_below_one(value - top) * share); }, x, dx);
      threads.sync();
      threads.once([&] {
        if (target >= 0 && target < count) dx[target] = T(exp_below_one(W(x[target]) - top) * share - g);
      });
    });
  }
};

// Calls body(Softmax<T, Y>{}).
template <class Body>
void dispatch_softmax(In x, In y, Body body) {
  if (x.numel() == 0) return;
  if (x.dtype() != y.dtype()) return body(Softmax<BFloat16, float>{});
  dispatch_any_floating(x.dtype(), [&]<class T>(T) { body(Softmax<T, T>{}); });
}

}  // namespace

void Portable::softmax(In y, In x, bool log) const {
  dispatch_softmax(x, y, [&]<class Of>(Of) { log ? Of::log_forward(y, x) : Of::forward(y, x); });
}

void Portable::softmax_grad(In out, In grad, In y, bool log) const {
  dispatch_softmax(out, y, [&]<class Of>(Of) {
    log ? Of::template backward<true>(out, grad, y) : Of::template backward<false>(out, grad, y);
  });
}

void Portable::cross_entropy(In losses, In stats, In logits, In classes, int64_t ignored) const {
  dispatch_any_floating(logits.dtype(),
                        [&]<class T>(T) { CrossEntropy<T>::forward(losses, stats, logits, classes, ignored); });
}

void Portable::total_loss(In total, In count, In losses, In classes, int64_t ignored) const {
  dispatch_floating(total.dtype(), [&]<class T>(T) { CrossEntropy<T>::total(total, count, losses, classes, ignored); });
}

void Portable::cross_entropy_grad(In out, In grad, In count, In stats, In logits, In classes, int64_t ignored) const {
  dispatch_any_floating(
      out.dtype(), [&]<class T>(T) { CrossEntropy<T>::backward(out, grad, count, stats, logits, classes, ignored); });
}

}  // namespace shoal::detail::SHOAL_BACKEND
