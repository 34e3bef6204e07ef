// Random tensors. An element depends only on the generator, its position and the tensor's size.
#include "ops/portable/portable.h"

namespace shoal::detail::SHOAL_BACKEND {
namespace {

// In [0, 1).
SHOAL_DEVICE inline float unit(std::uint32_t word) { return float(std::int32_t(word >> 8)) * 0x1p-24F; }
SHOAL_DEVICE inline double unit(std::uint32_t high, std::uint32_t low) {
  // The top 53 bits, in two parts because only conversions of 32-bit integers vectorize.
  return double(std::int32_t(high >> 1)) * 0x1p-31 + double(std::int32_t((high & 1) << 21 | low >> 11)) * 0x1p-53;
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

template <class T>
struct Values {
  T a, b, c, d;
};

// Fills `out` with the first two or all four of fill(block)'s values, block after block. A block's
// values go far apart, and the few that are left over get blocks of their own, so that the main loop vectorizes.
template <int per_block, class T, class Fill>
void for_blocks(In out, Generator generator, Fill fill) {
  const int64_t blocks = out.numel() / per_block, rest = blocks * per_block;
  T* to = data<T>(out);
  launch::each(out.device(), blocks, 32, [=] SHOAL_DEVICE(int64_t i) {
    const Values<T> values = fill(philox(generator.key, generator.offset + std::uint64_t(i)));
    to[i] = values.a;
    to[i + blocks] = values.b;
    if (per_block == 2) return;
    to[i + 2 * blocks] = values.c;
    to[i + 3 * blocks] = values.d;
  });
  launch::each(out.device(), out.numel() - rest, 32, [=] SHOAL_DEVICE(int64_t i) {
    to[rest + i] = fill(philox(generator.key, generator.offset + std::uint64_t(blocks + i))).a;
  });
}

template <Distribution distribution, class T>
void draw(In out, Generator generator, T a, T b) {
  for_blocks<16 / sizeof(T), T>(out, generator, [=] SHOAL_DEVICE(RandomBlock block) {
    Values<T> values{unit(block.a), unit(block.b), unit(block.c), unit(block.d)};
    if (sizeof(T) == 8) values = {T(unit(block.a, block.b)), T(unit(block.c, block.d)), 0, 0};
    shape_pair<distribution>(values.a, values.b, a, b);
    if (sizeof(T) == 4) shape_pair<distribution>(values.c, values.d, a, b);
    return values;
  });
}

// The high half of the 128-bit product of two words and `range`: evenly spread below `range`, with no division.
SHOAL_DEVICE inline std::uint64_t below(std::uint64_t range, std::uint64_t high, std::uint64_t low) {
  const std::uint64_t mask = 0xFFFFFFFF, middle = high * (range & mask) + (low * (range & mask) >> 32);
  return high * (range >> 32) + (middle >> 32) + ((low * (range >> 32) + (middle & mask)) >> 32);
}

// Two numbers from two words: what the first product leaves below its high half is still evenly spread. For a range of
// at most 2^16, no pair is likelier than another by more than 2^-32 of its chance.
SHOAL_DEVICE inline void two_below(std::uint32_t range, std::uint32_t high, std::uint32_t low, int64_t& a, int64_t& b) {
  const std::uint64_t lower = std::uint64_t{low} * range, upper = std::uint64_t{high} * range + (lower >> 32);
  a += int64_t(upper >> 32);
  b += int64_t((std::uint64_t{std::uint32_t(upper)} * range + (std::uint64_t{std::uint32_t(lower)} * range >> 32)) >>
               32);
}

// Keeps a row's running sum only at the end of each stretch, since writing them all takes longer than the rest.
template <class T>
void choose(In out, In weights, Generator generator) {
  constexpr int64_t stretch = 16;
  const int64_t choices = weights.size(1), count = out.size(1), stretches = ceil_div(choices, stretch);
  const Tensor scratch = empty({weights.size(0), stretches}, DType::float64, out.device());
  const T* from = data<T>(weights);
  auto* sums = data<double>(scratch);
  auto* to = data<int64_t>(out);
  launch::each(out.device(), weights.size(0), choices, [=] SHOAL_DEVICE(int64_t row) {
    const T* weight = from + row * choices;
    double total = 0;
    for (int64_t s = 0; s < stretches; ++s) {
      double part = 0;  // apart from the total, so that the additions of several stretches overlap
      T least = 0;
      for (int64_t k = s * stretch; k < lesser((s + 1) * stretch, choices); ++k) {
        part += weight[k];
        least = weight[k] < least ? weight[k] : least;
      }
      total += least < 0 ? NAN : part;
      sums[row * stretches + s] = total;
    }
  });
  launch::each(out.device(), out.numel(), 64, [=] SHOAL_DEVICE(int64_t i) {
    const double* running = sums + i / count * stretches;
    const double total = running[stretches - 1];
    const RandomBlock block = philox(generator.key, generator.offset + std::uint64_t(i));
    const double point = unit(block.a, block.b) * total;
    int64_t low = 0;
    for (int64_t high = stretches - 1; low < high;) {
      const int64_t middle = (low + high) / 2;
      running[middle] > point ? high = middle : low = middle + 1;
    }
    const T* weight = from + i / count * choices;
    int64_t k = low * stretch;
    const double before = low == 0 ? 0 : running[low - 1];
    for (double part = weight[k]; before + part <= point && k + 1 < choices;) part += weight[++k];
    to[i] = total > 0 && total < INFINITY ? k : -1;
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
  if (range <= 1 << 16) {
    return for_blocks<4, int64_t>(out, generator, [=] SHOAL_DEVICE(RandomBlock block) {
      Values<int64_t> values{low, low, low, low};
      two_below(std::uint32_t(range), block.a, block.b, values.a, values.b);
      two_below(std::uint32_t(range), block.c, block.d, values.c, values.d);
      return values;
    });
  }
  for_blocks<2, int64_t>(out, generator, [=] SHOAL_DEVICE(RandomBlock block) {
    const auto first = std::uint64_t(low);
    return Values<int64_t>{int64_t(first + below(range, block.a, block.b)),
                           int64_t(first + below(range, block.c, block.d)), 0, 0};
  });
}

void Portable::multinomial(In out, In weights, Generator generator) const {
  dispatch_floating(weights.dtype(), [&]<class T>(T) { choose<T>(out, weights, generator); });
}

}  // namespace shoal::detail::SHOAL_BACKEND
