// Picking by index, and adding its gradient to a table. The terms of an element are added in a fixed order, with no
// atomics.
#include "engine/copy.h"
#include "engine/cpu/threads.h"
#include "engine/divisor.h"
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
  launch::rows<T>(table.device(), extent.outer * count, inner, [=] SHOAL_DEVICE(int64_t row, launch::Row threads) {
    const T* slab = from + row / count * extent.length * inner;
    const int64_t shared = each ? -1 : index[row % count];
    if (within(shared, 0, extent.length)) {
      const auto copy = [](int64_t, T& target, T source) { target = source; };
      return threads.packed(inner, copy, to + row * inner, slab + shared * inner);
    }
    threads.each(inner, [&](int64_t i) {
      const int64_t at = each ? index[row * inner + i] : -1;
      to[row * inner + i] = within(at, 0, extent.length) ? slab[at * inner + i] : T(0);
    });
  });
}

// A thread for each column of the table, which goes through all of that column's indices.
template <class T>
void add_by_columns(In table, In picked, In indices, Extent extent, bool each) {
  const int64_t count = picked.numel() / (extent.outer * extent.inner), inner = extent.inner;
  const auto* index = data<int64_t>(indices);
  const T* from = data<T>(picked);
  T* to = data<T>(table);
  launch::each(table.device(), extent.outer * inner, count, [=] SHOAL_DEVICE(int64_t column) {
    const int64_t o = inner == 1 ? column : column / inner, i = column - o * inner, first = o * count * inner + i;
    const int64_t *own = index + (each ? first : 0), step = each ? inner : 1;
    T* line = to + o * extent.length * inner + i;
    for (int64_t j = 0; j < count; ++j) {
      if (const int64_t at = own[j * step]; within(at, 0, extent.length)) line[at * inner] += from[first + j * inner];
    }
  });
}

// For the CPU's few threads: each goes through all indices, and takes those of its own stripe.
template <class T>
void add_by_stripes(In table, In picked, In indices, Extent extent, bool each) {
  const int64_t count = picked.numel() / (extent.outer * extent.inner), inner = extent.inner;
  const auto* index = data<int64_t>(indices);
  const T* from = data<T>(picked);
  T* to = data<T>(table);
  // A stripe is a range of the table's rows, and never an empty one, which within() cannot take.
  const int64_t height = ceil_div(extent.length, ceil_div(thread_budget(), extent.outer));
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

// For a GPU's many threads, the indices are sorted, so that equal ones form a segment, and cut into chunks of this
// length. A common index, such as a comma's in a text, is then the work of as many threads as it has chunks.
constexpr int64_t chunk_length = 32;

// One thread's work: `n` columns of one chunk.
template <class T>
struct SortedChunk {
  SHOAL_DEVICE int64_t index_at(int64_t place) const { return list[order[place]]; }
  // Whether the segment at `place` began earlier.
  SHOAL_DEVICE bool continues(int64_t place) const { return place > 0 && index_at(place - 1) == index_at(place); }

  const int64_t *list, *order;  // the indices, and their places when sorted
  int64_t first;                // of those places
  const T* terms;
  T* table;
  T* carry;  // the sum of the chunk's first terms, if their segment began in an earlier chunk
};

template <class T, int n>
struct SortedChunks {
  SHOAL_DEVICE SortedChunk<T> operator[](int64_t item) const {
    const int row = static_cast<int>(item) / items_per_row;
    const int64_t inner = extent.inner, i = item * n - row * inner, o = row / chunks;
    const int64_t list = each ? (o * inner + i) * count : 0;
    return {lists + list,
            order + list,
            (row - o * chunks) * chunk_length,
            picked + o * count * inner + i,
            table + o * extent.length * inner + i,
            carries + item * n};
  }

  Extent extent;
  int64_t count;
  Divisor chunks, items_per_row;
  bool each;
  const int64_t *lists, *order;
  const T* picked;
  T *table, *carries;
};

template <class T, int n>
SHOAL_DEVICE void add_pack(Elements<T, n>& sum, const T* from) {
  const auto terms = Elements<T, n>::load(from);
  SHOAL_UNROLLED
  for (int c = 0; c < n; ++c) sum[c] += terms[c];
}

template <class T, int n>
void add_segments(In table, In picked, In lists, In order, Extent extent, bool each) {
  const int64_t count = lists.size(1), chunks = ceil_div(count, chunk_length), inner = extent.inner;
  const Tensor carries = empty({extent.outer, chunks, inner}, table);
  const SortedChunks<T, n> all{extent,
                               count,
                               Divisor(chunks),
                               Divisor(inner / n),
                               each,
                               data<int64_t>(lists),
                               data<int64_t>(order),
                               data<T>(picked),
                               data<T>(table),
                               data<T>(carries)};
  launch::each(table.device(), carries.numel() / n, chunk_length, [=] SHOAL_DEVICE(int64_t item) {
    const SortedChunk<T> chunk = all[item];
    const int64_t end = lesser(chunk.first + chunk_length, count);
    bool carried = chunk.continues(chunk.first);
    Elements<T, n> sum{};
    SHOAL_ROLLED
    for (int64_t place = chunk.first; place < end; ++place) {
      const int64_t at = chunk.index_at(place);
      if (!within(at, 0, extent.length)) {
        carried = false;
        continue;
      }
      add_pack(sum, chunk.terms + chunk.order[place] * inner);
      if (place + 1 < end && chunk.index_at(place + 1) == at) continue;
      if (!carried) add_pack(sum, chunk.table + at * inner);
      sum.store(carried ? chunk.carry : chunk.table + at * inner);
      sum = {};
      carried = false;
    }
  });
  // A segment's second chunk adds up the carries of all its chunks.
  launch::each(table.device(), carries.numel() / n, 1, [=] SHOAL_DEVICE(int64_t item) {
    const SortedChunk<T> chunk = all[item];
    const int64_t at = chunk.index_at(chunk.first), earlier = chunk.first - chunk_length;
    if (!chunk.continues(chunk.first) || !within(at, 0, extent.length)) return;
    if (chunk.continues(earlier) && chunk.index_at(earlier) == at) return;
    Elements<T, n> sum{};
    const T* carry = chunk.carry;
    for (int64_t place = chunk.first; place < count && chunk.index_at(place) == at; place += chunk_length) {
      add_pack(sum, carry);
      carry += inner;
    }
    add_pack(sum, chunk.table + at * inner);
    sum.store(chunk.table + at * inner);
  });
}

template <class T>
void add_back(const Kernels& kernels, In table, In picked, In indices, Extent extent, bool each) {
  const int64_t columns = extent.outer * extent.inner, count = picked.numel() / columns, inner = extent.inner;
  if constexpr (launch::Row::is_one_thread) {
    (inner == 1 ? add_by_columns<T> : add_by_stripes<T>)(table, picked, indices, extent, each);
  } else {
    constexpr int64_t enough_threads = 1 << 16;
    const bool fits_32_bits = columns * ceil_div(count, chunk_length) <= INT32_MAX;
    if (count <= chunk_length || columns >= enough_threads || !fits_32_bits)
      return add_by_columns<T>(table, picked, indices, extent, each);
    const Tensor in_rows =
        each ? as_contiguous(view(indices, {extent.outer, inner, count}, {count * inner, 1, inner})) : indices;
    const Tensor lists = view(in_rows, {each ? columns : 1, count}, {count, 1}), order = empty_like(lists);
    kernels.sort(order, lists, false);
    const bool in_packs = !each && inner % per_pack<T> == 0 && suits_packs(data(table)) && suits_packs(data(picked));
    (in_packs ? add_segments<T, per_pack<T>> : add_segments<T, 1>)(table, picked, lists, order, extent, each);
  }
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
  dispatch_wide(table.dtype(), [&]<class T>(T) { add_back<T>(*this, table, picked, indices, extent, each); });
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
