// Reductions, and softmax.
#pragma once

#include <initializer_list>

#include "../engine/tensor.h"

namespace shoal {

// The dimensions to reduce: 1 or {0, 2}. None means all.
struct Dims {
  Dims() = default;
  Dims(int dim) : list{dim} {}
  Dims(std::initializer_list<int> dims) {
    for (const int dim : dims) list.push_back(dim);
  }
  Shape list;
};

// The divisor is the count minus `correction`.
struct VarOptions {
  int correction = 1;
  bool keepdim = false;
};

// Summed in double; integers and masks give int64.
Tensor sum(const Tensor& x, const Dims& dims = {}, bool keepdim = false);
Tensor mean(const Tensor& x, const Dims& dims = {}, bool keepdim = false);
Tensor var(const Tensor& x, const Dims& dims = {}, VarOptions options = {});
// NaN wins. Ties share the gradient.
Tensor amax(const Tensor& x, const Dims& dims = {}, bool keepdim = false);
Tensor amin(const Tensor& x, const Dims& dims = {}, bool keepdim = false);
// The index of the first largest element.
Tensor argmax(const Tensor& x, int dim, bool keepdim = false);
// exp(x) over its sum along `dim`, and the logarithm of that.
Tensor softmax(const Tensor& x, int dim);
Tensor log_softmax(const Tensor& x, int dim);

// Templates, so that a program's own functions of these names win.

template <class = void>
Tensor argmin(const Tensor& x, int dim, bool keepdim = false);
// Whether any element, or every one, is not zero.
template <class = void>
Tensor any(const Tensor& x, const Dims& dims = {}, bool keepdim = false);
template <class = void>
Tensor all(const Tensor& x, const Dims& dims = {}, bool keepdim = false);
template <class = void>
Tensor logsumexp(const Tensor& x, const Dims& dims = {}, bool keepdim = false);
// The root of var(); PyTorch's std.
template <class = void>
Tensor stddev(const Tensor& x, const Dims& dims = {}, VarOptions options = {});
// The p-norm of the elements, as of a vector. Its gradient at 0 is 0.
template <class = void>
Tensor norm(const Tensor& x, double p = 2, const Dims& dims = {}, bool keepdim = false);
// x over the larger of `eps` and its norm along `dim`.
template <class = void>
Tensor normalize(const Tensor& x, double p = 2, int dim = 1, double eps = 1e-12);
// Running sums and products. Integers and masks give int64.
template <class = void>
Tensor cumsum(const Tensor& x, int dim);
template <class = void>
Tensor cumprod(const Tensor& x, int dim);

struct Sorted {
  Tensor values, indices;
};
// Equal elements keep their order, and NaN is the largest.
template <class = void>
Sorted sort(const Tensor& x, int dim = -1, bool descending = false);
// The first k of that.
template <class = void>
Sorted topk(const Tensor& x, std::int64_t k, int dim = -1, bool largest = true);

}  // namespace shoal
