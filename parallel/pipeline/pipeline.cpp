// Each stage is a task that takes its turns in order, and waits only for what a neighbour sends it. In
// forward_backward the graph is cut between the stages, so a stage's backward is an ordinary pass of its own.
#include "parallel/pipeline.h"

#include <algorithm>

#include "engine/autograd/formula.h"
#include "engine/backend.h"
#include "engine/require.h"
#include "nn/tree.h"
#include "parallel/pipeline/balance.h"
#include "parallel/pipeline/channel.h"
#include "parallel/pipeline/ranks.h"
#include "parallel/pipeline/stages.h"
#include "parallel/replicas/call.h"
#include "parallel/steps.h"

namespace shoal::parallel {

using namespace detail;

namespace {

constexpr std::size_t target_argument = 2;

struct MicroBatch {
  Activations inputs;
  std::vector<Tensor> targets;
};

// The micro-batches, as views. Targets go to `last`, the device of the loss. Ranks must all have the same number, so
// theirs may be empty.
std::vector<MicroBatch> micro_batches_of(const char* operation, const PipelineBatch& batch, int most, Device last,
                                         bool of_rank) {
  const std::vector<TensorArgument>& tensors = batch.tensors;
  require(!tensors.empty() && tensors[0].tensor->dim() > 0,
          "Pipeline: the input is a scalar, and has no rows to cut into micro-batches.");
  const BatchLayout layout = layout_of(operation, tensors, 0, target_argument);
  std::vector<MicroBatch> parts(of_rank ? most : std::clamp<std::int64_t>(layout.rows, 1, most));
  for (std::size_t k = 0; k < tensors.size(); ++k) {
    const bool is_target = tensors[k].argument == target_argument;
    const Tensor& given = *tensors[k].tensor;
    const Tensor tensor = is_target && given.defined() ? given.to(last) : given;
    std::vector<Tensor> pieces(parts.size(), tensor);
    if (layout.dims[k]) pieces = scatter(tensor, std::vector(parts.size(), tensor.device()));
    while (pieces.size() < parts.size()) pieces.push_back(tensor.narrow(0, 0, 0));
    const bool is_shard = layout.dims[k] && (of_rank || parts.size() > 1);
    for (std::size_t i = 0; i < parts.size(); ++i)
      (is_target ? parts[i].targets : parts[i].inputs)
          .push_back(is_shard ? as_shard(pieces[i], 0, parts.size() > 1) : pieces[i]);
  }
  return parts;
}

Event slot(Turn turn, Device device) {
  const char* name = turn.direction == Direction::forward ? "forward" : "backward";
  return {.activity = Activity::slot, .name = name, .device = device, .index = turn.micro_batch};
}

std::vector<std::size_t> checked_bounds(nn::Sequential& model, const std::vector<Device>& devices,
                                        const PipelineOptions& options) {
  require(options.micro_batches > 0, "Pipeline: micro_batches is {}, but must be at least 1.", options.micro_batches);
  for (const Device device : devices) backend(device);  // if a GPU is missing, no layer moves
  return stage_bounds(model, devices.size(), options.balance);
}

}  // namespace

Pipeline::Pipeline(nn::Sequential& model, std::vector<Device> devices, PipelineOptions options)
    : model_(&model),
      devices_(std::move(devices)),
      options_(std::move(options)),
      bounds_(checked_bounds(model, devices_, options_)) {
  move_layers();
}

Pipeline::Pipeline(nn::Sequential& model, std::vector<Device> devices, const ProcessGroup& group,
                   PipelineOptions options)
    : model_(&model),
      devices_(std::move(devices)),
      options_(std::move(options)),
      bounds_(checked_bounds(model, devices_, options_)) {
  distributed_.emplace(
      model, group,
      DistributedOptions{
          .bucket_bytes = options_.bucket_bytes, .sync_batch_norm = false, .reduction = options_.reduction},
      "Pipeline", [this] { move_layers(); });
}

// From the last to the first, so a tied tensor ends on its first stage's device.
void Pipeline::move_layers() const {
  ModuleTree(*model_).name_parameters();  // by their full names, for a trace
  for (std::size_t stage = devices_.size(); stage-- > 0;) {
    for (std::size_t i = bounds_[stage]; i < bounds_[stage + 1]; ++i) (*model_)[i].to(devices_[stage]);
  }
}

void Pipeline::add_parameters(const std::vector<Tensor>& parameters) {
  if (distributed_) distributed_->add_parameters(parameters);
}

void Pipeline::check_sync() {
  if (distributed_) distributed_->check_sync();
}

Tensor Pipeline::forward(const Tensor& input) {
  std::tuple batch{input};
  return run_forward({tensors_in(batch)});
}

// The graph stays whole, so its backward pass is an ordinary one, also for DistributedDataParallel.
Tensor Pipeline::run_forward(const PipelineBatch& batch) {
  std::optional<Distributed::Call> call;
  if (distributed_) call.emplace(*distributed_, batch.tensors);
  const std::vector<MicroBatch> parts =
      micro_batches_of("Pipeline", batch, options_.micro_batches, devices_.back(), false);
  const Stages stages(*model_, bounds_, devices_);
  SequentialAccess::require_takes("Pipeline", *model_, parts[0].inputs.size());
  std::vector<std::optional<Tensor>> outputs(parts.size());
  Channel channel(devices_, parts.size());
  channel.run([&](std::size_t s) {
    for (int i = 0; i < std::ssize(parts); ++i) {
      const Turn turn{Direction::forward, i};
      Activations arrived = s == 0 ? parts[i].inputs : channel.receive(s, turn);
      const Span span(slot(turn, devices_[s]));
      const Activations results = stages[s].forward(std::move(arrived), options_.checkpoint);
      if (s + 1 < devices_.size()) {
        channel.send(s + 1, turn, results);
      } else {
        outputs[i] = results[0].to(devices_[s]);
      }
    }
  });
  stages.write_back();
  require(outputs.size() == 1 || outputs[0]->dim() > 0,
          "Pipeline: the model's output is a scalar, which has no rows to join. For a loss, use forward_backward.");
  Tensor output = outputs.size() == 1 ? *outputs[0] : gather_each(outputs, batch.tensors, devices_.back(), 0);
  if (call) call->finish({{&output, false, 0}});
  return output;
}

Tensor Pipeline::run_schedule(const PipelineBatch& batch) {
  constexpr const char* operation = "Pipeline::forward_backward";
  require(task_context().recording, "{}: called under NoGrad. To evaluate, use forward().", operation);
  const std::optional<ProcessGroup> peers = distributed_ ? distributed_->peers() : std::nullopt;
  std::optional<RankStep> ranks;
  if (peers) ranks.emplace(*distributed_, batch.tensors);
  std::vector<MicroBatch> parts =
      micro_batches_of(operation, batch, options_.micro_batches, devices_.back(), peers.has_value());
  const int count = static_cast<int>(parts.size());
  const bool sharded = count > 1 || peers;

  // Tied weights, and what made the batch, get their gradients at the end, each in one pass.
  Cut tied(Role::parameter), sources;
  const Stages stages(*model_, bounds_, devices_, &tied, ranks ? ranks->observer() : nullptr);
  SequentialAccess::require_takes("Pipeline", *model_, parts[0].inputs.size());
  for (MicroBatch& part : parts) {
    for (Tensor& input : part.inputs) input = sources.add(input);
    for (Tensor& target : part.targets) target = sources.add(target);
  }

  LossJoin join(operation, options_.reduction, peers);
  const auto plan = [&](const Tensor& first_output) {
    join.plan(count, [&](int i) {
      std::tuple asked{first_output, parts[i].targets};
      std::vector<TensorArgument> output, targets;
      find_tensors(std::get<0>(asked), output);
      find_tensors(std::get<1>(asked), targets);
      join.make_placeholders(output, targets, parts[i].inputs[0].size(0), 0);
      return batch.criterion(std::get<0>(asked), std::get<1>(asked));
    });
  };

  Tensor loss;
  Channel channel(devices_, count);
  channel.run([&](std::size_t s) {
    const bool first = s == 0, last = s + 1 == devices_.size();
    std::vector<Cut> inputs(count);
    std::vector<std::vector<Root>> outputs(count);  // the graph without the outputs, of which the next stage has copies
    std::vector<Tensor> losses(count);

    const auto forward = [&](Turn turn, bool checkpoint) {
      const int i = turn.micro_batch;
      Activations arrived = first ? parts[i].inputs : channel.receive(s, turn);
      for (Tensor& tensor : arrived) tensor = first ? tensor : inputs[i].add(tensor);
      const Span span(slot(turn, devices_[s]));
      Activations results = stages[s].forward(std::move(arrived), checkpoint);
      if (last) {
        Tensor& output = results[0];
        if (sharded) mark_rows({{&output, false, 0}}, parts[i].inputs[0].size(0), 0);
        if (i == 0) plan(output);
        losses[i] = join.part_of(i, {batch.criterion(output, parts[i].targets)});
      } else {
        for (const Tensor& result : results) {
          if (sharded && result.defined()) warn_if_nonlinear("Pipeline", result);
          outputs[i].push_back({result.defined() ? impl(result).edge : Edge(), {}});
        }
        channel.send(s + 1, turn, results);
      }
    };
    const auto backward = [&](Turn turn) {
      const int i = turn.micro_batch;
      std::vector<Tensor> gradients = last ? Gradients() : channel.receive(s, turn);
      const Span span(slot(turn, devices_[s]));
      if (last) {
        loss = join.backward(std::exchange(losses[i], {}));
      } else {
        for (std::size_t k = 0; k < gradients.size(); ++k) outputs[i][k].grad = std::move(gradients[k]);
        backward_from(std::move(outputs[i]));
      }
      gradients.clear();
      for (const Root& root : inputs[i].take_roots()) gradients.push_back(root.grad);
      if (!first) channel.send(s - 1, turn, gradients);
    };

    const std::vector<Turn> turns = options_.schedule == Schedule::gpipe
                                        ? gpipe(count)
                                        : one_f_one_b(count, static_cast<int>(s), static_cast<int>(devices_.size()));
    for (auto turn = turns.begin(); turn != turns.end(); ++turn) {
      if (turn->direction == Direction::backward) {
        backward(*turn);
      } else {  // dropping activations that the very next turn needs would save nothing
        forward(*turn, options_.checkpoint && turn[1] != Turn{Direction::backward, turn->micro_batch});
      }
    }
  });
  stages.write_back();
  backward_from(tied.take_roots());

  std::vector<Root> roots = sources.take_roots();
  if (ranks) {
    ranks->finish(std::move(roots));
    return distributed_->sum_parts(loss);
  }
  // A wrapper that made an input weighs this pass as it would the loss.
  const auto lead = std::ranges::find_if(roots, [](const Root& root) { return root.grad.defined(); });
  if (lead != roots.end()) {
    const Tensor& source = *batch.tensors[(lead - roots.begin()) % batch.tensors.size()].tensor;
    if (impl(source).batch.is_shard()) join.mark_gradient(lead->grad, rows_behind(source));
  }
  backward_from(std::move(roots));
  return loss;
}

}  // namespace shoal::parallel
