// Two convolutions with pooling, for 28 x 28 images.
#pragma once

#include <shoal.h>

namespace models {

struct Cnn : shoal::nn::Module {
  shoal::nn::Conv2d conv1, conv2{32, 64, 3, {.padding = 1}};
  shoal::nn::Linear fc1{3136, 128}, fc2;
  SHOAL_MODULE(conv1, conv2, fc1, fc2)

  Cnn() : Cnn(1, 10) {}
  Cnn(std::int64_t channels, std::int64_t classes) : conv1(channels, 32, 3, {.padding = 1}), fc2(128, classes) {}

  shoal::Tensor forward(shoal::Tensor x) {
    x = max_pool2d(relu(conv1(x)), 2);
    x = max_pool2d(relu(conv2(x)), 2);
    return fc2(relu(fc1(x.flatten(1))));
  }
};

}  // namespace models
