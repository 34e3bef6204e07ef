// What the files of optim/ share: a list of parameters without repeats, and numbers in a state dict.
#pragma once

#include <string>
#include <unordered_set>
#include <vector>

#include "engine/copy.h"
#include "engine/require.h"
#include "engine/tensor_impl.h"
#include "nn/state_dict.h"

namespace shoal::detail {

inline std::vector<Tensor> each_once(std::vector<Tensor> tensors) {
  std::unordered_set<const TensorImpl*> seen;
  std::erase_if(tensors, [&](const Tensor& tensor) { return !seen.insert(&impl(tensor)).second; });
  return tensors;
}

inline Tensor state_entry(Scalar value) { return filled({}, value, value.dtype(), "cpu"); }

inline double number_in(const StateDict& state, const std::string& key) {
  const auto entry = state.find(key);
  require(entry != state.end() && entry->second.defined() && entry->second.numel() == 1,
          "load_state_dict: the state has no number \"{}\". Was it saved by this kind of optimizer?", key);
  return entry->second.item();
}

}  // namespace shoal::detail
