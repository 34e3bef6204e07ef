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

struct TensorArgument {
  Tensor* tensor;
  bool whole;
  std::size_t argument;  // counted from 1
};

// Replacing a tensor in a copy of such a tuple would replace the caller's.
template <class T>
constexpr bool holds_references = false;
template <template <class...> class Tuple, class... Items>
constexpr bool holds_references<Tuple<Items...>> = (std::is_reference_v<Items> || ...);

enum class Search {
  arguments,  // they will be replaced in a copy, so const tensors and references do not compile
  results,    // the same, and neither does a type that could hide a tensor
  any,        // whatever can be found
};

// Appends every tensor in `value`: itself, or inside a pair, tuple, optional or container.
template <Search search = Search::arguments, class T>
void find_tensors(T& value, std::vector<TensorArgument>& found, std::size_t argument = 0) {
  static_assert(search == Search::any || !std::is_const_v<T> || !std::derived_from<T, Tensor>,
                "a tensor in a pair or tuple must not be const");
  if constexpr (std::is_const_v<T> || std::is_trivially_copyable_v<T>) {
    return;
  } else if constexpr (std::derived_from<T, Tensor>) {
    found.push_back({&value, false, argument});
  } else if constexpr (std::same_as<T, parallel::Whole>) {
    found.push_back({&value.tensor, true, argument});
  } else if constexpr (requires { std::tuple_size<T>::value; }) {
    static_assert(search == Search::any || !holds_references<T>, "pass a tuple of values, not std::tie");
    if constexpr (!holds_references<T>)
      std::apply([&](auto&... items) { (find_tensors<search>(items, found, argument), ...); }, value);
  } else if constexpr (requires { value.has_value(), *value; }) {
    if (value.has_value()) find_tensors<search>(*value, found, argument);
  } else if constexpr (requires { value.begin(), sizeof(typename T::value_type); }) {
    if constexpr (!std::is_trivially_copyable_v<typename T::value_type>) {
      for (auto& item : value) find_tensors<search>(item, found, argument);
    }
  } else {
    static_assert(search != Search::results,
                  "tensors are gathered from a pair, tuple, vector or optional, but not from a struct");
  }
}

// The same for each of a call's arguments.
template <class... Args>
std::vector<TensorArgument> tensors_in(std::tuple<Args...>& arguments) {
  std::vector<TensorArgument> found;
  [[maybe_unused]] std::size_t count = 0;
  std::apply([&](auto&... each) { (find_tensors(each, found, ++count), ...); }, arguments);
  return found;
}

// function(first..., value), or else with the items of a tuple `value` as arguments of their own.
template <class Function, class Value, class... First>
decltype(auto) call_with(Function&& function, const Value& value, const First&... first) {
  if constexpr (std::is_invocable_v<Function, const First&..., const Value&>) {
    return function(first..., value);
  } else {
    return std::apply([&](const auto&... items) -> decltype(auto) { return function(first..., items...); }, value);
  }
}

// module.forward(input), or with the items of a tuple as arguments of their own.
template <class M, class Input>
decltype(auto) forward_with(M& module, const Input& input) {
  return call_with([&](const auto&... each) -> decltype(module.forward(each...)) { return module.forward(each...); },
                   input);
}

// std::apply(function, arguments), and before that returns, then(the tensors that can be found in its result).
template <class Function, class Arguments, class Then>
decltype(auto) call_then(const Function& function, Arguments& arguments, const Then& then) {
  using Result = std::remove_cv_t<decltype(std::apply(function, arguments))>;
  std::vector<TensorArgument> found;
  if constexpr (std::is_object_v<Result> && std::is_move_constructible_v<Result>) {
    Result result = std::apply(function, arguments);
    find_tensors<Search::any>(result, found);
    then(found);
    return result;
  } else {
    then(found);
    return std::apply(function, arguments);
  }
}

}  // namespace detail
}  // namespace shoal
