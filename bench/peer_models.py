"""The workloads' models in PyTorch, with in-place activations and fused attention."""

import torch
from torch import nn
from torch.nn import functional as F


def dense(*widths: int) -> list[nn.Module]:
    layers = [layer for pair in zip(widths, widths[1:]) for layer in (nn.Linear(*pair), nn.ReLU(True))]
    return [nn.Flatten(), *layers[:-1]]


def cnn() -> nn.Module:
    layers: list[nn.Module] = []
    for inputs, outputs in ((1, 32), (32, 64)):
        layers += [nn.Conv2d(inputs, outputs, 3, padding=1), nn.ReLU(True), nn.MaxPool2d(2)]
    return nn.Sequential(*layers, *dense(3136, 128, 10))


def q_network() -> nn.Module:
    first = [nn.Conv2d(4, 32, 8, 4, 2), nn.ReLU(True), nn.ZeroPad2d((0, 1, 0, 1))]
    rest = [nn.Conv2d(32, 64, 4, 2, 1), nn.ReLU(True), nn.Conv2d(64, 64, 3, 1, 1), nn.ReLU(True)]
    return nn.Sequential(*first, *rest, *dense(7744, 512, 18))


def conv_norm(inputs: int, outputs: int, size: int, stride: int) -> list[nn.Module]:
    return [nn.Conv2d(inputs, outputs, size, stride, (size - 1) // 2, bias=False), nn.BatchNorm2d(outputs)]


class Residual(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        stride = outputs // inputs
        layers = [*conv_norm(inputs, outputs, 3, stride), nn.ReLU(True), *conv_norm(outputs, outputs, 3, 1)]
        self.change = nn.Sequential(*layers)
        self.around = nn.Sequential(*(conv_norm(inputs, outputs, 1, stride) if stride > 1 else []))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return (self.change(x) + self.around(x)).relu_()


def resnet18() -> nn.Module:
    layers = [*conv_norm(3, 64, 7, 2), nn.ReLU(True), nn.MaxPool2d(3, 2, 1)]
    for width in (64, 128, 256, 512):
        layers += [Residual(max(64, width // 2), width), Residual(width, width)]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), *dense(512, 1000))


class TransformerBlock(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.project = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.output = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        parts = (part.unflatten(2, (self.heads, -1)).transpose(1, 2) for part in self.project(x).chunk(3, 2))
        x = x + self.output(F.scaled_dot_product_attention(*parts, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class Transformer(nn.Module):
    def __init__(self, vocabulary: int, context: int, width: int, heads: int, layers: int) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(vocabulary, width), nn.Embedding(context, width)
        self.blocks = nn.Sequential(*(TransformerBlock(width, heads) for _ in range(layers)), nn.LayerNorm(width))
        for parameter in self.parameters():
            if parameter.dim() > 1:
                nn.init.normal_(parameter, 0, 0.02)

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        return F.linear(self.blocks(self.tokens(ids) + self.positions.weight), self.tokens.weight).flatten(0, 1)


def dcgan_generator() -> nn.Module:
    layers: list[nn.Module] = [nn.ConvTranspose2d(100, 512, 4, bias=False)]
    for inputs, outputs in ((512, 256), (256, 128), (128, 64), (64, 3)):
        layers += [nn.BatchNorm2d(inputs), nn.ReLU(True), nn.ConvTranspose2d(inputs, outputs, 4, 2, 1, bias=False)]
    return nn.Sequential(*layers, nn.Tanh())


def dcgan_critic() -> nn.Module:
    layers = [nn.Conv2d(3, 64, 4, 2, 1, bias=False), nn.LeakyReLU(0.2, True)]
    for inputs in (64, 128, 256):
        layers += [*conv_norm(inputs, 2 * inputs, 4, 2), nn.LeakyReLU(0.2, True)]
    return nn.Sequential(*layers, nn.Conv2d(512, 1, 4, bias=False))


class UNetBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.change = nn.Sequential()
        for width in (inputs, outputs):
            self.change.extend([nn.GroupNorm(8, width), nn.SiLU(), nn.Conv2d(width, outputs, 3, padding=1)])
        self.around = nn.Conv2d(inputs, outputs, 1) if inputs != outputs else nn.Identity()

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.change(x) + self.around(x)


class UNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.first, self.last = nn.Conv2d(3, 32, 3, padding=1), nn.Conv2d(32, 3, 3, padding=1)
        self.down1, self.down2, self.middle = UNetBlock(32, 32), UNetBlock(32, 64), UNetBlock(64, 128)
        self.up2, self.up1 = UNetBlock(192, 64), UNetBlock(96, 32)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        def joined(small: torch.Tensor, large: torch.Tensor) -> torch.Tensor:
            return torch.cat([F.interpolate(small, scale_factor=2), large], 1)

        full = self.down1(self.first(x))
        half = self.down2(F.avg_pool2d(full, 2))
        return self.last(self.up1(joined(self.up2(joined(self.middle(F.avg_pool2d(half, 2)), half)), full)))
