// Groups of ranks, as threads or as processes, and the collectives between them.
#pragma once

#include <chrono>
#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "../engine/tensor.h"

namespace shoal::detail {
class Group;
class AsyncCall;
struct GroupAccess;
}  // namespace shoal::detail

namespace shoal::parallel {

// How all_reduce joins the ranks' values. On boolean tensors sum and max are "or", and min is "and".
enum class ReduceOp { sum, mean, max, min };

// A collective under way. Leave its tensor alone until wait() has returned. Dropping the last copy waits too.
class [[nodiscard]] Work {
 public:
  // Throws what the collective would have thrown.
  void wait();

 private:
  friend class ProcessGroup;
  std::shared_ptr<detail::AsyncCall> call_;
};

// A handle on one rank's membership of a group. A collective that the ranks disagree on, that a rank has left or that
// outlasts the time-out is an Error on every rank, naming the rank at fault. Calls take effect in the order made.
class ProcessGroup {
 public:
  // This rank's number from 0, and how many there are.
  int rank() const;
  int size() const;
  // Where this rank computes. A tensor on another device goes through a copy on this one.
  Device device() const;

  // In place; every rank gets the same bits.
  void all_reduce(Tensor tensor, ReduceOp op = ReduceOp::sum) const;
  Work all_reduce_async(Tensor tensor, ReduceOp op = ReduceOp::sum) const;
  // The sum over the ranks, as a new tensor. Differentiable: its gradient is the sum of the ranks' gradients.
  Tensor all_sum(const Tensor& tensor) const;
  // In place; takes parameters too.
  void broadcast(Tensor tensor, int root = 0) const;
  // Joins the ranks' tensors along dimension 0, whose size may differ. Differentiable.
  Tensor all_gather(const Tensor& tensor) const;
  // This rank's rows of the sum, dealt as evenly as they go. Differentiable.
  Tensor reduce_scatter(const Tensor& tensor) const;

  // Waits for the matching recv, so a ring uses send_recv. Only values travel, never a gradient.
  void send(const Tensor& tensor, int to) const;
  // The tensor arrives on device(), with the sender's shape and dtype.
  Tensor recv(int from) const;
  Tensor send_recv(const Tensor& tensor, int to, int from) const;
  // Returns when every rank has called it.
  void barrier() const;

  // A collective. Gives the group of the ranks that pass the same color, numbered by key and then by their rank here.
  // Its Errors name ranks as the launcher does, by their numbers in the whole job.
  ProcessGroup split(int color, int key = 0) const;

 private:
  friend struct detail::GroupAccess;
  explicit ProcessGroup(std::shared_ptr<detail::Group> group) : group_(std::move(group)) {}
  std::shared_ptr<detail::Group> group_;
};

// The time-out bounds each wait for another rank, and the wait for all of them to start.
struct GroupOptions {
  std::optional<Device> device{};  // cuda:(local rank) where there are GPUs, else cpu:0
  std::chrono::milliseconds timeout = std::chrono::minutes(10);
};

// One rank per process, found from the environment (shoal-run, torchrun, mpirun, srun, or RANK, WORLD_SIZE,
// MASTER_ADDR and MASTER_PORT by hand). With none of them: a group of one. Makes the rank's device current.
ProcessGroup init_process_group(GroupOptions options = {});

// One rank per thread, in this process. Returns when all have, or throws the first failure.
void spawn(const std::vector<Device>& devices, std::function<void(ProcessGroup&)> rank_main, GroupOptions options = {});

// While one lives, SIGTERM and Ctrl-C do not end the process, but ask it to stop. A second Ctrl-C ends it at once.
class Interruption {
 public:
  [[nodiscard]] explicit Interruption(std::optional<ProcessGroup> group = {});
  Interruption(const Interruption&) = delete;
  Interruption& operator=(const Interruption&) = delete;
  ~Interruption();

  // Whether either signal has come. With a group it is a collective, and true on all ranks if any has had one.
  bool requested() const;

 private:
  std::optional<ProcessGroup> group_;
};

}  // namespace shoal::parallel
