// What loss() and forward_backward() share under every strategy: calling a criterion on each shard, and joining the
// results exactly. distributed/shares.h explains how.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "../ops/loss.h"
#include "nested.h"
#include "process_group.h"

namespace shoal::detail {

// The criterion's result on one shard, and its own count if it has one.
struct ShardLoss {
  Tensor loss, count{};
};
ShardLoss evaluate_criterion(const Criterion& criterion, const Tensor& output, const Tensor& target);

// criterion(output, target), or with a tuple's targets as arguments of their own.
template <class F, class Output, class Target>
ShardLoss evaluate(const F& criterion, const Output& output, const Target& target) {
  if constexpr (std::same_as<F, Criterion>) {
    return evaluate_criterion(criterion, output, target);
  } else {
    std::decay_t<const F&> own = criterion;  // it may be a mutable lambda
    return {one_number(call_with(own, target, output))};
  }
}

// The rows of the first argument that is marked as a shard.
std::optional<std::int64_t> shard_rows(const std::vector<TensorArgument>& arguments);
// A forward may lose track of the batch, as by moving it away and back. Marks the results that have the shard's rows.
void mark_rows(const std::vector<TensorArgument>& results, std::int64_t rows, int dim);

// forward_with(), and then that.
template <class M, class Input>
auto forward_shard(M& module, const Input& input, int dim) {
  auto output = forward_with(module, input);
  std::tuple<Input> arguments(input);
  std::vector<TensorArgument> results;
  find_tensors<Search::any>(output, results);
  if (const auto rows = shard_rows(tensors_in(arguments))) mark_rows(results, *rows, dim);
  return output;
}

// Lives for one call of loss() or forward_backward().
class LossJoin {
 public:
  LossJoin(const char* operation, Reduction reduction, std::optional<parallel::ProcessGroup> group = {});
  ~LossJoin();

  // This rank's part of the whole loss, from the losses of its shards. It is on the first shard's device, unless told.
  Tensor part(const std::vector<ShardLoss>& shards, std::optional<Device> device = {});

  // Micro-batches run backward before the later ones have run forward, so their counts are needed beforehand.
  // ask(i) calls the criterion with the target of micro-batch i and a placeholder output.
  void plan(int micro_batches, const std::function<ShardLoss(int)>& ask);
  // The part of one micro-batch, after plan().
  Tensor part_of(int micro_batch, const std::vector<ShardLoss>& shards);
  // backward() of such a part, which is weighted already. Gives the sum of the parts so far.
  Tensor backward(const Tensor& part);
  // Throws `error` again, with its cause: a micro-batch had no rows.
  [[noreturn]] void fail_when_empty(const std::exception& error) const;

  // Tells a gradient of the whole loss how many items that has, for a strategy that goes on from it.
  void mark_gradient(const Tensor& grad, std::int64_t rows) const;

  // Replaces the outputs of some shard by zeros for `rows` rows, which take no memory, and moves the targets to them.
  void make_placeholders(const std::vector<TensorArgument>& outputs, const std::vector<TensorArgument>& targets,
                         std::int64_t rows, int dim) const;
  // Cuts the tensors to micro-batch `index` of `count`, which may be empty, and gives its rows. Those of argument 2
  // are targets. Without a group, `count` is first lowered to the number of rows.
  std::int64_t cut(const std::vector<TensorArgument>& tensors, int index, int& count, int dim) const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

// Forward and backward, one micro-batch after the other. losses_of(i, input, target, show_output) gives the shards'
// losses, and shows the first shard's output. Returns this rank's part of the whole loss.
template <class F, class Input, class Target, class LossesOf>
Tensor accumulate(LossJoin& join, const F& criterion, const Input& input, const Target& target, int count, int dim,
                  const LossesOf& losses_of) {
  const auto micro_batch = [&](int index) {
    std::pair<std::tuple<Input, Target>, std::int64_t> cut{{input, target}, 0};
    cut.second = join.cut(tensors_in(cut.first), index, count, dim);
    return cut;
  };
  std::function<ShardLoss(int)> ask;
  const auto show_output = [&](const auto& output) {
    if (ask) return;
    ask = [&, model = output](int index) {
      auto [batch, rows] = micro_batch(index);
      auto placeholder = model;
      std::vector<TensorArgument> tensors;
      find_tensors<Search::results>(placeholder, tensors);
      std::vector<TensorArgument> targets;
      find_tensors(std::get<1>(batch), targets);
      join.make_placeholders(tensors, targets, rows, dim);
      return evaluate(criterion, placeholder, std::get<1>(batch));
    };
  };
  Tensor total;
  for (int index = 0; index == 0 || index < count; ++index) {
    const auto [batch, rows] = micro_batch(index);
    std::vector<ShardLoss> losses;
    try {
      losses = losses_of(index, std::get<0>(batch), std::get<1>(batch), show_output);
    } catch (const Error& error) {
      if (rows == 0 && count > 1) join.fail_when_empty(error);
      throw;
    }
    if (index == 0) join.plan(count, std::exchange(ask, [](int) { return ShardLoss{}; }));
    total = join.backward(join.part_of(index, losses));
  }
  return total;
}

}  // namespace shoal::detail
