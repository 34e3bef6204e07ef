// Tensor: a handle on strided data and on its place in the autograd graph.
#pragma once

#include <algorithm>
#include <cstdint>
#include <functional>
#include <iosfwd>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "device.h"
#include "dtype.h"
#include "error.h"
#include "shape.h"

namespace shoal {

struct Dims;

namespace detail {
struct TensorImpl;
struct Access;
struct Hook;
class Node;

[[noreturn]] void too_wide(std::int64_t value, std::size_t bytes);
// An Error if the value would wrap. A type of 64 bits takes all the bits of an int64.
template <class To, class From>
To narrowed(From value) {
  if constexpr (std::integral<To>) {
    if (static_cast<From>(static_cast<To>(value)) != value) too_wide(value, sizeof(To));
  }
  return static_cast<To>(value);
}
}  // namespace detail

// retain_graph keeps the saved tensors, so that backward can run again.
struct BackwardOptions {
  bool retain_graph = false;
};

// What register_hook returns. Dropping it leaves the hook in place.
class HookHandle {
 public:
  // The hook is not called again.
  void remove();

 private:
  friend class Tensor;
  std::weak_ptr<detail::Node> node_;
  std::weak_ptr<detail::Hook> hook_;
};

// The element-wise ops that are members too.
// clang-format off
#define SHOAL_UNARY_MEMBERS(X) \
  X(abs) X(cos) X(exp) X(floor) X(isfinite) X(isnan) X(log) X(log1p) X(relu) X(round) X(rsqrt) X(sigmoid) X(sign) \
  X(sin) X(sqrt) X(tanh)
// clang-format on
// And the reductions, which take (dims = all, keepdim = false).
#define SHOAL_REDUCING_MEMBERS(X) X(all) X(amax) X(amin) X(any) X(logsumexp) X(mean) X(sum)

// A handle: copies share data and gradient. Ops are free functions, and the common ones are members too. A negative
// dimension counts from the end.
class Tensor {
 public:
  // An undefined tensor.
  Tensor() = default;
  Tensor(const Tensor&) = default;
  Tensor(Tensor&&) noexcept = default;
  // Only for named tensors, so x[0] = y does not compile: write x[0].copy_(y).
  Tensor& operator=(const Tensor&) & = default;
  Tensor& operator=(Tensor&&) & noexcept = default;
  ~Tensor() = default;

  // What it is and where. All but defined() are an Error on an undefined tensor.
  bool defined() const { return impl_ != nullptr; }
  const Shape& shape() const&;
  Shape shape() const&&;
  std::int64_t size(int dim) const;
  int dim() const;
  std::int64_t numel() const;
  DType dtype() const;
  Device device() const;

  // The value of a tensor with one element.
  template <class T = double>
  T item() const {
    require_one_element();
    T value{};
    copy_to(std::span<T>(&value, 1));
    return value;
  }
  // The elements in row-major order, from any device and dtype.
  template <class T = float>
  std::vector<T> to_vector() const {
    if constexpr (std::same_as<T, bool>) {
      const auto flags = detach().to(DType::boolean).to_vector<std::uint8_t>();
      return {flags.begin(), flags.end()};
    } else {
      std::vector<T> values(static_cast<std::size_t>(numel()));
      copy_to(std::span<T>(values));
      return values;
    }
  }
  // The same into a span of exactly numel() elements.
  template <class T>
  void copy_to(std::span<T> values) const {
    if constexpr (detail::Element<T>) {
      read(values.data(), values.size(), detail::dtype_of<T>);
    } else {
      using Wide = std::conditional_t<std::integral<T>, std::int64_t, double>;
      std::vector<Wide> wide(values.size());
      copy_to(std::span(wide));
      std::transform(wide.begin(), wide.end(), values.begin(), detail::narrowed<T, Wide>);
    }
  }

  // This tensor if it is there already, else a copy. Differentiable, as is everything down to clone().
  Tensor to(Device device) const;
  Tensor to(DType dtype) const;
  // A view where the strides allow it, else a copy. One entry may be -1.
  Tensor reshape(const Shape& shape) const;
  Tensor flatten(int start_dim = 0, int end_dim = -1) const;
  // Views: they share this tensor's data. view() is a reshape() that gives an Error where that would copy.
  Tensor view(const Shape& shape) const;
  // x[start:end:step] along one dimension. As in Python, negative ends count from the back, and both are clipped.
  Tensor slice(int dim, std::int64_t start = 0, std::int64_t end = INT64_MAX, std::int64_t step = 1) const;
  Tensor permute(const Shape& dims) const;
  Tensor transpose(int dim0, int dim1) const;
  Tensor narrow(int dim, std::int64_t start, std::int64_t length) const;
  Tensor operator[](std::int64_t row) const;
  Tensor squeeze(int dim) const;
  Tensor unsqueeze(int dim) const;
  Tensor expand(const Shape& shape) const;
  // This tensor if it is row-major in memory, else a copy that is.
  Tensor contiguous() const;
  // A copy of what a boolean mask of the first dimensions selects, or of the rows that int64 indices name.
  Tensor operator[](const Tensor& index) const;
  // A copy with data of its own.
  Tensor clone() const;
  // The same data, outside the graph.
  Tensor detach() const;

  // The same as the free functions of these names.
#define SHOAL_MEMBER(name) Tensor name() const;
  SHOAL_UNARY_MEMBERS(SHOAL_MEMBER)
  SHOAL_REDUCING_MEMBERS(SHOAL_MEMBER)
#undef SHOAL_MEMBER
#define SHOAL_MEMBER(name) Tensor name(const Dims& dims, bool keepdim = false) const;
  SHOAL_REDUCING_MEMBERS(SHOAL_MEMBER)
#undef SHOAL_MEMBER
  Tensor var() const;
  Tensor var(const Dims& dims) const;
  Tensor stddev() const;
  Tensor stddev(const Dims& dims) const;
  Tensor norm(double p = 2) const;
  Tensor norm(double p, const Dims& dims, bool keepdim = false) const;
  Tensor argmax(int dim, bool keepdim = false) const;
  Tensor argmin(int dim, bool keepdim = false) const;
  Tensor softmax(int dim) const;
  Tensor log_softmax(int dim) const;
  Tensor cumsum(int dim) const;
  Tensor pow(double exponent) const;
  Tensor clamp(std::optional<Scalar> low, std::optional<Scalar> high) const;
  Tensor masked_fill(const Tensor& mask, Scalar value) const;
  Tensor matmul(const Tensor& other) const;
  Tensor gather(int dim, const Tensor& index) const;
  Tensor repeat(const Shape& times) const;
  std::vector<Tensor> chunk(std::int64_t chunks, int dim = 0) const;
  std::vector<Tensor> split(std::int64_t size, int dim = 0) const;

  // Whether ops on it are recorded. Only a floating leaf can be switched.
  bool requires_grad() const;
  Tensor& requires_grad_(bool on = true);
  // The gradient itself, not a copy; undefined until backward reaches this leaf.
  Tensor grad() const;
  // Replaces a leaf's gradient; an undefined one clears it.
  void set_grad(const Tensor& grad) const;
  // Adds this tensor's gradient to every leaf behind it. Only a tensor of one element may leave `grad` out.
  void backward(const Tensor& grad = {}, BackwardOptions options = {}) const;
  // Called once per pass with this tensor's whole gradient, in an order that the graph alone decides. A defined
  // result replaces the gradient.
  HookHandle register_hook(std::function<Tensor(const Tensor&)> hook) const;

  // In place. Allowed where no gradient would be recorded; otherwise an Error that shows the out-of-place spelling.
  // Changing a tensor that a backward pass still needs is an Error there. copy_ takes any device or dtype.
  Tensor& copy_(const Tensor& source);
  Tensor& fill_(Scalar value);
  Tensor& operator+=(const Tensor& other);
  Tensor& operator+=(Scalar other);
  Tensor& operator-=(const Tensor& other);
  Tensor& operator-=(Scalar other);
  Tensor& operator*=(const Tensor& other);
  Tensor& operator*=(Scalar other);
  Tensor& operator/=(const Tensor& other);
  Tensor& operator/=(Scalar other);

 private:
  friend struct detail::Access;
  void require_one_element() const;
  void read(void* values, std::size_t count, DType dtype) const;

  std::shared_ptr<detail::TensorImpl> impl_;
};
// Prints as PyTorch does.
std::ostream& operator<<(std::ostream& stream, const Tensor& tensor);

}  // namespace shoal
