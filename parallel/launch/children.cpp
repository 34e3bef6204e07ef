// The child processes of shoal-run.
#include "parallel/launch/children.h"

#include <fcntl.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <cstdlib>
#include <cstring>
#include <system_error>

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

// This process's, with `variables` added or replaced.
std::vector<std::string> environment_with(const std::map<std::string, std::string>& variables) {
  std::vector<std::string> entries;
  for (char** entry = environ; *entry != nullptr; ++entry) {
    if (!variables.contains(std::string(*entry, std::strcspn(*entry, "=")))) entries.emplace_back(*entry);
  }
  for (const auto& [name, value] : variables) entries.push_back(fmt::format("{}={}", name, value));
  return entries;
}

// As exec takes a list: with a null pointer at its end.
std::vector<char*> pointers_to(std::vector<std::string>& words) {
  std::vector<char*> pointers(words.size() + 1);
  for (std::size_t i = 0; i < words.size(); ++i) pointers[i] = words[i].data();
  return pointers;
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
  if (!write_all(target_, text) && !outlasts_reader_) source_ = {};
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
  // The launcher has another thread, so the child must not allocate.
  std::vector<std::string> words = command, entries = environment_with(variables);
  const std::vector<char*> arguments = pointers_to(words), environment = pointers_to(entries);
  const pid_t child = fork_or_fail();
  if (child == 0) {
    setpgid(0, leader_);
    prctl(PR_SET_PDEATHSIG, SIGKILL);  // for a rank that moves to a process group of its own
    // Outside the terminal's foreground group, a read from it would stop the rank.
    if (!reads_input || isatty(STDIN_FILENO) != 0) dup2(open("/dev/null", O_RDONLY | O_CLOEXEC), STDIN_FILENO);
    dup2(output.writer.get(), STDOUT_FILENO);
    dup2(errors.writer.get(), STDERR_FILENO);
    pthread_sigmask(SIG_SETMASK, &signal_mask_, nullptr);
    execvpe(arguments[0], arguments.data(), environment.data());
    const int reason = errno;
    write_all(exec_failure.writer.get(), {reinterpret_cast<const char*>(&reason), sizeof reason});
    _exit(EXIT_FAILURE);
  }
  exec_failure.writer = {};  // a successful exec closes the other copy
  if (int reason = 0; read(exec_failure.reader.get(), &reason, sizeof reason) > 0) {
    const bool bare_name = command.front().find('/') == std::string::npos;
    fail("cannot run {} ({}).{}", command.front(), std::generic_category().message(reason),
         bare_name ? " A program in this folder is written ./" + command.front() : "");
  }
  relays_.emplace_back(std::move(output.reader), STDOUT_FILENO, prefix);
  relays_.emplace_back(std::move(errors.reader), STDERR_FILENO, prefix);
  return child;
}

// The leader is reaped last, so its number cannot have passed to another group.
void Children::signal(int number) const { kill(-leader_, number); }

}  // namespace shoal::detail
