// The ops that are members of Tensor too.
#include "ops/index.h"
#include "ops/math.h"
#include "ops/matmul.h"
#include "ops/reduce.h"

namespace shoal {

#define SHOAL_MEMBER(name) \
  Tensor Tensor::name() const { return shoal::name(*this); }
SHOAL_UNARY_MEMBERS(SHOAL_MEMBER)
SHOAL_REDUCING_MEMBERS(SHOAL_MEMBER)
SHOAL_MEMBER(var)
SHOAL_MEMBER(stddev)
#undef SHOAL_MEMBER

#define SHOAL_MEMBER(name) \
  Tensor Tensor::name(const Dims& dims, bool keepdim) const { return shoal::name(*this, dims, keepdim); }
SHOAL_REDUCING_MEMBERS(SHOAL_MEMBER)
#undef SHOAL_MEMBER

Tensor Tensor::var(const Dims& dims) const { return shoal::var(*this, dims); }
Tensor Tensor::stddev(const Dims& dims) const { return shoal::stddev(*this, dims); }
Tensor Tensor::norm(double p) const { return shoal::norm(*this, p); }
Tensor Tensor::norm(double p, const Dims& dims, bool keepdim) const { return shoal::norm(*this, p, dims, keepdim); }
Tensor Tensor::argmax(int dim, bool keepdim) const { return shoal::argmax(*this, dim, keepdim); }
Tensor Tensor::argmin(int dim, bool keepdim) const { return shoal::argmin(*this, dim, keepdim); }
Tensor Tensor::softmax(int dim) const { return shoal::softmax(*this, dim); }
Tensor Tensor::log_softmax(int dim) const { return shoal::log_softmax(*this, dim); }
Tensor Tensor::cumsum(int dim) const { return shoal::cumsum(*this, dim); }
Tensor Tensor::pow(double exponent) const { return shoal::pow(*this, exponent); }
Tensor Tensor::clamp(std::optional<Scalar> low, std::optional<Scalar> high) const {
  return shoal::clamp(*this, low, high);
}
Tensor Tensor::masked_fill(const Tensor& mask, Scalar value) const { return shoal::masked_fill(*this, mask, value); }
Tensor Tensor::matmul(const Tensor& other) const { return shoal::matmul(*this, other); }
Tensor Tensor::gather(int dim, const Tensor& index) const { return shoal::gather(*this, dim, index); }
Tensor Tensor::repeat(const Shape& times) const { return shoal::repeat(*this, times); }
std::vector<Tensor> Tensor::chunk(std::int64_t chunks, int dim) const { return shoal::chunk(*this, chunks, dim); }
std::vector<Tensor> Tensor::split(std::int64_t size, int dim) const { return shoal::split(*this, size, dim); }

}  // namespace shoal
