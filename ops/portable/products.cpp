// Matrix products and convolutions as their definitions read. They check the tuned kernels, and serve the dtypes that
// those leave out.
#include "engine/copy.h"
#include "engine/runtime/slow_bfloat16.h"
#include "ops/convert.h"
#include "ops/portable/image.h"

namespace shoal::detail::SHOAL_BACKEND {
namespace {

template <class T>
void multiply(In out, In a, In b, In bias) {
  using Total = std::conditional_t<std::integral<T>, T, double>;
  const int64_t rows = out.size(-2), columns = out.size(-1), depth = a.size(-1);
  const int64_t a_batch = a.dim() == 3 ? strides(a)[0] : 0, a_row = strides(a)[-2], a_step = strides(a)[-1];
  const int64_t b_batch = b.dim() == 3 ? strides(b)[0] : 0, b_step = strides(b)[-2], b_column = strides(b)[-1];
  const T *left = data<T>(a), *right = data<T>(b), *shift = data<T>(bias);
  T* to = data<T>(out);
  launch::each(out.device(), out.numel(), depth, [=] SHOAL_DEVICE(int64_t i) {
    const int64_t column = i % columns, row = i / columns % rows, batch = i / columns / rows;
    const T *x = left + batch * a_batch + row * a_row, *y = right + batch * b_batch + column * b_column;
    Total sum = shift ? shift[column] : T(0);
    for (int64_t k = 0; k < depth; ++k) sum += Total(x[k * a_step]) * Total(y[k * b_step]);
    to[i] = T(sum);
  });
}

template <class T>
struct Convolution {
  static void forward(In out, In input, In weight, In bias, Window window) {
    const Image source(input), target(out);
    const int64_t inputs = weight.size(1), outputs = target.channels / window.groups,
                  area = window.height * window.width;
    const T *from = data<T>(input), *w = data<T>(weight), *b = data<T>(bias);
    T* to = data<T>(out);
    launch::each(out.device(), out.numel(), inputs * area, [=] SHOAL_DEVICE(int64_t i) {
      const Pixel p = target.pixel(i);
      double sum = b ? b[p.c] : T(0);
      for_inputs(window, source, p.y, p.x, [&](int64_t place, int64_t y, int64_t x) {
        const T* pixel = from + source.at(p.n, y, x, p.c / outputs * inputs);
        for (int64_t c = 0; c < inputs; ++c) sum += double(pixel[c]) * w[(p.c * inputs + c) * area + place];
      });
      to[i] = T(sum);
    });
  }

  static void input_grad(In out, In grad, In weight, Window window) {
    const Image source(grad), target(out);
    const int64_t inputs = weight.size(1), outputs = source.channels / window.groups,
                  area = window.height * window.width;
    const T *from = data<T>(grad), *w = data<T>(weight);
    T* to = data<T>(out);
    launch::each(out.device(), out.numel(), outputs * area, [=] SHOAL_DEVICE(int64_t i) {
      const Pixel p = target.pixel(i);
      const int64_t first = p.c / inputs * outputs, c = p.c % inputs;
      double sum = 0;
      for_outputs(window, source, p.y, p.x, [&](int64_t place, int64_t y, int64_t x) {
        const T* pixel = from + source.at(p.n, y, x, 0);
        for (int64_t o = first; o < first + outputs; ++o) sum += double(pixel[o]) * w[(o * inputs + c) * area + place];
      });
      to[i] = T(sum);
    });
  }

  static void weight_grad(In out, In grad, In input, Window window) {
    const Image source(input), target(grad);
    const int64_t inputs = out.size(1), outputs = target.channels / window.groups, area = window.height * window.width;
    const int64_t lines = grad.size(0) * target.height;
    const T *from = data<T>(input), *g = data<T>(grad);
    T* to = data<T>(out);
    launch::each(out.device(), out.numel(), lines * target.width, [=] SHOAL_DEVICE(int64_t i) {
      const int64_t o = i / area / inputs, c = o / outputs * inputs + i / area % inputs;
      const int64_t down = i % area / window.width * window.dilation_y - window.pad_y;
      const int64_t across = i % window.width * window.dilation_x - window.pad_x;
      double sum = 0;
      for (int64_t line = 0; line < lines; ++line) {
        const int64_t n = line / target.height, out_y = line % target.height, y = out_y * window.stride_y + down;
        for (int64_t out_x = 0; out_x < target.width && y >= 0 && y < source.height; ++out_x) {
          const int64_t x = out_x * window.stride_x + across;
          if (x >= 0 && x < source.width) sum += double(g[target.at(n, out_y, out_x, o)]) * from[source.at(n, y, x, c)];
        }
      }
      to[i] = T(sum);
    });
  }
};

// For a device with no bfloat16 products: kernel(out, inputs...) on copies in float32, which holds each product of two
// bfloat16 exactly.
template <class Kernel, class... Inputs>
void on_float32_copies(Kernel kernel, In out, const Inputs&... inputs) {
  say_bfloat16_is_slow(out.device());
  const Tensor result = out.dtype() == DType::float32 ? out : empty_like(out, DType::float32);
  kernel(result, (inputs.defined() ? converted(inputs, DType::float32) : inputs)...);
  if (out.dtype() != DType::float32) copy_into(out, result);
}

// Converting keeps the order in memory, which for a batch of matrices must have the batch outermost.
Tensor batch_outermost(In x) {
  return x.dim() == 3 && x.size(0) > 1 && dense_strides(x)[0] != x.numel() / x.size(0) ? as_contiguous(x) : x;
}

}  // namespace

void Portable::matmul(In out, In a, In b, In bias) const {
  if (a.dtype() == DType::bfloat16)
    return on_float32_copies([&](auto... wide) { matmul(wide...); }, out, batch_outermost(a), batch_outermost(b), bias);
  dispatch_wide(out.dtype(), [&]<class T>(T) { multiply<T>(out, a, b, bias); });
}

void Portable::add_matmul(In out, In a, In b) const {
  const Tensor product = empty(out.shape(), out);
  matmul(product, a, b, {});
  add_into(out, product);
}

void Portable::conv2d(In out, In x, In weight, In bias, const Window& window) const {
  if (out.dtype() == DType::bfloat16)
    return on_float32_copies([&](auto... wide) { conv2d(wide..., window); }, out, x, weight, bias);
  dispatch_floating(out.dtype(), [&]<class T>(T) { Convolution<T>::forward(out, x, weight, bias, window); });
}

void Portable::conv2d_input_grad(In out, In grad, In weight, const Window& window) const {
  if (out.dtype() == DType::bfloat16)
    return on_float32_copies([&](auto... wide) { conv2d_input_grad(wide..., window); }, out, grad, weight);
  dispatch_floating(out.dtype(), [&]<class T>(T) { Convolution<T>::input_grad(out, grad, weight, window); });
}

void Portable::conv2d_weight_grad(In out, In grad, In x, const Window& window) const {
  if (out.dtype() == DType::bfloat16)
    return on_float32_copies([&](auto... wide) { conv2d_weight_grad(wide..., window); }, out, grad, x);
  dispatch_floating(out.dtype(), [&]<class T>(T) { Convolution<T>::weight_grad(out, grad, x, window); });
}

}  // namespace shoal::detail::SHOAL_BACKEND
