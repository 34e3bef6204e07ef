// A few numbers that travel together through a launcher: sums that are made in one pass, or a column's constants.
#pragma once

#include "engine/packs.h"

namespace shoal::detail {

template <class T, int count>
struct Values {
  using Value = T;
  static constexpr int size = count;

  SHOAL_ANYWHERE T& operator[](int i) { return at[i]; }
  SHOAL_ANYWHERE T operator[](int i) const { return at[i]; }
  SHOAL_ANYWHERE friend Values operator+(Values a, Values b) {
    SHOAL_UNROLLED
    for (int i = 0; i < count; ++i) a.at[i] = a.at[i] + b.at[i];
    return a;
  }

  T at[count];
};

template <class T, class... Rest>
SHOAL_ANYWHERE Values<T, 1 + sizeof...(Rest)> values(T first, Rest... rest) {
  return {{first, rest...}};
}

template <class T>
SHOAL_ANYWHERE auto as_values(T given) {
  if constexpr (std::is_arithmetic_v<T>) {
    return values(given);
  } else {
    return given;
  }
}

template <class T, int count>
SHOAL_ANYWHERE Values<double, count> in_double(Values<T, count> given) {
  Values<double, count> result;
  SHOAL_UNROLLED
  for (int i = 0; i < count; ++i) result[i] = given[i];
  return result;
}

}  // namespace shoal::detail
