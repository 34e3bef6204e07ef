// Lesson 6: gradient hooks start each all-reduce while the backward pass goes on.
#include "lesson.h"

using namespace shoal;
using parallel::ProcessGroup;
using parallel::ReduceOp;

namespace {

// Runs loss.backward(), and leaves the ranks' mean in every gradient. Returns how many all-reduces that took.
using Sync = std::size_t (*)(const ProcessGroup&, const std::vector<Tensor>& parameters, const Tensor& loss);

std::size_t overlapped(const ProcessGroup& group, const std::vector<Tensor>& parameters, const Tensor& loss) {
  std::vector<Tensor> means(parameters.size());
  std::vector<parallel::Work> under_way;
  std::vector<HookHandle> hooks;
  for (std::size_t i = 0; i < parameters.size(); ++i) {
    hooks.push_back(parameters[i].register_hook([&, i](const Tensor& grad) {
      means[i] = grad.clone();
      under_way.push_back(group.all_reduce_async(means[i], ReduceOp::mean));
      return Tensor();
    }));
  }
  loss.backward();
  for (parallel::Work& work : under_way) work.wait();
  for (std::size_t i = 0; i < parameters.size(); ++i) parameters[i].set_grad(means[i]);
  for (HookHandle& hook : hooks) hook.remove();
  return under_way.size();
}

// Two ranks with half a batch each, against one device with all of it.
void compare(Sync sync, std::size_t expected_all_reduces) {
  nn::Sequential alone = lesson::network(4, 256);
  const Tensor x = randn({2048, 256}), y = randn({2048, 256});
  const std::vector<Device> devices = cpu_devices(2);
  const std::vector<Tensor> xs = parallel::scatter(x, devices), ys = parallel::scatter(y, devices);
  std::vector<nn::Sequential> models{nn::clone(alone), nn::clone(alone)};
  models[1].to(devices[1]);
  std::vector<std::size_t> all_reduces(2);
  const auto rank_main = [&](ProcessGroup& group) {
    const int rank = group.rank();
    all_reduces[rank] = sync(group, models[rank].parameters(), mse_loss(models[rank](xs[rank]), ys[rank]));
  };
  const parallel::SlowLink link(std::chrono::microseconds(50), 250e6);
  parallel::spawn(devices, rank_main);  // the first call starts threads and prepares kernels
  parallel::Trace trace;
  parallel::spawn(devices, rank_main);
  lesson::finish(trace);

  mse_loss(alone(x), y).backward();
  lesson::check(lesson::same_gradients(models[0], alone) && lesson::same_gradients(models[1], alone),
                "both ranks have the gradients of one device");
  lesson::check(all_reduces[0] == expected_all_reduces, fmt::format("it took {} all-reduces", expected_all_reduces));
}

void program() { compare(overlapped, 8); }

// The answer to the exercise.
std::size_t bucketed(const ProcessGroup& group, const std::vector<Tensor>& parameters, const Tensor& loss) {
  std::vector<Tensor> waiting, owners, buckets;
  std::vector<parallel::Work> under_way;
  std::vector<HookHandle> hooks;
  for (const Tensor& parameter : parameters) {
    hooks.push_back(parameter.register_hook([&](const Tensor& grad) {
      owners.push_back(parameter);
      waiting.push_back(grad.flatten());
      if (waiting.size() == 4 || owners.size() == parameters.size()) {
        buckets.push_back(cat(std::exchange(waiting, {})));
        under_way.push_back(group.all_reduce_async(buckets.back(), ReduceOp::mean));
      }
      return Tensor();
    }));
  }
  loss.backward();
  for (parallel::Work& work : under_way) work.wait();
  const Tensor all = cat(buckets);
  std::int64_t first = 0;
  for (const Tensor& parameter : owners) {
    parameter.set_grad(all.narrow(0, first, parameter.numel()).reshape(parameter.shape()));
    first += parameter.numel();
  }
  for (HookHandle& hook : hooks) hook.remove();
  return under_way.size();
}

void check_answer() { compare(bucketed, 2); }

}  // namespace

int main(int argc, char** argv) { return lesson::run(argc, argv, program, check_answer); }
