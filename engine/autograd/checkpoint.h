// autograd::checkpoint. It records the ordinary graph but drops what the ops save; the first gradient that needs one
// of those tensors runs the body again, and the tensors saved by that run stand in, matched by their order.
#pragma once

#include <functional>
#include <memory>
#include <mutex>
#include <vector>

#include "engine/autograd/graph.h"
#include "engine/function_ref.h"

namespace shoal::detail {

class Checkpoint : public std::enable_shared_from_this<Checkpoint> {
 public:
  Checkpoint(std::function<Tensor(const Tensor&)> body, const Tensor& input);

  // The first run.
  Tensor run(const Tensor& input);
  // Notes an op's inputs. None of them may change in place between the two runs.
  void use(std::span<const Tensor> inputs);
  // Takes over a tensor that an op saves, and returns the way to get it back.
  std::function<Tensor()> save(const Tensor& tensor);

  // compute() in a body's first run, and that result again, outside the graph, in the second. For what cannot be
  // repeated alone, such as an exchange with other replicas.
  static Tensor once(FunctionRef<Tensor()> compute);

 private:
  struct Entry {
    Shape shape;
    DType dtype;
    Device device;
    std::weak_ptr<Saved> holder;  // owned by the node that needs it, so it goes when that has run
  };
  void replay();

  std::function<Tensor(const Tensor&)> body_;
  Saved input_;
  bool input_requires_grad_;
  TaskContext state_;  // as the body first saw it
  std::vector<Entry> entries_;
  std::vector<std::pair<std::weak_ptr<Storage>, std::uint64_t>> versions_;
  std::vector<Tensor> results_;  // of once()
  Tensor sample_;                // of the first run's output: a second run that differs here did other work
  bool first_run_ = true;
  std::size_t next_entry_ = 0, next_result_ = 0;
  bool replayed_ = false;
  std::mutex mutex_;
};

}  // namespace shoal::detail
