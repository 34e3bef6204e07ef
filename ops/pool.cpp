// Pooling. Given where the maxima were it is linear, and it and its gradient are each other's gradients.
#include "engine/autograd/formula.h"
#include "ops/conv.h"
#include "ops/create.h"
#include "ops/images.h"
#include "ops/math.h"

namespace shoal {

using namespace detail;

namespace {

Window pool_window(const Op& op, const Tensor& x, Size2d kernel, const Pool2dOptions& options) {
  op.require_floating({x});
  require_image(op, x);
  const Size2d stride = options.stride, padding = options.padding;
  op.require(padding.height <= kernel.height / 2 && padding.width <= kernel.width / 2,
             "the padding {} is more than half of the kernel {}.", Shape{padding.height, padding.width},
             Shape{kernel.height, kernel.width});
  return {kernel.height,
          kernel.width,
          stride.height != 0 ? stride.height : kernel.height,
          stride.width != 0 ? stride.width : kernel.width,
          padding.height,
          padding.width};
}

// The elements of `x` at the places where each window had its maximum.
Tensor at_places(const Tensor& x, const Tensor& places, const Window& w) {
  const auto starts = [&](int dim, std::int64_t stride, std::int64_t padding) {
    return arange(places.size(dim), {.device = x.device()}) * stride - padding;
  };
  const Tensor row = floor(places.to(DType::float64) / w.width).to(DType::int64),
               column = places.to(DType::int64) - row * w.width;
  const Tensor flat =
      (row + starts(2, w.stride_y, w.pad_y).unsqueeze(1)) * x.size(3) + column + starts(3, w.stride_x, w.pad_x);
  return gather(x.flatten(2), 2, flat.flatten(2)).reshape(places.shape());
}

Tensor averaged(const Tensor& x, const Shape& shape, const Window& window);

// The gradient of a maximum, or with no places of an average.
Tensor unpooled(const char* name, const Tensor& grad, const Tensor& places, const Shape& shape, const Window& window) {
  const Tensor out = computed_image(shape, grad, [&](const Kernels& k, const Tensor& dx) {
    places.defined() ? k.max_pool2d_grad(dx, as_image(grad), places, window)
                     : k.avg_pool2d_grad(dx, as_image(grad), window);
  });
  return differentiable(record(name, out, {grad}, [places = Saved(places), window](const Tensor& x, const Node& node) {
    return Gradients{(*places).defined() ? at_places(x, *places, window) : averaged(x, node.slot_of(0).shape, window)};
  }));
}

Tensor recorded(const char* name, const Tensor& out, const Tensor& x, const Tensor& places, const Window& window) {
  return differentiable(
      record(name, out, {x}, [name, places = Saved(places), window](const Tensor& grad, const Node& node) {
        return Gradients{unpooled(name, grad, *places, node.slot_of(0).shape, window)};
      }));
}

Tensor averaged(const Tensor& x, const Shape& shape, const Window& window) {
  const Tensor out =
      computed_image(shape, x, [&](const Kernels& k, const Tensor& y) { k.avg_pool2d(y, as_image(x), window); });
  return recorded("avg_pool2d", out, x, {}, window);
}

double least_length(std::int64_t kernel, const Pool1dOptions& options) {
  return options.ceil_mode ? 1 : static_cast<double>(kernel) - 2 * static_cast<double>(options.padding);
}

Pool2dOptions in_one_row(const Pool1dOptions& options) {
  return {{1, options.stride}, {0, options.padding}, options.ceil_mode};
}

Tensor pooled(const Op& op, Tensor out, const Tensor& input, const Window& window) {
  if (window.height > 1) mark_if_across_rows(out, input, 2, op.name());
  if (window.width > 1) mark_if_across_rows(out, input, 3, op.name());
  return out;
}

}  // namespace

Tensor max_pool2d(const Tensor& input, Size2d kernel, Pool2dOptions options) {
  if (input.defined() && input.dim() == 3) return max_pool2d(input.unsqueeze(0), kernel, options).squeeze(0);
  const Op op("max_pool2d", input);
  const Window window = pool_window(op, input, kernel, options);
  const Shape shape = output_shape(op, input, input.size(1), window, options.ceil_mode);
  const DType place = window.height * window.width <= 256 ? DType::uint8 : DType::int64;
  const Tensor places = should_record({&input, 1}) ? empty_image(shape, place, input.device()) : Tensor();
  const Tensor out = computed_image(
      shape, input, [&](const Kernels& k, const Tensor& y) { k.max_pool2d(y, places, as_image(input), window); });
  return pooled(op, recorded(op.name(), out, input, places, window), input, window);
}

Tensor avg_pool2d(const Tensor& input, Size2d kernel, Pool2dOptions options) {
  if (input.defined() && input.dim() == 3) return avg_pool2d(input.unsqueeze(0), kernel, options).squeeze(0);
  if (is_bfloat16(input) && options.ceil_mode)  // which takes two steps, and must round only once
    return in_float32(input, [&](const Tensor& x) { return avg_pool2d(x, kernel, options); });
  const Op op("avg_pool2d", input);
  const Window w = pool_window(op, input, kernel, options);
  Tensor out = pooled(op, averaged(input, output_shape(op, input, input.size(1), w, options.ceil_mode), w), input, w);
  if (!options.ceil_mode) return out;
  // What a last window covers beyond the padding does not count.
  const auto factors = [&](int dim, std::int64_t size, std::int64_t stride, std::int64_t padding) {
    const Tensor starts = arange(out.size(dim), {out.dtype(), out.device()}) * stride;
    return size / clamp_max(input.size(dim) + 2 * padding - starts, size);
  };
  return out * (factors(2, w.height, w.stride_y, w.pad_y).unsqueeze(1) * factors(3, w.width, w.stride_x, w.pad_x));
}

template <class>
Tensor max_pool1d(const Tensor& input, std::int64_t kernel, Pool1dOptions options) {
  return as_one_row("max_pool1d", input, least_length(kernel, options), [&](const Tensor& x) {
    return max_pool2d(x, {1, kernel}, in_one_row(options));
  });
}

template <class>
Tensor avg_pool1d(const Tensor& input, std::int64_t kernel, Pool1dOptions options) {
  return as_one_row("avg_pool1d", input, least_length(kernel, options), [&](const Tensor& x) {
    return avg_pool2d(x, {1, kernel}, in_one_row(options));
  });
}

SHOAL_INSTANTIATE(max_pool1d)
SHOAL_INSTANTIATE(avg_pool1d)

}  // namespace shoal
