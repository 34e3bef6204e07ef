// The check before a gradient changes a weight. A partial gradient is one rank's term of a sum, and no use by itself.
#pragma once

#include <optional>
#include <span>

#include "engine/tensor.h"

namespace shoal::detail {

// Warns if a parameter's gradient is partial. A step gives its learning rate, which the leaves' observers are told.
void before_gradients_are_used(const char* operation, std::span<const Tensor> parameters,
                               std::optional<double> lr = {});
// The same for a step written by hand, as in weight -= lr * weight.grad().
void before_update(const char* operation, const Tensor& target, const Tensor& source);

}  // namespace shoal::detail
