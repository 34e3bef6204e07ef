"""PyTorch's time for the ops of large_ops.cpp, with TF32 off, in the faster of its two layouts."""

import argparse
import json
from functools import partial

import torch
from peer_torch import microseconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("op", choices=["matmul", "conv"])
    parser.add_argument("--seconds", type=float, default=1)
    parser.add_argument("--devices", default="cpu", help="one device")
    args = parser.parse_args()
    torch.backends.cudnn.benchmark, torch.backends.cudnn.allow_tf32 = True, False
    randn = partial(torch.randn, device=args.devices)
    if args.op == "matmul":
        steps = [partial(torch.matmul, randn(4096, 4096), randn(4096, 4096))]
    else:
        x, w = randn(64, 256, 56, 56), randn(256, 256, 3, 3)
        steps = [
            partial(torch.conv2d, x.contiguous(memory_format=layout), w.contiguous(memory_format=layout), padding=1)
            for layout in (torch.contiguous_format, torch.channels_last)
        ]
    wait = torch.cuda.synchronize if args.devices.startswith("cuda") else lambda: None
    print(json.dumps({"us": min(microseconds(step, args.seconds, wait) for step in steps)}))


if __name__ == "__main__":
    main()
