// GroupNorm, for either order in memory: sums over each plane, a few numbers for each group from those, and then a
// pass over the elements. A plane is one channel of one sample, and they are numbered n * channels + c.
#include "ops/portable/moments.h"
#include "ops/portable/reduce.h"

namespace shoal::detail::SHOAL_BACKEND {
namespace {

// The extent whose columns are x's planes.
Extent planes_of(In x) {
  if (is_contiguous(x) && x.size(2) > 1) return {x.size(0) * x.size(1), x.size(2), 1};
  return {x.size(0), x.size(2), x.size(1)};
}

template <class T>
struct GroupNorm {
  using W = Wide<T>;
  using Forward = Values<W, 3>;   // a plane's mean, slope and shift
  using Backward = Values<W, 4>;  // its mean, the factors of grad and of x, and the shift

  static void forward(In out, In stats, In input, In weight, In bias, int64_t groups, double eps) {
    const Extent planes = planes_of(input);
    const int64_t count = planes.outer * planes.inner, area = planes.length, width = input.size(1) / groups;
    const Tensor moments = empty({2 * count + 1}, DType::float64, out.device()), room = empty({count, 3}, stats);
    const double *means = data<double>(moments), *squares = means + count;
    const W *w = data<W>(weight), *b = data<W>(bias);
    W* kept = data<W>(stats);
    auto* factors = data<Forward>(room);
    column_moments(moments, input, planes);
    launch::each(out.device(), count / width, 4 * width, [=] SHOAL_DEVICE(int64_t group) {
      const int64_t first = group * width, channel = group % groups * width;
      double mean = 0, within = 0, between = 0;
      for (int64_t c = 0; c < width; ++c) mean += means[first + c];
      mean /= double(width);
      for (int64_t c = 0; c < width; ++c) {
        within += squares[first + c];
        between += (means[first + c] - mean) * (means[first + c] - mean);
      }
      const W scale = W(1 / std::sqrt((within / double(area) + between) / double(width) + eps));
      for (int64_t c = 0; c < width; ++c) {
        kept[first + c] = W(mean);
        kept[count + first + c] = scale;
        factors[first + c] = values(W(mean), scale * w[channel + c], b[channel + c]);
      }
    });

    const T* xs = data<T>(input);
    T* ys = data<T>(out);
    const auto normalize = [] SHOAL_DEVICE(Forward of, W x) { return (x - of[0]) * of[1] + of[2]; };
    if (planes.inner != 1) {
      const auto of_plane = [=] SHOAL_DEVICE(int64_t plane, bool /*once*/) { return factors[plane]; };
      return launch::map_columns<Forward>(out.device(), planes, of_plane, normalize, ys, xs);
    }
    launch::rows<T>(out.device(), count, area, [=] SHOAL_DEVICE(int64_t plane, launch::Row threads) {
      const Forward of = factors[plane];
      const auto element = [&](int64_t /*i*/, W x, T& y) { y = T(normalize(of, x)); };
      threads.packed(area, element, xs + plane * area, ys + plane * area);
    });
  }

  static void backward(In out, In sums, In grad, In stats, In input, In weight, int64_t groups) {
    const Extent planes = planes_of(input);
    gradient_sums(sums, {}, {}, grad, stats, input, planes);
    if (!out.defined()) return;

    const int64_t count = planes.outer * planes.inner, area = planes.length, width = input.size(1) / groups;
    const Tensor room = empty({count, 4}, stats);
    const double *plain = data<double>(sums), *weighted = plain + count, share = 1 / double(width * area);
    const W *w = data<W>(weight), *kept = data<W>(stats);
    auto* factors = data<Backward>(room);
    launch::each(out.device(), count / width, 4 * width, [=] SHOAL_DEVICE(int64_t group) {
      const int64_t first = group * width, channel = group % groups * width;
      double sum = 0, dot = 0;
      for (int64_t c = 0; c < width; ++c) {
        sum += plain[first + c] * w[channel + c];
        dot += weighted[first + c] * w[channel + c];
      }
      const W scale = kept[count + first], slope = W(dot * share) * scale * scale, shift = W(sum * share) * scale;
      for (int64_t c = 0; c < width; ++c)
        factors[first + c] = values(kept[first], scale * w[channel + c], slope, shift);
    });

    const T *grads = data<T>(grad), *xs = data<T>(input);
    T* to = data<T>(out);
    const auto gradient = [] SHOAL_DEVICE(Backward of, W g, W x) { return g * of[1] - (x - of[0]) * of[2] - of[3]; };
    if (planes.inner != 1) {
      const auto of_plane = [=] SHOAL_DEVICE(int64_t plane, bool /*once*/) { return factors[plane]; };
      return launch::map_columns<Backward>(out.device(), planes, of_plane, gradient, to, grads, xs);
    }
    launch::rows<T>(out.device(), count, area, [=] SHOAL_DEVICE(int64_t plane, launch::Row threads) {
      const Backward of = factors[plane];
      const auto element = [&](int64_t /*i*/, W g, W x, T& dx) { dx = T(gradient(of, g, x)); };
      threads.packed(area, element, grads + plane * area, xs + plane * area, to + plane * area);
    });
  }
};

}  // namespace

void Portable::group_norm(In out, In stats, In x, In weight, In bias, int64_t groups, double eps) const {
  dispatch_any_floating(x.dtype(),
                        [&]<class T>(T) { GroupNorm<T>::forward(out, stats, x, weight, bias, groups, eps); });
}

void Portable::group_norm_grad(In out, In sums, In grad, In stats, In x, In weight, int64_t groups) const {
  dispatch_any_floating(x.dtype(),
                        [&]<class T>(T) { GroupNorm<T>::backward(out, sums, grad, stats, x, weight, groups); });
}

}  // namespace shoal::detail::SHOAL_BACKEND
