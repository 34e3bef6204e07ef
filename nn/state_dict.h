// Named tensors: what a module or an optimizer saves.
#pragma once

#include <map>
#include <string>

#include "../engine/tensor.h"

namespace shoal {

using StateDict = std::map<std::string, Tensor>;

}  // namespace shoal
