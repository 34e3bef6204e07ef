#include "ops/create.h"

#include <cmath>
#include <utility>

#include "engine/autograd.h"
#include "engine/autograd/unseen.h"
#include "ops/math.h"
#include "ops/op.h"
#include "ops/random.h"
#include "ops/reduce.h"

namespace shoal {

using namespace detail;

namespace {

Device device_of(const TensorOptions& options) { return options.device.value_or(current_device()); }

Tensor finish(Tensor tensor, const TensorOptions& options) {
  if (options.dtype) tensor = tensor.to(*options.dtype);
  if (!task_context().in_backward) report_role(tensor, Role::data);
  return tensor.requires_grad_(options.requires_grad);
}

Tensor drawn(const char* name, const Shape& shape, const TensorOptions& options, Distribution distribution) {
  const Tensor out = empty(shape, options.dtype.value_or(DType::float32), device_of(options));
  draw(name, out, distribution, 0, 1);
  if (distribution == Distribution::uniform) note_drawn(out);
  return finish(out, options);
}

// Floating values for any dtype, and float32 if none is asked for.
Tensor ramp(const char* name, std::int64_t count, double start, double step, const TensorOptions& options) {
  const DType dtype = options.dtype.value_or(DType::float32);
  if (count > 0) {
    for (const double end : {start, start + static_cast<double>(count - 1) * step}) require_holds(name, dtype, end);
  }
  Tensor out = empty({count}, is_floating(dtype) ? wide(dtype) : DType::float64, device_of(options));
  Op(name, out)->ramp(out, start, step);
  return out;
}

Tensor whole_numbers(std::int64_t count, std::int64_t start, std::int64_t step, const TensorOptions& options) {
  const auto last = static_cast<std::int64_t>(start + static_cast<std::uint64_t>(count - 1) * step);
  if (count > 0) {
    for (const std::int64_t end : {start, last}) require_holds("arange", options.dtype.value_or(DType::int64), end);
  }
  const Tensor out = empty({count}, DType::int64, device_of(options));
  Op("arange", out)->arange(out, start, step);
  return finish(out, options);
}

Generator take_for(const Tensor& out) { return generator().take(out.numel() + 2); }

void require_rows_of_choices(const Op& op, const Tensor& probabilities, std::int64_t count) {
  op.require_floating({probabilities});
  op.require((probabilities.dim() == 1 || probabilities.dim() == 2) && probabilities.size(-1) > 0 && count > 0,
             "cannot draw {} from probabilities of shape {}. They must be [choices] or [rows, choices].", count,
             probabilities.shape());
}

}  // namespace

void detail::draw(const char* name, const Tensor& out, Distribution distribution, double a, double b) {
  const Op op(name, out);
  op.require(is_floating(out.dtype()), "the dtype is {}, but must be floating. randint makes integers.", out.dtype());
  if (!is_bfloat16(out)) return op->random(out, take_for(out), distribution, a, b);
  const Tensor values = empty_like(out, DType::float32);
  draw(name, values, distribution, a, b);
  copy_into(out, values);
  // What is rounded up to the open end goes to the other, which rounding gave too few.
  if (distribution == Distribution::uniform) copy_into(out, masked_fill(constant_of(out), constant_of(out) >= b, a));
}

Tensor detail::from_values(const void* values, std::size_t count, DType dtype, const Shape& shape,
                           const TensorOptions& options) {
  require(std::cmp_equal(count, count_elements(shape)), "tensor: {} values were given, but shape {} has {} elements.",
          count, shape, count_elements(shape));
  if (count == 1 && dtype == DType::float64) note_number(*static_cast<const double*>(values));
  return finish(from_host(values, shape, dtype, device_of(options)), options);
}

Tensor tensor(std::initializer_list<double> values, TensorOptions options) {
  if (!options.dtype) options.dtype = DType::float32;
  return from_values(values.begin(), values.size(), DType::float64, {std::ssize(values)}, options);
}

Tensor full(const Shape& shape, Scalar value, TensorOptions options) {
  const DType dtype = options.dtype.value_or(is_floating(value.dtype()) ? DType::float32 : value.dtype());
  require_holds("full", dtype, value);
  note_number(value.as<double>());
  return finish(filled(shape, value, dtype, device_of(options)), options);
}

Tensor zeros(const Shape& shape, TensorOptions options) { return full(shape, 0.0, options); }
Tensor ones(const Shape& shape, TensorOptions options) { return full(shape, 1.0, options); }
Tensor zeros_like(const Tensor& other) { return empty_like(other).fill_(0); }
Tensor ones_like(const Tensor& other) { return empty_like(other).fill_(1); }
Tensor randn_like(const Tensor& other) {
  note_noise(other);
  return drawn("randn", other.shape(), {other.dtype(), other.device()}, Distribution::normal);
}
Tensor rand(const Shape& shape, TensorOptions options) {
  note_noise(shape);
  return drawn("rand", shape, options, Distribution::uniform);
}
Tensor randn(const Shape& shape, TensorOptions options) {
  note_noise(shape);
  return drawn("randn", shape, options, Distribution::normal);
}

Tensor arange(std::int64_t end, TensorOptions options) {
  require(end >= 0, "arange: the end is {}, but must not be negative.", end);
  return whole_numbers(end, 0, 1, options);
}

Tensor randint(std::int64_t low, std::int64_t high, const Shape& shape, TensorOptions options) {
  require(low < high, "randint: there is no integer from {} up to but not including {}.", low, high);
  for (const std::int64_t end : {low, high - 1}) require_holds("randint", options.dtype.value_or(DType::int64), end);
  const Tensor out = empty(shape, DType::int64, device_of(options));
  Op("randint", out)->random_integers(out, take_for(out), low, high);
  note_drawn(out);
  return finish(out, options);
}

Tensor randperm(std::int64_t n, TensorOptions options) {
  require(n >= 0, "randperm: n is {}, but must not be negative.", n);
  if (n > 0) require_holds("randperm", options.dtype.value_or(DType::int64), n - 1);
  // A shuffle is sequential, so the host does it for every device.
  const Tensor shuffled = empty({n}, DType::int64, "cpu");
  auto* order = data<std::int64_t>(shuffled);
  const Tensor points = drawn("rand", {n}, {DType::float64, "cpu"}, Distribution::uniform);
  const auto* point = data<double>(points);
  for (std::int64_t i = 0; i < n; ++i) {
    const auto other = static_cast<std::int64_t>(point[i] * static_cast<double>(i + 1));
    order[i] = other == i ? i : order[other];
    order[other] = i;
  }
  note_drawn(shuffled);
  return finish(shuffled.to(device_of(options)), options);
}

Tensor multinomial(const Tensor& probabilities, std::int64_t count) {
  const Op op("multinomial", probabilities);
  require_rows_of_choices(op, probabilities, count);
  const Tensor rows = widened(probabilities.detach()).reshape({-1, probabilities.size(-1)});
  const Tensor out = empty({rows.size(0), count}, DType::int64, rows.device());
  op->multinomial(out, as_contiguous(rows), take_for(out));
  op->check_indices(out, rows.size(1), 0,
                    "multinomial: a row of the probabilities has a negative, infinite or NaN entry, or sums to 0. Were "
                    "they logits? Apply softmax first.");
  note_drawn(out);
  return probabilities.dim() == 1 ? out[0] : out;
}

template <class>
Tensor multinomial(const Tensor& probabilities, std::int64_t count, bool replacement) {
  if (replacement) return multinomial(probabilities, count);
  const Op op("multinomial", probabilities);
  require_rows_of_choices(op, probabilities, count);
  op.require(count <= probabilities.size(-1), "cannot draw {} different ones of {} choices.", count,
             probabilities.size(-1));
  // Each choice waits a random time, exponential at the rate of its probability. The first to arrive are a fair draw.
  const NoGrad no_grad;
  const Tensor waits =
      -log(clamp_min(rand(probabilities.shape(), {wide(probabilities.dtype()), probabilities.device()}), 1e-30));
  const Sorted first = topk(probabilities / waits, count);
  require_all(
      (amin(probabilities, -1) >= 0) & isfinite(amax(probabilities, -1)) & (amin(first.values, -1) > 0),
      "multinomial: a row of the probabilities has a negative, infinite or NaN entry, or fewer above 0 than are "
      "to be drawn. Were they logits? Apply softmax first.");
  note_drawn(first.indices);
  return first.indices;
}

template <class>
Tensor arange(Scalar start, Scalar end, Scalar step, TensorOptions options) {
  const bool whole = !is_floating(start.dtype()) && !is_floating(end.dtype()) && !is_floating(step.dtype());
  const auto steps = whole ? (end.as<long double>() - start.as<long double>()) / step.as<long double>()
                           : (end.as<double>() - start.as<double>()) / step.as<double>();
  require(steps >= 0 && steps < 0x1p62 && std::isfinite(step.as<double>()),
          "arange: steps of {} do not lead from {} to {}.", step.as<double>(), start.as<double>(), end.as<double>());
  const auto count = static_cast<std::int64_t>(std::ceil(steps));
  if (!whole) return finish(ramp("arange", count, start.as<double>(), step.as<double>(), options), options);
  return whole_numbers(count, start.as<std::int64_t>(), step.as<std::int64_t>(), options);
}

template <class>
Tensor linspace(double start, double end, std::int64_t steps, TensorOptions options) {
  require(steps >= 0, "linspace: the number of steps is {}, but must not be negative.", steps);
  const double step = steps > 1 ? (end - start) / static_cast<double>(steps - 1) : 0.0;
  const Tensor values = ramp("linspace", steps, start, step, options);
  if (steps > 1) values[-1].fill_(end);
  return finish(values, options);
}

template <class>
Tensor eye(std::int64_t rows, std::int64_t columns, TensorOptions options) {
  const Tensor out = zeros({rows, columns}, {options.dtype, options.device});
  fill(view(out, {std::min(rows, columns)}, {columns + 1}), 1);
  return finish(out, options);
}
template <class>
Tensor eye(std::int64_t n, TensorOptions options) {
  return eye(n, n, options);
}

template <class>
Tensor one_hot(const Tensor& indices, Scalar class_count) {
  const Op op("one_hot", indices);
  auto classes = class_count.as<std::int64_t>();
  op.require(class_count.dtype() == DType::int64, "the number of classes must be an integer.");
  op.require(indices.dtype() == DType::int64,
             "the indices are {}, but must be int64. Convert them with to(DType::int64).", indices.dtype());
  op.require(classes > 0 || (classes == -1 && indices.numel() != 0),
             "give the number of classes, which must be at least 1.");
  if (classes == -1) classes = std::max<std::int64_t>(amax(indices).item<std::int64_t>() + 1, 1);
  const Tensor list = as_contiguous(indices);
  op->check_indices(list, classes, 0, "one_hot: index {} is out of range for {} classes.");
  Tensor out = filled(with_dim(indices.shape(), indices.dim(), classes), 0, DType::int64, indices.device());
  op->pick_grad(out, ones_like(list), list, {indices.numel(), classes, 1}, true);
  note_op(op.name(), NodeKind::op, {&out, 1}, {&indices, 1});
  return out;
}

template Tensor eye<>(std::int64_t, TensorOptions);
template Tensor eye<>(std::int64_t, std::int64_t, TensorOptions);
SHOAL_INSTANTIATE(multinomial)
SHOAL_INSTANTIATE(arange)
SHOAL_INSTANTIATE(linspace)
SHOAL_INSTANTIATE(one_hot)

}  // namespace shoal
