#!/usr/bin/env python3
"""Prints where nvcc, CUDA's headers and its libraries are, as KEY=PATH lines for meson.build.

The arguments are folders to look in first. Then come $CUDA_HOME, the nvcc on PATH, $CONDA_PREFIX, pip's nvidia
packages and the system. If $CUDA_HOME is set, no nvcc after it is taken. What is not found gets no line.
"""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

HEADERS = {
    "cudart": "cuda_runtime_api.h",
    "cublas": "cublas_v2.h",
    "cublasLt": "cublasLt.h",
    "cudnn": "cudnn.h",
    "nccl": "nccl.h",
    "nvrtc": "nvrtc.h",
    "nvtx": "nvtx3/nvToolsExt.h",
}


def from_environment(variable: str) -> list[Path]:
    return [Path(os.environ[variable])] if os.environ.get(variable) else []


def toolkit_of(nvcc: Path) -> list[Path]:
    """nvcc may be a link or a wrapper script, so it is asked. Empty if it is too old, or refuses the host's g++."""
    command = [str(nvcc), "--verbose", "-std=c++20", "-E", "-x", "cu", os.devnull]
    trial = subprocess.run(command, capture_output=True, text=True, check=False)
    tops = re.findall(r"^#\$ TOP=(.+)$", trial.stderr, re.MULTILINE)
    return [*(Path(top).resolve() for top in tops), nvcc.parent.parent] if trial.returncode == 0 else []


def first_match(roots: list[Path], patterns: list[str]) -> Path | None:
    return next((path for root in roots for pattern in patterns for path in sorted(root.glob(pattern))), None)


def main() -> None:
    chosen = [Path(folder).resolve() for folder in sys.argv[1:]] + from_environment("CUDA_HOME")
    wheels = [package for folder in sys.path[1:] for package in sorted(Path(folder).glob("nvidia/*"))]
    others = [*from_environment("CONDA_PREFIX"), *wheels, Path("/usr/local/cuda"), Path("/usr")]

    nvcc = first_match(chosen, ["bin/nvcc"])
    if nvcc is None and not from_environment("CUDA_HOME"):
        on_path = shutil.which("nvcc")
        nvcc = Path(on_path) if on_path else first_match(others, ["bin/nvcc"])
    toolkit = toolkit_of(nvcc) if nvcc else []
    if toolkit:
        print(f"nvcc={nvcc}")
    roots = [*chosen, *toolkit, *others]
    multiarch = sysconfig.get_config_var("MULTIARCH")
    for name, header in HEADERS.items():
        folders = ["include", "targets/*/include", f"include/{multiarch}"]
        if found := first_match(roots, [f"{folder}/{header}" for folder in folders]):
            print(f"{name}_include={str(found).removesuffix('/' + header)}")
        # pip's packages have only the names with a version.
        folders = ["lib64", "lib", "targets/*/lib", f"lib/{multiarch}"]
        if found := first_match(roots, [f"{folder}/lib{name}.so*" for folder in folders]):
            print(f"{name}={found}")
    # pip puts cudnn-frontend's headers straight into site-packages/include.
    if found := first_match([*roots, *map(Path, sys.path[1:])], ["include/cudnn_frontend.h"]):
        print(f"frontend_include={found.parent}")
    if found := first_match(roots, [f"{folder}/stubs/libcuda.so" for folder in ("lib64", "lib", "targets/*/lib")]):
        print(f"driver_stub={found}")


if __name__ == "__main__":
    main()
