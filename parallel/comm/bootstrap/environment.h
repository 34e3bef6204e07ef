// Reads this process's place in a job from the variables that launchers set.
#pragma once

#include <functional>
#include <optional>
#include <string>

#include "parallel/comm/transport/socket.h"

namespace shoal::detail {

// The value of a variable. An empty one counts as not set.
using Variables = std::function<std::optional<std::string>(const std::string& name)>;
std::optional<std::string> process_variable(const std::string& name);

struct Placement {
  int rank = 0;
  int world_size = 1;
  std::optional<int> local_rank{};
  bool one_host = true;          // then nothing listens beyond loopback
  Address store{};               // unset in a world of one
  bool launcher_serves = false;  // otherwise rank 0 serves the store
  std::string job{};             // tells this job from others on the same store
  bool has_own_gpus = false;     // the launcher may show each rank only the GPUs that it has given it
};

// RANK comes first, then an MPI's variables, then Slurm's, since each launcher may run inside the next.
Placement read_placement(const Variables& variables = process_variable);

}  // namespace shoal::detail
