// The control channel: small messages between the ranks of a group, always on the host. Ranks compare
// their calls here before a payload moves, and learn here that one of them has gone. Every wait of a
// group ends in this class, with a message or with an Error that names the rank at fault.
#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "engine/require.h"
#include "engine/runtime/workers.h"
#include "parallel/comm/transport/socket.h"

namespace shoal::detail {

struct Message {
  enum class Type : std::uint8_t {
    setup,    // from exchange()
    call,     // the collective that a rank is about to make
    offer,    // it is about to send to the receiver
    request,  // it is about to receive from it
    payload,  // between threads: a tensor to copy from
    receipt,  // between threads: the copy is made
    probe,    // after a time-out: what are you doing?
    answer,
    goodbye,  // the sender has done all that it agreed to, and left
    failure,  // the sender has given up; `bytes` says why
  };
  Type type = Type::setup;
  std::string bytes{};
  std::shared_ptr<const void> attachment{};  // between threads only
  int from = -1;                             // set on delivery
};

// The group can no longer be used. The text is the first cause, as every rank gives it.
struct GroupFailure : Abandoned {
  using Abandoned::Abandoned;
};

// One rank's end of the channel. Messages from one rank arrive in order. Every member is thread-safe.
class Control {
 public:
  Control(int rank, int size, std::chrono::milliseconds timeout);
  Control(const Control&) = delete;
  Control& operator=(const Control&) = delete;
  virtual ~Control() = default;

  int rank() const { return rank_; }
  int size() const { return static_cast<int>(peers_.size()); }
  std::chrono::milliseconds timeout() const { return timeout_; }
  const std::vector<int>& others() const { return others_; }

  // Does not wait for the receiver. A message to a rank that has gone is dropped.
  virtual void post(int to, Message message) = 0;
  // Waits for the first message from one of the ranks `from` that `wanted` accepts.
  Message receive(std::span<const int> from, const std::function<bool(const Message&)>& wanted);
  Message receive(int from, Message::Type type);
  // Every rank gives some bytes, and gets those of all, by rank.
  std::vector<std::string> exchange(std::string bytes, Message::Type type = Message::Type::setup);

  // For a watchdog to poll: why a transfer that is still pending will never end. That is this rank's own
  // failure at once, and a peer's after a second in which data already on its way can arrive.
  std::optional<std::string> fault();
  // Marks the group as failed and tells every rank why. Only the first reason counts, and is returned.
  GroupFailure give_up(const std::string& reason, int culprit);
  // Gives up after a time-out, having asked every rank what it is doing to find the one at fault.
  GroupFailure time_out();
  // Gives up after a transport's own error, which is most often the echo of a peer's end. Waits a moment
  // for the news that names that peer.
  GroupFailure transport_failed(const std::string& error);
  // Throws if this rank has given up or left.
  void require_working();
  void leave();

  // The operation that this rank is inside, for the answer to a probe. A literal; null for none.
  void set_activity(const char* operation) { activity_ = operation; }

 protected:
  void deliver(int from, Message message);
  void lose(int peer);
  // Called once, before the others are told.
  virtual void on_failure(int /*culprit*/) {}

 private:
  struct Fault {
    std::string reason;
    int culprit;
  };
  struct Peer {
    std::vector<Message> inbox;
    std::optional<Fault> gone;
    std::optional<std::string> answer;
  };

  void mark_gone(int peer, Fault fault, bool orderly);
  std::optional<Fault> obstacle(std::span<const int> awaited) const;
  Fault diagnose() const;
  void announce();
  bool spin(std::uint64_t seen) const;

  const int rank_;
  const std::chrono::milliseconds timeout_;
  std::vector<int> others_;
  std::atomic<const char*> activity_ = nullptr;
  std::atomic<std::uint64_t> news_ = 0;  // counts changes to what the mutex guards, for spinning on

  std::mutex mutex_;
  std::condition_variable changed_;
  std::vector<Peer> peers_;
  std::vector<int> awaited_;         // by the wait that timed out
  std::optional<Fault> peer_fault_;  // the first peer that went without a goodbye
  Deadline peer_fault_at_ = Deadline::max();
  std::optional<Fault> failure_;
  bool left_ = false;
};

// The ends of a channel between `size` threads.
std::vector<std::shared_ptr<Control>> thread_controls(int size, std::chrono::milliseconds timeout);

// "rank 2", or "ranks 1, 2".
std::string name_ranks(std::span<const int> ranks);

}  // namespace shoal::detail
