// The models of the workloads dcgan and unet. peer_models.py has the same in PyTorch.
#pragma once

#include <shoal.h>

#include <cstdint>

namespace bench {

// From [batch, 100, 1, 1] to pictures of 64 x 64.
inline shoal::nn::Sequential dcgan_generator() {
  using namespace shoal::nn;
  Sequential model(ConvTranspose2d(100, 512, 4, {.bias = false}));
  for (const std::int64_t in : {512, 256, 128, 64}) {
    model.push_back(Sequential(BatchNorm2d(in), ReLU()));
    model.push_back(ConvTranspose2d(in, in == 64 ? 3 : in / 2, 4, {.stride = 2, .padding = 1, .bias = false}));
  }
  model.push_back(Tanh());
  return model;
}

inline shoal::nn::Sequential dcgan_critic() {
  using namespace shoal::nn;
  const shoal::Conv2dOptions halving{.stride = 2, .padding = 1, .bias = false};
  Sequential model(Conv2d(3, 64, 4, halving), LeakyReLU(0.2));
  for (const std::int64_t in : {64, 128, 256})
    model.push_back(Sequential(Conv2d(in, 2 * in, 4, halving), BatchNorm2d(2 * in), LeakyReLU(0.2)));
  model.push_back(Conv2d(512, 1, 4, {.bias = false}));
  return model;
}

struct UNetBlock : shoal::nn::Module {
  shoal::nn::Sequential change, around;
  SHOAL_MODULE(change, around)

  UNetBlock(std::int64_t in, std::int64_t out) {
    using namespace shoal::nn;
    for (const std::int64_t width : {in, out})
      change.push_back(Sequential(GroupNorm(8, width), SiLU(), Conv2d(width, out, 3, {.padding = 1})));
    if (in != out) around.push_back(Conv2d(in, out, 1));
  }
  shoal::Tensor forward(const shoal::Tensor& x) { return change(x) + around(x); }
};

// 32, 64 and 128 channels, at the full size, a half and a quarter.
struct UNet : shoal::nn::Module {
  shoal::nn::Conv2d first{3, 32, 3, {.padding = 1}}, last{32, 3, 3, {.padding = 1}};
  UNetBlock down1{32, 32}, down2{32, 64}, middle{64, 128}, up2{192, 64}, up1{96, 32};
  SHOAL_MODULE(first, down1, down2, middle, up2, up1, last)

  shoal::Tensor forward(const shoal::Tensor& x) {
    const auto joined = [](const shoal::Tensor& small, const shoal::Tensor& large) {
      return shoal::cat({shoal::interpolate(small, {.scale_factor = 2}), large}, 1);
    };
    const shoal::Tensor full = down1.forward(first(x)), half = down2.forward(avg_pool2d(full, 2));
    return last(up1.forward(joined(up2.forward(joined(middle.forward(avg_pool2d(half, 2)), half)), full)));
  }
};

}  // namespace bench
