// Runs the ranks of one host as child processes, and sees to it that they end together.
#pragma once

#include <string>
#include <vector>

namespace shoal::detail {

struct JobOptions {
  int ranks_per_node = 1;
  int nodes = 1;
  int node_rank = 0;
  std::string master_address;
  int master_port = 0;  // 0: a free one
  int cores = 1;        // to split among the ranks
  std::vector<std::string> command;
};

// Gives the exit status for the launcher: 0, that of the rank that failed first, or 128 plus a signal.
int run_job(const JobOptions& options);

}  // namespace shoal::detail
