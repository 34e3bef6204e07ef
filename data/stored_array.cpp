// Converts the numbers of a file to one of the five dtypes, and writes a tensor's numbers out.
#include "data/stored_array.h"

#include <cmath>
#include <limits>
#include <memory>
#include <span>
#include <utility>

#include "engine/dtype_table.h"
#include "ops/create.h"

namespace shoal::detail {
namespace {

static_assert(std::endian::native == std::endian::little, "write_values would have to swap bytes");

float from_bfloat16(std::uint16_t bits) { return std::bit_cast<float>(std::uint32_t{bits} << 16U); }

float from_float16(std::uint16_t bits) {
  // In a float's fields, the exponent is 127 - 15 too small. The product also normalizes subnormals.
  const std::uint32_t fields = (bits & 0x7FFFU) << 13U;
  const bool finite = (bits & 0x7C00U) != 0x7C00U;
  const float magnitude = finite ? std::bit_cast<float>(fields) * 0x1p112F : std::bit_cast<float>(fields | 0x7F800000U);
  return (bits & 0x8000U) != 0 ? -magnitude : magnitude;
}

std::int64_t from_uint64(std::uint64_t value) {
  require(std::in_range<std::int64_t>(value), "the value {} does not fit int64. Save the array as float64.", value);
  return static_cast<std::int64_t>(value);
}

// Not a std::vector, which would pack bools.
template <class T>
auto buffer(std::size_t count) {
  return std::make_unique_for_overwrite<T[]>(count);
}

template <class Stored, class T, auto convert = [](Stored value) { return static_cast<T>(value); }>
Tensor decode_as(const StoredArray& array, std::string_view data) {
  const std::size_t count = data.size() / sizeof(Stored);
  const auto values = buffer<T>(count);
  for (std::size_t i = 0; i < count; ++i) {
    values[i] = convert(read_number<Stored>(&data[i * sizeof(Stored)], array.order));
  }
  return tensor(std::span<const T>(values.get(), count), array.sizes);
}

template <class T>
void write_as(const Tensor& tensor, AtomicFile& file) {
  const auto count = static_cast<std::size_t>(tensor.numel());
  const auto values = buffer<T>(count);
  tensor.copy_to(std::span<T>(values.get(), count));
  file.write({reinterpret_cast<const char*>(values.get()), count * sizeof(T)});
}

struct Codec {
  StoredType type;
  Tensor (*decode)(const StoredArray&, std::string_view);
};
constexpr std::array codecs{
    Codec{{StoredType::boolean, 1}, decode_as<std::uint8_t, bool>},
    Codec{{StoredType::unsigned_integer, 1}, decode_as<std::uint8_t, std::uint8_t>},
    Codec{{StoredType::unsigned_integer, 2}, decode_as<std::uint16_t, std::int64_t>},
    Codec{{StoredType::unsigned_integer, 4}, decode_as<std::uint32_t, std::int64_t>},
    Codec{{StoredType::unsigned_integer, 8}, decode_as<std::uint64_t, std::int64_t, from_uint64>},
    Codec{{StoredType::signed_integer, 1}, decode_as<std::int8_t, std::int64_t>},
    Codec{{StoredType::signed_integer, 2}, decode_as<std::int16_t, std::int64_t>},
    Codec{{StoredType::signed_integer, 4}, decode_as<std::int32_t, std::int64_t>},
    Codec{{StoredType::signed_integer, 8}, decode_as<std::int64_t, std::int64_t>},
    Codec{{StoredType::bfloat, 2}, decode_as<std::uint16_t, float, from_bfloat16>},
    Codec{{StoredType::floating, 2}, decode_as<std::uint16_t, float, from_float16>},
    Codec{{StoredType::floating, 4}, decode_as<float, float>},
    Codec{{StoredType::floating, 8}, decode_as<double, double>},
};

}  // namespace

StoredType stored_type(DType dtype) {
  return {static_cast<StoredType::Kind>(facts_of(dtype).numpy_kind), size_of(dtype)};
}

std::size_t StoredArray::bytes() const {
  require(sizes.size() <= Shape::max_size, "the array has {} dimensions, and a tensor has at most 8", sizes.size());
  // An empty array's other sizes still multiply into its strides, so they are bounded too.
  constexpr std::int64_t most = std::numeric_limits<std::int64_t>::max() / 16;
  std::int64_t count = 1;
  for (const std::int64_t size : sizes) {
    require(size >= 0 && size <= most / count, "the header gives the impossible shape {}", Shape(sizes));
    count *= std::max<std::int64_t>(size, 1);
  }
  return std::ranges::count(sizes, 0) > 0 ? 0 : static_cast<std::size_t>(count) * type.size;
}

Tensor StoredArray::decode(std::string_view data) const {
  const auto* codec = std::ranges::find(codecs, type, &Codec::type);
  require(codec != codecs.end(), "numbers of {} bytes are not supported. Save the array as float32.", type.size);
  const std::size_t needed = bytes();
  require(data.size() >= needed, "shape {} needs {} bytes but there are only {}. The file is cut short or damaged.",
          Shape(sizes), needed, data.size());
  require(data.size() == needed, "shape {} needs {} bytes but more follow. The file is damaged.", Shape(sizes), needed);
  return codec->decode(*this, data);
}

void write_values(const Tensor& tensor, AtomicFile& file) {
  switch (tensor.dtype()) {
    case DType::float32:
      return write_as<float>(tensor, file);
    case DType::float64:
      return write_as<double>(tensor, file);
    case DType::int64:
      return write_as<std::int64_t>(tensor, file);
    case DType::uint8:
      return write_as<std::uint8_t>(tensor, file);
    case DType::boolean:
      return write_as<bool>(tensor, file);
  }
}

}  // namespace shoal::detail
