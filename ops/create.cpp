#include "ops/create.h"

#include <utility>

#include "ops/op.h"
#include "ops/random.h"

namespace shoal {

using namespace detail;

namespace {

Device device_of(const TensorOptions& options) { return options.device.value_or(current_device()); }

Tensor finish(Tensor tensor, const TensorOptions& options) {
  if (options.dtype) tensor = tensor.to(*options.dtype);
  return tensor.requires_grad_(options.requires_grad);
}

Tensor drawn(const char* name, const Shape& shape, const TensorOptions& options, Distribution distribution) {
  const Tensor out = empty(shape, options.dtype.value_or(DType::float32), device_of(options));
  draw(name, out, distribution, 0, 1);
  return finish(out, options);
}

Generator take_for(const Tensor& out) { return generator().take(out.numel() + 2); }

}  // namespace

void detail::draw(const char* name, const Tensor& out, Distribution distribution, double a, double b) {
  const Op op(name, out);
  op.require(is_floating(out.dtype()), "the dtype is {}, but must be floating. randint makes integers.", out.dtype());
  op->random(out, take_for(out), distribution, a, b);
}

Tensor detail::from_values(const void* values, std::size_t count, DType dtype, const Shape& shape,
                           const TensorOptions& options) {
  require(std::cmp_equal(count, count_elements(shape)), "tensor: {} values were given, but shape {} has {} elements.",
          count, shape, count_elements(shape));
  return finish(from_host(values, shape, dtype, device_of(options)), options);
}

Tensor tensor(std::initializer_list<double> values, TensorOptions options) {
  if (!options.dtype) options.dtype = DType::float32;
  return from_values(values.begin(), values.size(), DType::float64, {std::ssize(values)}, options);
}

Tensor full(const Shape& shape, Scalar value, TensorOptions options) {
  const DType dtype = options.dtype.value_or(is_floating(value.dtype()) ? DType::float32 : value.dtype());
  require_holds("full", dtype, value);
  return finish(filled(shape, value, dtype, device_of(options)), options);
}

Tensor zeros(const Shape& shape, TensorOptions options) { return full(shape, 0.0, options); }
Tensor ones(const Shape& shape, TensorOptions options) { return full(shape, 1.0, options); }
Tensor zeros_like(const Tensor& other) { return empty_like(other).fill_(0); }
Tensor ones_like(const Tensor& other) { return empty_like(other).fill_(1); }
Tensor randn_like(const Tensor& other) { return randn(other.shape(), {other.dtype(), other.device()}); }
Tensor rand(const Shape& shape, TensorOptions options) { return drawn("rand", shape, options, Distribution::uniform); }
Tensor randn(const Shape& shape, TensorOptions options) { return drawn("randn", shape, options, Distribution::normal); }

Tensor arange(std::int64_t end, TensorOptions options) {
  require(end >= 0, "arange: the end is {}, but must not be negative.", end);
  if (end > 0) require_holds("arange", options.dtype.value_or(DType::int64), end - 1);
  const Tensor out = empty({end}, DType::int64, device_of(options));
  Op("arange", out)->arange(out);
  return finish(out, options);
}

Tensor randint(std::int64_t low, std::int64_t high, const Shape& shape, TensorOptions options) {
  require(low < high, "randint: there is no integer from {} up to but not including {}.", low, high);
  for (const std::int64_t end : {low, high - 1}) require_holds("randint", options.dtype.value_or(DType::int64), end);
  const Tensor out = empty(shape, DType::int64, device_of(options));
  Op("randint", out)->random_integers(out, take_for(out), low, high);
  return finish(out, options);
}

Tensor randperm(std::int64_t n, TensorOptions options) {
  require(n >= 0, "randperm: n is {}, but must not be negative.", n);
  if (n > 0) require_holds("randperm", options.dtype.value_or(DType::int64), n - 1);
  // A shuffle is sequential, so the host does it for every device.
  const Tensor shuffled = empty({n}, DType::int64, "cpu");
  auto* order = data<std::int64_t>(shuffled);
  const Tensor points = rand({n}, {.dtype = DType::float64, .device = "cpu"});
  const auto* point = data<double>(points);
  for (std::int64_t i = 0; i < n; ++i) {
    const auto other = static_cast<std::int64_t>(point[i] * static_cast<double>(i + 1));
    order[i] = other == i ? i : order[other];
    order[other] = i;
  }
  return finish(shuffled.to(device_of(options)), options);
}

Tensor multinomial(const Tensor& probabilities, std::int64_t count) {
  const Op op("multinomial", probabilities);
  op.require_floating({probabilities});
  op.require((probabilities.dim() == 1 || probabilities.dim() == 2) && probabilities.size(-1) > 0 && count > 0,
             "cannot draw {} from probabilities of shape {}. They must be [choices] or [rows, choices].", count,
             probabilities.shape());
  const Tensor rows = probabilities.detach().reshape({-1, probabilities.size(-1)});
  const Tensor out = empty({rows.size(0), count}, DType::int64, rows.device());
  op->multinomial(out, as_contiguous(rows), take_for(out));
  op->check_indices(out, rows.size(1), 0,
                    "multinomial: a row of the probabilities has a negative, infinite or NaN entry, or sums to 0. Were "
                    "they logits? Apply softmax first.");
  return probabilities.dim() == 1 ? out[0] : out;
}

}  // namespace shoal
