// Pooling, one element at a time. Gradients gather from the windows that cover an element, so they need no atomics.
#include "ops/portable/image.h"

namespace shoal::detail::SHOAL_BACKEND {
namespace {

template <class T, class Place>
void max_pool(In out, In places, In input, Window window) {
  const Image source(input), target(out);
  const T* from = data<T>(input);
  T* to = data<T>(out);
  auto* chosen = data<Place>(places);
  launch::each(out.device(), out.numel(), 4 * window.height * window.width, [=] SHOAL_DEVICE(int64_t i) {
    const Pixel p = target.pixel(i);
    T best = 0;
    int64_t best_place = -1;
    for_inputs(window, source, p.y, p.x, [&](int64_t place, int64_t y, int64_t x) {
      const T value = from[source.at(p.n, y, x, p.c)];
      if (best_place >= 0 && !(value > best) && value == value) return;
      best = value;
      best_place = place;
    });
    to[i] = best;
    if (chosen) chosen[i] = Place(best_place);
  });
}

// With no places, the gradient of an average.
template <class T, class Place>
void pool_grad(In out, In grad, In places, Window window) {
  const Image source(grad), target(out);
  const T* from = data<T>(grad);
  const auto* chosen = data<Place>(places);
  T* to = data<T>(out);
  launch::each(out.device(), out.numel(), 4 * window.height * window.width, [=] SHOAL_DEVICE(int64_t i) {
    const Pixel p = target.pixel(i);
    T sum = 0;
    for_outputs(window, source, p.y, p.x, [&](int64_t place, int64_t y, int64_t x) {
      const int64_t at = source.at(p.n, y, x, p.c);
      if (!chosen || chosen[at] == place) sum += from[at];
    });
    to[i] = chosen ? sum : sum / T(window.height * window.width);
  });
}

template <class T>
void avg_pool(In out, In input, Window window) {
  const Image source(input), target(out);
  const T* from = data<T>(input);
  T* to = data<T>(out);
  launch::each(out.device(), out.numel(), 4 * window.height * window.width, [=] SHOAL_DEVICE(int64_t i) {
    const Pixel p = target.pixel(i);
    T sum = 0;
    for_inputs(window, source, p.y, p.x,
               [&](int64_t, int64_t y, int64_t x) { sum += from[source.at(p.n, y, x, p.c)]; });
    to[i] = sum / T(window.height * window.width);
  });
}

template <class Body>
void dispatch_places(In values, In places, Body body) {
  dispatch_floating(values.dtype(), [&](auto value) {
    places.defined() && places.dtype() == DType::int64 ? body(value, int64_t{}) : body(value, std::uint8_t{});
  });
}

}  // namespace

void Portable::max_pool2d(In out, In places, In x, const Window& window) const {
  dispatch_places(out, places, [&]<class T, class Place>(T, Place) { max_pool<T, Place>(out, places, x, window); });
}

void Portable::max_pool2d_grad(In out, In grad, In places, const Window& window) const {
  dispatch_places(out, places, [&]<class T, class Place>(T, Place) { pool_grad<T, Place>(out, grad, places, window); });
}

void Portable::avg_pool2d(In out, In x, const Window& window) const {
  dispatch_floating(out.dtype(), [&]<class T>(T) { avg_pool<T>(out, x, window); });
}

void Portable::avg_pool2d_grad(In out, In grad, const Window& window) const {
  dispatch_floating(out.dtype(), [&]<class T>(T) { pool_grad<T, std::uint8_t>(out, grad, {}, window); });
}

}  // namespace shoal::detail::SHOAL_BACKEND
