#!/usr/bin/env python3
"""The long checks of many processes. Each runs only if its option is given.

soak.py build --kills 100 --launches 200 --stops 20 --torchrun --mpirun --mpiexec --srun --namespaces
"""

import argparse
import contextlib
import math
import os
import random
import re
import signal
import struct
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from jobs import Process, free_port, tcp_sockets

REPORT_SECONDS = 5  # within which a dead rank must be named
CNN_SECONDS = 600


class Build:
    def __init__(self, folder: Path) -> None:
        self.shoal_run = folder.resolve() / "shoal-run"
        self.rank = folder.resolve() / "tests/parallel/launch/rank"
        self.cnn = folder.resolve() / "examples/cnn"


def require(condition: object, text: str, job: Process) -> None:
    if not condition:
        job.child.kill()
        sys.exit(f"FAILED: {text}\n{job.output}")


def kills(build: Build, count: int, seed: int) -> None:
    """Every fourth kill comes while the ranks meet, and the others while they train."""
    chance = random.Random(seed)
    slowest = 0.0
    for trial in range(count):
        script = 'echo "pid $$"; exec "$0" forever'
        job = Process([build.shoal_run, "-n", 5, "sh", "-c", script, build.rank])
        victim, early = chance.randrange(5), trial % 4 == 3
        pid = int(job.expect(rf"^\[{victim}\] pid (\d+)")[1])
        if not early:
            job.ready(5)
        time.sleep(chance.uniform(0, 0.06 if early else 0.2))
        os.kill(pid, signal.SIGKILL)
        killed_at = time.monotonic()
        require(job.wait() == 137, f"kill {trial}: the launcher did not exit with rank {victim}'s status", job)
        require(f"rank {victim} failed first" in job.output, f"kill {trial}: the launcher blamed another rank", job)
        for rank in set(range(5)) - {victim}:
            named = re.compile(rf"\[{rank}\] error .*(rank {victim} (is lost|ended)|cannot reach rank {victim})")
            delay = min((when - killed_at for when, line in job.lines if named.match(line)), default=math.inf)
            require(delay < REPORT_SECONDS, f"kill {trial}: rank {rank} did not name rank {victim} in time", job)
            slowest = max(slowest, delay)
        require(not job.descendants(), f"kill {trial}: processes are left", job)
    print(f"{count} kills: all four survivors named the dead rank every time, the slowest after {slowest:.2f} s")


def launches(build: Build, count: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        script = 'cd "$TMPDIR"; echo "port $MASTER_PORT"; exec "$0" sum'
        for trial in range(count):
            job = Process(
                [build.shoal_run, "-n", 4, "sh", "-c", script, build.rank], {"TMPDIR": folder, "HOME": folder}
            )
            port = int(job.expect(r"port (\d+)")[1])
            require(job.wait() == 0 and job.output.count("sum 10 ") == 4, f"launch {trial} failed", job)
            require(not job.descendants(), f"launch {trial} left processes", job)
            still_open = any(listens and number == port for _, number, listens, _ in tcp_sockets())
            require(not still_open, f"launch {trial} left port {port} open", job)
            require(not os.listdir(folder), f"launch {trial} left {os.listdir(folder)}", job)
    print(f"{count} launches of four ranks: all succeeded, and left no process, port or file")


def stops(build: Build, count: int, seed: int, kind: str) -> None:
    """SIGTERM goes to the launcher or to one rank. Only a stop that comes after some work counts."""
    chance = random.Random(seed)

    def start(checkpoint: Path, steps: int) -> Process:
        launcher = [build.shoal_run, "-n", 4] if kind == "processes" else []
        return Process([*launcher, build.rank, kind, checkpoint, steps])

    def last_step(job: Process, status: int) -> int:
        require(job.wait() == status, f"the job of {kind} did not exit with {status}", job)
        found = re.findall(r"stopped at (\d+) before the noise (\S+)", job.output)
        require(len({noise for _, noise in found}) == 4, "four ranks should draw noise of their own", job)
        require(len({step for step, _ in found}) == 1, "the ranks stopped at different steps", job)
        return int(found[0][0])

    with tempfile.TemporaryDirectory() as folder:
        broken, unbroken, step, done = Path(folder, "broken"), Path(folder, "unbroken"), 0, 0
        while done < count:
            job, early, delay = start(broken, -1), chance.random() < 0.2, chance.uniform(0, 0.1)
            pids = [] if early else [int(job.expect(r"ready (\d+)")[1]) for _ in range(4)]
            time.sleep(delay)
            target = chance.choice([job.child.pid, *pids[:2]])
            os.kill(target, signal.SIGTERM)
            if early:  # while the ranks start and meet, which may end them before they have anything to save
                job.wait()
                continue
            before, step = step, last_step(job, 0 if target in pids else 143)
            done += step > before
        step += 5
        for checkpoint in (broken, unbroken):
            job = start(checkpoint, step)
            require(last_step(job, 0) == step, f"the job did not end at step {step}", job)
        require(broken.read_bytes() == unbroken.read_bytes(), "the checkpoint is not the unbroken run's", job)
    print(f"{count} stops of four {kind}: after {step} steps the checkpoint is the unbroken run's, bit for bit")


def restarts(build: Build, torchrun: str) -> None:
    """Two agents as two nodes. A rank of the second fails before it joins, so only that agent counts a restart."""
    with tempfile.TemporaryDirectory() as folder:
        meeting = ["--rdzv-backend", "c10d", "--rdzv-endpoint", f"127.0.0.1:{free_port()}", "--local-addr", "127.0.0.1"]
        agent = [torchrun, "--nnodes", 2, "--nproc-per-node", 2, "--max-restarts", 3, *meeting, "--no-python"]
        fail_once = f'[ $LOCAL_RANK = 1 ] && mkdir "{folder}/failed" 2>/dev/null && sleep 1 && exit 1; '
        report = 'echo "restarts $TORCHELASTIC_RESTART_COUNT"; exec "$0" sum'
        jobs = [Process([*agent, "sh", "-c", script, build.rank]) for script in (report, fail_once + report)]
        for job in jobs:
            require(job.wait(CNN_SECONDS) == 0 and job.output.count("sum 10 ") == 2, "the restarted job failed", job)
        require("restarts 1" in jobs[1].output, "no rank was restarted", jobs[1])
    print("two torchrun agents: the ranks met after a restart")


def srun_shell(build: Build, srun: str) -> None:
    """What is typed into the shell of `srun --pty` runs alone, unless it is another srun."""
    typed = f"{build.rank} sum\n{srun} --overlap -n 2 sh -c '{build.rank} sum; true' </dev/null\nexit\n"
    terminal = ["script", "-qec", f"{srun} -n 2 --pty bash --norc", "/dev/null"]
    output = subprocess.run(terminal, input=typed, capture_output=True, text=True, timeout=60, check=False).stdout
    if re.findall(r"sum (\d+) ", output) != ["1", "3", "3"]:
        sys.exit(f"FAILED: the shell of srun --pty\n{output}")
    print("srun --pty: a group of one in the shell, and of two under an srun started from it")


class Cnn:
    """Compares the CNN example's losses under a launcher with those of one process."""

    def __init__(self, build: Build, data: Path) -> None:
        """An epoch is one batch, which three or four ranks share unevenly, so each step's loss is printed."""
        count, chance = 50, random.Random(0)
        for name in ("train", "t10k"):
            images = struct.pack(">4I", 0x803, count, 28, 28) + chance.randbytes(count * 28 * 28)
            labels = struct.pack(">2I", 0x801, count) + bytes(chance.choices(range(10), k=count))
            (data / f"{name}-images-idx3-ubyte").write_bytes(images)
            (data / f"{name}-labels-idx1-ubyte").write_bytes(labels)
        self.command = [build.cnn, "--data", data, "--batch-size", count, "--epochs", 12]
        alone = Process([*self.command, "--devices", "cpu:0"])
        self.expected = self.losses(alone)
        require(len(self.expected) == 12 and self.expected[-1] < self.expected[0], "one process does not learn", alone)

    @staticmethod
    def losses(job: Process) -> list[float]:
        require(job.wait(CNN_SECONDS) == 0, "the CNN example failed", job)
        return [float(value) for value in re.findall(r"loss (\d+\.\d+)", job.output)]

    def check(self, name: str, job: Process, ranks: int) -> None:
        found = self.losses(job)
        require(f"{ranks} ranks" in job.output, f"{name}: the processes did not form a group of {ranks}", job)
        require(len(found) == len(self.expected), f"{name}: expected the losses {self.expected}", job)
        error = max(abs(a - b) for a, b in zip(found, self.expected, strict=True))
        require(error < 1e-3, f"{name}: expected the losses {self.expected}", job)
        print(f"{name}: {len(found)} losses of {ranks} ranks are within {error:.1g} of one process's")


def ip(*arguments: str) -> None:
    subprocess.run(["ip", *arguments], check=True)


@contextlib.contextmanager
def two_hosts() -> Iterator[list[str]]:
    """Two network namespaces with nothing but a link between them, at 192.0.2.1 and 192.0.2.2."""
    names = [f"shoal-{os.getpid()}-{host}" for host in range(2)]
    with contextlib.ExitStack() as cleanup:
        for name in names:
            ip("netns", "add", name)
            cleanup.callback(ip, "netns", "delete", name)
        ip("-n", names[0], "link", "add", "wire", "type", "veth", "peer", "name", "wire", "netns", names[1])
        for host, name in enumerate(names):
            ip("-n", name, "address", "add", f"192.0.2.{host + 1}/24", "dev", "wire")
            for link in ("lo", "wire"):
                ip("-n", name, "link", "set", link, "up")
        yield names


def namespaces(build: Build, cnn: Cnn) -> None:
    with two_hosts() as names:

        def launch(*command: object) -> list[Process]:
            options = [build.shoal_run, "-n", 2, "--nnodes", 2, "--master-addr", "192.0.2.1", "--node-rank"]
            return [Process(["ip", "netns", "exec", name, *options, node, *command]) for node, name in enumerate(names)]

        first, second = launch(*cnn.command)
        cnn.check("two hosts", first, 4)
        require(second.wait() == 0, "the second host failed", second)

        timeout = 4
        jobs = launch(build.rank, "forever", timeout * 1000)
        for job in jobs:
            job.ready(2)
        ip("-n", names[1], "link", "set", "wire", "down")
        cut_at = time.monotonic()
        delays = []
        for job, others in zip(jobs, ("2, 3", "0, 1"), strict=True):
            require(job.wait() == 1, "a launcher did not fail when the link was cut", job)
            times = [when - cut_at for when, line in job.lines if f"no answer from ranks {others}" in line]
            in_time = len(times) == 2 and all(timeout - 1 < delay < timeout + 4 for delay in times)
            require(in_time, f"both ranks should name ranks {others} at the time-out, and did after {times} s", job)
            delays += times
        print(f"link cut, time-out {timeout} s: every rank named the other host's after at most {max(delays):.1f} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("build", type=Path, help="the build folder")
    parser.add_argument("--kills", type=int, default=0, help="randomly timed kills of one of five ranks")
    parser.add_argument("--stops", type=int, default=0, help="randomly timed SIGTERMs to a job that then resumes")
    parser.add_argument("--seed", type=int, default=0, help="for the kills and the stops")
    parser.add_argument("--launches", type=int, default=0, help="launches in a row of four ranks")
    parser.add_argument("--cnn", action="store_true", help="the CNN as threads and under shoal-run")
    parser.add_argument("--torchrun", nargs="?", const="torchrun", metavar="PATH", help="the CNN, and a restart")
    parser.add_argument("--mpirun", nargs="?", const="mpirun", metavar="PATH", help="the CNN under Open MPI")
    parser.add_argument("--mpiexec", nargs="?", const="mpiexec.mpich", metavar="PATH", help="the CNN under MPICH")
    parser.add_argument("--srun", nargs="?", const="srun", metavar="PATH", help="the CNN and a shell under Slurm")
    parser.add_argument("--namespaces", action="store_true", help="the CNN on two hosts, and a cut link (needs root)")
    args = parser.parse_args()
    with_cnn = args.cnn or args.torchrun or args.mpirun or args.mpiexec or args.srun or args.namespaces
    if not (args.kills > 0 or args.stops > 0 or args.launches > 0 or with_cnn):
        parser.error("choose at least one check")
    build = Build(args.build)
    if args.kills > 0:
        kills(build, args.kills, args.seed)
    if args.stops > 0:
        for kind in ("processes", "threads"):
            stops(build, args.stops, args.seed, kind)
    if args.launches > 0:
        launches(build, args.launches)
    if not with_cnn:
        return
    launchers: dict[str, list[object]] = {"shoal-run": [build.shoal_run, "-n", 3]}
    if args.torchrun:
        one_host = ["--standalone", "--local-addr", "127.0.0.1"]
        launchers["torchrun"] = [args.torchrun, *one_host, "--nproc-per-node", 3, "--no-python"]
        restarts(build, args.torchrun)
    if args.mpirun:
        launchers["mpirun"] = [args.mpirun, "--allow-run-as-root", "--oversubscribe", "-n", 3]
    if args.mpiexec:
        launchers["mpiexec"] = [args.mpiexec, "-n", 3]
    if args.srun:
        launchers["srun"] = [args.srun, "-n", 3]
        srun_shell(build, args.srun)
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # there may be fewer GPUs than ranks
    with tempfile.TemporaryDirectory() as folder:
        cnn = Cnn(build, Path(folder))
        cnn.check("threads", Process([*cnn.command, "--strategy", "ddp", "--devices", 3]), 3)
        for name, launcher in launchers.items():
            cnn.check(name, Process([*launcher, *cnn.command]), 3)
        if args.namespaces:
            namespaces(build, cnn)


if __name__ == "__main__":
    main()
