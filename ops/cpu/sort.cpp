// Sorting on one core for each row. Values become unsigned keys of the same order, so that a radix sort can take them.
#include <algorithm>
#include <array>
#include <bit>
#include <numeric>

#include "ops/cpu/tuned.h"
#include "ops/portable/portable.h"

namespace shoal::detail::cpu {
namespace {

template <class Key>
struct Item {
  Key key, place;
  bool operator<(const Item& other) const {
    if constexpr (sizeof(Key) == 4)
      return (std::uint64_t{key} << 32 | place) < (std::uint64_t{other.key} << 32 | other.place);
    return key != other.key ? key < other.key : place < other.place;
  }
};

template <class Key, class T>
Key key_of(T value) {
  constexpr Key sign = Key{1} << (8 * sizeof(Key) - 1);
  if constexpr (std::integral<T>) {
    return static_cast<Key>(value) ^ sign;
  } else {
    using Real = std::conditional_t<sizeof(Key) == 4, float, double>;
    const auto bits = std::bit_cast<Key>(Real{value} + 0);  // adding 0 makes -0 into 0
    return value != value ? ~Key{0} : (bits & sign) != 0 ? ~bits : bits | sign;
  }
}

template <class Key>
void radix_sort(std::vector<Item<Key>>& items, std::vector<Item<Key>>& spare) {
  std::array<std::array<Key, 256>, sizeof(Key)> starts{};
  for (const Item<Key>& item : items) {
    for (std::size_t byte = 0; byte < sizeof(Key); ++byte) ++starts[byte][item.key >> 8 * byte & 255];
  }
  spare.resize(items.size());
  for (std::size_t byte = 0; byte < sizeof(Key); ++byte) {
    std::exclusive_scan(starts[byte].begin(), starts[byte].end(), starts[byte].begin(), Key{0});
    for (const Item<Key>& item : items) spare[starts[byte][item.key >> 8 * byte & 255]++] = item;
    items.swap(spare);
  }
}

template <class Key, class T>
void sort_rows(const Tensor& out, const Tensor& x, bool descending) {
  const int64_t n = x.size(1), k = out.size(1);
  const T* from = data<T>(x);
  auto* to = data<int64_t>(out);
  const Key flip = descending ? ~Key{0} : 0;
  parallel_for(x.size(0), 16 * n, [&](int64_t begin, int64_t end) {
    std::vector<Item<Key>> items(n), spare;
    for (int64_t row = begin; row < end; ++row) {
      vectorized([&, own = items.data(), values = from + row * n] {
        for (int64_t i = 0; i < n; ++i) own[i] = {key_of<Key>(values[i]) ^ flip, static_cast<Key>(i)};
      });
      if (k * 8 < n) {
        std::partial_sort(items.begin(), items.begin() + k, items.end());
      } else if (n < 64) {
        std::sort(items.begin(), items.end());
      } else {
        radix_sort(items, spare);
      }
      for (int64_t i = 0; i < k; ++i) to[row * k + i] = static_cast<int64_t>(items[i].place);
    }
  });
}

}  // namespace

void sort(const Tensor& out, const Tensor& x, bool descending) {
  if (x.dtype() == DType::float32 && x.size(1) <= INT32_MAX) return sort_rows<std::uint32_t, float>(out, x, descending);
  dispatch_wide(x.dtype(), [&]<class T>(T) { sort_rows<std::uint64_t, T>(out, x, descending); });
}

}  // namespace shoal::detail::cpu
