"""Cases of the ops that reduce, sort, view, pick and make tensors."""

from collections.abc import Callable

import torch
from recording import INF, NAN, below, distinct, odd_rows, op, rand, special
from torch import Tensor
from torch.nn import functional as F

PAD_MODES = ["constant", "reflect", "replicate", "circular"]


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


def logsumexp(x: Tensor, dims: list[int], keepdim: bool) -> Tensor:
    """In float64, since PyTorch's float32 gradient loses digits at large values."""
    dims = dims or list(range(x.dim()))
    if x.dtype == torch.bfloat16:  # bfloat16.py wants PyTorch's own error
        return torch.logsumexp(x, dims, keepdim)
    return torch.logsumexp(x.double(), dims, keepdim).float()


def norms_and_tests() -> None:
    table: dict[str, Callable[..., Tensor]] = {
        "any": torch.any,
        "all": torch.all,
        "logsumexp": logsumexp,
        "stddev": torch.std,
    }
    for name, function in table.items():
        cases = [(rand(2, 3, 2), dims) for dims in ([0], [1, 1], [0, 0, 2], [0, 3])]
        cases += [(odd_rows(), [0, 1]), (torch.zeros(2, 2), [0, 1]), (rand(0, 2), [0, 0]), (rand(0, 2), [0, 1])]
        if name != "stddev":
            cases += [(below(2, 3, 2), [0, 1]), (below(2, 4, 2).bool(), [1, -1])]
        for x, args in cases:  # keepdim, then the dimensions
            op(name, lambda x, keep, *dims, f=function: f(x, dims or None, keepdim=bool(keep)), x, args=args)

    def norm(x: Tensor, p: float, keep: int, *dims: int) -> Tensor:
        return torch.linalg.vector_norm(x, p, dims or None, bool(keep))

    for p in 2, 3, 1, INF, -INF, 0, 0.5:
        fixed = int(p == 0)  # whether that has a gradient depends on PyTorch's version
        op("norm", norm, distinct(2, 3) + 0.125, args=[p, 1, -1], fixed=fixed)
        op("norm", norm, torch.tensor([[0.0, 0, 0], [0, 2, -2]]), args=[p, 0, 1], fixed=fixed)
    op("norm", norm, torch.tensor([[0.0, 2], [1, 2]]), args=[-1, 0, 1])
    for x, args in (rand(2, 3), [2, 0]), (rand(2, 2, 2), [2, 1, 0, 2]), (rand(0, 2), [2, 0, 0]), (rand(), [2, 0]):
        op("norm", norm, x, args=args)
    for x, settings in (rand(2, 3), []), (rand(2, 3), [1, 0, 1e-12]), (rand(3, 2), [2, -1, 2]), (torch.zeros(1, 2), []):
        op("normalize", F.normalize, x, args=settings)


def scans_and_sorting() -> None:
    def sort(x: Tensor, dim: int, descending: int) -> tuple[Tensor, Tensor]:
        return torch.sort(x, dim=dim, descending=bool(descending), stable=True)

    zeros = torch.tensor([[2, 0, 3, -1], [0, 2, 0, 4], [1.5, 2, -1, 0]])
    for x, dim in [
        (rand(2, 3, 2), 1),
        (zeros, -1),
        (odd_rows(), 1),
        (rand(0, 2), 0),
        (rand(), 0),
        (rand(2), 1),
        (below(4, 2, 3), 0),
        (below(2, 4).bool(), 0),
    ]:
        op("cumsum", torch.cumsum, x, args=[dim])
        op("cumprod", torch.cumprod, x.nan_to_num(1, 1, 1) if x.is_floating_point() else x, args=[dim])
        if x.dtype != torch.bool:
            op("argmin", lambda x, dim, keep: torch.argmin(x, dim, bool(keep)), x, args=[dim, dim < 0])
        for descending in 0, 1:
            op("sort_indices", lambda *given: sort(*given)[1], x, args=[dim, descending])
        op("sort", lambda *given: sort(*given)[0], x, args=[dim, dim < 0])
    # PyTorch leaves the order of equals open here.
    for x, args in [  # k, dim, largest
        (distinct(2, 5), [2, -1, 1]),
        (distinct(4, 2), [3, 0, 0]),
        (special()[1:], [3, 0, 1]),
        (distinct(3), [0, 0, 1]),
        (distinct(3), [4, 0, 1]),
    ]:
        op("topk", lambda x, k, dim, largest: x.topk(k, dim, bool(largest))[0], x, args=args)
        op("topk_indices", lambda x, k, dim, largest: x.topk(k, dim, bool(largest))[1], x, args=args)


def rearranging() -> None:
    def part(x: Tensor, dim: int, *bounds: int) -> Tensor:
        return x.movedim(dim, 0)[slice(*bounds)].movedim(0, dim)

    table: dict[str, tuple[Callable[..., Tensor], list[list[int]]]] = {
        "slice": (part, [[2, 0, 9, 2], [1, -2, -1, 1], [-1, 1, 4, 3], [0, 2, 1, 1], [0, 0, 2, -1]]),
        "chunk": (lambda x, count, dim, piece: x.chunk(count, dim)[piece], [[3, 2, 1], [2, -2, 1], [0, 0, 0]]),
        "repeat": (lambda x, *times: x.repeat(times), [[1, 1, 2], [2, 1, 1, 1], [1, 0, 1], [2]]),
        "roll": (torch.roll, [[1, 2], [-7, 1], [5]]),
        "diagonal": (torch.diagonal, [[1, 1, 2], [-1, -1, 0], [], [5, 1, 2], [0, 1, 1]]),
    }
    for name, (function, choices) in table.items():
        for args in choices:
            op(name, function, rand(1, 3, 4), args=args)
    op("view", lambda x, *sizes: x.contiguous().view(sizes), rand(2, 3), args=[3, -1])
    for x, offset in (rand(3), 0), (rand(2), -1), (rand(2, 3), 1), (rand(0), 1), (rand(1, 2, 2), 0):
        op("diag", torch.diag, x, args=[offset])
    for mode in 1, 2, 3:
        for x, sizes in (rand(1, 1, 2, 3), [2, 1, 0, 1]), (rand(2, 3), [1, -1]), (rand(1, 2), [3, 0]):
            op("pad_mode", lambda x, mode, *sizes: F.pad(x, sizes, PAD_MODES[mode]), x, args=[mode, *sizes])


def picking() -> None:
    for dim, index in [
        (1, below(3, 2, 4)),
        (1, below(3, 1, 2)),  # take_along_dim would broadcast it to two rows
        (-2, below(2, 3, 2)),
        (1, below(3, 2, 0)),
        (1, below(3, 3, 1)),
        (1, torch.tensor([[3]])),
        (1, torch.tensor([[-1]])),
    ]:
        op("gather", lambda x, i, dim: x.gather(dim, i), rand(2, 3), index, args=[dim])
        tensors = rand(2, 3), index, rand(*index.shape)
        op("scatter_add", lambda x, i, source, dim: x.scatter_add(dim, i, source), *tensors, args=[dim])
    for dim, rows, source in (
        (0, [2, 0, 2], rand(3, 2)),
        (-1, [1], rand(3, 1)),
        (0, [], rand(0, 2)),
        (0, [3], rand(1, 2)),
    ):
        tensors = rand(3, 2), torch.tensor(rows, dtype=torch.int64), source
        op("index_add", lambda x, i, source, dim: x.index_add(dim, i, source), *tensors, args=[dim])
    mask = torch.tensor([[True, False, True], [False, False, True]])
    for index in mask, mask[0], mask[:, 0], mask & False:
        op("masked_select", torch.masked_select, rand(2, 3), index)
        op("subscript", Tensor.__getitem__, rand(2, 3, 2), index)
    op("subscript", Tensor.__getitem__, rand(3, 2), below(3, 2, 2))
    for padding in 1, -1, 3:
        op("embedding", F.embedding, torch.tensor([[1, 2], [0, 1]]), rand(3, 2), args=[padding])


def making() -> None:
    for args in [2, 9, 3], [5, 0, -2], [0, 1, 0.3], [1.0, 3, 1], [2, 2, 1], [0, 1, 0], [3, 0, 1]:
        op("arange", torch.arange, args=args)
    for args in [0, 1, 5], [2, -1, 4], [3, 4, 1], [0, 1, 0], [0, 1, -1]:
        op("linspace", torch.linspace, args=args)
    for sizes in [2], [2, 3], [0], [-1]:
        op("eye", torch.eye, args=sizes)
    for indices, classes in (below(3, 2, 2), 4), (below(3, 3), -1), (below(3, 0), 2), (torch.tensor([2]), 2):
        op("one_hot", F.one_hot, indices, args=[classes])
    # Drawn without replacement, all that can come must come.
    weights = torch.tensor([[0, 9, 0.25, 1], [1, 1e-3, 0, 50]])
    for x, count in (weights, 3), (weights, 5), (torch.tensor([1, NAN]), 1):
        op("multinomial_sorted", lambda x, count: x.multinomial(count).sort()[0], x, args=[count], fixed=1)
