// The kernels of attention, resizing and the norms within a sample. See kernels.h.
#pragma once

#define SHOAL_LAYER_KERNELS(KERNEL)
