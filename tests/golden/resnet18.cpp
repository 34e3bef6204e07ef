// shoal's side of resnet18.py: resnet18_logits WEIGHTS.safetensors IMAGES.npy LOGITS.npy RESAVED.safetensors DEVICE
#include "examples/models/resnet18.h"

#include <iostream>

int main(int argc, char** argv) try {
  if (argc != 6) throw shoal::Error("run this through tests/golden/resnet18.py");
  const shoal::DeviceGuard device(argv[5]);
  const shoal::NoGrad no_grad;
  models::ResNet18 model;
  model.load_state_dict(shoal::load(argv[1]));
  model.eval();
  shoal::data::write_npy(model.forward(shoal::data::read_npy(argv[2])), argv[3]);
  shoal::save(model.state_dict(), argv[4]);
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
