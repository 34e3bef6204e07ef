// Arrays as files store them, to tensors and back. IDX, npy and safetensors differ only in their headers.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "data/input.h"
#include "engine/tensor.h"

namespace shoal::detail {

// One stored number. The kinds are NumPy's letters, and one more for bfloat16.
struct StoredType {
  enum Kind : char { boolean = 'b', signed_integer = 'i', unsigned_integer = 'u', floating = 'f', bfloat = 'B' };
  Kind kind;
  std::size_t size;  // bytes
  bool operator==(const StoredType&) const = default;
};
StoredType stored_type(DType dtype);

// What a header says of an array. Nothing in it is trusted.
struct StoredArray {
  StoredType type;
  std::vector<std::int64_t> sizes;
  std::endian order = std::endian::little;
  bool column_major = false;

  // An Error if the sizes are negative, too many or too large to be counted.
  std::size_t bytes() const;
  // An Error unless a tensor can be made of such numbers, and they take `available` bytes.
  void require_bytes(std::size_t available) const;
  // All that is left in `values`, as a row-major tensor on the current device: integers but uint8 widen to int64, and
  // 16-bit floats to float32. The header is checked against what can be left before anything is allocated.
  // Without `widen`, bfloat16 stays as it is.
  Tensor decode(Reader& values, bool widen = true) const;
};

// Appends the values as `dtype`, row-major and little-endian.
void write_values(const Tensor& tensor, DType dtype, AtomicFile& file);

// The entries that `keys` names, or all if it is empty.
template <class Entry>
std::map<std::string, Entry> chosen(std::map<std::string, Entry> entries, const std::vector<std::string>& keys) {
  if (keys.empty()) return entries;
  std::map<std::string, Entry> result;
  for (const std::string& key : keys) {
    if (const auto found = entries.find(key); found != entries.end()) {
      result.insert(*found);
      continue;
    }
    std::string some;
    for (auto entry = entries.begin(); entry != entries.end() && some.size() < 150; ++entry) {
      some += (some.empty() ? ", among them " : ", ") + excerpt(entry->first);
    }
    fail("there is no key {}. It has {}{}.", excerpt(key), entries.size(), some);
  }
  return result;
}

// The number whose bytes start at `bytes`, which need no alignment.
template <class T>
T read_number(const char* bytes, std::endian order = std::endian::little) {
  std::array<char, sizeof(T)> copy{};
  std::copy_n(bytes, sizeof(T), copy.begin());
  if (order != std::endian::native) std::ranges::reverse(copy);
  return std::bit_cast<T>(copy);
}

}  // namespace shoal::detail
