// The arithmetic of Winograd's convolution. With the input's patch d and the 3 x 3 filter g, a square tile of the
// output is A'[(G g G') * (B' d B)]A, where * is element-wise. A tile of 2 x 2 then takes 16 multiplications instead of
// 36, and one of 4 x 4 takes 36 instead of 144. The matrices come from evaluating polynomials at a few points.
#pragma once

#include <array>

#include "engine/cpu/lanes.h"

namespace shoal::detail::cpu::winograd {

template <std::size_t n>
using Line = std::array<Floats, n>;

// B', G and A', then the transposes of the last two for the weight's gradient.
template <std::int64_t side>
struct Matrices;

// At 0, 1, -1 and infinity. It is as accurate as the direct sum.
template <>
struct Matrices<2> {
  static Line<4> spread_input(Line<4> d) { return {d[0] - d[2], d[1] + d[2], d[2] - d[1], d[1] - d[3]}; }
  static Line<4> spread_filter(Line<3> g) { return {g[0], (g[0] + g[2] + g[1]) / 2, (g[0] + g[2] - g[1]) / 2, g[2]}; }
  static Line<2> fold_output(Line<4> m) { return {m[0] + m[1] + m[2], m[1] - m[2] - m[3]}; }
  static Line<4> spread_output(Line<2> y) { return {y[0], y[0] + y[1], y[0] - y[1], -y[1]}; }
  static Line<3> fold_filter(Line<4> u) {
    return {u[0] + (u[1] + u[2]) / 2, (u[1] - u[2]) / 2, (u[1] + u[2]) / 2 + u[3]};
  }
};

// At 0, a, -a, b, -b and infinity. With these two, rounding errors are two or three times the direct sum's.
template <>
struct Matrices<4> {
  static constexpr float a = 0.625F, b = 1.5F, aa = a * a, bb = b * b;
  // One over the product of a point's distances to the others.
  static constexpr float at_0 = 1 / (aa * bb), at_a = 1 / (2 * aa * (aa - bb)), at_b = 1 / (2 * bb * (bb - aa));

  static Line<6> spread_input(Line<6> d) {
    return evaluated(aa * bb * d[0] - (aa + bb) * d[2] + d[4], d[4] - bb * d[2], d[3] - bb * d[1], d[4] - aa * d[2],
                     d[3] - aa * d[1], aa * bb * d[1] - (aa + bb) * d[3] + d[5]);
  }
  static Line<6> spread_filter(Line<3> g) {
    return evaluated(at_0 * g[0], at_a * (g[0] + aa * g[2]), at_a * g[1], at_b * (g[0] + bb * g[2]), at_b * g[1], g[2]);
  }
  static Line<4> fold_output(Line<6> m) {
    const Floats even_a = m[1] + m[2], odd_a = m[1] - m[2], even_b = m[3] + m[4], odd_b = m[3] - m[4];
    return {m[0] + even_a + even_b, a * odd_a + b * odd_b, aa * even_a + bb * even_b,
            m[5] + aa * a * odd_a + bb * b * odd_b};
  }
  static Line<6> spread_output(Line<4> y) {
    return evaluated(y[0], y[0] + aa * y[2], y[1] + aa * y[3], y[0] + bb * y[2], y[1] + bb * y[3], y[3]);
  }
  static Line<3> fold_filter(Line<6> u) {
    const Floats even_a = at_a * (u[1] + u[2]), even_b = at_b * (u[3] + u[4]);
    return {at_0 * u[0] + even_a + even_b, at_a * a * (u[1] - u[2]) + at_b * b * (u[3] - u[4]),
            u[5] + aa * even_a + bb * even_b};
  }

 private:
  // The values at the six points, from the terms of even and of odd degree.
  static Line<6> evaluated(Floats first, Floats even_a, Floats odd_a, Floats even_b, Floats odd_b, Floats last) {
    return {first, even_a + a * odd_a, even_a - a * odd_a, even_b + b * odd_b, even_b - b * odd_b, last};
  }
};

template <class To, class From>
From argument_of(To (*map)(From));

// Applies `map` along both sides of the square that get(i, j) gives, and calls put(i, j, value) on the result. A filter
// of 2 x 2 is one of 3 x 3 that ends in zeros, and needs no point at infinity: so the sides may be one less than map's.
template <std::size_t from, std::size_t to, auto map, class Get, class Put>
void transform(Get get, Put put) {
  using Given = decltype(argument_of(map));
  std::array<Given, to> half{};
#pragma GCC unroll 6
  for (std::size_t j = 0; j < from; ++j) {
    Given column{};
#pragma GCC unroll 6
    for (std::size_t i = 0; i < from; ++i) column[i] = get(i, j);
    const auto mapped = map(column);
#pragma GCC unroll 6
    for (std::size_t i = 0; i < to; ++i) half[i][j] = mapped[i];
  }
#pragma GCC unroll 6
  for (std::size_t i = 0; i < to; ++i) {
    const auto mapped = map(half[i]);
#pragma GCC unroll 6
    for (std::size_t j = 0; j < to; ++j) put(i, j, mapped[j]);
  }
}

}  // namespace shoal::detail::cpu::winograd
