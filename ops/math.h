// Element-wise ops. Broadcasting and type promotion are PyTorch's.
#pragma once

#include <optional>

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

// A program may have functions of its own with the names below. These are templates and take numbers as Scalar, so
// that its own win.

template <class = void>
Tensor silu(const Tensor& x);
// log(1 + exp(beta x)) / beta, and x itself where beta x exceeds the threshold.
template <class = void>
Tensor softplus(const Tensor& x, Scalar beta = 1, Scalar threshold = 20);
template <class = void>
Tensor elu(const Tensor& x, Scalar alpha = 1);
template <class = void>
Tensor log1p(const Tensor& x);
template <class = void>
Tensor rsqrt(const Tensor& x);
template <class = void>
Tensor pow(const Tensor& x, const Tensor& exponent);
template <class = void>
Tensor pow(Scalar base, const Tensor& exponent);

// Integers stay integers, and the gradient is 0. round() takes a half to the even neighbour.
template <class = void>
Tensor floor(const Tensor& x);
template <class = void>
Tensor round(const Tensor& x);
template <class = void>
Tensor sign(const Tensor& x);
template <class = void>
Tensor clamp_min(const Tensor& x, Scalar low);
template <class = void>
Tensor clamp_max(const Tensor& x, Scalar high);
// With std::nullopt for a side that is open.
template <class = void>
Tensor clamp(const Tensor& x, std::optional<Scalar> low, std::optional<Scalar> high);

template <class = void>
Tensor isnan(const Tensor& x);
template <class = void>
Tensor isfinite(const Tensor& x);
template <class = void>
Tensor where(const Tensor& mask, const Tensor& yes, Scalar no);
template <class = void>
Tensor where(const Tensor& mask, Scalar yes, const Tensor& no);
template <class = void>
Tensor where(const Tensor& mask, Scalar yes, Scalar no);
// They zero what is above, or below, a diagonal. 0 is the main one, and 1 the next above it.
template <class = void>
Tensor tril(const Tensor& x, std::int64_t diagonal);
template <class = void>
Tensor triu(const Tensor& x, std::int64_t diagonal = 0);

}  // namespace shoal
