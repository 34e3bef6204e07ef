// LSTM and GRU, with PyTorch's defaults, initial weights and state-dict names.
#pragma once

#include <cstdint>
#include <utility>
#include <vector>

#include "module.h"

namespace shoal::nn {

struct RecurrentOptions {
  std::int64_t num_layers = 1;
  bool bias = true;
  bool batch_first = false;  // [batch, time, features] instead of [time, batch, features]
  double dropout = 0;        // between layers
  bool bidirectional = false;
};

}  // namespace shoal::nn

namespace shoal::detail {

enum class Cell : char;

// What LSTM and GRU share.
class Recurrent : public nn::Module {
 public:
  struct Weights {
    nn::Parameter weight_ih, weight_hh, bias_ih, bias_hh;
  };
  // Layer by layer, the forward direction first. Their names are weight_ih_l0, weight_ih_l0_reverse and so on.
  std::vector<Weights> all_weights;
  void visit(nn::Visitor& visitor) override;

 protected:
  Recurrent(Cell cell, std::int64_t input_size, std::int64_t hidden_size, nn::RecurrentOptions options);
  // Returns the output, and replaces the first state by the last.
  Tensor run(const Tensor& x, std::vector<Tensor>& state) const;

 private:
  Cell cell_;
  nn::RecurrentOptions options_;
};

}  // namespace shoal::detail

namespace shoal::nn {

// A state is [layers * directions, batch, hidden_size], and zeros unless given. The output has the last layer's h at
// each time, with the directions side by side. The input may also be one sequence, [time, features].
struct LSTM : detail::Recurrent {
  using State = std::pair<Tensor, Tensor>;  // h and c
  using Result = std::pair<Tensor, State>;  // the output and the last state
  LSTM(std::int64_t input_size, std::int64_t hidden_size, RecurrentOptions options = {});
  Result forward(const Tensor& x, const State& state = {});
  Result operator()(const Tensor& x, const State& state = {}) { return forward(x, state); }
};

// The same, with h as its whole state.
struct GRU : detail::Recurrent {
  using Result = std::pair<Tensor, Tensor>;
  GRU(std::int64_t input_size, std::int64_t hidden_size, RecurrentOptions options = {});
  Result forward(const Tensor& x, const Tensor& state = {});
  Result operator()(const Tensor& x, const Tensor& state = {}) { return forward(x, state); }
};

}  // namespace shoal::nn
