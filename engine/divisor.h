// Division by a number that is known before a kernel starts. A GPU has no instruction for it, and takes some twenty for
// 32 bits and a hundred for 64. This takes three: a multiplication, an addition and a shift (Granlund and Montgomery).
#pragma once

#include <bit>
#include <cstdint>

#include "engine/dispatch.h"

namespace shoal::detail {

class Divisor {
 public:
  // From 1 to 2^31 - 1.
  explicit Divisor(std::int64_t value = 1)
      : value_(static_cast<std::int32_t>(value)),
        shift_(std::bit_width(static_cast<std::uint32_t>(value - 1))),
        multiplier_(static_cast<std::uint32_t>((((std::int64_t{1} << shift_) - value) << 32) / value + 1)) {}

  SHOAL_ANYWHERE operator std::int32_t() const { return value_; }

  // `number` is not negative.
  friend SHOAL_ANYWHERE std::int32_t operator/(std::int32_t number, const Divisor& by) {
    const auto whole = static_cast<std::uint32_t>(number);
    const auto high = static_cast<std::uint32_t>(std::uint64_t{whole} * by.multiplier_ >> 32);
    return static_cast<std::int32_t>((high + whole) >> by.shift_);
  }

 private:
  std::int32_t value_;
  std::uint32_t shift_, multiplier_;
};

}  // namespace shoal::detail
