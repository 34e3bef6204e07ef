#!/usr/bin/env python3
"""Has PyTorch compute what shoal must agree with, and writes it to pytorch.txt for golden_test.cpp.

    python tests/golden/record.py

It needs torch and safetensors. Run it after adding a case. A record in the file is

    case NAME ARGUMENTS...
    in|leaf|out NAME DTYPE SIZES... : VALUES...     (a leaf is an input that needs a gradient)
    text LINE                                       (how the input prints)
    error                                           (PyTorch refuses the case)
"""

import itertools
import math
import random
import warnings
import zlib
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.nn import functional as F

NAN, INF = math.nan, math.inf
REDUCTIONS = ["mean", "sum", "none"]
lines: list[str] = []
draws = random.Random()


def section(name: str) -> None:
    """Seeds the inputs that follow, so that a new case changes no other section of the file."""
    draws.seed(zlib.crc32(name.encode()))


def rand(*shape: int) -> Tensor:
    """Quarters from -2 to 2: short to write, and full of ties and zeros."""
    return torch.tensor([draws.randint(-8, 8) / 4 for _ in range(math.prod(shape))]).reshape(shape)


def below(limit: int, *shape: int) -> Tensor:
    return torch.tensor([draws.randrange(limit) for _ in range(math.prod(shape))], dtype=torch.int64).reshape(shape)


def special() -> Tensor:
    return torch.tensor([0.0, -0.0, 1, -1, 0.5, -2.25, 1e-3, 20, -20, 80, -80, NAN, INF, -INF])


def odd_rows() -> Tensor:
    return torch.tensor([[1, 3, 3], [2, NAN, NAN], [INF, 0, INF], [-INF, 1, 2], [-INF] * 3, [900, 901, -900]])


def upstream(like: Tensor) -> Tensor:
    """The gradient that backward starts from. golden_test.cpp has the same formula."""
    return ((torch.arange(like.numel()) * 7 % 11 - 4.5) / 4).reshape(like.shape).to(like.dtype)


def write(role: str, name: str, tensor: Tensor) -> None:
    values = [f"{x:.7g}" if isinstance(x, float) else str(int(x)) for x in tensor.flatten().tolist()]
    dtype = str(tensor.dtype).removeprefix("torch.")
    lines.append(" ".join([role, name, dtype, *map(str, tensor.shape), ":", *values]))


def record(
    name: str, arguments: Sequence[float], inputs: Mapping[str, Tensor], run: Callable[[], Mapping[str, Tensor | None]]
) -> None:
    lines.append(" ".join(["case", name, *(str(x + 0) for x in arguments)]))
    for key, tensor in inputs.items():
        write("leaf" if tensor.requires_grad else "in", key, tensor)
    try:
        outputs = run()
    except (RuntimeError, IndexError, ValueError):
        lines.append("error")
        return
    for key, output in outputs.items():
        if output is not None:
            write("out", key, output)


def op(
    name: str, function: Callable[..., Tensor], *tensors: Tensor, args: Sequence[float] = (), fixed: int = 0
) -> None:
    """Records function(*tensors, *args), and the gradients of all float tensors but the last `fixed`."""
    inputs = {
        str(i): x.detach().clone().requires_grad_(x.is_floating_point() and i < len(tensors) - fixed)
        for i, x in enumerate(tensors)
    }

    def run() -> dict[str, Tensor | None]:
        y = function(*inputs.values(), *args)
        if y.requires_grad:
            torch.autograd.backward(y, upstream(y))
        return {"y": y} | {f"grad.{key}": x.grad for key, x in inputs.items()}

    record(name, args, inputs, run)


def unary_ops() -> None:
    table: dict[str, Callable[[Tensor], Tensor]] = {
        name: getattr(torch, name) for name in "neg exp log sqrt abs sin cos tanh sigmoid relu".split()
    }
    table |= {"gelu": F.gelu, "gelu_tanh": lambda x: F.gelu(x, approximate="tanh")}
    for name, function in table.items():
        # PyTorch's own kernels disagree with each other on gelu of an infinity.
        for x in special()[: 12 if name.startswith("gelu") else None], rand(2, 3), rand(), rand(0, 2):
            op(name, function, x)
        if not name.startswith("gelu"):
            op(name, function, torch.tensor([-2, 0, 3]))
    for slope in 0.01, -0.5:
        op("leaky_relu", F.leaky_relu, special(), args=[slope])
    for exponent in 0, 1, 2, 3, 0.5, -1, -1.5, 2.5:
        op("pow", torch.pow, special(), args=[exponent])
    for bounds in (-1, 0.5), (0, INF), (1, -1):
        op("clamp", torch.clamp, special(), args=bounds)
    op("clamp_int", torch.clamp, torch.tensor([-2, 0, 3]), args=[-1, 2])
    op("clamp", torch.clamp, torch.tensor([-2, 0, 3]), args=[-0.5, 2.5])


def binary_ops() -> None:
    edge = torch.tensor([0, 1.5, NAN, INF, -INF])
    integers, floats, mask = torch.tensor([-7, 0, 3]), torch.tensor([0.5, 0, 3]), torch.tensor([True, False, True])
    pixels = torch.tensor([200, 0, 3], dtype=torch.uint8)
    for name in "add sub mul div maximum minimum eq ne lt le gt ge".split():
        function = getattr(torch, name)
        pairs = [(edge.repeat_interleave(5), edge.repeat(5)), (rand(2, 1, 3), rand(2, 1)), (integers, floats)]
        if len(name) > 2 or name == "lt":
            pairs += [(rand(), rand(3)), (rand(0, 3), rand(1, 3)), (rand(2, 3), rand(2)), (integers, integers.flip(0))]
            pairs += [(floats, floats.double()), (floats, rand().double()), (pixels, pixels), (pixels, integers)]
            pairs += [(mask, floats)] * (name != "sub")  # which PyTorch alone refuses
            pairs += [(mask, ~mask), (pixels, torch.tensor(2)), (integers, rand().double())]
        for a, b in pairs:
            op(name, function, a, b)
        if name in ("maximum", "minimum"):
            continue
        op(f"{name}_scalar", function, edge, args=[1.5])
        op(f"scalar_{name}", lambda x, s, f=function: f(torch.tensor(s), x), edge, args=[1.5])
        op(f"{name}_scalar", function, integers, args=[0.5])
        for x in integers, pixels:
            op(f"{name}_int", function, x, args=[3])
    op("and", torch.logical_and, mask[:, None], mask)
    op("or", torch.logical_or, mask[:, None], mask)
    op("not", torch.logical_not, mask)
    for a, b in (rand(2, 3), rand(3)), (edge[2:], rand()), (integers, floats), (rand(0, 3), rand(1)):
        op("where", torch.where, mask, a, b)
    for x, value in (rand(2, 3), -INF), (edge[2:], 0), (integers, 5):
        op("masked_fill", torch.masked_fill, x, mask, args=[value])
    for x in rand(3, 3), rand(2, 2, 4), odd_rows(), rand(0, 2), rand(3), below(2, 2, 2).bool():
        op("tril", torch.tril, x)
    for a, b in (edge[:2], edge[:2] + 1e-6), (edge[:2], edge[:2] * 1.000001), (edge, edge), (edge[3:], edge[3:]):
        op("allclose", lambda a, b: torch.tensor(torch.allclose(a, b)), a, b)


def reductions() -> None:
    table: dict[str, Callable[..., Tensor]] = {name: getattr(torch, name) for name in "sum mean amax amin var".split()}
    table["var_biased"] = lambda x, dims, keepdim: torch.var(x, dims, correction=0, keepdim=keepdim)
    for name, function in table.items():
        cases = [(rand(2, 3, 2), dims) for dims in ([0], [1, 1], [0, -1], [1, 0, 2], [0, 3])]
        cases += [(odd_rows(), [0, 1]), (rand(), [0]), (rand(3, 1), [0, 1]), (rand(0, 2), [0, 0]), (rand(0, 2), [0, 1])]
        if not name.startswith("var"):
            cases += [(below(9, 2, 3), [0, 1]), (below(2, 5).bool(), [0]), (torch.full([3], 200).byte(), [0])]
        for x, args in cases:  # keepdim, then the dimensions
            op(name, lambda x, keep, *dims, f=function: f(x, dims or None, keepdim=bool(keep)), x, args=args)
    for x, dim in (
        (rand(2, 3, 2), 0),
        (rand(2, 3, 2), -2),
        (odd_rows(), 1),
        (rand(0, 2), 0),
        (rand(0, 2), 1),
        (rand(), 0),
    ):
        op("argmax", lambda x, dim, keep: torch.argmax(x, dim, bool(keep)), x, args=[dim, dim < 0])
        op("softmax", torch.softmax, x, args=[dim])
        op("log_softmax", torch.log_softmax, x, args=[dim])


def shape_ops() -> None:
    table: dict[str, tuple[Callable[..., Tensor], list[list[float]]]] = {
        "reshape": (lambda x, *sizes: x.reshape(sizes), [[3, -1], [4, 2]]),
        "flatten": (torch.flatten, [[0, -1], [1, 2], [2, 1]]),
        "permute": (lambda x, *dims: x.permute(dims), [[2, 0, 1], [0, 0, 1]]),
        "transpose": (torch.transpose, [[0, -1]]),
        "narrow": (torch.narrow, [[2, 1, 2], [-1, -2, 1], [0, 2, 0], [0, 1, 2]]),
        "row": (lambda x, row: x[row], [[1], [-2], [2]]),
        "squeeze": (torch.squeeze, [[1], [0]]),
        "unsqueeze": (torch.unsqueeze, [[0], [-1], [4]]),
        "expand": (lambda x, *sizes: x.expand(sizes), [[2, -1, 2, 3], [2, 0, 3], [4, 1, 3]]),
        "clone": (torch.clone, [[]]),
        "flip": (lambda x, dim: x.flip(dim), [[0], [-1]]),
        "split": (lambda x, size, dim, piece: x.split(size, dim)[piece], [[2, 2, 0], [2, -1, 1], [5, 0, 0]]),
        "pad": (lambda x, value, *sizes: F.pad(x, sizes, value=value), [[0, 1, 2], [-INF, 0, 1, 1, 0], [0, -1, 1]]),
    }
    for name, (function, choices) in table.items():
        for args in choices:
            op(name, function, rand(2, 1, 3), args=args)
    op("flatten", torch.flatten, rand(), args=[0, -1])
    op("flatten", torch.flatten, rand(0, 2, 3), args=[1, -1])
    op("to_int64", Tensor.long, rand(6))
    op("to_bool", Tensor.bool, special())
    op("to_float64", Tensor.double, rand(2).double())
    for a, b in (rand(2, 3), rand(2, 3)), (rand(2, 0), rand(2, 1)), (below(5, 2, 2), rand(2, 2)):
        for dim in 0, -1:
            op("cat", lambda a, b, dim: torch.cat([a, b, a], dim), a, b, args=[dim])
            op("stack", lambda a, b, dim: torch.stack([a, b], dim), a, b, args=[dim])
    for dim, rows in (0, [2, 0, 2]), (-1, [1, 1]), (1, []), (0, [3]), (0, [-1]):
        indices = torch.tensor(rows, dtype=torch.int64)
        op("index_select", lambda x, i, dim: x.index_select(dim, i), rand(3, 2), indices, args=[dim])
    for dim, indices in (1, below(3, 2, 4)), (0, below(2, 1, 3)), (-1, below(3, 1, 2)), (1, below(3, 2, 0)):
        op("take_along_dim", torch.take_along_dim, rand(2, 3), indices, args=[dim])
    for indices in below(3, 2, 3), below(3), below(3, 0), torch.tensor([3]), torch.tensor([-1]):
        op("embedding", F.embedding, indices, rand(3, 2))


def products() -> None:
    shapes = [[3], [2, 3], [3, 2], [2, 2, 3], [2, 1, 3, 2], [0, 3], [3, 0]]
    for a, b in itertools.product(shapes, shapes):
        if a[-1] == b[max(len(b) - 2, 0)] or len(a) + len(b) == 3:
            op("matmul", torch.matmul, rand(*a), rand(*b))
    op("matmul", torch.matmul, odd_rows(), rand(3, 2))
    op("matmul", torch.matmul, rand(), rand(3))
    for x in rand(4, 3), rand(3), rand(2, 2, 3), rand(0, 3), odd_rows(), rand(2, 4):
        op("linear", F.linear, x, rand(2, 3), rand(2))
    op("linear", F.linear, rand(5, 3), rand(1, 3))
    op("linear", F.linear, rand(2, 0), rand(3, 0), rand(3))


def images() -> None:
    def conv2d(x: Tensor, weight: Tensor, *rest: Any) -> Tensor:
        bias, a = (rest[0], rest[1:]) if isinstance(rest[0], Tensor) else (None, rest)
        return F.conv2d(x, weight, bias, a[0:2], a[2:4], a[4:6], a[6])

    for x, weight, args in [  # stride, padding, dilation, groups
        ([2, 2, 4, 3], [3, 2, 3, 3], [1, 1, 1, 1, 1, 1, 1]),
        ([1, 1, 6, 5], [2, 1, 3, 2], [2, 3, 0, 1, 1, 1, 1]),
        ([1, 4, 5, 4], [2, 2, 2, 2], [1, 1, 1, 0, 3, 2, 2]),
        ([1, 3, 3, 3], [6, 1, 2, 2], [1, 1, 0, 0, 1, 1, 3]),
        ([2, 3, 1, 1], [2, 3, 1, 1], [2, 2, 2, 2, 1, 1, 1]),
        ([0, 2, 3, 3], [2, 2, 2, 2], [1, 1, 0, 0, 1, 1, 1]),
        ([1, 1, 2, 2], [1, 1, 3, 3], [1, 1, 0, 0, 1, 1, 1]),
        ([1, 3, 2, 2], [2, 2, 1, 1], [1, 1, 0, 0, 1, 1, 1]),
    ]:
        op("conv2d", conv2d, rand(*x), rand(*weight), rand(weight[0]), args=args)
    op("conv2d", conv2d, odd_rows()[None, None], rand(1, 1, 1, 2), args=[1, 1, 0, 0, 1, 1, 1])
    for name in "max_pool2d", "avg_pool2d":
        for image, args in [  # kernel, stride, padding
            (rand(2, 2, 4, 5), [2, 2, 2, 2, 0, 0]),
            (rand(1, 2, 5, 4), [3, 3, 2, 2, 1, 1]),
            (rand(1, 1, 3, 5), [1, 3, 2, 1, 0, 1]),
            (torch.ones(1, 1, 3, 3), [2, 2, 1, 1, 0, 0]),
            (odd_rows()[None, None], [1, 3, 1, 1, 0, 0]),
            (odd_rows()[None, None, :, :2], [2, 2, 2, 2, 0, 0]),
            (rand(0, 2, 2, 2), [2, 2, 2, 2, 0, 0]),
            (rand(1, 1, 2, 2), [3, 3, 1, 1, 0, 0]),
            (rand(1, 1, 2, 2), [2, 2, 1, 1, 2, 2]),
        ]:
            op(name, lambda x, *a, f=name: getattr(F, f)(x, a[0:2], a[2:4], a[4:6]), image, args=args)


def degenerate_shapes() -> None:
    for dims in [0, 0], [-1, 0], [0, 1]:
        op("transpose", torch.transpose, rand(), args=dims)
    for dim in 0, -1, 1:
        op("flip", lambda x, dim: x.flip(dim), rand(), args=[dim])
        op("index_select", lambda x, i, dim: x.index_select(dim, i), rand(), torch.tensor([0]), args=[dim])
        op("take_along_dim", torch.take_along_dim, rand(), torch.tensor(0), args=[dim])
        for a, b in (rand(0), rand(1, 2)), (below(5, 2, 2), rand(0)), (rand(0), rand(0)), (rand(0, 3), rand(1, 2)):
            op("cat", lambda a, b, dim: torch.cat([a, b, a], dim), a, b, args=[dim])
    for bounds in [2, 5], [0, 1]:
        op("clamp_int", torch.clamp, torch.tensor([False, True]), args=bounds)


def losses() -> None:
    for reduction, word in enumerate(REDUCTIONS):
        for name in "mse_loss", "smooth_l1_loss", "binary_cross_entropy_with_logits":
            pairs = [(rand(3, 2), rand(3, 2).abs() / 2), (rand(0, 2), rand(0, 2)), (rand(), rand().abs() / 2)]
            # PyTorch's logistic loss of an infinite logit is NaN even where the limit exists.
            edges = special()[: 12 if name.startswith("binary") else None]
            pairs += [(edges, torch.full_like(edges, value)) for value in ([0.0, 1.0] if word == "none" else [])]
            for x, y in pairs:
                op(name, lambda x, y, _, f=name, r=word: getattr(F, f)(x, y, reduction=r), x, y, args=[reduction])
        for logits, classes, ignored in [
            (rand(4, 3), below(3, 4), -100),
            (rand(4, 3), torch.tensor([0, 1, 2, 1]), 1),
            (rand(2, 3), torch.tensor([-100, -100]), -100),
            (rand(2, 3, 2), below(3, 2, 2), -100),
            (rand(3), below(3), -100),
            (rand(2, 1), below(1, 2), -100),
            (rand(0, 3), below(3, 0), -100),
            (odd_rows(), torch.tensor([1, 0, 1, 0, 2, 2]), -100),
            (odd_rows()[3:4], torch.tensor([1]), -100),
            (rand(1, 3), torch.tensor([3]), -100),
        ]:
            op(
                "cross_entropy",
                lambda x, y, r, ignored: F.cross_entropy(x, y, reduction=REDUCTIONS[r], ignore_index=ignored),
                logits,
                classes,
                args=[reduction, ignored],
            )


def norms() -> None:
    for x in rand(2, 3), rand(2, 2, 3), rand(3), rand(0, 3), odd_rows(), torch.ones(2, 3), rand(3, 2):
        op("layer_norm", lambda x, w, b, eps: F.layer_norm(x, [3], w, b, eps), x, rand(3), rand(3), args=[1e-3])
    for training in 0, 1:
        for x in rand(4, 2), rand(2, 2, 3), rand(1, 2, 2, 2), rand(1, 2), odd_rows()[:2, :2]:
            op(
                "batch_norm",
                lambda x, w, b, mean, var, training: F.batch_norm(x, mean, var, w, b, bool(training)),
                *[x, rand(2), rand(2), rand(2), rand(2).abs() + 0.25],
                args=[training],
                fixed=2,
            )
    op(
        "running_statistics",
        lambda x, mean, var: (F.batch_norm(x, mean, var, training=True), torch.stack([mean, var]))[1],
        *[rand(4, 2), rand(2), rand(2).abs()],
        fixed=3,
    )
    for p, training in (0.0, 1), (1.0, 1), (0.5, 0), (1.5, 1):
        op("dropout", lambda x, p, training: F.dropout(x, p, bool(training)), rand(4), args=[p, training])


def layer(name: str, module: nn.Module, x: Tensor) -> None:
    """Records a layer's state dict, output and gradients, its state dict after that, and its output in eval mode."""
    for key, tensor in module.state_dict().items():
        tensor.copy_(rand(*tensor.shape).abs() + 0.25 if key.endswith(("var", "tracked")) else rand(*tensor.shape))
    x.requires_grad_(x.is_floating_point())

    def run() -> dict[str, Tensor | None]:
        y = module(x)
        y.backward(upstream(y))
        outputs = {"y": y, "grad.x": x.grad} | {f"grad.{key}": p.grad for key, p in module.named_parameters()}
        outputs |= {f"after.{key}": buffer for key, buffer in module.named_buffers()}
        return outputs | {"eval": module.eval()(x)}

    record(name, [], {"x": x, **module.state_dict()}, run)


def layers() -> None:
    layer("Linear", nn.Linear(3, 2), rand(4, 3))
    layer("Linear_no_bias", nn.Linear(3, 2, bias=False), rand(2, 2, 3))
    layer("Conv2d", nn.Conv2d(2, 4, (2, 3), stride=2, padding=1, groups=2), rand(1, 2, 3, 4))
    for x in rand(5, 2), rand(2, 2, 3), rand(1, 2):
        layer("BatchNorm1d", nn.BatchNorm1d(2), x)
    layer("BatchNorm2d", nn.BatchNorm2d(2, eps=0.01, momentum=0.25), rand(2, 2, 2, 2))
    layer("LayerNorm", nn.LayerNorm(4), rand(2, 4))
    layer("Embedding", nn.Embedding(4, 2), below(4, 2, 3))
    layer("Dropout", nn.Dropout(1.0), rand(3))
    layer("MaxPool2d", nn.MaxPool2d(2), rand(1, 1, 4, 5))
    layer("AvgPool2d", nn.AvgPool2d(2), rand(1, 1, 4, 5))
    layer("GELU_tanh", nn.GELU("tanh"), rand(4))
    for name in "ReLU", "GELU", "Tanh", "Sigmoid", "Flatten":
        layer(name, getattr(nn, name)(), rand(2, 1, 3))
    block = nn.Sequential(nn.Conv2d(1, 2, 2, bias=False), nn.BatchNorm2d(2), nn.Tanh())
    layer("Sequential", nn.Sequential(block, nn.Flatten(), nn.Linear(8, 2)), rand(2, 1, 3, 3))


def optimizer(name: str, make: Callable[[list[Tensor]], torch.optim.Optimizer], args: Sequence[float]) -> None:
    """Records five steps on two parameters. The second has no gradient in steps 0 and 2, and so falls behind."""
    a, b, gradients = rand(6), rand(6), rand(5, 6)
    gradients[:, 0] = 0
    gradients[3, 4:] = torch.tensor([NAN, INF])

    def run() -> dict[str, Tensor | None]:
        stepper = make([a, b])
        for step, gradient in enumerate(gradients):
            a.grad, b.grad = gradient.clone(), None if step in (0, 2) else -gradient
            stepper.step()
        return {"a": a, "b": b}

    record(name, args, {"a": a, "b": b, "gradients": gradients}, run)


def optimizers() -> None:
    def sgd(lr: float, momentum: float, decay: float, nesterov: bool) -> None:
        args = [lr, momentum, decay, nesterov]
        optimizer("SGD", lambda p: torch.optim.SGD(p, lr, momentum, weight_decay=decay, nesterov=nesterov), args)

    def adam(name: str, lr: float, beta1: float, beta2: float, eps: float, decay: float) -> None:
        make = getattr(torch.optim, name)
        optimizer(name, lambda p: make(p, lr, (beta1, beta2), eps, decay), [lr, beta1, beta2, eps, decay])

    for name in "SGD", "Adam", "AdamW":
        optimizer(name, getattr(torch.optim, name), [])
    sgd(0.1, 0.9, 0, False)
    sgd(0.1, 0, 0.5, False)
    sgd(0.1, 0.8, 0.25, True)
    sgd(0.1, 0, 0, True)
    for name in "Adam", "AdamW":
        adam(name, 0.1, 0.9, 0.999, 1e-8, 0)
        adam(name, 0.1, 0.5, 0.75, 0.01, 0.3)
        adam(name, 0.1, 1.0, 0.75, 0.01, 0)

    def clip(a: Tensor, b: Tensor, limit: float) -> Tensor:
        parameters = [torch.zeros_like(a), torch.zeros_like(b), torch.zeros(1)]
        parameters[0].grad, parameters[1].grad = a, b
        return torch.cat([nn.utils.clip_grad_norm_(parameters, limit)[None], a, b])

    for a, limit in (rand(3), 1), (rand(3), 100), (torch.tensor([NAN, 1]), 1), (torch.tensor([INF, 1]), 1):
        op("clip_grad_norm", clip, a, rand(2), args=[limit], fixed=2)


def printing() -> None:
    def steps(*shape: int) -> Tensor:
        return torch.arange(math.prod(shape)).reshape(shape)

    tensors = [rand(), rand(2, 3), rand(2, 1, 2, 2), rand(30), rand(2, 12) * 100, rand(0), rand(0, 3), special()]
    tensors += [torch.tensor(x) for x in ([1.0, -20], [1e-5, 1], [1e9, 2e9], [0.5, 600], [NAN, 1], [-INF], [0.0, 0])]
    tensors += [steps(), steps(40) - 5, steps(2, 3).byte(), steps(0), steps(2, 2) > 0, steps(0) > 0, steps(1001) % 7]
    tensors += [steps(8, 2, 63) % 9 / 2, rand(2).double(), rand(8).double() + 0.125, rand(3).requires_grad_()]
    for tensor in tensors:
        record("print", [], {"0": tensor}, dict)
        # shoal's dtypes have no "torch." in front.
        lines.extend(f"text {line}".rstrip() for line in str(tensor).replace("torch.", "").split("\n"))


def weights_file() -> None:
    """A model as a DataParallel run saves it, with an input and its output, and a tensor of each other dtype."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(1, 2, 2), nn.BatchNorm2d(2), nn.ReLU(), nn.Flatten(), nn.Linear(8, 3))
    x = torch.randn(2, 1, 3, 3)
    model(x)
    tensors = {f"module.{key}": tensor for key, tensor in model.state_dict().items()}
    tensors |= {"x": x, "y": model.eval()(x).detach()}
    for dtype in "float16 bfloat16 float64 int8 int16 int32 uint8 bool".split():
        tensors[dtype] = torch.tensor([0, 1, 96]).to(getattr(torch, dtype))
    save_file(tensors, Path(__file__).with_name("pytorch.safetensors"))


def main() -> None:
    warnings.simplefilter("ignore")  # on the variance of no values, and the like
    lines.append(f"# Written by record.py with PyTorch {torch.__version__}.")
    sections = [unary_ops, binary_ops, reductions, shape_ops, products, images, losses, norms, layers, optimizers]
    for cases in [*sections, printing, degenerate_shapes]:
        section(cases.__name__)
        cases()
    Path(__file__).with_name("pytorch.txt").write_text("\n".join(lines) + "\n")
    weights_file()


if __name__ == "__main__":
    main()
