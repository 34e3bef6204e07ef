// Joining samples into a batch. A sample is a tensor, or a tuple, pair, array, vector or plain struct of samples.
#pragma once

#include <concepts>
#include <cstddef>
#include <string>
#include <tuple>
#include <type_traits>
#include <vector>

#include "../engine/tensor.h"

namespace shoal::detail {

struct AnyMember {
  template <class T>
  operator T() const;
};

// A plain struct has as many members as it takes initializers.
template <class T, class... Members>
constexpr std::size_t member_count() {
  if constexpr (requires { T{Members{}..., AnyMember{}}; }) {
    return member_count<T, Members..., AnyMember>();
  } else {
    return sizeof...(Members);
  }
}

// The language has no other way to reach the members of a struct that it is not told about.
template <class T>
auto members_of(T& value) {
  constexpr std::size_t count = member_count<T>();
  static_assert(count >= 1 && count <= 8, "a struct in a sample has 1 to 8 members. Nest structs to hold more.");
  // clang-format off
  if constexpr (count == 1) { auto& [a] = value; return std::tie(a); }
  if constexpr (count == 2) { auto& [a, b] = value; return std::tie(a, b); }
  if constexpr (count == 3) { auto& [a, b, c] = value; return std::tie(a, b, c); }
  if constexpr (count == 4) { auto& [a, b, c, d] = value; return std::tie(a, b, c, d); }
  if constexpr (count == 5) { auto& [a, b, c, d, e] = value; return std::tie(a, b, c, d, e); }
  if constexpr (count == 6) { auto& [a, b, c, d, e, f] = value; return std::tie(a, b, c, d, e, f); }
  if constexpr (count == 7) { auto& [a, b, c, d, e, f, g] = value; return std::tie(a, b, c, d, e, f, g); }
  if constexpr (count == 8) { auto& [a, b, c, d, e, f, g, h] = value; return std::tie(a, b, c, d, e, f, g, h); }
  // clang-format on
}

// Appends the tensors that `sample` consists of.
template <class T>
void list_tensors(T& sample, std::vector<Tensor*>& found) {
  if constexpr (std::same_as<T, Tensor>) {
    found.push_back(&sample);
  } else if constexpr (requires { std::tuple_size<T>::value; }) {
    std::apply([&](auto&... items) { (list_tensors(items, found), ...); }, sample);
  } else if constexpr (requires { sample.emplace_back(); }) {
    for (auto& item : sample) list_tensors(item, found);
  } else if constexpr (std::is_aggregate_v<T>) {
    auto members = members_of(sample);
    list_tensors(members, found);
  } else {
    static_assert(std::same_as<T, Tensor>, "a batch holds only tensors. Make a number one with full({}, number).");
  }
}

// Sample `position` of a batch does not fit the first.
struct SamplesDiffer : Error {
  SamplesDiffer(const std::string& text, std::size_t at) : Error(text), position(at) {}
  std::size_t position;
};

// Replaces the first sample's tensors by those of the batch. Without `padding`, shapes must agree.
void join_samples(const std::vector<std::vector<Tensor*>>& samples, const std::vector<Scalar>* padding);

template <class Sample>
Sample joined(std::vector<Sample> samples, const std::vector<Scalar>* padding) {
  std::vector<std::vector<Tensor*>> tensors(samples.size());
  for (std::size_t i = 0; i < samples.size(); ++i) list_tensors(samples[i], tensors[i]);
  join_samples(tensors, padding);
  return std::move(samples.front());
}

}  // namespace shoal::detail

namespace shoal::data {

// Stacks each of the samples' tensors along a new first dimension.
struct Stack {
  template <class Sample>
  Sample operator()(std::vector<Sample> samples) const {
    return detail::joined(std::move(samples), nullptr);
  }
};

// The same, after padding each dimension at its end to the longest in the batch: Pad{{0, -100}}.
struct Pad {
  std::vector<Scalar> values{0};  // one for each tensor of a sample, or one for all

  template <class Sample>
  Sample operator()(std::vector<Sample> samples) const {
    return detail::joined(std::move(samples), &values);
  }
};

}  // namespace shoal::data
