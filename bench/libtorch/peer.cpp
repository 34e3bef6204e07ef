// bench/workloads.cpp in libtorch. scripts/bench compiles it; the build never does.
// Usage: peer WORKLOAD THREADS SECONDS, where 0 seconds runs a single step.
#include <torch/torch.h>

#include <cstdio>

#include "bench/timing.h"

namespace nn = torch::nn;

namespace {

nn::ReLU relu() { return nn::ReLU(nn::ReLUOptions(true)); }

nn::Conv2d conv(int in, int out, int size, int stride, int padding) {
  nn::Conv2d layer(nn::Conv2dOptions(in, out, size).stride(stride).padding(padding));
  layer->weight.set_data(layer->weight.to(torch::MemoryFormat::ChannelsLast));
  return layer;
}

std::function<void()> ensemble() {
  std::vector<nn::Sequential> networks;
  for (int i = 0; i < 3; ++i) {
    networks.emplace_back(conv(4, 32, 8, 4, 2), relu(), nn::ZeroPad2d(nn::ZeroPad2dOptions({0, 1, 0, 1})),
                          conv(32, 64, 4, 2, 1), relu(), conv(64, 64, 3, 1, 1), relu(), nn::Flatten(),
                          nn::Linear(7744, 512), relu(), nn::Linear(512, 18));
  }
  return [networks, frames = torch::rand({16, 84, 84, 4}) * 255]() mutable {
    const torch::InferenceMode inference;
    for (nn::Sequential& network : networks) network->forward(frames.permute({0, 3, 1, 2}) / 255);
  };
}

std::function<void()> training(const std::string& name) {
  nn::Sequential model;
  torch::Tensor x, y = torch::randint(10, {128}, torch::kLong);
  std::shared_ptr<torch::optim::Optimizer> optimizer;
  if (name == "tiny" || name == "regression") {
    const bool tiny = name == "tiny";
    x = tiny ? torch::randn({20, 10}) : torch::randn({65000, 26});
    y = torch::randn({x.size(0), tiny ? 10 : 1});
    model->push_back(nn::Linear(x.size(1), y.size(1)));
    optimizer = std::make_shared<torch::optim::SGD>(
        model->parameters(), torch::optim::SGDOptions(tiny ? 0.001 : 0.01).momentum(tiny ? 0 : 0.95));
  } else {
    x = name == "mlp" ? torch::randn({128, 784}) : torch::randn({128, 1, 28, 28});
    model = name == "mlp"
                ? nn::Sequential(nn::Linear(784, 256), relu(), nn::Linear(256, 128), relu(), nn::Linear(128, 10))
                : nn::Sequential(conv(1, 32, 3, 1, 1), relu(), nn::MaxPool2d(2), conv(32, 64, 3, 1, 1), relu(),
                                 nn::MaxPool2d(2), nn::Flatten(), nn::Linear(3136, 128), relu(), nn::Linear(128, 10));
    optimizer = std::make_shared<torch::optim::Adam>(model->parameters());
  }
  return [=]() mutable {
    optimizer->zero_grad();
    const torch::Tensor output = model->forward(x);
    (y.is_floating_point() ? torch::mse_loss(output, y) : torch::cross_entropy_loss(output, y)).backward();
    optimizer->step();
  };
}

}  // namespace

int main(int argc, char** argv) {
  if (argc != 4) return 2;
  const std::string name = argv[1];
  torch::set_num_threads(std::stoi(argv[2]));
  const bench::Timer timer{.seconds = std::stod(argv[3])};
  const std::function<void()> step = name == "ensemble" ? ensemble() : training(name);
  const double microseconds = timer.seconds > 0 ? timer.microseconds(step) : 1e6 * timer.seconds_per_step(step, 1);
  std::printf("{\"us\": %.2f, \"resident_kib\": %ld}\n", microseconds, bench::resident_kib());
}
