// The child processes of shoal-run: starting them, relaying their output, and leaving none behind.
#pragma once

#include <sys/types.h>

#include <csignal>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "parallel/comm/transport/socket.h"

namespace shoal::detail {

// Copies a pipe to one of the launcher's streams, a whole line at a time and each behind a prefix.
class Relay {
 public:
  Relay(Descriptor source, int target, std::string prefix);
  int fd() const { return source_.get(); }  // negative once the pipe is closed
  void pump();                              // copies what is there, without waiting
  void finish();                            // also an unfinished last line
  // From now on, lines that nobody reads are dropped. Ctrl-C ends the `tee` in `shoal-run ... | tee log` too, and
  // the ranks must live to save.
  void outlast_reader() { outlasts_reader_ = true; }

 private:
  void write_lines(bool all);

  Descriptor source_;
  int target_;
  std::string prefix_, pending_;
  bool outlasts_reader_ = false;
};

// A process group for the ranks and whatever they start. Its leader does nothing but wait for the
// launcher to end, however that happens, and then kills the group.
class Children {
 public:
  // `signal_mask` is the one that the ranks should start with.
  explicit Children(const sigset_t& signal_mask);
  Children(const Children&) = delete;
  Children& operator=(const Children&) = delete;
  ~Children();

  // Call it before the launcher has a second thread.
  pid_t start(const std::vector<std::string>& command, const std::map<std::string, std::string>& variables,
              const std::string& prefix, bool reads_input);
  void signal(int number) const;
  std::vector<Relay>& relays() { return relays_; }

 private:
  sigset_t signal_mask_;
  Pipe lifeline_;
  pid_t leader_;
  std::vector<Relay> relays_;
};

}  // namespace shoal::detail
