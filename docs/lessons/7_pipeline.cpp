// Lesson 7: a pipeline's stages idle while it fills and drains, and micro-batches shrink that bubble, up to a point.
#include <algorithm>
#include <chrono>

#include "lesson.h"

using namespace shoal;
using parallel::Schedule;

namespace {

void program() {
  nn::Sequential model = lesson::network(4, 384), alone = nn::clone(model);
  const Tensor x = randn({512, 384}), y = randn({512, 384});
  fmt::print("micro-batches  bubble  ms per step\n");
  for (const int count : {1, 2, 4, 16, 128}) {
    parallel::Pipeline pipeline(model, cpu_devices(2), {.micro_batches = count});
    pipeline.forward_backward(mse_loss, x, y);  // the first call prepares kernels for these shapes
    model.zero_grad();
    const auto start = std::chrono::steady_clock::now();
    pipeline.forward_backward(mse_loss, x, y);
    const std::chrono::duration<double, std::milli> time = std::chrono::steady_clock::now() - start;
    fmt::print("{:>13}  {:>5.0f}%  {:>11.1f}\n", count, 100.0 / (count + 1), time.count());
  }

  model.zero_grad();
  parallel::Pipeline pipeline(model, cpu_devices(2), {.micro_batches = 4});
  parallel::Trace trace;
  pipeline.forward_backward(mse_loss, x, y);
  lesson::finish(trace);
  mse_loss(alone(x), y).backward();
  lesson::check(lesson::same_gradients(model, alone), "the pipeline gives the gradients of one device");
}

// The answer to the exercise.
int most_held(Schedule schedule, int stage, int stages, int micro_batches) {
  return schedule == Schedule::gpipe ? micro_batches : std::min(stages - stage, micro_batches);
}

// A layer that counts the micro-batches that have passed it forward and not yet backward.
struct Counter : nn::Module {
  nn::Linear linear{4, 4};
  int held = 0, most = 0;
  SHOAL_MODULE(linear)

  Tensor forward(const Tensor& x) {
    most = std::max(most, ++held);
    Tensor y = linear(x);
    y.register_hook([this](const Tensor& /*grad*/) {
      --held;
      return Tensor();
    });
    return y;
  }
};

void check_answer() {
  for (const Schedule schedule : {Schedule::gpipe, Schedule::one_f_one_b}) {
    for (const int count : {2, 8}) {
      nn::Sequential model(Counter{}, Counter{}, Counter{});
      parallel::Pipeline(model, cpu_devices(3), {.micro_batches = count, .schedule = schedule})
          .forward_backward(mse_loss, ones({8, 4}), ones({8, 4}));
      for (int stage = 0; stage < 3; ++stage) {
        const int most = dynamic_cast<Counter&>(model[stage]).most;
        lesson::check(most == most_held(schedule, stage, 3, count),
                      fmt::format("under {}, stage {} holds {} of {} micro-batches",
                                  schedule == Schedule::gpipe ? "GPipe" : "1F1B", stage,
                                  most_held(schedule, stage, 3, count), count));
      }
    }
  }
}

}  // namespace

int main(int argc, char** argv) { return lesson::run(argc, argv, program, check_answer); }
