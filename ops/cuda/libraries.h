// The kernels that cuBLAS and cuDNN compute, on floating dtypes. ops/kernels.h describes their tensors.
#pragma once

#include <map>
#include <mutex>

#include "ops/fused_kernels.h"

namespace shoal::detail {

// Whether they compute in this tensor's dtype on its GPU. If that is too old for bfloat16, the user is told once.
bool libraries_take(const Tensor& x);

// `bias` may also be `out` itself, to which the product is then added.
void cublas_matmul(const Tensor& out, const Tensor& a, const Tensor& b, const Tensor& bias);

// Which of a convolution's three tensors is computed from the other two.
enum class Computed { input_grad, weight_grad, output };
// False, with a warning, if cuDNN cannot: a tensor has more than INT32_MAX elements, or no algorithm is allowed and
// fits. A `bias` is added to the output before that is rounded.
bool cudnn_convolution(Computed computed, const Tensor& x, const Tensor& weight, const Tensor& y, const Window& window,
                       const Tensor& bias = {});

// The forward pass, or the backward pass if given the gradients of the output, query, key and value. False if cuDNN has
// no kernel for it.
bool cudnn_attention(const AttentionPass& pass, std::initializer_list<Tensor> gradients = {});

// A library's handle and what goes with it, made on a device's first use. One serves all threads, as the stream does.
// It is never destroyed, since CUDA may be gone by the time static destructors run.
template <class State>
State& state_of(Device device) {
  static std::mutex mutex;
  static auto* const states = new std::map<int, State>;
  const std::lock_guard lock(mutex);
  return states->try_emplace(device.index(), device).first->second;
}

}  // namespace shoal::detail
