// A small model and a batch, both drawn from a seed, for tests that compare a strategy with one device.
#pragma once

#include <random>

#include "shoal.h"

namespace shoal::test {

// x + tanh(linear(x)), so that a gradient has two paths to sum.
struct Residual : nn::Module {
  explicit Residual(std::int64_t width) : linear(width, width) {}
  nn::Linear linear;
  SHOAL_MODULE(linear)
  Tensor forward(const Tensor& x) { return x + tanh(linear(x)); }
};

struct Problem {
  nn::Sequential model;  // at least four layers
  Tensor input, target;
  Criterion criterion = mse_loss;
};

// float64, so that any difference beyond rounding shows; on the current device. A seed gives the same on any thread.
// With BatchNorm there are at least two rows.
inline Problem random_problem(unsigned seed, bool batch_norm = true) {
  std::mt19937 engine(seed);
  const auto between = [&](std::int64_t low, std::int64_t high) {
    return low + static_cast<std::int64_t>(engine() % (high - low + 1));
  };
  manual_seed(seed);
  const TensorOptions doubles{.dtype = DType::float64};
  const std::int64_t rows = between(batch_norm ? 2 : 1, 13), classes = between(2, 4);
  std::int64_t width = between(1, 5);
  Problem problem{nn::Sequential(), randn({rows, width}, doubles), randn({rows, classes}, doubles)};
  nn::Sequential& model = problem.model;

  if (between(0, 1) == 0) {
    const std::int64_t channels = between(1, 3);
    problem.input = randn({rows, width, 4, 5}, doubles);
    model.push_back(nn::Conv2d(width, channels, 3, {.padding = 1}));
    if (batch_norm && between(0, 2) != 0) model.push_back(nn::BatchNorm2d(channels));
    between(0, 1) == 0 ? model.push_back(nn::MaxPool2d(2)) : model.push_back(nn::AvgPool2d(2));
    model.push_back(nn::Flatten());
    width = channels * 4;
  }
  for (std::int64_t blocks = between(2, 3); blocks > 0; --blocks) {
    const std::int64_t next = between(3, 6);
    model.push_back(nn::Linear(std::exchange(width, next), next, {.bias = between(0, 3) != 0}));
    switch (between(0, 4)) {
      case 0:
        model.push_back(nn::ReLU());
        break;
      case 1:
        model.push_back(Residual(width));
        break;
      case 2:
        model.push_back(nn::LayerNorm(width));
        break;
      default:
        batch_norm ? model.push_back(nn::BatchNorm1d(width)) : model.push_back(nn::GELU());
    }
  }
  model.push_back(nn::Linear(width, classes));
  model.to(DType::float64);

  if (between(0, 1) == 0) {
    std::vector<std::int64_t> labels;
    for (std::int64_t row = 0; row < rows; ++row)
      labels.push_back(row > 0 && between(0, 2) == 0 ? -100 : between(0, classes - 1));
    problem.target = tensor(labels, {rows});
    problem.criterion = cross_entropy;
  }
  return problem;
}

}  // namespace shoal::test
