"""Running benchmark programs in short turns, so that a change in the machine's speed meets all of them alike."""

import contextlib
import json
import os
import signal
import subprocess
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

Command = list[str]


class Failed(Exception):
    pass


def output_of(command: Command) -> str:
    done = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=False)
    if done.returncode:
        raise Failed(" ".join(command))
    return done.stdout


def result_in(output: str) -> dict[str, float]:
    result: dict[str, float] = json.loads(output[output.rindex("{") : output.rindex("}") + 1])
    return result


class Program:
    """One that times its step with bench/timing.h, and waits for a line on a pipe before each turn."""

    def __init__(self, command: Command, pipe: Path) -> None:
        os.mkfifo(pipe)
        self.command = command
        self.pipe = os.fdopen(os.open(pipe, os.O_RDWR), "wb", buffering=0)  # which does not wait for the reader
        env = os.environ | {"BENCH_TURNS": str(pipe)}
        self.process = subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=env)

    def start_turn(self) -> None:
        self.process.send_signal(signal.SIGCONT)
        self.pipe.write(b"\n")

    def end_turn(self) -> float:
        for line in self.process.stdout or ():
            if "turn" in line.split():  # a launcher puts the rank before it
                self.process.send_signal(signal.SIGSTOP)  # or its idle threads would spin into the next one's turn
                return float(line.split()[-1])
        raise Failed(" ".join(self.command))

    def finish(self) -> dict[str, float]:
        self.pipe.close()
        self.process.send_signal(signal.SIGCONT)
        output = self.process.communicate()[0]
        if self.process.returncode:
            raise Failed(" ".join(self.command))
        return result_in(output)


@contextlib.contextmanager
def running(command: Command) -> Iterator[Program]:
    with tempfile.TemporaryDirectory() as folder:
        program = Program(command, Path(folder) / "turns")
        with program.process, program.pipe:
            try:
                yield program
            finally:
                program.process.terminate()
                program.process.send_signal(signal.SIGCONT)


@dataclass
class Times:
    us: list[float] = field(default_factory=list)  # of a step, in each round
    result: dict[str, float] = field(default_factory=dict)  # what the program printed at its end


def in_turns(rounds: int, **sides: list[Command]) -> dict[str, Times]:
    """A side's programs run at the same time, and their rates add up. The first round only warms up."""
    times = {name: Times() for name in sides}
    with contextlib.ExitStack() as stack:
        programs = {name: [stack.enter_context(running(command)) for command in side] for name, side in sides.items()}
        for _ in range(rounds + 1):
            for name, side in programs.items():
                for program in side:
                    program.start_turn()
                times[name].us.append(1 / sum(1 / program.end_turn() for program in side))
        for name, side in programs.items():
            times[name] = Times(times[name].us[1:], [program.finish() for program in side].pop())
    return times
