"""The toolkit is found where pip, conda-forge and NVIDIA's installer put its files."""

import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

FINDER = Path(__file__).resolve().parents[2] / "engine/cuda/find_toolkit.py"


class Layouts(unittest.TestCase):
    def setUp(self) -> None:
        folder = tempfile.TemporaryDirectory()
        self.addCleanup(folder.cleanup)
        self.root = Path(folder.name).resolve()

    def nvcc(self, path: str, top: str, status: int = 0) -> None:
        self.files(nvcc=path)
        (self.root / path).write_text(f"#!/bin/sh\necho '#$ TOP={self.root / top}' >&2\nexit {status}\n")
        (self.root / path).chmod(0o755)

    def files(self, **paths: str) -> dict[str, str]:
        """Makes them, and returns what the finder should say of them."""
        for path in paths.values():
            (self.root / path).parent.mkdir(parents=True, exist_ok=True)
            (self.root / path).touch()
        return {key: str((self.root / p).parent if p.endswith(".h") else self.root / p) for key, p in paths.items()}

    def find(self, *folders: str, **variables: str) -> dict[str, str]:
        env = {"PATH": str(self.root)} | {name: str(self.root / value) for name, value in variables.items()}
        output = subprocess.check_output([sys.executable, str(FINDER), *folders], env=env, cwd=self.root, text=True)
        return dict(line.split("=", 1) for line in output.splitlines())

    def test_pip_has_a_folder_for_each_package_and_only_versioned_names(self) -> None:
        expected = self.files(
            nvcc="site/nvidia/cu13/bin/nvcc",
            cudart="site/nvidia/cu13/lib/libcudart.so.13",
            cudnn="site/nvidia/cudnn/lib/libcudnn.so.9",
            cudnn_include="site/nvidia/cudnn/include/cudnn.h",
            frontend_include="site/include/cudnn_frontend.h",
            nccl="site/nvidia/nccl/lib/libnccl.so.2",
        )
        self.nvcc("site/nvidia/cu13/bin/nvcc", "site/nvidia/cu13")
        self.assertLessEqual(expected.items(), self.find(PYTHONPATH="site").items())

    def test_conda_keeps_the_toolkit_under_targets(self) -> None:
        expected = self.files(
            nvcc="env/bin/nvcc",
            cublas="env/targets/x86_64-linux/lib/libcublas.so",
            cublas_include="env/targets/x86_64-linux/include/cublas_v2.h",
            cudnn="env/lib/libcudnn.so",
        )
        self.nvcc("env/bin/nvcc", "env")
        self.assertLessEqual(expected.items(), self.find(CONDA_PREFIX="env").items())

    def test_a_wrapper_leads_to_its_toolkit_and_named_folders_come_first(self) -> None:
        self.files(cudnn="cuda/lib64/libcudnn.so")
        expected = self.files(cudart="cuda/lib64/libcudart.so", cudnn="mine/lib/libcudnn.so.9")
        self.nvcc("wrappers/bin/nvcc", "cuda")
        self.assertLessEqual(expected.items(), self.find("mine", PATH="wrappers/bin").items())

    def test_an_nvcc_that_fails_or_is_not_in_cuda_home_is_none(self) -> None:
        self.nvcc("old/bin/nvcc", "old", status=1)
        self.assertNotIn("nvcc", self.find(PATH="old/bin"))
        self.nvcc("new/bin/nvcc", "new")
        self.assertNotIn("nvcc", self.find(PATH="new/bin", CUDA_HOME="nowhere"))


if __name__ == "__main__":
    unittest.main()
