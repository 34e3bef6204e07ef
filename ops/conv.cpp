// Images go to the kernels as NHWC and come back so: convolution, ReLU and pooling then chain with no reorder.
#include "ops/conv.h"

#include "ops/op.h"
#include "ops/reduce.h"

namespace shoal {

using namespace detail;

namespace {

Tensor as_image(const Tensor& x) { return with_strides(x, channels_last(x.shape())); }

Tensor empty_image(const Shape& shape, DType dtype, Device device) {
  return empty(shape, channels_last(shape), dtype, device);
}

// A new image that `kernel` fills, unless there is nothing to fill.
template <class Kernel>
Tensor computed_image(const Shape& shape, const Tensor& like, const Kernel& kernel) {
  Tensor out = empty_image(shape, like.dtype(), like.device());
  if (out.numel() != 0) kernel(kernels(like.device()), out);
  return out;
}

void require_image(const Op& op, const Tensor& x) {
  op.require(x.dim() == 4, "the input has shape {}, but must be [batch, channels, height, width].", x.shape());
  op.require(x.size(1) > 0 && x.size(2) > 0 && x.size(3) > 0, "of the input {}, only the batch may be empty.",
             x.shape());
}

Shape output_shape(const Op& op, const Tensor& x, std::int64_t channels, const Window& w) {
  op.require(std::min({w.height, w.width, w.stride_y, w.stride_x, w.dilation_y, w.dilation_x}) > 0 &&
                 std::min(w.pad_y, w.pad_x) >= 0,
             "the kernel {}, stride {} and dilation {} must be positive, and the padding {} not negative.",
             Shape{w.height, w.width}, Shape{w.stride_y, w.stride_x}, Shape{w.dilation_y, w.dilation_x},
             Shape{w.pad_y, w.pad_x});
  // Beyond this a window is all padding: it would overflow the libraries' sizes, or take for ever.
  constexpr std::int64_t margin = 1 << 16;
  op.require(std::max({w.height, w.stride_y, w.dilation_y, w.pad_y}) - margin <= x.size(2) &&
                 std::max({w.width, w.stride_x, w.dilation_x, w.pad_x}) - margin <= x.size(3),
             "the kernel {}, stride {}, dilation {} and padding {} may exceed the sides of the input {} by at most {}.",
             Shape{w.height, w.width}, Shape{w.stride_y, w.stride_x}, Shape{w.dilation_y, w.dilation_x},
             Shape{w.pad_y, w.pad_x}, x.shape(), margin);
  const Shape reach{(w.height - 1) * w.dilation_y + 1, (w.width - 1) * w.dilation_x + 1};
  const Shape padded{x.size(2) + 2 * w.pad_y, x.size(3) + 2 * w.pad_x};
  op.require(reach[0] <= padded[0] && reach[1] <= padded[1],
             "the kernel covers {}, but the input {} is only {} with its padding. Pad more, or use a smaller kernel.",
             reach, x.shape(), padded);
  return {x.size(0), channels, (padded[0] - reach[0]) / w.stride_y + 1, (padded[1] - reach[1]) / w.stride_x + 1};
}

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

}  // namespace

Tensor conv2d(const Tensor& input, const Tensor& weight, const Tensor& bias, Conv2dOptions options) {
  if (input.defined() && input.dim() == 3) return conv2d(input.unsqueeze(0), weight, bias, options).squeeze(0);
  const Op op("conv2d", input, weight, bias);
  op.require_floating({input, weight, bias});
  require_image(op, input);
  op.require(weight.dim() == 4 && weight.numel() > 0 && options.groups > 0 && weight.size(0) % options.groups == 0,
             "the weight {} must be [out, in / groups, height, width], with `out` a multiple of the {} groups.",
             weight.shape(), options.groups);
  const std::int64_t expected = weight.size(1) * options.groups;
  op.require(input.size(1) == expected, "input {} has {} channels but the weight {} expects {}.{}", input.shape(),
             input.size(1), weight.shape(), expected,
             input.size(3) == expected ? " If the input is NHWC, permute it with {0, 3, 1, 2}." : "");
  if (bias.defined()) {
    op.require(bias.shape() == Shape{weight.size(0)}, "the bias {} does not fit the weight {}.", bias.shape(),
               weight.shape());
  }
  const Window window{weight.size(2),          weight.size(3),         options.stride.height,
                      options.stride.width,    options.padding.height, options.padding.width,
                      options.dilation.height, options.dilation.width, options.groups};
  const Tensor x = as_image(input), w = as_contiguous(weight);
  const Tensor out = computed_image(output_shape(op, x, w.size(0), window), x, [&](const Kernels& k, const Tensor& y) {
    k.conv2d(y, x, w, bias.defined() ? as_contiguous(bias) : bias, window);
  });
  return op.record(
      out, {input, weight, bias},
      [x_shape = x.shape(), w_shape = w.shape(), window, x = saved_for(weight, x), w = saved_for(input, w)](
          const Tensor& grad, const Node& node) {
        const Tensor g = as_image(grad);
        Gradients grads(3);
        if (node.needs(2)) grads[2] = sum(g, {0, 2, 3});
        if (node.needs(1)) {
          grads[1] = empty(w_shape, g);
          g.numel() == 0 ? fill(grads[1], 0) : kernels(g.device()).conv2d_weight_grad(grads[1], g, *x, window);
        }
        if (node.needs(0)) {
          grads[0] = computed_image(
              x_shape, g, [&](const Kernels& k, const Tensor& dx) { k.conv2d_input_grad(dx, g, *w, window); });
        }
        return grads;
      });
}

Tensor max_pool2d(const Tensor& input, Size2d kernel, Pool2dOptions options) {
  if (input.defined() && input.dim() == 3) return max_pool2d(input.unsqueeze(0), kernel, options).squeeze(0);
  const Op op("max_pool2d", input);
  const Window window = pool_window(op, input, kernel, options);
  const Shape shape = output_shape(op, input, input.size(1), window);
  const DType place = window.height * window.width <= 256 ? DType::uint8 : DType::int64;
  const Tensor places = should_record({&input, 1}) ? empty_image(shape, place, input.device()) : Tensor();
  const Tensor out = computed_image(
      shape, input, [&](const Kernels& k, const Tensor& y) { k.max_pool2d(y, places, as_image(input), window); });
  return op.record(out, {input}, [source = input.shape(), places = Saved(places), window](const Tensor& grad) {
    return Gradients{computed_image(source, grad, [&](const Kernels& k, const Tensor& dx) {
      k.max_pool2d_grad(dx, as_image(grad), *places, window);
    })};
  });
}

Tensor avg_pool2d(const Tensor& input, Size2d kernel, Pool2dOptions options) {
  if (input.defined() && input.dim() == 3) return avg_pool2d(input.unsqueeze(0), kernel, options).squeeze(0);
  const Op op("avg_pool2d", input);
  const Window window = pool_window(op, input, kernel, options);
  const Tensor out =
      computed_image(output_shape(op, input, input.size(1), window), input,
                     [&](const Kernels& k, const Tensor& y) { k.avg_pool2d(y, as_image(input), window); });
  return op.record(out, {input}, [source = input.shape(), window](const Tensor& grad) {
    return Gradients{computed_image(
        source, grad, [&](const Kernels& k, const Tensor& dx) { k.avg_pool2d_grad(dx, as_image(grad), window); })};
  });
}

}  // namespace shoal
