// The time of one all-reduce of float32, by size, on whichever communicator the group gets.
//
//   all_reduce --devices cpu:0,cpu:1      threads
//   all_reduce --devices cuda:0,cuda:1    NCCL
//   shoal-run -n 2 all_reduce             Gloo, or NCCL where there are GPUs
#include <fmt/core.h>

#include <CLI/CLI.hpp>
#include <algorithm>
#include <chrono>

#include "parallel/comm/group.h"
#include "shoal.h"

using namespace shoal;

namespace {

constexpr int rounds = 7;

double seconds_per_call(const parallel::ProcessGroup& group, const Tensor& values, std::int64_t calls) {
  group.barrier();
  const auto start = std::chrono::steady_clock::now();
  for (std::int64_t call = 0; call < calls; ++call) group.all_reduce(values);
  synchronize(group.device());
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count() / static_cast<double>(calls);
}

void measure(const parallel::ProcessGroup& group, double seconds, std::int64_t largest) {
  if (group.size() == 1) throw Error("one rank has nothing to reduce: use --devices cpu:0,cpu:1, or shoal-run -n 2");
  if (group.rank() == 0) {
    fmt::print("{} ranks on {} over {}\n\n| bytes | µs | GB/s sent by each rank |\n|--:|--:|--:|\n", group.size(),
               group.device().str(), detail::GroupAccess::group(group)->communicator_name());
  }
  for (std::int64_t bytes = 64; bytes <= largest; bytes *= 16) {
    const Tensor values = zeros({bytes / 4});
    seconds_per_call(group, values, 2);
    const Tensor calls = tensor({1 + static_cast<std::int64_t>(seconds / rounds / seconds_per_call(group, values, 3))});
    group.broadcast(calls);  // every rank must make the same number
    std::vector<double> times(rounds);
    for (double& time : times) time = seconds_per_call(group, values, calls.item<std::int64_t>());
    std::ranges::sort(times);
    const double median = times[rounds / 2],
                 sent = 2.0 * (group.size() - 1) / group.size() * static_cast<double>(bytes);
    if (group.rank() == 0) fmt::print("| {} | {:.1f} | {:.3f} |\n", bytes, median * 1e6, sent / median / 1e9);
  }
}

}  // namespace

int main(int argc, char** argv) try {
  std::vector<std::string> names;
  double seconds = 0.5;
  std::int64_t largest = 64 << 20;
  CLI::App app("Times all_reduce by size.");
  app.add_option("--devices", names, "One thread rank on each; without it, this process is one rank")->delimiter(',');
  app.add_option("--seconds", seconds, "For each size")->check(CLI::Range(0.0, 3600.0));
  app.add_option("--largest", largest, "In bytes")->check(CLI::Range(std::int64_t{64}, std::int64_t{1} << 40));
  CLI11_PARSE(app, argc, argv);
  if (names.empty()) {
    measure(parallel::init_process_group(), seconds, largest);
  } else {
    parallel::spawn({names.begin(), names.end()}, [&](auto& group) { measure(group, seconds, largest); });
  }
} catch (const std::exception& error) {
  fmt::print(stderr, "{}\n", error.what());
  return 1;
}
