// The floor of a workload: the time of its convolutions and matrix products alone, on oneDNN's cached NHWC primitives;
// for regression, of two reads of its data. Usage: floor WORKLOAD THREADS SECONDS
#include <fmt/core.h>
#include <shoal.h>

#include "bench/timing.h"
#include "engine/cpu/lanes.h"
#include "engine/cpu/threads.h"
#include "engine/tensor_impl.h"
#include "ops/cpu/tuned.h"

using namespace shoal;
using namespace shoal::detail;

namespace {

enum class Passes { forward, without_input, all };
std::vector<std::function<void()>> calls;

void add_product(const Tensor& a, const Tensor& b) {
  const auto matrix = [](const Tensor& x) {
    return cpu::Matrix{detail::data<float>(x), 0, strides(x)[0], strides(x)[1]};
  };
  calls.emplace_back([=, out = zeros({a.size(0), b.size(1)})] {
    cpu::onednn::product({detail::data<float>(out), matrix(a), matrix(b), nullptr, 1, a.size(0), b.size(1), a.size(1)},
                         "cpu");
  });
}

void add_linear(std::int64_t rows, std::int64_t in, std::int64_t out, Passes passes) {
  const Tensor x = randn({rows, in}), weight = randn({out, in}), grad = randn({rows, out});
  add_product(x, weight.transpose(0, 1));
  if (passes != Passes::forward) add_product(grad.transpose(0, 1), x);
  if (passes == Passes::all) add_product(grad, weight);
}

void add_conv(std::int64_t rows, std::int64_t side, const Shape& filter, std::int64_t stride, std::int64_t padding,
              Passes passes) {
  const Window window{filter[2], filter[3], stride, stride, padding, padding};
  const Tensor x = randn({rows, side, side, filter[1]}).permute({0, 3, 1, 2}), weight = randn(filter);
  const Tensor y = conv2d(x, weight, {}, {stride, padding});
  calls.emplace_back([=] { cpu::onednn::conv2d(y, x, weight, {}, window); });
  if (passes != Passes::forward)
    calls.emplace_back([=, out = weight.clone()] { cpu::onednn::conv2d_weight_grad(out, y, x, window); });
  if (passes == Passes::all)
    calls.emplace_back([=, out = x.clone()] { cpu::onednn::conv2d_input_grad(out, y, weight, window); });
}

void add_reads(const Tensor& table) {
  calls.insert(calls.end(), 2, [table] {
    parallel_for(table.numel() / 32, 32, [&](std::int64_t begin, std::int64_t end) {
      vectorized([first = detail::data<float>(table), begin, end] {
        cpu::Floats low{}, high{};
        for (const float* at = first + begin * 32; at != first + end * 32; at += 32) {
          low += cpu::load(at) + cpu::load(at + 8);
          high += cpu::load(at + 16) + cpu::load(at + 24);
        }
        [[maybe_unused]] const volatile float used = (low + high)[0];
      });
    });
  });
}

}  // namespace

int main(int argc, char** argv) {
  if (argc != 4) return 2;
  const std::string name = argv[1];
  set_num_threads(std::stoi(argv[2]));
  if (name == "regression") add_reads(randn({65'000, 26}));
  if (name == "mlp") {
    add_linear(128, 784, 256, Passes::without_input);
    add_linear(128, 256, 128, Passes::all);
  }
  if (name == "cnn") {
    add_conv(128, 28, {32, 1, 3, 3}, 1, 1, Passes::without_input);
    add_conv(128, 14, {64, 32, 3, 3}, 1, 1, Passes::all);
    add_linear(128, 3136, 128, Passes::all);
  }
  if (name == "mlp" || name == "cnn") add_linear(128, 128, 10, Passes::all);
  for (int network = 0; name == "ensemble" && network < 3; ++network) {
    add_conv(16, 84, {32, 4, 8, 8}, 4, 2, Passes::forward);
    add_conv(16, 22, {64, 32, 4, 4}, 2, 1, Passes::forward);
    add_conv(16, 11, {64, 64, 3, 3}, 1, 1, Passes::forward);
    add_linear(16, 7744, 512, Passes::forward);
    add_linear(16, 512, 18, Passes::forward);
  }
  if (calls.empty()) return 2;
  fmt::print("{{\"us\": {:.2f}}}\n", bench::Timer{.seconds = std::stod(argv[3])}.microseconds([] {
    for (const auto& call : calls) call();
  }));
}
