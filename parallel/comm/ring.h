// The collectives, built from one move: send a tensor to one rank while receiving from another.
#pragma once

#include <vector>

#include "parallel/comm/communicator.h"

namespace shoal::detail {

// A subclass supplies send_recv(), which must be complete on return.
class Ring : public Communicator {
 public:
  Ring(Control& control, std::vector<Device> devices);

  Pending all_reduce(const Tensor& buffer, ReduceOp op) override;
  Pending broadcast(const Tensor& buffer, int root) final;
  Pending all_gather(const Tensor& buffer, Bounds bounds) override;
  Pending reduce_scatter(const Tensor& buffer, Bounds bounds, ReduceOp op) override;

 protected:
  Control& control() const { return *control_; }
  Device device_of(int rank) const { return devices_[rank]; }

 private:
  // The rank `distance` places after this one; before it, if negative.
  int neighbour(int distance) const { return ((rank_ + distance) % size_ + size_) % size_; }
  void pass_on(const char* phase, int step, const Tensor& outgoing, const Tensor& incoming);

  Control* control_;
  std::vector<Device> devices_;
  int rank_, size_;
};

// Joins `arrived` into `own`, element by element.
void reduce_into(const Tensor& own, const Tensor& arrived, ReduceOp op);

}  // namespace shoal::detail
