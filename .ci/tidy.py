#!/usr/bin/env python3
"""Runs clang-tidy once on each of the project's files that build/ compiles.

It keeps the build's warning flags, so this is also the check that clang compiles the tree without warnings.
"""

import argparse
import json
import os
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

BUILD = Path("build")


def git(*arguments: str) -> set[str]:
    return set(subprocess.run(["git", *arguments], capture_output=True, text=True, check=True).stdout.splitlines())


def flags_of(command: str) -> list[str]:
    words = shlex.split(command)
    first = next(place for place, word in enumerate(words) if word.startswith("-"))
    flags = words[first : words.index("-MD")]
    if "-fpch-preprocess" in flags:  # without the precompiled header, so that a missing include shows
        place = flags.index("-fpch-preprocess")
        del flags[place : place + 3]
    return flags


def tidy(file: str, flags: list[str]) -> bool:
    for_clang = ["-Wno-unknown-warning-option", "-Wno-deprecated-declarations"]  # as in meson.build
    command = ["clang-tidy-19", "--quiet", f"../{file}", "--", *flags, *for_clang]
    result = subprocess.run(command, cwd=BUILD, capture_output=True, text=True, check=False)
    if result.returncode:
        print(f"{file}:\n{result.stdout or result.stderr}", flush=True)
    return result.returncode == 0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="*", help="default: all")
    parser.add_argument("--since", help="only the files changed since this commit, and those that include one")
    args = parser.parse_args()
    wanted = set(args.files) or git("ls-files", "*.cpp")
    if args.since:
        changed = git("diff", "--name-only", args.since)
        wanted = {file for file in wanted if file in changed or any(name in Path(file).read_text() for name in changed)}
    jobs: dict[str, list[str]] = {}
    for entry in json.loads((BUILD / "compile_commands.json").read_text()):
        if (file := os.path.normpath(BUILD / entry["file"])) in wanted:
            jobs.setdefault(file, flags_of(entry["command"]))
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        clean = sum(pool.map(tidy, jobs, jobs.values()))
    print(f"clang-tidy: {clean} of {len(jobs)} files are clean")
    sys.exit(clean != len(jobs) or not (jobs or args.since))


if __name__ == "__main__":
    main()
