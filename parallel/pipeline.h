// Pipeline: a model cut into stages, which work on different micro-batches at the same time.
#pragma once

#include <cstddef>
#include <vector>

#include "../nn/sequential.h"
#include "../ops/loss.h"

namespace shoal::parallel {

// The order of forward_backward's work. Both take as long; one_f_one_b holds fewer micro-batches' activations at once.
enum class Schedule { gpipe, one_f_one_b };

struct PipelineOptions {
  int micro_batches = 4;  // one per row, if a batch has fewer rows
  Schedule schedule = Schedule::one_f_one_b;
  std::vector<int> balance{};  // layers per device; empty: even by parameter bytes
  bool checkpoint = false;     // a stage keeps only a micro-batch's input, and computes the rest again in backward
};

// Moves consecutive layers of `model` to consecutive devices. One micro-batch is plain model parallelism. Refers to
// `model`, which stays the thing to optimize, save and switch to eval(). BatchNorm sees one micro-batch at a time.
class Pipeline {
 public:
  // An Error if two stages would share a tensor.
  Pipeline(nn::Sequential& model, std::vector<Device> devices, PipelineOptions options = {});

  // Differentiable; the result is on the last device.
  Tensor forward(const Tensor& input);
  // Forward and backward in the schedule's order, from tensors on any device. Adds to the gradients and returns the
  // mean loss. After an Error the gradients hold a part of the batch, so zero them.
  Tensor forward_backward(const Criterion& criterion, const Tensor& input, const Tensor& target);

 private:
  // The micro-batches of `input`, as views.
  std::vector<Tensor> cut(const Tensor& input) const;
  Tensor run_stage(std::size_t stage, const Tensor& input, bool checkpoint) const;

  nn::Sequential* model_;
  std::vector<Device> devices_;
  PipelineOptions options_;
  std::vector<std::size_t> bounds_;  // stage s has the layers from bounds_[s] up to bounds_[s + 1]
};

}  // namespace shoal::parallel
