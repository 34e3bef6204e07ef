// The clock of deadlines.
#include "parallel/comm/deadline.h"

#include <algorithm>
#include <atomic>

namespace shoal::detail {

using namespace std::chrono_literals;

Deadline WaitingClock::now() {
  static std::atomic<duration::rep> last_reading = 0, counted = 0;
  const duration::rep reading = duration(std::chrono::steady_clock::now().time_since_epoch()).count();
  for (duration::rep last = last_reading; last < reading;) {
    if (!last_reading.compare_exchange_weak(last, reading)) continue;
    counted += std::min(reading - last, duration(200ms).count());
    break;
  }
  return Deadline(duration(counted));
}

Deadline after(std::chrono::milliseconds wait) {
  return WaitingClock::now() + std::min<std::chrono::milliseconds>(wait, std::chrono::years(1));
}

std::chrono::milliseconds next_sleep(Deadline deadline) {
  return std::chrono::ceil<std::chrono::milliseconds>(
      std::clamp<WaitingClock::duration>(deadline - WaitingClock::now(), 0ms, 100ms));
}

}  // namespace shoal::detail
