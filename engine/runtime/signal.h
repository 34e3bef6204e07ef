// Waiting for another thread: a short spin, since the answer is often microseconds away, and then sleep.
#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <mutex>
#include <thread>

namespace shoal::detail {

// The condition must read atomics only. Whoever makes it true calls notify() afterwards.
class Signal {
 public:
  template <class Condition>
  void wait_until(const Condition& ready) {
    if (ready()) return;
    const auto give_up = std::chrono::steady_clock::now() + std::chrono::microseconds(300);
    while (std::chrono::steady_clock::now() < give_up) {
      if (ready()) return;
      std::this_thread::yield();  // there may be more devices than cores
    }
    std::unique_lock lock(mutex_);
    ++sleepers_;
    wake_.wait(lock, ready);
    --sleepers_;
  }

  void notify() {
    if (sleepers_ == 0) return;
    const std::lock_guard lock(mutex_);
    wake_.notify_all();
  }

 private:
  std::mutex mutex_;
  std::condition_variable wake_;
  std::atomic<int> sleepers_ = 0;
};

}  // namespace shoal::detail
