// Waiting for messages, noticing that a rank has gone, and finding the rank at fault after a time-out.
#include "parallel/comm/control.h"

#include <algorithm>
#include <thread>

#include "parallel/comm/wire.h"

namespace shoal::detail {
namespace {

using namespace std::chrono_literals;
using Type = Message::Type;

// How long news from a working rank may take.
constexpr auto grace = 1000ms;
// Ranks that are in step meet sooner than a sleeping thread wakes.
constexpr auto spin_time = 100us;

// Between threads, posting is a call to the receiver's deliver().
class ThreadControl : public Control {
 public:
  using Ends = std::vector<std::unique_ptr<ThreadControl>>;
  ThreadControl(int rank, int size, std::chrono::milliseconds timeout, const Ends& ends)
      : Control(rank, size, timeout), ends_(&ends) {}
  void post(int to, Message message) override { (*ends_)[to]->deliver(rank(), std::move(message)); }

 private:
  const Ends* ends_;
};

}  // namespace

std::vector<std::shared_ptr<Control>> thread_controls(int size, std::chrono::milliseconds timeout) {
  const auto ends = std::make_shared<ThreadControl::Ends>();
  std::vector<std::shared_ptr<Control>> controls;
  for (int rank = 0; rank < size; ++rank) {
    ends->push_back(std::make_unique<ThreadControl>(rank, size, timeout, *ends));
    controls.emplace_back(ends, ends->back().get());  // each handle keeps all the ends alive
  }
  return controls;
}

std::string name_ranks(std::span<const int> ranks) {
  return fmt::format("rank{} {}", ranks.size() == 1 ? "" : "s", listed(ranks, ", "));
}

Control::Control(int rank, int size, std::chrono::milliseconds timeout) : rank_(rank), timeout_(timeout), peers_(size) {
  for (int peer = 0; peer < size; ++peer) {
    if (peer != rank) others_.push_back(peer);
  }
}

void Control::deliver(int from, Message message) {
  if (message.type == Type::probe) {
    const char* activity = activity_;
    post(from, {Type::answer, activity != nullptr ? activity : ""});
    return;
  }
  {
    const std::lock_guard lock(mutex_);
    if (message.type == Type::answer) {
      peers_[from].answer = message.bytes;
    } else if (message.type == Type::goodbye) {
      const char* advice = "Every rank must make the same calls, and run the same number of steps.";
      mark_gone(from, {fmt::format("rank {} has left the group. {}", from, advice), from}, true);
    } else if (message.type == Type::failure) {
      Unpacker fields(message.bytes);
      const int culprit = fields.read<int>();
      mark_gone(from, {std::string(fields.rest()), culprit}, false);
    } else if (!failure_) {
      message.from = from;
      peers_[from].inbox.push_back(std::move(message));
    }
  }
  announce();
}

void Control::lose(int peer) {
  {
    const std::lock_guard lock(mutex_);
    mark_gone(peer, {fmt::format("rank {} is lost: its process has died or been killed. See its output.", peer), peer},
              false);
  }
  announce();
}

void Control::mark_gone(int peer, Fault fault, bool orderly) {
  if (peers_[peer].gone) return;
  if (!orderly && !peer_fault_) {
    peer_fault_ = fault;
    peer_fault_at_ = after(grace);
  }
  peers_[peer].gone = std::move(fault);
}

// Called without the lock, so that the thread that it wakes does not run into it.
void Control::announce() {
  ++news_;
  changed_.notify_all();
}

bool Control::spin(std::uint64_t seen) const {
  const Deadline limit = std::chrono::steady_clock::now() + spin_time;
  for (int turn = 0; news_ == seen; ++turn) {
    if (turn < 1000) continue;
    if (passed(limit)) return false;
    std::this_thread::yield();  // there may be more ranks than cores
  }
  return true;
}

// A peer's end matters at once to whoever waits for that peer, and passes from rank to rank with its first
// cause. The others may still finish the collective that the peer had finished.
std::optional<Control::Fault> Control::obstacle(std::span<const int> awaited) const {
  if (failure_) return failure_;
  for (const int peer : awaited) {
    if (peers_[peer].gone) return peer_fault_ ? peer_fault_ : peers_[peer].gone;
  }
  if (peer_fault_ && passed(peer_fault_at_)) return peer_fault_;
  return {};
}

Message Control::receive(std::span<const int> from, const std::function<bool(const Message&)>& wanted) {
  std::optional<Deadline> deadline;
  for (bool sleepy = false;;) {
    std::unique_lock lock(mutex_);
    const std::uint64_t seen = news_;
    for (const int peer : from) {
      std::vector<Message>& inbox = peers_[peer].inbox;
      const auto found = std::find_if(inbox.begin(), inbox.end(), std::cref(wanted));
      if (found == inbox.end()) continue;
      Message message = std::move(*found);
      inbox.erase(found);
      return message;
    }
    if (const std::optional<Fault> fault = obstacle(from)) {
      lock.unlock();
      throw give_up(fault->reason, fault->culprit);
    }
    if (!sleepy) {
      lock.unlock();
      sleepy = !spin(seen);
      continue;
    }
    if (!deadline) deadline = after(timeout_);
    if (passed(*deadline)) {
      awaited_.assign(from.begin(), from.end());
      lock.unlock();
      throw time_out();
    }
    changed_.wait_until(lock, std::min(*deadline, peer_fault_at_));
  }
}

Message Control::receive(int from, Type type) {
  return receive({&from, 1}, [type](const Message& message) { return message.type == type; });
}

std::vector<std::string> Control::exchange(std::string bytes, Type type) {
  for (const int peer : others_) post(peer, {type, bytes});
  std::vector<std::string> all(peers_.size());
  all[rank_] = std::move(bytes);
  for (std::vector<int> missing = others_; !missing.empty();) {
    Message message = receive(missing, [type](const Message& candidate) { return candidate.type == type; });
    all[message.from] = std::move(message.bytes);
    std::erase(missing, message.from);
  }
  return all;
}

std::optional<std::string> Control::fault() {
  const std::lock_guard lock(mutex_);
  if (left_) return {};  // aborting now could drop data that a peer has yet to read
  if (const std::optional<Fault> fault = obstacle({})) return fault->reason;
  return {};
}

GroupFailure Control::give_up(const std::string& reason, int culprit) {
  {
    const std::lock_guard lock(mutex_);
    if (failure_) return GroupFailure(failure_->reason);
    failure_ = {reason, culprit};
  }
  announce();
  on_failure(culprit);
  for (const int peer : others_) post(peer, {Type::failure, pack(culprit) + reason});
  return GroupFailure(reason);
}

GroupFailure Control::time_out() {
  for (const int peer : others_) post(peer, {Type::probe});
  std::unique_lock lock(mutex_);
  changed_.wait_until(lock, after(grace), [&] {
    return peer_fault_ || std::ranges::all_of(others_, [&](int r) { return peers_[r].answer || peers_[r].gone; });
  });
  const Fault fault = peer_fault_ ? *peer_fault_ : diagnose();
  lock.unlock();
  return give_up(fault.reason, fault.culprit);
}

// The rank that one waits for may itself be waiting, so the blame goes to those that are not.
Control::Fault Control::diagnose() const {
  std::vector<int> silent, absent, awaited_absent;
  std::vector<std::string> waits;
  for (const int peer : others_) {
    const std::optional<std::string>& answer = peers_[peer].answer;
    if (peers_[peer].gone) continue;
    if (!answer) {
      silent.push_back(peer);
    } else if (answer->empty()) {
      absent.push_back(peer);
      if (std::ranges::count(awaited_, peer) != 0) awaited_absent.push_back(peer);
    } else {
      waits.push_back(fmt::format("rank {} is in {}", peer, *answer));
    }
  }
  const std::string timed_out = fmt::format("timed out after {} s", std::chrono::duration<double>(timeout_).count());
  if (!silent.empty()) {
    return {fmt::format("{}: no answer from {}. The process is stopped, or its host or link is down.", timed_out,
                        name_ranks(silent)),
            silent.front()};
  }
  if (!awaited_absent.empty()) absent = awaited_absent;
  if (!absent.empty()) {
    return {fmt::format("{}: {} did not make the call that the others wait in. Every rank must make the same calls; "
                        "if one is only slow, raise GroupOptions::timeout.",
                        timed_out, name_ranks(absent)),
            absent.front()};
  }
  const char* activity = activity_;
  waits.push_back(fmt::format("rank {} is in {}", rank_, activity != nullptr ? activity : "no call"));
  return {fmt::format("{} with every rank waiting: {}. Make the calls match (a ring needs send_recv), or raise "
                      "GroupOptions::timeout if the transfer is only slow.",
                      timed_out, listed(waits, ", ")),
          rank_};
}

GroupFailure Control::transport_failed(const std::string& error) {
  std::unique_lock lock(mutex_);
  changed_.wait_until(lock, after(grace), [&] { return peer_fault_ || failure_; });
  Fault fault{fmt::format("a transfer failed on rank {}: {}", rank_, error), rank_};
  for (const Peer& peer : peers_) fault = peer.gone.value_or(fault);
  fault = peer_fault_.value_or(fault);
  lock.unlock();
  return give_up(fault.reason, fault.culprit);
}

void Control::require_working() {
  const std::lock_guard lock(mutex_);
  if (failure_) throw GroupFailure(failure_->reason);
}

void Control::leave() {
  {
    const std::lock_guard lock(mutex_);
    if (failure_) return;
    left_ = true;
    failure_ = {fmt::format("rank {} has left the group. A group of spawn lasts until its function returns.", rank_),
                rank_};
  }
  announce();
  for (const int peer : others_) post(peer, {Type::goodbye});
}

}  // namespace shoal::detail
