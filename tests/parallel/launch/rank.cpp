// The program that the tests of real processes start as a rank:  rank SCENARIO [TIME-OUT IN MILLISECONDS]
// A rank that catches an Error prints it and exits with 1.
#include <unistd.h>

#include <cstdlib>
#include <iostream>
#include <string>

#include "shoal.h"

using namespace shoal;
using parallel::ProcessGroup;

namespace {

struct OwnFault {};

// A step of this has small collectives (BatchNorm), buckets on the group's thread, and one of a megabyte. `each_step`
// may end the loop, or skip the backward pass.
enum class Next { go_on, skip_backward, stop };
void train(const ProcessGroup& group, const std::function<Next(int step)>& each_step) {
  nn::Sequential model(nn::Linear(8, 512), nn::BatchNorm1d(512), nn::Linear(512, 512), nn::Linear(512, 1));
  parallel::DistributedDataParallel ddp(model, group, {.bucket_bytes = 1 << 16});
  optim::SGD optimizer(model.parameters());
  for (int step = 0;; ++step) {
    const Next next = each_step(step);
    if (next == Next::stop) return;
    optimizer.zero_grad();
    const Tensor loss = mse_loss(ddp(randn({4, 8})), zeros({4, 1}));
    if (next == Next::go_on) loss.backward();
    optimizer.step();
  }
}

void run(const std::string& scenario, std::chrono::milliseconds timeout) {
  if (scenario == "device") {
    const ProcessGroup group = parallel::init_process_group();
    std::cout << "on " << group.device() << " and " << zeros({1}).device() << '\n';
    return;
  }
  const ProcessGroup group = parallel::init_process_group({.device = "cpu", .timeout = timeout});
  const bool odd_one = group.rank() == 1;
  const auto announce = [] { std::cout << "ready " << getpid() << '\n'; };
  if (scenario == "sum" || scenario == "exit") {
    const Tensor total = full({scenario == "sum" ? 1 : 1 << 22}, group.rank() + 1.0);
    group.all_reduce(total);
    std::cout << "sum " << mean(total).item<int>() << " threads " << get_num_threads() << '\n';
    if (scenario == "exit") std::exit(0);
  } else if (scenario == "twice") {
    const ProcessGroup second = parallel::init_process_group({.device = "cpu", .timeout = timeout});
    std::cout << "ranks " << second.all_gather(group.all_gather(ones({1}))).numel() << '\n';
  } else if (scenario == "idle") {
    announce();
    if (odd_one) pause();
    group.barrier();
  } else {
    train(group, [&](int step) {
      if (step == 2) announce();
      if (scenario == "forever") return Next::go_on;
      if (odd_one && step == 3 && scenario == "throw") throw OwnFault();
      if (odd_one && step == 3 && scenario == "skip") return Next::skip_backward;
      return step == (odd_one && scenario == "fewer" ? 3 : 4) ? Next::stop : Next::go_on;
    });
  }
}

}  // namespace

int main(int argc, char** argv) {
  const std::vector<std::string> arguments(argv + 1, argv + argc);
  try {
    run(arguments.at(0), std::chrono::milliseconds(arguments.size() > 1 ? std::stoi(arguments[1]) : 600000));
    return 0;
  } catch (const OwnFault&) {
    usleep(300000);  // the others exit first, and the launcher must still find the cause
    return 7;
  } catch (const std::exception& error) {
    std::cout << "error " << error.what() << '\n';
    return 1;
  }
}
