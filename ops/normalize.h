// The function forms of the layers that normalize or drop.
#pragma once

#include "../engine/tensor.h"

namespace shoal {

struct BatchNormOptions {
  bool training = false;  // use this batch's statistics and update the running ones; otherwise use those
  double momentum = 0.1;
  double eps = 1e-5;
};

// Normalizes each channel (dimension 1). Any of the four vectors may be undefined, the running pair only in training.
// Under DataParallel and DistributedDataParallel the statistics are those of the whole batch.
Tensor batch_norm(const Tensor& x, const Tensor& running_mean, const Tensor& running_var, const Tensor& weight = {},
                  const Tensor& bias = {}, BatchNormOptions options = {});
// Normalizes the last dimension.
Tensor layer_norm(const Tensor& x, const Tensor& weight = {}, const Tensor& bias = {}, double eps = 1e-5);
// In training, zeroes each element with probability p and divides the rest by 1 - p.
Tensor dropout(const Tensor& x, double p = 0.5, bool training = true);

// The same for whole channels of [batch, channels, ...].
template <class = void>
Tensor dropout2d(const Tensor& x, double p = 0.5, bool training = true);

}  // namespace shoal
