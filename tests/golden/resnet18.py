#!/usr/bin/env python3
"""Checks that shoal's ResNet-18 gives timm's logits from timm's weights file, and saves a file that timm loads.

    ninja -C build tests/golden/resnet18_logits && python tests/golden/resnet18.py

Needs the timm package, and downloads 47 MB of weights from Hugging Face.
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import timm
import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file

TOLERANCE = 1e-4


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--program", default="build/tests/golden/resnet18_logits")
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()

    weights = hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")
    model = timm.create_model("resnet18").eval()
    torch.manual_seed(0)
    images = torch.randn(4, 3, 224, 224)

    def timm_logits(path: str | Path) -> torch.Tensor:
        model.load_state_dict(load_file(path))
        return model(images).detach()

    with tempfile.TemporaryDirectory() as folder:
        inputs, outputs, resaved = (Path(folder, name) for name in ("images.npy", "logits.npy", "resaved.safetensors"))
        np.save(inputs, images.numpy())
        subprocess.run([options.program, weights, inputs, outputs, resaved, options.device], check=True)
        expected = timm_logits(weights)
        error = float((torch.from_numpy(np.load(outputs)) - expected).abs().max())
        same = torch.equal(timm_logits(resaved), expected)

    print(f"logits up to {expected.abs().max():.1f} differ from timm's by at most {error:.1e} (allowed: {TOLERANCE})")
    print(f"timm gets {'the same' if same else 'OTHER'} logits from the file that shoal saved")
    sys.exit(0 if error <= TOLERANCE and same else 1)


if __name__ == "__main__":
    main()
