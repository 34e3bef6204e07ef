// The convolutional Q-network of Atari agents: four stacked frames in, one value per action out.
#pragma once

#include <shoal.h>

#include <cstdint>

namespace models {

struct QNetwork : shoal::nn::Module {
  shoal::nn::Conv2d conv1{4, 32, 8, {.stride = 4, .padding = 2}};
  shoal::nn::Conv2d conv2{32, 64, 4, {.stride = 2, .padding = 1}};
  shoal::nn::Conv2d conv3{64, 64, 3, {.padding = 1}};
  shoal::nn::Linear hidden{std::int64_t{64} * 11 * 11, 512};
  shoal::nn::Linear values{512, 18};
  SHOAL_MODULE(conv1, conv2, conv3, hidden, values)

  QNetwork() {
    for (const shoal::Tensor& parameter : parameters()) {
      if (parameter.dim() > 1) {
        shoal::nn::init::xavier_uniform_(parameter);
      } else {
        shoal::nn::init::constant_(parameter, 0.1);
      }
    }
  }

  // frames: [batch, 84, 84, 4], from 0 to 255.
  shoal::Tensor forward(const shoal::Tensor& frames) {
    shoal::Tensor x = relu(conv1(frames.permute({0, 3, 1, 2}) / 255));
    x = relu(conv2(pad(x, {0, 1, 0, 1})));  // 21 x 21 becomes 22 x 22, which a stride of 2 divides
    x = relu(conv3(x));
    return values(relu(hidden(x.flatten(1))));
  }
};

}  // namespace models
