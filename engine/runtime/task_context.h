// Everything that is "current" on a thread. A task gets a state of its own, even when its caller's thread runs it.
#pragma once

#include <cstdint>
#include <memory>
#include <utility>

#include "engine/device.h"
#include "engine/philox.h"

namespace shoal::detail {

class Checkpoint;
class Peers;
class Watch;

struct TaskContext {
  Device device = "cpu";
  Generator generator{};
  int threads = 0;  // this task's share of the CPU threads; 0 outside a task, for all of them
  bool recording = true;
  bool in_backward = false;
  bool whole_pass = false;           // this thread runs all the nodes of its backward pass
  bool replaying = false;            // a checkpoint's second run: forward must not change any state again
  std::uint64_t clock = 0;           // the sequence number of the latest node
  Checkpoint* checkpoint = nullptr;  // takes over what ops save
  Peers* peers = nullptr;            // with whom BatchNorm joins its statistics
  std::shared_ptr<void> replicas{};  // what a checkpoint's body may refer to, and so must keep alive
  std::shared_ptr<Watch> watch{};    // goes on every node that is recorded
  bool below_peers = false;          // in a task of a caller that has peers, whom the task cannot reach
};

TaskContext& task_context();

// Gives a variable another value while it lives.
template <class T>
class Scoped {
 public:
  [[nodiscard]] Scoped(T& variable, std::type_identity_t<T> value)
      : variable_(variable), previous_(std::exchange(variable, std::move(value))) {}
  Scoped(const Scoped&) = delete;
  Scoped& operator=(const Scoped&) = delete;
  ~Scoped() { variable_ = std::move(previous_); }

 private:
  T& variable_;
  T previous_;
};

}  // namespace shoal::detail
