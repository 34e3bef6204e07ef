// Every kernel, written once against a device's launchers. These files are compiled for the CPU, and again by nvcc for
// the plug-in, each time in that back end's namespace. A back end overrides only what a library does better.
//
// nvcc's rules: a SHOAL_DEVICE lambda captures by value, and stands in a named function, never in a generic lambda.
#pragma once

#include "engine/tensor_impl.h"
#include "ops/kernels.h"

#ifndef SHOAL_LAUNCHERS
#define SHOAL_LAUNCHERS "ops/cpu/launch.h"
#endif
#include SHOAL_LAUNCHERS

namespace shoal::detail::SHOAL_BACKEND {

using In = Kernels::In;
using std::int64_t;

class Portable : public Kernels {
 public:
#define SHOAL_OVERRIDE(signature) void signature const override;
  SHOAL_KERNELS(SHOAL_OVERRIDE)
#undef SHOAL_OVERRIDE
};

// Ways to combine two values in a reduction.
template <class Functor>
struct Combine {
  template <class T>
  SHOAL_ANYWHERE T operator()(T a, T b) const {
    return Functor{}.value(a, b);
  }
};
using Plus = Combine<functor::Add>;

SHOAL_ANYWHERE inline int64_t lesser(int64_t a, int64_t b) { return a < b ? a : b; }
SHOAL_ANYWHERE inline int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

// For kernels that only move elements: calls body(T{}) with one T for each width.
template <class Body>
void dispatch_width(DType dtype, Body body) {
  if (size_of(dtype) == 4) return body(float{});
  if (size_of(dtype) == 8) return body(int64_t{});
  if (size_of(dtype) == 2) return body(std::uint16_t{});
  body(std::uint8_t{});
}

// Calls body(T{}) for float, double or int64.
template <class Body>
void dispatch_wide(DType dtype, Body body) {
  if (dtype == DType::int64) return body(int64_t{});
  dispatch_floating(dtype, body);
}

}  // namespace shoal::detail::SHOAL_BACKEND
