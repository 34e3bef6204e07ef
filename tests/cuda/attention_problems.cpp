// Runs attention as programs do, on the runtime that only logs calls, and prints each graph that it asks of cuDNN:
// scale, causal, deterministic, then each operand's sizes and strides. cudnn_verdict_test.cpp reads them.
#include <iostream>

#include "examples/models/transformer.h"
#include "tests/cuda/logging/log.h"

using namespace shoal;

namespace {

// For training, and for inference.
void run(const std::function<Tensor()>& forward) {
  sum(forward()).backward();
  const NoGrad no_grad;
  forward();
}

void attend(const Shape& query, const Shape& key, const Shape& value, bool causal) {
  const auto leaf = [](const Shape& shape) { return zeros(shape, {.requires_grad = true}); };
  run([&] { return scaled_dot_product_attention(leaf(query), leaf(key), leaf(value), {.causal = causal}); });
}

}  // namespace

int main() {
  const DeviceGuard guard("cuda:0");
  const Autocast autocast;
  models::CausalAttention gpt2(768, 12);
  for (const bool deterministic : {true, false}) {
    set_deterministic(deterministic);
    run([&] { return gpt2.forward(zeros({16, 1024, 768})); });
  }
  for (const bool batch_first : {false, true}) {
    nn::MultiheadAttention layer(128, 4, {.batch_first = batch_first});
    const Tensor x = zeros({64, 197, 128});
    run([&] { return layer(x, x, x); });
  }
  attend({2, 8, 128, 128}, {2, 2, 128, 128}, {2, 2, 128, 128}, true);  // heads that share their keys
  attend({2, 4, 5, 8}, {2, 4, 9, 8}, {2, 4, 9, 24}, true);
  attend({2, 4, 9, 40}, {2, 1, 2, 40}, {2, 1, 2, 40}, true);
  attend({64, 16}, {128, 16}, {128, 16}, false);

  for (const detail::AttentionProblem& problem : logging::take_log().attention_problems) {
    std::cout << problem.scale << ' ' << problem.causal << ' ' << problem.deterministic;
    for (const auto& [sizes, strides] : problem.operands) {
      for (const std::int64_t size : sizes) std::cout << ' ' << size;
      for (const std::int64_t stride : strides) std::cout << ' ' << stride;
    }
    std::cout << '\n';
  }
}
