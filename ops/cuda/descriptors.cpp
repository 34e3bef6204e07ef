// Filling in cuDNN's descriptors.
#include "ops/cuda/descriptors.h"

#include <algorithm>
#include <array>
#include <utility>

#include "engine/cuda/dtypes.h"
#include "engine/require.h"
#include "engine/tensor_impl.h"

namespace shoal::detail {
namespace {

template <class Owner>
void create(Owner& owner, cudnnStatus_t (*make)(typename Owner::pointer*), Device device) {
  typename Owner::pointer made = nullptr;
  check_cudnn(make(&made), "creating a cuDNN descriptor", device);
  owner.reset(made);
}

int narrow(std::int64_t size) {
  require(std::in_range<int>(size), "conv2d: cuDNN takes sizes, strides and padding below 2^31, but one is {}.", size);
  return static_cast<int>(size);
}

}  // namespace

bool is_broken_install(cudnnStatus_t status) {
  constexpr std::array broken{CUDNN_STATUS_SUBLIBRARY_VERSION_MISMATCH,
                              CUDNN_STATUS_SUBLIBRARY_LOADING_FAILED,
                              CUDNN_STATUS_NOT_SUPPORTED_INCOMPATIBLE_CUDA_DRIVER,
                              CUDNN_STATUS_NOT_SUPPORTED_INCOMPATIBLE_CUDART,
                              CUDNN_STATUS_NOT_SUPPORTED_RUNTIME_PREREQUISITE_MISSING,
                              CUDNN_STATUS_NOT_SUPPORTED_SUBLIBRARY_UNAVAILABLE};
  return std::ranges::find(broken, status) != broken.end();
}

void check_cudnn(cudnnStatus_t status, const char* call, Device device) {
  if (status == CUDNN_STATUS_SUCCESS) return;
  std::array<char, 256> reason{};
  cudnnGetLastErrorString(reason.data(), reason.size());
  const std::string message =
      fmt::format("{} failed on {}: {} ({}).", call, device, cudnnGetErrorString(status), reason.data());
  if (status == CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED) throw OutOfMemory(message);
  require(!is_broken_install(status),
          "{} cuDNN is not installed whole, or does not fit this CUDA. Install all of cuDNN {} for CUDA {}, with "
          "NVRTC, and check LD_LIBRARY_PATH.",
          message, CUDNN_MAJOR, CUDART_VERSION / 1000);
  throw Error(message);
}

Shape cudnn_strides(const Shape& shape, DType dtype) {
  if (product_names(dtype).cudnn_layout == CUDNN_TENSOR_NCHW) return row_major(shape);
  return {shape[1] * shape[2] * shape[3], 1, shape[1] * shape[3], shape[1]};
}

Descriptors::Descriptors(const Shape& x_shape, const Shape& weight_shape, const Window& window, DType dtype, bool tf32,
                         Device device) {
  const ProductNames& names = product_names(dtype);
  const cudnnDataType_t type = names.cudnn;
  const cudnnTensorFormat_t format = names.cudnn_layout;
  const auto describe_image = [&](auto& image, const Shape& shape) {
    create(image, cudnnCreateTensorDescriptor, device);
    check_cudnn(cudnnSetTensor4dDescriptor(image.get(), format, type, narrow(shape[0]), narrow(shape[1]),
                                           narrow(shape[2]), narrow(shape[3])),
                "cudnnSetTensor4dDescriptor", device);
  };
  describe_image(x, x_shape);

  create(weight, cudnnCreateFilterDescriptor, device);
  check_cudnn(cudnnSetFilter4dDescriptor(weight.get(), type, format, narrow(weight_shape[0]), narrow(weight_shape[1]),
                                         narrow(weight_shape[2]), narrow(weight_shape[3])),
              "cudnnSetFilter4dDescriptor", device);

  create(convolution, cudnnCreateConvolutionDescriptor, device);
  check_cudnn(cudnnSetConvolution2dDescriptor(convolution.get(), narrow(window.pad_y), narrow(window.pad_x),
                                              narrow(window.stride_y), narrow(window.stride_x),
                                              narrow(window.dilation_y), narrow(window.dilation_x),
                                              CUDNN_CROSS_CORRELATION, product_names(wide(dtype)).cudnn),
              "cudnnSetConvolution2dDescriptor", device);
  check_cudnn(cudnnSetConvolutionGroupCount(convolution.get(), narrow(window.groups)), "cudnnSetConvolutionGroupCount",
              device);
  const cudnnMathType_t math = tf32 && dtype == DType::float32 ? CUDNN_DEFAULT_MATH : names.cudnn_exact;
  check_cudnn(cudnnSetConvolutionMathType(convolution.get(), math), "cudnnSetConvolutionMathType", device);

  int n = 0, c = 0, h = 0, w = 0;
  check_cudnn(cudnnGetConvolution2dForwardOutputDim(convolution.get(), x.get(), weight.get(), &n, &c, &h, &w),
              "cudnnGetConvolution2dForwardOutputDim", device);
  y_shape = {n, c, h, w};
  describe_image(y, y_shape);
}

}  // namespace shoal::detail
