// Running tasks side by side. Each calling thread owns long-lived workers, and task i goes to worker i whatever its
// device, so nested calls, ranks and a device that is listed twice never queue behind each other.
#pragma once

#include <cstddef>
#include <exception>
#include <mutex>
#include <vector>

#include "engine/device.h"
#include "engine/error.h"
#include "engine/function_ref.h"

namespace shoal::detail {

// What a task throws when it cannot go on because another has ended. Any other failure is reported ahead of it.
struct Abandoned : Error {
  using Error::Error;
};

// Keeps the first of several threads' exceptions.
class FirstFailure {
 public:
  // Runs `body`, and returns whether it ended without throwing.
  bool guard(FunctionRef<void()> body) noexcept;
  void rethrow() const;

 private:
  std::mutex mutex_;
  std::exception_ptr failure_, abandoned_;
};

// Calls job(i) for every i below `count` at once, job 0 on this thread, and returns when all have. Jobs must not throw.
void fork_join(std::size_t count, FunctionRef<void(std::size_t)> job);

// fork_join for users' code. Task i has devices[i] current, the caller's grad mode, a child random stream and an equal
// share of the caller's threads. The first failure is thrown once all have ended, as "<role> i on <device>: ...".
void run_tasks(const std::vector<Device>& devices, FunctionRef<void(std::size_t)> task, const char* role = "replica");

}  // namespace shoal::detail
