#include "engine/runtime/workers.h"

#include <algorithm>
#include <deque>
#include <system_error>

#include "engine/backend.h"
#include "engine/cpu/threads.h"
#include "engine/require.h"
#include "engine/runtime/recorder.h"
#include "engine/runtime/signal.h"
#include "engine/runtime/task_context.h"

namespace shoal::detail {
namespace {

using Job = FunctionRef<void(std::size_t)>;

// A thread that runs job(index) each time it is started.
class Worker {
 public:
  explicit Worker(std::size_t index) : thread_([this, index] { serve(index); }) {}
  Worker(const Worker&) = delete;
  Worker& operator=(const Worker&) = delete;
  ~Worker() {
    stopping_ = true;
    signal_.notify();
    job_ ? thread_.detach() : thread_.join();  // it is still busy only if a task has called exit()
  }

  void start(const Job& job) {
    job_ = &job;
    signal_.notify();
  }
  void wait() {
    signal_.wait_until([&] { return job_ == nullptr; });
  }

 private:
  void serve(std::size_t index) {
    while (true) {
      signal_.wait_until([&] { return job_ != nullptr || stopping_; });
      if (stopping_) return;
      (*job_.load())(index);
      job_ = nullptr;
      signal_.notify();
    }
  }

  Signal signal_;
  std::atomic<const Job*> job_ = nullptr;
  std::atomic<bool> stopping_ = false;
  std::thread thread_;
};

// Throws the exception in flight again as an Error that starts with `who`.
[[noreturn]] void rethrow_from(const std::string& who) {
  try {
    throw;
  } catch (const OutOfMemory& error) {
    throw OutOfMemory(who + error.what());
  } catch (const Abandoned& error) {
    throw Abandoned(who + error.what());
  } catch (const std::exception& error) {
    throw Error(who + error.what());
  } catch (...) {
    throw Error(who + "threw something that is not a std::exception.");
  }
}

}  // namespace

bool FirstFailure::guard(FunctionRef<void()> body) noexcept {
  const auto keep = [&](std::exception_ptr& first) {
    const std::lock_guard lock(mutex_);
    if (!first) first = std::current_exception();
  };
  try {
    body();
    return true;
  } catch (const Abandoned&) {
    keep(abandoned_);
  } catch (...) {
    keep(failure_);
  }
  return false;
}

void FirstFailure::rethrow() const {
  if (failure_ || abandoned_) std::rethrow_exception(failure_ ? failure_ : abandoned_);
}

void fork_join(std::size_t count, Job job) {
  if (count == 0) return;
  if (count == 1) return job(0);
  // Job 0 may fork again while these workers are busy, so each depth has its own.
  thread_local std::deque<std::deque<Worker>> pools;
  thread_local std::size_t depth = 0;
  if (pools.size() == depth) pools.emplace_back();
  std::deque<Worker>& workers = pools[depth];
  try {
    while (workers.size() + 1 < count) workers.emplace_back(workers.size() + 1);
  } catch (const std::system_error& error) {
    fail("cannot start {} threads: {}. Use fewer devices, or raise the limit on processes.", count, error.what());
  }
  const Scoped deeper(depth, depth + 1);
  for (std::size_t i = 1; i < count; ++i) workers[i - 1].start(job);
  job(0);
  for (std::size_t i = 1; i < count; ++i) workers[i - 1].wait();
  note_workers_awake();
}

void run_tasks(const std::vector<Device>& devices, Job task, const char* role) {
  if (devices.empty()) return;
  TaskContext& caller = task_context();
  const int threads = std::max(1, thread_budget() / static_cast<int>(devices.size()));
  std::vector<TaskContext> states;
  states.reserve(devices.size());
  for (const Device device : devices) {
    backend(device);  // if a GPU is missing, no task starts
    states.push_back(caller.for_task(device, generator().child(states.size()), threads));
  }
  ++generator().forks;

  FirstFailure failure;
  fork_join(devices.size(), [&](std::size_t i) {
    std::swap(task_context(), states[i]);
    failure.guard([&] {
      try {
        const Span span({.activity = Activity::task, .name = role, .device = devices[i], .index = std::int64_t(i)});
        task(i);
      } catch (...) {
        rethrow_from(fmt::format("{} {} on {}: ", role, i, devices[i]));
      }
    });
    std::swap(task_context(), states[i]);
  });
  for (const TaskContext& state : states) caller.clock = std::max(caller.clock, state.clock);
  failure.rethrow();
}

}  // namespace shoal::detail
