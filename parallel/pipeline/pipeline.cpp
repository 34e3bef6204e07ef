// Each stage is a task that takes its turns in order, and waits only for what a neighbour sends it. In
// forward_backward the graph is cut between the stages, so a stage's backward is an ordinary backward() of its own.
#include "parallel/pipeline.h"

#include <algorithm>
#include <atomic>
#include <numeric>

#include "engine/autograd.h"
#include "engine/autograd/graph.h"
#include "engine/backend.h"
#include "engine/copy.h"
#include "engine/require.h"
#include "engine/runtime/recorder.h"
#include "engine/runtime/signal.h"
#include "engine/runtime/workers.h"
#include "ops/math.h"
#include "parallel/pipeline/balance.h"
#include "parallel/pipeline/schedule.h"
#include "parallel/steps.h"

namespace shoal::parallel {

using namespace detail;

namespace {

// Runs the stages of one call, and carries activations forward and gradients backward between them.
class Relay {
 public:
  Relay(const std::vector<Device>& devices, std::size_t micro_batches)
      : devices_(devices), boxes_(2 * devices.size() * micro_batches), signals_(devices.size()) {}

  void run(FunctionRef<void(std::size_t)> stage_main) {
    const auto task = [&](std::size_t stage) {
      try {
        stage_main(stage);
      } catch (...) {
        failed_ = true;
        for (Signal& signal : signals_) signal.notify();
        throw;
      }
    };
    run_tasks(devices_, task, "stage");
  }

  // Gives `stage` the tensor that it needs for a turn. An undefined one says that there is no gradient.
  void send(std::size_t stage, Turn turn, const Tensor& tensor) {
    Box& box = box_of(stage, turn);
    if (tensor.defined()) box.tensor = tensor.to(devices_[stage]);
    box.full = true;
    signals_[stage].notify();
  }

  Tensor receive(std::size_t stage, Turn turn) {
    Box& box = box_of(stage, turn);
    if (!box.full) {
      const char* what = turn.direction == Direction::forward ? "activation" : "gradient";
      const Span span({.activity = Activity::wait, .name = what, .device = devices_[stage], .index = turn.micro_batch});
      signals_[stage].wait_until([&] { return box.full || failed_; });
    }
    if (failed_) throw Abandoned("another stage has failed.");
    return std::move(box.tensor);
  }

 private:
  struct Box {
    Tensor tensor;
    std::atomic<bool> full = false;
  };

  Box& box_of(std::size_t stage, Turn turn) {
    return boxes_[2 * (turn.micro_batch * devices_.size() + stage) + static_cast<std::size_t>(turn.direction)];
  }

  const std::vector<Device>& devices_;
  std::vector<Box> boxes_;
  std::vector<Signal> signals_;
  std::atomic<bool> failed_ = false;
};

Event slot(Turn turn, Device device) {
  const char* name = turn.direction == Direction::forward ? "forward" : "backward";
  return {.activity = Activity::slot, .name = name, .device = device, .index = turn.micro_batch};
}

// Where a stage's graph begins. It collects the gradient of the tensor that came in, and does not keep that tensor.
class Inlet {
 public:
  Tensor open(const Tensor& tensor) {
    if (!tensor.requires_grad()) return tensor;
    Tensor start = tensor.detach().requires_grad_();
    leaf_ = impl(start).edge.node;
    report_role(start, Role::activation);  // a leaf, but no parameter
    return start;
  }
  Tensor take_gradient() {
    Tensor gradient = leaf_ ? std::move(leaf_->as_leaf()->grad) : Tensor();
    if (gradient.defined()) report_role(gradient, Role::activation);
    return gradient;
  }

 private:
  std::shared_ptr<Node> leaf_;
};

// Where a stage's graph ends. It keeps the graph but not the output, which the next stage has a copy of.
class Outlet {
 public:
  void close(const Tensor& output) {
    end_ = record("pipeline", empty({0}, output), {output},
                  [this](const Tensor& /*none*/) { return Gradients{std::move(gradient_)}; });
  }
  void backward(Tensor gradient) {
    const Tensor end = std::move(end_);
    gradient_ = std::move(gradient);
    if (gradient_.defined()) end.backward(end.detach());
  }

 private:
  Tensor end_, gradient_;
};

// One backward pass from all of `tensors`, which may share a graph.
void backward_into(const std::vector<Tensor>& tensors, std::vector<Inlet>& inlets) {
  if (!should_record(tensors)) return;
  const Tensor end = empty({0}, DType::float32, tensors[0].device());
  record_many("pipeline", {&end, 1}, tensors, [&](Gradients& /*none*/, const Node& /*node*/) {
    Gradients gradients;
    for (Inlet& inlet : inlets) gradients.push_back(inlet.take_gradient());
    return gradients;
  });
  end.backward(end.detach());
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

std::vector<Tensor> Pipeline::cut(const Tensor& input) const {
  require(model_->size() == bounds_.back(), "Pipeline: the model had {} layers, and now has {}. Make a new Pipeline.",
          bounds_.back(), model_->size());
  require(input.dim() > 0, "Pipeline: the input is a scalar, and has no rows to cut into micro-batches.");
  const auto count = std::clamp<std::int64_t>(input.size(0), 1, options_.micro_batches);
  return scatter(input, std::vector(count, input.device()));
}

Tensor Pipeline::run_stage(std::size_t stage, const Tensor& input, bool checkpoint) const {
  const auto layers = [model = model_, first = bounds_[stage], end = bounds_[stage + 1]](Tensor x) {
    for (std::size_t i = first; i < end; ++i) x = SequentialAccess::layers(*model)[i].forward(x);
    return x;
  };
  return checkpoint ? autograd::checkpoint(layers, input) : layers(input);
}

Tensor Pipeline::forward(const Tensor& input) {
  const std::vector<Tensor> inputs = cut(input);
  std::vector<Tensor> outputs(inputs.size());
  Relay relay(devices_, inputs.size());
  relay.run([&](std::size_t stage) {
    for (int i = 0; i < std::ssize(inputs); ++i) {
      const Turn turn{Direction::forward, i};
      const Tensor arrived = stage == 0 ? inputs[i] : relay.receive(stage, turn);
      const Span span(slot(turn, devices_[stage]));
      const Tensor output = run_stage(stage, arrived.to(devices_[stage]), options_.checkpoint);
      if (stage + 1 < devices_.size()) {
        relay.send(stage + 1, turn, output);
      } else {
        outputs[i] = output.to(devices_[stage]);
      }
    }
  });
  if (outputs.size() == 1) return outputs[0];
  require(outputs[0].dim() > 0,
          "Pipeline: the model's output is a scalar, which has no rows to join. For a loss, use forward_backward.");
  return gather(outputs, devices_.back());
}

Tensor Pipeline::forward_backward(const Criterion& criterion, const Tensor& input, const Tensor& target) {
  require(task_context().recording, "Pipeline::forward_backward: called under NoGrad. To evaluate, use forward().");
  std::vector<Tensor> parts = cut(input);  // the inputs, then the targets
  require(target.dim() > 0 && target.size(0) == input.size(0),
          "Pipeline::forward_backward: the input {} and the target {} must have the same number of rows.",
          input.shape(), target.shape());
  const int count = static_cast<int>(parts.size()), stages = static_cast<int>(devices_.size());
  for (const Tensor& part : cut(target.to(devices_.back()))) parts.push_back(part);
  std::vector<Inlet> sources(parts.size());

  // A micro-batch's share of the loss is known beforehand, so no gradient has to be scaled afterwards.
  const DeviceGuard last_device(devices_.back());
  std::vector<Tensor> items;
  for (int i = 0; i < count; ++i) items.push_back(Parts::count(criterion, parts[count + i]));
  const Tensor all_items = std::accumulate(items.begin() + 1, items.end(), items[0]);
  Tensor loss;

  Relay relay(devices_, count);
  relay.run([&](std::size_t stage) {
    const bool first = stage == 0, last = stage + 1 == devices_.size();
    std::vector<Inlet> inlets(count);
    std::vector<Outlet> outlets(count);
    std::vector<Tensor> shares(count);

    const auto forward = [&](Turn turn, bool checkpoint) {
      const int i = turn.micro_batch;
      const Tensor x = first ? sources[i].open(parts[i]) : inlets[i].open(relay.receive(stage, turn));
      const Span span(slot(turn, devices_[stage]));
      const Tensor output = run_stage(stage, x.to(devices_[stage]), checkpoint);
      if (!last) {
        outlets[i].close(output);
        return relay.send(stage + 1, turn, output);
      }
      const Tensor total = Parts::total(criterion, output, sources[count + i].open(parts[count + i]), items[i]);
      shares[i] = total / all_items.to(total.dtype());
      loss = loss.defined() ? loss + shares[i].detach() : shares[i].detach();
    };
    const auto backward = [&](Turn turn) {
      const int i = turn.micro_batch;
      Tensor gradient = last ? Tensor() : relay.receive(stage, turn);
      const Span span(slot(turn, devices_[stage]));
      last ? std::exchange(shares[i], {}).backward() : outlets[i].backward(std::move(gradient));
      if (!first) relay.send(stage - 1, turn, inlets[i].take_gradient());
    };

    const std::vector<Turn> turns =
        options_.schedule == Schedule::gpipe ? gpipe(count) : one_f_one_b(count, static_cast<int>(stage), stages);
    for (auto turn = turns.begin(); turn != turns.end(); ++turn) {
      if (turn->direction == Direction::backward) {
        backward(*turn);
      } else {  // dropping activations that the very next turn needs would save nothing
        forward(*turn, options_.checkpoint && turn[1] != Turn{Direction::backward, turn->micro_batch});
      }
    }
  });
  backward_into(parts, sources);
  return loss;
}

}  // namespace shoal::parallel
