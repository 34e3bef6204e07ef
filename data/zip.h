// The table of contents of a zip archive, as far as NumPy's .npz needs it.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "data/input.h"

namespace shoal::detail {

struct ZipMember {
  std::string name;
  Packing packing;
  std::uint32_t checksum;
  std::uint64_t packed_size, offset;  // the offset is that of the member's own header

  // Its bytes, with their checksum kept.
  Reader open(const Input& archive) const;
};

std::vector<ZipMember> zip_members(const Input& archive);

}  // namespace shoal::detail
