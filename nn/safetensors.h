// Weights and training state on disk, in the safetensors format that PyTorch programs read and write.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "state_dict.h"

namespace shoal {

// All or nothing: a kill or a full disk leaves the old file whole.
void save(const StateDict& state, const std::filesystem::path& path);
// The tensors go to the current device. F16 and BF16 widen to float32, and integers other than U8 to int64. For a model
// in several files, give its model.safetensors.index.json, or its folder.
StateDict load(const std::filesystem::path& path);

struct ReadOptions {
  bool widen = true;                // if not, bfloat16 stays bfloat16
  std::vector<std::string> keys{};  // only these, if any are given
};
// load() with options. A template, so that a program's own function of this name wins.
template <class = void>
StateDict load_file(const std::filesystem::path& path, ReadOptions options = {});

// The same tensors with `prefix` before each name, so that a model's and an optimizer's can share one file.
StateDict add_prefix(const std::string& prefix, const StateDict& state);
// The tensors whose names start with `prefix`, without it.
StateDict under_prefix(const std::string& prefix, const StateDict& state);

}  // namespace shoal
