// Finding where the ranks' tensors, or their descriptions of a model, differ.
#pragma once

#include <cmath>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "engine/tensor.h"

namespace shoal::detail {

class Group;
using NamedTensors = std::vector<std::pair<std::string, Tensor>>;

// Enough to tell two tensors apart, without sending them.
struct Digest {
  std::uint64_t hash = 0;
  double sum = 0, magnitude = 0;

  void add(const std::vector<double>& values) {
    const std::string_view bytes(reinterpret_cast<const char*>(values.data()), values.size() * sizeof(double));
    hash = hash * 31 + std::hash<std::string_view>()(bytes);
    for (const double value : values) {
      sum += value;
      magnitude += std::abs(value);
    }
  }
  bool matches(const Digest& other, bool exactly) const {
    const double tolerance = 1e-4 * magnitude + 1e-6;  // what should be 0 is all rounding
    const bool close = std::abs(sum - other.sum) <= tolerance && std::abs(magnitude - other.magnitude) <= tolerance;
    return hash == other.hash || (!exactly && close);
  }
};

Digest digest_of(const Tensor& tensor);

// A collective. Describes the first tensor that differs between ranks, or is empty. An undefined one counts as zeros.
std::string first_unlike(Group& group, const char* operation, const NamedTensors& tensors, bool exactly);

// Where a rank's list of lines, made by pack(), first differs from rank 0's.
struct Difference {
  std::size_t line;
  int rank;
  std::string expected, found;
};
std::optional<Difference> first_difference(const std::vector<std::string>& lists);

}  // namespace shoal::detail
