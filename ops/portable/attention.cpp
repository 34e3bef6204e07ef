// From attention's scores to its weights, a query at a time.
#include "ops/portable/softmax.h"

namespace shoal::detail::SHOAL_BACKEND {
namespace {

// Finds a row of a strided tensor of five dimensions.
struct RowFinder {
  explicit RowFinder(In tensor) {
    for (int dim = 0; dim < 4 && tensor.defined(); ++dim) {
      sizes[dim] = tensor.size(dim);
      steps[dim] = strides(tensor)[dim];
    }
  }
  SHOAL_ANYWHERE int64_t offset(int64_t row) const {
    int64_t at = 0;
    for (int dim = 3; dim >= 0; row /= sizes[dim--]) at += row % sizes[dim] * steps[dim];
    return at;
  }

  int64_t sizes[4]{}, steps[4]{};
};

// A boolean mask is read as bytes, which vectorize.
template <class T, class Mask>
void weigh(In scores, In mask, T scale, int64_t visible) {
  const int64_t queries = scores.size(3), keys = scores.size(4), step = mask.defined() ? strides(mask)[4] : 0;
  const RowFinder finder(mask);
  const Mask* masks = data<Mask>(mask);
  T* all = data<T>(scores);
  launch::rows(scores.device(), scores.numel() / keys, keys, [=] SHOAL_DEVICE(int64_t row, launch::Row threads) {
    const T never = -T(INFINITY);
    const int64_t count = lesser(keys, visible + row % queries);
    T* x = all + row * keys;
    const Mask* own = masks ? masks + finder.offset(row) : nullptr;
    const auto apply = [&](int64_t i, Mask entry) {
      const T score = x[i] * scale;
      x[i] = sizeof(Mask) > 1 ? score + T(entry) : entry != 0 ? score : never;
    };
    // The softmax can apply the scale itself, if that leaves the largest score the largest.
    const bool prepares = own || !(scale > 0);
    if (own && step == 1) {
      threads.each(count, [&](int64_t i) { apply(i, own[i]); });
    } else if (own) {
      threads.each(count, [&](int64_t i) { apply(i, own[i * step]); });
    } else if (prepares) {
      threads.each(count, [&](int64_t i) { x[i] *= scale; });
    }
    if (prepares) threads.sync();
    softmax_row(threads, x, x, count, prepares ? T(1) : scale, T(0));
    threads.packed(
        keys - count, [](int64_t /*i*/, T& weight) { weight = 0; }, x + count);
  });
}

}  // namespace

void Portable::attention_weights(In scores, In mask, double scale, int64_t visible) const {
  dispatch_floating(scores.dtype(), [&]<class T>(T) {
    if (mask.defined() && is_floating(mask.dtype())) return weigh<T, T>(scores, mask, T(scale), visible);
    weigh<T, std::uint8_t>(scores, mask, T(scale), visible);
  });
}

}  // namespace shoal::detail::SHOAL_BACKEND
