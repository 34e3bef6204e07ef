#!/usr/bin/env python3
"""Makes the pictures in the README and the lessons: parts of the reports of real runs. Use a quiet machine."""

import argparse
import subprocess
import tempfile
import time
from pathlib import Path

from browser import Page, chromium

DOCS = Path(__file__).resolve().parent.parent / "docs"
LESSONS = {
    "1_autograd": ["graph"],
    "2_four_steps": ["timeline"],
    "3_backward": ["graph"],
    "4_device_0": ["memory"],
    "5_ring": ["ring"],
    "6_buckets": ["timeline"],
    "7_pipeline": ["timeline", "pipeline"],
    "8_limits": ["timeline"],
}


def capture(page: Page, report: Path, sections: list[str], picture: Path) -> None:
    page.open(report, width=1040, scale=1.5)
    others = "".join(f":not(#{section})" for section in sections)
    style = f"header, .hint, .controls, section{others} {{ display: none }} body {{ background: var(--card) }}"
    page.evaluate(f"document.head.append(make('style', {{}}, {style!r}))")
    page.screenshot(picture, "main")
    print(picture)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build", type=Path, help="a build folder, with the examples")
    build = parser.parse_args().build
    with tempfile.TemporaryDirectory() as scratch:
        # All programs run before Chromium starts, since it would take their cores.
        for name in LESSONS:
            subprocess.run([build / "docs/lessons" / name, f"{scratch}/{name}.html"], check=True)
        readme = Path(scratch) / "readme.html"
        with subprocess.Popen([build / "examples/cnn", "--devices", "2", "--trace", readme]) as training:
            while training.poll() is None and not readme.exists():
                time.sleep(0.2)
            time.sleep(0.2)  # for its summary
            training.terminate()
        if not readme.exists():
            raise SystemExit("The cnn example saved no trace.")
        with chromium() as page:
            for name, sections in LESSONS.items():
                capture(page, Path(scratch) / f"{name}.html", sections, DOCS / "lessons" / f"{name}.png")
            capture(page, readme, ["timeline"], DOCS / "timeline.png")


if __name__ == "__main__":
    main()
