// Moving and adding data within and between devices. Nothing here records a gradient or marks a change.
#pragma once

#include "engine/function_ref.h"
#include "engine/tensor.h"

namespace shoal::detail {

// Every copy from one device to another is a `move` that runs in here, where a Trace sees it and a SlowLink delays it.
void between_devices(Device to, Device from, std::size_t bytes, FunctionRef<void()> move);

// Between tensors of one shape that do not overlap, with any devices, dtypes and strides.
void copy_into(const Tensor& to, const Tensor& from);
// to += from, for one shape and floating dtype. From another device it fetches a slice at a time, so that `to`'s
// device never holds a second whole copy.
void add_into(const Tensor& to, const Tensor& from);
void fill(const Tensor& to, Scalar value);

// A dense copy with the same order of dimensions in memory.
Tensor copy_of(const Tensor& tensor, Device device);
Tensor copy_of(const Tensor& tensor);
// The tensor itself if it has these dense strides, else a copy that does.
Tensor with_strides(const Tensor& tensor, const Shape& strides);
Tensor as_contiguous(const Tensor& tensor);
Tensor filled(const Shape& shape, Scalar value, DType dtype, Device device);

// Row-major values on the host.
Tensor from_host(const void* values, const Shape& shape, DType dtype, Device device);
void to_host(void* values, DType dtype, const Tensor& tensor);

}  // namespace shoal::detail
