// shoal's side of the models in models.py.
#include "tests/golden/golden.h"

namespace shoal::golden {
namespace {

StateDict five(const std::function<Tensor(int)>& step) {
  std::vector<Tensor> losses(5);
  for (int i = 0; i < 5; ++i) losses[i] = step(i).detach();
  return {{"losses", stack(losses)}};
}

Tensor descend(optim::Optimizer& optimizer, const Tensor& loss) {
  optimizer.zero_grad();
  loss.backward();
  optimizer.step();
  return loss;
}

StateDict vit(In in) {
  struct Vit : nn::Module {
    const nn::TransformerEncoderLayerOptions options{.dim_feedforward = 8,
                                                     .dropout = 0,
                                                     .activation = nn::Activation::gelu,
                                                     .batch_first = true,
                                                     .norm_first = true};
    nn::Conv2d patches{1, 4, 2, {.stride = 2}};
    nn::Parameter token = zeros({1, 1, 4}), position = zeros({1, 5, 4});
    nn::Sequential blocks{nn::TransformerEncoderLayer(4, 2, options), nn::TransformerEncoderLayer(4, 2, options)};
    nn::Sequential head{nn::LayerNorm(4), nn::Linear(4, 3)};
    SHOAL_MODULE(token, position, patches, blocks, head)
  } model;
  load_recorded(model, in);
  const std::vector<Tensor> all = model.parameters();
  optim::AdamW optimizer({all.begin() + 2, all.end()}, {.lr = 0.02, .weight_decay = 0.1});
  optimizer.add_param_group({model.token, model.position}, {.lr = 0.05, .weight_decay = 0});
  return five([&](int) {
    const Tensor tokens = cat({model.token.expand({4, -1, -1}), model.patches(in[0]).flatten(2).transpose(1, 2)}, 1);
    const Tensor logits = model.head(model.blocks(tokens + model.position).narrow(1, 0, 1).squeeze(1));
    return descend(optimizer, cross_entropy(logits, in[1], {.label_smoothing = 0.1}));
  });
}

StateDict language_model(In in) {
  struct LanguageModel : nn::Module {
    nn::Embedding embedding{6, 4, {.padding_idx = 0}};
    nn::LSTM lstm{4, 4, {.num_layers = 2, .batch_first = true}};
    nn::Linear decoder{4, 6};
    SHOAL_MODULE(embedding, lstm, decoder)
  } model;
  model.decoder.weight = model.embedding.weight;
  load_recorded(model, in);
  optim::SGD optimizer(model.parameters(), {.lr = 2, .momentum = 0.5});
  nn::LSTM::State state;
  return five([&](int step) {
    const Tensor window = in[0].narrow(1, std::int64_t{4} * step, 5);
    const auto [output, last] = model.lstm(model.embedding(window.slice(1, 0, -1)), state);
    state = {last.first.detach(), last.second.detach()};
    Tensor loss =
        nll_loss(model.decoder(output).log_softmax(2).transpose(1, 2), window.slice(1, 1), {.ignore_index = 0});
    optimizer.zero_grad();
    loss.backward();
    optim::clip_grad_norm_(model.parameters(), 0.25);
    optimizer.set_lr(optim::step_lr(2, step, 2, 0.5));
    optimizer.step();
    return loss;
  });
}

struct Gan : nn::Module {
  nn::Sequential generator{nn::ConvTranspose2d(2, 3, 2, {.bias = false}), nn::BatchNorm2d(3), nn::ReLU(),
                           nn::ConvTranspose2d(3, 1, 4, {.stride = 2, .padding = 1}), nn::Tanh()};
  nn::Sequential critic;
  SHOAL_MODULE(generator, critic)
};

StateDict dcgan(In in) {
  Gan model;
  model.critic = nn::Sequential(nn::Conv2d(1, 3, 4, {.stride = 2, .padding = 1, .bias = false}), nn::BatchNorm2d(3),
                                nn::LeakyReLU(0.2), nn::Conv2d(3, 1, 2), nn::Sigmoid(), nn::Flatten());
  load_recorded(model, in);
  optim::Adam for_generator(model.generator.parameters(), {.lr = 0.02, .beta1 = 0.5});
  optim::Adam for_critic(model.critic.parameters(), {.lr = 0.02, .beta1 = 0.5});
  const Tensor yes = ones({4, 1}, {.dtype = in[0].dtype()});
  return five([&](int) {
    const Tensor fake = model.generator(in[1]);
    const Tensor on_real = binary_cross_entropy(model.critic(in[0]), yes);
    const Tensor on_fake = binary_cross_entropy(model.critic(fake.detach()), 1 - yes);
    const Tensor judged = descend(for_critic, on_real + on_fake);
    return stack({judged, descend(for_generator, binary_cross_entropy(model.critic(fake), yes))});
  });
}

nn::Sequential block(int channels) {
  const nn::Conv2d conv(channels, 4, 3, {.padding = 1, .padding_mode = PadMode::reflect});
  return nn::Sequential(conv, nn::GroupNorm(2, 4), nn::SiLU());
}

StateDict unet(In in) {
  struct UNet : nn::Module {
    nn::Sequential time{nn::Linear(1, 4), nn::SiLU()};
    nn::Sequential down = block(1);
    nn::Sequential middle{nn::AvgPool2d(2), block(4),
                          nn::Upsample({.scale_factor = 2, .mode = Interpolation::bilinear})};
    nn::Sequential up{nn::Conv2d(8, 2, 1), block(2), nn::Conv2d(4, 1, 1)};
    SHOAL_MODULE(time, down, middle, up)
  } model;
  load_recorded(model, in);
  optim::Adadelta optimizer(model.parameters(), {.eps = 1e-3});
  const Tensor noise = in[1], level = in[2];
  return five([&](int) {
    const Tensor skip = model.down(in[0] + level.view({2, 1, 1, 1}) * noise) + model.time(level).view({2, 4, 1, 1});
    return descend(optimizer, mse_loss(model.up(cat({skip, model.middle(skip)}, 1)), noise));
  });
}

StateDict wgan_gp(In in) {
  Gan model;
  model.critic =
      nn::Sequential(nn::Conv2d(1, 4, 3, {.padding = 1}), nn::GroupNorm(2, 4), nn::LeakyReLU(0.2), nn::AvgPool2d(2),
                     nn::Flatten(), nn::Linear(16, 4), nn::LayerNorm(4), nn::Tanh(), nn::Linear(4, 1, {.bias = false}));
  load_recorded(model, in);
  optim::RMSprop for_generator(model.generator.parameters(), {.lr = 0.002});
  optim::RMSprop for_critic(model.critic.parameters(), {.lr = 0.002});
  const Tensor real = in[0], share = in[2];
  return five([&](int) {
    const Tensor fake = model.generator(in[1]);
    const Tensor between = (share * real + (1 - share) * fake).detach().requires_grad_();
    const Tensor slope = autograd::grad(model.critic(between).sum(), {between}, {.create_graph = true})[0];
    const Tensor penalty = (slope.flatten(1).norm(2, 1) - 1).pow(2).mean();
    const Tensor judged =
        descend(for_critic, model.critic(fake.detach()).mean() - model.critic(real).mean() + 10 * penalty);
    return stack({judged, descend(for_generator, -model.critic(fake).mean())});
  });
}

StateDict oscillator(In in) {
  nn::Sequential model(nn::Linear(1, 6), nn::Tanh(), nn::Linear(6, 6), nn::SiLU(), nn::Linear(6, 1));
  load_recorded(model, in);
  optim::Adam optimizer(model.parameters(), {.lr = 0.05});
  return five([&](int) {
    const Tensor t = in[0].detach().requires_grad_();
    const Tensor u = model(t);
    const Tensor speed = autograd::grad(u.sum(), {t}, {.create_graph = true})[0];
    const Tensor acceleration = autograd::grad(speed.sum(), {t}, {.create_graph = true})[0];
    return descend(optimizer, (acceleration + u).pow(2).mean() + (u[0].pow(2) + (speed[0] - 1).pow(2)).sum());
  });
}

}  // namespace

Runners model_runners() {
  return {{"vit", vit},         {"language_model", language_model}, {"dcgan", dcgan}, {"unet", unet},
          {"wgan_gp", wgan_gp}, {"oscillator", oscillator}};
}

}  // namespace shoal::golden
