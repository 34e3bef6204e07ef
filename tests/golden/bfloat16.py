#!/usr/bin/env python3
"""Writes to bfloat16.txt how far PyTorch's bfloat16 results are from its float64 ones, for the ops of record.py.

A line has an op's name and a number for each of its cases: the sum, over the output and the gradients, of the squared
errors. It is nan where PyTorch refuses the case, or is not finite although it should be.
"""

import math
from dataclasses import replace
from pathlib import Path

import torch
from record import all_cases
from recording import Call, calls
from torch import Tensor


def results(call: Call, dtype: torch.dtype) -> dict[str, Tensor | None]:
    def prepared(x: Tensor | None) -> Tensor | None:
        if x is None or not x.is_floating_point():
            return x
        # The recorded quarters are too round to be rounded.
        return (x.detach().float() * 0.937).bfloat16().to(dtype).requires_grad_(x.requires_grad)

    return replace(call, tensors=[prepared(x) for x in call.tensors]).once()


def squared_error(call: Call) -> float:
    try:
        rounded, exact = results(call, torch.bfloat16), results(call, torch.float64)
    except (RuntimeError, IndexError, ValueError, AssertionError):
        return math.nan
    total = 0.0
    for key, value in exact.items():
        if value is not None and (other := rounded[key]) is not None:
            value = value.double()
            total += ((other.double() - value) / value.abs().clamp(min=1))[value.abs() < 1e30].square().sum().item()
    return total if math.isfinite(total) else math.nan


def main() -> None:
    all_cases()
    errors: dict[str, list[str]] = {}
    for call in calls:
        errors.setdefault(call.name, []).append(f"{squared_error(call):.3g}")
    lines = [f"# Written by bfloat16.py with PyTorch {torch.__version__}."]
    lines += [" ".join([name, *each]) for name, each in errors.items()]
    Path(__file__).with_name("bfloat16.txt").write_text("\n".join(lines) + "\n")


if __name__ == "__main__":
    main()
