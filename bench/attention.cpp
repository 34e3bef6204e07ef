// The peak memory of attention at length 4,096, forward and backward, beside the size of its inputs, its output and
// their gradients. Usage: attention full|causal
#include <fmt/core.h>
#include <shoal.h>

using namespace shoal;

int main(int argc, char** argv) {
  const bool causal = argc > 1 && std::string(argv[1]) == "causal";
  const auto input = [] { return randn({1, 8, 4096, 64}, {.requires_grad = true}); };
  const Tensor query = input(), key = input(), value = input();
  const Tensor output = scaled_dot_product_attention(query, key, value, {.causal = causal});
  output.backward(ones_like(output));
  fmt::print("{{\"peak_bytes\": {}, \"needed_bytes\": {}}}\n", memory_stats("cpu:0").peak,
             8 * output.numel() * sizeof(float));
}
