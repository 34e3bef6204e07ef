// Plain values and strings as bytes, in the host's byte order. A string is a 64-bit length and its bytes.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <type_traits>

#include "engine/require.h"

namespace shoal::detail {

// No value in the store comes near this size; a greater length is garbage.
inline constexpr std::uint64_t max_string_bytes = 8 << 20;

template <class... Values>
std::string pack(const Values&... values) {
  const auto size_of_value = []<class T>(const T& value) {
    if constexpr (std::is_convertible_v<T, std::string_view>) {
      return sizeof(std::uint64_t) + std::string_view(value).size();
    } else {
      return sizeof value;
    }
  };
  std::string bytes;
  bytes.reserve((size_of_value(values) + ...));
  const auto append = [&]<class T>(const T& value) {
    if constexpr (std::is_convertible_v<T, std::string_view>) {
      const std::string_view text = value;
      const std::uint64_t length = text.size();
      bytes.append(reinterpret_cast<const char*>(&length), sizeof length).append(text);
    } else {
      static_assert(std::is_arithmetic_v<T> || std::is_enum_v<T>);
      bytes.append(reinterpret_cast<const char*>(&value), sizeof value);
    }
  };
  (append(values), ...);
  return bytes;
}

// Reads what pack() wrote. Past the end it gives zeros and is no longer complete(), so a stream's
// reader can parse a whole message and only then ask whether all of it had arrived.
class Unpacker {
 public:
  explicit Unpacker(std::string_view bytes) : rest_(bytes) {}

  template <class T>
  T read() {
    T value{};
    take(sizeof value).copy(reinterpret_cast<char*>(&value), sizeof value);
    return value;
  }
  std::string_view string(std::uint64_t limit = max_string_bytes) {
    const auto length = read<std::uint64_t>();
    require(length <= limit, "a message holds a string of {} bytes, and the limit is {}", length, limit);
    return take(length);
  }
  bool complete() const { return complete_; }
  std::string_view rest() const { return rest_; }

 private:
  std::string_view take(std::size_t count) {
    complete_ = complete_ && count <= rest_.size();
    if (!complete_) return {};
    const std::string_view bytes = rest_.substr(0, count);
    rest_.remove_prefix(count);
    return bytes;
  }

  std::string_view rest_;
  bool complete_ = true;
};

}  // namespace shoal::detail
