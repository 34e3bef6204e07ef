"""The inputs that cases are made of, and how a case is written to pytorch.txt:

case NAME ARGUMENTS...                          (an argument that is not given is nan)
in|leaf|out NAME DTYPE SIZES... : VALUES...     (a leaf is an input that needs a gradient)
twice                                           (the outputs are first and second derivatives)
text LINE                                       (how the input prints)
error                                           (PyTorch refuses the case)
"""

import math
import random
import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

NAN, INF = math.nan, math.inf
lines: list[str] = []
draws = random.Random()


def section(name: str) -> None:
    """Seeds the inputs that follow, so that a new case changes no other section of the file."""
    draws.seed(zlib.crc32(name.encode()))
    torch.manual_seed(zlib.crc32(name.encode()))


def rand(*shape: int) -> Tensor:
    """Quarters from -2 to 2: short to write, and full of ties and zeros."""
    return torch.tensor([draws.randint(-8, 8) / 4 for _ in range(math.prod(shape))]).reshape(shape)


def positive(*shape: int) -> Tensor:
    return rand(*shape).abs() + 0.25


def distinct(*shape: int) -> Tensor:
    """Quarters with no ties."""
    return torch.tensor(draws.sample(range(-20, 20), math.prod(shape))).reshape(shape) / 4


def below(limit: int, *shape: int) -> Tensor:
    return torch.tensor([draws.randrange(limit) for _ in range(math.prod(shape))], dtype=torch.int64).reshape(shape)


def special() -> Tensor:
    return torch.tensor([0.0, -0.0, 1, -1, 0.5, -2.25, 1e-3, 20, -20, 80, -80, NAN, INF, -INF])


def odd_rows() -> Tensor:
    return torch.tensor([[1, 3, 3], [2, NAN, NAN], [INF, 0, INF], [-INF, 1, 2], [-INF] * 3, [900, 901, -900]])


def upstream(like: Tensor) -> Tensor:
    """The gradient that backward starts from. runners.cpp has the same formula."""
    return ((torch.arange(like.numel()) * 7 % 11 - 4.5) / 4).reshape(like.shape).to(like.dtype)


def write(role: str, name: str, tensor: Tensor) -> None:
    values = [f"{x:.7g}" if isinstance(x, float) else str(int(x)) for x in tensor.clone().flatten().tolist()]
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
    except (RuntimeError, IndexError, ValueError, AssertionError):
        lines.append("error")
        return
    for key, output in outputs.items():
        if output is not None:
            write("out", key, output)


def given(argument: float) -> float | None:
    return None if math.isnan(argument) else argument


@dataclass
class Call:
    """An op with its tensors, of which some may be None, and its other arguments."""

    name: str
    function: Callable[..., Tensor]
    tensors: list[Tensor | None]
    args: Sequence[float]

    def inputs(self) -> dict[str, Tensor]:
        return {str(i): x for i, x in enumerate(self.tensors) if x is not None}

    def output(self) -> Tensor:
        return self.function(*self.tensors, *self.args)

    def once(self) -> dict[str, Tensor | None]:
        y = self.output()
        if y.requires_grad:
            torch.autograd.backward(y, upstream(y))
        return {"y": y} | {f"grad.{key}": x.grad for key, x in self.inputs().items()}

    def twice(self) -> dict[str, Tensor]:
        """The gradients, and those of a weighted sum of them by the inputs and by the upstream gradient."""
        y = self.output()
        leaves = {key: x for key, x in self.inputs().items() if x.requires_grad}
        start = upstream(y).requires_grad_()
        first = torch.autograd.grad(y, list(leaves.values()), start, create_graph=True, materialize_grads=True)
        outputs = {f"grad.{key}": gradient for key, gradient in zip(leaves, first)}
        total = 0 * start.sum() + sum((gradient * upstream(gradient)).sum() for gradient in first)
        leaves["upstream"] = start
        second = torch.autograd.grad(total, list(leaves.values()), materialize_grads=True)
        return outputs | {f"second.{key}": gradient for key, gradient in zip(leaves, second)}


calls: list[Call] = []


def op(
    name: str, function: Callable[..., Tensor], *tensors: Tensor | None, args: Sequence[float] = (), fixed: int = 0
) -> None:
    """Records function(*tensors, *args), and the gradients of all float tensors but the last `fixed`."""
    copies = [
        x if x is None else x.detach().clone().requires_grad_(x.is_floating_point() and i < len(tensors) - fixed)
        for i, x in enumerate(tensors)
    ]
    call = Call(name, function, copies, args)
    calls.append(call)
    record(name, args, call.inputs(), call.once)
