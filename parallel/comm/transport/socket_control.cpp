// The control channel between processes. A thread reads all the sockets, so a rank notices a lost peer,
// and answers a probe, whatever else it is doing.
#include "parallel/comm/transport/socket_control.h"

#include <pthread.h>
#include <sys/epoll.h>

#include <array>
#include <map>
#include <thread>

#include "parallel/comm/wire.h"

namespace shoal::detail {
namespace {

using namespace std::chrono_literals;

constexpr std::uint64_t max_message_bytes = 1 << 30;

// The process's mailboxes with their sockets, for when it forks or exits.
class OpenChannels {
 public:
  static OpenChannels& instance() {
    static auto* channels = new OpenChannels;  // never destroyed, since a group may be static too
    return *channels;
  }
  void add(Mailbox* mailbox, std::vector<Link>* links) {
    const std::lock_guard lock(mutex_);
    open_[mailbox] = links;
  }
  void remove(Mailbox* mailbox) {
    const std::lock_guard lock(mutex_);
    open_.erase(mailbox);
  }
  void leave_all() {
    const std::lock_guard lock(mutex_);
    for (const auto& entry : open_) entry.first->leave();
  }

 private:
  OpenChannels() {
    pthread_atfork([] { instance().mutex_.lock(); }, [] { instance().mutex_.unlock(); }, [] { instance().in_child(); });
  }
  // A forked child is not the rank, and its copies of the sockets would hide the rank's death.
  void in_child() {
    for (const auto& entry : std::exchange(open_, {})) {
      for (Link& link : *entry.second) link.socket = {};
    }
    mutex_.unlock();
  }

  std::mutex mutex_;
  std::map<Mailbox*, std::vector<Link>*> open_;
};

// exit() runs no destructor of a local group, yet the peers should see an orderly end and not a death. This comes after
// the program's atexit handlers and static destructors, which may still use the group.
[[gnu::destructor]] void leave_at_exit() { OpenChannels::instance().leave_all(); }

Descriptor new_poll_set() {
  Descriptor set(epoll_create1(EPOLL_CLOEXEC));
  if (!set) fail("cannot watch the sockets ({})", system_error_text());
  return set;
}

void watch(const Descriptor& set, int change, int fd, std::uint32_t events, int label = 0) {
  epoll_event event{.events = events, .data = {.fd = label}};
  epoll_ctl(set.get(), change, fd, &event);
}

class SocketMailbox final : public Mailbox {
 public:
  SocketMailbox(int rank, std::vector<Link> links, std::chrono::milliseconds timeout, std::function<void(int)> blame)
      : Mailbox(rank, static_cast<int>(links.size()), timeout),
        links_(std::move(links)),
        writing_(links_.size()),
        blame_(std::move(blame)) {
    for (int peer = 0; peer < size(); ++peer) {
      if (peer == rank) continue;
      watch(sockets_, EPOLL_CTL_ADD, links_[peer].socket.fd(), EPOLLIN, peer);
      if (!links_[peer].received.empty()) read(peer);
    }
    watch(alarms_, EPOLL_CTL_ADD, sockets_.get(), EPOLLIN);
    watch(alarms_, EPOLL_CTL_ADD, stop_.reader.get(), EPOLLIN, -1);
    reader_ = std::thread([this] { serve(); });
    OpenChannels::instance().add(this, &links_);
  }
  SocketMailbox(const SocketMailbox&) = delete;
  SocketMailbox& operator=(const SocketMailbox&) = delete;
  ~SocketMailbox() override {
    OpenChannels::instance().remove(this);
    leave();
    stop_.wake();
    reader_.join();
  }

  // A write that fails needs no report: the reader sees the peer go, or the next wait times out. But nothing may
  // follow half of a message.
  void post(int to, Message message) override {
    require(message.bytes.size() <= max_message_bytes, "a control message of {} bytes is over the limit of {}",
            message.bytes.size(), max_message_bytes);
    Writing& writing = writing_[to];
    const std::lock_guard lock(writing.mutex);
    if (writing.broken) return;
    writing.broken =
        !links_[to].socket.write(pack(message.type, message.from, message.inbox, message.bytes), after(timeout()));
  }

 private:
  struct Writing {
    std::mutex mutex;
    bool broken = false;
  };

  void on_failure(int culprit) override {
    if (blame_) blame_(culprit);
  }

  // A closed socket drops what it has yet to send if anything arrives for it, such as the peer's own goodbye.
  void on_leaving() override {
    const Deadline limit = after(1s);
    for (const Link& link : links_) {
      while (link.socket && link.socket.has_unsent() && !passed(limit)) std::this_thread::sleep_for(1ms);
    }
  }

  // Waking the reader, which then wakes the rank, costs more than the message. So a rank that expects one reads for
  // itself, and the reader is not woken meanwhile.
  bool spin(FunctionRef<bool()> has_news, std::chrono::steady_clock::time_point limit) override {
    std::unique_lock lock(reading_, std::try_to_lock);
    if (!lock) return Mailbox::spin(has_news, limit);
    watch(alarms_, EPOLL_CTL_MOD, sockets_.get(), 0);
    for (read_ready(); !has_news() && std::chrono::steady_clock::now() < limit; read_ready()) {
      std::this_thread::yield();  // there may be more ranks than cores
    }
    lock.unlock();
    watch(alarms_, EPOLL_CTL_MOD, sockets_.get(), EPOLLIN);
    return has_news();
  }

  void serve() {
    for (epoll_event event{}; epoll_wait(alarms_.get(), &event, 1, -1) <= 0 || event.data.fd >= 0;) {
      const std::lock_guard lock(reading_);
      read_ready();
    }
  }

  void read_ready() {
    std::array<epoll_event, 64> events{};
    const int count = epoll_wait(sockets_.get(), events.data(), events.size(), 0);
    for (int i = 0; i < count; ++i) read(events.at(i).data.fd);
  }

  // Delivers the whole messages that have arrived.
  void read(int peer) {
    Link& link = links_[peer];
    bool open = link.socket.read_some(link.received);
    try {
      for (;;) {
        Unpacker fields(link.received);
        Message message{.type = fields.read<Message::Type>(), .from = fields.read<int>(), .inbox = fields.read<int>()};
        message.bytes = fields.string(max_message_bytes);
        if (!fields.complete()) break;
        link.received.erase(0, link.received.size() - fields.rest().size());
        deliver(peer, std::move(message));
      }
    } catch (const Error&) {
      open = false;  // garbage: whatever follows cannot be trusted
    }
    if (open) return;
    watch(sockets_, EPOLL_CTL_DEL, link.socket.fd(), 0);
    lose(peer);
  }

  std::vector<Link> links_;
  std::vector<Writing> writing_;
  std::function<void(int)> blame_;
  std::mutex reading_;
  Descriptor sockets_ = new_poll_set();
  Descriptor alarms_ = new_poll_set();  // what wakes the reader: `sockets_` and `stop_`
  Pipe stop_;
  std::thread reader_;
};

}  // namespace

std::shared_ptr<Control> socket_control(int rank, std::vector<Link> links, std::chrono::milliseconds timeout,
                                        std::function<void(int culprit)> blame) {
  return std::make_shared<Control>(std::make_shared<SocketMailbox>(rank, std::move(links), timeout, std::move(blame)));
}

}  // namespace shoal::detail
