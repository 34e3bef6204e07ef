// Pooling, eight channels at a time. oneDNN's maximum drops NaN, and in version 2 is twenty times slower.
#include "engine/cpu/lanes.h"
#include "ops/cpu/tuned.h"
#include "ops/portable/image.h"

namespace shoal::detail::cpu {
namespace {

using Bytes = std::uint8_t __attribute__((vector_size(32)));
using Words = std::uint64_t __attribute__((vector_size(32)));

// Between eight places in memory and one in each lane. __builtin_convertvector would go lane by lane.
Ints load_places(const std::uint8_t* from) {
  std::uint64_t word = 0;
  std::memcpy(&word, from, sizeof word);
  const auto bytes = Bytes(Words{} + word);
  return Ints(__builtin_shufflevector(bytes, bytes, 0, 0, 0, 0, 1, 1, 1, 1, 2, 2, 2, 2, 3, 3, 3, 3, 20, 20, 20, 20, 21,
                                      21, 21, 21, 22, 22, 22, 22, 23, 23, 23, 23)) &
         255;
}

void store_places(std::uint8_t* to, Ints places) {
  const auto bytes = Bytes(places);
  const auto packed = Ints(__builtin_shufflevector(bytes, bytes, 0, 4, 8, 12, 0, 4, 8, 12, 0, 4, 8, 12, 0, 4, 8, 12, 16,
                                                   20, 24, 28, 16, 20, 24, 28, 16, 20, 24, 28, 16, 20, 24, 28));
  const std::int32_t halves[2]{packed[0], packed[4]};
  std::memcpy(to, halves, sizeof halves);
}

// The part of one output pixel's window that lies inside the input.
struct Patch {
  int64_t output, input;  // where the output pixel starts, and the first input pixel
  int64_t height, width;
  std::int32_t place;  // of that input pixel
};

template <class F>
void for_patches(const Window& w, const Image& input, const Image& output, int64_t n, int64_t y, F f) {
  const int64_t top = y * w.stride_y - w.pad_y, first_y = std::max<int64_t>(top, 0);
  const int64_t height = std::min(top + w.height, input.height) - first_y;
  for (int64_t x = 0; x < output.width; ++x) {
    const int64_t left = x * w.stride_x - w.pad_x, first_x = std::max<int64_t>(left, 0);
    f(Patch{output.at(n, y, x, 0), input.at(n, first_y, first_x, 0), height,
            std::min(left + w.width, input.width) - first_x,
            static_cast<std::int32_t>((first_y - top) * w.width + first_x - left)});
  }
}

// Calls f(offset from the patch's first input, place). The commonest patch is unrolled.
template <class F>
void for_pixels(const Patch& patch, const Window& w, const Image& input, F f) {
  const auto visit = [&](int64_t i, int64_t j) {
    f((i * input.width + j) * input.channels, patch.place + static_cast<std::int32_t>(i * w.width + j));
  };
  if (patch.height == 2 && patch.width == 2) return visit(0, 0), visit(0, 1), visit(1, 0), visit(1, 1);
  for (int64_t i = 0; i < patch.height; ++i) {
    for (int64_t j = 0; j < patch.width; ++j) visit(i, j);
  }
}

// Calls pool(patch, first of eight channels) all over the output.
template <class Pool>
void for_output(const Tensor& out, const Tensor& x, const Window& window, const Pool& pool) {
  const Image input(x), output(out);
  const int64_t cost = output.width * output.channels * window.height * window.width / 2;
  parallel_for(out.size(0) * output.height, cost, [&](int64_t begin, int64_t end) {
    vectorized([=] {
      const Window w = window;  // copies, which no store can change
      const Image from = input, to = output;
      const Pool local = pool;
      for (int64_t line = begin; line < end; ++line) {
        for_patches(w, from, to, line / to.height, line % to.height, [&](const Patch& patch) {
          for_vectors(to.channels, [&](int64_t c) { local(patch, c, w, from); });
        });
      }
    });
  });
}

}  // namespace

void max_pool2d(const Tensor& out, const Tensor& places, const Tensor& x, const Window& window) {
  for_output(out, x, window,
             [from = data<float>(x), to = data<float>(out), chosen = data<std::uint8_t>(places)](
                 const Patch& patch, int64_t c, const Window& w, const Image& input) {
               Floats best = load(from + patch.input + c);
               Ints best_place = Ints{} + patch.place;
               for_pixels(patch, w, input, [&](int64_t offset, std::int32_t place) {
                 const Floats value = load(from + patch.input + c + offset);
                 const Ints better = (value > best) | (value != value);
                 best = better ? value : best;
                 best_place = better ? Ints{} + place : best_place;
               });
               store(to + patch.output + c, best);
               if (chosen) store_places(chosen + patch.output + c, best_place);
             });
}

void avg_pool2d(const Tensor& out, const Tensor& x, const Window& window) {
  for_output(out, x, window,
             [from = data<float>(x), to = data<float>(out)](const Patch& patch, int64_t c, const Window& w,
                                                            const Image& input) {
               Floats sum{};
               for_pixels(patch, w, input,
                          [&](int64_t offset, std::int32_t) { sum += load(from + patch.input + c + offset); });
               store(to + patch.output + c, sum / static_cast<float>(w.height * w.width));
             });
}

void pool2d_grad(const Tensor& out, const Tensor& grad, const Tensor& places, const Window& window) {
  // One image per thread at a time, since windows may overlap.
  parallel_for(out.size(0), out.numel() / out.size(0), [&](int64_t begin, int64_t end) {
    vectorized([&] {
      const Window w = window;
      const Image input(out), output(grad);
      const float* from = data<float>(grad);
      const auto* chosen = data<std::uint8_t>(places);
      float* to = data<float>(out);
      const auto spread = [&](const Patch& patch) {
        for (int64_t first = 0; first < output.channels; first += lane_count) {
          const int64_t c = std::min(first, output.channels - lane_count);
          const Ints fresh = Ints{0, 1, 2, 3, 4, 5, 6, 7} >= static_cast<std::int32_t>(first - c);
          Floats g = load(from + patch.output + c);
          if (!chosen) g /= static_cast<float>(w.height * w.width);
          const Ints place_of = chosen ? load_places(chosen + patch.output + c) : Ints{};
          for_pixels(patch, w, input, [&](int64_t offset, std::int32_t place) {
            float* dx = to + patch.input + c + offset;
            store(dx, load(dx) + Floats(Ints(g) & fresh & (place_of == (chosen ? place : 0))));
          });
        }
      };
      for (int64_t n = begin; n < end; ++n) {
        // Lines are cleared just before their first window, while they stay in the cache.
        for (int64_t y = 0, cleared = 0; y < output.height; ++y) {
          const int64_t reach =
              y + 1 == output.height ? input.height : std::min(y * w.stride_y - w.pad_y + w.height, input.height);
          std::fill(to + input.at(n, cleared, 0, 0), to + input.at(n, reach, 0, 0), 0.0F);
          cleared = reach;
          for_patches(w, input, output, n, y, spread);
        }
      }
    });
  });
}

}  // namespace shoal::detail::cpu
