// Arrays as files store them, to tensors and back. IDX, npy and safetensors differ only in their headers.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <string_view>
#include <vector>

#include "data/file.h"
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

// What a header says of a row-major array. Nothing in it is trusted.
struct StoredArray {
  StoredType type;
  std::vector<std::int64_t> sizes;
  std::endian order = std::endian::little;

  // An Error if the sizes are negative, too many or too large to be counted.
  std::size_t bytes() const;
  // A tensor on the current device: integers but uint8 widen to int64, and 16-bit floats to float32.
  // `data` is checked against the header before anything is allocated.
  Tensor decode(std::string_view data) const;
};

// Appends the values, row-major and little-endian.
void write_values(const Tensor& tensor, AtomicFile& file);

// The number whose bytes start at `bytes`, which need no alignment.
template <class T>
T read_number(const char* bytes, std::endian order = std::endian::little) {
  std::array<char, sizeof(T)> copy{};
  std::copy_n(bytes, sizeof(T), copy.begin());
  if (order != std::endian::native) std::ranges::reverse(copy);
  return std::bit_cast<T>(copy);
}

}  // namespace shoal::detail
