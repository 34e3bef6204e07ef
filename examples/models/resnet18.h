// ResNet-18, with the parameter names of timm and torchvision, so that their weights load unchanged.
#pragma once

#include <shoal.h>

#include <cstdint>
#include <optional>

namespace models {

// Two convolutions and a path around them.
struct BasicBlock : shoal::nn::Module {
  shoal::nn::Conv2d conv1, conv2;
  shoal::nn::BatchNorm2d bn1, bn2;
  std::optional<shoal::nn::Sequential> downsample;  // where the shape changes
  SHOAL_MODULE(conv1, bn1, conv2, bn2, downsample)

  BasicBlock(std::int64_t in, std::int64_t out, std::int64_t stride)
      : conv1(in, out, 3, {.stride = stride, .padding = 1, .bias = false}),
        conv2(out, out, 3, {.padding = 1, .bias = false}),
        bn1(out),
        bn2(out) {
    if (stride != 1 || in != out) {
      downsample.emplace(shoal::nn::Conv2d(in, out, 1, {.stride = stride, .bias = false}), shoal::nn::BatchNorm2d(out));
    }
  }

  shoal::Tensor forward(const shoal::Tensor& x) {
    const shoal::Tensor change = bn2(conv2(relu(bn1(conv1(x)))));
    return relu(change + (downsample ? downsample->forward(x) : x));
  }
};

struct ResNet18 : shoal::nn::Module {
  shoal::nn::Conv2d conv1{3, 64, 7, {.stride = 2, .padding = 3, .bias = false}};
  shoal::nn::BatchNorm2d bn1{64};
  shoal::nn::Sequential layer1{BasicBlock(64, 64, 1), BasicBlock(64, 64, 1)};
  shoal::nn::Sequential layer2{BasicBlock(64, 128, 2), BasicBlock(128, 128, 1)};
  shoal::nn::Sequential layer3{BasicBlock(128, 256, 2), BasicBlock(256, 256, 1)};
  shoal::nn::Sequential layer4{BasicBlock(256, 512, 2), BasicBlock(512, 512, 1)};
  shoal::nn::Linear fc;
  SHOAL_MODULE(conv1, bn1, layer1, layer2, layer3, layer4, fc)

  explicit ResNet18(std::int64_t classes = 1000) : fc(512, classes) {}

  // images: [batch, 3, height, width].
  shoal::Tensor forward(const shoal::Tensor& images) {
    const shoal::Tensor x = max_pool2d(relu(bn1(conv1(images))), 3, {.stride = 2, .padding = 1});
    return fc(mean(layer4(layer3(layer2(layer1(x)))), {2, 3}));
  }
};

}  // namespace models
