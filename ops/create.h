// Making tensors: from values, constant, and random.
#pragma once

#include <concepts>
#include <cstdint>
#include <initializer_list>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "../engine/tensor.h"

namespace shoal {

// What kind of tensor to make, and where.
struct TensorOptions {
  std::optional<DType> dtype{};    // float32, unless the values or the function say otherwise
  std::optional<Device> device{};  // the current device
  bool requires_grad = false;
};

namespace detail {
Tensor from_values(const void* values, std::size_t count, DType dtype, const Shape& shape,
                   const TensorOptions& options);
}

// Copies `values`. T is float, double, std::int64_t, std::uint8_t or bool, and sets the dtype; other integers give
// int64.
template <class T>
Tensor tensor(std::span<const T> values, const Shape& shape, TensorOptions options = {}) {
  if constexpr (detail::Element<T>) {
    return detail::from_values(values.data(), values.size(), detail::dtype_of<T>, shape, options);
  } else {
    static_assert(std::integral<T>, "a tensor holds float, double, integers or bool");
    if constexpr (std::unsigned_integral<T> && sizeof(T) == sizeof(std::int64_t)) {
      for (const T value : values) {
        if (value > INT64_MAX) throw Error("tensor: int64 cannot hold the value " + std::to_string(value) + ".");
      }
    }
    const std::vector<std::int64_t> wide(values.begin(), values.end());
    return tensor(std::span(wide), shape, options);
  }
}

template <class T>
Tensor tensor(const std::vector<T>& values, const Shape& shape, TensorOptions options = {}) {
  if constexpr (std::same_as<T, bool>) {
    const std::vector<std::uint8_t> flags(values.begin(), values.end());
    return detail::from_values(flags.data(), flags.size(), DType::boolean, shape, options);
  } else {
    return tensor(std::span(values), shape, options);
  }
}

// 1-D, float32.
Tensor tensor(std::initializer_list<double> values, TensorOptions options = {});

// 1-D, int64 or boolean.
template <std::integral T>
Tensor tensor(std::initializer_list<T> values, TensorOptions options = {}) {
  if (!options.dtype) options.dtype = std::same_as<T, bool> ? DType::boolean : DType::int64;
  return tensor(std::span(values.begin(), values.size()), {static_cast<std::int64_t>(values.size())}, options);
}

// float32, unless the options say otherwise.
Tensor zeros(const Shape& shape, TensorOptions options = {});
Tensor ones(const Shape& shape, TensorOptions options = {});
// The value sets the dtype: 1 gives int64, 1.0 float32, true boolean.
Tensor full(const Shape& shape, Scalar value, TensorOptions options = {});
// With the other tensor's shape, dtype and device.
Tensor zeros_like(const Tensor& other);
Tensor ones_like(const Tensor& other);
Tensor randn_like(const Tensor& other);
// 0 to end - 1, int64.
Tensor arange(std::int64_t end, TensorOptions options = {});

// Uniform on [0, 1).
Tensor rand(const Shape& shape, TensorOptions options = {});
// Standard normal.
Tensor randn(const Shape& shape, TensorOptions options = {});
// Uniform on low to high - 1, int64.
Tensor randint(std::int64_t low, std::int64_t high, const Shape& shape, TensorOptions options = {});
// 0 to n - 1 in random order, int64.
Tensor randperm(std::int64_t n, TensorOptions options = {});
// `count` indices per row, with replacement. The rows need not sum to 1.
Tensor multinomial(const Tensor& probabilities, std::int64_t count);

// Templates, so that a program's own functions of these names win.

// Without replacement, no index comes twice in a row of the result.
template <class = void>
Tensor multinomial(const Tensor& probabilities, std::int64_t count, bool replacement);
// From `start` up to but not including `end`: int64 if all three are integers, and else float32.
template <class = void>
Tensor arange(Scalar start, Scalar end, Scalar step = 1, TensorOptions options = {});
// `steps` evenly spaced values, with both ends.
template <class = void>
Tensor linspace(double start, double end, std::int64_t steps, TensorOptions options = {});
template <class = void>
Tensor eye(std::int64_t n, TensorOptions options = {});
template <class = void>
Tensor eye(std::int64_t rows, std::int64_t columns, TensorOptions options = {});
// int64, with a new last dimension. -1 classes stands for one more than the largest index.
template <class = void>
Tensor one_hot(const Tensor& indices, Scalar classes = -1);

}  // namespace shoal
