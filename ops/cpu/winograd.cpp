// 3 x 3 convolutions by Winograd's method. A tile of the output has 16 or 36 points (winograd.h), and summed over the
// channels, each point is a matrix product. An infinity or NaN in the input gives NaN all over its tiles.
//
// So each pass has three phases: spread both operands over the points, multiply at each point, and fold the points.
#include "ops/cpu/winograd.h"

#include "engine/copy.h"
#include "ops/cpu/tile.h"
#include "ops/portable/image.h"

namespace shoal::detail::cpu::winograd {
namespace {

// An image, cut into the tiles of an output.
template <int64_t side>
struct Tiled {
  Tiled(const Tensor& tensor, const Tensor& output, int64_t pad_y, int64_t pad_x)
      : image(tensor),
        first(data<float>(tensor)),
        down(ceil_div(output.size(2), side)),
        across(ceil_div(output.size(3), side)),
        count(output.size(0) * down * across),
        top(-pad_y),
        left(-pad_x) {}

  // Where each pixel of a tile's square starts; `outside` for those beyond the image.
  template <int64_t width>
  std::array<float*, width * width> pixels(int64_t tile, float* outside) const {
    const int64_t line = tile / across, n = line / down;
    const int64_t first_y = top + side * (line - n * down), first_x = left + side * (tile - line * across);
    std::array<float*, width * width> found;
    auto* next = found.data();
    for (int64_t y = first_y; y < first_y + width; ++y) {
      for (int64_t x = first_x; x < first_x + width; ++x)
        *next++ = y >= 0 && y < image.height && x >= 0 && x < image.width ? first + image.at(n, y, x, 0) : outside;
    }
    return found;
  }

  Image image;
  float* first;
  int64_t down, across, count, top, left;
};

// Rows that lie a power of two apart would all fall into the same few cache lines.
int64_t padded(int64_t floats) { return floats + 16; }

// One matrix for each point.
struct Spread {
  float* at(int64_t point) const { return first + point * stride; }

  float* first;
  int64_t stride;
};

// For tiles of `side` x `side`, whose patches are `width` x `width`.
template <int64_t side>
struct Passes {
  static constexpr int64_t width = side + 2, points = width * width;
  using Map = Matrices<side>;
  using Pixels = std::array<float*, side * side>;  // where those of a tile start

  // ---- Phase 1: spreading

  // The input's patches under `count` tiles, as [tile][channel].
  static void spread_patches(Spread patches, const Tiled<side>& input, int64_t first, int64_t count, float* zeros) {
    const int64_t channels = input.image.channels;
    for (int64_t tile = 0; tile < count; ++tile) {
      const auto pixels = input.template pixels<width>(first + tile, zeros);
      for (int64_t c = 0; c < channels; c += lane_count) {
        transform<width, width, Map::spread_input>(
            [&](auto y, auto x) { return load(pixels[y * width + x] + c); },
            [&](auto y, auto x, Floats value) { store(patches.at(y * width + x) + tile * channels + c, value); });
      }
    }
  }

  // The output's gradient on `count` tiles, for the 16 channels from `channel` on, as [tile][16].
  static void spread_gradient(Spread panels, const Pixels* tiles, int64_t count, int64_t channel) {
    for (int64_t at = 0; at < count * tile_columns; at += lane_count) {
      transform<side, width, Map::spread_output>(
          [&](auto y, auto x) { return load(tiles[at / tile_columns][y * side + x] + channel + at % tile_columns); },
          [&](auto y, auto x, Floats value) { store(panels.at(y * width + x) + at, value); });
    }
  }

  // The filters as panels: [16 outputs][point][input][16]. `reversed` turns them round, for the input's gradient.
  static Tensor spread_filters(const Tensor& weight, bool reversed) {
    const int64_t outputs = weight.size(reversed ? 1 : 0), inputs = weight.size(reversed ? 0 : 1);
    const int64_t output_stride = reversed ? 9 : inputs * 9, input_stride = reversed ? outputs * 9 : 9;
    Tensor panels = empty({outputs * points * inputs}, weight);
    parallel_for(outputs / tile_columns, inputs * 256, [&](int64_t begin, int64_t end) {
      vectorized([&, from = data<float>(weight), to = data<float>(panels)] {
        for (int64_t i = begin * inputs * 2; i < end * inputs * 2; ++i) {
          const int64_t panel = i / 2 / inputs, c = i / 2 % inputs, half = i % 2 * lane_count;
          const float* filter = from + (panel * tile_columns + half) * output_stride + c * input_stride;
          const auto tap = [&](auto y, auto x) {
            const float* at = filter + (reversed ? 8 - y * 3 - x : y * 3 + x);
            const int64_t s = output_stride;
            return Floats{at[0], at[s], at[2 * s], at[3 * s], at[4 * s], at[5 * s], at[6 * s], at[7 * s]};
          };
          transform<3, width, Map::spread_filter>(tap, [&](auto y, auto x, Floats value) {
            store(to + ((panel * points + y * width + x) * inputs + c) * tile_columns + half, value);
          });
        }
      });
    });
    return panels;
  }

  // The panels of the 16 output channels from `channel` on, among all that lie as spread_filters() has them.
  static Spread filters_from(int64_t channel, float* panels, int64_t inputs) {
    return {panels + channel * points * inputs, tile_columns * inputs};
  }

  // ---- Phase 2: a matrix product at each point

  // [tiles][16] = [tiles][inputs] by [inputs][16], for up to 6 tiles.
  static void multiply_by_filters(Spread products, Spread patches, Spread filters, int64_t tiles, int64_t inputs) {
    for (int64_t point = 0; point < points; ++point) {
      multiply_tile({products.at(point),
                     tile_columns,
                     nullptr,
                     0,
                     {patches.at(point), 0, inputs, 1},
                     tiles,
                     filters.at(point),
                     inputs});
    }
  }

  // [inputs][16] = [inputs][tiles] by [tiles][16], added to the sums so far unless they are `fresh`.
  static void multiply_by_gradient(Spread sums, bool fresh, Spread patches, Spread gradient, int64_t tiles,
                                   int64_t inputs) {
    for (int64_t point = 0; point < points; ++point) {
      for (int64_t c = 0; c < inputs; c += tile_rows) {
        float* to = sums.at(point) + c * tile_columns;
        multiply_tile({to,
                       tile_columns,
                       fresh ? nullptr : to,
                       tile_columns,
                       {patches.at(point) + c, 0, 1, inputs},
                       std::min(tile_rows, inputs - c),
                       gradient.at(point),
                       tiles});
      }
    }
  }

  // ---- Phase 3: folding

  // Into the 16 channels from `channel` on of `count` tiles of the output.
  static void fold_tiles(const Pixels* tiles, int64_t count, int64_t channel, Spread products, const float* bias) {
    for (int64_t at = 0; at < count * tile_columns; at += lane_count) {
      const int64_t c = channel + at % tile_columns;
      const Floats shift = bias ? load(bias + c) : Floats{};
      transform<width, side, Map::fold_output>(
          [&](auto y, auto x) { return load(products.at(y * width + x) + at); },
          [&](auto y, auto x, Floats value) { store(tiles[at / tile_columns][y * side + x] + c, value + shift); });
    }
  }

  // Into the weight's gradient. Each row of `sums` is one thread's, and lies as spread_filters() has it.
  static void fold_filters(const Tensor& out, const Tensor& sums) {
    const int64_t outputs = out.size(0), inputs = out.size(1), parts = sums.size(0), size = sums.size(1);
    parallel_for(outputs / tile_columns, inputs * 256, [&](int64_t begin, int64_t end) {
      vectorized([&, from = data<float>(sums), to = data<float>(out)] {
        for (int64_t i = begin * inputs * 2; i < end * inputs * 2; ++i) {
          const int64_t panel = i / 2 / inputs, c = i / 2 % inputs, half = i % 2 * lane_count;
          const auto total = [&](auto y, auto x) {
            const float* at = from + ((panel * points + y * width + x) * inputs + c) * tile_columns + half;
            Floats sum = load(at);
            for (int64_t part = 1; part < parts; ++part) sum += load(at + part * size);
            return sum;
          };
          float* filter = to + ((panel * tile_columns + half) * inputs + c) * 9;
          transform<width, 3, Map::fold_filter>(total, [&](auto y, auto x, Floats value) {
            for (int64_t lane = 0; lane < lane_count; ++lane) filter[lane * inputs * 9 + y * 3 + x] = value[lane];
          });
        }
      });
    });
  }

  // ---- The passes, a block of tiles at a time, so that what is spread stays in the cache

  static void convolve(const Tensor& out, const Tensor& x, const Tensor& weight, bool reversed, const float* bias,
                       int64_t pad_y, int64_t pad_x) {
    constexpr int64_t block = 4 * tile_rows, area = tile_rows * tile_columns;
    const Tensor filters = spread_filters(weight, reversed);
    const Tiled<side> input(x, out, pad_y, pad_x), output(out, out, 0, 0);
    const int64_t inputs = x.size(1), outputs = out.size(1), stride = padded(block * inputs);
    parallel_for(ceil_div(output.count, tile_rows), inputs * outputs * tile_rows, [&](int64_t begin, int64_t end) {
      const Tensor scratch = empty({points * stride}, x), spare = filled({inputs + outputs}, 0, x.dtype(), x.device());
      const Spread patches{data<float>(scratch), stride};
      vectorized([&, zeros = data<float>(spare), panels = data<float>(filters)] {
        const int64_t last = std::min(end * tile_rows, output.count);
        for (int64_t first = begin * tile_rows; first < last; first += block) {
          const int64_t count = std::min(block, last - first);
          Pixels tiles[block];
          for (int64_t tile = 0; tile < count; ++tile)
            tiles[tile] = output.template pixels<side>(first + tile, zeros + inputs);
          spread_patches(patches, input, first, count, zeros);
          for (int64_t channel = 0; channel < outputs; channel += tile_columns) {
            for (int64_t top = 0; top < count; top += tile_rows) {
              const int64_t rows = std::min(tile_rows, count - top);
              alignas(64) float products[points * area];
              multiply_by_filters({products, area}, {patches.first + top * inputs, stride},
                                  filters_from(channel, panels, inputs), rows, inputs);
              fold_tiles(tiles + top, rows, channel, {products, area}, bias);
            }
          }
        }
      });
    });
  }

  // The first two phases of the weight's gradient, over tiles [begin, end).
  static void sum_over_tiles(float* sums, const Tiled<side>& input, const Tiled<side>& grad, int64_t begin, int64_t end,
                             const Tensor& like) {
    constexpr int64_t block = 48;
    const int64_t inputs = input.image.channels, outputs = grad.image.channels;
    const int64_t stride = padded(block * inputs), panel_stride = padded(block * tile_columns);
    const Tensor scratch = empty({points * (stride + panel_stride)}, like);
    const Tensor spare = filled({std::max(inputs, outputs)}, 0, like.dtype(), like.device());
    vectorized([&, memory = data<float>(scratch), zeros = data<float>(spare)] {
      const Spread patches{memory, stride}, gradient{patches.at(points), panel_stride};
      for (int64_t first = begin; first < end; first += block) {
        const int64_t count = std::min(block, end - first);
        Pixels tiles[block];
        for (int64_t tile = 0; tile < count; ++tile) tiles[tile] = grad.template pixels<side>(first + tile, zeros);
        spread_patches(patches, input, first, count, zeros);
        for (int64_t channel = 0; channel < outputs; channel += tile_columns) {
          spread_gradient(gradient, tiles, count, channel);
          multiply_by_gradient(filters_from(channel, sums, inputs), first == begin, patches, gradient, count, inputs);
        }
      }
    });
  }

  static void weight_grad(const Tensor& out, const Tensor& grad, const Tensor& x, const Window& window) {
    const Tiled<side> input(x, grad, window.pad_y, window.pad_x), output(grad, grad, 0, 0);
    const int64_t inputs = x.size(1), outputs = grad.size(1), size = outputs * points * inputs;
    const int64_t parts = std::min<int64_t>(thread_budget(), ceil_div(output.count, 32));
    const Tensor sums = empty({parts, size}, x);
    float* const first = data<float>(sums);
    parallel_for(parts, size * 8, [&](int64_t begin, int64_t end) {
      for (int64_t part = begin; part < end; ++part) {
        sum_over_tiles(first + part * size, input, output, output.count * part / parts,
                       output.count * (part + 1) / parts, x);
      }
    });
    fold_filters(out, sums);
  }
};

}  // namespace

bool suits(const Tensor& output, const Tensor& weight, const Window& w) {
  const bool plain =
      w.height == 3 && w.width == 3 && w.stride_y * w.stride_x * w.dilation_y * w.dilation_x * w.groups == 1;
  // With few tiles, transforming the filters costs more than it saves.
  const int64_t tiles = output.size(0) * (output.size(2) / 2) * (output.size(3) / 2);
  return plain && w.pad_y <= 2 && w.pad_x <= 2 && weight.size(0) % tile_columns == 0 &&
         weight.size(1) % tile_columns == 0 && tiles >= 32;
}

// Larger tiles have more work in the filters' transforms, and waste more where they reach beyond the image.
int64_t tile_side(const Tensor& image) {
  const auto tiles = [&](int64_t side) {
    return image.size(0) * ceil_div(image.size(2), side) * ceil_div(image.size(3), side);
  };
  return tiles(4) >= 128 && 36 * tiles(4) <= 13 * tiles(2) ? 4 : 2;
}

void conv2d(const Tensor& out, const Tensor& x, const Tensor& weight, const Tensor& bias, const Window& window) {
  (tile_side(out) == 4 ? Passes<4>::convolve : Passes<2>::convolve)(out, x, weight, false, data<float>(bias),
                                                                    window.pad_y, window.pad_x);
}

void conv2d_input_grad(const Tensor& out, const Tensor& grad, const Tensor& weight, const Window& window) {
  (tile_side(out) == 4 ? Passes<4>::convolve : Passes<2>::convolve)(out, grad, weight, true, nullptr, 2 - window.pad_y,
                                                                    2 - window.pad_x);
}

void conv2d_weight_grad(const Tensor& out, const Tensor& grad, const Tensor& x, const Window& window) {
  (tile_side(grad) == 4 ? Passes<4>::weight_grad : Passes<2>::weight_grad)(out, grad, x, window);
}

}  // namespace shoal::detail::cpu::winograd
