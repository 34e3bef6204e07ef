// Opening cuDNN on a GPU.
#pragma once

#include "engine/cuda/gpu.h"
#include "engine/require.h"
#include "ops/cuda/descriptors.h"

namespace shoal::detail {

using CudnnHandle = Owned<cudnnHandle_t, cudnnDestroy>;

// Its work goes to the device's compute stream.
inline CudnnHandle make_cudnn_handle(Device device) {
  const std::size_t version = cudnnGetVersion();
  require(version / 10000 == CUDNN_MAJOR,
          "shoal was built with cuDNN {}, but version {} is loaded. Check LD_LIBRARY_PATH.", CUDNN_VERSION, version);
  const Gpu& gpu = use_gpu(device);
  cudnnHandle_t made = nullptr;
  check_cudnn(cudnnCreate(&made), "cudnnCreate", device);
  CudnnHandle handle(made);
  check_cudnn(cudnnSetStream(made, gpu.stream().get()), "cudnnSetStream", device);
  return handle;
}

}  // namespace shoal::detail
