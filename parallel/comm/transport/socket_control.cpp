// The control channel between processes. A thread reads all the sockets, so a rank notices a lost peer,
// and answers a probe, whatever else it is doing.
#include "parallel/comm/transport/socket_control.h"

#include <poll.h>
#include <unistd.h>

#include <cstdlib>
#include <set>
#include <thread>

#include "parallel/comm/wire.h"

namespace shoal::detail {
namespace {

constexpr std::uint64_t max_message_bytes = 1 << 30;

// exit() runs no destructor of a local group, yet the peers should see an orderly end and not a death.
class OpenChannels {
 public:
  static OpenChannels& instance() {
    static auto* channels = new OpenChannels;  // never destroyed, since a group may be static too
    return *channels;
  }
  void add(Mailbox* mailbox) {
    const std::lock_guard lock(mutex_);
    open_.insert(mailbox);
  }
  void remove(Mailbox* mailbox) {
    const std::lock_guard lock(mutex_);
    open_.erase(mailbox);
  }

 private:
  OpenChannels() {
    static_cast<void>(std::atexit([] { instance().leave_all(); }));
  }
  void leave_all() {
    if (getpid() != process_) return;  // a forked child shares the sockets, but is not the rank
    const std::lock_guard lock(mutex_);
    for (Mailbox* mailbox : open_) mailbox->leave();
  }

  pid_t process_ = getpid();
  std::mutex mutex_;
  std::set<Mailbox*> open_;
};

class SocketMailbox final : public Mailbox {
 public:
  SocketMailbox(int rank, std::vector<Link> links, std::chrono::milliseconds timeout, std::function<void(int)> blame)
      : Mailbox(rank, static_cast<int>(links.size()), timeout),
        links_(std::move(links)),
        writing_(links_.size()),
        blame_(std::move(blame)),
        reader_([this] { read_all(); }) {
    OpenChannels::instance().add(this);
  }
  SocketMailbox(const SocketMailbox&) = delete;
  SocketMailbox& operator=(const SocketMailbox&) = delete;
  ~SocketMailbox() override {
    OpenChannels::instance().remove(this);
    leave();
    stop_.wake();
    reader_.join();
  }

  // A write that fails needs no report: the reader sees the peer go, or the next wait times out.
  void post(int to, Message message) override {
    require(message.bytes.size() <= max_message_bytes, "a control message of {} bytes is over the limit of {}",
            message.bytes.size(), max_message_bytes);
    const std::lock_guard lock(writing_[to]);
    Socket& socket = links_[to].outgoing;
    if (socket && !socket.write(pack(message.type, message.from, message.inbox, message.bytes), after(timeout())))
      socket = {};
  }

 private:
  void on_failure(int culprit) override {
    if (blame_) blame_(culprit);
  }

  void read_all() {
    std::vector<pollfd> watched;
    for (const Link& link : links_)
      watched.push_back({link.incoming.fd(), POLLIN, static_cast<short>(link.incoming ? POLLIN : 0)});
    watched.push_back({stop_.reader.get(), POLLIN, 0});
    while (watched.back().revents == 0) {
      for (int peer = 0; peer < std::ssize(links_); ++peer) {
        if (watched[peer].revents == 0 || read(peer)) continue;
        watched[peer] = {-1, 0, 0};
        lose(peer);
      }
      poll(watched.data(), watched.size(), -1);
    }
  }

  // Delivers the whole messages that have arrived. False once the peer has gone.
  bool read(int peer) {
    Link& link = links_[peer];
    const bool open = link.incoming.read_some(link.received);
    try {
      for (;;) {
        Unpacker fields(link.received);
        Message message{.type = fields.read<Message::Type>(), .from = fields.read<int>(), .inbox = fields.read<int>()};
        message.bytes = fields.string(max_message_bytes);
        if (!fields.complete()) return open;
        link.received.erase(0, link.received.size() - fields.rest().size());
        deliver(peer, std::move(message));
      }
    } catch (const Error&) {
      return false;  // garbage: whatever follows cannot be trusted
    }
  }

  std::vector<Link> links_;
  std::vector<std::mutex> writing_;
  std::function<void(int)> blame_;
  Pipe stop_;
  std::thread reader_;
};

}  // namespace

std::shared_ptr<Control> socket_control(int rank, std::vector<Link> links, std::chrono::milliseconds timeout,
                                        std::function<void(int culprit)> blame) {
  return std::make_shared<Control>(std::make_shared<SocketMailbox>(rank, std::move(links), timeout, std::move(blame)));
}

}  // namespace shoal::detail
