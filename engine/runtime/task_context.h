// Everything that is "current" on a thread. A task gets a context of its own, even when its caller's thread runs it.
//
// One rule says what is inherited. Work that is done for a caller goes on inside the caller's scopes, in the caller's
// modes: a task starts with them, and a checkpoint's second run has those of its first. The device, the random stream
// and the share of the threads belong to one task; its checkpoints and its nodes in a backward pass use them again.
#pragma once

#include <array>
#include <cmath>
#include <cstdint>
#include <memory>
#include <utility>

#include "engine/device.h"
#include "engine/philox.h"

namespace shoal::detail {

class Checkpoint;
class Observer;
class Pass;

// What a layer above the engine makes current during a call. It derives its own type, and finds it by innermost().
class Scope {
 public:
  virtual ~Scope() = default;

  std::shared_ptr<Observer> observer;  // goes on every node that is recorded inside; the outer scope's, unless set
  std::shared_ptr<Scope> outer;
  int task_depth = 0;  // of the task that entered it
};

// The statistics of rows that a task has read with item() since its last loss. See autograd/unseen.h.
struct Reads {
  static constexpr std::int64_t all_ranks = -1;
  struct Sum {
    double value = 0;
    std::int64_t rows = 0;               // or all_ranks
    double excess = 0, most = INFINITY;  // what a clamp has added to it, and the clamp's upper bound
    bool is_joined = false;
  };
  std::int64_t rows = 0;      // behind the latest; 0 if there is none
  std::uint64_t numbers = 0;  // a hash of those that the task has applied to rows since the first
  std::array<Sum, 8> sums{};  // the latest that are sums, and so may be counts
  std::size_t sum_count = 0;
  double extreme = 0;                   // the latest that is no sum, and so may be the length of the longest row
  double uneven = 0;                    // the longest of the latest lengths, if they were not all equal
  std::int64_t first_short = 0;         // the first row of those that is shorter
  std::int64_t summed_rows = 0;         // this rank's, if the last pass added up the ranks' sums
  bool counted_none = false;            // the latest was a sum below 1
  bool after_loss = false;              // no forward pass has begun since that loss
  bool after_forward = false;           // a wrapper's has
  bool waits = false;                   // see autograd/padding.h
  std::array<std::int16_t, 8> turns{};  // by Padding::Use, the ops since `extreme` was read
};

// The noise that a task has drawn, perhaps for its rows, since a rank's last backward pass.
struct Noise {
  struct Draw {
    std::int64_t rows = 0, elements = 0;
    std::uint64_t generator = 0;  // a hash of its state; 0 if nothing was drawn
  };
  Draw like{};               // the first by randn_like
  Draw by_shape{};           // the first by rand or randn, whose shape begins with the rows of that pass
  int draws = 0;             // of its size
  bool drew_before = false;  // there was such a draw before that pass too
};

struct TaskContext {
  // Inherited.
  bool recording = true;
  bool autocast = false;
  bool in_backward = false;
  bool replaying = false;          // a checkpoint's second run: forward must not change any state again
  std::shared_ptr<Scope> scope{};  // the innermost
  std::uint64_t clock = 0;         // the sequence number of the latest node
  int rank = 0;                    // among ranks that are threads

  // The task's own.
  Device device = "cpu";
  Generator generator{};
  bool needs_stream = false;         // a new thread's generator is not derived from the seed yet
  int threads = 0;                   // this task's share of the CPU threads; 0 outside a task, for all of them
  int task_depth = 0;                // how many tasks enclose this one
  Checkpoint* checkpoint = nullptr;  // takes over what ops save
  Pass* pass = nullptr;              // the backward pass whose nodes this thread is running
  bool has_peers = false;            // it has called a wrapper as one of several ranks
  Reads reads{};
  Noise noise{};

  TaskContext for_task(Device own_device, Generator stream, int share_of_threads) const {
    return {recording,  autocast, in_backward, replaying,        scope,         clock, rank,
            own_device, stream,   false,       share_of_threads, task_depth + 1};
  }
};

TaskContext& task_context();
// This thread's generator. Use it, not the member, to draw, to fork or to keep a place.
Generator& generator();

// This process's rank, once it has joined a job.
void set_process_rank(int rank);
// Whether this is the one of a job's ranks that writes logs, be they threads or processes.
bool is_rank_zero();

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

// Makes `scope` the innermost while the result lives.
[[nodiscard]] inline Scoped<std::shared_ptr<Scope>> enter(std::shared_ptr<Scope> scope) {
  TaskContext& context = task_context();
  scope->outer = context.scope;
  scope->task_depth = context.task_depth;
  if (!scope->observer && scope->outer) scope->observer = scope->outer->observer;
  return {context.scope, std::move(scope)};
}

// The first scope of this type from `scope` outwards, or null.
template <class T>
T* innermost(Scope* scope = task_context().scope.get()) {
  for (; scope != nullptr; scope = scope->outer.get()) {
    if (auto* found = dynamic_cast<T*>(scope)) return found;
  }
  return nullptr;
}

}  // namespace shoal::detail
