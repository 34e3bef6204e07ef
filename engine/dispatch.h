// From a DType known at run time to a C++ type known at compile time.
#pragma once

#include <cstddef>
#include <cstdint>

#include "engine/dtype.h"

// Marks a function that both the host and a GPU kernel call.
#ifdef __CUDACC__
#define SHOAL_ANYWHERE __host__ __device__
#else
#define SHOAL_ANYWHERE
#endif

namespace shoal::detail {

constexpr bool is_floating(DType dtype) { return dtype == DType::float32 || dtype == DType::float64; }

constexpr std::size_t size_of(DType dtype) {
  return dtype == DType::float32 ? 4 : dtype == DType::float64 || dtype == DType::int64 ? 8 : 1;
}

// Calls body(T{}) for float or double. The caller has checked that the dtype is one of them.
template <class Body>
void dispatch_floating(DType dtype, Body body) {
  if (dtype == DType::float32) return body(float{});
  body(double{});
}

// Calls body(T{}) for the dtype's T.
template <class Body>
void dispatch(DType dtype, Body body) {
  if (is_floating(dtype)) return dispatch_floating(dtype, body);
  if (dtype == DType::int64) return body(std::int64_t{});
  if (dtype == DType::uint8) return body(std::uint8_t{});
  body(bool{});
}

// A cast in which floats wrap into uint8 as integers do.
template <class To, class From>
SHOAL_ANYWHERE To convert(From value) {
  if constexpr (std::same_as<To, std::uint8_t>) return static_cast<To>(static_cast<std::int64_t>(value));
  return static_cast<To>(value);
}

}  // namespace shoal::detail
