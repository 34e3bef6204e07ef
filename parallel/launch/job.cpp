// The launcher's loop: relay output, pass signals on, and end the job when a rank fails.
#include "parallel/launch/job.h"

#include <poll.h>
#include <sys/signalfd.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <cstring>
#include <set>
#include <utility>

#include "engine/require.h"
#include "parallel/comm/bootstrap/environment.h"
#include "parallel/comm/bootstrap/rendezvous.h"
#include "parallel/comm/bootstrap/store.h"
#include "parallel/launch/children.h"

namespace shoal::detail {
namespace {

using namespace std::chrono_literals;

// After a failure the other ranks get this long to report it and end, and as long again after SIGTERM.
constexpr auto time_to_fail = 3000ms;
// After a signal from outside, the ranks get this long to save their work.
constexpr auto time_to_save = 30000ms;
// A signal that follows within this time is a copy of the first: timeout(1), for one, sends two.
constexpr auto time_of_copies = 500ms;

struct Rank {
  int number;
  pid_t process;
  std::optional<int> status{};  // as waitpid gives it
  bool ended_by_launcher = false;
};

int exit_code(int status) { return WIFSIGNALED(status) ? 128 + WTERMSIG(status) : WEXITSTATUS(status); }

std::string describe_end(const Rank& rank) {
  const int status = rank.status.value_or(0);
  if (rank.ended_by_launcher) return "kept the other ranks waiting, and was ended";
  if (status == 0) return "exited while the other ranks still needed it";
  if (!WIFSIGNALED(status)) return fmt::format("exited with status {}", WEXITSTATUS(status));
  return fmt::format("was killed by signal {} ({})", WTERMSIG(status), strsignal(WTERMSIG(status)));
}

void say(const std::string& text) { static_cast<void>(std::fputs(("shoal-run: " + text + "\n").c_str(), stderr)); }

// Blocks the signals that the launcher handles, so that they queue up on a descriptor.
struct Signals {
  Signals() {
    static_cast<void>(std::signal(SIGCHLD, SIG_DFL));  // if it is ignored, no exit status is kept
    sigset_t handled;
    sigemptyset(&handled);
    for (const int number : {SIGCHLD, SIGPIPE, SIGINT, SIGTERM, SIGHUP, SIGQUIT, SIGUSR1, SIGUSR2, SIGTSTP, SIGCONT}) {
      struct sigaction action {};
      sigaction(number, nullptr, &action);
      if (number != SIGHUP || action.sa_handler != SIG_IGN) sigaddset(&handled, number);  // respects nohup
    }
    pthread_sigmask(SIG_BLOCK, &handled, &original);
    queue = Descriptor(signalfd(-1, &handled, SFD_NONBLOCK | SFD_CLOEXEC));
  }
  sigset_t original{};
  Descriptor queue;
};

class Job {
 public:
  explicit Job(const JobOptions& options) : children_(signals_.original) {
    const bool one_host = options.nodes == 1;
    store_ = {one_host ? loopback : options.master_address, options.master_port};
    // The launcher holds the port from the moment it is chosen, so two launches cannot collide.
    if (options.node_rank == 0) {
      Socket listener;
      try {
        listener = Socket::listen({store_.is_loopback() ? store_.host : "", store_.port});
      } catch (const Error& error) {
        fail("{}. Choose another with --master-port.", error.what());
      }
      store_.port = listener.local_address().port;
      server_.emplace(std::move(listener));  // the first ranks ask while the last are still being started
    }
    for (int local = 0; local < options.ranks_per_node; ++local) start(options, local);
  }

  int run() {
    while (running()) {
      std::vector<pollfd> watched{{signals_.queue.get(), POLLIN, 0}};
      for (const Relay& relay : children_.relays()) watched.push_back({relay.fd(), POLLIN, 0});
      poll(watched.data(), watched.size(), escalate_at_ ? poll_timeout(*escalate_at_) : -1);
      signalfd_siginfo info{};
      while (read(signals_.queue.get(), &info, sizeof info) > 0) handle(static_cast<int>(info.ssi_signo));
      for (std::size_t i = 1; i < watched.size(); ++i) {
        if (watched[i].revents != 0) children_.relays()[i - 1].pump();
      }
      if (escalate_at_ && passed(*escalate_at_)) escalate();
    }
    for (Relay& relay : children_.relays()) relay.finish();
    return report();
  }

 private:
  // A shell script ends at once on SIGTERM, while the program that it started is still saving. That program holds the
  // rank's output open.
  bool running() {
    if (std::ranges::any_of(ranks_, [](const Rank& rank) { return !rank.status; })) return true;
    return interrupted_by_ == SIGTERM && !killed_ &&
           std::ranges::any_of(children_.relays(), [](const Relay& relay) { return relay.fd() >= 0; });
  }

  void start(const JobOptions& options, int local) {
    const int count = options.ranks_per_node, number = options.node_rank * count + local;
    std::map<std::string, std::string> variables{
        {"RANK", std::to_string(number)},
        {"WORLD_SIZE", std::to_string(options.nodes * count)},
        {"LOCAL_RANK", std::to_string(local)},
        {"LOCAL_WORLD_SIZE", std::to_string(count)},
        {"MASTER_ADDR", store_.host},
        {"MASTER_PORT", std::to_string(store_.port)},
        {"TORCHELASTIC_USE_AGENT_STORE", "True"},
    };
    // Equal shares: ranks move in step, so a spare core would speed none of them up.
    if (!process_variable("OMP_NUM_THREADS")) {
      variables["OMP_NUM_THREADS"] = std::to_string(std::max(1, options.cores / count));
    }
    ranks_.push_back({number, children_.start(options.command, variables, fmt::format("[{}] ", number), local == 0)});
  }

  void handle(int signal) {
    if (signal == SIGPIPE) return;
    if (signal == SIGCHLD) {
      reap();
      return;
    }
    children_.signal(signal);
    if (signal == SIGTSTP) static_cast<void>(raise(SIGSTOP));
    if (signal != SIGINT && signal != SIGTERM && signal != SIGHUP && signal != SIGQUIT) return;
    children_.signal(SIGCONT);
    for (Relay& relay : children_.relays()) relay.outlast_reader();
    const auto now = std::chrono::steady_clock::now();
    if (interrupted_by_ != 0 && now - interrupted_at_ < time_of_copies) return;
    escalate_at_ = after(interrupted_by_ != 0 ? 0ms : time_to_save);  // a second Ctrl-C means now
    interrupted_at_ = now;
    next_signal_ = SIGKILL;
    interrupted_by_ = signal;
  }

  void reap() {
    for (Rank& rank : ranks_) {
      int status = 0;
      if (rank.status || waitpid(rank.process, &status, WNOHANG) != rank.process) continue;
      rank.status = status;
      use_store([&](StoreClient& store) { store.set(ended_key(rank.number), ""); });
      if (status == 0 || first_failure_ != nullptr || interrupted_by_ != 0) continue;
      first_failure_ = &rank;
      escalate_at_ = after(time_to_fail);
    }
  }

  void escalate() {
    for (Rank& rank : ranks_) {
      if (rank.status) continue;
      rank.ended_by_launcher = true;
      if (next_signal_ == SIGKILL) kill(rank.process, SIGKILL);  // it may have left the process group
    }
    children_.signal(next_signal_);
    children_.signal(SIGCONT);
    killed_ = std::exchange(next_signal_, SIGKILL) == SIGKILL;
    escalate_at_ = after(time_to_fail);
  }

  // The store only improves messages, and may be on a host that is gone. So it gets one chance.
  template <class Use>
  void use_store(Use use) {
    if (store_unreachable_) return;
    try {
      const auto patience = server_ ? 5000ms : 300ms;
      if (!client_) {
        client_.emplace(server_ && !store_.is_loopback() ? Address{loopback, store_.port} : store_, after(patience),
                        patience);
      }
      use(*client_);
    } catch (const Error&) {
      store_unreachable_ = true;
    }
  }

  // The first rank to exit may only have noticed another's failure. If so, it has said whose.
  int report() {
    if (first_failure_ == nullptr) return interrupted_by_ != 0 ? 128 + interrupted_by_ : 0;
    std::string blamed = std::to_string(first_failure_->number);
    use_store([&](StoreClient& store) {
      // Ranks that are cut off from each other blame each other.
      for (std::set<std::string> asked; asked.insert(blamed).second;) {
        const std::string next = store.find(blame_key(std::stoi(blamed))).value_or(blamed);
        if (!asked.contains(next)) blamed = next;
      }
    });
    const auto culprit =
        std::ranges::find(ranks_, blamed, [](const Rank& rank) { return std::to_string(rank.number); });
    int status = first_failure_->status.value_or(0);
    if (culprit == ranks_.end()) {
      say(fmt::format("rank {}, on another node, failed first", blamed));
    } else {
      say(fmt::format("rank {} failed first: it {}", blamed, describe_end(*culprit)));
      if (!culprit->ended_by_launcher && culprit->status != 0) status = culprit->status.value_or(status);
    }
    return exit_code(status);
  }

  Signals signals_;
  Children children_;
  std::vector<Rank> ranks_;
  Address store_;
  std::optional<StoreServer> server_;
  std::optional<StoreClient> client_;
  bool store_unreachable_ = false;

  const Rank* first_failure_ = nullptr;
  int interrupted_by_ = 0;
  std::chrono::steady_clock::time_point interrupted_at_;
  std::optional<Deadline> escalate_at_;
  int next_signal_ = SIGTERM;
  bool killed_ = false;
};

}  // namespace

int run_job(const JobOptions& options) { return Job(options).run(); }

}  // namespace shoal::detail
