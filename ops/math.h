// Element-wise ops. Broadcasting and type promotion are PyTorch's.
#pragma once

#include "../engine/tensor.h"

namespace shoal {

// Arithmetic (`/` always gives a floating result), and comparisons, which give boolean tensors.
#define SHOAL_DECLARE_OPERATOR(op)                      \
  Tensor operator op(const Tensor& a, const Tensor& b); \
  Tensor operator op(const Tensor& a, Scalar b);        \
  Tensor operator op(Scalar a, const Tensor& b);
SHOAL_DECLARE_OPERATOR(+)
SHOAL_DECLARE_OPERATOR(-)
SHOAL_DECLARE_OPERATOR(*)
SHOAL_DECLARE_OPERATOR(/)
SHOAL_DECLARE_OPERATOR(==)
SHOAL_DECLARE_OPERATOR(!=)
SHOAL_DECLARE_OPERATOR(<)
SHOAL_DECLARE_OPERATOR(<=)
SHOAL_DECLARE_OPERATOR(>)
SHOAL_DECLARE_OPERATOR(>=)
#undef SHOAL_DECLARE_OPERATOR
Tensor operator-(const Tensor& x);

// And, or and not, of boolean masks.
Tensor operator&(const Tensor& a, const Tensor& b);
Tensor operator|(const Tensor& a, const Tensor& b);
Tensor operator~(const Tensor& mask);

// Integers give float32.
Tensor exp(const Tensor& x);
Tensor log(const Tensor& x);
Tensor sqrt(const Tensor& x);
Tensor sin(const Tensor& x);
Tensor cos(const Tensor& x);
Tensor tanh(const Tensor& x);
Tensor sigmoid(const Tensor& x);
Tensor leaky_relu(const Tensor& x, double slope = 0.01);
Tensor pow(const Tensor& x, double exponent);
// By the error function, or by its approximation with tanh.
enum class Gelu { exact, tanh };
Tensor gelu(const Tensor& x, Gelu form = Gelu::exact);

// Integers stay integers. NaN stays NaN.
Tensor abs(const Tensor& x);
Tensor relu(const Tensor& x);
Tensor clamp(const Tensor& x, Scalar low, Scalar high);
Tensor maximum(const Tensor& a, const Tensor& b);
Tensor minimum(const Tensor& a, const Tensor& b);

// `yes` where the boolean mask is set, and `no` elsewhere.
Tensor where(const Tensor& mask, const Tensor& yes, const Tensor& no);
// `value` where the boolean mask is set, and x elsewhere.
Tensor masked_fill(const Tensor& x, const Tensor& mask, Scalar value);
// Zeroes what is above the diagonal of the last two dimensions.
Tensor tril(const Tensor& x);
// Whether |a - b| <= atol + rtol * |b| everywhere. They may be on different devices.
bool allclose(const Tensor& a, const Tensor& b, double rtol = 1e-5, double atol = 1e-8);

}  // namespace shoal
