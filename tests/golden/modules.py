"""Cases of the layers and optimizers."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from recording import INF, NAN, below, op, positive, rand, record, upstream
from torch import Tensor, nn


def layer(
    name: str, module: nn.Module, x: Tensor, *more: Tensor, call: Callable[..., Tensor] | None = None, scale: float = 1
) -> None:
    """Records a layer's state dict, output and gradients, its state dict after that, and its output in eval mode."""
    for key, tensor in module.state_dict().items():
        tensor.copy_(positive(*tensor.shape) if key.endswith(("var", "tracked")) else rand(*tensor.shape) * scale)
    inputs = {"x": x} | {str(i): tensor for i, tensor in enumerate(more)}
    for tensor in inputs.values():
        tensor.requires_grad_(tensor.is_floating_point())

    def forward() -> Tensor:
        return call(module, x, *more) if call else module(x)

    def run() -> dict[str, Tensor | None]:
        y = forward()
        y.backward(upstream(y))
        outputs = {"y": y} | {f"grad.{key}": leaf.grad for key, leaf in [*inputs.items(), *module.named_parameters()]}
        outputs |= {f"after.{key}": buffer for key, buffer in module.named_buffers()}
        module.eval()
        return outputs | {"eval": forward()}

    record(name, [], inputs | module.state_dict(), run)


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


def image_layers() -> None:
    options: dict[str, Any] = {"stride": 2, "padding": 1, "groups": 2}
    layer("ConvTranspose2d", nn.ConvTranspose2d(2, 4, (2, 3), output_padding=1, **options), rand(1, 2, 2, 2))
    layer("Conv1d", nn.Conv1d(2, 4, 3, **options), rand(2, 2, 5))
    layer("Conv1d_circular", nn.Conv1d(1, 2, 3, padding=2, bias=False, padding_mode="circular"), rand(1, 1, 4))
    layer("Conv2d_reflect", nn.Conv2d(1, 2, 3, padding=(1, 2), padding_mode="reflect"), rand(1, 1, 2, 3))
    layer("ReflectionPad2d", nn.ReflectionPad2d((2, 0, 1, 1)), rand(1, 1, 2, 3))
    layer("GroupNorm", nn.GroupNorm(2, 4), rand(2, 4, 1, 2))
    layer("RMSNorm", nn.RMSNorm(3), rand(2, 3))
    layer("RMSNorm_eps", nn.RMSNorm(3, 0.5), rand(2, 3))
    layer("Embedding_padded", nn.Embedding(3, 2, padding_idx=-2), torch.tensor([1, 0, 1, 2]))
    layer("Dropout2d", nn.Dropout2d(1.0), rand(1, 2, 1, 2))
    layer("MaxPool1d", nn.MaxPool1d(2), rand(1, 2, 5))
    layer("AvgPool1d", nn.AvgPool1d(2, ceil_mode=True), rand(1, 2, 5))
    layer("MaxPool2d_ceil", nn.MaxPool2d(2, ceil_mode=True), rand(1, 1, 3, 3))
    layer("AdaptiveAvgPool2d", nn.AdaptiveAvgPool2d((1, 2)), rand(1, 2, 2, 3))
    layer("Upsample", nn.Upsample(scale_factor=2), rand(1, 1, 2, 2))
    layer("Upsample_bilinear", nn.Upsample((3, 4), mode="bilinear"), rand(1, 1, 2, 2))
    layer("Softmax", nn.Softmax(0), rand(2, 3))
    for name in "SiLU", "LeakyReLU", "Identity":
        layer(name, getattr(nn, name)(), rand(2, 3))


def recurrent_layers() -> None:
    def joined(module: nn.Module, x: Tensor, *first: Tensor) -> Tensor:
        output, last = module(x, first if len(first) == 2 else first[0]) if first else module(x)
        return torch.cat([part.flatten() for part in [output, *(last if isinstance(last, tuple) else [last])]])

    for name, states in ("LSTM", 2), ("GRU", 1):
        make = getattr(nn, name)
        layer(name, make(3, 2), rand(3, 2, 3), call=joined, scale=0.5)
        layer(name, make(3, 2), rand(2, 3), *(rand(1, 2) for _ in range(states)), call=joined, scale=0.5)
        deep = make(2, 1, num_layers=2, batch_first=True, bidirectional=True)
        layer(f"{name}_deep", deep, rand(2, 3, 2), *(rand(4, 2, 1) for _ in range(states)), call=joined, scale=0.5)
        layer(f"{name}_no_bias", make(1, 2, bias=False), rand(2, 1, 1), call=joined, scale=0.5)


def attention_layers() -> None:
    def own(module: nn.Module, x: Tensor) -> Tensor:
        return module(x, x, x)[0]

    def cross(module: nn.Module, x: Tensor, key: Tensor, value: Tensor, mask: Tensor, padding: Tensor) -> Tensor:
        return module(x, key, value, attn_mask=mask, key_padding_mask=padding)[0]

    def weights(module: nn.Module, x: Tensor, key: Tensor) -> Tensor:
        return module(x, key, key, average_attn_weights=False)[1]

    def causal(module: nn.Module, x: Tensor, padding: Tensor) -> Tensor:
        return module(x, torch.ones(3, 3).triu(1).bool(), padding, is_causal=True)

    padding = torch.tensor([[False, False, True], [False, False, False]])
    for x in rand(3, 2, 4), rand(2, 4):
        layer("MultiheadAttention", nn.MultiheadAttention(4, 2), x, call=own, scale=0.25)
    for mask in rand(4, 2, 3), padding.flip(1):
        heads = nn.MultiheadAttention(2, 2, bias=False, batch_first=True)
        tensors = rand(2, 2, 2), rand(2, 3, 2), rand(2, 3, 2), mask, padding
        layer("MultiheadAttention_cross", heads, *tensors, call=cross, scale=0.5)
    heads = nn.MultiheadAttention(2, 2, bias=False, batch_first=True)
    layer("MultiheadAttention_weights", heads, rand(1, 2, 2), rand(1, 3, 2), call=weights, scale=0.5)
    layer("TransformerEncoderLayer", nn.TransformerEncoderLayer(4, 2, 3, 0.0), rand(3, 2, 4), scale=0.25)
    block = nn.TransformerEncoderLayer(4, 1, 2, 0.0, "gelu", 0.01, batch_first=True, norm_first=True, bias=False)
    layer("TransformerEncoderLayer_causal", block, rand(2, 3, 4), padding, call=causal, scale=0.25)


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


def adaptive_optimizers() -> None:
    def case(name: str, *args: float) -> None:
        optimizer(name, lambda parameters: getattr(torch.optim, name)(parameters, *args), args)

    case("RMSprop")
    for decay, momentum, centered in (0.25, 0, False), (0, 0.5, False), (0, 0, True), (0.25, 0.5, True):
        case("RMSprop", 0.1, 0.75, 0.01, decay, momentum, centered)
    case("RMSprop", 0.1, -0.5, 0.01, 0, 0, False)
    case("Adadelta")
    case("Adadelta", 0.5, 0.75, 0.01, 0.25)
    case("Adadelta", 0.5, 1.5, 0.01, 0)


def groups_and_schedules() -> None:
    """Each row is a group: the first, one with its own rate, and one with its own decay. The rates follow StepLR."""

    def case(name: str, lr: float, decay: float, own_lr: float, own_decay: float, step_size: int, gamma: float) -> None:
        start, gradients = rand(3, 2), rand(5, 3, 2)

        def run() -> dict[str, Tensor | None]:
            rows = [row.clone() for row in start]
            stepper = getattr(torch.optim, name)(rows[:1], lr, weight_decay=decay)
            stepper.add_param_group({"params": [rows[1]], "lr": own_lr})
            stepper.add_param_group({"params": [rows[2]], "weight_decay": own_decay})
            schedule = torch.optim.lr_scheduler.StepLR(stepper, step_size, gamma)
            for step in gradients:
                for row, gradient in zip(rows, step):
                    row.grad = gradient
                stepper.step()
                schedule.step()
            return {"y": torch.stack(rows)}

        record(f"{name}_groups", [lr, decay, own_lr, own_decay, step_size, gamma], {"0": start, "1": gradients}, run)

    for name in "SGD Adam AdamW RMSprop Adadelta".split():
        case(name, 0.1, 0.25, 0.4, 0, 2, 0.5)
    case("SGD", 0.1, 0, 0, 0.5, 1, 0.75)
