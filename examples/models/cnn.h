// Two convolutions with pooling, for 28 x 28 grey images in ten classes.
#pragma once

#include <shoal.h>

namespace models {

struct Cnn : shoal::nn::Module {
  shoal::nn::Conv2d conv1{1, 32, 3, {.padding = 1}}, conv2{32, 64, 3, {.padding = 1}};
  shoal::nn::Linear fc1{3136, 128}, fc2{128, 10};
  SHOAL_MODULE(conv1, conv2, fc1, fc2)

  shoal::Tensor forward(shoal::Tensor x) {
    x = max_pool2d(relu(conv1(x)), 2);
    x = max_pool2d(relu(conv2(x)), 2);
    return fc2(relu(fc1(x.flatten(1))));
  }
};

}  // namespace models
