// Element types, and numbers that remember which kind they are.
#pragma once

#include <concepts>
#include <cstdint>
#include <iosfwd>
#include <type_traits>

namespace shoal {

// The type of a tensor's elements.
enum class DType { float32, float64, int64, uint8, boolean, bfloat16 };
std::ostream& operator<<(std::ostream& stream, DType dtype);

namespace detail {

template <class T>
concept Element = std::same_as<T, float> || std::same_as<T, double> || std::same_as<T, std::int64_t> ||
    std::same_as<T, std::uint8_t> || std::same_as<T, bool>;

// The dtype that holds every value of T.
template <class T>
constexpr DType dtype_of = std::same_as<T, bool>           ? DType::boolean
                           : std::same_as<T, std::uint8_t> ? DType::uint8
                           : std::integral<T>              ? DType::int64
                           : std::same_as<T, float>        ? DType::float32
                                                           : DType::float64;

}  // namespace detail

// A number that remembers whether it was an integer: ids + 1 stays int64, ids + 1.0 is float32.
struct Scalar {
  template <class T>
  requires std::is_arithmetic_v<T> Scalar(T value) : real_(static_cast<double>(value)) {
    if constexpr (std::integral<T>) {
      if constexpr (std::unsigned_integral<T> && sizeof(T) == 8) {
        if (value > INT64_MAX) return;  // stays a real number
      }
      integer_ = static_cast<std::int64_t>(value);
      dtype_ = std::same_as<T, bool> ? DType::boolean : DType::int64;
    }
  }

  // boolean, int64 or float64.
  DType dtype() const { return dtype_; }
  // The value, converted.
  template <class T>
  T as() const {
    return dtype_ == DType::float64 ? static_cast<T>(real_) : static_cast<T>(integer_);
  }

 private:
  double real_;
  std::int64_t integer_ = 0;
  DType dtype_ = DType::float64;
};

}  // namespace shoal
