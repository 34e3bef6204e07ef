"""Cases of the element-wise ops."""

from collections.abc import Callable

import torch
from recording import INF, NAN, below, given, odd_rows, op, positive, rand, special
from torch import Tensor
from torch.nn import functional as F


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
    for bounds in (-1, 0.5), (0, INF), (1, -1), (NAN, 1):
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


def activations_and_rounding() -> None:
    table: dict[str, Callable[..., Tensor]] = {name: getattr(F, name) for name in "silu softplus elu".split()}
    table |= {name: getattr(torch, name) for name in "log1p rsqrt floor round sign isnan isfinite".split()}
    for name, function in table.items():
        for x in special(), rand(2, 3), rand(), rand(0, 2):
            op(name, function, x)
        if hasattr(torch, name):
            op(name, function, torch.tensor([-2, 0, 3]))
    op("round", torch.round, torch.tensor([-2.5, -1.5, -0.5, 0.5, 1.5, 2.5, 0.4999999, 8388609]))
    op("log1p", torch.log1p, torch.tensor([1e-10, -1e-5, -0.96875, 1e30]))
    for x in special(), rand(6):
        op("softplus", F.softplus, x, args=[2, 1.25])
        op("elu", F.elu, x, args=[0.5])


def ops_with_numbers() -> None:
    integers, mask = torch.tensor([-2, 0, 3]), torch.tensor([True, False, True])
    bases, exponents = torch.tensor([0, 1, -2, 0.5, NAN, INF]), torch.tensor([0, 1, -1, 2.5, NAN])
    for a, b in (bases[:, None].repeat(1, 5), exponents.repeat(6, 1)), (positive(2, 1), rand(3)), (rand(3), integers):
        op("pow_tensor", torch.pow, a, b)
    for base, x in (2.0, special()), (0.0, exponents), (0.5, rand(3)), (2.0, integers):
        op("scalar_pow", lambda x, base: torch.pow(base, x), x, args=[base])
    for x, bound in (special(), 0.5), (rand(6), 0), (integers, 1), (integers, 0.5):
        op("clamp_min", torch.clamp_min, x, args=[bound])
        op("clamp_max", torch.clamp_max, x, args=[bound])
    for bounds in [0, NAN], [NAN, 0.5], [NAN, NAN]:
        for x in rand(6), integers:
            op("clamp_open", lambda x, low, high: x.clamp(given(low), given(high)), x, args=bounds)
    for x, value in (rand(2, 3), -INF), (rand(), 0), (integers, 5), (integers, 0.5):
        op("where_scalar", torch.where, mask, x, args=[value])
        op("scalar_where", lambda mask, x, value: torch.where(mask, value, x), mask, x, args=[value])
    for values in [1, 0], [0, -INF], [0.5, 2]:
        op("where_scalars", torch.where, mask, args=values)
    for x, diagonal in (rand(3, 3), 1), (rand(2, 2, 3), -1), (odd_rows(), 0), (rand(2, 2), 5), (rand(3), 0):
        op("tril_from", torch.tril, x, args=[diagonal])
        op("triu", torch.triu, x, args=[diagonal])


def smooth_inputs() -> None:
    """Inputs at which these ops have finite second derivatives."""
    for name in "log sqrt log1p rsqrt".split():
        op(name, getattr(torch, name), positive(4))
    for exponent in 2, -1.5:
        op("pow", torch.pow, positive(4), args=[exponent])
    op("leaky_relu", F.leaky_relu, rand(6), args=[0.25])
    op("clamp", torch.clamp, rand(6), args=[-1, 0.5])
    op("div", torch.div, rand(2, 3), positive(3))
    for name in "add sub mul div".split():
        function = getattr(torch, name)
        op(f"{name}_scalar", function, rand(3), args=[1.5])
        op(f"scalar_{name}", lambda x, s, f=function: f(torch.tensor(s), x), positive(3), args=[1.5])
