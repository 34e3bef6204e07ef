// Turning SIGTERM and Ctrl-C into a request to stop, which a training loop reads between two steps.
#include <algorithm>
#include <atomic>
#include <csignal>
#include <ctime>

#include "parallel/comm/group.h"

namespace shoal::parallel {
namespace {

// The time of the first signal in milliseconds, or 0.
std::atomic<std::int64_t>& signalled_at() {
  static constinit std::atomic<std::int64_t> time = 0;
  return time;
}

// A scheduler and a launcher may each pass the same signal on, so only a Ctrl-C that comes later counts as a second
// one.
void on_signal(int number) {
  timespec clock{};
  clock_gettime(CLOCK_MONOTONIC, &clock);
  const std::int64_t now = 1 + clock.tv_sec * 1000 + clock.tv_nsec / 1'000'000;
  // Ctrl-C ends the `tee` in `./train | tee log` too, and the next line of output must not end the program.
  static_cast<void>(std::signal(SIGPIPE, SIG_IGN));
  std::int64_t first = 0;
  if (signalled_at().compare_exchange_strong(first, now) || number != SIGINT || now - first < 500) return;
  static_cast<void>(std::signal(SIGINT, SIG_DFL));
  static_cast<void>(std::raise(SIGINT));
}

// Ranks that are threads have an Interruption each. The first installs the handlers, and the last takes them away.
struct Handlers {
  std::mutex mutex;
  int users = 0;
  struct sigaction previous_term {};
  struct sigaction previous_int {};
};

Handlers& handlers() {
  static constinit Handlers instance;
  return instance;
}

}  // namespace

Interruption::Interruption(std::optional<ProcessGroup> group) : group_(std::move(group)) {
  const std::lock_guard lock(handlers().mutex);
  if (handlers().users++ > 0) return;
  signalled_at() = 0;
  struct sigaction action {};
  action.sa_handler = on_signal;
  action.sa_flags = SA_RESTART;
  sigaction(SIGTERM, &action, &handlers().previous_term);
  sigaction(SIGINT, &action, &handlers().previous_int);
}

Interruption::~Interruption() {
  const std::lock_guard lock(handlers().mutex);
  if (--handlers().users > 0) return;
  sigaction(SIGTERM, &handlers().previous_term, nullptr);
  sigaction(SIGINT, &handlers().previous_int, nullptr);
}

bool Interruption::requested() const {
  const bool signalled = signalled_at() != 0;
  if (!group_) return signalled;
  constexpr const char* call = "Interruption::requested";
  return std::ranges::count(detail::GroupAccess::group(*group_)->exchange(call, call, signalled ? "stop" : ""),
                            "stop") != 0;
}

}  // namespace shoal::parallel
