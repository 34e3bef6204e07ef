// Reading and writing data files. Tensors go to the current device. docs/data.md describes the formats.
#pragma once

#include <filesystem>

#include "../engine/tensor.h"
#include "csv/table.h"

namespace shoal::data {

// The MNIST format, gzipped or not. Images and labels come as uint8.
Tensor read_idx(const std::filesystem::path& path);

// A NumPy array. Integers other than uint8 widen to int64, and float16 to float32.
Tensor read_npy(const std::filesystem::path& path);
// All or nothing: after a failure the old file is whole.
void write_npy(const Tensor& tensor, const std::filesystem::path& path);

}  // namespace shoal::data
