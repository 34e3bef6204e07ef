// Pooling, eight channels at a time. oneDNN's maximum drops NaN, and in version 2 is twenty times slower.
#include <utility>

#include "engine/cpu/lanes.h"
#include "ops/cpu/tuned.h"
#include "ops/portable/image.h"

namespace shoal::detail::cpu {
namespace {

using Bytes = std::uint8_t __attribute__((vector_size(32)));
using Words = std::uint64_t __attribute__((vector_size(32)));
using Halves = std::uint16_t __attribute__((vector_size(32)));
using EightHalves = std::uint16_t __attribute__((vector_size(16)));
using Bits = std::uint32_t __attribute__((vector_size(32)));

using cpu::load;
using cpu::store;

Floats load(const BFloat16* from) {
  EightHalves halves;
  std::memcpy(&halves, from, sizeof halves);
  return Floats(__builtin_convertvector(halves, Bits) << 16);
}

// Rounds as BFloat16 does.
void store(BFloat16* to, Floats values) {
  const Bits bits = Bits(values), rounded = bits + 0x7FFF + (bits >> 16 & 1);
  const auto halves = Halves(values != values ? Bits{} + 0x7FC00000 : rounded);
  const EightHalves upper = __builtin_shufflevector(halves, halves, 1, 3, 5, 7, 9, 11, 13, 15);
  std::memcpy(static_cast<void*>(to), &upper, sizeof upper);
}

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

template <class T>
void max_pool(const Tensor& out, const Tensor& places, const Tensor& x, const Window& window) {
  for_output(out, x, window,
             [from = data<T>(x), to = data<T>(out), chosen = data<std::uint8_t>(places)](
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

template <class T>
void avg_pool(const Tensor& out, const Tensor& x, const Window& window) {
  for_output(
      out, x, window,
      [from = data<T>(x), to = data<T>(out)](const Patch& patch, int64_t c, const Window& w, const Image& input) {
        Floats sum{};
        for_pixels(patch, w, input,
                   [&](int64_t offset, std::int32_t) { sum += load(from + patch.input + c + offset); });
        store(to + patch.output + c, sum / static_cast<float>(w.height * w.width));
      });
}

// The gradient of image `n`. It is summed in `sums`, which for float32 is that image of `out`.
template <class T>
void unpool_image(const Tensor& out, const Tensor& grad, const Tensor& places, const Window w, int64_t n, float* sums) {
  const Image input(out), output(grad);
  const T* from = data<T>(grad) + output.at(n, 0, 0, 0);
  const auto* chosen = places.defined() ? data<std::uint8_t>(places) + output.at(n, 0, 0, 0) : nullptr;
  const auto spread = [&](const Patch& patch) {
    for (int64_t first = 0; first < output.channels; first += lane_count) {
      const int64_t c = std::min(first, output.channels - lane_count);
      const Ints fresh = Ints{0, 1, 2, 3, 4, 5, 6, 7} >= static_cast<std::int32_t>(first - c);
      Floats g = load(from + patch.output + c);
      if (!chosen) g /= static_cast<float>(w.height * w.width);
      const Ints place_of = chosen ? load_places(chosen + patch.output + c) : Ints{};
      for_pixels(patch, w, input, [&](int64_t offset, std::int32_t place) {
        float* dx = sums + patch.input + c + offset;
        store(dx, load(dx) + Floats(Ints(g) & fresh & (place_of == (chosen ? place : 0))));
      });
    }
  };
  // Lines are cleared just before their first window and rounded just after their last, while they are in the cache.
  const auto start_of = [&](int64_t line) { return input.at(0, std::clamp<int64_t>(line, 0, input.height), 0, 0); };
  for (int64_t y = 0, cleared = 0; y < output.height; ++y) {
    const bool last = y + 1 == output.height;
    const int64_t top = y * w.stride_y - w.pad_y;
    const int64_t reach = start_of(last ? input.height : top + std::max(w.height, w.stride_y));
    std::fill(sums + std::exchange(cleared, reach), sums + reach, 0.0F);
    for_patches(w, input, output, 0, y, spread);
    if constexpr (std::same_as<T, BFloat16>) {
      T* to = data<T>(out) + input.at(n, 0, 0, 0);
      const int64_t first = start_of(top), end = last ? reach : start_of(top + w.stride_y);
      for_vectors(end - first, [&](int64_t i) { store(to + first + i, load(sums + first + i)); });
    }
  }
}

}  // namespace

void max_pool2d(const Tensor& out, const Tensor& places, const Tensor& x, const Window& window) {
  (x.dtype() == DType::bfloat16 ? max_pool<BFloat16> : max_pool<float>)(out, places, x, window);
}

void avg_pool2d(const Tensor& out, const Tensor& x, const Window& window) {
  (x.dtype() == DType::bfloat16 ? avg_pool<BFloat16> : avg_pool<float>)(out, x, window);
}

// One image per thread at a time, since windows may overlap.
void pool2d_grad(const Tensor& out, const Tensor& grad, const Tensor& places, const Window& window) {
  const int64_t images = out.size(0), size = out.numel() / images;
  if (out.dtype() == DType::float32) {
    return parallel_for(images, size, [&](int64_t begin, int64_t end) {
      for (int64_t n = begin; n < end; ++n)
        vectorized([&] { unpool_image<float>(out, grad, places, window, n, data<float>(out) + n * size); });
    });
  }
  const int64_t parts = std::min<int64_t>(images, thread_budget());
  const Tensor sums = empty({parts, size}, DType::float32, out.device());
  parallel_for(parts, out.numel() / parts, [&](int64_t begin, int64_t end) {
    for (int64_t n = begin * images / parts; n < end * images / parts; ++n)
      vectorized([&] { unpool_image<BFloat16>(out, grad, places, window, n, data<float>(sums) + begin * size); });
  });
}

}  // namespace shoal::detail::cpu
