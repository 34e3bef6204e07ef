"""The verdicts of scripts/bench, on a build whose one program reports the times that it is told to."""

import os
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

BENCH = Path(__file__).resolve().parents[2] / "scripts/bench"
WORKLOADS = """#!/bin/sh
case "$*" in *"--strategy dp"*) us=$DP_US ;; *) us=100 ;; esac
[ "$us" = crash ] && exit 1
while read -r _; do echo "turn $us"; done <"$BENCH_TURNS"
echo "{}"
"""


def bench(row, dp_us):
    with tempfile.TemporaryDirectory() as folder:
        build = Path(folder)
        (build / "build.ninja").write_text("build bench/workloads: phony\n")
        (build / "bench").mkdir()
        (build / "bench/workloads").write_text(WORKLOADS)
        (build / "bench/workloads").chmod(0o755)
        command = [sys.executable, BENCH, row, "--build", build, "--rounds", "2"]
        return subprocess.run(command, env=os.environ | {"DP_US": dp_us}, capture_output=True, text=True, check=False)


class Verdicts(unittest.TestCase):
    def test_two_copies_that_take_100_set_a_limit_of_50(self):
        done = bench("scaling/cnn/dp", "54")
        self.assertIn("| cnn | dp | 54 µs | 50 µs | 0.926 (0.93–0.93) | 0.92 | met |", done.stdout)
        self.assertEqual(done.returncode, 0)

    def test_a_miss_is_named_and_fails_the_run(self):
        done = bench("scaling/cnn", "55")
        self.assertIn("| 0.909 (0.91–0.91) | 0.92 | **missed** |", done.stdout)
        self.assertIn("Missed: scaling/cnn/dp", done.stdout)
        self.assertEqual(done.returncode, 1)

    def test_a_program_that_fails_is_a_miss(self):
        done = bench("scaling/cnn/dp", "crash")
        self.assertIn("0 of 1 met", done.stdout)
        self.assertEqual(done.returncode, 1)

    def test_an_unknown_row_is_refused(self):
        done = bench("scaling/nothing", "50")
        self.assertIn("no row is called scaling/nothing", done.stderr)
        self.assertEqual(done.returncode, 2)


if __name__ == "__main__":
    unittest.main()
