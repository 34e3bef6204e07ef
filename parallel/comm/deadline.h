// Deadlines that do not run while the process is stopped, so a job that is suspended and resumed has not timed out.
#pragma once

#include <chrono>

namespace shoal::detail {

// Moves by at most a fifth of a second between two readings. Whoever waits for a deadline reads it more often than
// that, so a longer gap means that nobody was waiting, or that the process did not run.
struct WaitingClock {
  using duration = std::chrono::nanoseconds;
  using time_point = std::chrono::time_point<WaitingClock>;
  static time_point now();
};
using Deadline = WaitingClock::time_point;

// `wait` from now. A wait of more than a year, such as milliseconds::max(), counts as a year.
Deadline after(std::chrono::milliseconds wait);
inline bool passed(Deadline deadline) { return WaitingClock::now() >= deadline; }
// How long to sleep before asking again whether the deadline has passed: a tenth of a second at most.
std::chrono::milliseconds next_sleep(Deadline deadline);
// The same as poll() takes it.
inline int poll_timeout(Deadline deadline) { return static_cast<int>(next_sleep(deadline).count()); }

// A rank that has waited this long for others says so on the standard error.
inline constexpr std::chrono::seconds long_wait{10};

}  // namespace shoal::detail
