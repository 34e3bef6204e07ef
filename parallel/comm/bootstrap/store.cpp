// The TCPStore server and client.
#include "parallel/comm/bootstrap/store.h"

#include <poll.h>

#include <algorithm>
#include <charconv>
#include <map>
#include <vector>

#include "parallel/comm/wire.h"

namespace shoal::detail {
namespace {

constexpr std::uint64_t max_key_bytes = 8 << 10;
constexpr std::uint64_t max_keys_per_request = 4096;
constexpr std::size_t max_buffered_bytes = 3 * max_string_bytes;  // compare_set carries two values
constexpr std::size_t max_stored_bytes = 256 << 20;
constexpr std::size_t entry_overhead = 128;  // so that tiny keys, too, fill the store
constexpr std::uint8_t ready = 0, not_ready = 1;

struct Client {
  Socket socket;
  std::string input{}, output{};
  bool validated = false;
};

class Table {
 public:
  // Carries out the client's next request. False if part of it has yet to arrive, or if it waits for a
  // key. Throws if it is malformed.
  bool serve(Client& client) {
    Unpacker request(client.input);
    const auto query = request.read<StoreQuery>();
    if (!request.complete()) return false;
    require(client.validated || query == StoreQuery::validate, "not a client of the store");
    const std::optional<std::string> reply = answer(query, request);
    if (!reply) return false;
    client.validated = true;
    client.output += *reply;
    client.input.erase(0, client.input.size() - request.rest().size());
    return true;
  }

 private:
  using Reply = std::optional<std::string>;

  Reply answer(StoreQuery query, Unpacker& request) {
    switch (query) {
      case StoreQuery::validate:
      case StoreQuery::ping: {
        const auto number = request.read<std::uint32_t>();
        if (!request.complete()) return {};
        if (query == StoreQuery::ping) return pack(number);
        require(number == store_magic, "not a client of the store");
        return "";
      }
      case StoreQuery::check:
      case StoreQuery::wait: {
        const bool found = has_all(request);
        if (!request.complete() || (query == StoreQuery::wait && !found)) return {};
        return pack(found ? ready : not_ready);
      }
      case StoreQuery::get: {
        const auto entry = values_.find(request.string(max_key_bytes));
        if (!request.complete()) return {};
        return pack(entry == values_.end() ? std::string() : entry->second);
      }
      case StoreQuery::set: {
        const std::string_view key = request.string(max_key_bytes), value = request.string();
        if (!request.complete()) return {};
        put(key, value);
        return "";
      }
      case StoreQuery::compare_set:
        return compare_set(request);
      case StoreQuery::add:
        return add(request);
    }
    fail("unknown request");
  }

  bool has_all(Unpacker& request) const {
    const auto count = request.read<std::uint64_t>();
    require(count <= max_keys_per_request, "too many keys");
    bool found = true;
    for (std::uint64_t i = 0; i < count; ++i) found = values_.contains(request.string(max_key_bytes)) && found;
    return found;
  }

  Reply compare_set(Unpacker& request) {
    const std::string_view key = request.string(max_key_bytes), expected = request.string(), desired = request.string();
    if (!request.complete()) return {};
    const auto entry = values_.find(key);
    if (entry == values_.end() && !expected.empty()) return pack(expected);  // as PyTorch's server answers
    if (entry != values_.end() && entry->second != expected) return pack(entry->second);
    put(key, desired);
    return pack(desired);
  }

  // A counter is kept as decimal text.
  Reply add(Unpacker& request) {
    const std::string_view key = request.string(max_key_bytes);
    const auto amount = request.read<std::int64_t>();
    if (!request.complete()) return {};
    std::int64_t total = 0;
    if (const auto entry = values_.find(key); entry != values_.end()) {
      const std::string& text = entry->second;
      require(std::from_chars(text.data(), text.data() + text.size(), total).ec == std::errc(), "not a counter");
    }
    require(!__builtin_add_overflow(total, amount, &total), "the counter overflows");
    put(key, std::to_string(total));
    return pack(total);
  }

  void put(std::string_view key, std::string_view value) {
    const auto entry = values_.find(key);
    const std::size_t others =
        entry == values_.end() ? bytes_ + key.size() + entry_overhead : bytes_ - entry->second.size();
    require(others + value.size() <= max_stored_bytes, "the store is full");
    values_[std::string(key)] = std::string(value);
    bytes_ = others + value.size();
  }

  std::map<std::string, std::string, std::less<>> values_;
  std::size_t bytes_ = 0;
};

// True if any request was carried out, which may be what another client waits for.
bool attend(Client& client, Table& table, bool readable) {
  bool served = false;
  bool open = !readable || client.socket.read_some(client.input);
  try {
    // A client gets no further reply until it has taken the last, so its output stays bounded.
    while (client.socket.write_some(client.output) && client.output.empty() && table.serve(client)) served = true;
    open = open && client.input.size() <= max_buffered_bytes;
  } catch (const Error&) {
    open = false;
  }
  if (!open) client.socket = {};
  return served;
}

void serve(const Socket& listener, int stop) {
  Table table;
  std::vector<Client> clients;
  for (bool changed = false;;) {
    std::vector<pollfd> watched{{stop, POLLIN, 0}, {listener.fd(), POLLIN, 0}};
    for (const Client& client : clients) {
      watched.push_back({client.socket.fd(), static_cast<short>(client.output.empty() ? POLLIN : POLLIN | POLLOUT), 0});
    }
    poll(watched.data(), watched.size(), changed ? 0 : -1);
    if (watched[0].revents != 0) return;
    changed = false;
    for (std::size_t i = 0; i < clients.size(); ++i) {
      changed = attend(clients[i], table, watched[i + 2].revents != 0) || changed;
    }
    std::erase_if(clients, [](const Client& client) { return !client.socket; });
    if (watched[1].revents == 0) continue;
    if (Socket socket = listener.accept()) {
      clients.push_back({std::move(socket)});
    } else {
      std::this_thread::sleep_for(std::chrono::milliseconds(10));  // out of descriptors, until a client leaves
    }
  }
}

}  // namespace

StoreServer::StoreServer(Socket listener)
    : thread_([listener = std::move(listener), stop = stop_.reader.get()] { serve(listener, stop); }) {}

StoreServer::~StoreServer() {
  stop_.wake();
  thread_.join();
}

StoreClient::StoreClient(const Address& server, Deadline deadline, std::chrono::milliseconds patience)
    : server_(server), socket_(Socket::connect(server, deadline, true)), patience_(patience) {
  send(pack(StoreQuery::validate, store_magic));
}

void StoreClient::send(const std::string& request) {
  require(socket_.write(request, after(patience_)), "the store at {} has closed the connection", server_.str());
}

template <class Parse>
auto StoreClient::reply(Parse parse) {
  const Deadline deadline = after(patience_);
  for (std::string bytes;;) {
    if (!socket_.wait_readable(deadline)) {
      socket_ = {};  // a late reply must not pass for that of the next request
      fail("the store at {} does not answer", server_.str());
    }
    require(socket_.read_some(bytes), "the store at {} has closed the connection", server_.str());
    Unpacker unpacker(bytes);
    auto value = parse(unpacker);
    if (!unpacker.complete()) continue;
    require(unpacker.rest().empty(), "the program at {} does not answer as a store does", server_.str());
    return value;
  }
}

// The protocol has no reply to `set`. The check makes sure that the value is there on return.
void StoreClient::set(std::string_view key, std::string_view value) {
  send(pack(StoreQuery::set, key, value));
  require(has(key), "the store at {} has lost the key {}", server_.str(), key);
}

bool StoreClient::has(std::string_view key) {
  send(pack(StoreQuery::check, std::uint64_t{1}, key));
  return reply([](Unpacker& bytes) { return bytes.read<std::uint8_t>(); }) == ready;
}

std::optional<std::string> StoreClient::find(std::string_view key) {
  if (!has(key)) return {};
  send(pack(StoreQuery::get, key));
  return reply([](Unpacker& bytes) { return std::string(bytes.string()); });
}

std::int64_t StoreClient::add(std::string_view key, std::int64_t amount) {
  send(pack(StoreQuery::add, key, amount));
  return reply([](Unpacker& bytes) { return bytes.read<std::int64_t>(); });
}

}  // namespace shoal::detail
