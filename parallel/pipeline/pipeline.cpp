// Each stage is a task that takes its turns in order, and waits only for what a neighbour sends it. In
// forward_backward the graph is cut between the stages, so a stage's backward is an ordinary pass of its own.
#include "parallel/pipeline.h"

#include <algorithm>

#include "engine/autograd.h"
#include "engine/autograd/formula.h"
#include "engine/backend.h"
#include "engine/require.h"
#include "parallel/pipeline/balance.h"
#include "parallel/pipeline/channel.h"
#include "parallel/replicas/call.h"
#include "parallel/steps.h"

namespace shoal::parallel {

using namespace detail;

namespace {

constexpr std::size_t target_argument = 2;

struct MicroBatch {
  Tensor input;
  std::vector<Tensor> further, targets;  // further inputs, such as a mask
};

// The micro-batches, as views. Targets go to `last`, the device of the loss.
std::vector<MicroBatch> cut(const char* operation, const PipelineBatch& batch, int most, Device last) {
  const std::vector<TensorArgument>& tensors = batch.tensors;
  require(!tensors.empty() && tensors[0].tensor->dim() > 0,
          "Pipeline: the input is a scalar, and has no rows to cut into micro-batches.");
  const BatchLayout layout = layout_of(operation, tensors, 0, target_argument);
  std::vector<MicroBatch> parts(std::clamp<std::int64_t>(layout.rows, 1, most));
  for (std::size_t k = 0; k < tensors.size(); ++k) {
    const bool is_target = tensors[k].argument == target_argument;
    const Tensor& given = *tensors[k].tensor;
    const Tensor tensor = is_target && given.defined() ? given.to(last) : given;
    std::vector<Tensor> pieces(parts.size(), tensor);
    if (layout.dims[k]) pieces = scatter(tensor, std::vector(parts.size(), tensor.device()));
    for (std::size_t i = 0; i < parts.size(); ++i) {
      const Tensor piece = layout.dims[k] && parts.size() > 1 ? as_shard(pieces[i], 0) : pieces[i];
      (k == 0 ? parts[i].input : (is_target ? parts[i].targets : parts[i].further).emplace_back()) = piece;
    }
  }
  return parts;
}

// Some consecutive layers on one device.
struct Stage {
  Tensor forward(const Tensor& input, std::vector<Tensor> further, bool checkpoint) const {
    const bool takes_further = SequentialAccess::takes(*model, first, end, further.size());
    if (!takes_further) further.clear();
    for (Tensor& tensor : further) tensor = tensor.defined() ? tensor.to(device) : tensor;
    const auto layers = [*this, further](const Tensor& x) {
      return SequentialAccess::run(*model, first, end, x, further);
    };
    return checkpoint ? autograd::checkpoint(layers, input.to(device)) : layers(input.to(device));
  }

  const nn::Sequential* model;
  std::size_t first, end;
  Device device;
};

std::vector<Stage> stages_of(const nn::Sequential& model, const std::vector<std::size_t>& bounds,
                             const std::vector<Device>& devices, const MicroBatch& example) {
  require(model.size() == bounds.back(), "Pipeline: the model had {} layers, and now has {}. Make a new Pipeline.",
          bounds.back(), model.size());
  SequentialAccess::require_takes("Pipeline", model, example.further.size());
  std::vector<Stage> stages;
  for (std::size_t s = 0; s < devices.size(); ++s) stages.push_back({&model, bounds[s], bounds[s + 1], devices[s]});
  return stages;
}

Event slot(Turn turn, Device device) {
  const char* name = turn.direction == Direction::forward ? "forward" : "backward";
  return {.activity = Activity::slot, .name = name, .device = device, .index = turn.micro_batch};
}

// A place where the graph is cut. What comes after it starts from a leaf, which collects the gradient there.
class Cut {
 public:
  // Does not keep the tensor's data.
  Tensor make(const Tensor& tensor) {
    if (!tensor.defined() || !tensor.requires_grad()) return tensor;
    before_ = impl(tensor).edge;
    Tensor start = tensor.detach().requires_grad_();
    impl(start).batch = impl(tensor).batch;
    leaf_ = impl(start).edge.node;
    leaf_->as_leaf()->holds_rows = false;  // the gradient that arrives here is weighted already
    report_role(start, Role::activation);  // a leaf, but no parameter
    return start;
  }
  // Where the backward pass goes on, with no gradient if none has arrived.
  Root take_root() {
    Tensor gradient = leaf_ ? std::move(leaf_->as_leaf()->grad) : Tensor();
    if (gradient.defined()) report_role(gradient, Role::activation);
    return {std::move(before_), gradient};
  }

 private:
  Edge before_;
  std::shared_ptr<Node> leaf_;
};

void backward_from(std::vector<Root> roots) {
  std::erase_if(roots, [](const Root& root) { return !root.grad.defined(); });
  run_backward(std::move(roots));
}

}  // namespace

Pipeline::Pipeline(nn::Sequential& model, std::vector<Device> devices, PipelineOptions options)
    : model_(&model),
      devices_(std::move(devices)),
      options_(std::move(options)),
      bounds_(stage_bounds(model, devices_.size(), options_.balance)) {
  require(options_.micro_batches > 0, "Pipeline: micro_batches is {}, but must be at least 1.", options_.micro_batches);
  for (const Device device : devices_) backend(device);  // if a GPU is missing, no layer moves
  for (std::size_t stage = 0; stage < devices_.size(); ++stage) {
    for (std::size_t i = bounds_[stage]; i < bounds_[stage + 1]; ++i) model[i].to(devices_[stage]);
  }
}

Tensor Pipeline::forward(const Tensor& input) {
  std::tuple batch{input};
  return run_forward({tensors_in(batch)});
}

Tensor Pipeline::run_forward(const PipelineBatch& batch) {
  const std::vector<MicroBatch> parts = cut("Pipeline", batch, options_.micro_batches, devices_.back());
  const std::vector<Stage> stages = stages_of(*model_, bounds_, devices_, parts[0]);
  std::vector<std::optional<Tensor>> outputs(parts.size());
  Channel channel(devices_, parts.size());
  channel.run([&](std::size_t s) {
    for (int i = 0; i < std::ssize(parts); ++i) {
      const Turn turn{Direction::forward, i};
      const Tensor arrived = s == 0 ? parts[i].input : channel.receive(s, turn);
      const Span span(slot(turn, devices_[s]));
      const Tensor output = stages[s].forward(arrived, parts[i].further, options_.checkpoint);
      if (s + 1 < stages.size()) {
        channel.send(s + 1, turn, output);
      } else {
        outputs[i] = output.to(devices_[s]);
      }
    }
  });
  if (outputs.size() == 1) return *outputs[0];
  require(outputs[0]->dim() > 0,
          "Pipeline: the model's output is a scalar, which has no rows to join. For a loss, use forward_backward.");
  return gather_each(outputs, batch.tensors, devices_.back(), 0);
}

Tensor Pipeline::run_schedule(const PipelineBatch& batch) {
  constexpr const char* operation = "Pipeline::forward_backward";
  require(task_context().recording, "{}: called under NoGrad. To evaluate, use forward().", operation);
  std::vector<MicroBatch> parts = cut(operation, batch, options_.micro_batches, devices_.back());
  const std::vector<Stage> stages = stages_of(*model_, bounds_, devices_, parts[0]);
  const int count = static_cast<int>(parts.size());

  // What made the batch gets its gradient at the end, in one pass.
  std::vector<Cut> sources;
  for (MicroBatch& part : parts) {
    part.input = sources.emplace_back().make(part.input);
    for (Tensor& target : part.targets) target = sources.emplace_back().make(target);
    require(!should_record(part.further), "{}: only the first input may need a gradient. Detach the others.",
            operation);
  }

  LossJoin join(operation, options_.reduction);
  const auto plan = [&](const Tensor& first_output) {
    join.plan(count, [&](int i) {
      std::tuple asked{first_output, parts[i].targets};
      std::vector<TensorArgument> output, targets;
      find_tensors(std::get<0>(asked), output);
      find_tensors(std::get<1>(asked), targets);
      join.make_placeholders(output, targets, parts[i].input.size(0), 0);
      return batch.criterion(std::get<0>(asked), std::get<1>(asked));
    });
  };

  Tensor loss;
  Channel channel(devices_, count);
  channel.run([&](std::size_t s) {
    const bool first = s == 0, last = s + 1 == stages.size();
    std::vector<Cut> inputs(count);
    std::vector<Edge> outputs(count);  // the graph without the output, of which the next stage has a copy
    std::vector<Tensor> losses(count);

    const auto forward = [&](Turn turn, bool checkpoint) {
      const int i = turn.micro_batch;
      const Tensor x = first ? parts[i].input : inputs[i].make(channel.receive(s, turn));
      const Span span(slot(turn, devices_[s]));
      Tensor output = stages[s].forward(x, parts[i].further, checkpoint);
      if (last) {
        if (count > 1) mark_rows({{&output, false, 0}}, parts[i].input.size(0), 0);
        if (i == 0) plan(output);
        losses[i] = join.part_of(i, {batch.criterion(output, parts[i].targets)});
      } else {
        if (count > 1) warn_if_nonlinear("Pipeline", output);
        outputs[i] = impl(output).edge;
        channel.send(s + 1, turn, output);
      }
    };
    const auto backward = [&](Turn turn) {
      const int i = turn.micro_batch;
      const Tensor gradient = last ? Tensor() : channel.receive(s, turn);
      const Span span(slot(turn, devices_[s]));
      if (last) {
        loss = join.backward(std::exchange(losses[i], {}));
      } else {
        backward_from({{std::move(outputs[i]), gradient}});
      }
      if (!first) channel.send(s - 1, turn, inputs[i].take_root().grad);
    };

    const std::vector<Turn> turns = options_.schedule == Schedule::gpipe
                                        ? gpipe(count)
                                        : one_f_one_b(count, static_cast<int>(s), static_cast<int>(stages.size()));
    for (auto turn = turns.begin(); turn != turns.end(); ++turn) {
      if (turn->direction == Direction::backward) {
        backward(*turn);
      } else {  // dropping activations that the very next turn needs would save nothing
        forward(*turn, options_.checkpoint && turn[1] != Turn{Direction::backward, turn->micro_batch});
      }
    }
  });
  std::vector<Root> roots;
  for (Cut& source : sources) roots.push_back(source.take_root());
  // A wrapper that made the input weighs this pass as it would the loss.
  if (const Tensor& input = *batch.tensors[0].tensor; roots[0].grad.defined() && impl(input).batch.is_shard())
    join.mark_gradient(roots[0].grad, rows_behind(input));
  backward_from(std::move(roots));
  return loss;
}

}  // namespace shoal::parallel
