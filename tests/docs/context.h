// The names that the manual's fragments of code take for granted.
#pragma once

#include <shoal.h>

#include <iostream>

using namespace shoal;
using parallel::ReduceOp;

struct Context {
  using Net = nn::Sequential;
  nn::Sequential& model;
  optim::Optimizer& optimizer;
  data::DataLoader& loader;
  parallel::DataParallel<nn::Sequential>& dp;
  parallel::ProcessGroup group;
  std::vector<Device> devices;
  std::vector<Net> networks;
  std::vector<Tensor> parameters, means;
  std::vector<parallel::Work> under_way;
  Tensor x, y, w, b, loss, batch, frames, images, labels, inputs, targets;
  std::int64_t step;
  int n, rank, next, previous;
  std::function<Tensor(int)> piece;
  std::function<void()> train_step;
};
