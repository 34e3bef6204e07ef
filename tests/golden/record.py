#!/usr/bin/env python3
"""Has PyTorch compute what shoal must agree with, and writes it to pytorch.txt for golden_test.cpp.

    python tests/golden/record.py

It needs torch 2.13 and safetensors. Run it, and then bfloat16.py, after adding a case. Each file of cases has shoal's
side beside it, in the .cpp file of its name; recording.py describes the format.
"""

import math
import warnings
from pathlib import Path

import elementwise
import models
import modules
import networks
import shapes
import torch
from recording import INF, NAN, Call, calls, lines, rand, record, section, special
from safetensors.torch import save_file
from torch import Tensor, nn

# shoal has no second derivatives of these, and says so.
ONCE_ONLY = ["attention", "batch_norm"]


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


def second_derivatives() -> None:
    """Differentiates each op's first and last case twice, of those that have finite derivatives and several elements."""
    chosen: dict[str, list[Call]] = {}
    for call in calls:
        leaves = [x for x in call.inputs().values() if x.grad is not None]
        if not leaves or call.name in ONCE_ONLY:
            continue
        found = chosen.setdefault(call.name, [])
        several = leaves[0].numel() > 1 and all(x.numel() for x in [*leaves, call.output()])
        if several and all(x.isfinite().all() for x in [*leaves, *call.twice().values()]):
            found[1:] = [call]  # the first stays
    for name, found in chosen.items():
        assert found, f"{name} needs a case with finite second derivatives"
        for call in found:
            record(name, call.args, call.inputs(), call.twice)
            lines.append("twice")


def all_cases() -> None:
    warnings.simplefilter("ignore")  # on the variance of no values, and the like
    for cases in [
        *(elementwise.unary_ops, elementwise.binary_ops, shapes.reductions, shapes.shape_ops),
        *(networks.products, networks.images, networks.losses, networks.norms, modules.layers, modules.optimizers),
        *(printing, shapes.degenerate_shapes),
        *(elementwise.activations_and_rounding, elementwise.ops_with_numbers, elementwise.smooth_inputs),
        *(shapes.norms_and_tests, shapes.scans_and_sorting, shapes.rearranging, shapes.picking, shapes.making),
        *(networks.transposed_and_1d, networks.resizing, networks.norms_within_samples, networks.attention),
        *(networks.weighted_losses, networks.class_losses),
        *(modules.image_layers, modules.recurrent_layers, modules.attention_layers),
        *(modules.adaptive_optimizers, modules.groups_and_schedules, second_derivatives),
        *(models.vit, models.language_model, models.dcgan, models.unet, models.wgan_gp, models.oscillator),
    ]:
        section(cases.__name__)
        cases()


def main() -> None:
    lines.append(f"# Written by record.py with PyTorch {torch.__version__}.")
    all_cases()
    Path(__file__).with_name("pytorch.txt").write_text("\n".join(lines) + "\n")
    weights_file()


if __name__ == "__main__":
    main()
