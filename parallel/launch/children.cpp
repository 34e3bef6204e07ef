// The child processes of shoal-run.
#include "parallel/launch/children.h"

#include <fcntl.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <cstdlib>

#include "engine/require.h"

namespace shoal::detail {
namespace {

constexpr std::size_t longest_line = 1 << 20;  // a longer one is broken, to bound the launcher's memory

pid_t fork_or_fail() {
  const pid_t child = fork();
  if (child < 0) fail("cannot start a process ({})", system_error_text());
  return child;
}

// False if nobody reads the stream any more.
bool write_all(int fd, std::string_view text) {
  while (!text.empty()) {
    const ssize_t count = write(fd, text.data(), text.size());
    if (count >= 0) {
      text.remove_prefix(static_cast<std::size_t>(count));
    } else if (errno == EAGAIN) {
      usleep(1000);
    } else if (errno != EINTR) {
      return errno != EPIPE;
    }
  }
  return true;
}

[[noreturn]] void lead_group(Pipe& lifeline) {
  sigset_t all;
  sigfillset(&all);
  pthread_sigmask(SIG_BLOCK, &all, nullptr);
  if (setpgid(0, 0) != 0) _exit(EXIT_FAILURE);
  lifeline.writer = {};
  char byte = 0;
  while (read(lifeline.reader.get(), &byte, 1) < 0 && errno == EINTR) {
  }
  kill(0, SIGKILL);
  _exit(EXIT_FAILURE);
}

}  // namespace

Relay::Relay(Descriptor source, int target, std::string prefix)
    : source_(std::move(source)), target_(target), prefix_(std::move(prefix)) {
  fcntl(fd(), F_SETFL, O_NONBLOCK);
}

void Relay::pump() {
  if (!source_) return;
  std::array<char, 65536> buffer{};  // all that a pipe holds
  const ssize_t count = read(fd(), buffer.data(), buffer.size());
  if (count > 0) pending_.append(buffer.data(), static_cast<std::size_t>(count));
  if (count == 0) source_ = {};
  write_lines(count == 0);
}

void Relay::finish() {
  pump();
  write_lines(true);
}

void Relay::write_lines(bool all) {
  const bool overlong = pending_.size() > longest_line && pending_.find('\n') == std::string::npos;
  if (overlong || (all && !pending_.empty() && !pending_.ends_with('\n'))) pending_ += '\n';
  std::string text;
  std::size_t start = 0;
  for (std::size_t end = pending_.find('\n'); end != std::string::npos; end = pending_.find('\n', start)) {
    text.append(prefix_).append(pending_, start, end + 1 - start);
    start = end + 1;
  }
  pending_.erase(0, start);
  // As in `shoal-run ... | head`: the rank gets the SIGPIPE that it would get without a launcher.
  if (!write_all(target_, text)) source_ = {};
}

Children::Children(const sigset_t& signal_mask) : signal_mask_(signal_mask), leader_(fork_or_fail()) {
  if (leader_ == 0) lead_group(lifeline_);
  setpgid(leader_, leader_);  // in both processes, since either may run first
}

Children::~Children() {
  signal(SIGKILL);
  while (waitpid(-leader_, nullptr, 0) > 0 || errno == EINTR) {
  }
}

pid_t Children::start(const std::vector<std::string>& command, const std::map<std::string, std::string>& variables,
                      const std::string& prefix, bool reads_input) {
  Pipe output, errors, exec_failure;
  const pid_t child = fork_or_fail();
  if (child == 0) {
    setpgid(0, leader_);
    prctl(PR_SET_PDEATHSIG, SIGKILL);  // for a rank that moves to a process group of its own
    // Outside the terminal's foreground group, a read from it would stop the rank.
    if (!reads_input || isatty(STDIN_FILENO) != 0) dup2(open("/dev/null", O_RDONLY | O_CLOEXEC), STDIN_FILENO);
    dup2(output.writer.get(), STDOUT_FILENO);
    dup2(errors.writer.get(), STDERR_FILENO);
    for (const auto& [name, value] : variables) setenv(name.c_str(), value.c_str(), 1);
    pthread_sigmask(SIG_SETMASK, &signal_mask_, nullptr);
    std::vector<std::string> words = command;
    std::vector<char*> arguments(words.size() + 1);
    for (std::size_t i = 0; i < words.size(); ++i) arguments[i] = words[i].data();
    execvp(command.front().c_str(), arguments.data());
    write_all(exec_failure.writer.get(), system_error_text());
    _exit(EXIT_FAILURE);
  }
  exec_failure.writer = {};  // a successful exec closes the other copy
  std::array<char, 256> reason{};
  if (read(exec_failure.reader.get(), reason.data(), reason.size() - 1) > 0) {
    const bool bare_name = command.front().find('/') == std::string::npos;
    fail("cannot run {} ({}).{}", command.front(), reason.data(),
         bare_name ? " A program in this folder is written ./" + command.front() : "");
  }
  relays_.emplace_back(std::move(output.reader), STDOUT_FILENO, prefix);
  relays_.emplace_back(std::move(errors.reader), STDERR_FILENO, prefix);
  return child;
}

// The leader is reaped last, so its number cannot have passed to another group.
void Children::signal(int number) const { kill(-leader_, number); }

}  // namespace shoal::detail
