// shoal-run: starts one process per rank on this host.
//
//   shoal-run -n 4 ./train --epochs 3
#include <CLI/CLI.hpp>
#include <iostream>

#include "engine/device.h"
#include "engine/require.h"
#include "parallel/launch/job.h"

namespace {

constexpr int usage_error = 2;
constexpr int default_port = 29500;  // torchrun's too

int launch(int argc, char** argv) {
  shoal::detail::JobOptions job;
  CLI::App app("Starts PROGRAM once for each rank on this host.", "shoal-run");
  app.add_option("-n,--nproc-per-node", job.ranks_per_node, "Ranks on this host (1)")->check(CLI::Range(1, 1024));
  app.add_option("--nnodes", job.nodes, "Hosts in the job (1)")->check(CLI::Range(1, 65536));
  app.add_option("--node-rank", job.node_rank, "This host's number (0)")->check(CLI::Range(0, 65535));
  app.add_option("--master-addr", job.master_address, "The address of host 0, when there are several");
  app.add_option("--master-port", job.master_port, "A port of host 0 (a free one; 29500 with several hosts)")
      ->check(CLI::Range(0, 65535));
  app.footer("After the options come PROGRAM and its own arguments:  shoal-run -n 4 ./train --epochs 3");
  app.prefix_command();
  try {
    app.parse(argc, argv);
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? 0 : usage_error;
  }
  job.command = app.remaining();
  if (!job.command.empty() && job.command.front() == "--") job.command.erase(job.command.begin());

  using shoal::detail::require;
  require(!job.command.empty(), "no program to run. Write, for example: shoal-run -n 4 ./train");
  require(!job.command.front().starts_with('-'), "unknown option {}. See --help.", job.command.front());
  require(job.node_rank < job.nodes, "--node-rank {} must be less than --nnodes {}", job.node_rank, job.nodes);
  require(job.nodes == 1 || !job.master_address.empty(), "--nnodes {} needs --master-addr, the address of node 0",
          job.nodes);
  if (job.nodes > 1 && job.master_port == 0) job.master_port = default_port;
  job.cores = shoal::get_num_threads();
  return shoal::detail::run_job(job);
}

}  // namespace

int main(int argc, char** argv) {
  try {
    return launch(argc, argv);
  } catch (const std::exception& error) {
    std::cerr << "shoal-run: " << error.what() << '\n';
    return usage_error;
  }
}
