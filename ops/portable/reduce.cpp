// Sums, variances, norms, extremes and their places.
#include "ops/portable/reduce.h"

#include <limits>

namespace shoal::detail::SHOAL_BACKEND {
namespace {

template <class T>
T highest() {
  return std::numeric_limits<T>::has_infinity ? std::numeric_limits<T>::infinity() : std::numeric_limits<T>::max();
}

template <class T>
T lowest() {
  return std::numeric_limits<T>::has_infinity ? -highest<T>() : std::numeric_limits<T>::min();
}

template <class T, class Total, class Functor>
void reduce_values(In out, In x, Extent extent, Total identity, Total divisor) {
  const T* from = data<T>(x);
  T* to = data<T>(out);
  reduce_middle(
      x.device(), extent, identity,
      [=] SHOAL_DEVICE(int64_t o, int64_t j, int64_t i) {
        return static_cast<Total>(from[(o * extent.length + j) * extent.inner + i]);
      },
      Combine<Functor>{}, [=] SHOAL_DEVICE(int64_t at, Total total) { to[at] = static_cast<T>(total / divisor); });
}

// For float32 and bfloat16.
template <class T>
void sum_floats(In out, In x, Extent extent, double divisor) {
  using Term = Values<float, 1>;
  const T* from = data<T>(x);
  const bool rounds = out.dtype() == DType::bfloat16;
  void* to = data(out);
  const double share = 1 / divisor;
  const auto finish = [=] SHOAL_DEVICE(int64_t o, int64_t i, Sums<Term> sums) {
    const int64_t at = o * extent.inner + i;
    const auto result = static_cast<float>(sums[0] * share);
    if (rounds) {
      static_cast<BFloat16*>(to)[at] = BFloat16(result);
    } else {
      static_cast<float*>(to)[at] = result;
    }
  };
  if (extent.inner == 1) {
    const auto add = [=] SHOAL_DEVICE(launch::Row threads, RowRange range) {
      const auto count = static_cast<unsigned>(range.count);  // nvcc would spill a register for the sign
      return threads.sum<Term>(
          count, [](int64_t /*i*/, float value) { return values(value); }, from + range.first);
    };
    return sum_rows<Term, T>(x.device(), extent.outer, extent.length, add, finish);
  }
  if (extent.outer * extent.inner != 0 &&
      extent.length * extent.inner < 256) {  // too small to keep a tile's threads busy
    const auto load = [=] SHOAL_DEVICE(int64_t o, int64_t j, int64_t i) {
      return double(float(from[(o * extent.length + j) * extent.inner + i]));
    };
    return reduce_chunks(x.device(), extent, 1, 0.0, load, Plus{},
                         [=] SHOAL_DEVICE(int64_t at, double total) { finish(0, at, values(total)); });
  }
  sum_columns<Term, T>(
      x.device(), extent, [] SHOAL_DEVICE(RowRange, int64_t) { return 0.0F; },
      [] SHOAL_DEVICE(float /*constant*/, int64_t /*row*/, float value) { return values(value); }, AsTheyAre{}, finish,
      from);
}

// In double, and from each column's first element, so that rounding the mean loses nothing. Each square is scaled
// before it is added, so that only a result that is too large overflows.
template <class T>
void reduce_variance(In out, In x, Extent extent, double divisor) {
  const Tensor means = empty(out.shape(), DType::float64, x.device());
  const T* from = data<T>(x);
  auto* mean = data<double>(means);
  T* to = data<T>(out);
  const auto count = static_cast<double>(extent.length);
  const double share = 1 / count, correction = count / divisor;
  const auto shifted = [=] SHOAL_DEVICE(int64_t o, int64_t j, int64_t i) {
    const T* column = from + o * extent.length * extent.inner + i;
    return double(column[j * extent.inner]) - double(column[0]);
  };
  reduce_middle(x.device(), extent, 0.0, shifted, Plus{},
                [=] SHOAL_DEVICE(int64_t at, double total) { mean[at] = total / count; });
  reduce_middle(
      x.device(), extent, 0.0,
      [=] SHOAL_DEVICE(int64_t o, int64_t j, int64_t i) {
        const double deviation = shifted(o, j, i) - mean[o * extent.inner + i];
        return deviation * (deviation * share);
      },
      Plus{}, [=] SHOAL_DEVICE(int64_t at, double total) { to[at] = static_cast<T>(total * correction); });
}

template <class T>
void reduce_norm(In out, In x, Extent extent) {
  const T* from = data<T>(x);
  T* to = data<T>(out);
  reduce_middle(
      x.device(), extent, 0.0,
      [=] SHOAL_DEVICE(int64_t o, int64_t j, int64_t i) {
        const double value = from[(o * extent.length + j) * extent.inner + i];
        return value * value;
      },
      Plus{}, [=] SHOAL_DEVICE(int64_t at, double total) { to[at] = static_cast<T>(std::sqrt(total)); });
}

// The first place that holds the extreme, or NaN. Two plain passes vectorize; one with pairs does not.
template <class T>
void find_extreme(In out, In x, In extremes, Extent extent) {
  const T *from = data<T>(x), *top = data<T>(extremes);
  auto* to = data<int64_t>(out);
  reduce_middle(
      x.device(), extent, extent.length,
      [=] SHOAL_DEVICE(int64_t o, int64_t j, int64_t i) {
        const T value = from[(o * extent.length + j) * extent.inner + i];
        const bool chosen = value == top[o * extent.inner + i];
        return chosen || value != value ? j : extent.length;
      },
      Combine<functor::Minimum>{}, [=] SHOAL_DEVICE(int64_t at, int64_t place) { to[at] = place; });
}

}  // namespace

void Portable::reduce(Reducer reducer, In out, In x, Extent extent, double divisor) const {
  if (reducer == Reducer::variance)
    return dispatch_floating(x.dtype(), [&]<class T>(T) { reduce_variance<T>(out, x, extent, divisor); });
  if (reducer == Reducer::norm)
    return dispatch_floating(x.dtype(), [&]<class T>(T) { reduce_norm<T>(out, x, extent); });
  if (x.dtype() == DType::bfloat16) return sum_floats<BFloat16>(out, x, extent, divisor);
  if (x.dtype() == DType::float32 && reducer == Reducer::sum) return sum_floats<float>(out, x, extent, divisor);
  if (size_of(x.dtype()) == 1) {
    if (reducer == Reducer::max) return reduce_values<std::uint8_t, int, functor::Maximum>(out, x, extent, 0, 1);
    return reduce_values<std::uint8_t, int, functor::Minimum>(out, x, extent, x.dtype() == DType::boolean ? 1 : 255, 1);
  }
  dispatch_wide(x.dtype(), [&]<class T>(T) {
    if (reducer == Reducer::max) return reduce_values<T, T, functor::Maximum>(out, x, extent, lowest<T>(), 1);
    if (reducer == Reducer::min) return reduce_values<T, T, functor::Minimum>(out, x, extent, highest<T>(), 1);
    if constexpr (!std::same_as<T, float>)
      reduce_values<T, T, functor::Add>(out, x, extent, 0, static_cast<T>(divisor));
  });
}

void Portable::arg_extreme(Reducer reducer, In out, In x, Extent extent) const {
  const Tensor extremes = empty(out.shape(), x);
  reduce(reducer, extremes, x, extent, 1);
  dispatch_wide(x.dtype(), [&]<class T>(T) { find_extreme<T>(out, x, extremes, extent); });
}

}  // namespace shoal::detail::SHOAL_BACKEND
