"""Cases of products, convolutions, attention, normalization and losses."""

import itertools
from typing import Any

import torch
from recording import INF, NAN, below, given, odd_rows, op, positive, rand, special
from torch import Tensor
from torch.nn import functional as F

REDUCTIONS = ["mean", "sum", "none"]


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


def transposed_and_1d() -> None:
    def transposed(x: Tensor, weight: Tensor, bias: Tensor, *a: int) -> Tensor:
        return F.conv_transpose2d(x, weight, bias, a[0:2], a[2:4], a[4:6], a[8], a[6:8])

    for x, weight, args in [  # stride, padding, output padding, dilation, groups
        ([2, 2, 2, 2], [2, 1, 4, 4], [2, 2, 1, 1, 0, 0, 1, 1, 1]),
        ([1, 4, 2, 1], [4, 1, 2, 3], [3, 2, 0, 1, 2, 1, 1, 2, 2]),
        ([2, 2, 1], [2, 3, 2, 2], [1, 1, 0, 0, 1, 0, 2, 1, 1]),
        ([0, 1, 2, 2], [1, 1, 2, 2], [1, 1, 0, 0, 0, 0, 1, 1, 1]),
        ([1, 1, 2, 2], [1, 1, 2, 2], [2, 2, 0, 0, 2, 0, 1, 1, 1]),
        ([1, 2, 1, 1], [1, 2, 1, 1], [1, 1, 0, 0, 0, 0, 1, 1, 1]),
    ]:
        op("conv_transpose2d", transposed, rand(*x), rand(*weight), rand(weight[1] * args[-1]), args=args)
    for x, weight, args in [  # stride, padding, dilation, groups
        ([2, 2, 5], [3, 2, 3], [2, 1, 1, 1]),
        ([4, 5], [2, 2, 2], [1, 0, 3, 2]),
        ([1, 1, 2], [1, 1, 3], [1, 0, 1, 1]),
    ]:
        op("conv1d", F.conv1d, rand(*x), rand(*weight), rand(weight[0]), args=args)
    for kind in "max", "avg":
        line, image = getattr(F, f"{kind}_pool1d"), getattr(F, f"{kind}_pool2d")
        # Kernel, stride, padding and ceil_mode. A last window must start inside the input or its left padding.
        for x, args in (
            ([1, 2, 5], [2, 2, 0, 0]),
            ([2, 6], [3, 2, 1, 1]),
            ([1, 5], [2, 2, 1, 1]),
            ([1, 2], [3, 2, 0, 1]),
        ):
            op(f"{kind}_pool1d", lambda x, *a, f=line: f(x, *a[:3], ceil_mode=bool(a[3])), rand(*x), args=args)
        for args in [2, 2, 2, 2, 0, 0, 1], [3, 2, 2, 3, 1, 1, 1]:
            pool = lambda x, *a, f=image: f(x, a[0:2], a[2:4], a[4:6], ceil_mode=True)  # noqa: E731
            op(f"{kind}_pool2d", pool, rand(1, 1, 4, 5), args=args)


def resizing() -> None:
    def interpolate(x: Tensor, bilinear: int, aligned: int, *size: float) -> Tensor:
        target: dict[str, Any] = {"size": size} if len(size) == 2 else {"scale_factor": size[0]}
        return F.interpolate(x, **target, mode=["nearest", "bilinear"][bilinear], align_corners=bool(aligned) or None)

    for mode in [0, 0], [1, 0], [1, 1]:
        for x, size in ([2, 1, 2, 2], [2]), ([1, 2, 3, 2], [2, 5]), ([1, 1, 3, 4], [1.7]), ([1, 1, 3, 3], [1, 1]):
            op("interpolate", interpolate, rand(*x), args=[*mode, *size])
    op("interpolate", interpolate, rand(1, 1, 2, 2), args=[0, 1, 2])
    op("interpolate", interpolate, rand(1, 1, 2, 2), args=[0, 0, 0.25])
    for x, sizes in ([2, 2, 2, 3], [1, 1]), ([1, 1, 5, 4], [3, 2]), ([2, 2, 2], [3, 1]), ([0, 1, 2, 2], [1, 1]):
        op("adaptive_avg_pool2d", lambda x, *size: F.adaptive_avg_pool2d(x, size), rand(*x), args=sizes)


def norms_within_samples() -> None:
    def group_norm(x: Tensor, weight: Tensor | None, bias: Tensor | None, groups: int, eps: float) -> Tensor:
        return F.group_norm(x, groups, weight, bias, eps)

    def rms_norm(x: Tensor, weight: Tensor | None, eps: float) -> Tensor:
        return F.rms_norm(x, [3], weight, eps)

    for x, groups in (rand(2, 4, 1, 3), 2), (rand(2, 4), 1), (rand(1, 4, 3), 4), (rand(0, 4, 2), 2), (rand(1, 4), 3):
        op("group_norm", group_norm, x, rand(4), rand(4), args=[groups, 1e-3])
    op("group_norm", group_norm, odd_rows()[None], None, None, args=[6, 1e-3])
    op("group_norm", group_norm, rand(2, 2, 2), None, None, args=[1, 0.5])
    for x in rand(2, 2, 3), rand(3), rand(0, 3), torch.zeros(1, 3), rand(3, 2):
        op("rms_norm", rms_norm, x, rand(3), args=[1e-3])
    op("rms_norm", rms_norm, rand(2, 3), None, args=[0.5])
    for p, training in (0.0, 1), (1.0, 1), (0.5, 0), (1.5, 1):
        op("dropout2d", lambda x, p, training: F.dropout2d(x, p, bool(training)), rand(1, 2, 1, 2), args=[p, training])


def attention() -> None:
    def attend(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, causal: int, scale: float) -> Tensor:
        options = {"is_causal": bool(causal), "scale": given(scale), "enable_gqa": True}
        return F.scaled_dot_product_attention(query, key, value, mask, **options)

    blind_row = torch.tensor([[True, False, True], [False, False, False]])
    for batch, heads, shared, queries, mask, args in [  # causal, scale
        (2, 2, 2, 2, None, [0, NAN]),
        (1, 1, 1, 3, None, [1, NAN]),
        (1, 1, 1, 2, None, [1, 0.25]),
        (1, 1, 1, 4, None, [1, NAN]),
        (1, 4, 2, 1, None, [0, NAN]),
        (1, 2, 2, 2, blind_row, [0, NAN]),
        (2, 1, 1, 2, blind_row[:, None, None], [0, NAN]),
        (1, 2, 2, 2, rand(2, 3).masked_fill(~blind_row, -INF), [0, NAN]),
        (2, 1, 1, 2, rand(1, 1, 2, 3), [0, 1]),
        (0, 1, 1, 2, None, [0, NAN]),
        (1, 3, 2, 1, None, [0, NAN]),
    ]:
        query, key, value = rand(batch, heads, queries, 2), rand(batch, shared, 3, 2), rand(batch, shared, 3, 1)
        op("attention", attend, query, key, value, mask, args=args)


def weighted_losses() -> None:
    def binary(x: Tensor, y: Tensor, weight: Tensor | None, reduction: int) -> Tensor:
        return F.binary_cross_entropy(x, y, weight, reduction=REDUCTIONS[reduction])

    def logistic(x: Tensor, y: Tensor, weight: Tensor | None, positives: Tensor, reduction: int) -> Tensor:
        return F.binary_cross_entropy_with_logits(x, y, weight, reduction=REDUCTIONS[reduction], pos_weight=positives)

    def divergence(x: Tensor, y: Tensor, reduction: int, log_target: int) -> Tensor:
        return F.kl_div(x, y, reduction=[*REDUCTIONS, "batchmean"][reduction], log_target=bool(log_target))

    for reduction in range(3):
        for x, y in (rand(3, 2), rand(3, 2)), (rand(0, 2), rand(0, 2)):
            op("l1_loss", lambda x, y, r: F.l1_loss(x, y, reduction=REDUCTIONS[r]), x, y, args=[reduction])
        for weight in None, positive(2):
            targets = rand(3, 2).abs() / 2
            op("binary_cross_entropy", binary, positive(3, 2) / 2.5, targets, weight, args=[reduction], fixed=1)
            tensors = rand(3, 2), targets, weight, positive(2)
            op("binary_cross_entropy_with_logits", logistic, *tensors, args=[reduction], fixed=2)
    certain = torch.tensor([0.0, 0, 1, 1])
    op("binary_cross_entropy", binary, certain, certain.roll(1), None, args=[2], fixed=2)
    op("binary_cross_entropy", binary, certain + 0.5, certain, None, args=[2], fixed=2)
    for targets in certain * 255, certain:
        op("binary_cross_entropy", binary, torch.tensor([0.25, 0.5, 0.125, 0.75]), targets, None, args=[2], fixed=2)
    tensors = special()[:12], torch.full([12], 0.75), None, torch.tensor([3.0])
    op("binary_cross_entropy_with_logits", logistic, *tensors, args=[2], fixed=2)
    for reduction in range(4):
        op("kl_div", divergence, rand(2, 3), positive(2, 3), args=[reduction, 0])
        op("kl_div", divergence, rand(2, 3), rand(2, 3), args=[reduction, 1])
    op("kl_div", divergence, rand(4), certain, args=[2, 0], fixed=1)


def class_losses() -> None:
    def entropy(x: Tensor, y: Tensor, weight: Tensor | None, reduction: int, ignored: int, smoothing: float) -> Tensor:
        options = {"reduction": REDUCTIONS[reduction], "ignore_index": ignored, "label_smoothing": smoothing}
        return F.cross_entropy(x, y, weight, **options)

    def likelihood(x: Tensor, y: Tensor, weight: Tensor | None, reduction: int, ignored: int) -> Tensor:
        return F.nll_loss(x, y, weight, reduction=REDUCTIONS[reduction], ignore_index=ignored)

    for reduction in range(3):
        for x, classes, ignored in [
            (rand(3, 3), torch.tensor([2, 1, 0]), 1),
            (rand(2, 3, 2), below(3, 2, 2), -100),
            *[(rand(3), below(3), -100), (rand(1, 3), torch.tensor([1]), 1)] * (reduction == 0),
        ]:
            for weight, smoothing in (positive(3), 0), (None, 0.25), (positive(3), 0.25):
                op("cross_entropy", entropy, x, classes, weight, args=[reduction, ignored, smoothing], fixed=1)
            for weight in None, positive(3):
                op("nll_loss", likelihood, x, classes, weight, args=[reduction, ignored], fixed=1)
        for x, weight, smoothing in (rand(2, 3), None, 0), (rand(2, 3, 2), positive(3), 0.25):
            op("cross_entropy", entropy, x, rand(*x.shape).abs(), weight, args=[reduction, -100, smoothing], fixed=1)
    op("cross_entropy", entropy, rand(1, 3), below(3, 1), positive(2), args=[0, -100, 0], fixed=1)
    op("cross_entropy", entropy, rand(1, 3), below(3, 1), None, args=[0, -100, 1.5])
    op("nll_loss", likelihood, odd_rows(), torch.tensor([1, 0, 1, 1, 2, 2]), None, args=[2, 2])
    op("nll_loss", likelihood, rand(1, 3), torch.tensor([3]), None, args=[0, -100])
