// How the processes of a job meet. Rank 0 leaves its address and a fresh meeting id in the store. The others dial it,
// and once all have, it gives them each other's addresses. A store may outlive many meetings, as torchrun's does when
// it restarts the ranks; an old meeting does no harm, since nobody answers at its address.
#include "parallel/comm/bootstrap/rendezvous.h"

#include <poll.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <cstdio>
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
// Between two looks into the store for bad news.
constexpr auto tick = 50ms;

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

void report_long_wait(const Placement& placement, const std::string& missing) {
  fmt::print(stderr, "shoal: rank {} has waited {} s at {} for {}.\n", placement.rank, long_wait.count(),
             placement.store.str(), missing);
}

std::shared_ptr<StoreClient> reach_store(const Placement& placement, std::chrono::milliseconds timeout) {
  const Deadline deadline = after(timeout);
  for (Deadline limit = std::min(deadline, after(long_wait));; limit = deadline) {
    try {
      return std::make_shared<StoreClient>(placement.store, limit, std::min(timeout, first_answer));
    } catch (const Error& error) {
      require(passed(limit) && limit < deadline,
              "{}. Check that rank 0 has started, and that MASTER_ADDR and MASTER_PORT are its own.", error.what());
      report_long_wait(placement, fmt::format("rank 0 of {}: {}", placement.world_size, error.what()));
    }
  }
}

// Whether a rank's earlier claimant is this process, making a further group, or one that has ended, as when a launched
// script runs two programs in turn.
bool is_predecessor(const std::string& claimant) {
  Unpacker fields(claimant);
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

std::string claimed_twice(int rank) {
  return fmt::format("two processes claim to be rank {}. Give each its own RANK, and each job its own MASTER_PORT.",
                     rank);
}

class Rendezvous {
 public:
  Rendezvous(const Placement& placement, StoreClient& store, std::chrono::milliseconds timeout, Deadline deadline)
      : placement_(placement),
        store_(store),
        timeout_(timeout),
        deadline_(deadline),
        listener_(Socket::listen({placement.one_host ? loopback : "", 0})),
        links_(placement.world_size),
        addresses_(placement.world_size) {}

  // Each rank dials those below it.
  std::vector<Link> connect_all() {
    claim_rank();
    if (rank() == 0) {
      id_ = std::uint64_t{std::random_device()()} << 32U | std::random_device()();
      store_.set(job_key("meeting"), pack(id_) + addresses_[0]);
    } else {
      const std::string table = join();
      Unpacker addresses(table);
      read_address(addresses);
      for (int peer = 1; peer < rank(); ++peer) dial(peer, read_address(addresses));
    }
    for (accept(); !missing_ranks().empty(); accept()) wait(tick);
    listener_ = {};
    if (rank() == 0) {
      std::string table;
      for (const std::string& address : addresses_) table += address;
      for (int peer = 1; peer < size(); ++peer) links_[peer].socket.write(pack(table), deadline_);
    }
    return std::move(links_);
  }

  // Fails, and makes the ranks that are still connecting fail for the same reason. An earlier reason is the better one.
  [[noreturn]] void abandon(const std::string& reason, int culprit) {
    std::string failure = pack(culprit, reason);
    try {
      const std::optional<std::string> earlier = id_ == 0 ? std::nullopt : store_.find(meeting_key("failure"));
      failure = earlier.value_or(failure);
      if (!earlier) store_.set(meeting_key("failure"), failure);
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): with the store gone, the others fail by themselves
    }
    give_up(Unpacker(failure));
  }

 private:
  int rank() const { return placement_.rank; }
  int size() const { return placement_.world_size; }
  std::string job_key(const std::string& name) const { return fmt::format("shoal/{}/{}", placement_.job, name); }
  std::string meeting_key(const std::string& name) const { return job_key(fmt::format("{}/{}", id_, name)); }

  // A launcher numbers its ranks itself, and may give a number to another host when it restarts them.
  void claim_rank() {
    const std::string key = job_key(fmt::format("claimant/{}", rank()));
    try {
      const std::optional<std::string> earlier = store_.find(key);
      claimed_ = earlier && !placement_.launcher_serves && !is_predecessor(*earlier);
      if (!claimed_) store_.set(key, pack(getpid(), host_name()));
    } catch (const Error& error) {
      fail("{}. Another program may have port {}: set MASTER_PORT to a free one.", error.what(), placement_.store.port);
    }
    store_.set_patience(timeout_);
    addresses_[rank()] =
        pack(placement_.one_host ? loopback : store_.local_address().host, listener_.local_address().port);
  }

  Address read_address(Unpacker& fields) const {
    Address address{std::string(fields.string()), fields.read<int>()};
    // A peer that reaches the store over loopback is on the store's host.
    if (!placement_.one_host && address.is_loopback()) address.host = placement_.store.host;
    return address;
  }

  std::optional<std::string> find(const std::string& key) {
    try {
      return store_.find(key);
    } catch (const Error& error) {
      fail("{} while this rank waited for {}. See the output of rank 0 or its launcher.", error.what(), missing_);
    }
  }

  void greet(int peer, const Address& address, Deadline deadline) {
    links_[peer] = {Socket::connect(address, deadline, false)};
    links_[peer].socket.write(pack(id_, rank(), size(), addresses_[rank()]), deadline);
  }

  // Dials whichever rank 0 the store names, until one has sent all ranks' addresses.
  std::string join() {
    Link& link = links_[0];
    for (auto pause = 1ms;; pause = std::min(2 * pause, tick)) {
      if (link.socket) {
        const bool open = link.socket.read_some(link.received);
        Unpacker fields(link.received);
        std::string table(fields.string());
        if (fields.complete()) {
          link.received = std::string(fields.rest());
          joined_ = true;
          return table;
        }
        if (!open) {
          check_failure();
          link = {};
        }
      }
      if (const std::optional<std::string> meeting = find(job_key("meeting"))) follow(Unpacker(*meeting));
      wait(link.socket ? tick : pause);
    }
  }

  void follow(Unpacker meeting) {
    const auto id = meeting.read<std::uint64_t>();
    if (std::exchange(id_, id) == id && links_[0].socket) return;
    try {
      links_[0] = {};
      greet(0, read_address(meeting), std::min(deadline_, after(5s)));
    } catch (const Error& error) {
      if (claimed_) throw Error(claimed_twice(rank()));
      unreachable_ =
          fmt::format(" ({}: that is an earlier meeting's address, or a firewall is in the way)", error.what());
    }
  }

  void dial(int peer, const Address& address) {
    try {
      greet(peer, address, deadline_);
    } catch (const Error& error) {
      abandon(fmt::format("rank {} cannot reach rank {}: {}. It has died, or a firewall is in the way.", rank(), peer,
                          error.what()),
              peer);
    }
  }

  // A caller counts as a peer once it has quoted the meeting's id, which it can only have from the store.
  void accept() {
    while (Socket socket = listener_.accept()) callers_.push_back({std::move(socket)});
    std::erase_if(callers_, [&](Link& caller) {
      const bool open = caller.socket.read_some(caller.received);
      Unpacker greeting(caller.received);
      if (greeting.read<std::uint64_t>() != id_) return greeting.complete() || !open;
      const int peer = greeting.read<int>(), world_size = greeting.read<int>();
      const std::string_view address = greeting.string();
      if (!greeting.complete()) return !open;
      if (world_size != size()) {
        abandon(fmt::format("WORLD_SIZE is {} on rank {} but {} on rank {}. Set it alike on all.", size(), rank(),
                            world_size, peer),
                peer);
      }
      if (peer <= rank() || peer >= size()) return true;
      if (links_[peer].socket) abandon(claimed_twice(peer), peer);
      addresses_[peer] = address;
      links_[peer] = {std::move(caller.socket), std::string(greeting.rest())};
      return true;
    });
  }

  // Until a rank has joined, it knows only of rank 0.
  std::vector<int> missing_ranks() const {
    if (rank() != 0 && !joined_) return {0};
    std::vector<int> missing;
    for (int peer = rank() + 1; peer < size(); ++peer) {
      if (!links_[peer].socket) missing.push_back(peer);
    }
    return missing;
  }

  // Until there is something to read, or for `pause`.
  void wait(std::chrono::milliseconds pause) {
    std::vector<pollfd> watched{{rank() == 0 || joined_ ? listener_.fd() : links_[0].socket.fd(), POLLIN, 0}};
    for (const Link& caller : callers_) watched.push_back({caller.socket.fd(), POLLIN, 0});
    poll(watched.data(), watched.size(), static_cast<int>(pause.count()));
    if (!passed(next_check_)) return;
    next_check_ = after(tick);
    check_ranks();
    check_time();
  }

  void check_failure() {
    if (const std::optional<std::string> failure = find(meeting_key("failure"))) give_up(Unpacker(*failure));
  }

  // No rank leaves before all are connected.
  void check_ranks() {
    if (rank() == 0 || links_[0].socket) check_failure();
    const auto ended = [&](int peer) {
      abandon(fmt::format("rank {} ended before the group was complete. See its output.", peer), peer);
    };
    for (const int peer : missing_ranks()) {
      if (placement_.launcher_serves && !links_[peer].socket && find(ended_key(peer))) ended(peer);
    }
    if (rank() != 0 && !joined_) return;
    for (int peer = 0; peer < (rank() == 0 ? size() : 1); ++peer) {
      Link& link = links_[peer];
      if (link.socket && !link.socket.read_some(link.received)) ended(peer);
    }
    if (rank() != 0) return;
    const auto published = Unpacker(find(job_key("meeting")).value_or("")).read<std::uint64_t>();
    if (published == id_) return;
    for (const std::uint64_t id : {id_, published}) {
      id_ = id;
      store_.set(meeting_key("failure"), pack(0, claimed_twice(0)));
    }
    check_failure();
  }

  // Rank 0 knows who is missing, and tells those that wait for it.
  void check_time() {
    const std::vector<int> missing = missing_ranks();
    missing_ = fmt::format("{} of {}", name_ranks(missing), size());
    if (rank() == 0) store_.set(meeting_key("missing"), missing_);
    if (rank() != 0 && !joined_ && links_[0].socket) missing_ = find(meeting_key("missing")).value_or(missing_);
    const std::string why = rank() == 0 || links_[0].socket ? "" : unreachable_;
    if (passed(deadline_)) {
      if (rank() != 0 && !links_[0].socket) id_ = 0;  // the failure of an earlier meeting is not the reason
      abandon(fmt::format("{} did not arrive at {} within {} s{}. Start every rank with the same MASTER_ADDR and "
                          "MASTER_PORT, or raise GroupOptions::timeout.",
                          missing_, placement_.store.str(), std::chrono::duration<double>(timeout_).count(), why),
              missing.front());
    }
    if (!passed(report_at_)) return;
    report_at_ = Deadline::max();
    report_long_wait(placement_, missing_ + why);
  }

  [[noreturn]] void give_up(Unpacker failure) const {
    blame(placement_, store_, failure.read<int>());
    // The store ends with rank 0's process, so the others need time to read the reason.
    if (rank() == 0 && !placement_.launcher_serves) std::this_thread::sleep_for(6 * tick);
    throw Error(std::string(failure.string()));
  }

  const Placement& placement_;
  StoreClient& store_;
  std::chrono::milliseconds timeout_;
  Deadline deadline_, next_check_ = after(tick), report_at_ = after(long_wait);
  Socket listener_;
  std::vector<Link> links_, callers_;
  std::vector<std::string> addresses_;  // packed, by rank
  std::uint64_t id_ = 0;                // of the latest meeting that the store has named
  bool claimed_ = false;                // a living process has had this rank before
  bool joined_ = false;                 // rank 0 has sent the addresses
  std::string missing_ = "the others", unreachable_;
};

std::string reachable_host(const std::vector<Link>& links) {
  for (const Link& link : links) {
    if (link.socket && !link.socket.local_address().is_loopback()) return link.socket.local_address().host;
  }
  return loopback;
}

}  // namespace

std::string ended_key(int rank) { return fmt::format("shoal/ended/{}", rank); }
std::string blame_key(int rank) { return fmt::format("shoal/blame/{}", rank); }

Meeting rendezvous(const Placement& placement, std::chrono::milliseconds timeout) {
  const Deadline deadline = after(timeout);
  if (placement.rank == 0 && !placement.launcher_serves) serve_store(placement);
  const std::shared_ptr<StoreClient> store = reach_store(placement, timeout);
  Rendezvous meeting_place(placement, *store, timeout, deadline);
  std::vector<Link> links = meeting_place.connect_all();

  store->set_patience(1s);  // from here on it is only told of failures, perhaps of its own host
  Meeting meeting{nullptr, placement.one_host ? loopback : reachable_host(links)};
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
