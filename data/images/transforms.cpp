// Cropping, flipping, resizing and tiling images.
#include <algorithm>
#include <cmath>
#include <numeric>

#include "data/images/codecs.h"
#include "ops/create.h"
#include "ops/index.h"
#include "ops/op.h"

namespace shoal::data {

using namespace detail;

namespace {

Size2d size_of_image(const char* op, const Tensor& image) {
  require(image.dim() >= 2 && image.size(-2) > 0 && image.size(-1) > 0,
          "{}: the image has shape {}, but must be [..., height, width] with at least one pixel.", op, image.shape());
  return {image.size(-2), image.size(-1)};
}

// The rows and columns that a crop of this size leaves over.
Size2d margin_of(const char* op, const Tensor& image, Size2d size) {
  const Size2d whole = size_of_image(op, image);
  require(size.height > 0 && size.width > 0, "{}: the size is {} by {}, but must be at least 1 by 1.", op, size.height,
          size.width);
  require(size.height <= whole.height && size.width <= whole.width,
          "{}: {} by {} does not fit in the image {}. Resize or pad the image first.", op, size.height, size.width,
          image.shape());
  return {whole.height - size.height, whole.width - size.width};
}

// A new pixel is the weighted sum of the old ones from `first` on.
template <class Real>
struct Window {
  std::int64_t first;
  std::vector<Real> weights;
};

// The weights are a triangle around the new pixel's centre. It reaches one pixel to each side: an old one or a new
// one, whichever is wider.
template <class Real>
std::vector<Window<Real>> windows_for(std::int64_t from, std::int64_t to) {
  const double step = static_cast<double>(from) / static_cast<double>(to), reach = std::max(step, 1.0);
  std::vector<Window<Real>> windows;
  for (std::int64_t i = 0; i < to; ++i) {
    const double centre = (static_cast<double>(i) + 0.5) * step - 0.5;
    Window<Real> window{std::max<std::int64_t>(0, std::llround(std::floor(centre - reach)) + 1), {}};
    double total = 0;
    for (std::int64_t j = window.first; j < from && static_cast<double>(j) < centre + reach; ++j) {
      total += window.weights.emplace_back(static_cast<Real>(reach - std::abs(static_cast<double>(j) - centre)));
    }
    for (Real& weight : window.weights) weight = static_cast<Real>(weight / total);
    windows.push_back(std::move(window));
  }
  return windows;
}

// Between contiguous tensors on the host. It makes one row at a time, since a photo as floats would take four times
// its memory, and longer to convert than to resize.
template <class T, class Real>
void resample(const Tensor& out, const Tensor& image) {
  const std::int64_t height = image.size(-2), width = image.size(-1);
  const auto rows = windows_for<Real>(height, out.size(-2)), columns = windows_for<Real>(width, out.size(-1));
  std::vector<Real> buffer(static_cast<std::size_t>(width));
  Real* const line = buffer.data();
  T* to = detail::data<T>(out);
  for (std::int64_t plane = 0; plane < image.numel() / (height * width); ++plane) {
    for (const Window<Real>& row : rows) {
      std::ranges::fill(buffer, Real(0));
      const T* from = detail::data<T>(image) + (plane * height + row.first) * width;
      for (const Real weight : row.weights) {
#pragma omp simd
        for (std::int64_t x = 0; x < width; ++x) line[x] += weight * static_cast<Real>(from[x]);
        from += width;
      }
      for (const Window<Real>& column : columns) {
        const Real half = std::integral<T> ? 0.5 : 0;  // so that the cast rounds
        *to++ =
            static_cast<T>(std::inner_product(column.weights.begin(), column.weights.end(), line + column.first, half));
      }
    }
  }
}

}  // namespace

template <class>
Tensor crop(const Tensor& image, std::int64_t top, std::int64_t left, Size2d size) {
  const Size2d margin = margin_of("crop", image, size);
  require(top >= 0 && left >= 0 && top <= margin.height && left <= margin.width,
          "crop: top is {} and left {}, but for {} by {} of the image {} they must be from 0 to {} and to {}.", top,
          left, size.height, size.width, image.shape(), margin.height, margin.width);
  return image.narrow(-2, top, size.height).narrow(-1, left, size.width);
}
SHOAL_INSTANTIATE(crop)

template <class>
Tensor center_crop(const Tensor& image, Size2d size) {
  const Size2d margin = margin_of("center_crop", image, size);
  // A half goes to the even neighbour, as in torchvision.
  const auto half = [](std::int64_t pixels) { return std::llrint(static_cast<double>(pixels) / 2); };
  return crop(image, half(margin.height), half(margin.width), size);
}
SHOAL_INSTANTIATE(center_crop)

template <class>
Tensor random_crop(const Tensor& image, Size2d size) {
  const Size2d margin = margin_of("random_crop", image, size);
  const auto up_to = [&](std::int64_t last) {
    return randint(0, last + 1, {}, {.device = host_for(image.device())}).item<std::int64_t>();
  };
  const std::int64_t top = up_to(margin.height), left = up_to(margin.width);
  return crop(image, top, left, size);
}
SHOAL_INSTANTIATE(random_crop)

template <class>
Tensor horizontal_flip(const Tensor& image) {
  size_of_image("horizontal_flip", image);
  return flip(image, -1);
}
SHOAL_INSTANTIATE(horizontal_flip)

template <class>
Tensor random_horizontal_flip(const Tensor& image, double probability) {
  size_of_image("random_horizontal_flip", image);
  require(probability >= 0 && probability <= 1,
          "random_horizontal_flip: the probability is {}, but must be from 0 to 1.", probability);
  return rand({}, {.device = host_for(image.device())}).item() < probability ? flip(image, -1) : image;
}
SHOAL_INSTANTIATE(random_horizontal_flip)

template <class>
Tensor resize(const Tensor& image, Size2d size) {
  const Op op("resize", image);
  size_of_image("resize", image);
  op.require(size.height > 0 && size.width > 0, "the size is {} by {}, but must be at least 1 by 1.", size.height,
             size.width);
  op.require(image.dtype() == DType::uint8 || is_floating(image.dtype()),
             "the image is {}, but must be uint8 or floating. For a map of classes, which must not be averaged, use "
             "interpolate on its float32 copy.",
             image.dtype());
  op.require(!image.requires_grad() || !task_context().recording,
             "the image requires a gradient, and resize has none. Use interpolate, or detach() the image.");
  const Shape shape = with_size(with_size(image.shape(), image.dim() - 2, size.height), image.dim() - 1, size.width);
  const Tensor source = image.detach().to(host_for(image.device())).contiguous();
  const Tensor out = empty(shape, image.dtype(), source.device());
  if (image.dtype() == DType::uint8) resample<std::uint8_t, float>(out, source);
  if (image.dtype() == DType::float32) resample<float, float>(out, source);
  if (image.dtype() == DType::float64) resample<double, double>(out, source);
  return out.to(image.device());
}
SHOAL_INSTANTIATE(resize)

template <class>
Tensor resize_shorter_side(const Tensor& image, std::int64_t length) {
  const auto [height, width] = size_of_image("resize_shorter_side", image);
  const std::int64_t shorter = std::min(height, width);
  require(length > 0 && length <= INT64_MAX / std::max(height, width),
          "resize_shorter_side: the length is {}, but must be positive and give a size that fits.", length);
  return resize(image, {height * length / shorter, width * length / shorter});
}
SHOAL_INSTANTIATE(resize_shorter_side)

template <class>
Tensor make_grid(const Tensor& batch, GridOptions options) {
  require(batch.dim() == 4 && batch.numel() > 0,
          "make_grid: the batch has shape {}, but must be [count, channels, height, width], and not empty.",
          batch.shape());
  require(options.columns > 0 && options.padding >= 0,
          "make_grid: columns is {} and padding {}, but they must be at least 1 and 0.", options.columns,
          options.padding);
  const std::int64_t count = batch.size(0), columns = std::min(options.columns, count), gap = options.padding;
  const std::int64_t rows = (count + columns - 1) / columns;
  // Each tile brings the gap on its left and above it. Blank tiles fill the last row.
  const Tensor tiles = pad(batch, {gap, 0, gap, 0, 0, 0, 0, rows * columns - count}, options.pad_value);
  const std::int64_t channels = tiles.size(1), height = tiles.size(2), width = tiles.size(3);
  const Tensor sheet = tiles.reshape({rows, columns, channels, height, width}).permute({2, 0, 3, 1, 4});
  return pad(sheet.reshape({channels, rows * height, columns * width}), {0, gap, 0, gap}, options.pad_value);
}
SHOAL_INSTANTIATE(make_grid)

}  // namespace shoal::data
