// Times one product or convolution so large that only the library under it counts. peer_large_ops.py does the same.
#include "bench/timing.h"
#include "examples/example.h"

using namespace shoal;

int main(int argc, char** argv) {
  CLI::App app("Times a 4096^3 matrix product, or a 3x3 convolution of 64 images of 256x56x56");
  std::string op;
  bench::Timer timer;
  const example::Devices chosen(app);
  app.add_option("op", op)->required()->check(CLI::IsMember({"matmul", "conv"}));
  app.add_option("--seconds", timer.seconds);
  return example::run(app, argc, argv, [&] {
    const DeviceGuard guard(chosen.get(1)[0]);
    timer.wait = [] { synchronize(current_device()); };
    const bool conv = op == "conv";
    const Tensor a = conv ? randn({64, 56, 56, 256}).permute({0, 3, 1, 2}) : randn({4096, 4096});
    const Tensor b = conv ? randn({256, 256, 3, 3}) : randn({4096, 4096});
    fmt::print("{{\"us\": {:.2f}}}\n",
               timer.microseconds([&] { conv ? conv2d(a, b, {}, {.padding = 1}) : matmul(a, b); }));
  });
}
