// Finding the tensors inside a forward call's arguments or result.
#pragma once

#include <concepts>
#include <optional>
#include <tuple>
#include <type_traits>
#include <vector>

#include "../engine/tensor.h"

namespace shoal {

namespace parallel {

// An argument that every replica gets uncut.
struct Whole {
  Tensor tensor;
  operator const Tensor&() const { return tensor; }
};
inline Whole whole(const Tensor& tensor) { return {tensor}; }

}  // namespace parallel

namespace detail {

struct Found {
  Tensor* tensor;
  bool whole;
  std::size_t argument;  // counted from 1
};

// Replacing a tensor in a copy of such a tuple would replace the caller's.
template <class T>
constexpr bool holds_references = false;
template <template <class...> class Tuple, class... Items>
constexpr bool holds_references<Tuple<Items...>> = (std::is_reference_v<Items> || ...);

// Appends every tensor in `value`: itself, or inside a pair, tuple, optional or container. If `all`, a type that could
// hide one does not compile.
template <bool all = false, class T>
void find_tensors(T& value, std::vector<Found>& found, std::size_t argument = 0) {
  static_assert(!std::is_const_v<T> || !std::derived_from<T, Tensor>, "a tensor in a pair or tuple must not be const");
  if constexpr (std::is_const_v<T> || std::is_trivially_copyable_v<T>) {
    return;
  } else if constexpr (std::derived_from<T, Tensor>) {
    found.push_back({&value, false, argument});
  } else if constexpr (std::same_as<T, parallel::Whole>) {
    found.push_back({&value.tensor, true, argument});
  } else if constexpr (requires { std::tuple_size<T>::value; }) {
    static_assert(!holds_references<T>, "pass a tuple of values, not std::tie");
    std::apply([&](auto&... items) { (find_tensors<all>(items, found, argument), ...); }, value);
  } else if constexpr (requires { value.has_value(), *value; }) {
    if (value.has_value()) find_tensors<all>(*value, found, argument);
  } else if constexpr (requires { value.begin(), sizeof(typename T::value_type); }) {
    if constexpr (!std::is_trivially_copyable_v<typename T::value_type>) {
      for (auto& item : value) find_tensors<all>(item, found, argument);
    }
  } else {
    static_assert(!all, "tensors are gathered from a pair, tuple, vector or optional, but not from a struct");
  }
}

// The same for each of a call's arguments.
template <class... Args>
std::vector<Found> tensors_in(std::tuple<Args...>& arguments) {
  std::vector<Found> found;
  [[maybe_unused]] std::size_t count = 0;
  std::apply([&](auto&... each) { (find_tensors(each, found, ++count), ...); }, arguments);
  return found;
}

}  // namespace detail
}  // namespace shoal
