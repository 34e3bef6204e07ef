// The key-value store where processes find each other. It speaks the protocol of PyTorch's TCPStore,
// so the server may as well be torchrun's.
#pragma once

#include <chrono>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <thread>

#include "parallel/comm/transport/socket.h"

namespace shoal::detail {

// The first byte of a request.
enum class StoreQuery : std::uint8_t {
  validate = 0,
  set = 1,
  compare_set = 2,
  get = 3,
  add = 4,
  check = 5,
  wait = 6,
  ping = 13,
};
// A connection opens with `validate` and this number.
inline constexpr std::uint32_t store_magic = 0x3C85F7CE;

// Serves on a thread of its own. A client that sends anything malformed or oversized is dropped.
class StoreServer {
 public:
  explicit StoreServer(Socket listener);
  StoreServer(const StoreServer&) = delete;
  StoreServer& operator=(const StoreServer&) = delete;
  ~StoreServer();

 private:
  Pipe stop_;
  std::thread thread_;
};

// A request that is not answered within `patience` is an Error.
class StoreClient {
 public:
  // Keeps trying until the deadline, since the server may start later.
  StoreClient(const Address& server, Deadline deadline, std::chrono::milliseconds patience);

  void set(std::string_view key, std::string_view value);
  std::optional<std::string> find(std::string_view key);
  std::int64_t add(std::string_view key, std::int64_t amount);  // gives the new total

  void set_patience(std::chrono::milliseconds patience) { patience_ = patience; }
  // This host's address on the route to the server.
  Address local_address() const { return socket_.local_address(); }

 private:
  bool has(std::string_view key);
  void send(const std::string& request);
  template <class Parse>
  auto reply(Parse parse);

  Address server_;
  Socket socket_;
  std::chrono::milliseconds patience_;
};

}  // namespace shoal::detail
