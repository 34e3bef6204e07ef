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

}  // namespace shoal
