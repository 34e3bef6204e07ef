// The TCPStore server and client, against bytes spelled out from the protocol.
#include "parallel/comm/bootstrap/store.h"

#include <doctest/doctest.h>

#include <random>
#include <string>
#include <vector>

#include "parallel/comm/wire.h"
#include "tests/check.h"

using namespace shoal::detail;
using namespace std::chrono_literals;
using namespace std::string_literals;

namespace {

std::string greeting() { return "\x00\xCE\xF7\x85\x3C"s; }
std::string u64(char low_byte) { return low_byte + std::string(7, '\0'); }

struct Server {
  explicit Server(Socket listener = Socket::listen({loopback, 0}))
      : address(listener.local_address()), server(std::move(listener)) {}
  StoreClient client() const { return {address, after(20s), 20s}; }
  Socket raw(const std::string& bytes) const {
    Socket socket = Socket::connect(address, after(20s), false);
    socket.write(bytes, after(20s));
    return socket;
  }
  Address address;
  StoreServer server;
};

// Up to `count` bytes: fewer if the server closes the connection.
std::string read(const Socket& socket, std::size_t count) {
  std::string bytes;
  while (bytes.size() < count) {
    REQUIRE(socket.wait_readable(after(20s)));
    if (!socket.read_some(bytes)) break;
  }
  return bytes;
}

}  // namespace

TEST_CASE("store: what one client sets or adds, another finds") {
  const Server server;
  StoreClient first = server.client(), second = server.client();
  CHECK(!second.find("key"));
  const std::string value = "a\0b"s + std::string(300000, 'x');
  first.set("key", value);
  CHECK((second.find("key") == value));
  CHECK(first.add("count", 5) == 5);
  CHECK(second.add("count", -7) == -2);
  CHECK((first.find("count") == "-2"));
}

TEST_CASE("store: requests are understood when they come a byte at a time") {
  const Server server;
  const Socket socket = server.raw("");
  for (const char byte : greeting() + "\x01" + u64(1) + "k" + u64(2) + "hi" + "\x03" + u64(1) + "k") {
    socket.write({&byte, 1}, after(20s));
    std::this_thread::sleep_for(200us);
  }
  CHECK(read(socket, 10) == u64(2) + "hi");
}

TEST_CASE("store: wait answers once all its keys are set") {
  const Server server;
  const Socket socket = server.raw(greeting() + "\x06" + u64(2) + u64(1) + "a" + u64(1) + "b");
  StoreClient client = server.client();
  client.set("a", "1");
  CHECK(!socket.wait_readable(after(50ms)));
  client.set("b", "2");
  CHECK(read(socket, 1) == "\x00"s);
}

TEST_CASE("store: compare_set replaces only the expected value") {
  const Server server;
  const Socket socket = server.raw(greeting());
  const auto compare_set = [&](const std::string& expected, const std::string& desired) {
    socket.write("\x02" + u64(1) + "k" + u64(static_cast<char>(expected.size())) + expected + u64(1) + desired,
                 after(20s));
    return read(socket, 9).substr(8);
  };
  CHECK(compare_set("", "a") == "a");
  CHECK(compare_set("x", "b") == "a");
  CHECK(compare_set("a", "c") == "c");
}

TEST_CASE("store: a malformed or oversized message ends its connection and nothing else") {
  const Server server;
  StoreClient client = server.client();
  client.set("kept", "text");
  client.add("large", INT64_MAX);
  const std::string huge(8, '\xFF');
  const Socket stalled = server.raw(greeting() + "\x01" + u64(100) + "half a key");
  for (const std::string& bytes : {
           "GET / HTTP/1.1\r\n\r\n"s,
           "\x00\x01\x02\x03\x04"s,                                  // the wrong magic number
           "\x03" + u64(4) + "kept",                                 // no greeting
           greeting() + "\xEE",                                      // no such request
           greeting() + "\x01" + huge,                               // the key's length
           greeting() + "\x01" + u64(4) + "kept" + pack(1LL << 40),  // the value's
           greeting() + "\x06" + huge,                               // the number of keys
           greeting() + "\x04" + u64(4) + "kept" + u64(1),           // not a counter
           greeting() + "\x04" + u64(5) + "large" + u64(1),          // overflow
       }) {
    CHECK(read(server.raw(bytes), 1).empty());
    CHECK((client.find("kept") == "text"));
  }
}

TEST_CASE("store: it outlives random bytes") {
  const Server server;
  std::mt19937 random(1);
  for (int trial = 0; trial < 300; ++trial) {
    std::string bytes = greeting();
    for (int i = 0; i < 60; ++i) bytes += static_cast<char>(random() % 4 == 0 ? random() % 8 : 0);
    server.raw(bytes);
  }
  CHECK(server.client().add("alive", 1) == 1);
}

TEST_CASE("store: a client names a server that is silent or absent") {
  Socket listener = Socket::listen({loopback, 0});
  const Address address = listener.local_address();
  CHECK_ERROR(StoreClient(address, after(20s), 30ms).add("key", 1), address.str(), "does not answer");
  CHECK_ERROR(Socket::listen(address), "port " + std::to_string(address.port));
  listener = {};
  CHECK_ERROR(StoreClient(address, after(30ms), 20s), "cannot connect", address.str());
}
