// All that the library knows about each dtype, in one table. engine/cuda/dtypes.h adds the CUDA libraries' names.
#pragma once

#include <array>
#include <cstddef>

#include "engine/dtype.h"

namespace shoal::detail {

// In the order of promotion: an op on two kinds gives the later one.
enum class NumberKind { boolean, integer, floating };

struct DTypeFacts {
  DType dtype;
  const char* name;
  std::size_t size;  // bytes. Within a kind, the wider dtype wins a promotion.
  NumberKind kind;
  DType summed_as;    // the dtype of its sum
  DType computed_as;  // the dtype of its arithmetic and statistics
  char numpy_kind;    // with the size, its name in npy and safetensors files
};

inline constexpr std::array dtype_table{
    DTypeFacts{DType::float32, "float32", 4, NumberKind::floating, DType::float32, DType::float32, 'f'},
    DTypeFacts{DType::float64, "float64", 8, NumberKind::floating, DType::float64, DType::float64, 'f'},
    DTypeFacts{DType::int64, "int64", 8, NumberKind::integer, DType::int64, DType::int64, 'i'},
    DTypeFacts{DType::uint8, "uint8", 1, NumberKind::integer, DType::int64, DType::uint8, 'u'},
    DTypeFacts{DType::boolean, "boolean", 1, NumberKind::boolean, DType::int64, DType::boolean, 'b'},
    DTypeFacts{DType::bfloat16, "bfloat16", 2, NumberKind::floating, DType::bfloat16, DType::float32, 'B'},
};

// Whether a table has one row for each dtype, in the order of DType.
constexpr bool covers_dtypes(const auto& table) {
  for (std::size_t row = 0; row < table.size(); ++row) {
    if (table[row].dtype != static_cast<DType>(row)) return false;
  }
  return table.size() == dtype_table.size();
}
static_assert(covers_dtypes(dtype_table));

constexpr const DTypeFacts& facts_of(DType dtype) { return dtype_table[static_cast<std::size_t>(dtype)]; }
constexpr bool is_floating(DType dtype) { return facts_of(dtype).kind == NumberKind::floating; }
constexpr DType wide(DType dtype) { return facts_of(dtype).computed_as; }
constexpr std::size_t size_of(DType dtype) { return facts_of(dtype).size; }

}  // namespace shoal::detail
