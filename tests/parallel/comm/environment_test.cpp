// Finding a rank's place from each launcher's variables.
#include "parallel/comm/bootstrap/environment.h"

#include <doctest/doctest.h>
#include <unistd.h>

#include <map>

#include "tests/check.h"

using namespace shoal::detail;

namespace {

using Table = std::map<std::string, std::string>;

Placement place(const Table& table, Table overrides = {}) {
  overrides.insert(table.begin(), table.end());
  return read_placement([&](const std::string& name) -> std::optional<std::string> {
    if (overrides[name].empty()) return {};
    return overrides[name];
  });
}

Table by_hand() {
  return {{"RANK", "2"}, {"WORLD_SIZE", "4"}, {"MASTER_ADDR", "head.invalid"}, {"MASTER_PORT", "1234"}};
}

Table open_mpi() {
  return {{"OMPI_COMM_WORLD_RANK", "1"},
          {"OMPI_COMM_WORLD_SIZE", "3"},
          {"OMPI_COMM_WORLD_LOCAL_RANK", "1"},
          {"OMPI_COMM_WORLD_LOCAL_SIZE", "3"},
          {"PMIX_NAMESPACE", "4242"}};
}

Table slurm() {
  return {{"SLURM_PROCID", "5"},  {"SLURM_NTASKS", "8"},         {"SLURM_STEP_NUM_TASKS", "8"},
          {"SLURM_LOCALID", "1"}, {"SLURM_STEP_NUM_NODES", "2"}, {"SLURM_STEP_NODELIST", "gpu[03-04]"},
          {"SLURM_JOB_ID", "77"}, {"SLURM_STEP_ID", "0"}};
}

}  // namespace

TEST_CASE("environment: no variables mean one process") {
  CHECK(place({}).world_size == 1);
  CHECK(place({{"RANK", "0"}, {"WORLD_SIZE", "1"}}).world_size == 1);
}

TEST_CASE("environment: by hand, rank 0 serves on MASTER_ADDR") {
  const Placement placement = place(by_hand());
  CHECK(placement.rank == 2);
  CHECK(placement.world_size == 4);
  CHECK(placement.store.str() == "head.invalid:1234");
  CHECK(!placement.local_rank);
  CHECK(!placement.one_host);
  CHECK(!placement.launcher_serves);
  CHECK(place(by_hand(), {{"TORCHELASTIC_USE_AGENT_STORE", "True"}}).launcher_serves);
}

TEST_CASE("a run on one host uses loopback, whatever the host is called") {
  for (const Table& hint : {Table{{"LOCAL_WORLD_SIZE", "4"}}, Table{{"MASTER_ADDR", "localhost"}}}) {
    CHECK(place(by_hand(), hint).one_host);
    CHECK(place(by_hand(), hint).store.host == "127.0.0.1");
  }
  CHECK(!place(by_hand(), {{"LOCAL_WORLD_SIZE", "2"}}).one_host);
}

TEST_CASE("a missing or malformed variable is named") {
  CHECK_ERROR(place(by_hand(), {{"WORLD_SIZE", ""}}), "RANK is set but WORLD_SIZE is not");
  CHECK_ERROR(place(by_hand(), {{"RANK", ""}}), "WORLD_SIZE is set but RANK is not");
  CHECK_ERROR(place(by_hand(), {{"MASTER_ADDR", ""}}), "MASTER_ADDR is not set");
  CHECK_ERROR(place(by_hand(), {{"MASTER_PORT", ""}}), "MASTER_PORT is not set");
  CHECK_ERROR(place(by_hand(), {{"RANK", "4"}}), "RANK=4", "0 to 3");
  for (const char* name : {"RANK", "WORLD_SIZE", "LOCAL_RANK", "MASTER_PORT"}) {
    for (const char* value : {"-1", "two", "1x", "99999999999"})
      CHECK_ERROR(place(by_hand(), {{name, value}}), name + ("=" + std::string(value)));
  }
}

TEST_CASE("environment: mpirun on one host needs no address, and each job gets its own port") {
  const Placement placement = place(open_mpi());
  CHECK(placement.rank == 1);
  CHECK(placement.world_size == 3);
  CHECK(placement.one_host);
  CHECK(place(open_mpi(), {{"OMPI_COMM_WORLD_RANK", "2"}}).store.port == placement.store.port);
  CHECK(place(open_mpi(), {{"PMIX_NAMESPACE", "4243"}}).store.port != placement.store.port);
  CHECK(place(open_mpi(), {{"MASTER_PORT", "4000"}}).store.port == 4000);
  CHECK_ERROR(place(open_mpi(), {{"OMPI_COMM_WORLD_LOCAL_SIZE", "2"}}), "MASTER_ADDR is not set");
}

TEST_CASE("environment: srun's ranks meet on the step's first node") {
  const Placement placement = place(slurm());
  CHECK(placement.rank == 5);
  CHECK(placement.world_size == 8);
  CHECK(placement.local_rank.value_or(-1) == 1);
  for (const auto& [list, first] :
       Table{{"gpu[03-04]", "gpu03"}, {"a,b", "a"}, {"n[7,9],m", "n7"}, {"r[1-2]n[05]", "r1n05"}}) {
    CHECK(place(slurm(), {{"SLURM_STEP_NODELIST", list}}).store.host == first);
  }
}

TEST_CASE("environment: a batch script without srun is one process, and the innermost launcher counts") {
  CHECK(place(slurm(), {{"SLURM_STEP_NUM_TASKS", ""}}).world_size == 1);
  CHECK(place(slurm(), open_mpi()).world_size == 3);
  CHECK(place(slurm(), by_hand()).world_size == 4);
}

TEST_CASE("environment: MPICH's ranks need no address on one host, and are told to give one on several") {
  const Table mpich{{"PMI_RANK", "2"}, {"PMI_SIZE", "3"}, {"MPI_LOCALRANKID", "2"}, {"MPI_LOCALNRANKS", "3"}};
  const Placement placement = place(mpich);
  CHECK(placement.rank == 2);
  CHECK(placement.world_size == 3);
  CHECK(placement.local_rank.value_or(-1) == 2);
  CHECK(placement.one_host);
  CHECK_ERROR(place(mpich, {{"MPI_LOCALNRANKS", "2"}}), "MASTER_ADDR is not set");
  CHECK_ERROR(place({{"PMI_ID", "1"}, {"MPI_LOCALRANKID", "1"}}), "-pmi-port");
  CHECK(place(slurm(), mpich).world_size == 3);
  CHECK(place(slurm(), {{"PMI_RANK", "5"}, {"PMI_SIZE", "8"}}).store.host == "gpu03");  // srun --mpi=pmi2
}

TEST_CASE("environment: the shell of srun --pty is one process, and a program that is its task is a rank") {
  const Table first{{"SLURM_PTY_PORT", "40000"}, {"SLURM_PROCID", "0"}};
  Table task = first;
  task["SLURM_TASK_PID"] = std::to_string(getpgrp());
  CHECK(place(slurm(), first).world_size == 1);
  CHECK(place(slurm(), task).world_size == 8);
  CHECK(place(slurm(), {{"SLURM_PTY_PORT", "40000"}}).world_size == 8);
}

TEST_CASE("environment: srun's tasks have GPUs of their own if their node has enough") {
  CHECK(place(slurm(), {{"SLURM_GPUS_ON_NODE", "4"}}).has_own_gpus);
  CHECK(!place(slurm(), {{"SLURM_GPUS_ON_NODE", "1"}}).has_own_gpus);
  CHECK(!place(slurm(), by_hand()).has_own_gpus);
}
