// Random tensors. An element depends only on the generator, its position and the tensor's size.
#include "ops/portable/portable.h"

namespace shoal::detail::SHOAL_BACKEND {
namespace {

SHOAL_DEVICE inline std::uint64_t join_words(std::uint32_t high, std::uint32_t low) {
  return std::uint64_t{high} << 32 | low;
}

// In [0, 1).
SHOAL_DEVICE inline float unit(std::uint32_t word) { return float(std::int32_t(word >> 8)) * 0x1p-24F; }
SHOAL_DEVICE inline double unit(std::uint32_t high, std::uint32_t low) {
  return double(join_words(high, low) >> 11) * 0x1p-53;
}

// Turns two uniform numbers into two of the distribution.
template <Distribution distribution, class T>
SHOAL_DEVICE void shape_pair(T& u, T& v, T a, T b) {
  if constexpr (distribution == Distribution::normal) {
    const T radius = b * std::sqrt(-2 * std::log(1 - u)), angle = T(6.283185307179586) * v;
    u = a + radius * std::sin(angle + T(1.5707963267948966));  // a cosine would pair into a scalar sincos
    v = a + radius * std::sin(angle);
  } else if constexpr (distribution == Distribution::bernoulli) {
    u = u < a ? b : T(0);
    v = v < a ? b : T(0);
  } else {
    u = a + (b - a) * u;
    v = a + (b - a) * v;
  }
}

// A block gives four floats or two doubles, which go a quarter or a half of the tensor apart so that stores vectorize.
template <Distribution distribution, class T>
void draw(In out, Generator generator, T a, T b) {
  const int64_t count = out.numel(), blocks = ceil_div(count, 16 / sizeof(T));
  T* to = data<T>(out);
  launch::each(out.device(), blocks, 32, [=] SHOAL_DEVICE(int64_t i) {
    const RandomBlock block = philox(generator.key, generator.offset + std::uint64_t(i));
    const auto store = [&](int64_t part, T u, T v) {
      shape_pair<distribution>(u, v, a, b);
      if (i + part * blocks < count) to[i + part * blocks] = u;
      if (i + (part + 1) * blocks < count) to[i + (part + 1) * blocks] = v;
    };
    if (sizeof(T) == 8) return store(0, T(unit(block.a, block.b)), T(unit(block.c, block.d)));
    store(0, unit(block.a), unit(block.b));
    store(2, unit(block.c), unit(block.d));
  });
}

}  // namespace

void Portable::random(In out, Generator generator, Distribution distribution, double a, double b) const {
  dispatch_floating(out.dtype(), [&]<class T>(T) {
    if (distribution == Distribution::normal) return draw<Distribution::normal>(out, generator, T(a), T(b));
    if (distribution == Distribution::bernoulli) return draw<Distribution::bernoulli>(out, generator, T(a), T(b));
    draw<Distribution::uniform>(out, generator, T(a), T(b));
  });
}

void Portable::random_integers(In out, Generator generator, int64_t low, int64_t high) const {
  const std::uint64_t range = std::uint64_t(high) - std::uint64_t(low);
  auto* to = data<int64_t>(out);
  launch::each(out.device(), out.numel(), 32, [=] SHOAL_DEVICE(int64_t i) {
    const RandomBlock block = philox(generator.key, generator.offset + std::uint64_t(i));
    to[i] = int64_t(std::uint64_t(low) + join_words(block.a, block.b) % range);
  });
}

void Portable::multinomial(In out, In weights, Generator generator) const {
  const int64_t choices = weights.size(1), count = out.size(1);
  auto* sums = data<double>(weights);
  auto* to = data<int64_t>(out);
  launch::each(out.device(), weights.size(0), choices, [=] SHOAL_DEVICE(int64_t row) {
    double total = 0;
    for (double* weight = sums + row * choices; weight != sums + (row + 1) * choices; ++weight) {
      total = *weight < 0 ? NAN : total + *weight;
      *weight = total;
    }
  });
  launch::each(out.device(), out.numel(), 64, [=] SHOAL_DEVICE(int64_t i) {
    const double* running = sums + i / count * choices;
    const double total = running[choices - 1];
    const RandomBlock block = philox(generator.key, generator.offset + std::uint64_t(i));
    const double point = unit(block.a, block.b) * total;
    int64_t low = 0;
    for (int64_t high = choices - 1; low < high;) {
      const int64_t middle = (low + high) / 2;
      running[middle] > point ? high = middle : low = middle + 1;
    }
    to[i] = total > 0 && total < INFINITY ? low : -1;
  });
}

}  // namespace shoal::detail::SHOAL_BACKEND
