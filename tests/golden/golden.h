// The cases that record.py had PyTorch compute, and the comparison of shoal's results with them.
#pragma once

#include <cmath>
#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "shoal.h"

namespace shoal::golden {

// What one case is given.
struct Given {
  std::vector<Scalar> arguments;
  StateDict tensors;
  bool twice = false;  // second derivatives are wanted

  Tensor operator[](int index) const {
    const auto found = tensors.find(std::to_string(index));
    return found == tensors.end() ? Tensor() : found->second;
  }
  bool has(std::size_t index) const { return index < arguments.size() && !std::isnan(real(index)); }
  Scalar number(std::size_t index) const { return arguments.at(index); }
  double real(std::size_t index) const { return number(index).as<double>(); }
  template <class T>
  std::optional<T> optional(std::size_t index, T (Given::*read)(std::size_t) const) const {
    return has(index) ? std::optional((this->*read)(index)) : std::nullopt;
  }
  int whole(std::size_t index) const { return static_cast<int>(real(index)); }
  bool flag(std::size_t index) const { return real(index) != 0; }
  Size2d pair(std::size_t index) const { return {whole(index), whole(index + 1)}; }
  Shape from(std::size_t index) const {
    Shape shape;
    for (; index < arguments.size(); ++index) shape.push_back(whole(index));
    return shape;
  }
};

using In = const Given&;

// Each computes a case's results, under the names that record.py gives them. They are listed by the case's name.
using Runner = std::function<StateDict(In)>;
using Runners = std::map<std::string, Runner>;
// For an op, the output is enough.
using Ops = std::map<std::string, std::function<Tensor(In)>>;

Ops elementwise_ops();
Ops shape_ops();
Ops network_ops();
Runners module_runners();
Runners model_runners();
Runners runners();

// Runs backward from `y`, and collects the output and the inputs' gradients.
StateDict differentiate(const Tensor& y, const StateDict& inputs);
// Gives a module the case's device, dtype and state dict, so names and shapes are checked too. Returns the tensors
// that are not its state, whose names are one character.
StateDict load_recorded(nn::Module& module, In in);

}  // namespace shoal::golden
