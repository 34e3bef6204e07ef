// Each of these ops is a weighted sum along the height and then one along the width, and only the weights differ. The
// gradient of such a sum is another, with targets and sources swapped.
#include "ops/resize.h"

#include <cmath>
#include <numeric>

#include "engine/autograd/formula.h"
#include "ops/op.h"
#include "ops/reduce.h"

namespace shoal {

using namespace detail;

namespace {

using Taps = std::vector<Tap>;

// Makes `size` places along `dim`. `nhwc` is the order in memory of the result, and of its gradient.
Tensor resample(const char* name, const Tensor& x, int dim, std::int64_t size, Taps taps, bool nhwc) {
  const Op op(name, x);
  const auto layout = [nhwc](const Shape& shape) { return nhwc ? channels_last(shape) : row_major(shape); };
  const Shape shape = with_size(x.shape(), dim, size), steps = layout(x.shape());
  Tensor out = empty(shape, layout(shape), x.dtype(), x.device());
  if (out.numel() != 0) {
    std::ranges::stable_sort(taps, {}, &Tap::target);
    std::vector<std::int64_t> starts(static_cast<std::size_t>(size) + 1);
    for (const Tap& tap : taps) ++starts[tap.target + 1];
    std::partial_sum(starts.begin(), starts.end(), starts.begin());
    op->resample(out, with_strides(x, steps), from_host(starts.data(), {size + 1}, DType::int64, x.device()),
                 from_host(taps.data(), {std::ssize(taps), sizeof(Tap)}, DType::uint8, x.device()),
                 {x.numel() / x.size(dim) / steps[dim], x.size(dim), steps[dim]});
  }
  for (Tap& tap : taps) std::swap(tap.target, tap.source);
  differentiable(op.record(out, {x}, [=, taps = std::move(taps), length = x.size(dim)](const Tensor& grad) {
    return Gradients{resample(name, grad, dim, length, taps, nhwc)};
  }));
  if (size != x.size(dim)) mark_if_across_rows(out, x, dim, name);
  return out;
}

// taps_of(from, to) gives the weights that make `to` places of `from`.
Tensor resize(const Op& op, const Tensor& x, Size2d size,
              const std::function<Taps(std::int64_t, std::int64_t)>& taps_of) {
  if (is_bfloat16(x)) return in_float32(x, [&](const Tensor& image) { return resize(op, image, size, taps_of); });
  op.require_floating({x});
  op.require(x.size(-2) > 0 && x.size(-1) > 0 && size.height > 0 && size.width > 0,
             "the input {} cannot become {} by {}: heights and widths must be at least 1.", x.shape(), size.height,
             size.width);
  const bool nhwc = x.dim() == 4 && x.size(1) > 1 && strides(x)[1] == 1;
  const auto along = [&](const Tensor& image, int from_end, std::int64_t to) {
    return resample(op.name(), image, x.dim() + from_end, to, taps_of(x.size(from_end), to), nhwc);
  };
  // The sum along the width is the slower one, so it gets the fewer lines.
  if (size.height > x.size(-2)) return along(along(x, -1, size.width), -2, size.height);
  return along(along(x, -2, size.height), -1, size.width);
}

// `step` is the distance in the source between two targets.
Taps nearest_taps(std::int64_t from, std::int64_t to, double step) {
  Taps taps;
  for (std::int64_t i = 0; i < to; ++i) {
    const float place = static_cast<float>(i) * static_cast<float>(step);  // in float, so that it rounds as PyTorch's
    taps.push_back({i, std::min(static_cast<std::int64_t>(place), from - 1), 1});
  }
  return taps;
}

Taps linear_taps(std::int64_t from, std::int64_t to, double step, bool align_corners) {
  if (align_corners) step = to == 1 ? 0 : static_cast<double>(from - 1) / static_cast<double>(to - 1);
  const double centre = align_corners ? 0 : 0.5;
  Taps taps;
  for (std::int64_t i = 0; i < to; ++i) {
    const double place =
        std::clamp((static_cast<double>(i) + centre) * step - centre, 0.0, static_cast<double>(from - 1));
    const auto left = static_cast<std::int64_t>(place);
    const double part = place - std::floor(place);
    taps.push_back({i, left, 1 - part});
    if (part > 0) taps.push_back({i, left + 1, part});
  }
  return taps;
}

Taps average_taps(std::int64_t from, std::int64_t to) {
  Taps taps;
  for (std::int64_t i = 0; i < to; ++i) {
    const std::int64_t first = i * from / to, end = ((i + 1) * from + to - 1) / to;
    for (std::int64_t j = first; j < end; ++j) taps.push_back({i, j, 1 / static_cast<double>(end - first)});
  }
  return taps;
}

}  // namespace

template <class>
Tensor interpolate(const Tensor& input, InterpolateOptions options) {
  const Op op("interpolate", input);
  op.require(input.dim() == 4, "the input has shape {}, but must be [N, C, H, W].", input.shape());
  const bool has_size = options.size.height != 0 || options.size.width != 0;
  op.require(has_size != options.scale_factor.has_value(), "give either size or scale_factor.");
  op.require(!options.align_corners || options.mode == Interpolation::bilinear,
             "align_corners needs .mode = Interpolation::bilinear.");
  const double factor = options.scale_factor.value_or(1);
  const auto scaled = [&](int dim) {
    const double size = static_cast<double>(input.size(dim)) * factor;
    op.require(factor > 0 && size < 0x1p62, "scale_factor is {}, but must be positive and give a size that fits.",
               factor);
    return static_cast<std::int64_t>(size);
  };
  return resize(
      op, input, has_size ? options.size : Size2d(scaled(2), scaled(3)), [&](std::int64_t from, std::int64_t to) {
        const double step = has_size || from == to ? static_cast<double>(from) / static_cast<double>(to) : 1 / factor;
        return options.mode == Interpolation::nearest ? nearest_taps(from, to, step)
                                                      : linear_taps(from, to, step, options.align_corners);
      });
}
SHOAL_INSTANTIATE(interpolate)

template <class>
Tensor adaptive_avg_pool2d(const Tensor& input, Size2d size) {
  const Op op("adaptive_avg_pool2d", input);
  op.require(input.dim() == 3 || input.dim() == 4, "the input has shape {}, but must be [N, C, H, W] or [C, H, W].",
             input.shape());
  // Whole planes that lie in one stretch are summed faster at once.
  if (size.height == 1 && size.width == 1 && is_floating(input.dtype()) && input.numel() != 0 && is_contiguous(input))
    return mean(input, {-2, -1}, true).to(input.dtype());
  return resize(op, input, size, average_taps);
}
SHOAL_INSTANTIATE(adaptive_avg_pool2d)

}  // namespace shoal
