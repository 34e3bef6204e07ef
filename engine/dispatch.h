// From a DType known at run time to a C++ type known at compile time.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>

#include "engine/bfloat16.h"
#include "engine/dtype_table.h"
#include "engine/error.h"

namespace shoal::detail {

// Calls body(T{}) for float or double. The caller has checked that the dtype is one of them.
template <class Body>
void dispatch_floating(DType dtype, Body body) {
  switch (dtype) {
    case DType::float32:
      return body(float{});
    case DType::float64:
      return body(double{});
    case DType::int64:
    case DType::uint8:
    case DType::boolean:
    case DType::bfloat16:
      throw Error(std::string("a kernel for float32 and float64 was given ") + facts_of(dtype).name +
                  ". This is a fault in shoal.");
  }
}

// The same for kernels that take BFloat16 too.
template <class Body>
void dispatch_any_floating(DType dtype, Body body) {
  dtype == DType::bfloat16 ? body(BFloat16{}) : dispatch_floating(dtype, body);
}

// Calls body(T{}) for the dtype's T.
template <class Body>
void dispatch(DType dtype, Body body) {
  switch (dtype) {
    case DType::float32:
      return body(float{});
    case DType::float64:
      return body(double{});
    case DType::int64:
      return body(std::int64_t{});
    case DType::uint8:
      return body(std::uint8_t{});
    case DType::boolean:
      return body(bool{});
    case DType::bfloat16:
      return body(BFloat16{});
  }
}

// Whether int64 or uint8 can hold the whole part of a value. NaN has none.
template <class To, class From>
bool holds(From value) {
  if constexpr (std::same_as<To, std::uint8_t>) return double(value) > -1 && double(value) < 256;
  return std::integral<From> || (double(value) >= -0x1p63 && double(value) < 0x1p63);
}

// A cast in which floats wrap into uint8 as integers do.
template <class To, class From>
SHOAL_ANYWHERE To convert(From value) {
  if constexpr (std::same_as<To, std::uint8_t>) return static_cast<To>(static_cast<std::int64_t>(value));
  return static_cast<To>(value);
}

}  // namespace shoal::detail
