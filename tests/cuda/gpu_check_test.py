"""What scripts/gpu-check runs and reports, with small scripts in place of the GPU's tools and of the programs."""

import json
import re
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]


class Report(unittest.TestCase):
    def setUp(self) -> None:
        folder = tempfile.TemporaryDirectory()
        self.addCleanup(folder.cleanup)
        self.root = Path(folder.name).resolve()
        self.gpus(2)
        for tool in ("bin/meson", "bin/ninja", "bin/compute-sanitizer"):
            self.script(tool, "")
        self.script("build/tests/cuda/test_cuda_backend", "")
        self.script("build/shoal-run", "echo 2 ranks over NCCL")
        for bench in ("workloads", "large_ops"):
            self.script(f"build/bench/{bench}", """echo '{"us": 5}'""")
        (self.root / "site").mkdir()
        (self.root / "site/torch.py").write_text("""print('{"us": 20}')\nraise SystemExit""")
        tests = [("test_ops", "shoal:gpu"), ("test_control", "shoal:cpu")]
        listed = [{"cmd": [str(self.root / "build/tests" / name)], "suite": [suite]} for name, suite in tests]
        (self.root / "build/meson-info").mkdir()
        (self.root / "build/meson-info/intro-tests.json").write_text(json.dumps(listed))

    def script(self, path: str, body: str) -> None:
        file = self.root / path
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(f'#!/bin/sh\necho {file.name} "$@" >>{self.root}/calls\n{body}\n')
        file.chmod(0o755)

    def gpus(self, count: int) -> None:
        self.script("bin/nvidia-smi", "echo Card, 9.0, 580\n" * count)

    def check(self, *arguments: str, status: int = 0) -> str:
        """Returns the headline."""
        env = {"PATH": str(self.root / "bin"), "PYTHONPATH": str(self.root / "site")}
        command = [sys.executable, "-B", ROOT / "scripts/gpu-check", "--build", self.root / "build", *arguments]
        result = subprocess.run(command, env=env, stdout=subprocess.DEVNULL, check=False)
        self.assertEqual(result.returncode, status)
        return (self.root / "build/gpu-report.md").read_text().splitlines()[0]

    def calls(self, program: str) -> list[str]:
        return [line for line in (self.root / "calls").read_text().splitlines() if line.startswith(program)]

    def test_it_builds_only_what_it_runs(self) -> None:
        self.assertEqual(self.check(), "# gpu-check: every step ran and passed")
        self.assertEqual(
            [call.split()[3:] for call in self.calls("ninja")],
            [
                ["libshoal_cuda.so", "shoal-run", "bench/all_reduce", "tests/test_ops"],
                ["bench/workloads", "bench/large_ops"],
            ],
        )

    def test_the_headline_names_what_one_gpu_cannot_show(self) -> None:
        self.gpus(1)
        self.assertRegex(self.check(), "^# gpu-check: not run: copies between GPUs, NCCL under DataParallel")

    def test_the_headline_names_steps_without_time_or_tools(self) -> None:
        self.assertRegex(self.check("--seconds", "0", status=1), "not run: configure, build, suites, sanitizers")
        (self.root / "build/bench/large_ops").unlink()
        self.assertEqual(self.check(), "# gpu-check: not run: matmul in shoal, conv in shoal")

    def test_a_failed_step_keeps_its_whole_log(self) -> None:
        lines = [f"line {number}" for number in range(5000)]
        self.script("bin/ninja", "".join(f"echo {line}\n" for line in lines) + "exit 3")
        self.assertEqual(self.check(status=1), "# gpu-check: failed: build; not run: suites, sanitizers, nccl, speed")
        self.assertEqual((self.root / "build/gpu-report-logs/01-build.log").read_text().splitlines()[1:], lines)

    def test_barriers_are_checked_on_a_test_that_exists_and_before_the_timing(self) -> None:
        self.check()
        order = [call.split()[0] for call in self.calls("")]
        self.assertLess(order.index("compute-sanitizer"), order.index("workloads"))
        for tool in ("racecheck", "synccheck"):
            (call,) = self.calls(f"compute-sanitizer --tool={tool}")
            (name,) = re.findall(r"test_cuda_backend --test-case=(.+)\*", call)
            self.assertIn(f'TEST_CASE("{name}', (ROOT / "tests/cuda/backend_test.cpp").read_text())

    def test_the_headline_says_if_attention_was_not_fused(self) -> None:
        self.script("build/tests/cuda/test_cuda_backend", "echo shoal: note: attention runs on slower kernels. >&2")
        self.assertEqual(self.check(), "# gpu-check: not run: fused attention")
        (name,) = re.findall(r"--test-case=(.+)\*", self.calls("test_cuda_backend")[0])
        self.assertIn(f'TEST_CASE("{name}', (ROOT / "tests/cuda/products_test.cpp").read_text())

    def test_the_large_models_are_timed_under_autocast_and_a_miss_is_in_the_headline(self) -> None:
        times = """case $1$SHOAL_FUSED_ATTENTION in gpt2_124m) us=19 ;; *0) us=77 ;; *) us=5 ;; esac"""
        self.script("build/bench/workloads", times + """\necho '{"us":' $us '}'""")
        self.assertEqual(self.check(), "# gpu-check: slower than the target: gpt2_124m --bf16")
        report = (self.root / "build/gpu-report.md").read_text()
        self.assertIn("| resnet18_224 --bf16 | 5.0 | 20.0 | 4.00 | 1.2 |", report)
        self.assertIn("| gpt2_124m --bf16, attention unfused | 77.0 |", report)
        self.assertTrue(self.calls("workloads resnet18_224 --bf16 --devices cuda:0"))

    def test_a_filter_that_matches_no_test_is_a_failure(self) -> None:
        self.script("bin/compute-sanitizer", "echo '[doctest] test cases: 0 | 0 passed | 0 failed | 9 skipped'")
        self.assertRegex(self.check(status=1), "failed: racecheck of test_cuda_backend")


if __name__ == "__main__":
    unittest.main()
