// What tests assert with.
#pragma once

#include <doctest/doctest.h>

#include <cmath>
#include <functional>
#include <ostream>
#include <string>
#include <vector>

#include "shoal.h"
#include "tests/devices.h"

namespace shoal::test {

// Empty if the two have one shape and agree within `tolerance` of the larger of 1 and the expected value. NaN agrees
// with NaN. Otherwise the first difference, in words.
inline std::string difference(const Tensor& actual, const Tensor& expected, double tolerance = 1e-5) {
  std::ostringstream text;
  if (!actual.defined() || !expected.defined())
    return actual.defined() || expected.defined() ? "one is undefined" : "both are undefined";
  if (actual.shape() != expected.shape()) {
    text << "shape " << actual.shape() << ", expected " << expected.shape();
    return text.str();
  }
  const auto a = actual.to_vector<double>(), b = expected.to_vector<double>();
  for (std::size_t i = 0; i < a.size(); ++i) {
    const bool close = std::isfinite(b[i]) && std::abs(a[i] - b[i]) <= tolerance * std::max(1.0, std::abs(b[i]));
    if (close || a[i] == b[i] || (std::isnan(a[i]) && std::isnan(b[i]))) continue;
    text.precision(12);
    text << "element " << i << " is " << a[i] << ", expected " << b[i];
    break;
  }
  return text.str();
}

// The same for the gradients of two leaves, of which both may have none.
inline std::string gradient_difference(const Tensor& actual, const Tensor& expected, double tolerance = 1e-5) {
  if (!actual.grad().defined() && !expected.grad().defined()) return "";
  return difference(actual.grad(), expected.grad(), tolerance);
}

// Silences a warning while it lives.
class Allow {
 public:
  [[nodiscard]] explicit Allow(std::string warning) : warning_(std::move(warning)) { allow(warning_); }
  Allow(const Allow&) = delete;
  Allow& operator=(const Allow&) = delete;
  ~Allow() { detail::disallow(warning_); }

 private:
  std::string warning_;
};

// The text of the Error that `body` throws, at the latest when the current device is waited for.
inline std::string error_of(const std::function<void()>& body) {
  try {
    body();
    synchronize(current_device());
  } catch (const Error& error) {
    return error.what();
  }
  return "(no Error)";
}

// Empty if `text` has every one of `words`; otherwise what it lacks.
inline std::string lacking(const std::string& text, const std::vector<std::string>& words) {
  for (const std::string& word : words) {
    if (text.find(word) == std::string::npos) return std::string("no \"").append(word).append("\" in: ").append(text);
  }
  return "";
}

}  // namespace shoal::test

// CHECK_CLOSE(actual, expected[, tolerance])
#define CHECK_CLOSE(...) CHECK(::shoal::test::difference(__VA_ARGS__) == "")
// CHECK_ERROR(expression, words that the message must have...)
#define CHECK_ERROR(expression, ...) \
  CHECK(::shoal::test::lacking(::shoal::test::error_of([&] { static_cast<void>(expression); }), {__VA_ARGS__}) == "")
