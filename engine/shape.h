// The sizes of a tensor, held inline so that no op allocates for them.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <iosfwd>
#include <vector>

namespace shoal {

// A tensor's sizes, or a list of dimensions: at most 8 entries.
class Shape {
 public:
  static constexpr std::size_t max_size = 8;

  Shape() = default;
  Shape(std::initializer_list<std::int64_t> entries) {
    for (const std::int64_t entry : entries) push_back(entry);
  }
  Shape(const std::vector<std::int64_t>& entries) {
    for (const std::int64_t entry : entries) push_back(entry);
  }

  std::size_t size() const { return size_; }
  // -1 is the last.
  std::int64_t operator[](std::int64_t index) const { return entries_[position(index)]; }
  const std::int64_t* begin() const { return entries_.data(); }
  const std::int64_t* end() const { return entries_.data() + size_; }
  bool operator==(const Shape& other) const { return size_ == other.size_ && entries_ == other.entries_; }

  // Replaces one entry.
  void set(std::int64_t index, std::int64_t entry) { entries_[position(index)] = entry; }
  // Appends an entry.
  void push_back(std::int64_t entry) {
    if (size_ == max_size) too_long();
    entries_[size_++] = entry;
  }

 private:
  std::size_t position(std::int64_t index) const {
    const auto at = static_cast<std::size_t>(index < 0 ? index + static_cast<std::int64_t>(size_) : index);
    if (at >= size_) out_of_range(index);
    return at;
  }
  [[noreturn]] void too_long() const;
  [[noreturn]] void out_of_range(std::int64_t index) const;

  std::array<std::int64_t, max_size> entries_{};  // zero beyond size_
  std::size_t size_ = 0;
};
std::ostream& operator<<(std::ostream& stream, const Shape& shape);

}  // namespace shoal
