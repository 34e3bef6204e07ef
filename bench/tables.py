"""The Markdown tables that scripts/bench prints, with a verdict on each line."""

import statistics
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from turns import Failed

# By the first part of a row's name: the heading, and the columns.
TITLES = {
    "steps": "One step: workload | threads | shoal | PyTorch | libtorch | share of the peak | speed-up | target",
    "autocast": "Under autocast: workload | threads | shoal | PyTorch | | share of the peak | speed-up | target",
    "scaling": "Two cores: workload | on two cores as | shoal | the machine's limit | share of the limit | target",
    "ranks": "Two ranks: workload | two ranks as | shoal | PyTorch on Gloo | speed-up | target",
    "processes": "Processes: between processes | time | target",
    "startup": "Start-up: tiny, one step | shoal | libtorch | ratio | target",
    "ops": "Single ops: op and size, slowest first | shoal | PyTorch | speed-up | target",
    "attention": "Attention's memory: at length 4,096 | peak | inputs, output and gradients | ratio | target",
    "growth": "Growth: ten times the | from | time | peak memory | target",
    "leaks": "Leaks: workload | strategy | steps | growth of resident memory | target",
    "baseline": "Against the baseline: workload | strategy | this build | the baseline | ratio | target",
}


@dataclass
class Line:
    cells: list[object]
    met: bool | None  # None for a line that has no target


Row = Callable[[], Iterator[Line]]


def ratio(above: list[float], below: list[float]) -> tuple[float, str]:
    """The median of the rounds' ratios, and as text with the range of their middle half."""
    each = sorted(a / b for a, b in zip(above, below))
    middle, quarter = statistics.median(each), len(each) // 4
    return middle, f"{middle:.3f} ({each[quarter]:.2f}–{each[-1 - quarter]:.2f})"


def duration(times: list[float]) -> str:
    us = statistics.median(times)
    return f"{us:.3g} µs" if us < 999 else f"{us / 1e3:.3g} ms" if us < 999e3 else f"{us / 1e6:.3g} s"


def print_rows(rows: dict[str, Row]) -> list[str]:
    """Returns the names of those that missed or could not be measured."""
    missed, table = [], ""
    for name, row in rows.items():
        if (part := name.split("/")[0]) != table:
            table = part
            heading, columns = TITLES[part].split(": ")
            print(f"\n### {heading}\n\n| {columns} | |\n" + "|---" * (columns.count("|") + 2) + "|")
        try:
            lines = list(row())
        except Failed as error:
            lines = [Line([name, f"failed: {error}"], False)]
        for line in lines:
            verdict = {True: "met", False: "**missed**", None: ""}[line.met]
            print("| " + " | ".join(map(str, [*line.cells, verdict])) + " |", flush=True)
        missed += [name] * any(line.met is False for line in lines)
    return missed
