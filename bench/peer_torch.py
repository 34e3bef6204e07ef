"""bench/workloads.cpp in PyTorch at its best: channels-last images, fused optimizers, fused attention.

Under a launcher it uses DistributedDataParallel on Gloo.
"""

import argparse
import json
import math
import os
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

Step = Callable[[], object]


def microseconds(step: Step, seconds: float, wait: Step = lambda: None) -> float:
    """The method of bench/timing.h."""

    def per_step(count: int) -> float:
        start = time.perf_counter()
        for _ in range(count):
            step()
        wait()
        return (time.perf_counter() - start) / count

    def agree(count: int) -> int:
        counts = [count]
        if dist.is_initialized():
            dist.broadcast_object_list(counts)
        return counts[0]

    if pipe := os.environ.get("BENCH_TURNS"):
        taken = per_step(1)
        leads = os.environ.get("RANK", "0") == "0"
        with open(pipe if leads else os.devnull) as turns:
            while count := agree(max(1, int(seconds / taken)) if turns.readline() else 0):
                if count > 1:
                    per_step(count // 8 + 1)
                taken = per_step(count)
                if leads:
                    print(f"turn {taken * 1e6:.3f}", flush=True)
        return taken * 1e6
    per_step(2)
    count = agree(max(1, int(seconds / 7 / per_step(2))))
    return sorted(per_step(count) for _ in range(7))[3] * 1e6


def arithmetic(step: Step) -> int:
    """The operations in a step's products and convolutions, done the plain way."""
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        step()
    return int(counter.get_total_flops())


def conv_norm(inputs: int, outputs: int, size: int, stride: int) -> list[nn.Module]:
    return [nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False), nn.BatchNorm2d(outputs)]


class Residual(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        stride = outputs // inputs
        layers = [*conv_norm(inputs, outputs, 3, stride), nn.ReLU(True), *conv_norm(outputs, outputs, 3, 1)]
        self.change = nn.Sequential(*layers)
        self.around = nn.Sequential(*(conv_norm(inputs, outputs, 1, stride) if stride > 1 else []))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return (self.change(x) + self.around(x)).relu_()


class Transformer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tokens, self.positions, self.norm = nn.Embedding(256, 128), nn.Embedding(64, 128), nn.LayerNorm(128)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(128, 4, 512, 0, "gelu", batch_first=True, norm_first=True) for _ in range(2)
        )
        self.future = torch.full((64, 64), -math.inf).triu(1)
        for parameter in self.parameters():
            if parameter.dim() > 1:
                nn.init.normal_(parameter, 0, 0.02)

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        x = self.tokens(ids) + self.positions.weight
        for block in self.blocks:
            x = block(x, self.future, is_causal=True)
        return F.linear(self.norm(x), self.tokens.weight).flatten(0, 1)


def dense(*widths: int) -> list[nn.Module]:
    layers = [layer for pair in zip(widths, widths[1:]) for layer in (nn.Linear(*pair), nn.ReLU(True))]
    return [nn.Flatten(), *layers[:-1]]


def job(name: str, share: int) -> tuple[nn.Module, torch.Tensor, torch.Tensor]:
    rows = {"tiny": 20, "regression": 65000, "resnet18": 8, "transformer": 32}.get(name, 128) // share
    if name in ("tiny", "regression"):
        inputs, outputs = (10, 10) if name == "tiny" else (26, 1)
        return nn.Linear(inputs, outputs), torch.randn(rows, inputs), torch.randn(rows, outputs)
    if name == "transformer":
        return Transformer(), torch.randint(256, (rows, 64)), torch.randint(256, (rows * 64,))
    if name == "mlp":
        return nn.Sequential(*dense(784, 256, 128, 10)), torch.randn(rows, 784), torch.randint(10, (rows,))
    layers: list[nn.Module] = []
    if name == "cnn":
        for inputs, outputs in ((1, 32), (32, 64)):
            layers += [nn.Conv2d(inputs, outputs, 3, padding=1), nn.ReLU(True), nn.MaxPool2d(2)]
        return nn.Sequential(*layers, *dense(3136, 128, 10)), torch.randn(rows, 1, 28, 28), torch.randint(10, (rows,))
    layers += [*conv_norm(3, 64, 7, 2), nn.ReLU(True), nn.MaxPool2d(3, 2, 1)]
    for width in (64, 128, 256, 512):
        layers += [Residual(max(64, width // 2), width), Residual(width, width)]
    images = torch.randn(rows, 112, 112, 3).permute(0, 3, 1, 2)
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), *dense(512, 1000)), images, torch.randint(1000, (rows,))


def training(name: str) -> Step:
    model: Any
    model, x, y = job(name, dist.get_world_size() if dist.is_initialized() else 1)
    model.to(memory_format=torch.channels_last)
    optimizer: torch.optim.Optimizer = torch.optim.Adam(model.parameters(), fused=True)
    if y.is_floating_point():
        lr, momentum = (0.001, 0) if name == "tiny" else (0.01, 0.95)
        optimizer = torch.optim.SGD(model.parameters(), lr, momentum)
    if dist.is_initialized():
        model = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    loss = F.mse_loss if y.is_floating_point() else F.cross_entropy

    def step() -> None:
        optimizer.zero_grad()
        loss(model(x), y).backward()
        optimizer.step()

    return step


def ensemble() -> Step:
    def network() -> Any:
        first = [nn.Conv2d(4, 32, 8, 4, 2), nn.ReLU(True), nn.ZeroPad2d((0, 1, 0, 1))]
        rest = [nn.Conv2d(32, 64, 4, 2, 1), nn.ReLU(True), nn.Conv2d(64, 64, 3, 1, 1), nn.ReLU(True)]
        return nn.Sequential(*first, *rest, *dense(7744, 512, 18)).to(memory_format=torch.channels_last)

    networks, frames = [network() for _ in range(3)], torch.rand(16, 84, 84, 4) * 255
    return torch.inference_mode()(lambda: [each(frames.permute(0, 3, 1, 2) / 255) for each in networks])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=["tiny", "regression", "mlp", "cnn", "ensemble", "resnet18", "transformer"])
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--seconds", type=float, default=1)
    parser.add_argument("--devices", default="cpu", help="one device; on a GPU, TF32 is off as it is in shoal")
    parser.add_argument("--count", action="store_true", help="also count the arithmetic of a step")
    args = parser.parse_args()
    torch.set_num_threads(args.threads)
    on_gpu = args.devices.startswith("cuda")
    if on_gpu:  # a default device slows every call down, so the CPU goes without
        torch.set_default_device(args.devices)
        torch.backends.cudnn.benchmark, torch.backends.cudnn.allow_tf32 = True, False
    if "WORLD_SIZE" in os.environ:
        dist.init_process_group("gloo")
    step = ensemble() if args.workload == "ensemble" else training(args.workload)
    if on_gpu:
        torch.set_default_device(None)
    taken = microseconds(step, args.seconds, torch.cuda.synchronize if on_gpu else lambda: None)
    if os.environ.get("RANK", "0") == "0":
        print(json.dumps({"us": taken} | ({"operations": arithmetic(step)} if args.count else {})))
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
