// A user's program, built outside the checkout. It exits with 0 if training lowered the loss.
#include <shoal.h>

#include <iostream>

using namespace shoal;

int main() {
  const parallel::ProcessGroup group = parallel::init_process_group({.device = "cpu"});
  nn::Sequential model(nn::Linear(4, 8), nn::Tanh(), nn::Linear(8, 1));
  parallel::DataParallel dp(model, cpu_devices(2));
  optim::Adam adam(model.parameters(), {.lr = 0.05});
  const Tensor x = randn({32, 4}), y = sum(x, 1, true);
  Tensor loss;
  for (int step = 0; step < 200; ++step) {
    adam.zero_grad();
    loss = dp.loss(mse_loss, x, y);
    loss.backward();
    adam.step();
  }
  std::cout << "rank " << group.rank() << " of " << group.size() << ": loss " << loss.item() << '\n';
  try {
    synchronize("cuda");
  } catch (const Error& error) {
    std::cout << error.what() << '\n';
  }
  return loss.item() < 0.05 ? 0 : 1;
}
