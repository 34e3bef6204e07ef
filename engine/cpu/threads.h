// Threads and vector instructions inside one CPU kernel.
#pragma once

#include <cstdint>

#include "engine/function_ref.h"

namespace shoal::detail {

// The cores that the affinity mask and the CPU quota leave to this process.
int available_cores();
// How many threads a kernel that starts now on this thread may use.
int thread_budget();

// Below this many simple operations per thread, waking another costs more than it saves.
constexpr std::int64_t thread_grain = 1 << 15;

using Range = FunctionRef<void(std::int64_t begin, std::int64_t end)>;
void split_over_threads(std::int64_t count, std::int64_t cost, Range body);

// Calls body(begin, end) on parts of [0, count), at once if that pays. One item is about `cost` simple operations.
// The parts depend on the thread count, so results must not.
inline void parallel_for(std::int64_t count, std::int64_t cost, Range body) {
  if (count > 1 && count * cost >= 2 * thread_grain) return split_over_threads(count, cost, body);
  if (count > 0) body(0, count);
}

// Makes OpenMP grant exactly `threads` to a library that is called while it lives: oneDNN's results are wrong when it
// gets fewer than it planned for.
class Team {
 public:
  [[nodiscard]] explicit Team(int threads);
  Team(const Team&) = delete;
  Team& operator=(const Team&) = delete;
  ~Team();

 private:
  [[maybe_unused]] int previous_threads_ = 0, previous_dynamic_ = 0;
};

// Tells parallel_for that this thread's workers are awake, and so a better choice than OpenMP's team.
void note_workers_awake();

#ifdef __x86_64__
template <class Body>
[[gnu::target("avx2,fma"), gnu::flatten]] void run_with_avx2(const Body& body) {
  body();
}
#endif

// Runs `body`, compiled with all that it calls for the widest vectors that pay on this processor.
template <class Body>
void vectorized(const Body& body) {
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) return run_with_avx2(body);
#endif
  body();
}

}  // namespace shoal::detail
