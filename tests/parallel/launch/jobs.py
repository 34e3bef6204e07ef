"""Starting jobs of real processes and watching them, for cases.py and soak.py."""

import os
import queue
import re
import socket
import subprocess
import threading
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

# For whatever should be prompt, on a machine that may be very busy. Far below the ranks' ten-minute time-out.
PATIENCE = 60.0
LAUNCHER_VARIABLE = re.compile(
    r"(LOCAL_)?(RANK|WORLD_SIZE)|MASTER_.*|OMP_NUM_THREADS|(OMPI|PMI|SLURM_STEP|TORCHELASTIC)_.*"
)


class Process:
    """A child whose output is collected as it comes, each line with the time of its arrival."""

    def __init__(self, command: Sequence[object], variables: Mapping[str, object] | None = None) -> None:
        environment = {name: value for name, value in os.environ.items() if not LAUNCHER_VARIABLE.fullmatch(name)}
        environment |= {name: str(value) for name, value in (variables or {}).items()}
        self.child = subprocess.Popen(
            [str(word) for word in command],
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            start_new_session=True,
        )
        self.lines: list[tuple[float, str]] = []
        self._news: queue.Queue[str | None] = queue.Queue()
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    def _read(self) -> None:
        assert self.child.stdout is not None
        with self.child.stdout as stream:
            for line in stream:
                self.lines.append((time.monotonic(), line))
                self._news.put(line)
        self._news.put(None)

    @property
    def output(self) -> str:
        return "".join(line for _, line in self.lines)

    def expect(self, pattern: str) -> re.Match[str]:
        """Waits for the next line that matches."""
        try:
            while (line := self._news.get(timeout=PATIENCE)) is not None:
                if match := re.search(pattern, line):
                    return match
        except queue.Empty:
            self.child.kill()
        raise AssertionError(f"no line matches {pattern!r} in:\n{self.output}")

    def ready(self, count: int) -> dict[int, int]:
        """The process id of each rank under shoal-run, once `count` have announced themselves."""
        matches = [self.expect(r"^\[(\d+)\] ready (\d+)") for _ in range(count)]
        return {int(match[1]): int(match[2]) for match in matches}

    def descendants(self) -> list[int]:
        """Every process that is left of those that this one started, directly or not."""
        pids = [int(name) for name in os.listdir("/proc") if name.isdigit()]
        return [pid for pid in pids if session_of(pid) == self.child.pid]

    def wait(self, patience: float = PATIENCE) -> int:
        try:
            status = self.child.wait(patience)
        except subprocess.TimeoutExpired:
            self.child.kill()
            raise AssertionError(f"still running after {patience} s:\n{self.output}") from None
        self._reader.join(PATIENCE)
        return status


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


def session_of(pid: int) -> int | None:
    """None if the process has ended."""
    try:
        state, _, _, session = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[:4]
    except (OSError, ValueError):
        return None
    return None if state == "Z" else int(session)


def is_running(pid: int) -> bool:
    return session_of(pid) is not None


def all_end(pids: Sequence[int]) -> bool:
    deadline = time.monotonic() + PATIENCE
    while any(map(is_running, pids)) and time.monotonic() < deadline:
        time.sleep(0.02)
    return not any(map(is_running, pids))


def tcp_sockets() -> list[tuple[str, int, bool, str]]:
    """Of each TCP socket: its local address in the kernel's hex, its port, whether it listens, and its inode."""
    tables = [table for table in (Path("/proc/net/tcp"), Path("/proc/net/tcp6")) if table.exists()]
    rows = [line.split() for table in tables for line in table.read_text().splitlines()[1:]]
    return [(row[1][:-5], int(row[1][-4:], 16), row[3] == "0A", row[9]) for row in rows]
