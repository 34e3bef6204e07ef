// Jobs whose cost must grow in step with their size. Usage: growth slices|calls|step|save|load SIZE SECONDS
#include <fmt/core.h>
#include <shoal.h>
#include <unistd.h>

#include <filesystem>

#include "bench/timing.h"

using namespace shoal;

namespace {

void report(const bench::Timer& timer, const std::function<void()>& step) {
  const double microseconds = timer.microseconds(step);
  if (timer.leads) fmt::print("{{\"us\": {:.2f}, \"peak_bytes\": {}}}\n", microseconds, memory_stats("cpu:0").peak);
}

// A recurrent loop over the slices of one tensor, and its backward pass.
void slices(const bench::Timer& timer, std::int64_t count) {
  const Tensor x = randn({count, 20, 800}, {.requires_grad = true});
  report(timer, [&] {
    x.set_grad({});
    Tensor h = zeros({20, 800});
    for (std::int64_t t = 0; t < count; ++t) h = h + x[t];
    sum(h).backward();
  });
}

// A chain of calls of DistributedDataParallel on two thread ranks, and one backward pass.
void calls(bench::Timer timer, std::int64_t count, const parallel::ProcessGroup& group) {
  timer.leads = group.rank() == 0;
  timer.agree = [&](std::int64_t steps) {
    const Tensor shared = tensor({steps});
    group.broadcast(shared);
    return shared.item<std::int64_t>();
  };
  nn::Linear cell(4, 4);
  parallel::DistributedDataParallel ddp(cell, group);
  optim::SGD sgd(cell.parameters());
  const Tensor x = randn({2, 4}) + group.rank();
  report(timer, [&] {
    sgd.zero_grad();
    Tensor h = x;
    for (std::int64_t call = 0; call < count; ++call) h = ddp(tanh(h) + x);
    mean(h).backward();
    sgd.step();
  });
}

// A model of that many small parameters.
void tensors(const bench::Timer& timer, std::int64_t count, const std::string& job) {
  nn::Sequential model;
  for (std::int64_t layer = 0; layer < count / 2; ++layer) model.push_back(nn::Linear(4, 4));
  optim::Adam adam(model.parameters());
  const Tensor x = randn({2, 4});
  const auto file = std::filesystem::temp_directory_path() / fmt::format("shoal-growth-{}.safetensors", getpid());
  save(model.state_dict(), file);
  report(timer, [&] {
    if (job == "save") return save(model.state_dict(), file);
    if (job == "load") return static_cast<void>(model.load_state_dict(load(file)));
    adam.zero_grad();
    mean(model(x)).backward();
    adam.step();
  });
  std::filesystem::remove(file);
}

}  // namespace

int main(int argc, char** argv) try {
  if (argc != 4) return 2;
  const std::string job = argv[1];
  const std::int64_t size = std::stoll(argv[2]);
  const bench::Timer timer{.seconds = std::stod(argv[3])};
  set_num_threads(1);
  if (job == "slices") {
    slices(timer, size);
  } else if (job == "calls") {
    parallel::spawn(cpu_devices(2), [&](auto& group) { calls(timer, size, group); });
  } else if (job == "step" || job == "save" || job == "load") {
    tensors(timer, size, job);
  } else {
    return 2;
  }
} catch (const std::exception& error) {
  fmt::print(stderr, "{}\n", error.what());
  return 1;
}
