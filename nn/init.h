// Initial values for weights. Each writes in place and records nothing.
#pragma once

#include "../engine/tensor.h"

namespace shoal::nn::init {

// One value; uniform on [low, high); normal.
void constant_(Tensor tensor, double value);
void uniform_(Tensor tensor, double low, double high);
void normal_(Tensor tensor, double mean = 0, double std = 1);
// Uniform within gain * sqrt(6 / (fan in + fan out)).
void xavier_uniform_(Tensor tensor, double gain = 1);
// Normal with deviation sqrt(2 / fan in).
void kaiming_normal_(Tensor tensor);

}  // namespace shoal::nn::init
