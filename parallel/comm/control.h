// The control channel: small messages between the ranks of a group, always on the host. Ranks compare
// their calls here before a payload moves, and learn here that one of them has gone. Every wait of a
// group ends in this class, with a message or with an Error that names the rank at fault.
#pragma once

#include <functional>

#include "parallel/comm/mailbox.h"
#include "parallel/comm/transport/socket.h"

namespace shoal::detail {

// One rank's end of the channel. Arguments number the ranks within the group, and Errors as the root group does.
// Messages from one rank arrive in order. Every member is thread-safe.
class Control {
 public:
  using Filter = std::function<bool(const Message&)>;

  // The root group's: all ranks of the job.
  explicit Control(const std::shared_ptr<Mailbox>& mailbox);
  Control(std::shared_ptr<Mailbox> mailbox, std::vector<Mailbox::Member> members);
  Control(const Control&) = delete;
  Control& operator=(const Control&) = delete;
  ~Control();

  int rank() const { return rank_; }
  int size() const { return static_cast<int>(members_.size()); }
  std::chrono::milliseconds timeout() const { return mailbox_->timeout(); }
  const std::vector<int>& others() const { return others_; }
  int root_rank(int rank) const { return members_[rank].rank; }
  std::vector<int> root_ranks() const;

  // Does not wait for the receiver. A message to a rank that has gone is dropped.
  void post(int to, Message message);
  // Waits for the first message from one of the ranks `from` that `wanted` accepts. A message from any rank that
  // `unexpected` accepts is thrown instead.
  struct Unexpected : std::exception {
    explicit Unexpected(Message found) : message(std::move(found)) {}
    Message message;
  };
  Message receive(std::span<const int> from, const Filter& wanted, const Filter& unexpected = {});
  Message receive(int from, Message::Type type);
  // Every rank gives some bytes, and gets those of all, by rank. It takes about two messages for each rank.
  std::vector<std::string> exchange(std::string bytes, Message::Type type = Message::Type::setup,
                                    const Filter& unexpected = {});
  // All ranks call it. Gives the channel of those with this color, ordered by key and then by rank.
  std::shared_ptr<Control> split(int color, int key);

  // These are the mailbox's. `culprit` is -1 if it is not known.
  std::optional<std::string> fault() { return mailbox_->fault(); }
  GroupFailure give_up(const std::string& reason, int culprit);
  GroupFailure transport_failed(const std::string& error) { return mailbox_->transport_failed(error); }
  void set_activity(const char* operation) { mailbox_->set_activity(inbox(), operation); }
  // Gives up after a time-out, having asked every rank what it is doing to find the one at fault.
  GroupFailure time_out(std::span<const int> awaited = {});

  // Throws if this rank has given up or left.
  void require_working();
  // To leave the root group is to leave all. The ranks that wait in another group fail with `reason`, if there is one.
  void leave(const std::string& reason = {});

 private:
  int inbox() const { return members_[rank_].inbox; }
  void report_long_wait();

  std::shared_ptr<Mailbox> mailbox_;
  std::vector<Mailbox::Member> members_;
  int rank_ = 0;
  std::vector<int> others_;
  std::atomic<bool> left_ = false, reported_ = false;
};

// The ends of a channel between `size` threads.
std::vector<std::shared_ptr<Control>> thread_controls(int size, std::chrono::milliseconds timeout);

// "rank 2", or "ranks 1, 2".
std::string name_ranks(std::span<const int> ranks);

}  // namespace shoal::detail
