// The cases that record.py had PyTorch compute, and the comparison of shoal's results with them.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <string>
#include <vector>

#include "shoal.h"

namespace shoal::golden {

// What one case is given.
struct Given {
  std::vector<double> arguments;
  StateDict tensors;

  Tensor operator[](int index) const {
    const auto found = tensors.find(std::to_string(index));
    return found == tensors.end() ? Tensor() : found->second;
  }
  double real(std::size_t index) const { return arguments.at(index); }
  int whole(std::size_t index) const { return static_cast<int>(real(index)); }
  bool flag(std::size_t index) const { return real(index) != 0; }
  Size2d pair(std::size_t index) const { return {whole(index), whole(index + 1)}; }
  Shape from(std::size_t index) const {
    Shape shape;
    for (; index < arguments.size(); ++index) shape.push_back(whole(index));
    return shape;
  }
};

// Computes a case's results, under the names that record.py gives them.
using Runner = std::function<StateDict(const Given&)>;
// Every case's runner, by the case's name.
std::map<std::string, Runner> runners();

}  // namespace shoal::golden
