// Threads that make numbered batches ahead of the one who uses them.
#pragma once

#include <any>
#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <functional>
#include <future>
#include <map>
#include <mutex>
#include <thread>
#include <vector>

namespace shoal::detail {

class Prefetcher {
 public:
  // make() may give up once its flag is set.
  using Make = std::function<std::any(std::int64_t batch, const std::atomic<bool>& stopping)>;

  // For the batches from `first` up to `end`. Each worker stays at most two ahead.
  Prefetcher(int workers, std::int64_t first, std::int64_t end, Make make);
  Prefetcher(const Prefetcher&) = delete;
  Prefetcher& operator=(const Prefetcher&) = delete;
  ~Prefetcher() { stop(); }

  // The batch or its exception. Those before it are dropped. Not valid() if it has been taken or dropped already.
  std::future<std::any> take(std::int64_t batch);

 private:
  void work();
  void fill_queue();
  void stop();

  Make make_;
  std::size_t depth_;
  std::int64_t next_, end_;  // of the batches that have not been queued
  std::mutex mutex_;
  std::condition_variable changed_;
  std::map<std::int64_t, std::packaged_task<std::any()>> queued_;
  std::map<std::int64_t, std::future<std::any>> results_;
  std::atomic<bool> stopping_ = false;
  std::vector<std::thread> threads_;
};

}  // namespace shoal::detail
