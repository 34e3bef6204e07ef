// The one note that kernels give. It stands apart from warn.h, which includes fmt, since nvcc cannot compile fmt 9.
#pragma once

#include "engine/device.h"

namespace shoal::detail {

// For a device that computes bfloat16 in float32. The program is right, so this is never an Error.
void say_bfloat16_is_slow(Device device);

}  // namespace shoal::detail
