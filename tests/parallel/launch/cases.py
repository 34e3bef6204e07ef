#!/usr/bin/env python3
"""The launcher, and what goes wrong between real processes:  cases.py SHOAL_RUN RANK_PROGRAM [TEST...]"""

import os
import re
import shutil
import signal
import socket
import sys
import tempfile
import time
import unittest
from pathlib import Path

from jobs import Process, all_end, free_port, is_running, tcp_sockets

SHOAL_RUN, RANK = sys.argv[1:3]


class Case(unittest.TestCase):
    def start(self, *command: object, **variables: object) -> Process:
        process = Process(command, variables)
        self.addCleanup(process.child.wait)
        self.addCleanup(process.child.kill)
        return process

    def launch(self, *arguments: object, **variables: object) -> Process:
        return self.start(SHOAL_RUN, *arguments, **variables)

    def by_hand(self, ranks: list[int], size: int, *arguments: object, **variables: object) -> list[Process]:
        variables = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "WORLD_SIZE": size} | variables
        return [self.start(RANK, *arguments, RANK=rank, **variables) for rank in ranks]

    def ends(self, process: Process, status: int, *patterns: str) -> None:
        self.assertEqual(process.wait(), status, process.output)
        for pattern in patterns:
            self.assertRegex(process.output, re.compile(pattern, re.MULTILINE))


class Launcher(Case):
    def test_ranks_get_their_variables_and_their_lines_a_prefix(self) -> None:
        script = 'printf "$RANK/$WORLD_SIZE "; sleep 0.05; echo "$LOCAL_RANK/$LOCAL_WORLD_SIZE"; printf unfinished >&2'
        job = self.launch("-n", 2, "sh", "-c", script, RANK=7)
        self.ends(job, 0)
        expected = ["[0] 0/2 0/2", "[0] unfinished", "[1] 1/2 1/2", "[1] unfinished"]
        self.assertEqual(sorted(job.output.splitlines()), expected)

    def test_the_programs_arguments_reach_it_unchanged(self) -> None:
        words = ["-n", "3", "--help", "[a,b]", "two words", "", "--", "--nnodes=2"]
        job = self.launch("--nproc-per-node=1", "printf", "<%s>", *words)
        self.ends(job, 0)
        self.assertEqual(job.output, "[0] " + "".join(f"<{word}>" for word in words) + "\n")

    def test_no_output_is_lost(self) -> None:
        job = self.launch("-n", 2, "seq", 30000)
        self.ends(job, 0)
        for rank in "01":
            self.assertEqual(re.findall(rf"\[{rank}\] (\d+)", job.output), [str(n) for n in range(1, 30001)])

    def test_mistakes_on_the_command_line_are_named(self) -> None:
        self.ends(self.launch("-n", 2), 2, "no program")
        self.ends(self.launch("-n", 0, "true"), 2, "--nproc-per-node")
        self.ends(self.launch("--ranks", 2, "true"), 2, "unknown option --ranks")
        self.ends(self.launch("--nnodes", 2, "true"), 2, "--master-addr")
        self.ends(self.launch("--node-rank", 1, "true"), 2, "--node-rank 1")
        self.ends(self.launch("-n", 2, "no-such-program"), 2, "cannot run no-such-program")

    def test_two_launchers_make_one_job(self) -> None:
        shared = ["-n", 2, "--nnodes", 2, "--master-addr", "127.0.0.1", "--master-port", free_port()]
        second, first = (self.launch(*shared, "--node-rank", node, RANK, "sum") for node in (1, 0))
        self.ends(first, 0, r"^\[0\] sum 10", r"^\[1\] sum 10")
        self.ends(second, 0, r"^\[2\] sum 10", r"^\[3\] sum 10")

    def test_signals_are_passed_on(self) -> None:
        script = 'trap "echo saved; exit" USR1; echo ready $$; while :; do sleep 0.05; done'
        job = self.launch("-n", 2, "sh", "-c", script)
        job.ready(2)
        job.child.send_signal(signal.SIGUSR1)
        job.wait()
        self.assertEqual(job.output.count("saved"), 2, job.output)

    def test_no_rank_outlives_the_launcher_nor_does_what_a_rank_started(self) -> None:
        for number, status in ((signal.SIGINT, 130), (signal.SIGTERM, 143), (signal.SIGKILL, -9)):
            for command in ([RANK, "idle"], ["sh", "-c", "sleep 300 & echo ready $!; wait"]):
                job = self.launch("-n", 2, *command)
                pids = job.ready(2)
                job.child.send_signal(number)
                self.ends(job, status)
                self.assertTrue(all_end(list(pids.values())))


class Meeting(Case):
    def test_ranks_started_by_hand_meet_in_any_order(self) -> None:
        for rank in self.by_hand([2, 1, 0], 3, "sum"):
            self.ends(rank, 0, "^sum 6")

    @unittest.skipUnless(shutil.which("mpiexec.mpich"), "MPICH is not installed")
    def test_two_jobs_of_mpich_run_at_once_also_behind_a_script(self) -> None:
        commands = {3: [RANK, "sum"], 2: ["sh", "-c", '"$0" sum; true', RANK]}
        for size, job in [(n, self.start("mpiexec.mpich", "-n", n, *command)) for n, command in commands.items()]:
            self.ends(job, 0, f"sum {size * (size + 1) // 2} ")

    def test_forty_ranks_meet(self) -> None:
        job = self.launch("-n", 40, RANK, "sum")
        self.ends(job, 0)
        self.assertEqual(job.output.count("sum 820 "), 40)

    def test_a_long_wait_says_who_is_missing(self) -> None:
        without_2, without_0 = self.by_hand([0, 1], 3, "sum"), self.by_hand([1], 2, "sum")
        in_a_call = self.launch("-n", 3, RANK, "idle")
        for rank in without_2:
            rank.expect("waited 10 s .* for rank 2 of 3")
        without_0[0].expect("waited 10 s .* for rank 0 of 2")
        in_a_call.expect("barrier has waited 10 s for rank 1")

    def test_a_process_that_comes_late_with_a_rank_that_is_taken(self) -> None:
        port = free_port()
        for rank in self.by_hand([0, 1], 2, "idle", MASTER_PORT=port):
            rank.expect("ready")
        self.ends(self.by_hand([1], 2, "sum", MASTER_PORT=port)[0], 1, "claim to be rank 1")

    def test_a_process_can_join_two_groups(self) -> None:
        for rank in self.by_hand([0, 1], 2, "twice"):
            self.ends(rank, 0, "^ranks 4")

    def test_a_launched_script_can_run_two_programs_in_turn(self) -> None:
        self.ends(self.launch("-n", 2, "sh", "-c", '"$0" sum && "$0" twice', RANK), 0, "sum 3", "ranks 4")

    def test_restarted_ranks_meet_though_their_nodes_count_restarts_differently(self) -> None:
        # Rank 0 first waits in vain, and so leaves a dead address and a failure in the store for rank 1 to find.
        first = 'if [ $RANK = 0 ]; then "$0" sum 500; touch "$1"; sleep 0.5; fi; until [ -e "$1" ]; do sleep 0.02; done'
        again = 'TORCHELASTIC_RESTART_COUNT=$RANK exec "$0" sum'
        failed = Path(self.enterContext(tempfile.TemporaryDirectory()), "failed")
        job = self.launch("-n", 2, "sh", "-c", f"{first}; {again}", RANK, failed)
        self.ends(job, 0, "rank 1 of 2 did not arrive", r"^\[0\] sum 3", r"^\[1\] sum 3")

    def test_a_run_on_one_host_uses_loopback_only(self) -> None:
        job = self.launch("-n", 2, RANK, "idle")
        pids = [job.child.pid, *job.ready(2).values()]
        files = {os.readlink(fd) for pid in pids for fd in Path(f"/proc/{pid}/fd").iterdir() if fd.exists()}
        addresses = {address for address, _, _, inode in tcp_sockets() if f"socket:[{inode}]" in files}
        self.assertEqual(addresses, {"0100007F"})

    def test_a_port_that_is_taken(self) -> None:
        with socket.create_server(("127.0.0.1", 0)) as other:
            port = other.getsockname()[1]
            self.ends(self.by_hand([0], 2, "sum", MASTER_PORT=port)[0], 1, f"port {port}", "MASTER_PORT")
            self.ends(self.launch("--master-port", port, RANK, "sum"), 2, f"port {port}", "--master-port")

    def test_a_rank_without_a_world_size(self) -> None:
        self.ends(self.start(RANK, "sum", RANK=0), 1, "WORLD_SIZE is not")

    def test_two_processes_claim_one_number(self) -> None:
        script = f'[ $RANK = 2 ] && export RANK=1; exec "{RANK}" sum'
        self.ends(self.launch("-n", 3, "sh", "-c", script), 1, *[rf"^\[{r}\] .*claim to be rank 1" for r in range(3)])

    def test_a_rank_never_comes(self) -> None:
        for rank in self.by_hand([0, 1], 3, "sum", 3000):
            self.ends(rank, 1, r"ranks? (\d, )?2\b")

    def test_a_rank_exits_before_it_joins(self) -> None:
        job = self.launch("-n", 2, "sh", "-c", f'[ $RANK = 1 ] || exec "{RANK}" sum')
        self.ends(job, 1, "rank 1 ended before the group was complete", "rank 1 failed first: it exited while")

    def test_launches_at_once_do_not_collide(self) -> None:
        for size, job in [(size, self.launch("-n", size, RANK, "sum")) for size in (2, 3, 2)]:
            self.ends(job, 0, f"sum {size * (size + 1) // 2} ")

    def test_the_hosts_name_does_not_resolve(self) -> None:
        renamed = ["unshare", "--map-root-user", "--uts", "--net", "sh", "-c"]
        prepare = "hostname nowhere.invalid && ip link set lo up"
        if self.start("env", *renamed, prepare).wait() != 0:
            self.skipTest("no namespaces here")
        self.ends(self.start(*renamed, f'{prepare} && "$0" -n 2 "$1" sum', SHOAL_RUN, RANK), 0, "sum 3")
        by_hand = f'{prepare} && {{ RANK=1 "$0" sum & RANK=0 "$0" sum && wait $!; }}'
        job = self.start(*renamed, by_hand, RANK, WORLD_SIZE=2, MASTER_ADDR="nowhere.invalid", MASTER_PORT=29500)
        self.ends(job, 0, "sum 3")

    def test_ranks_share_the_cores(self) -> None:
        alone = self.start(RANK, "sum")
        cores = int(alone.expect(r"threads (\d+)")[1])
        share = f"threads {max(1, cores // 4)}$"
        for process in [self.launch("-n", 4, RANK, "sum"), *self.by_hand([0, 1, 2, 3], 4, "sum")]:
            self.ends(process, 0, share)
        self.ends(self.launch("-n", 2, RANK, "sum", OMP_NUM_THREADS=3), 0, "threads 3$")


class Failures(Case):
    def others_say(self, text: str) -> list[str]:
        return [rf"^\[{rank}\] error .*{text}" for rank in (0, 2)]

    def test_a_rank_may_call_exit_after_its_last_collective(self) -> None:
        self.ends(self.launch("-n", 3, RANK, "exit"), 0, *[rf"^\[{rank}\] sum 6" for rank in range(3)])

    def test_a_handler_that_is_older_than_the_group_may_use_it_at_exit(self) -> None:
        self.ends(self.launch("-n", 3, RANK, "at_exit"), 0, *[rf"^\[{rank}\] sum 6" for rank in range(3)])

    def test_a_forked_child_is_refused_the_group_and_its_end_leaves_the_job_alone(self) -> None:
        job = self.launch("-n", 2, RANK, "fork")
        self.ends(job, 0, "error barrier: this process was forked from rank 1", "child exited with 1", "sum 3")

    def test_a_forked_child_does_not_hide_the_death_of_its_rank(self) -> None:
        job = self.launch("-n", 3, RANK, "idle_with_child")
        os.kill(job.ready(3)[1], signal.SIGKILL)
        self.ends(job, 137, *self.others_say("rank 1 is lost"))

    def test_a_rank_runs_a_step_fewer_or_skips_a_backward(self) -> None:
        for scenario in ("fewer", "skip"):
            job = self.launch("-n", 3, RANK, scenario)
            self.ends(job, 1, *self.others_say("rank 1 has left"), "rank 1 failed first: it exited while")

    def test_a_rank_throws(self) -> None:
        job = self.launch("-n", 3, RANK, "throw")
        self.ends(job, 7, *self.others_say("rank 1 has thrown"), "rank 1 failed first: it exited with status 7")

    def test_a_rank_is_killed(self) -> None:
        job = self.launch("-n", 3, RANK, "forever")
        pids = job.ready(3)
        os.kill(pids[1], signal.SIGKILL)
        self.ends(job, 137, *self.others_say("rank 1 is lost"), "rank 1 failed first: it was killed by signal 9")

    def test_a_stopped_rank_is_named_at_the_time_out(self) -> None:
        job = self.launch("-n", 3, RANK, "forever", 3000)
        pids = job.ready(3)
        os.kill(pids[1], signal.SIGSTOP)
        self.ends(job, 1, *self.others_say("timed out after 3 s: no answer from rank 1"), "rank 1 failed first")
        self.assertTrue(all_end(list(pids.values())))

    def test_a_rank_that_stops_while_connecting_is_named(self) -> None:
        job = self.launch("-n", 2, RANK, "stop_at_connect", 1000)
        self.ends(job, 1, r"^\[(\d)\] error .*timed out after 1 s: no answer from rank (?!\1)\d")

    def test_a_rank_of_a_subgroup_is_named_by_its_number_in_the_job(self) -> None:
        for number, status, words in ((signal.SIGKILL, 137, "rank 3 is lost"), (signal.SIGSTOP, 1, "from rank 3")):
            job = self.launch("-n", 4, RANK, "halves", 3000)
            os.kill(job.ready(4)[3], number)
            self.ends(job, status, f"among the job's ranks 1, 3: .*{words}", *self.others_say(words), "rank 3 failed")

    def test_spawn_reports_a_time_out_while_a_thread_is_blocked_for_good(self) -> None:
        self.start(RANK, "blocked_thread", 1000).expect("waiting for rank 1 .* timed out after 1 s: rank 1 did not")


class Interruptions(Case):
    def test_a_job_that_is_suspended_past_its_time_out_goes_on(self) -> None:
        job = self.launch("-n", 3, RANK, "until_asked", 3000)
        pids = job.ready(3)
        # The others are waiting for rank 1 when they stop, and still are when they go on.
        for number, order, pause in ((signal.SIGSTOP, (1, 0, 2), 3.5), (signal.SIGCONT, (0, 2, 1), 0)):
            for rank in order:
                os.kill(pids[rank], number)
                time.sleep(0.1)
            time.sleep(pause)
        os.kill(pids[2], signal.SIGTERM)
        self.ends(job, 0)

    def test_a_second_ctrl_c_ends_a_program_that_does_not_stop(self) -> None:
        program = self.start(RANK, "stubborn")
        program.expect("ready")
        program.child.send_signal(signal.SIGINT)
        program.expect("asked")
        for _ in range(2):  # however late, a SIGTERM only asks
            program.child.terminate()
            time.sleep(0.6)
            self.assertIsNone(program.child.poll())
        program.child.send_signal(signal.SIGINT)
        self.ends(program, -signal.SIGINT)

    def test_the_launcher_takes_a_prompt_copy_of_a_signal_for_the_same_and_a_later_one_for_haste(self) -> None:
        job = self.launch("-n", 2, "sh", "-c", 'trap "echo asked" TERM; echo ready $$; while :; do sleep 0.02; done')
        pids = job.ready(2)
        for pause in (0.1, 1.0):
            job.child.terminate()
            time.sleep(pause)
        self.assertTrue(all(map(is_running, pids.values())), job.output)
        job.child.terminate()
        self.assertEqual(job.wait(20), 143)

    def test_a_program_behind_a_script_gets_its_time_to_save(self) -> None:
        program = 'trap "sleep 0.3; echo saved; exit" TERM; echo ready $$; while :; do sleep 0.02; done'
        job = self.launch("-n", 2, "sh", "-c", 'sh -c "$0"; true', program)
        job.ready(2)
        job.child.terminate()
        self.ends(job, 143)
        self.assertEqual(job.output.count("saved"), 2, job.output)

    def test_ctrl_c_that_also_ends_the_reader_of_the_output_leaves_time_to_save(self) -> None:
        for launcher in ([], [SHOAL_RUN, "-n", 1]):
            job = self.start(
                "bash", "-c", 'trap : INT; "$@" | cat; echo "${PIPESTATUS[@]}"', "-", *launcher, RANK, "talkative"
            )
            job.expect("ready")
            os.killpg(job.child.pid, signal.SIGINT)
            job.wait()
            self.assertIn("saved", job.output)


class OneSimulatedGpu(Case):
    def test_ranks_that_are_each_shown_one_gpu_take_it(self) -> None:
        slurm = {"SLURM_STEP_NUM_TASKS": 2, "SLURM_STEP_NUM_NODES": 1, "MASTER_PORT": free_port()}
        for rank in [self.start(RANK, "device", SLURM_PROCID=r, SLURM_LOCALID=r, **slurm) for r in range(2)]:
            self.ends(rank, 0, "on cuda:0")
        self.ends(
            self.launch("-n", 2, "sh", "-c", 'CUDA_VISIBLE_DEVICES=$RANK "$0" device', RANK), 0, r"\[1\] on cuda:0"
        )

    def test_a_rank_takes_the_gpu_and_makes_it_current(self) -> None:
        self.ends(self.launch("-n", 1, RANK, "device"), 0, "on cuda:0 and cuda:0")

    def test_more_ranks_than_gpus_is_an_error_on_every_rank(self) -> None:
        job = self.launch("-n", 2, RANK, "device")
        self.ends(job, 1, *[rf"^\[{rank}\] error .*rank 1 .* only 1 GPU" for rank in range(2)], "rank 1 failed first")


class WithoutGloo(Case):
    def test_several_processes_are_told_what_to_install_and_one_runs(self) -> None:
        self.ends(self.launch("-n", 2, RANK, "sum"), 1, "libgloo-dev")
        self.ends(self.launch("-n", 1, RANK, "sum"), 0, "sum 1 ")


if __name__ == "__main__":
    unittest.main(argv=[sys.argv[0], *sys.argv[3:]])
