// TCP sockets on which every wait has a deadline. All are non-blocking, and closed on exec.
#include "parallel/comm/transport/socket.h"

#include <arpa/inet.h>
#include <fcntl.h>
#include <linux/sockios.h>
#include <netdb.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/ioctl.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <climits>
#include <memory>
#include <system_error>
#include <thread>

#include "engine/require.h"

namespace shoal::detail {
namespace {

using namespace std::chrono_literals;
using AddressList = std::unique_ptr<addrinfo, decltype(&freeaddrinfo)>;
constexpr int stream_flags = SOCK_NONBLOCK | SOCK_CLOEXEC;

AddressList resolve(const std::string& host, int port) {
  addrinfo hints{};
  hints.ai_socktype = SOCK_STREAM;
  addrinfo* found = nullptr;
  const int status = getaddrinfo(host.c_str(), std::to_string(port).c_str(), &hints, &found);
  if (status != 0 && host != loopback && host == host_name()) return resolve(loopback, port);
  require(status == 0, "cannot resolve the host name \"{}\" ({})", host, gai_strerror(status));
  return {found, freeaddrinfo};
}

void set_option(int fd, int level, int option, int value) { setsockopt(fd, level, option, &value, sizeof value); }

bool wait_for(int fd, short event, Deadline deadline) {
  pollfd watched{fd, event, 0};
  while (poll(&watched, 1, poll_timeout(deadline)) <= 0) {
    if (passed(deadline)) return false;
  }
  return true;
}

Address address_of(int fd, decltype(&getsockname) query) {
  sockaddr_storage storage{};
  socklen_t length = sizeof storage;
  auto* raw = reinterpret_cast<sockaddr*>(&storage);
  std::array<char, NI_MAXHOST> host{};
  std::array<char, NI_MAXSERV> port{};
  if (query(fd, raw, &length) != 0 ||
      getnameinfo(raw, length, host.data(), host.size(), port.data(), port.size(), NI_NUMERICHOST | NI_NUMERICSERV)) {
    return {};
  }
  std::string_view name = host.data();
  constexpr std::string_view mapped = "::ffff:";  // IPv4, as a socket of both families shows it
  if (name.starts_with(mapped)) name.remove_prefix(mapped.size());
  return {std::string(name), std::stoi(port.data())};
}

// Zero, or the reason as an errno.
int try_to_connect(int fd, const addrinfo& target, Deadline deadline) {
  if (connect(fd, target.ai_addr, target.ai_addrlen) != 0 && errno != EINPROGRESS) return errno;
  if (!wait_for(fd, POLLOUT, deadline)) return ETIMEDOUT;
  int error = 0;
  socklen_t length = sizeof error;
  getsockopt(fd, SOL_SOCKET, SO_ERROR, &error, &length);
  // With no server on a local port, the kernel may pick that very port and join the socket to itself.
  if (error == 0 && address_of(fd, getsockname).str() == address_of(fd, getpeername).str()) return ECONNREFUSED;
  return error;
}

bool would_block() { return errno == EAGAIN || errno == EINTR; }

}  // namespace

std::string system_error_text() { return std::generic_category().message(errno); }

Descriptor::~Descriptor() {
  if (fd_ >= 0) close(fd_);
}

Pipe::Pipe() {
  std::array<int, 2> ends{};
  if (pipe2(ends.data(), O_CLOEXEC) != 0) fail("cannot make a pipe ({})", system_error_text());
  reader = Descriptor(ends[0]);
  writer = Descriptor(ends[1]);
}

void Pipe::wake() const {
  while (write(writer.get(), "", 1) < 0 && errno == EINTR) {
  }
}

bool Address::is_loopback() const {
  in_addr number{};
  if (inet_pton(AF_INET, host.c_str(), &number) == 1) return ntohl(number.s_addr) >> 24U == IN_LOOPBACKNET;
  return host == "localhost" || host == "::1";
}

std::string Address::str() const { return fmt::format("{}:{}", host, port); }

std::string host_name() {
  std::array<char, HOST_NAME_MAX + 1> name{};
  gethostname(name.data(), name.size() - 1);
  return name.data();
}

Socket::Socket(int fd) : fd_(fd) {
  if (fd >= 0) set_option(fd, IPPROTO_TCP, TCP_NODELAY, 1);
}

Socket Socket::listen(const Address& address) {
  const bool has_ipv6 = static_cast<bool>(Descriptor(socket(AF_INET6, SOCK_STREAM | stream_flags, 0)));
  const std::string everywhere = has_ipv6 ? "::" : "0.0.0.0";
  const AddressList target = resolve(address.host.empty() ? everywhere : address.host, address.port);
  Socket result(socket(target->ai_family, SOCK_STREAM | stream_flags, 0));
  set_option(result.fd(), SOL_SOCKET, SO_REUSEADDR, 1);  // the last run's connections may be in TIME_WAIT
  if (target->ai_family == AF_INET6) set_option(result.fd(), IPPROTO_IPV6, IPV6_V6ONLY, 0);
  if (bind(result.fd(), target->ai_addr, target->ai_addrlen) != 0 || ::listen(result.fd(), SOMAXCONN) != 0) {
    fail("cannot listen on port {} ({})", address.port, system_error_text());
  }
  return result;
}

Socket Socket::connect(const Address& address, Deadline deadline, bool retry) {
  const AddressList targets = resolve(address.host, address.port);
  for (auto pause = 1ms;; pause = std::min(2 * pause, 100ms)) {
    int error = 0;
    for (const addrinfo* target = targets.get(); target != nullptr; target = target->ai_next) {
      Socket result(socket(target->ai_family, SOCK_STREAM | stream_flags, 0));
      // An address that drops packets must leave time for the host's others.
      const Deadline limit = target->ai_next != nullptr ? std::min(deadline, after(5s)) : deadline;
      error = result ? try_to_connect(result.fd(), *target, limit) : errno;
      if (error == 0) return result;
    }
    require(retry && !passed(deadline), "cannot connect to {} ({})", address.str(),
            std::generic_category().message(error));
    std::this_thread::sleep_for(pause);
  }
}

Socket Socket::accept() const { return Socket(accept4(fd(), nullptr, nullptr, stream_flags)); }

Address Socket::local_address() const { return address_of(fd(), getsockname); }

bool Socket::write(std::string_view bytes, Deadline deadline) const {
  std::string left(bytes);
  while (write_some(left)) {
    if (left.empty()) return true;
    if (!wait_for(fd(), POLLOUT, deadline)) break;
  }
  return false;
}

bool Socket::write_some(std::string& bytes) const {
  if (bytes.empty()) return true;
  const ssize_t sent = send(fd(), bytes.data(), bytes.size(), MSG_NOSIGNAL);
  if (sent < 0) return would_block();
  bytes.erase(0, static_cast<std::size_t>(sent));
  return true;
}

bool Socket::read_some(std::string& bytes) const {
  std::array<char, 16384> buffer;
  const ssize_t count = recv(fd(), buffer.data(), buffer.size(), 0);
  if (count <= 0) return count < 0 && would_block();
  bytes.append(buffer.data(), static_cast<std::size_t>(count));
  return true;
}

bool Socket::has_unsent() const {
  tcp_info state{};
  socklen_t length = sizeof state;
  getsockopt(fd(), IPPROTO_TCP, TCP_INFO, &state, &length);
  int count = 0;
  return state.tcpi_state == TCP_ESTABLISHED && ioctl(fd(), SIOCOUTQNSD, &count) == 0 && count > 0;
}

bool Socket::wait_readable(Deadline deadline) const { return wait_for(fd(), POLLIN, deadline); }

}  // namespace shoal::detail
