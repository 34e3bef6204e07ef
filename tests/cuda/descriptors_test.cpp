// cuDNN's descriptors. This file is linked with the real library and with the stand-in, so the two must agree.
#include "ops/cuda/descriptors.h"

#include <doctest/doctest.h>

#include "shoal.h"

using namespace shoal;
using detail::Descriptors;

TEST_CASE("cuDNN works out the output shape that conv2d does") {
  for (int variant = 0; variant < 64; ++variant) {
    CAPTURE(variant);
    const std::int64_t groups = variant & 1 ? 3 : 1, stride = variant & 2 ? 3 : 1, padding = variant & 4 ? 2 : 0;
    const std::int64_t dilation = variant & 8 ? 2 : 1, width = variant & 16 ? 1 : 4;
    const DType dtype = variant & 32 ? DType::float64 : DType::float32;
    const Shape x{2, 6, 11, 8}, weight{9, 6 / groups, 3, width};
    const Tensor y = conv2d(zeros(x), zeros(weight), {}, {{stride, 1}, {1, padding}, {dilation, 1}, groups});
    const Descriptors described(x, weight, {3, width, stride, 1, 1, padding, dilation, 1, groups}, dtype, false,
                                "cuda:0");
    CHECK(described.y_shape == y.shape());
  }
}

TEST_CASE("cuDNN reads memory with the strides that it is promised, and without TF32 unless asked") {
  for (const DType dtype : {DType::float32, DType::float64, DType::bfloat16}) {
    for (const bool tf32 : {false, true}) {
      const Descriptors described({2, 3, 5, 7}, {4, 3, 1, 1}, {1, 1, 1, 1, 0, 0}, dtype, tf32, "cuda:0");
      cudnnDataType_t type{};
      int size = 0, n = 0, c = 0, h = 0, w = 0;
      REQUIRE(cudnnGetTensor4dDescriptor(described.x.get(), &type, &size, &size, &size, &size, &n, &c, &h, &w) ==
              CUDNN_STATUS_SUCCESS);
      CHECK(Shape{n, c, h, w} == detail::cudnn_strides({2, 3, 5, 7}, dtype));
      CHECK(type == (dtype == DType::bfloat16  ? CUDNN_DATA_BFLOAT16
                     : dtype == DType::float32 ? CUDNN_DATA_FLOAT
                                               : CUDNN_DATA_DOUBLE));
      cudnnMathType_t math{};
      REQUIRE(cudnnGetConvolutionMathType(described.convolution.get(), &math) == CUDNN_STATUS_SUCCESS);
      CHECK((math == CUDNN_FMA_MATH) == (dtype == DType::float32 && !tf32));
    }
  }
}

TEST_CASE("what cuDNN refuses is an Error that names the call and the device") {
  const auto check_refused = [](const Shape& x, const Shape& weight, std::int64_t padding, const char* text) {
    CHECK_THROWS_WITH_AS(
        Descriptors(x, weight, {weight[2], weight[3], 1, 1, padding, 0}, DType::float32, false, "cuda:1"),
        doctest::Contains(text), Error);
  };
  check_refused({0, 1, 4, 4}, {1, 1, 3, 3}, 0, "cudnnSetTensor4dDescriptor failed on cuda:1");
  check_refused({1 << 15, 1, 256, 256}, {1, 1, 3, 3}, 0, "cudnnSetTensor4dDescriptor failed on cuda:1");
  check_refused({1, 1, 4, 4}, {1, 1, 3, 3}, -1, "cudnnSetConvolution2dDescriptor failed on cuda:1");
  check_refused({1, 1, 2, 2}, {1, 1, 3, 3}, 0, "cudnnGetConvolution2dForwardOutputDim failed on cuda:1");
  check_refused({1, 2, 4, 4}, {1, 1, 3, 3}, 0, "cudnnGetConvolution2dForwardOutputDim failed on cuda:1");
  check_refused({1, 1, 4, 4}, {1, 1, 3, 3}, std::int64_t{1} << 31, "below 2^31");
}
