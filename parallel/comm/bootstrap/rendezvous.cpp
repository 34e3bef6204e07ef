// How the processes of a job meet.
#include "parallel/comm/bootstrap/rendezvous.h"

#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <map>
#include <random>
#include <thread>

#include "parallel/comm/bootstrap/store.h"
#include "parallel/comm/transport/socket_control.h"
#include "parallel/comm/wire.h"

namespace shoal::detail {
namespace {

using namespace std::chrono_literals;

// A store answers at once. Silence for this long means another program on its port.
constexpr auto first_answer = 10000ms;
constexpr auto longest_pause = 50ms;

// Rank 0's store lasts as long as its process, to serve further groups and to refuse a rank that comes twice.
void serve_store(const Placement& placement) {
  static std::mutex mutex;
  static auto& servers = *new std::map<int, StoreServer>;  // never destroyed: a forked child would stop them at exit
  const std::lock_guard lock(mutex);
  if (servers.contains(placement.store.port)) return;
  try {
    servers.emplace(placement.store.port,
                    Socket::listen({placement.one_host ? placement.store.host : "", placement.store.port}));
  } catch (const Error& error) {
    fail("{}. Set MASTER_PORT to a free port, and check that only one process is rank 0.", error.what());
  }
}

// Whether a rank's earlier claimant is this process, making a further group, or one that has ended, as when a launched
// script runs two programs in turn.
bool is_predecessor(const std::optional<std::string>& claimant) {
  if (!claimant) return false;
  Unpacker fields(*claimant);
  const auto process = fields.read<pid_t>();
  return fields.string() == host_name() && (process == getpid() || (kill(process, 0) != 0 && errno == ESRCH));
}

// Tells a launcher that this rank's failure is the echo of another's.
void blame(const Placement& placement, StoreClient& store, int culprit) {
  if (!placement.launcher_serves || culprit == placement.rank) return;
  try {
    store.set(blame_key(placement.rank), std::to_string(culprit));
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the launcher then goes by the order of the exits
  }
}

class Rendezvous {
 public:
  Rendezvous(const Placement& placement, StoreClient& store, std::chrono::milliseconds timeout, Deadline deadline)
      : placement_(placement),
        store_(store),
        timeout_(timeout),
        deadline_(deadline),
        listener_(Socket::listen({placement.one_host ? loopback : "", 0})),
        links_(placement.world_size) {}

  std::vector<Link> connect_all() {
    register_rank();
    for (auto pause = 1ms;; pause = std::min(2 * pause, longest_pause)) {
      dial();
      accept();
      const std::vector<int> missing = missing_ranks();
      if (missing.empty()) return std::move(links_);
      check(missing);
      listener_.wait_readable(after(pause));
    }
  }

  // Fails, and makes the ranks that are still connecting fail for the same reason. An earlier reason is the better one.
  [[noreturn]] void abandon(const std::string& reason, int culprit) {
    std::string failure = pack(culprit, reason);
    try {
      const std::optional<std::string> earlier = store_.find(prefix_ + "failure");
      failure = earlier.value_or(failure);
      if (!earlier) store_.set(prefix_ + "failure", failure);
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): with the store gone, the others fail by themselves
    }
    give_up(Unpacker(failure));
  }

 private:
  // A rank's n-th claim belongs to the job's n-th meeting.
  void register_rank() {
    const auto enter = [&](std::int64_t meeting) { prefix_ = fmt::format("shoal/{}/{}/", placement_.job, meeting); };
    const std::string claimant = fmt::format("claimant/{}", placement_.rank);
    try {
      const std::int64_t claims = store_.add(fmt::format("shoal/{}/claims/{}", placement_.job, placement_.rank), 1);
      store_.set_patience(timeout_);
      enter(claims - 1);
      if (claims == 1 || is_predecessor(store_.find(prefix_ + claimant))) {
        enter(claims);
        store_.set(prefix_ + claimant, pack(getpid(), host_name()));
        const std::string host = placement_.one_host ? loopback : store_.local_address().host;
        store_.set(address_key(placement_.rank),
                   pack(placement_.world_size, host, listener_.local_address().port, token_));
        return;
      }
    } catch (const Error& error) {
      fail("{}. Another program may have port {}: set MASTER_PORT to a free one.", error.what(), placement_.store.port);
    }
    abandon(fmt::format("two processes claim to be rank {}. Give each its own RANK, and each job its own MASTER_PORT.",
                        placement_.rank),
            placement_.rank);
  }

  std::string address_key(int rank) const { return prefix_ + "address/" + std::to_string(rank); }

  std::vector<int> missing_ranks() const {
    std::vector<int> absent, late;
    for (int peer = 0; peer < placement_.world_size; ++peer) {
      if (peer == placement_.rank) continue;
      if (!links_[peer].outgoing) absent.push_back(peer);
      if (!links_[peer].incoming) late.push_back(peer);
    }
    return absent.empty() ? late : absent;
  }

  std::optional<std::string> find(const std::string& key) {
    try {
      return store_.find(key);
    } catch (const Error& error) {
      fail("{} while this rank waited for {}. See the output of rank 0 or its launcher.", error.what(),
           name_ranks(missing_ranks()));
    }
  }

  void dial() {
    for (int peer = 0; peer < placement_.world_size; ++peer) {
      if (peer == placement_.rank || links_[peer].outgoing) continue;
      if (const std::optional<std::string> entry = find(address_key(peer))) dial(peer, Unpacker(*entry));
    }
  }

  void dial(int peer, Unpacker entry) {
    const int world_size = entry.read<int>();
    Address address{std::string(entry.string()), entry.read<int>()};
    if (world_size != placement_.world_size) {
      abandon(fmt::format("WORLD_SIZE is {} on rank {} but {} on rank {}. Set it alike on all.", placement_.world_size,
                          placement_.rank, world_size, peer),
              placement_.rank);
    }
    // A peer that reaches the store over loopback is on the store's host.
    if (!placement_.one_host && address.is_loopback()) address.host = placement_.store.host;
    try {
      links_[peer].outgoing = Socket::connect(address, deadline_, false);
    } catch (const Error& error) {
      abandon(fmt::format("rank {} cannot reach rank {}: {}. It has died, or a firewall is in the way.",
                          placement_.rank, peer, error.what()),
              peer);
    }
    links_[peer].outgoing.write(pack(entry.read<std::uint64_t>(), placement_.rank), deadline_);
  }

  // A caller counts as a peer once it has quoted this rank's token, which it can only have from the store.
  void accept() {
    while (Socket socket = listener_.accept()) callers_.push_back({{}, std::move(socket), {}});
    std::erase_if(callers_, [&](Link& caller) {
      const bool open = caller.incoming.read_some(caller.received);
      Unpacker greeting(caller.received);
      const auto token = greeting.read<std::uint64_t>();
      const int peer = greeting.read<int>();
      if (!greeting.complete()) return !open;
      if (token == token_ && peer >= 0 && peer < placement_.world_size) {
        links_[peer].incoming = std::move(caller.incoming);
        links_[peer].received = greeting.rest();
      }
      return true;
    });
  }

  void check(const std::vector<int>& missing) {
    if (const std::optional<std::string> failure = find(prefix_ + "failure")) give_up(Unpacker(*failure));
    // No rank leaves before all are connected, and nothing is ever sent back on an outgoing socket.
    for (int peer = 0; peer < placement_.world_size; ++peer) {
      const Socket& socket = links_[peer].outgoing;
      if (socket ? socket.wait_readable({}) : placement_.launcher_serves && find(ended_key(peer))) {
        abandon(fmt::format("rank {} ended before the group was complete. See its output.", peer), peer);
      }
    }
    if (!passed(deadline_)) return;
    abandon(fmt::format("{} of {} did not arrive at {} within {} s. Start every rank with the same MASTER_ADDR and "
                        "MASTER_PORT, or raise GroupOptions::timeout.",
                        name_ranks(missing), placement_.world_size, placement_.store.str(),
                        std::chrono::duration<double>(timeout_).count()),
            missing.front());
  }

  [[noreturn]] void give_up(Unpacker failure) const {
    blame(placement_, store_, failure.read<int>());
    // The store ends with rank 0's process, so the others need time to read the reason.
    if (placement_.rank == 0 && !placement_.launcher_serves) std::this_thread::sleep_for(6 * longest_pause);
    throw Error(std::string(failure.string()));
  }

  const Placement& placement_;
  StoreClient& store_;
  std::chrono::milliseconds timeout_;
  Deadline deadline_;
  std::string prefix_;
  Socket listener_;
  std::uint64_t token_ = std::uint64_t{std::random_device()()} << 32U | std::random_device()();
  std::vector<Link> links_, callers_;
};

std::string reachable_host(const std::vector<Link>& links) {
  for (const Link& link : links) {
    if (link.incoming && !link.incoming.local_address().is_loopback()) return link.incoming.local_address().host;
  }
  return loopback;
}

}  // namespace

std::string ended_key(int rank) { return fmt::format("shoal/ended/{}", rank); }
std::string blame_key(int rank) { return fmt::format("shoal/blame/{}", rank); }

Meeting rendezvous(const Placement& placement, std::chrono::milliseconds timeout) {
  const Deadline deadline = after(timeout);
  if (placement.rank == 0 && !placement.launcher_serves) serve_store(placement);
  std::shared_ptr<StoreClient> store;
  try {
    store = std::make_shared<StoreClient>(placement.store, deadline, std::min(timeout, first_answer));
  } catch (const Error& error) {
    fail("{}. Check that rank 0 has started, and that MASTER_ADDR and MASTER_PORT are its own.", error.what());
  }
  Rendezvous meeting_place(placement, *store, timeout, deadline);
  std::vector<Link> links = meeting_place.connect_all();

  store->set_patience(1s);  // from here on it is only told of failures, perhaps of its own host
  Meeting meeting{nullptr, reachable_host(links)};
  meeting.control = socket_control(placement.rank, std::move(links), timeout,
                                   [placement, store](int culprit) { blame(placement, *store, culprit); });
  try {
    meeting.control->exchange("");  // until all are connected, they need the store and each other's listeners
  } catch (const GroupFailure& failure) {
    meeting_place.abandon(failure.what(), placement.rank);
  }
  return meeting;
}

}  // namespace shoal::detail
