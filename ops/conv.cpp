// Convolution and its two gradients. Each of the three is linear in two tensors, and has the others as its gradients.
#include "ops/conv.h"

#include "engine/autograd/formula.h"
#include "engine/meta/meta.h"
#include "engine/pager.h"
#include "ops/images.h"
#include "ops/math.h"
#include "ops/reduce.h"

namespace shoal {

using namespace detail;

namespace {

Tensor input_gradient(const char* name, const Tensor& grad, const Tensor& weight, const Shape& shape,
                      const Window& window);
Tensor weight_gradient(const char* name, const Tensor& grad, const Tensor& input, const Shape& shape,
                       const Shape& order, const Window& window);

// cuDNN's fast kernels read a weight with its channels last, as they do an image. float64 has no such kernels.
bool reads_channels_last(const Tensor& weight) {
  return acts_as_gpu(weight.device()) && weight.dtype() != DType::float64;
}

// The weight as its device's kernels read it. The gradient keeps this, so that it is transposed at most once.
Tensor as_filters(const Tensor& weight) {
  return copied_from(weight, reads_channels_last(weight) ? as_image(weight) : as_contiguous(weight));
}

// The strides in which the kernels write a weight's gradient: on a GPU, the weight's own.
Shape gradient_order(const Tensor& weight) {
  return acts_as_gpu(weight.device()) ? dense_strides(weight) : row_major(weight.shape());
}

// autocast(weight). On a GPU, the copies that round the weight and widen its gradient also do the transposing.
Tensor autocast_filters(const Tensor& weight) {
  if (!task_context().autocast || weight.dtype() != DType::float32 || !reads_channels_last(weight))
    return autocast(weight);
  const Tensor rounded = copied_from(weight, empty_image(weight.shape(), DType::bfloat16, weight.device()));
  copy_into(rounded, weight);
  return differentiable(record("cast", rounded, {weight}, [order = dense_strides(weight)](const Tensor& grad) {
    if (creating_graph()) return Gradients{grad.to(DType::float32)};
    const Tensor wide = empty(grad.shape(), order, DType::float32, grad.device());
    copy_into(wide, grad);
    return Gradients{wide};
  }));
}

// The image in NHWC, at its place in the graph.
Tensor packed(const Tensor& image) {
  const Tensor copy = as_image(image);
  if (impl(copy).storage == impl(image).storage) return image;
  return differentiable(record("contiguous", copy, {image}, [](const Tensor& grad) { return Gradients{grad}; }));
}

Tensor convolved(const char* name, const Tensor& input, const Tensor& weight, const Tensor& bias, const Shape& shape,
                 const Window& window) {
  const Tensor x = as_image(input), w = as_filters(weight);
  const Tensor out = computed_image(shape, x, [&](const Kernels& k, const Tensor& y) {
    k.conv2d(y, x, w, bias.defined() ? as_contiguous(bias) : bias, window);
  });
  return differentiable(record(name, out, {input, weight, bias},
                               [name, window, order = gradient_order(weight), x = saved_for(weight, x),
                                w = saved_for(input, w)](const Tensor& grad, const Node& node) {
                                 const Tensor g = packed(grad);
                                 Gradients grads(3);
                                 if (node.needs(2)) grads[2] = sum(g, {0, 2, 3});
                                 if (node.needs(1))
                                   grads[1] = weight_gradient(name, g, node.input(0, *x), node.slot_of(1).shape, order,
                                                              window);
                                 if (node.needs(0))
                                   grads[0] = input_gradient(name, g, node.input(1, *w), node.slot_of(0).shape, window);
                                 return grads;
                               }));
}

Tensor input_gradient(const char* name, const Tensor& grad, const Tensor& weight, const Shape& shape,
                      const Window& window) {
  const Tensor g = as_image(grad), w = as_filters(weight);
  const Tensor out =
      computed_image(shape, g, [&](const Kernels& k, const Tensor& dx) { k.conv2d_input_grad(dx, g, w, window); });
  return differentiable(
      record(name, out, {grad, weight},
             [name, window, order = gradient_order(weight), g = saved_for(weight, g), w = saved_for(grad, w)](
                 const Tensor& outer, const Node& node) {
               const Tensor x = packed(outer);
               return Gradients{
                   node.needs(0) ? convolved(name, x, node.input(1, *w), {}, node.slot_of(0).shape, window) : Tensor(),
                   node.needs(1) ? weight_gradient(name, node.input(0, *g), x, node.slot_of(1).shape, order, window)
                                 : Tensor()};
             }));
}

Tensor weight_gradient(const char* name, const Tensor& grad, const Tensor& input, const Shape& shape,
                       const Shape& order, const Window& window) {
  const Tensor g = as_image(grad), x = as_image(input), out = empty(shape, order, g.dtype(), g.device());
  g.numel() == 0 ? fill(out, 0) : kernels(g.device()).conv2d_weight_grad(out, g, x, window);
  return differentiable(record(
      name, out, {grad, input},
      [name, window, g = saved_for(input, g), x = saved_for(grad, x)](const Tensor& w, const Node& node) {
        return Gradients{
            node.needs(0) ? convolved(name, node.input(1, *x), w, {}, node.slot_of(0).shape, window) : Tensor(),
            node.needs(1) ? input_gradient(name, node.input(0, *g), w, node.slot_of(1).shape, window) : Tensor()};
      }));
}

void require_bias(const Op& op, const Tensor& bias, const Tensor& weight, std::int64_t channels) {
  if (!bias.defined()) return;
  op.require(bias.shape() == Shape{channels}, "the bias {} does not fit the weight {}.", bias.shape(), weight.shape());
}

template <class Options>
Window window_of(const Tensor& weight, const Options& options) {
  return {weight.size(2),          weight.size(3),         options.stride.height,
          options.stride.width,    options.padding.height, options.padding.width,
          options.dilation.height, options.dilation.width, options.groups};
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
  require_bias(op, bias, weight, weight.size(0));
  Tensor x = autocast(input);
  if (options.padding_mode != PadMode::zeros) {
    const Size2d padding = std::exchange(options.padding, 0);
    x = pad(x, {padding.width, padding.width, padding.height, padding.height}, options.padding_mode);
  }
  const Window window = window_of(weight, options);
  Tensor out = convolved(op.name(), x, autocast_filters(weight), autocast(bias),
                         output_shape(op, x, weight.size(0), window), window);
  // With the rows among the channels, a group for each keeps them apart.
  if (const std::int64_t rows = impl(input).batch.rows; rows > 1 && options.groups % rows != 0)
    mark_if_across_rows(out, input, 1, op.name());
  for (const int dim : {2, 3}) {
    if (weight.size(dim) > 1) mark_if_across_rows(out, input, dim, op.name());
  }
  return out;
}

template <class>
Tensor conv_transpose2d(const Tensor& input, const Tensor& weight, const Tensor& bias, ConvTranspose2dOptions options) {
  const Op op("conv_transpose2d", input, weight, bias);
  if (input.dim() == 3) return conv_transpose2d(input.unsqueeze(0), weight, bias, options).squeeze(0);
  op.require_floating({input, weight, bias});
  require_image(op, input);
  op.require(weight.dim() == 4 && weight.numel() > 0 && options.groups > 0 && weight.size(0) % options.groups == 0 &&
                 weight.size(0) == input.size(1),
             "the weight {} must be [in, out / groups, height, width], with `in` the channels of the input {} and a "
             "multiple of the {} groups.",
             weight.shape(), input.shape(), options.groups);
  const std::int64_t channels = weight.size(1) * options.groups;
  require_bias(op, bias, weight, channels);
  const Window w = window_of(weight, options);
  const auto side = [&](int dim, std::int64_t stride, std::int64_t padding, std::int64_t dilation, std::int64_t extra) {
    op.require(std::min(stride, dilation) > 0 && padding >= 0 && std::max({stride, dilation, padding}) <= 1 << 16 &&
                   extra >= 0 && extra < std::max(stride, dilation),
               "the stride {} and dilation {} must be from 1 to 65536, the padding {} from 0 to that, and the "
               "output_padding {} less than the larger of the first two.",
               stride, dilation, padding, extra);
    const std::int64_t size =
        (input.size(dim) - 1) * stride - 2 * padding + dilation * (weight.size(dim) - 1) + extra + 1;
    op.require(size > 0, "the padding {} leaves nothing of the output for the input {}.", padding, input.shape());
    return size;
  };
  const Size2d extra = options.output_padding;
  const Shape shape{input.size(0), channels, side(2, w.stride_y, w.pad_y, w.dilation_y, extra.height),
                    side(3, w.stride_x, w.pad_x, w.dilation_x, extra.width)};
  // The kernels expect the size that a convolution of the result would have.
  const Shape missing{0, extra.width / w.stride_x, 0, extra.height / w.stride_y};
  const Tensor x = autocast(input);
  const Tensor out =
      input_gradient(op.name(), missing == Shape{0, 0, 0, 0} ? x : pad(x, missing), autocast_filters(weight), shape, w);
  return bias.defined() ? out + autocast(bias).reshape({channels, 1, 1}) : out;
}

template <class>
Tensor conv1d(const Tensor& input, const Tensor& weight, const Tensor& bias, Conv1dOptions options) {
  const Op op("conv1d", input, weight, bias);
  op.require(weight.dim() == 3, "the weight {} must be [out, in / groups, length].", weight.shape());
  op.require_floating({input, weight, bias});
  const double reach = static_cast<double>(options.dilation) * static_cast<double>(weight.size(2) - 1) + 1;
  return as_one_row(op.name(), input, reach - 2 * static_cast<double>(options.padding), [&](const Tensor& x) {
    op.require(options.groups <= 0 || input.size(-2) == weight.size(1) * options.groups,
               "input {} has {} channels but the weight {} expects {}. If the channels are last, transpose(-1, -2) it.",
               input.shape(), input.size(-2), weight.shape(), weight.size(1) * options.groups);
    return conv2d(
        x, weight.unsqueeze(2), bias,
        {{1, options.stride}, {0, options.padding}, {1, options.dilation}, options.groups, true, options.padding_mode});
  });
}

template <class>
void channels_last_(const std::vector<Tensor>& parameters) {
  for (const Tensor& weight : parameters) {
    require(weight.defined(), "channels_last_: a parameter is undefined.");
    if (weight.dim() != 4 || !is_floating(weight.dtype()) || !reads_channels_last(weight)) continue;
    Leaf& leaf = leaf_of("channels_last_", weight);
    const Tensor values = as_image(weight), grad = leaf.grad.defined() ? as_image(leaf.grad) : Tensor();
    replace_data(weight, values);
    leaf.strides = dense_strides(weight);
    leaf.grad = grad;
  }
}

SHOAL_INSTANTIATE(channels_last_)
SHOAL_INSTANTIATE(conv_transpose2d)
SHOAL_INSTANTIATE(conv1d)

}  // namespace shoal
