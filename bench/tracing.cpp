// What tracing adds to the cnn's training step when it is on, and what its hooks cost when it is off.
#include <algorithm>

#include "engine/runtime/recorder.h"
#include "examples/example.h"
#include "examples/models/cnn.h"

using namespace shoal;

namespace {

double median(std::vector<double> values) {
  std::ranges::sort(values);
  return values[values.size() / 2];
}

double seconds(const std::function<void()>& body) {
  const example::Stopwatch watch;
  body();
  return watch.seconds();
}

// Counts the places that a step reports from. With tracing off, each is one test of a flag.
struct Counter final : detail::Listener {
  void begin(const detail::Event& /*event*/) override { ++reports; }
  void end() override {}
  void allocated(Device /*device*/, const void* /*block*/, std::size_t /*bytes*/) override { ++reports; }
  void released(Device /*device*/, const void* /*block*/, std::size_t /*bytes*/) override { ++reports; }
  void used_as(const Tensor& /*tensor*/, detail::Role /*role*/) override { ++reports; }
  std::atomic<int> reports = 0;
};

void measure(int pairs, const std::vector<Device>& devices) {
  const DeviceGuard guard(devices[0]);
  models::Cnn model;
  parallel::DataParallel replicas(model, devices.size() > 1 ? devices : std::vector<Device>());
  optim::Adam optimizer(model.parameters());
  const Tensor images = randn({128, 1, 28, 28}), labels = randint(0, 10, {128});
  const auto step = [&] {
    optimizer.zero_grad();
    replicas.loss(cross_entropy, images, labels).backward();
    optimizer.step();
    synchronize(devices[0]);
  };
  const auto traced_step = [&] {
    const parallel::Trace trace;
    return seconds(step);
  };
  for (int i = 0; i < 5; ++i) step();

  // Neighbouring steps meet the same noise, so they are compared in pairs, each going first in turn.
  std::vector<double> plain, ratios;
  for (int pair = 0; pair < pairs; ++pair) {
    const double before = pair % 2 == 0 ? traced_step() : 0;
    plain.push_back(seconds(step));
    ratios.push_back((pair % 2 == 0 ? before : traced_step()) / plain.back());
  }

  const auto counter = std::make_shared<Counter>();
  detail::add_listener(counter);
  step();
  detail::remove_listener(counter.get());
  constexpr int spans = 10'000'000;
  const double idle_spans = seconds([&] {
    for (int i = 0; i < spans; ++i) const detail::Span span({detail::Activity::op, "idle", devices[0]});
  });
  const double off = idle_spans / spans * counter->reports;

  fmt::print("cnn on {}, {} threads: {:.2f} ms a step, the median of {}\n", example::names_of(devices),
             get_num_threads(), 1e3 * median(plain), pairs);
  fmt::print("tracing on:  {:+.2f}%\n", 100 * (median(ratios) - 1));
  fmt::print("tracing off: {} reports of {:.1f} ns each, {:.4f}%\n", counter->reports.load(), 1e9 * idle_spans / spans,
             100 * off / median(plain));
}

}  // namespace

int main(int argc, char** argv) {
  CLI::App app("Measures what tracing costs.");
  const example::Devices devices(app);
  int pairs = 300;
  app.add_option("--pairs", pairs, "Pairs of a traced and a plain step")->check(CLI::PositiveNumber);
  return example::run(app, argc, argv, [&] { measure(pairs, devices.get(1)); });
}
