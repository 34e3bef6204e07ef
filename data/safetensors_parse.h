// load() on bytes in memory, which is where the fuzzer calls it.
#pragma once

#include <string_view>

#include "nn/state_dict.h"

namespace shoal::detail {

StateDict parse_safetensors(std::string_view bytes);

}  // namespace shoal::detail
