// Reading and writing data files. Tensors go to the current device. docs/data.md describes the formats.
#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "../engine/tensor.h"
#include "csv/table.h"

namespace shoal::detail {
struct OpenNpy;
}

namespace shoal::data {

// The MNIST format, gzipped or not. Images and labels come as uint8.
Tensor read_idx(const std::filesystem::path& path);

// A NumPy array, gzipped or not, or the only one in an .npz. Integers other than uint8 widen to int64, and float16 to
// float32.
Tensor read_npy(const std::filesystem::path& path);
// The arrays of an .npz by name: all of them, or those that `keys` names.
std::map<std::string, Tensor> read_npz(const std::filesystem::path& path, const std::vector<std::string>& keys = {});
// All or nothing: after a failure the old file is whole. NumPy has no bfloat16, so that is written as float32.
void write_npy(const Tensor& tensor, const std::filesystem::path& path);

// A .npy file of which only the rows asked for are read. Threads may share one.
class NpyFile {
 public:
  explicit NpyFile(const std::filesystem::path& path);
  Shape shape() const;
  Tensor rows(std::int64_t first, std::int64_t count) const;

 private:
  std::shared_ptr<const detail::OpenNpy> file_;
};

}  // namespace shoal::data
