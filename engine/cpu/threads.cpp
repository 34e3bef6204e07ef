#include "engine/cpu/threads.h"

#include <sched.h>

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <thread>

#include "engine/require.h"
#include "engine/runtime/lifetime.h"
#include "engine/runtime/task_context.h"
#include "engine/runtime/workers.h"

#ifdef _OPENMP
#include <omp.h>
#endif

namespace shoal {
namespace {

// The tightest CPU quota on this process's control group and those above it, in cores.
int within_quota(int cores) {
  const auto limit = [&](std::istream& quota_file, std::istream& period_file) {
    std::int64_t quota = 0;  // "max" does not parse, and -1 is none
    std::int64_t period = 0;
    if (quota_file >> quota && period_file >> period && quota > 0 && period > 0) {
      cores = static_cast<int>(std::min<std::int64_t>(cores, (quota + period - 1) / period));
    }
  };
  std::filesystem::path group = "/";
  std::ifstream groups("/proc/self/cgroup");
  for (std::string line; std::getline(groups, line);) {
    if (line.starts_with("0::/")) group = line.substr(3);
  }
  for (;; group = group.parent_path()) {
    std::ifstream both("/sys/fs/cgroup" + (group / "cpu.max").string());
    limit(both, both);
    if (group == group.parent_path()) break;
  }
  std::ifstream quota("/sys/fs/cgroup/cpu/cpu.cfs_quota_us");
  std::ifstream period("/sys/fs/cgroup/cpu/cpu.cfs_period_us");
  limit(quota, period);
  return cores;
}

int default_threads() {
  const char* chosen = std::getenv("OMP_NUM_THREADS");
  if (const long count = chosen ? std::strtol(chosen, nullptr, 10) : 0; count > 0) {
    return static_cast<int>(std::min(count, 4096L));
  }
  return detail::available_cores();
}

std::atomic<int>& process_threads() {
  static std::atomic<int> count = default_threads();
  return count;
}

// An idle OpenMP team spins for milliseconds, and takes a core from the workers that run next. So between two
// parallel steps (in the loss and the optimizer) kernels borrow the workers, until a library needs the team anyway.
thread_local bool workers_awake = false;

}  // namespace

void set_num_threads(int count) {
  detail::require(count >= 1 && count <= 4096, "set_num_threads: the count is {}, but must be from 1 to 4096.", count);
  process_threads() = count;
}

int get_num_threads() { return process_threads(); }

namespace detail {

int available_cores() {
  cpu_set_t allowed;
  const bool known = sched_getaffinity(0, sizeof allowed, &allowed) == 0;
  return within_quota(std::max(1, known ? CPU_COUNT(&allowed) : static_cast<int>(std::thread::hardware_concurrency())));
}

void note_workers_awake() { workers_awake = true; }

int thread_budget() {
  const int share = task_context().threads;
  const int threads = share != 0 ? share : get_num_threads();
#ifdef _OPENMP
  if (threads > 1) return omp_in_parallel() ? 1 : std::min(threads, omp_get_thread_limit());
#endif
  return threads;
}

void split_over_threads(std::int64_t count, std::int64_t cost, Range body) {
  const int budget = thread_budget();
  const std::int64_t parts = std::min({std::int64_t{budget}, count, count * cost / thread_grain});
  if (parts <= 1) return body(0, count);
  FirstFailure failure;
  const auto run = [&](std::int64_t part) {
    const Scoped alone(task_context().threads, 1);
    failure.guard([&] { body(count * part / parts, count * (part + 1) / parts); });
  };
#ifdef _OPENMP
  if (!workers_awake || task_context().threads != 0) {
    // Always the whole budget: libgomp ends and restarts threads when a team's size changes.
#pragma omp parallel for num_threads(budget) schedule(static, 1)
    for (std::int64_t part = 0; part < parts; ++part) run(part);
    return failure.rethrow();
  }
#endif
  fork_join(static_cast<std::size_t>(parts), [&](std::size_t part) { run(static_cast<std::int64_t>(part)); });
  failure.rethrow();
}

#ifdef _OPENMP
// In a forked child, libgomp would wait for ever for the threads of the parent's team.
void stop_idle_team() { omp_pause_resource_all(omp_pause_soft); }

Team::Team(int threads) : previous_threads_(omp_get_max_threads()), previous_dynamic_(omp_get_dynamic()) {
  omp_set_dynamic(0);
  omp_set_num_threads(threads);
  if (threads > 1) workers_awake = false;
}

Team::~Team() {
  omp_set_dynamic(previous_dynamic_);
  omp_set_num_threads(previous_threads_);
}
#else
void stop_idle_team() {}
Team::Team(int /*threads*/) {}
Team::~Team() = default;
#endif

}  // namespace detail
}  // namespace shoal
