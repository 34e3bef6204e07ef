// GroupNorm, for either order in memory: sums over each channel of each sample, a few numbers for each group from
// those, and then a pass over the elements.
#include "ops/portable/reduce.h"

namespace shoal::detail::SHOAL_BACKEND {
namespace {

// A plane is one channel of one sample, and they are numbered n * channels + c.
struct Planes {
  explicit Planes(In x)
      : device(x.device()),
        count(x.size(0) * x.size(1)),
        channels(x.size(1)),
        area(x.size(2)),
        apart(is_contiguous(x) && area > 1) {}

  Device device;
  int64_t count, channels, area;
  bool apart;  // each plane is one stretch of memory
};

// Sums load(element, plane) over each plane.
template <class Load>
void sum_planes(const Planes& planes, double* out, Load load) {
  const int64_t channels = planes.channels, area = planes.area;
  const auto store = [=] SHOAL_DEVICE(int64_t plane, double sum) { out[plane] = sum; };
  if (planes.apart) {
    return reduce_middle(
        planes.device, {planes.count, area, 1}, 0.0,
        [=] SHOAL_DEVICE(int64_t plane, int64_t j, int64_t /*i*/) { return double(load(plane * area + j, plane)); },
        Plus{}, store);
  }
  reduce_middle(
      planes.device, {planes.count / channels, area, channels}, 0.0,
      [=] SHOAL_DEVICE(int64_t n, int64_t j, int64_t c) {
        // A CPU adds two rows at once, and prefetches them well only if they belong to two far streams.
        const int64_t pixel = j / 2 + j % 2 * ((area + 1) / 2);
        return double(load((n * area + pixel) * channels + c, n * channels + c));
      },
      Plus{}, store);
}

// Calls f(element, plane) for every element.
template <class F>
void for_elements(const Planes& planes, F f) {
  const int64_t channels = planes.channels, area = planes.area;
  if (planes.apart) {
    return launch::rows(planes.device, planes.count, area, [=] SHOAL_DEVICE(int64_t plane, launch::Row threads) {
      threads.each(area, [&](int64_t j) { f(plane * area + j, plane); });
    });
  }
  launch::rows(planes.device, planes.count / channels * area, channels,
               [=] SHOAL_DEVICE(int64_t pixel, launch::Row threads) {
                 const int64_t first = pixel / area * channels;
                 threads.each(channels, [&](int64_t c) { f(pixel * channels + c, first + c); });
               });
}

template <class T>
struct GroupNorm {
  static void forward(In out, In stats, In input, In weight, In bias, int64_t groups, double eps) {
    const Planes planes(input);
    const int64_t count = planes.count, width = planes.channels / groups;
    const auto items = double(width * planes.area);
    const Tensor totals = empty({count}, DType::float64, out.device()), factors = empty({2, count}, input);
    const T *x = data<T>(input), *w = data<T>(weight), *b = data<T>(bias);
    T *y = data<T>(out), *mean = data<T>(stats), *scale = mean + count, *slope = data<T>(factors),
      *shift = slope + count;
    auto* sums = data<double>(totals);

    sum_planes(planes, sums, [=] SHOAL_DEVICE(int64_t at, int64_t /*plane*/) { return x[at]; });
    launch::each(out.device(), count / width, width, [=] SHOAL_DEVICE(int64_t group) {
      double sum = 0;
      for (int64_t c = 0; c < width; ++c) sum += sums[group * width + c];
      for (int64_t c = 0; c < width; ++c) mean[group * width + c] = T(sum / items);
    });
    sum_planes(planes, sums,
               [=] SHOAL_DEVICE(int64_t at, int64_t plane) { return (x[at] - mean[plane]) * (x[at] - mean[plane]); });
    launch::each(out.device(), count / width, width, [=] SHOAL_DEVICE(int64_t group) {
      const int64_t first = group * width, channel = group % groups * width;
      double squares = 0;
      for (int64_t c = 0; c < width; ++c) squares += sums[first + c];
      const T inverse = T(1 / std::sqrt(squares / items + eps));
      for (int64_t c = 0; c < width; ++c) {
        scale[first + c] = inverse;
        slope[first + c] = inverse * w[channel + c];
        shift[first + c] = b[channel + c];
      }
    });
    for_elements(planes, [=] SHOAL_DEVICE(int64_t at, int64_t plane) {
      y[at] = (x[at] - mean[plane]) * slope[plane] + shift[plane];
    });
  }

  static void backward(In out, In sums, In grad, In stats, In input, In weight, int64_t groups) {
    const Planes planes(input);
    const int64_t count = planes.count, width = planes.channels / groups;
    const auto items = double(width * planes.area);
    const T *x = data<T>(input), *g = data<T>(grad), *w = data<T>(weight), *mean = data<T>(stats),
            *scale = mean + count;
    double *plain = data<double>(sums), *weighted = plain + count;
    sum_planes(planes, plain, [=] SHOAL_DEVICE(int64_t at, int64_t /*plane*/) { return g[at]; });
    sum_planes(planes, weighted,
               [=] SHOAL_DEVICE(int64_t at, int64_t plane) { return g[at] * (x[at] - mean[plane]) * scale[plane]; });
    if (!out.defined()) return;

    const Tensor factors = empty({3, count}, input);
    T *dx = data<T>(out), *of_grad = data<T>(factors), *of_x = of_grad + count, *shift = of_x + count;
    launch::each(out.device(), count / width, width, [=] SHOAL_DEVICE(int64_t group) {
      const int64_t first = group * width, channel = group % groups * width;
      double sum = 0, dot = 0;
      for (int64_t c = 0; c < width; ++c) {
        sum += plain[first + c] * w[channel + c];
        dot += weighted[first + c] * w[channel + c];
      }
      const T inverse = scale[first], slope = T(dot / items) * inverse * inverse, offset = T(sum / items) * inverse;
      for (int64_t c = 0; c < width; ++c) {
        of_grad[first + c] = inverse * w[channel + c];
        of_x[first + c] = slope;
        shift[first + c] = offset;
      }
    });
    for_elements(planes, [=] SHOAL_DEVICE(int64_t at, int64_t plane) {
      dx[at] = g[at] * of_grad[plane] - (x[at] - mean[plane]) * of_x[plane] - shift[plane];
    });
  }
};

}  // namespace

void Portable::group_norm(In out, In stats, In x, In weight, In bias, int64_t groups, double eps) const {
  dispatch_floating(x.dtype(), [&]<class T>(T) { GroupNorm<T>::forward(out, stats, x, weight, bias, groups, eps); });
}

void Portable::group_norm_grad(In out, In sums, In grad, In stats, In x, In weight, int64_t groups) const {
  dispatch_floating(x.dtype(), [&]<class T>(T) { GroupNorm<T>::backward(out, sums, grad, stats, x, weight, groups); });
}

}  // namespace shoal::detail::SHOAL_BACKEND
