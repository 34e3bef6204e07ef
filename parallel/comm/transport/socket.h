// TCP sockets on which every wait has a deadline.
#pragma once

#include <cstddef>
#include <string>
#include <string_view>
#include <utility>

#include "parallel/comm/deadline.h"

namespace shoal::detail {

// The text of errno.
std::string system_error_text();

// Owns a file descriptor.
class Descriptor {
 public:
  Descriptor() = default;
  explicit Descriptor(int fd) : fd_(fd) {}
  Descriptor(Descriptor&& other) noexcept : fd_(std::exchange(other.fd_, -1)) {}
  Descriptor& operator=(Descriptor other) noexcept {
    std::swap(fd_, other.fd_);
    return *this;
  }
  ~Descriptor();

  int get() const { return fd_; }
  explicit operator bool() const { return fd_ >= 0; }

 private:
  int fd_ = -1;
};

struct Pipe {
  Pipe();
  // Wakes a thread that polls the reader. Closing the writer would not, while a forked child has a copy of it.
  void wake() const;
  Descriptor reader, writer;
};

struct Address {
  std::string host;  // to listen: empty means every interface
  int port = 0;      // to listen: 0 means any free port

  bool is_loopback() const;  // judged by the spelling, with no name look-up
  std::string str() const;
};
inline constexpr const char* loopback = "127.0.0.1";
std::string host_name();

class Socket {
 public:
  Socket() = default;
  static Socket listen(const Address& address);
  // With `retry`, a refusal means that the server has yet to start. Throws at the deadline.
  static Socket connect(const Address& address, Deadline deadline, bool retry);

  // The next connection, or a closed socket if none is waiting.
  Socket accept() const;
  Address local_address() const;

  // False if the peer has gone or the deadline has passed.
  bool write(std::string_view bytes, Deadline deadline) const;
  // These two never wait, and give false once the peer has gone. The first removes what it sent.
  bool write_some(std::string& bytes) const;
  bool read_some(std::string& bytes) const;
  bool wait_readable(Deadline deadline) const;
  // Whether bytes that were written still wait in this host for their turn.
  bool has_unsent() const;

  int fd() const { return fd_.get(); }
  explicit operator bool() const { return static_cast<bool>(fd_); }

 private:
  explicit Socket(int fd);
  Descriptor fd_;
};

}  // namespace shoal::detail
