#!/usr/bin/env python3
"""Times read_csv and pandas.read_csv in turns on a million rows of 26 columns, and checks that they agree.

ninja -C build bench/read_csv && python bench/read_csv.py
"""

import argparse
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--program", default="build/bench/read_csv")
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder:
        table, values = Path(folder, "table.csv"), Path(folder, "values.npy")
        numbers = np.random.default_rng(0).normal(size=(options.rows, 26))
        np.savetxt(table, numbers, "%.6f", ",", header=",".join(f"x{i}" for i in range(26)), comments="")
        seconds: dict[str, list[float]] = {"pandas": [], "shoal, 1 thread": [], "shoal, 2 threads": []}
        for _ in range(options.rounds):
            start = time.perf_counter()
            frame = pd.read_csv(table)
            seconds["pandas"].append(time.perf_counter() - start)
            for threads, name in enumerate(list(seconds)[1:], start=1):
                seconds[name].append(float(subprocess.check_output([options.program, table, str(threads), values])))
                np.testing.assert_array_equal(np.load(values), frame.to_numpy(np.float32))
        print(f"{options.rows} rows, {table.stat().st_size / 1e6:.0f} MB, pandas {pd.__version__}")

    for name, times in seconds.items():
        median = statistics.median(times)
        print(f"{name:18}{median:6.2f} s {statistics.median(seconds['pandas']) / median:5.1f}x")


if __name__ == "__main__":
    main()
