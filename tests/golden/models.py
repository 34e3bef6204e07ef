"""Six small models, each trained for five steps from PyTorch's initial weights."""

from collections.abc import Callable

import torch
from recording import below, positive, rand, record
from torch import Tensor, nn, optim
from torch.nn import functional as F


def train(name: str, model: nn.Module, data: list[Tensor], step: Callable[[], Tensor]) -> None:
    for parameter in model.parameters():
        parameter.detach().round_(decimals=2)  # short to write
    inputs = {str(i): x for i, x in enumerate(data)} | model.state_dict()
    record(name, [], inputs, lambda: {"losses": torch.stack([step() for _ in range(5)])})


def descend(optimizer: optim.Optimizer, loss: Tensor) -> Tensor:
    optimizer.zero_grad()
    torch.autograd.backward(loss)
    optimizer.step()
    return loss


def vit() -> None:
    model = nn.Module()
    model.patches = nn.Conv2d(1, 4, 2, stride=2)
    model.token, model.position = nn.Parameter(torch.randn(1, 1, 4)), nn.Parameter(torch.randn(1, 5, 4))
    model.blocks = nn.Sequential(
        *(nn.TransformerEncoderLayer(4, 2, 8, 0.0, "gelu", batch_first=True, norm_first=True) for _ in range(2))
    )
    model.head = nn.Sequential(nn.LayerNorm(4), nn.Linear(4, 3))
    images, classes = rand(4, 1, 4, 4), below(3, 4)
    layers = [*model.patches.parameters(), *model.blocks.parameters(), *model.head.parameters()]
    optimizer = optim.AdamW(layers, 0.02, weight_decay=0.1)
    optimizer.add_param_group({"params": [model.token, model.position], "lr": 0.05, "weight_decay": 0})

    def step() -> Tensor:
        tokens = torch.cat([model.token.expand(4, -1, -1), model.patches(images).flatten(2).transpose(1, 2)], 1)
        logits = model.head(model.blocks(tokens + model.position)[:, 0])
        return descend(optimizer, F.cross_entropy(logits, classes, label_smoothing=0.1))

    train("vit", model, [images, classes], step)


def language_model() -> None:
    """The decoder shares the embedding's weight, and the state is carried from step to step."""
    model = nn.Module()
    model.embedding = nn.Embedding(6, 4, padding_idx=0)
    model.lstm = nn.LSTM(4, 4, num_layers=2, batch_first=True)
    model.decoder = nn.Linear(4, 6)
    model.decoder.weight = model.embedding.weight
    text, state = below(6, 3, 21), [torch.zeros(2, 3, 4)] * 2
    optimizer = optim.SGD(model.parameters(), 2, momentum=0.5)
    schedule = optim.lr_scheduler.StepLR(optimizer, 2, 0.5)

    def step() -> Tensor:
        window = text.narrow(1, 4 * schedule.last_epoch, 5)
        output, last = model.lstm(model.embedding(window[:, :-1]), tuple(state))
        state[:] = [part.detach() for part in last]
        loss = F.nll_loss(model.decoder(output).log_softmax(2).transpose(1, 2), window[:, 1:], ignore_index=0)
        optimizer.zero_grad()
        torch.autograd.backward(loss)
        nn.utils.clip_grad_norm_(model.parameters(), 0.25)
        optimizer.step()
        schedule.step()
        return loss

    train("language_model", model, [text], step)


def generator() -> nn.Module:
    """From [N, 2, 1, 1] to [N, 1, 4, 4]."""
    first, last = nn.ConvTranspose2d(2, 3, 2, bias=False), nn.ConvTranspose2d(3, 1, 4, 2, 1)
    return nn.Sequential(first, nn.BatchNorm2d(3), nn.ReLU(), last, nn.Tanh())


def dcgan() -> None:
    model = nn.Module()
    model.generator = generator()
    model.critic = nn.Sequential(
        *(nn.Conv2d(1, 3, 4, 2, 1, bias=False), nn.BatchNorm2d(3), nn.LeakyReLU(0.2)),
        *(nn.Conv2d(3, 1, 2), nn.Sigmoid(), nn.Flatten()),
    )
    real, noise, ones = rand(4, 1, 4, 4) / 2, rand(4, 2, 1, 1), torch.ones(4, 1)
    for_generator, for_critic = (optim.Adam(part.parameters(), 0.02, (0.5, 0.999)) for part in model.children())

    def step() -> Tensor:
        fake = model.generator(noise)
        on_real = F.binary_cross_entropy(model.critic(real), ones)
        on_fake = F.binary_cross_entropy(model.critic(fake.detach()), 1 - ones)
        judged = descend(for_critic, on_real + on_fake)
        return torch.stack([judged, descend(for_generator, F.binary_cross_entropy(model.critic(fake), ones))])

    train("dcgan", model, [real, noise], step)


def unet() -> None:
    """Predicts the noise in an image, given how much there is."""

    def block(channels: int) -> nn.Module:
        conv = nn.Conv2d(channels, 4, 3, padding=1, padding_mode="reflect")
        return nn.Sequential(conv, nn.GroupNorm(2, 4), nn.SiLU())

    model = nn.Module()
    model.time = nn.Sequential(nn.Linear(1, 4), nn.SiLU())
    model.down = block(1)
    model.middle = nn.Sequential(nn.AvgPool2d(2), block(4), nn.Upsample(scale_factor=2, mode="bilinear"))
    model.up = nn.Sequential(nn.Conv2d(8, 2, 1), block(2), nn.Conv2d(4, 1, 1))
    images, noise, level = rand(2, 1, 4, 4), rand(2, 1, 4, 4), positive(2, 1) / 2
    optimizer = optim.Adadelta(model.parameters(), eps=1e-3)

    def step() -> Tensor:
        skip = model.down(images + level.view(2, 1, 1, 1) * noise) + model.time(level).view(2, 4, 1, 1)
        return descend(optimizer, F.mse_loss(model.up(torch.cat([skip, model.middle(skip)], 1)), noise))

    train("unet", model, [images, noise, level], step)


def wgan_gp() -> None:
    model = nn.Module()
    model.generator = generator()
    model.critic = nn.Sequential(
        *(nn.Conv2d(1, 4, 3, padding=1), nn.GroupNorm(2, 4), nn.LeakyReLU(0.2), nn.AvgPool2d(2), nn.Flatten()),
        *(nn.Linear(16, 4), nn.LayerNorm(4), nn.Tanh(), nn.Linear(4, 1, bias=False)),
    )
    real, noise, share = rand(4, 1, 4, 4) / 2, rand(4, 2, 1, 1), positive(4, 1, 1, 1) / 2.5
    for_generator, for_critic = (optim.RMSprop(part.parameters(), 0.002) for part in model.children())

    def step() -> Tensor:
        fake = model.generator(noise)
        between = (share * real + (1 - share) * fake).detach().requires_grad_()
        (slope,) = torch.autograd.grad(model.critic(between).sum(), between, create_graph=True)
        penalty = (slope.flatten(1).norm(2, 1) - 1).pow(2).mean()
        judged = descend(for_critic, model.critic(fake.detach()).mean() - model.critic(real).mean() + 10 * penalty)
        return torch.stack([judged, descend(for_generator, -model.critic(fake).mean())])

    train("wgan_gp", model, [real, noise, share], step)


def oscillator() -> None:
    """Fits u'' = -u with u(0) = 0 and u'(0) = 1. The loss's gradient is a third derivative."""
    model = nn.Sequential(nn.Linear(1, 6), nn.Tanh(), nn.Linear(6, 6), nn.SiLU(), nn.Linear(6, 1))
    times = torch.arange(8.0)[:, None] / 2
    optimizer = optim.Adam(model.parameters(), 0.05)

    def step() -> Tensor:
        t = times.detach().requires_grad_()
        u = model(t)
        (speed,) = torch.autograd.grad(u.sum(), t, create_graph=True)
        (acceleration,) = torch.autograd.grad(speed.sum(), t, create_graph=True)
        return descend(optimizer, (acceleration + u).pow(2).mean() + (u[0].pow(2) + (speed[0] - 1).pow(2)).sum())

    train("oscillator", model, [times], step)
