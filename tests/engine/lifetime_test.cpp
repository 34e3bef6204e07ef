// A process's life: new threads, fork(), exit() and signals. What ends a process runs in a real one.
#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <csignal>
#include <fstream>
#include <future>
#include <iostream>
#include <set>
#include <thread>

#include "data/file.h"
#include "engine/runtime/workers.h"
#include "tests/check.h"
#include "tests/scratch.h"

using namespace shoal;

namespace {

// The exit code of a forked child that runs `body` and then exit(0), or minus the signal that ended it.
int in_child(const std::function<void()>& body) {
  std::cout.flush();
  const pid_t child = fork();
  if (child == 0) {
    for (const int number : {SIGINT, SIGTERM, SIGSEGV, SIGABRT}) std::signal(number, SIG_DFL);  // not doctest's
    alarm(120);
    [&]() noexcept { body(); }();
    std::exit(0);
  }
  int status = 0;
  waitpid(child, &status, 0);
  return WIFEXITED(status) ? WEXITSTATUS(status) : -WTERMSIG(status);
}

// The same for one of the skipped tests below, in a process that has not used the library yet.
int in_new_process(const std::string& test, const std::filesystem::path& file) {
  return in_child([&] {
    setenv("CHECKPOINT", file.c_str(), 1);
    execl("/proc/self/exe", "test", "--no-skip", "--minimal", ("--test-case=" + test).c_str(), nullptr);
    std::_Exit(127);
  });
}

void expect(bool condition) {
  if (!condition) std::_Exit(3);
}

// Uses workers, a team of threads, the libraries' caches and the generator. `size` gives it new shapes.
Tensor work(std::int64_t size) {
  set_num_threads(2);
  nn::Linear layer(4, 1);
  parallel::DataParallel replicated(layer, cpu_devices(3));
  sum(replicated(ones({6, 4}))).backward();
  const Tensor filter = ones({4, 3, 3, 3}, {.requires_grad = true});
  sum(conv2d(ones({1, 3, size / 16 + 2, 12}), filter)).backward();
  const Tensor product = matmul(ones({128, size}), ones({size, 256}));
  const Tensor noise = rand({1 << 18});
  return stack({mean(layer.weight.grad()), mean(filter.grad()), mean(product), mean(noise)}).detach();
}

bool is_result_of_work(const Tensor& result, double size) {
  return test::difference(result, tensor({6.0, size / 16 * 10, size, 0.5}), 0.005).empty();
}

void last_checkpoint() { save({{"result", work(160)}}, std::getenv("CHECKPOINT")); }

std::vector<float> draws_of_new_thread() {
  return std::async(std::launch::async, [] { return rand({3}).to_vector(); }).get();
}

std::int64_t files_in(const Scratch& folder) {
  return std::ranges::distance(std::filesystem::directory_iterator(folder / ""));
}

}  // namespace

TEST_CASE("each new thread has a stream of its own, which the main thread's seed decides") {
  const auto run = [](std::uint64_t seed) {
    manual_seed(seed);
    return std::vector{draws_of_new_thread(), draws_of_new_thread(), draws_of_new_thread(), rand({3}).to_vector()};
  };
  const auto first = run(1), other = run(2);
  CHECK(run(1) == first);
  std::set all(first.begin(), first.end());
  all.insert(other.begin(), other.end());
  CHECK(all.size() == 8);

  manual_seed(1);
  CHECK(rand({3}).to_vector() == first[3]);
  // Neither a thread that seeds itself, nor one that does not draw, nor the library's own, shifts the next one's
  // stream.
  std::vector<float> own;
  std::thread([&] { manual_seed(1), own = rand({3}).to_vector(); }).join();
  CHECK(own == first[3]);
  std::thread([] { sum(ones({3})); }).join();
  parallel::spawn(cpu_devices(2), [](parallel::ProcessGroup& group) {
    manual_seed(group.rank());
    nn::Linear layer(2, 1);
    parallel::DistributedDataParallel wrapped(layer, group);
    sum(wrapped(rand({2, 2}))).backward();
  });
  work(128);
  CHECK(draws_of_new_thread() == first[0]);
}

TEST_CASE("a saved generator resumes the streams of new threads too, and one from the first release loads") {
  manual_seed(5);
  const auto first = draws_of_new_thread();
  const Tensor state = get_rng_state();
  const auto second = draws_of_new_thread();
  manual_seed(6);
  set_rng_state(state);
  CHECK(draws_of_new_thread() == second);
  set_rng_state(tensor({1, 5, 0, 0}));
  CHECK(draws_of_new_thread() == first);
}

TEST_CASE("the draws of the main thread and of its tasks are those of the first release") {
  manual_seed(7);
  CHECK(randint(0, 1000, {3}).to_vector<int>() == std::vector{954, 406, 6});
  std::vector<int> ranks(2);
  parallel::spawn(cpu_devices(2),
                  [&](parallel::ProcessGroup& group) { ranks[group.rank()] = randint(0, 1000, {}).item<int>(); });
  CHECK(ranks == std::vector{937, 660});
}

TEST_CASE("a forked child computes, saves and exits, and its parent goes on") {
  const Scratch folder;
  work(128);
  CHECK(in_child([] {}) == 0);
  work(128);
  CHECK(in_child([&] { save({{"same", work(128)}, {"new", work(144)}}, folder / "child"); }) == 0);
  CHECK(is_result_of_work(load(folder / "child").at("same"), 128));
  CHECK(is_result_of_work(load(folder / "child").at("new"), 144));
  CHECK(is_result_of_work(work(128), 128));
}

// The sanitizers' own runtimes do not survive a fork beside other threads.
#if !defined(__SANITIZE_ADDRESS__) && !defined(__SANITIZE_THREAD__)
TEST_CASE("a child is not left with a lock that another thread held") {
  const std::jthread busy([](const std::stop_token& stop) {
    while (!stop.stop_requested()) memory_stats("cpu");
  });
  for (int i = 0; i < 20; ++i) REQUIRE(in_child([] { expect(sum(ones({3})).item() == 3); }) == 0);
}

TEST_CASE("a child that is forked inside a task works there, and cannot hang by leaving it") {
  std::atomic<int> worked = 0, ended = 0;
  parallel::spawn(cpu_devices(2), [&](parallel::ProcessGroup& /*group*/) {
    worked += in_child([] { expect(sum(ones({1 << 18})).item() == 1 << 18); }) == 0;
  });
  detail::fork_join(2, [&](std::size_t /*index*/) {
    const pid_t child = fork();
    if (child == 0) return static_cast<void>(alarm(120));
    int status = 0;
    waitpid(child, &status, 0);
    ended += WIFEXITED(status) && WEXITSTATUS(status) == 1;
  });
  CHECK(worked == 2);
  CHECK(ended == 2);
}
#endif

TEST_CASE("exit: in a handler" * doctest::skip()) {
  std::atexit(last_checkpoint);
  work(128);
}

TEST_CASE("exit: in a static destructor, between two kinds of work" * doctest::skip()) {
  matmul(ones({128, 128}), ones({128, 256}));
  static const std::shared_ptr<void> last(nullptr, [](void*) { last_checkpoint(); });
  work(128);
}

TEST_CASE("exit: from another thread" * doctest::skip()) {
  std::atexit(last_checkpoint);
  work(128);
  std::thread([] { work(128), std::exit(0); }).join();
}

TEST_CASE("exit: in a thread_local destructor" * doctest::skip()) {
  std::thread([] {
    thread_local const std::shared_ptr<void> last(nullptr, [](void*) { last_checkpoint(); });
    work(128);
  }).join();
}

TEST_CASE("a last checkpoint is computed and saved while the process or the thread ends") {
  for (const std::string test :
       {"exit: in a handler", "exit: in a static*", "exit: from another*", "exit: in a thread*"}) {
    CAPTURE(test);
    const Scratch folder;
    REQUIRE(in_new_process(test, folder / "last") == 0);
    CHECK(is_result_of_work(load(folder / "last").at("result"), 160));
  }
}

TEST_CASE("a save removes what a killed one left behind, and spares one that is under way") {
  const Scratch folder;
  detail::AtomicFile under_way(folder / "slow");
  for (const int number : {SIGTERM, SIGINT, SIGKILL}) {
    save({{"x", ones({2})}}, folder / "model");
    CHECK(in_child([&] {
            detail::AtomicFile file(folder / "model");
            file.write(std::string(1 << 16, 'x'));
            std::raise(number);
          }) == -number);
    CHECK(files_in(folder) == 3);
    CHECK_CLOSE(load(folder / "model").at("x"), ones({2}));
  }
  under_way.commit();
  data::write_npy(ones({2}), folder / "other");
  CHECK(files_in(folder) == 3);
  for (const char* name : {"slow", "model", "other"}) CHECK(std::filesystem::exists(folder / name));
}

TEST_CASE("another machine's temporary file is removed only once it has lain untouched") {
  const Scratch folder;
  const auto foreign = folder / ".shoal-0123456789abcdef-1-0.tmp";
  std::ofstream(foreign) << "x";
  save({}, folder / "model");
  REQUIRE(std::filesystem::exists(foreign));
  last_write_time(foreign, last_write_time(foreign) - std::chrono::hours(1));
  save({}, folder / "model");
  CHECK(files_in(folder) == 1);
}
