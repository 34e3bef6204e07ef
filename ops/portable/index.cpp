// Picking by index, and adding its gradient to a table. Every element of that is summed by one thread in index order,
// with no atomics.
#include "engine/copy.h"
#include "ops/convert.h"
#include "ops/portable/portable.h"

namespace shoal::detail::SHOAL_BACKEND {
namespace {

SHOAL_DEVICE inline bool within(int64_t at, int64_t first, int64_t last) {
  return std::uint64_t(at) - std::uint64_t(first) < std::uint64_t(last - first);
}

template <class T>
void pick_values(In picked, In table, In indices, Extent extent, bool each) {
  const int64_t count = picked.numel() / (extent.outer * extent.inner), inner = extent.inner;
  const auto* index = data<int64_t>(indices);
  const T* from = data<T>(table);
  T* to = data<T>(picked);
  if (inner == 1) {
    launch::rows(table.device(), extent.outer, count, [=] SHOAL_DEVICE(int64_t o, launch::Row threads) {
      const int64_t* own = index + (each ? o * count : 0);
      const T* line = from + o * extent.length;
      threads.each(count,
                   [&](int64_t j) { to[o * count + j] = within(own[j], 0, extent.length) ? line[own[j]] : T(0); });
    });
    return;
  }
  launch::rows(table.device(), extent.outer * count, inner, [=] SHOAL_DEVICE(int64_t row, launch::Row threads) {
    const T* slab = from + row / count * extent.length * inner;
    const int64_t shared = each ? -1 : index[row % count];
    if (within(shared, 0, extent.length)) {
      return threads.each(inner, [&](int64_t i) { to[row * inner + i] = slab[shared * inner + i]; });
    }
    threads.each(inner, [&](int64_t i) {
      const int64_t at = each ? index[row * inner + i] : -1;
      to[row * inner + i] = within(at, 0, extent.length) ? slab[at * inner + i] : T(0);
    });
  });
}

template <class T>
void add_back(In table, In picked, In indices, Extent extent, bool each) {
  const int64_t count = picked.numel() / (extent.outer * extent.inner), inner = extent.inner;
  const auto* index = data<int64_t>(indices);
  const T* from = data<T>(picked);
  T* to = data<T>(table);
  if (inner == 1) {
    launch::each(table.device(), extent.outer, count, [=] SHOAL_DEVICE(int64_t o) {
      const int64_t* own = index + (each ? o * count : 0);
      T* line = to + o * extent.length;
      for (int64_t j = 0; j < count; ++j) {
        if (within(own[j], 0, extent.length)) line[own[j]] += from[o * count + j];
      }
    });
    return;
  }
  // A stripe is a range of the table's rows, and never an empty one, which within() cannot take.
  const int64_t height = ceil_div(extent.length, ceil_div(launch::stripes(), extent.outer));
  const int64_t stripes = ceil_div(extent.length, height);
  launch::rows(
      table.device(), extent.outer * stripes, count * inner, [=] SHOAL_DEVICE(int64_t row, launch::Row threads) {
        const int64_t o = row / stripes, first = row % stripes * height, last = lesser(first + height, extent.length);
        T* slab = to + o * extent.length * inner;
        for (int64_t j = 0; j < count; ++j) {
          const int64_t source = (o * count + j) * inner;
          if (each) {
            threads.each(inner, [&](int64_t i) {
              const int64_t at = index[source + i];
              if (within(at, first, last)) slab[at * inner + i] += from[source + i];
            });
          } else if (const int64_t at = index[j]; within(at, first, last)) {
            threads.each(inner, [&](int64_t i) { slab[at * inner + i] += from[source + i]; });
          }
        }
      });
}

template <class T>
void fill_ramp(In out, double start, double step) {
  T* to = data<T>(out);
  launch::each(out.device(), out.numel(), 1, [=] SHOAL_DEVICE(int64_t i) { to[i] = T(start + double(i) * step); });
}

}  // namespace

void Portable::pick(In picked, In table, In indices, Extent extent, bool each) const {
  if (picked.numel() == 0) return;
  dispatch_width(table.dtype(), [&]<class T>(T) { pick_values<T>(picked, table, indices, extent, each); });
}

void Portable::pick_grad(In table, In picked, In indices, Extent extent, bool each) const {
  if (table.numel() == 0 || picked.numel() == 0) return;
  if (table.dtype() == DType::bfloat16) {  // many small terms may meet in one element
    const Tensor sums = converted(table, DType::float32);
    pick_grad(sums, converted(picked, DType::float32), indices, extent, each);
    return copy_into(table, sums);
  }
  dispatch_wide(table.dtype(), [&]<class T>(T) { add_back<T>(table, picked, indices, extent, each); });
}

void Portable::arange(In out, int64_t start, int64_t step) const {
  auto* to = data<int64_t>(out);
  launch::each(out.device(), out.numel(), 1, [=] SHOAL_DEVICE(int64_t i) {
    to[i] = static_cast<int64_t>(start + static_cast<std::uint64_t>(i) * step);  // the product alone may overflow
  });
}

void Portable::ramp(In out, double start, double step) const {
  dispatch_floating(out.dtype(), [&]<class T>(T) { fill_ramp<T>(out, start, step); });
}

}  // namespace shoal::detail::SHOAL_BACKEND
