// 3 x 3 convolutions by Winograd's method. A tile of the output has 16 or 36 points (winograd.h), and summed over the
// channels, each point is a matrix product. An infinity or NaN in the input gives NaN all over its tiles.
//
// So each pass has three phases: spread both operands over the points, multiply at each point, and fold the points.
#include "ops/cpu/winograd.h"

#include <vector>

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

// A weight. `reversed` turns its filters round and swaps inputs and outputs, for the input's gradient.
struct Filters {
  Filters(const Tensor& weight, bool turned)
      : first(data<float>(weight)),
        inputs(weight.size(turned ? 0 : 1)),
        output_stride(turned ? 9 : inputs * 9),
        input_stride(turned ? weight.size(1) * 9 : 9),
        reversed(turned) {}

  float* at(int64_t output, int64_t input) const { return first + output * output_stride + input * input_stride; }

  float* first;
  int64_t inputs, output_stride, input_stride;
  bool reversed;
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

  // The filters of the 16 outputs from `channel` on, as [input][16].
  static void spread_filters(Spread panels, const Filters& filters, int64_t channel) {
    const int64_t s = filters.output_stride;
    for (int64_t at = 0; at < filters.inputs * tile_columns; at += lane_count) {
      const float* filter = filters.at(channel + at % tile_columns, at / tile_columns);
      const auto tap = [&](auto y, auto x) {
        const float* g = filter + (filters.reversed ? 8 - y * 3 - x : y * 3 + x);
        return Floats{g[0], g[s], g[2 * s], g[3 * s], g[4 * s], g[5 * s], g[6 * s], g[7 * s]};
      };
      transform<3, width, Map::spread_filter>(
          tap, [&](auto y, auto x, Floats value) { store(panels.at(y * width + x) + at, value); });
    }
  }

  // The panels of the 16 outputs from `channel` on, among those of all.
  static Spread panels_from(int64_t channel, float* all, int64_t inputs) {
    const int64_t stride = padded(tile_columns * inputs);
    return {all + channel / tile_columns * points * stride, stride};
  }
  static int64_t floats_in_panels(int64_t outputs, int64_t inputs) {
    return outputs / tile_columns * points * padded(tile_columns * inputs);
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

  // Into the gradient of the 16 filters from `channel` on. The sums are in several parts, which lie `apart`.
  static void fold_filters(const Filters& out, int64_t channel, Spread sums, int64_t parts, int64_t apart) {
    for (int64_t at = 0; at < out.inputs * tile_columns; at += lane_count) {
      const auto total = [&](auto y, auto x) {
        Floats sum = load(sums.at(y * width + x) + at);
        for (int64_t part = 1; part < parts; ++part) sum += load(sums.at(y * width + x) + at + part * apart);
        return sum;
      };
      float* filter = out.at(channel + at % tile_columns, at / tile_columns);
      transform<width, 3, Map::fold_filter>(total, [&](auto y, auto x, Floats value) {
        for (int64_t lane = 0; lane < lane_count; ++lane) filter[lane * out.output_stride + y * 3 + x] = value[lane];
      });
    }
  }

  // ---- The passes. The smaller of patches and filters is spread whole, and the other a piece at a time, so that it
  // stays in the cache.

  // Calls f(channel, scratch memory) for every 16 channels.
  template <class F>
  static void for_panels(int64_t channels, int64_t scratch_floats, const Tensor& like, const F& f) {
    parallel_for(channels / tile_columns, thread_grain / 4, [&](int64_t begin, int64_t end) {
      const Tensor scratch = empty({scratch_floats}, like);
      vectorized([&, memory = data<float>(scratch)] {
        for (int64_t panel = begin; panel < end; ++panel) f(panel * tile_columns, memory);
      });
    });
  }

  // Calls f(patches, tiles of the output, their count) on blocks of the tiles [begin, end).
  template <class F>
  static void for_blocks(const Tiled<side>& input, const Tiled<side>& output, int64_t begin, int64_t end, int64_t block,
                         const Tensor& like, const F& f) {
    const int64_t stride = padded(block * input.image.channels);
    const Tensor scratch = empty({points * stride}, like);
    std::vector<Pixels> tiles(block);
    std::vector<float> zeros(input.image.channels), outside(output.image.channels);
    const Spread patches{data<float>(scratch), stride};
    for (int64_t first = begin; first < end; first += block) {
      const int64_t count = std::min(block, end - first);
      for (int64_t tile = 0; tile < count; ++tile)
        tiles[tile] = output.template pixels<side>(first + tile, outside.data());
      vectorized([&] { spread_patches(patches, input, first, count, zeros.data()); });
      f(patches, tiles.data(), count);
    }
  }

  static void convolve(const Tensor& out, const Tensor& x, const Filters& filters, const float* bias, int64_t pad_y,
                       int64_t pad_x) {
    const Tiled<side> input(x, out, pad_y, pad_x), output(out, out, 0, 0);
    const int64_t inputs = x.size(1), outputs = out.size(1);
    const auto finish = [&](Spread patches, const Pixels* tiles, int64_t count, Spread panels, int64_t channel) {
      constexpr int64_t area = tile_rows * tile_columns;
      alignas(64) float products[points * area];
      for (int64_t top = 0; top < count; top += tile_rows) {
        const int64_t rows = std::min(tile_rows, count - top);
        multiply_by_filters({products, area}, {patches.first + top * inputs, patches.stride}, panels, rows, inputs);
        fold_tiles(tiles + top, rows, channel, {products, area}, bias);
      }
    };
    if (output.count <= outputs) {
      return for_blocks(
          input, output, 0, output.count, output.count, x, [&](Spread patches, const Pixels* tiles, int64_t count) {
            for_panels(outputs, floats_in_panels(tile_columns, inputs), x, [&](int64_t channel, float* scratch) {
              spread_filters(panels_from(0, scratch, inputs), filters, channel);
              finish(patches, tiles, count, panels_from(0, scratch, inputs), channel);
            });
          });
    }
    const Tensor all = empty({floats_in_panels(outputs, inputs)}, x);
    const auto panels = [&, first = data<float>(all)](int64_t channel) { return panels_from(channel, first, inputs); };
    for_panels(outputs, 0, x,
               [&](int64_t channel, float* /*scratch*/) { spread_filters(panels(channel), filters, channel); });
    parallel_for(ceil_div(output.count, tile_rows), inputs * outputs * tile_rows, [&](int64_t begin, int64_t end) {
      for_blocks(input, output, begin * tile_rows, std::min(end * tile_rows, output.count), 4 * tile_rows, x,
                 [&](Spread patches, const Pixels* tiles, int64_t count) {
                   vectorized([&] {
                     for (int64_t channel = 0; channel < outputs; channel += tile_columns)
                       finish(patches, tiles, count, panels(channel), channel);
                   });
                 });
    });
  }

  static void weight_grad(const Filters& out, const Tensor& grad, const Tensor& x, const Window& window) {
    const Tiled<side> input(x, grad, window.pad_y, window.pad_x), output(grad, grad, 0, 0);
    const int64_t inputs = x.size(1), outputs = grad.size(1);
    if (output.count <= outputs) {
      const int64_t stride = padded(output.count * tile_columns), size = floats_in_panels(tile_columns, inputs);
      return for_blocks(input, output, 0, output.count, output.count, x,
                        [&](Spread patches, const Pixels* tiles, int64_t count) {
                          for_panels(outputs, size + points * stride, x, [&](int64_t channel, float* scratch) {
                            const Spread sums = panels_from(0, scratch, inputs), gradient{scratch + size, stride};
                            spread_gradient(gradient, tiles, count, channel);
                            multiply_by_gradient(sums, true, patches, gradient, count, inputs);
                            fold_filters(out, channel, sums, 1, 0);
                          });
                        });
    }
    constexpr int64_t block = 48;
    const int64_t parts = std::min<int64_t>(thread_budget(), ceil_div(output.count, block));
    const int64_t size = floats_in_panels(outputs, inputs), stride = padded(block * tile_columns);
    const Tensor sums = empty({parts, size + points * stride}, x);
    float* const first = data<float>(sums);
    parallel_for(parts, size * 8, [&](int64_t begin, int64_t end) {
      for (int64_t part = begin; part < end; ++part) {
        float* const own = first + part * sums.size(1);
        const Spread gradient{own + size, stride};
        bool fresh = true;
        for_blocks(input, output, output.count * part / parts, output.count * (part + 1) / parts, block, x,
                   [&](Spread patches, const Pixels* tiles, int64_t count) {
                     vectorized([&] {
                       for (int64_t channel = 0; channel < outputs; channel += tile_columns) {
                         spread_gradient(gradient, tiles, count, channel);
                         multiply_by_gradient(panels_from(channel, own, inputs), fresh, patches, gradient, count,
                                              inputs);
                       }
                     });
                     fresh = false;
                   });
      }
    });
    for_panels(outputs, 0, x, [&, apart = sums.size(1)](int64_t channel, float* /*scratch*/) {
      fold_filters(out, channel, panels_from(channel, first, inputs), parts, apart);
    });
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
  (tile_side(out) == 4 ? Passes<4>::convolve : Passes<2>::convolve)(out, x, Filters(weight, false), data<float>(bias),
                                                                    window.pad_y, window.pad_x);
}

void conv2d_input_grad(const Tensor& out, const Tensor& grad, const Tensor& weight, const Window& window) {
  (tile_side(out) == 4 ? Passes<4>::convolve : Passes<2>::convolve)(out, grad, Filters(weight, true), nullptr,
                                                                    2 - window.pad_y, 2 - window.pad_x);
}

void conv2d_weight_grad(const Tensor& out, const Tensor& grad, const Tensor& x, const Window& window) {
  (tile_side(grad) == 4 ? Passes<4>::weight_grad : Passes<2>::weight_grad)(Filters(out, false), grad, x, window);
}

}  // namespace shoal::detail::cpu::winograd
