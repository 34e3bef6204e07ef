"""bench/ops.cpp in PyTorch: prints each op's name, size and microseconds, forward and backward."""

import sys
from collections.abc import Callable

import torch
from peer_torch import microseconds
from torch.nn import functional as F


def sweep(n: int) -> None:
    a, b, row = torch.randn(n, n), torch.rand(n, n) + 0.5, torch.randn(n)
    image, weight = torch.randn(1, n // 4, n // 4, 16).permute(0, 3, 1, 2), torch.randn(16, 16, 3, 3)
    mask, index, classes = torch.rand(n, n) < 0.5, torch.randint(n, (n, n)), torch.randint(n, (n,))
    leaves = [leaf.requires_grad_() for leaf in (a, b, row, image, weight)]
    ops: dict[str, Callable[[], torch.Tensor]] = {
        "add": lambda: a + b,
        "add_row": lambda: a + row,
        "subtract": lambda: a - b,
        "multiply": lambda: a * b,
        "scale": lambda: a * 0.5,
        "divide": lambda: a / b,
        "negate": a.neg,
        "less": lambda: a < b,
        "and": lambda: mask & mask,
        "exp": a.exp,
        "log": b.log,
        "sqrt": b.sqrt,
        "abs": a.abs,
        "sin": a.sin,
        "cos": a.cos,
        "tanh": a.tanh,
        "sigmoid": a.sigmoid,
        "relu": a.relu,
        "gelu": lambda: F.gelu(a),
        "gelu_tanh": lambda: F.gelu(a, approximate="tanh"),
        "leaky_relu": lambda: F.leaky_relu(a),
        "square": lambda: a.pow(2),
        "cube": lambda: a.pow(3),
        "pow": lambda: b.pow(1.7),
        "clamp": lambda: a.clamp(-1, 1),
        "maximum": lambda: a.maximum(b),
        "where": lambda: torch.where(mask, a, b),
        "masked_fill": lambda: a.masked_fill(mask, 0),
        "tril": a.tril,
        "sum": a.sum,
        "sum_rows": lambda: a.sum(0),
        "mean_columns": lambda: a.mean(1),
        "var": lambda: a.var(1),
        "amax": lambda: a.amax(1),
        "argmax": lambda: a.argmax(1),
        "softmax": lambda: a.softmax(1),
        "softmax_rows": lambda: a.softmax(0),
        "log_softmax": lambda: a.log_softmax(1),
        "transpose_copy": lambda: a.t().contiguous(),
        "cast": a.double,
        "narrow": lambda: a.narrow(1, 1, n // 2),
        "cat": lambda: torch.cat([a, b], 1),
        "stack": lambda: torch.stack([a, b]),
        "pad": lambda: F.pad(a, (1, 1, 2, 2)),
        "flip": lambda: a.flip(1),
        "index_select": lambda: a.index_select(1, classes),
        "take_along_dim": lambda: a.take_along_dim(index, 1),
        "embedding": lambda: F.embedding(classes, a),
        "matmul": lambda: a @ b,
        "matmul_vector": lambda: a @ row,
        "matmul_batch": lambda: image @ image,
        "linear": lambda: F.linear(a, b, row),
        "conv2d": lambda: F.conv2d(image, weight, padding=1),
        "max_pool2d": lambda: F.max_pool2d(image, 2),
        "avg_pool2d": lambda: F.avg_pool2d(image, 2),
        "batch_norm": lambda: F.batch_norm(a, None, None, row, row, training=True),
        "layer_norm": lambda: F.layer_norm(a, (n,), row, row),
        "dropout": lambda: F.dropout(a),
        "mse_loss": lambda: F.mse_loss(a, b),
        "smooth_l1_loss": lambda: F.smooth_l1_loss(a, b),
        "logistic_loss": lambda: F.binary_cross_entropy_with_logits(a, b),
        "cross_entropy": lambda: F.cross_entropy(a, classes),
        "zeros": lambda: torch.zeros(n, n),
        "rand": lambda: torch.rand(n, n),
        "randn": lambda: torch.randn(n, n),
        "randint": lambda: torch.randint(1000, (n, n)),
        "randperm": lambda: torch.randperm(n * n),
        "multinomial": lambda: b.multinomial(8, replacement=True),
    }

    def timed(op: Callable[[], torch.Tensor]) -> float:
        grad = torch.ones_like(op())

        def step() -> None:
            for leaf in leaves:
                leaf.grad = None
            if (y := op()).requires_grad:
                y.backward(grad)

        return microseconds(step, 0.04)

    for name in sys.argv[1:] or ops:
        print(f"{name} {n} {timed(ops[name]):.2f}")


if __name__ == "__main__":
    for size in (16, 128, 1024):
        sweep(size)
