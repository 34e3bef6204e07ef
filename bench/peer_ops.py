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
    lines, heads, channels = torch.randn(16, 16, n), torch.randn(1, 4, n, 32), torch.randn(16)
    chance, target, weights = torch.rand(n, n) * 0.9 + 0.05, torch.rand(n, n), torch.rand(n) + 0.5
    lstm, gru = torch.nn.LSTM(16, 64), torch.nn.GRU(16, 64)
    leaves = [leaf.requires_grad_() for leaf in (a, b, row, image, weight, lines, heads, channels, chance)]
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
        "silu": lambda: F.silu(a),
        "softplus": lambda: F.softplus(a),
        "elu": lambda: F.elu(a),
        "log1p": b.log1p,
        "rsqrt": b.rsqrt,
        "floor": a.floor,
        "round": a.round,
        "sign": a.sign,
        "isnan": a.isnan,
        "isfinite": a.isfinite,
        "pow_tensor": lambda: b.pow(a),
        "pow_of_number": lambda: torch.pow(2.5, a),
        "clamp_min": lambda: a.clamp_min(0),
        "where_number": lambda: torch.where(mask, a, 0),
        "triu": lambda: a.triu(1),
        "argmin": lambda: a.argmin(1),
        "any": lambda: mask.any(1),
        "all": mask.all,
        "logsumexp": lambda: a.logsumexp(1),
        "stddev": lambda: a.std(1),
        "norm": lambda: torch.linalg.vector_norm(a, 2, 1),
        "norm_1": lambda: torch.linalg.vector_norm(a, 1),
        "normalize": lambda: F.normalize(a),
        "cumsum": lambda: a.cumsum(1),
        "cumsum_rows": lambda: a.cumsum(0),
        "cumprod": lambda: b.cumprod(1),
        "sort": lambda: a.sort()[0],
        "topk": lambda: a.topk(5)[0],
        "slice": lambda: a[:, ::2],
        "chunk": lambda: a.chunk(4, 1)[1],
        "repeat": lambda: a.repeat(2, 2),
        "roll": lambda: a.roll(3, 1),
        "diagonal": a.diagonal,
        "diag": row.diag,
        "pad_reflect": lambda: F.pad(image, (1, 1, 1, 1), "reflect"),
        "gather": lambda: a.gather(1, index),
        "scatter_add": lambda: a.scatter_add(1, index, b),
        "index_add": lambda: a.index_add(0, classes, b),
        "masked_select": lambda: a[mask],
        "embedding_padded": lambda: F.embedding(classes, a, 0),
        "conv_transpose2d": lambda: F.conv_transpose2d(image, weight, stride=2, padding=1),
        "conv1d": lambda: F.conv1d(lines, weight.flatten(2)),
        "max_pool1d": lambda: F.max_pool1d(lines, 2),
        "avg_pool1d": lambda: F.avg_pool1d(lines, 2),
        "max_pool2d_ceil": lambda: F.max_pool2d(image, 3, 2, ceil_mode=True),
        "adaptive_avg_pool2d": lambda: F.adaptive_avg_pool2d(image, 3),
        "global_avg_pool2d": lambda: F.adaptive_avg_pool2d(image, 1),
        "nearest": lambda: F.interpolate(image, scale_factor=2),
        "bilinear": lambda: F.interpolate(image, scale_factor=2, mode="bilinear"),
        "group_norm": lambda: F.group_norm(image, 4, channels, channels),
        "rms_norm": lambda: F.rms_norm(a, (n,), row, 1e-6),
        "dropout2d": lambda: F.dropout2d(image),
        "attention": lambda: F.scaled_dot_product_attention(heads, heads, heads),
        "causal_attention": lambda: F.scaled_dot_product_attention(heads, heads, heads, is_causal=True),
        "lstm": lambda: lstm(lines.transpose(0, 2))[0],
        "gru": lambda: gru(lines.transpose(0, 2))[0],
        "l1_loss": lambda: F.l1_loss(a, b),
        "binary_cross_entropy": lambda: F.binary_cross_entropy(chance, target),
        "pos_weight": lambda: F.binary_cross_entropy_with_logits(a, target, pos_weight=weights),
        "nll_loss": lambda: F.nll_loss(a, classes),
        "kl_div": lambda: F.kl_div(a, target, reduction="batchmean"),
        "class_weights": lambda: F.cross_entropy(a, classes, weights),
        "label_smoothing": lambda: F.cross_entropy(a, classes, label_smoothing=0.1),
        "soft_targets": lambda: F.cross_entropy(a, target),
        "arange": lambda: torch.arange(1, 2 * n * n, 2),
        "linspace": lambda: torch.linspace(0, 1, n * n),
        "eye": lambda: torch.eye(n),
        "one_hot": lambda: F.one_hot(classes, n),
        "multinomial_once": lambda: b.multinomial(8),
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
