// Lesson 8: more threads do not help once memory is the limit, and more tasks do not help once the cores are busy.
#include <algorithm>
#include <chrono>
#include <cstring>
#include <future>

#include "examples/models/q_network.h"
#include "lesson.h"

using namespace shoal;

namespace {

// The best of three rounds, for one call.
double milliseconds(int calls, const std::function<void()>& body) {
  double best = 1e9;
  for (int round = 0; round < 3; ++round) {
    const auto start = std::chrono::steady_clock::now();
    for (int call = 0; call < calls; ++call) body();
    best = std::min(best, std::chrono::duration<double, std::milli>(std::chrono::steady_clock::now() - start).count());
  }
  return best / calls;
}

// How long plain threads need to read that many bytes between them: a search for a byte that is not there.
double reading_time(std::size_t bytes, int threads) {
  constexpr int passes = 40;
  const std::vector<char> data(bytes, 1);
  const auto read_share = [&](std::size_t share) {
    for (int pass = 0; pass < passes; ++pass) {
      if (std::memchr(&data[bytes / threads * share], 2 + pass, bytes / threads)) throw Error("the data has changed");
    }
  };
  const auto read_all = [&] {
    std::vector<std::future<void>> readers;
    for (int i = 0; i < threads; ++i) readers.push_back(std::async(std::launch::async, read_share, i));
    for (std::future<void>& reader : readers) reader.get();
  };
  return milliseconds(1, read_all) / passes;
}

// A step reads the table twice, for the predictions and for the gradient, and does one multiply-add per number read.
void sweep_regression() {
  const Tensor x = randn({65'000, 26}), y = randn({65'000, 1});
  nn::Linear model(26, 1);
  optim::SGD optimizer(model.parameters(), {.lr = 0.01, .momentum = 0.95});
  const auto step = [&] {
    optimizer.zero_grad();
    mse_loss(model(x), y).backward();
    optimizer.step();
  };
  const int usual = get_num_threads();
  fmt::print("threads  ms per step  ms to read the table twice\n");
  for (int threads = 1; threads <= 4 * usual; threads *= 2) {
    set_num_threads(threads);
    const double time = milliseconds(10, step);
    fmt::print("{:>7}  {:>11.2f}  {:>26.2f}\n", threads, time, 2 * reading_time(x.numel() * sizeof(float), threads));
  }
  set_num_threads(usual);
}

std::vector<Tensor> one_by_one(std::vector<models::QNetwork>& networks, const Tensor& frames) {
  std::vector<Tensor> values;
  for (models::QNetwork& network : networks) values.push_back(network.forward(frames));
  return values;
}

void program() {
  sweep_regression();

  const NoGrad no_grad;
  std::vector<models::QNetwork> networks(3);
  const Tensor frames = rand({16, 84, 84, 4}) * 255;
  const auto at_once = [&] { return parallel::parallel_apply(networks, std::vector(3, frames)); };
  fmt::print("\nThree networks on cpu:0: {:.1f} ms one by one, {:.1f} ms at once\n",
             milliseconds(1, [&] { one_by_one(networks, frames); }), milliseconds(1, at_once));
  parallel::Trace trace;
  const Tensor in_turn = cat(one_by_one(networks, frames)), together = cat(at_once());
  lesson::finish(trace);
  fmt::print("\n{}\n", trace.summary());
  lesson::check(allclose(in_turn, together, 1e-4, 1e-4), "both ways give the same values");
}

// The answer to the exercise.
std::vector<Tensor> within_cores(std::vector<models::QNetwork>& networks, const Tensor& frames, int cores) {
  const std::vector<Device> devices = cpu_devices(std::min(cores, static_cast<int>(networks.size())));
  std::vector<Tensor> values(networks.size());
  parallel::parallel_apply(devices, [&](std::size_t task) {
    for (std::size_t i = task; i < networks.size(); i += devices.size()) {
      networks[i].to(devices[task]);
      values[i] = networks[i].forward(frames.to(devices[task]));
    }
    return Tensor();
  });
  return values;
}

void check_answer() {
  const NoGrad no_grad;
  std::vector<models::QNetwork> networks(4);
  const Tensor frames = rand({2, 84, 84, 4}) * 255, expected = cat(one_by_one(networks, frames));
  parallel::Trace trace;
  const Tensor values = parallel::gather(within_cores(networks, frames, get_num_threads()), "cpu:0");
  trace.stop();
  const std::string summary = trace.summary();
  const auto says = [&](const char* words) { return summary.find(words) != std::string::npos; };
  lesson::check(allclose(values, expected, 1e-4, 1e-4), "the values are those of one device");
  lesson::check(says("cpu:1") || get_num_threads() == 1, "a second core has a device of its own");
  lesson::check(!says("[shared-device]"), "no two tasks share a device");
  lesson::check(!says("[oversubscribed]") || std::getenv("OMP_NUM_THREADS"), "there is a core for every busy thread");
}

}  // namespace

int main(int argc, char** argv) { return lesson::run(argc, argv, program, check_answer); }
