// Pooling. An item of work is some channels of one pixel. Gradients gather from the windows that cover the pixel, so
// they need no atomics.
#include <algorithm>

#include "engine/divisor.h"
#include "ops/portable/portable.h"

namespace shoal::detail::SHOAL_BACKEND {
namespace {

// The windows over an NHWC image, for items of `n` channels. Whole packs go with indices of 32 bits; single channels
// serve any shape and size.
template <int n>
struct Pooling {
  using Index = std::conditional_t<n == 1, int64_t, int>;
  using Size = std::conditional_t<n == 1, int64_t, Divisor>;

  struct Range {
    Index first, end;
  };

  struct Axis {
    Axis(int64_t inputs, int64_t outputs, int64_t window, int64_t step, int64_t padding)
        : input(inputs), output(outputs), stride(step), size(Index(window)), pad(Index(padding)) {}

    // Where input `in` lies in the window of output `out`.
    SHOAL_ANYWHERE Index place(Index in, Index out) const { return in + pad - out * stride; }
    SHOAL_ANYWHERE Range inputs_of(Index out) const {
      const Index start = out * stride - pad, limit = input;
      return {start < 0 ? 0 : start, start + size < limit ? start + size : limit};
    }
    SHOAL_ANYWHERE Range outputs_over(Index in) const {
      const Index end = (in + pad) / stride + 1, limit = output;
      return {in + pad < size ? 0 : (in + pad - size) / stride + 1, end < limit ? end : limit};
    }

    Size input, output, stride;
    Index size, pad;
  };

  Pooling(In input, In output, const Window& w)
      : items_per_pixel(input.size(1) / n),
        down(input.size(2), output.size(2), w.height, w.stride_y, w.pad_y),
        across(input.size(3), output.size(3), w.width, w.stride_x, w.pad_x) {}

  // Calls f(offset, place) for each input in the window of an output's item. `place` counts row by row.
  template <class F>
  SHOAL_ANYWHERE void for_inputs(Index item, F f) const {
    const Position at = locate(item, down.output, across.output);
    for_pixels(at, down.inputs_of(at.y), across.inputs_of(at.x), down.input, across.input,
               [&](Index offset, Index y, Index x) { f(offset, place(y, x, at.y, at.x)); });
  }

  // The reverse: f(offset, place) for each output whose window covers an input's item.
  template <class F>
  SHOAL_ANYWHERE void for_outputs(Index item, F f) const {
    const Position at = locate(item, down.input, across.input);
    for_pixels(at, down.outputs_over(at.y), across.outputs_over(at.x), down.output, across.output,
               [&](Index offset, Index y, Index x) { f(offset, place(at.y, at.x, y, x)); });
  }

  Size items_per_pixel;
  Axis down, across;

 private:
  struct Position {
    Index image, y, x, item;
  };

  SHOAL_ANYWHERE Position locate(Index item, Size height, Size width) const {
    const Index pixel = item / items_per_pixel, line = pixel / width, image = line / height;
    return {image, line - image * height, pixel - line * width, item - pixel * items_per_pixel};
  }

  SHOAL_ANYWHERE Index place(Index in_y, Index in_x, Index out_y, Index out_x) const {
    return down.place(in_y, out_y) * across.size + across.place(in_x, out_x);
  }

  template <class F>
  SHOAL_ANYWHERE void for_pixels(Position at, Range lines, Range columns, Index height, Index width, F f) const {
    SHOAL_ROLLED
    for (Index y = lines.first; y < lines.end; ++y) {
      for (Index x = columns.first; x < columns.end; ++x)
        f((((at.image * height + y) * width + x) * items_per_pixel + at.item) * n, y, x);
    }
  }
};

// The results, over `divisor`.
template <class T, int n>
SHOAL_ANYWHERE void store_rounded(T* to, Elements<Wide<T>, n> sums, Wide<T> divisor) {
  Elements<T, n> results;
  SHOAL_UNROLLED
  for (int c = 0; c < n; ++c) results[c] = T(sums[c] / divisor);
  results.store(to);
}

template <class T, int n, class Place>
void max_pool(In out, In places, In input, const Window& window) {
  using Index = typename Pooling<n>::Index;
  const Pooling<n> pooling(input, out, window);
  const T* from = data<T>(input);
  T* to = data<T>(out);
  auto* chosen = data<Place>(places);
  launch::each(out.device(), out.numel() / n, 4 * window.height * window.width, [=] SHOAL_DEVICE(int64_t item) {
    Elements<Wide<T>, n> best{};
    Elements<Index, n> best_place{};
    bool is_first = true;
    pooling.for_inputs(Index(item), [&](Index offset, Index place) {
      const auto values = Elements<T, n>::load(from + offset);
      SHOAL_UNROLLED
      for (int c = 0; c < n; ++c) {
        const Wide<T> value = values[c];
        const bool better = is_first || value > best[c] || value != value;
        best[c] = better ? value : best[c];
        best_place[c] = better ? place : best_place[c];
      }
      is_first = false;
    });
    store_rounded(to + item * n, best, 1);
    if (!chosen) return;
    Elements<Place, n> narrow;
    SHOAL_UNROLLED
    for (int c = 0; c < n; ++c) narrow[c] = Place(best_place[c]);
    narrow.store(chosen + item * n);
  });
}

template <class T, int n>
void avg_pool(In out, In input, const Window& window) {
  using Index = typename Pooling<n>::Index;
  const Pooling<n> pooling(input, out, window);
  const T* from = data<T>(input);
  T* to = data<T>(out);
  const auto area = Wide<T>(window.height * window.width);
  launch::each(out.device(), out.numel() / n, 4 * window.height * window.width, [=] SHOAL_DEVICE(int64_t item) {
    Elements<Wide<T>, n> sums{};
    pooling.for_inputs(Index(item), [&](Index offset, Index /*place*/) {
      const auto values = Elements<T, n>::load(from + offset);
      SHOAL_UNROLLED
      for (int c = 0; c < n; ++c) sums[c] += values[c];
    });
    store_rounded(to + item * n, sums, area);
  });
}

// With no places, the gradient of an average.
template <class T, int n, class Place>
void pool_grad(In out, In grad, In places, const Window& window) {
  using Index = typename Pooling<n>::Index;
  const Pooling<n> pooling(out, grad, window);
  const T* from = data<T>(grad);
  const auto* chosen = data<Place>(places);
  T* to = data<T>(out);
  const auto area = Wide<T>(window.height * window.width);
  launch::each(out.device(), out.numel() / n, 4 * window.height * window.width, [=] SHOAL_DEVICE(int64_t item) {
    Elements<Wide<T>, n> sums{};
    pooling.for_outputs(Index(item), [&](Index offset, Index place) {
      const auto values = Elements<T, n>::load(from + offset);
      const auto best_place = chosen ? Elements<Place, n>::load(chosen + offset) : Elements<Place, n>{};
      SHOAL_UNROLLED
      for (int c = 0; c < n; ++c) sums[c] += !chosen || best_place[c] == place ? Wide<T>(values[c]) : 0;
    });
    chosen ? store_rounded(to + item * n, sums, 1) : store_rounded(to + item * n, sums, area);
  });
}

// Calls body(T{}, the channels of an item, Place{}).
template <class Body>
void dispatch_pooling(In input, In output, In places, const Window& window, Body body) {
  dispatch_any_floating(input.dtype(), [&]<class T>(T value) {
    constexpr std::integral_constant<int, 1> one;
    if (places.defined() && places.dtype() == DType::int64) return body(value, one, int64_t{});
    constexpr int64_t most = 1 << 29;  // so that a sum of three fits 32 bits
    const bool small = std::max(input.numel(), output.numel()) <= INT32_MAX &&
                       std::max({input.size(2), input.size(3), window.height * window.width}) < most;
    const bool aligned = suits_packs(data(input)) && suits_packs(data(output)) && suits_packs(data(places));
    if (!small || !aligned || input.size(1) % per_pack<T> != 0) return body(value, one, std::uint8_t{});
    body(value, std::integral_constant<int, per_pack<T>>{}, std::uint8_t{});
  });
}

}  // namespace

void Portable::max_pool2d(In out, In places, In x, const Window& window) const {
  dispatch_pooling(x, out, places, window, [&]<class T, class N, class Place>(T, N, Place) {
    max_pool<T, N::value, Place>(out, places, x, window);
  });
}

void Portable::max_pool2d_grad(In out, In grad, In places, const Window& window) const {
  dispatch_pooling(out, grad, places, window, [&]<class T, class N, class Place>(T, N, Place) {
    pool_grad<T, N::value, Place>(out, grad, places, window);
  });
}

void Portable::avg_pool2d(In out, In x, const Window& window) const {
  dispatch_pooling(x, out, {}, window, [&]<class T, class N>(T, N, auto) { avg_pool<T, N::value>(out, x, window); });
}

void Portable::avg_pool2d_grad(In out, In grad, const Window& window) const {
  Portable::max_pool2d_grad(out, grad, {}, window);
}

}  // namespace shoal::detail::SHOAL_BACKEND
