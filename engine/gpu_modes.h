// What a GPU may trade for speed. Both settings are for the whole process, and CPUs ignore them.
#pragma once

namespace shoal {

// Lets float32 matrix products and convolutions round their inputs to TF32's 10-bit mantissa, on GPUs that have tensor
// cores for it. Off at the start, so float32 is true float32.
void set_tf32(bool on);
bool get_tf32();

// Makes a run repeat bit for bit on the same GPUs and libraries, by leaving out the convolution algorithms that add in
// no fixed order. Off at the start.
void set_deterministic(bool on);
bool get_deterministic();

}  // namespace shoal
