// The variables of shoal-run and torchrun, of Open MPI's mpirun, of MPICH's and Intel MPI's mpiexec, and of Slurm's
// srun.
#include "parallel/comm/bootstrap/environment.h"

#include <fcntl.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <climits>
#include <cstdlib>

#include "engine/require.h"

namespace shoal::detail {
namespace {

constexpr int max_world_size = 1 << 16;

struct Launcher {
  const char *rank, *world_size, *local_rank;
};
constexpr Launcher plain{"RANK", "WORLD_SIZE", "LOCAL_RANK"};
constexpr Launcher open_mpi{"OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK"};
constexpr Launcher pmi{"PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID"};
// A batch script has SLURM_PROCID and SLURM_NTASKS too, but only srun's tasks have a step's size.
constexpr Launcher slurm{"SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID"};

std::optional<int> number(const Variables& variables, const std::string& name, int low, int high) {
  const std::optional<std::string> text = variables(name);
  if (!text) return {};
  int value = 0;
  const char* end = text->data() + text->size();
  const auto parsed = std::from_chars(text->data(), end, value);
  require(parsed.ec == std::errc() && parsed.ptr == end && low <= value && value <= high,
          "{}={} is not a whole number from {} to {}", name, *text, low, high);
  return value;
}

// Whether this program was typed into the shell of `srun --pty`, whose other tasks are shells too and will never join.
// Such a shell gives each command a process group of its own. The tasks of an srun started from it inherit
// SLURM_PTY_PORT, but have no terminal.
bool in_slurm_shell(const Variables& variables) {
  if (!variables("SLURM_PTY_PORT") || variables(slurm.rank) != "0") return false;
  const std::optional<int> task = number(variables, "SLURM_TASK_PID", 1, INT_MAX);
  return !task || (*task != getpgrp() && Descriptor(open("/dev/tty", O_RDONLY | O_CLOEXEC)));
}

const Launcher* find_launcher(const Variables& variables) {
  if (variables(plain.rank)) return &plain;
  if (variables(open_mpi.rank)) return &open_mpi;
  // srun may set PMI_RANK too, but not the local rank that mpiexec adds.
  if (variables(pmi.rank) && (variables(pmi.local_rank) || !variables(slurm.world_size))) return &pmi;
  require(!variables("PMI_ID") || !variables(pmi.local_rank),
          "PMI_ID is set but PMI_SIZE is not. Start mpiexec without -pmi-port, or set RANK and WORLD_SIZE.");
  if (variables(slurm.world_size)) return in_slurm_shell(variables) ? nullptr : &slurm;
  return variables(plain.world_size) ? &plain : nullptr;
}

// mpiexec gives a job no name. But one process starts all of its ranks on a host, and holds the far end of PMI_FD.
pid_t pmi_proxy(const Variables& variables) {
  ucred peer{};
  socklen_t length = sizeof peer;
  getsockopt(number(variables, "PMI_FD", 0, INT_MAX).value_or(-1), SOL_SOCKET, SO_PEERCRED, &peer, &length);
  return peer.pid != 0 ? peer.pid : getppid();
}

// "gpu[03-05,09],login" starts with "gpu03".
std::string first_host(const std::string& list) {
  std::string host;
  for (std::size_t i = 0; i < list.size() && list[i] != ','; ++i) {
    if (list[i] != '[') {
      host += list[i];
      continue;
    }
    host += list.substr(i + 1, list.find_first_of("-,]", i) - i - 1);
    i = std::min(list.find(']', i), list.size());
  }
  return host;
}

// A port that all ranks of a job compute alike, below the range that the kernel hands out.
int port_of(const std::string& job) {
  unsigned hash = 2166136261U;  // FNV-1a: std::hash may differ between the hosts' builds
  for (const char c : job) hash = (hash ^ static_cast<unsigned char>(c)) * 16777619U;
  return 10000 + static_cast<int>(hash % 20000);
}

// What a launcher says beyond the ranks' numbers.
struct Job {
  std::string name{};
  bool one_host = false;
  std::optional<std::string> first_host{};
  std::optional<int> port{};
};

Job describe_job(const Launcher& launcher, const Variables& variables, int world_size) {
  const auto text = [&](const char* name) { return variables(name).value_or(""); };
  const auto count = [&](const char* name) { return number(variables, name, 1, max_world_size); };
  if (&launcher == &plain) return {"", count("LOCAL_WORLD_SIZE") == world_size};
  if (&launcher == &pmi) {
    if (count("MPI_LOCALNRANKS") != world_size) return {};
    return {.one_host = true, .port = port_of(std::to_string(pmi_proxy(variables)))};
  }
  Job job;
  if (&launcher == &open_mpi) {
    job = {text("PMIX_NAMESPACE") + text("OMPI_MCA_ess_base_jobid"), count("OMPI_COMM_WORLD_LOCAL_SIZE") == world_size};
  } else {
    job = {text("SLURM_JOB_ID") + "." + text("SLURM_STEP_ID"), count("SLURM_STEP_NUM_NODES") == 1};
    if (const auto list = variables("SLURM_STEP_NODELIST")) job.first_host = first_host(*list);
  }
  job.port = port_of(job.name);
  return job;
}

}  // namespace

std::optional<std::string> process_variable(const std::string& name) {
  const char* value = std::getenv(name.c_str());
  if (value == nullptr || *value == '\0') return {};
  return value;
}

Placement read_placement(const Variables& variables) {
  const Launcher* launcher = find_launcher(variables);
  if (launcher == nullptr) return {};
  const auto missing = [](const char* given, const char* absent) {
    return Error(fmt::format("{} is set but {} is not. Set both, or neither to run as one process.", given, absent));
  };
  const auto world_size = number(variables, launcher->world_size, 1, max_world_size);
  if (!world_size) throw missing(launcher->rank, launcher->world_size);
  const auto rank = number(variables, launcher->rank, 0, *world_size - 1);
  if (!rank) throw missing(launcher->world_size, launcher->rank);
  Placement placement{*rank, *world_size, number(variables, launcher->local_rank, 0, max_world_size)};
  if (*world_size == 1) return placement;

  const Job job = describe_job(*launcher, variables, *world_size);
  auto host = variables("MASTER_ADDR");
  // On one host the name is not needed, and need not resolve.
  if (job.one_host || host == "localhost") host = loopback;
  if (!host) host = job.first_host;
  if (!host) fail("MASTER_ADDR is not set. Set it on all {} ranks to the host of rank 0.", *world_size);
  auto port = number(variables, "MASTER_PORT", 1, 65535);
  if (!port) port = job.port;
  if (!port) fail("MASTER_PORT is not set. Set it on all {} ranks to a free port on the host of rank 0.", *world_size);

  placement.store = {*host, *port};
  placement.one_host = placement.store.is_loopback();
  placement.launcher_serves = variables("TORCHELASTIC_USE_AGENT_STORE") == "True";
  placement.job = job.name;
  const int gpus_on_node = number(variables, "SLURM_GPUS_ON_NODE", 0, INT_MAX).value_or(INT_MAX);
  placement.has_own_gpus = launcher == &slurm && placement.local_rank.value_or(0) < gpus_on_node;
  return placement;
}

}  // namespace shoal::detail
