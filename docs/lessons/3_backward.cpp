// Lesson 3: the four steps are ops like any other, so their backward pass needs no code of its own.
#include "lesson.h"

using namespace shoal;

namespace {

void program() {
  nn::Sequential model = lesson::network(1, 8), alone = nn::clone(model);
  const Tensor x = randn({7, 8}), y = randn({7, 8});
  const Tensor loss = mse_loss(parallel::data_parallel(model, x, cpu_devices(3)), y);

  parallel::Trace trace;
  loss.backward();
  lesson::finish(trace);

  mse_loss(alone(x), y).backward();
  lesson::check(lesson::same_gradients(model, alone), "three devices give the gradients of one");
  lesson::check(trace.bytes_moved("cpu:0", "cpu:2") == sizeof(float) * 2 * 8, "cpu:2 gets the gradient of its 2 rows");
  lesson::check(trace.bytes_moved("cpu:2", "cpu:0") == sizeof(float) * (8 * 8 + 8), "and sends back one per parameter");
}

// The answer to the exercise.
void add_gradients_by_hand(nn::Sequential& model, const std::vector<Tensor>& xs, const std::vector<Tensor>& ys) {
  double rows = 0;
  for (const Tensor& x : xs) rows += static_cast<double>(x.size(0));
  for (std::size_t i = 0; i < xs.size(); ++i) {
    nn::Sequential replica = nn::clone(model);
    replica.to(xs[i].device());
    (mse_loss(replica(xs[i]), ys[i]) * (static_cast<double>(xs[i].size(0)) / rows)).backward();
    const std::vector<Tensor> own = model.parameters(), copies = replica.parameters();
    for (std::size_t k = 0; k < own.size(); ++k) {
      const Tensor grad = copies[k].grad().to(own[k].device());
      own[k].set_grad(own[k].grad().defined() ? own[k].grad() + grad : grad);
    }
  }
}

void check_answer() {
  nn::Sequential model = lesson::network(2, 8), alone = nn::clone(model);
  const Tensor x = randn({7, 8}), y = randn({7, 8});
  add_gradients_by_hand(model, parallel::scatter(x, cpu_devices(3)), parallel::scatter(y, cpu_devices(3)));
  mse_loss(alone(x), y).backward();
  lesson::check(lesson::same_gradients(model, alone), "shards of 3, 2 and 2 rows give the gradients of one device");
}

}  // namespace

int main(int argc, char** argv) { return lesson::run(argc, argv, program, check_answer); }
