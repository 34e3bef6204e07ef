// LayerNorm and BatchNorm. Elements are T, and parameters, statistics and arithmetic W.
#include "ops/portable/moments.h"
#include "ops/portable/reduce.h"

namespace shoal::detail::SHOAL_BACKEND {
namespace {

Extent table_of(In x) { return {1, x.size(0), x.size(1)}; }

template <class T>
struct LayerNorm {
  using W = Wide<T>;
  using Pair = Values<W, 2>;

  static void forward(In out, In stats, In input, In weight, In bias, W eps) {
    const int64_t count = input.size(1);
    const W share = 1 / W(count), *ws = data<W>(weight), *bs = data<W>(bias);
    const T* from = data<T>(input);
    T* to = data<T>(out);
    W* kept = data<W>(stats);
    launch::rows<T>(out.device(), input.size(0), count, [=] SHOAL_DEVICE(int64_t row, launch::Row threads) {
      auto xs = threads.keep(from + row * count);
      const W first = from[row * count];  // far from zero, a plain sum would lose the mean's last digits
      const auto distance = [&](int64_t /*i*/, W x) { return x - first; };
      const W mean = first + W(threads.sum<W>(count, distance, xs)) * share;
      const auto square = [&](int64_t /*i*/, W x) { return (x - mean) * (x - mean); };
      const W scale = 1 / std::sqrt(W(threads.sum<W>(count, square, xs)) * share + eps);
      const auto normalize = [&](int64_t /*i*/, W x, W w, W b, T& y) { y = T((x - mean) * scale * w + b); };
      threads.packed(count, normalize, xs, ws, bs, to + row * count);
      threads.once([&] {
        kept[2 * row] = mean;
        kept[2 * row + 1] = scale;
      });
    });
  }

  static void input_grad(In out, In grad, In stats, In input, In weight) {
    const int64_t count = input.size(1);
    const W share = 1 / W(count), *ws = data<W>(weight), *kept = data<W>(stats);
    const T *from = data<T>(input), *grads = data<T>(grad);
    T* to = data<T>(out);
    launch::rows<T>(out.device(), input.size(0), count, [=] SHOAL_DEVICE(int64_t row, launch::Row threads) {
      auto xs = threads.keep(from + row * count), gs = threads.keep(grads + row * count);
      const W mean = kept[2 * row], scale = kept[2 * row + 1];
      const auto terms = [&](int64_t /*i*/, W x, W g, W w) { return values(g * w, g * w * (x - mean)); };
      const auto sums = threads.sum<Pair>(count, terms, xs, gs, ws);
      const W shift = W(sums[0]) * share, slope = W(sums[1]) * share * scale * scale;
      const auto gradient = [&](int64_t /*i*/, W x, W g, W w, T& dx) {
        dx = T(scale * (g * w - shift - (x - mean) * slope));
      };
      threads.packed(count, gradient, xs, gs, ws, to + row * count);
    });
  }

  static void parameter_grads(In weight_grad, In bias_grad, In grad, In stats, In input) {
    const W* kept = data<W>(stats);
    W *dw = data<W>(weight_grad), *db = data<W>(bias_grad);
    const auto terms = [=] SHOAL_DEVICE(W /*constant*/, int64_t row, W g, W x) {
      return values(g * (x - kept[2 * row]) * kept[2 * row + 1], g);
    };
    const auto finish = [=] SHOAL_DEVICE(int64_t /*table*/, int64_t column, Sums<Pair> sums) {
      dw[column] = W(sums[0]);
      db[column] = W(sums[1]);
    };
    sum_columns<Pair, T>(
        input.device(), table_of(input), [] SHOAL_DEVICE(RowRange, int64_t) { return W(0); }, terms, AsTheyAre{},
        finish, data<const T>(grad), data<const T>(input));
  }
};

// One channel's, over the rows of all peers.
struct Moments {
  SHOAL_ANYWHERE Moments(const double* parts, int64_t peers, int64_t channels, int64_t c) {
    const int64_t width = 2 * channels + 1;
    SHOAL_ROLLED
    for (const double* part = parts; part != parts + peers * width; part += width) {
      const double added = part[2 * channels];
      if (added == 0) continue;
      share = 1 / (count + added);
      const double gap = part[c] - mean, weight = added * share;
      if (count > 0) squares += gap * gap * count * weight;
      squares += part[channels + c];
      mean = count > 0 ? mean + gap * weight : part[c];
      count += added;
    }
  }

  double count = 0, mean = 0, squares = 0;
  double share = 0;  // one over the count
};

template <class T>
struct BatchNorm {
  using W = Wide<T>;

  static void forward(In out, In stats, In input, In weight, In bias, In moments, const Running& running, double eps) {
    const int64_t channels = input.size(1), peers = moments.defined() ? moments.size(0) : 0;
    const double *parts = data<double>(moments), momentum = running.momentum;
    const W *w = data<W>(weight), *b = data<W>(bias);
    W *kept = data<W>(stats), *means = data<W>(running.mean), *variances = data<W>(running.variance);
    auto* batches = data<int64_t>(running.batches);
    const auto prepare = [=] SHOAL_DEVICE(int64_t c, bool once) {
      const Moments all(parts, peers, channels, c);
      const W mean = parts ? W(all.mean) : means[c];
      const double variance = parts ? all.squares * all.share : variances[c];
      const W scale = parts && all.count == 0 ? W(0) : 1 / std::sqrt(W(variance + eps));
      if (once) {
        kept[c] = mean;
        kept[channels + c] = scale;
        if (c == 0) kept[2 * channels] = W(all.count);
        if (c == 0 && batches) ++*batches;
        if (means && all.count >= 2) {
          means[c] = W((1 - momentum) * means[c] + momentum * all.mean);
          variances[c] = W((1 - momentum) * variances[c] + momentum * all.squares / (all.count - 1));
        }
      }
      return values(mean, scale * w[c], b[c]);
    };
    launch::map_columns<Values<W, 3>>(
        out.device(), table_of(input), prepare,
        [] SHOAL_DEVICE(Values<W, 3> of, W x) { return (x - of[0]) * of[1] + of[2]; }, data<T>(out),
        data<const T>(input));
  }

  static void input_grad(In out, In grad, In stats, In input, In weight, In sums) {
    const int64_t channels = input.size(1);
    const W *mean = data<W>(stats), *scale = mean + channels, *w = data<W>(weight);
    const auto* totals = data<double>(sums);
    if (!totals) {
      return launch::map_columns<Values<W, 1>>(
          out.device(), table_of(input), [=] SHOAL_DEVICE(int64_t c, bool /*once*/) { return values(scale[c] * w[c]); },
          [] SHOAL_DEVICE(Values<W, 1> factor, W g) { return g * factor[0]; }, data<T>(out), data<const T>(grad));
    }
    const auto prepare = [=] SHOAL_DEVICE(int64_t c, bool /*once*/) {
      const W share = 1 / mean[2 * channels];
      return values(W(totals[c]) * share, mean[c], W(totals[channels + c]) * share * scale[c], scale[c] * w[c]);
    };
    launch::map_columns<Values<W, 4>>(
        out.device(), table_of(input), prepare,
        [] SHOAL_DEVICE(Values<W, 4> of, W g, W x) { return (g - of[0] - (x - of[1]) * of[2]) * of[3]; }, data<T>(out),
        data<const T>(grad), data<const T>(input));
  }
};

}  // namespace

void Portable::layer_norm(In out, In stats, In x, In weight, In bias, double eps) const {
  dispatch_any_floating(x.dtype(),
                        [&]<class T>(T) { LayerNorm<T>::forward(out, stats, x, weight, bias, Wide<T>(eps)); });
}

void Portable::layer_norm_grad(In out, In grad, In stats, In x, In weight) const {
  dispatch_any_floating(x.dtype(), [&]<class T>(T) { LayerNorm<T>::input_grad(out, grad, stats, x, weight); });
}

void Portable::layer_norm_parameter_grads(In weight_grad, In bias_grad, In grad, In stats, In x) const {
  dispatch_any_floating(x.dtype(),
                        [&]<class T>(T) { LayerNorm<T>::parameter_grads(weight_grad, bias_grad, grad, stats, x); });
}

void Portable::moments(In moments, In x) const { column_moments(moments, x, table_of(x)); }

void Portable::batch_norm(In out, In stats, In x, In weight, In bias, In moments, const Running& running,
                          double eps) const {
  dispatch_any_floating(x.dtype(),
                        [&]<class T>(T) { BatchNorm<T>::forward(out, stats, x, weight, bias, moments, running, eps); });
}

void Portable::batch_norm_sums(In sums, In weight_grad, In bias_grad, In grad, In stats, In x) const {
  gradient_sums(sums, weight_grad, bias_grad, grad, stats, x, table_of(x));
}

void Portable::batch_norm_grad(In out, In grad, In stats, In x, In weight, In sums) const {
  dispatch_any_floating(x.dtype(), [&]<class T>(T) { BatchNorm<T>::input_grad(out, grad, stats, x, weight, sums); });
}

}  // namespace shoal::detail::SHOAL_BACKEND
