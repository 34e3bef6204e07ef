// A queue of tasks and their futures. Workers sleep while it is full, so they take no core from the training step.
#include "data/prefetch.h"

#include <system_error>

#include "engine/require.h"
#include "engine/runtime/task_context.h"

namespace shoal::detail {

Prefetcher::Prefetcher(int workers, std::int64_t first, std::int64_t end, Make make)
    : make_(std::move(make)), depth_(2 * static_cast<std::size_t>(workers)), next_(first), end_(end) {
  fill_queue();
  try {
    while (std::ssize(threads_) < workers) threads_.emplace_back([this] { work(); });
  } catch (const std::system_error& error) {
    stop();
    fail("a loader cannot start {} workers: {}. Ask for fewer.", workers, error.what());
  }
}

void Prefetcher::fill_queue() {
  for (; results_.size() < depth_ && next_ < end_; ++next_) {
    std::packaged_task<std::any()> task([this, batch = next_] { return make_(batch, stopping_); });
    results_.emplace(next_, task.get_future());
    queued_.emplace(next_, std::move(task));
  }
}

std::future<std::any> Prefetcher::take(std::int64_t batch) {
  const std::lock_guard lock(mutex_);
  // Another thread may be waiting for an earlier batch that it has taken, so only untaken ones leave the queue.
  while (!results_.empty() && results_.begin()->first < batch) queued_.erase(results_.extract(results_.begin()).key());
  next_ = std::max(next_, batch);
  fill_queue();
  auto result = results_.extract(batch);
  fill_queue();
  changed_.notify_all();
  return result ? std::move(result.mapped()) : std::future<std::any>();
}

void Prefetcher::work() {
  task_context() = {.recording = false, .threads = 1};
  while (true) {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [&] { return stopping_ || !queued_.empty(); });
    if (stopping_) return;
    auto task = queued_.extract(queued_.begin());
    lock.unlock();
    task.mapped()();
  }
}

void Prefetcher::stop() {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  changed_.notify_all();
  for (std::thread& thread : threads_) thread.join();
}

}  // namespace shoal::detail
