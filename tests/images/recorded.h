// What record.py wrote.
#pragma once

#include "tests/check.h"
#include "tests/golden/folder.h"

namespace shoal::test {

inline std::filesystem::path image_file(const std::string& name) { return GOLDEN_DIR "/../images/files/" + name; }

// Pillow's results whose names start with `prefix`.
inline StateDict from_pillow(const std::string& prefix) {
  return under_prefix(prefix, load(GOLDEN_DIR "/../images/pillow.safetensors"));
}

// The largest difference between two uint8 images, or 256 if their shapes or dtypes differ.
inline double levels_apart(const Tensor& a, const Tensor& b) {
  if (a.shape() != b.shape() || a.dtype() != b.dtype()) return 256;
  return (a.to(DType::float32) - b.to(DType::float32)).abs().amax().item();
}

}  // namespace shoal::test
