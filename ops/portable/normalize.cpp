// LayerNorm and BatchNorm. Deviations are taken from the mean in a second pass: a sum of squares loses the digits.
#include "ops/portable/reduce.h"

namespace shoal::detail::SHOAL_BACKEND {
namespace {

template <class T>
struct LayerNorm {
  static void forward(In out, In stats, In input, In weight, In bias, double eps) {
    const int64_t count = input.size(1);
    const T *from = data<T>(input), *w = data<T>(weight), *b = data<T>(bias);
    T *to = data<T>(out), *kept = data<T>(stats);
    launch::rows(out.device(), input.size(0), count, [=] SHOAL_DEVICE(int64_t row, launch::Row threads) {
      const T* x = from + row * count;
      const T mean = T(threads.reduce(
                           count, 0.0, [&](int64_t i) { return double(x[i]); }, Plus{}) /
                       double(count));
      const double squares = threads.reduce(
          count, 0.0, [&](int64_t i) { return double((x[i] - mean) * (x[i] - mean)); }, Plus{});
      const T scale = T(1 / std::sqrt(squares / double(count) + eps));
      threads.each(count, [&](int64_t i) { to[row * count + i] = (x[i] - mean) * scale * w[i] + b[i]; });
      threads.once([&] {
        kept[2 * row] = mean;
        kept[2 * row + 1] = scale;
      });
    });
  }

  static void input_grad(In out, In grad, In stats, In input, In weight) {
    const int64_t count = input.size(1);
    const T *from = data<T>(input), *grads = data<T>(grad), *w = data<T>(weight), *kept = data<T>(stats);
    T* to = data<T>(out);
    launch::rows(out.device(), input.size(0), count, [=] SHOAL_DEVICE(int64_t row, launch::Row threads) {
      const T *x = from + row * count, *g = grads + row * count;
      const T mean = kept[2 * row], scale = kept[2 * row + 1];
      const T shift = T(threads.reduce(
                            count, 0.0, [&](int64_t i) { return double(g[i] * w[i]); }, Plus{}) /
                        double(count));
      const double dot = threads.reduce(
          count, 0.0, [&](int64_t i) { return double(g[i] * w[i] * (x[i] - mean)); }, Plus{});
      const T slope = T(dot / double(count)) * scale * scale;
      threads.each(count,
                   [&](int64_t i) { to[row * count + i] = scale * (g[i] * w[i] - shift - (x[i] - mean) * slope); });
    });
  }

  static void weight_grad(In out, In grad, In stats, In input) {
    const int64_t count = input.size(1);
    const T *x = data<T>(input), *g = data<T>(grad), *kept = data<T>(stats);
    sum_columns(out.device(), data<T>(out), input.size(0), count, 1, [=] SHOAL_DEVICE(int64_t row, int64_t i) {
      return g[row * count + i] * (x[row * count + i] - kept[2 * row]) * kept[2 * row + 1];
    });
  }
};

template <class T>
struct BatchNorm {
  static void moments(In out, In input) {
    const int64_t rows = input.size(0), channels = input.size(1);
    const T* x = data<T>(input);
    auto* mean = data<double>(out);
    sum_columns(out.device(), mean, rows, channels, rows == 0 ? 1 : double(rows),
                [=] SHOAL_DEVICE(int64_t row, int64_t c) { return x[row * channels + c]; });
    sum_columns(out.device(), mean + channels, rows, channels, 1, [=] SHOAL_DEVICE(int64_t row, int64_t c) {
      const double deviation = x[row * channels + c] - mean[c];
      return deviation * deviation;
    });
    launch::each(out.device(), 1, 1, [=] SHOAL_DEVICE(int64_t) { mean[2 * channels] = double(rows); });
  }

  static void join(In out, In running_mean, In running_var, In moments, double momentum, double eps) {
    const int64_t peers = moments.size(0), width = moments.size(1), channels = width / 2;
    const auto* parts = data<double>(moments);
    T *stats = data<T>(out), *means = data<T>(running_mean), *variances = data<T>(running_var);
    launch::each(out.device(), channels, 8 * peers, [=] SHOAL_DEVICE(int64_t c) {
      double count = 0, mean = 0, squares = 0;
      for (const double* part = parts; part != parts + peers * width; part += width) {
        const double part_count = part[2 * channels];
        if (part_count == 0) continue;
        const double gap = part[c] - mean, share = part_count / (count + part_count);
        squares += part[channels + c] + gap * gap * count * share;
        mean += gap * share;
        count += part_count;
      }
      stats[c] = T(mean);
      stats[channels + c] = count == 0 ? T(0) : T(1 / std::sqrt(squares / count + eps));
      if (c == 0) stats[2 * channels] = T(count);
      if (!means || count < 2) return;
      means[c] = T((1 - momentum) * means[c] + momentum * mean);
      variances[c] = T((1 - momentum) * variances[c] + momentum * squares / (count - 1));
    });
  }

  static void forward(In out, In stats, In input, In weight, In bias) {
    const int64_t channels = input.size(1);
    const T *x = data<T>(input), *mean = data<T>(stats), *scale = mean + channels, *w = data<T>(weight),
            *b = data<T>(bias);
    T* y = data<T>(out);
    launch::rows(out.device(), input.size(0), channels, [=] SHOAL_DEVICE(int64_t row, launch::Row threads) {
      const int64_t at = row * channels;
      threads.each(channels, [&](int64_t c) { y[at + c] = (x[at + c] - mean[c]) * scale[c] * w[c] + b[c]; });
    });
  }

  static void sums(In out, In grad, In stats, In input) {
    const int64_t rows = input.size(0), channels = input.size(1);
    const T *x = data<T>(input), *g = data<T>(grad), *mean = data<T>(stats), *scale = mean + channels;
    auto* to = data<double>(out);
    sum_columns(out.device(), to, rows, channels, 1,
                [=] SHOAL_DEVICE(int64_t row, int64_t c) { return g[row * channels + c]; });
    sum_columns(out.device(), to + channels, rows, channels, 1, [=] SHOAL_DEVICE(int64_t row, int64_t c) {
      return g[row * channels + c] * (x[row * channels + c] - mean[c]) * scale[c];
    });
    launch::each(out.device(), 1, 1, [=] SHOAL_DEVICE(int64_t) { to[2 * channels] = 0; });
  }

  static void input_grad(In out, In grad, In stats, In input, In weight, In sums) {
    const int64_t channels = input.size(1);
    const T *x = data<T>(input), *g = data<T>(grad), *mean = data<T>(stats), *scale = mean + channels,
            *w = data<T>(weight);
    const auto* totals = data<double>(sums);
    const Tensor averages = empty({2 * channels}, input);
    T *average = data<T>(averages), *dx = data<T>(out);
    launch::each(out.device(), 2 * channels, 1,
                 [=] SHOAL_DEVICE(int64_t c) { average[c] = totals ? T(totals[c] / mean[2 * channels]) : T(0); });
    launch::rows(out.device(), input.size(0), channels, [=] SHOAL_DEVICE(int64_t row, launch::Row threads) {
      const int64_t at = row * channels;
      if (!totals) return threads.each(channels, [&](int64_t c) { dx[at + c] = g[at + c] * scale[c] * w[c]; });
      threads.each(channels, [&](int64_t c) {
        const T normalized = (x[at + c] - mean[c]) * scale[c];
        dx[at + c] = (g[at + c] - average[c] - normalized * average[channels + c]) * scale[c] * w[c];
      });
    });
  }
};

}  // namespace

void Portable::layer_norm(In out, In stats, In x, In weight, In bias, double eps) const {
  dispatch_floating(x.dtype(), [&]<class T>(T) { LayerNorm<T>::forward(out, stats, x, weight, bias, eps); });
}

void Portable::layer_norm_grad(In out, In grad, In stats, In x, In weight) const {
  dispatch_floating(x.dtype(), [&]<class T>(T) { LayerNorm<T>::input_grad(out, grad, stats, x, weight); });
}

void Portable::layer_norm_weight_grad(In out, In grad, In stats, In x) const {
  dispatch_floating(x.dtype(), [&]<class T>(T) { LayerNorm<T>::weight_grad(out, grad, stats, x); });
}

void Portable::moments(In moments, In x) const {
  dispatch_floating(x.dtype(), [&]<class T>(T) { BatchNorm<T>::moments(moments, x); });
}

void Portable::join_moments(In stats, In running_mean, In running_var, In moments, double momentum, double eps) const {
  dispatch_floating(stats.dtype(),
                    [&]<class T>(T) { BatchNorm<T>::join(stats, running_mean, running_var, moments, momentum, eps); });
}

void Portable::batch_norm(In out, In stats, In x, In weight, In bias) const {
  dispatch_floating(x.dtype(), [&]<class T>(T) { BatchNorm<T>::forward(out, stats, x, weight, bias); });
}

void Portable::batch_norm_sums(In sums, In grad, In stats, In x) const {
  dispatch_floating(x.dtype(), [&]<class T>(T) { BatchNorm<T>::sums(sums, grad, stats, x); });
}

void Portable::batch_norm_grad(In out, In grad, In stats, In x, In weight, In sums) const {
  dispatch_floating(x.dtype(), [&]<class T>(T) { BatchNorm<T>::input_grad(out, grad, stats, x, weight, sums); });
}

}  // namespace shoal::detail::SHOAL_BACKEND
