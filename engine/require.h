// Throwing an Error with a formatted message. Any type with a detail::text() overload formats.
#pragma once

#include <fmt/core.h>

#include <string>
#include <utility>

#include "engine/error.h"

namespace shoal {
class Shape;
class Device;
enum class DType;
}  // namespace shoal

namespace shoal::detail {

std::string text(const Shape& shape);
std::string text(const Device& device);
std::string text(DType dtype);

// Stands in for fmt::join, which in fmt 9 draws a false -Wstringop-overflow from g++ 12.
template <class Items>
std::string listed(const Items& items, const char* separator) {
  std::string joined;
  for (const auto& item : items) joined += fmt::format("{}{}", joined.empty() ? "" : separator, item);
  return joined;
}

template <class T>
struct TextFormatter {
  constexpr auto parse(fmt::format_parse_context& context) { return context.begin(); }
  auto format(const T& value, fmt::format_context& context) const {
    auto out = context.out();  // by hand: clang names fmt 9's format_to otherwise than a libfmt built by g++ does
    for (const char letter : text(value)) *out++ = letter;
    return out;
  }
};

template <class... Args>
[[noreturn, gnu::cold]] void fail(fmt::format_string<const Args&...> message, const Args&... args) {
  throw Error(fmt::format(message, args...));
}

// The arguments are evaluated either way, but only formatted on failure.
template <class... Args>
void require(bool condition, fmt::format_string<const Args&...> message, const Args&... args) {
  if (!condition) fail<Args...>(message, args...);
}

}  // namespace shoal::detail

template <>
struct fmt::formatter<shoal::Shape> : shoal::detail::TextFormatter<shoal::Shape> {};
template <>
struct fmt::formatter<shoal::Device> : shoal::detail::TextFormatter<shoal::Device> {};
template <>
struct fmt::formatter<shoal::DType> : shoal::detail::TextFormatter<shoal::DType> {};
