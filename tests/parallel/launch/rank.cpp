// The program that the tests of real processes start as a rank:  rank SCENARIO [TIME-OUT IN MILLISECONDS]
// or, for a job that can be stopped and resumed:  rank threads|processes CHECKPOINT STEPS
// A rank that catches an Error prints it and exits with 1.
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <csignal>
#include <cstdlib>
#include <filesystem>
#include <iostream>
#include <optional>
#include <string>

#include "shoal.h"

using namespace shoal;
using parallel::ProcessGroup;

namespace {

struct OwnFault {};

std::atomic<bool> stop_at_connect = false;

// A step of this has small collectives (BatchNorm), buckets on the group's thread, and one of a megabyte. `each_step`
// may end the loop, or skip the backward pass.
enum class Next { go_on, skip_backward, stop };
void train(const ProcessGroup& group, const std::function<Next(int step)>& each_step) {
  nn::Sequential model(nn::Linear(8, 512), nn::BatchNorm1d(512), nn::Linear(512, 512), nn::Linear(512, 1));
  parallel::DistributedDataParallel ddp(model, group, {.bucket_bytes = 1 << 16});
  optim::SGD optimizer(model.parameters());
  manual_seed(group.rank());
  for (int step = 0;; ++step) {
    const Next next = each_step(step);
    if (next == Next::stop) return;
    optimizer.zero_grad();
    const Tensor loss = mse_loss(ddp(randn({4, 8})), zeros({4, 1}));
    if (next == Next::go_on) loss.backward();
    optimizer.step();
  }
}

// Draws noise outside the wrapper and masks inside it, and goes on from the checkpoint if there is one. Its gradients
// are large enough to travel by Gloo.
void train_resumably(const ProcessGroup& group, const std::string& checkpoint, std::int64_t steps) {
  const parallel::Interruption interruption(group);
  manual_seed(0);
  data::DataLoader loader(randn({70, 8}), randn({70, 1}),
                          {.batch_size = 10, .shuffle = true, .rank = group.rank(), .world_size = group.size()});
  nn::Sequential model(nn::Linear(8, 4096), nn::BatchNorm1d(4096), nn::Dropout(0.2), nn::Linear(4096, 1));
  parallel::DistributedDataParallel ddp(model, group);
  optim::Adam optimizer(model.parameters());
  manual_seed(1 + group.rank());
  std::int64_t step = 0;
  if (std::filesystem::exists(checkpoint)) {
    const StateDict state = load(checkpoint);
    model.load_state_dict(under_prefix("model.", state));
    optimizer.load_state_dict(under_prefix("optimizer.", state));
    set_rng_state(state.at("generators")[group.rank()]);
    step = state.at("step").item<std::int64_t>();
    loader.set_epoch(step / loader.size(), step % loader.size());
  }
  std::cout << "ready " + std::to_string(getpid()) + "\n" << std::flush;
  for (bool stop = false; !stop;) {
    for (const auto [input, target] : loader) {
      stop = step == steps || interruption.requested();
      if (stop) break;
      optimizer.zero_grad();
      ddp.loss(mse_loss, input + randn(input.shape()) * 0.1, target).backward();
      optimizer.step();
      ++step;
    }
  }
  StateDict state{{"step", tensor({step})}, {"generators", group.all_gather(get_rng_state().unsqueeze(0))}};
  state.merge(add_prefix("model.", model.state_dict()));
  state.merge(add_prefix("optimizer.", optimizer.state_dict()));
  if (group.rank() == 0) save(state, checkpoint);
  std::cout << "stopped at " + std::to_string(step) + " before the noise " + std::to_string(rand({}).item()) + "\n";
}

void print_sum(const ProcessGroup& group, std::int64_t count) {
  const Tensor total = full({count}, group.rank() + 1.0);
  group.all_reduce(total);
  std::cout << "sum " << mean(total).item<int>() << " threads " << get_num_threads() << '\n';
}

// The child tries a collective, and leaves by way of main and the group's destructor.
void fork_between_calls(const ProcessGroup& group) {
  group.all_reduce_async(ones({1 << 16})).wait();
  const pid_t child = fork();
  if (child == 0) return group.barrier();
  int status = 0;
  waitpid(child, &status, 0);
  std::cout << "child exited with " << (WIFEXITED(status) ? WEXITSTATUS(status) : -1) << '\n';
  print_sum(group, 1 << 16);
}

void run(const std::string& scenario, std::chrono::milliseconds timeout) {
  if (scenario == "at_exit") {
    static std::optional<ProcessGroup> kept;
    static_cast<void>(std::atexit([] { print_sum(kept.value(), 1 << 16); }));
    kept = parallel::init_process_group({.device = "cpu"});
    return;
  }
  if (scenario == "device") {
    const ProcessGroup group = parallel::init_process_group();
    std::cout << "on " << group.device() << " and " << zeros({1}).device() << '\n';
    return;
  }
  if (scenario == "blocked_thread") {
    const auto body = [](const ProcessGroup& group) {
      group.rank() == 1 ? static_cast<void>(pause()) : group.barrier();
    };
    parallel::spawn(cpu_devices(3), body, {.timeout = timeout});
    return;
  }
  if (scenario == "talkative") {
    const parallel::Interruption interruption;
    std::cout << std::unitbuf << "ready\n";
    while (!interruption.requested()) usleep(1000);
    for (int line = 0; line < 20; ++line, usleep(10000)) std::cout << "saving\n";
    std::cerr << "saved\n";
    return;
  }
  if (scenario == "stubborn") {
    const parallel::Interruption interruption;
    std::cout << std::unitbuf << "ready\n";
    while (!interruption.requested()) usleep(1000);
    std::cout << "asked\n";
    for (;;) pause();
  }
  const ProcessGroup group = parallel::init_process_group({.device = "cpu", .timeout = timeout});
  const bool odd_one = group.rank() == 1;
  const auto announce = [] { std::cout << "ready " << getpid() << '\n'; };
  if (scenario == "sum" || scenario == "exit") {
    print_sum(group, scenario == "sum" ? 1 : 1 << 22);
    if (scenario == "exit") std::exit(0);
  } else if (scenario == "fork") {
    fork_between_calls(group);
  } else if (scenario == "twice") {
    const ProcessGroup second = parallel::init_process_group({.device = "cpu", .timeout = timeout});
    std::cout << "ranks " << second.all_gather(group.all_gather(ones({1}))).numel() << '\n';
  } else if (scenario == "idle" || scenario == "idle_with_child") {
    if (scenario != "idle" && fork() == 0) pause();
    announce();
    if (odd_one) pause();
    group.barrier();
  } else if (scenario == "halves") {
    const ProcessGroup half = group.split(group.rank() % 2);
    announce();
    for (const Tensor values = zeros({1 << 16});;) half.all_reduce(values);
  } else if (scenario == "stop_at_connect") {
    stop_at_connect = true;
    group.all_reduce(zeros({1 << 16}));
  } else if (scenario == "until_asked") {
    const parallel::Interruption interruption(group);
    train(group, [&](int step) {
      if (step == 2) announce();
      return interruption.requested() ? Next::stop : Next::go_on;
    });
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

// Stands in for the C library's, so that a rank can stop while its peer waits for their first large transfer.
// NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name): the library's names are reserved
extern "C" int connect(int socket, const sockaddr* address, socklen_t length) {
  if (stop_at_connect) raise(SIGSTOP);
  return static_cast<int>(syscall(SYS_connect, socket, address, length));
}

int main(int argc, char** argv) {
  const std::vector<std::string> arguments(argv + 1, argv + argc);
  try {
    if (arguments.size() == 3) {
      const auto body = [&](const ProcessGroup& group) {
        train_resumably(group, arguments[1], std::stoll(arguments[2]));
      };
      arguments[0] == "threads" ? parallel::spawn(cpu_devices(4), body)
                                : body(parallel::init_process_group({.device = "cpu"}));
      return 0;
    }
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
