// The one place that ops, copies, collectives and allocations report to. With no listener a report costs one branch.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "engine/device.h"
#include "engine/function_ref.h"

namespace shoal {
class Tensor;
}

namespace shoal::detail {

class Node;

enum class Activity {
  op,          // a forward op
  gradient,    // one node of a backward pass, under its op's name
  phase,       // scatter, replicate, parallel_apply, gather, backward
  task,        // a replica, stage or rank; `index` says which
  wait,        // blocked on another task
  copy,        // `bytes` from `device` to `peer`; if that is in another process, `index` is its rank
  collective,  // `bytes` of payload
  bucket,      // gradient bucket `index`, of `bytes`
  slot,        // a pipeline stage's forward or backward of micro-batch `index`
  optimizer,
};

// What a block of memory is used for. A block that is never given a role holds activations or data.
enum class Role { parameter, gradient, optimizer_state, activation };

struct Event {
  Activity activity;
  std::string_view name;  // good only during the call
  Device device;
  std::optional<Device> peer{};
  std::size_t bytes = 0;
  std::int64_t index = -1;
};

// Called on the thread that does the work, so from many at once. On each thread, spans nest.
class Listener {
 public:
  virtual ~Listener() = default;
  virtual void begin(const Event& event) = 0;
  virtual void end() = 0;
  virtual void allocated(Device /*device*/, const void* /*block*/, std::size_t /*bytes*/) {}
  virtual void released(Device /*device*/, const void* /*block*/, std::size_t /*bytes*/) {}
  virtual void used_as(const Tensor& /*tensor*/, Role /*role*/) {}
  // A backward pass is about to run these nodes, in this order.
  virtual void graph(std::span<Node* const> /*nodes*/) {}
};

void add_listener(std::shared_ptr<Listener> listener);
// Spans that are open still end on it.
void remove_listener(const Listener* listener);

extern std::atomic<bool> any_listener;
inline bool listening() { return any_listener.load(std::memory_order_relaxed); }
void report(FunctionRef<void(Listener&)> message);

inline void report_role(const Tensor& tensor, Role role) {
  if (listening()) report([&](Listener& listener) { listener.used_as(tensor, role); });
}

// Reports an event that lasts as long as it does.
class Span {
 public:
  [[nodiscard]] explicit Span(const Event& event) {
    if (listening()) begin(event);
  }
  Span(const Span&) = delete;
  Span& operator=(const Span&) = delete;
  ~Span() {
    if (listeners_) end();
  }

 private:
  void begin(const Event& event);
  void end();

  std::shared_ptr<const std::vector<std::shared_ptr<Listener>>> listeners_;
};

}  // namespace shoal::detail
