// A convolution as cuDNN is told of it. These calls need no GPU, so they are tested against the real library too.
#pragma once

#include <cudnn.h>

#include "engine/cuda/runtime.h"
#include "ops/kernels.h"

namespace shoal::detail {

// Whether a part of cuDNN is missing or of the wrong version. cuDNN counts most such cases as "not supported".
bool is_broken_install(cudnnStatus_t status);
// An Error that names the call and the device, unless the status is success.
void check_cudnn(cudnnStatus_t status, const char* call, Device device);

// The strides that cuDNN is promised for an image or a weight.
Shape cudnn_strides(const Shape& shape, DType dtype);

struct Descriptors {
  // Shapes are NCHW. `device` is for error messages.
  Descriptors(const Shape& x_shape, const Shape& weight_shape, const Window& window, DType dtype, bool tf32,
              Device device);

  Owned<cudnnTensorDescriptor_t, cudnnDestroyTensorDescriptor> x, y;
  Owned<cudnnFilterDescriptor_t, cudnnDestroyFilterDescriptor> weight;
  Owned<cudnnConvolutionDescriptor_t, cudnnDestroyConvolutionDescriptor> convolution;
  Shape y_shape;  // as cuDNN works it out
};

}  // namespace shoal::detail
