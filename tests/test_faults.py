"""Kills, stops, cuts off or misleads a random rank at a random moment of random operations.

pytest tests/test_faults.py [--seed=N] [--full]      100 runs, or 2,000
"""

import concurrent.futures
import contextlib
import dataclasses
import random
import re
import time

import pytest
from beds import Bed
from conftest import Process

pytestmark = pytest.mark.checked

LIMIT = 60  # seconds, after which a run counts as hung
FAULTS = {"kill": 30, "kill twice": 15, "exit": 6, "stop": 9, "pause": 6, "cut": 4, "mislead": 30}  # of 100 runs
ALGORITHMS = ["auto", "auto", "ring", "tree", "rd", "hd", "nhr", "mesh", "binomial", "pipeline", "bruck", "pairwise"]
STATUSES = {
    "kill": "a rank exited, left or cannot be reached",
    "stop": "deadline passed",
    "pause": "success",
    "mislead": "ranks made different calls",
}


@dataclasses.dataclass
class Run:
    seed: int
    fault: str
    ranks: int
    hosts: int
    victim: int
    second_victim: int
    algorithm: str

    @classmethod
    def draw(cls, fault, dice):
        ranks = dice.randint(3, 4 if fault == "cut" else 7)
        victim, second = dice.sample(range(ranks), 2)
        if dice.random() < 0.5:
            second = int(victim == 0)  # which leads the shrink
        hosts = ranks if fault == "cut" else dice.choice([1, 1, 2, 3, ranks])
        second = second if fault == "kill twice" else -1
        return cls(dice.getrandbits(40), fault.split()[0], ranks, hosts, victim, second, dice.choice(ALGORITHMS))

    def perform(self, build, folder, settings):
        """Returns what the ranks print."""
        command = [build / "tests/faults", self.seed, self.fault, self.hosts, self.victim, self.second_victim]
        env = {"TUTTI_ALGO": self.algorithm, "TMPDIR": folder} | settings
        deadline = time.monotonic() + LIMIT
        with contextlib.ExitStack() as stack:

            def start(*command, **options):
                return stack.enter_context(contextlib.closing(Process(command, **options)))

            if self.fault == "cut":
                bed = stack.enter_context(Bed(self.hosts))
                bed.show_interfaces()
                processes = bed.start_ranks(start, *command, env=env)
                while "ready" not in processes[self.victim].output() and time.monotonic() < deadline:
                    time.sleep(0.02)
                bed.cut(self.victim)
            else:
                env["TUTTI_SOCKET_IFNAME"] = "lo"
                processes = [start(build / "bin/tutti", "run", "-n", self.ranks, "--keep-going", *command, env=env)]
            while (hangs := any(each.poll() is None for each in processes)) and time.monotonic() < deadline:
                time.sleep(0.02)
            output = "".join(each.output(1) + each.output(2) for each in processes)
            return output + ("HUNG" if hangs else "")

    def judge(self, output):
        assert "HUNG" not in output
        assert "FAILED" not in output
        assert "Sanitizer" not in output
        lines = [line.split("|", 3) for line in output.splitlines() if line.count("|") >= 3]
        dead = {self.victim, self.second_victim} if self.fault in ("kill", "exit") else set()
        assert {int(rank) for stage, rank, *_ in lines if stage == "end"} == set(range(self.ranks)) - dead
        for stage, rank, status, error in lines:
            if stage == "call" and not (
                self.fault in ("cut", "stop") and int(rank) == self.victim
            ):  # to which the others are gone
                self.judge_error(status, error)
            elif stage == "shrink" and status == STATUSES["kill"]:
                assert blamed(error) <= {self.victim, self.second_victim}

    def judge_error(self, status, error):
        error, forwards = re.subn(r'.*rank \d+ \(host \S+, pid \d+\) aborted "\S+": ', "", error)
        if absent := re.search(r"ranks? ([-,\d]+) of \d+ never came", error):  # others may have given up on the way
            spans = [[int(end) for end in span.split("-")] for span in absent[1].split(",")]
            assert any(span[0] <= self.victim <= span[-1] for span in spans)
            return
        assert forwards or status == STATUSES.get(self.fault, STATUSES["kill"])
        if self.fault != "pause":
            assert self.victim in blamed(error) or blamed(error) == {self.second_victim}
            assert blamed(error) <= {self.victim, self.second_victim}


def blamed(error):
    """The ranks that an error names with their hosts, apart from those that it says are only waiting themselves."""
    return {int(rank) for rank in re.findall(r"rank (\d+) \(host \S+, pid \d+\)(?!, which waits)", error)}


def perform_all(runs, build, folder, **settings):
    def complaint(run):
        output = run.perform(build, folder, settings)
        try:
            run.judge(output)
        except AssertionError as error:
            return f"{run}\n{str(error).splitlines()[0]}\n{output[:5000]}"
        return ""

    with concurrent.futures.ThreadPoolExecutor(8) as pool:  # most of their time is spent asleep
        complaints = [text for text in pool.map(complaint, runs) if text]
    if complaints:
        pytest.fail(f"{len(complaints)} of {len(runs)} runs:\n\n" + "\n\n".join(complaints[:10]), pytrace=False)


def draw_runs(seed, hundreds):
    dice = random.Random(seed)
    runs = [Run.draw(fault, dice) for fault, share in FAULTS.items() for _ in range(share * hundreds)]
    return sorted(runs, key=lambda run: run.fault != "cut")  # the longest first


def test_random_faults(build, seed, full, tmp_path):
    perform_all(draw_runs(seed, 20 if full else 1), build, tmp_path)


def test_faults_on_a_host_with_no_mesh(build, seed, full, tmp_path):
    runs = [run for run in draw_runs(seed + 2, 4 if full else 1)[:: 1 if full else 7] if run.fault != "cut"]
    dice = random.Random(seed)
    for run in runs:
        run.ranks, run.hosts = dice.randint(9, 12), 1
    perform_all(runs, build, tmp_path)


def test_faults_that_leave_a_communicator_half_made(build, tmp_path):
    """These fall into a dup that only some ranks finish, in about one try of three."""
    runs = [
        Run(768811416853, "stop", 6, 6, 0, -1, "pairwise"),
        Run(880866844770, "kill", 5, 3, 2, -1, "binomial"),
    ]
    perform_all(runs * 4, build, tmp_path)


@pytest.mark.asan
@pytest.mark.tsan
@pytest.mark.quick
def test_a_few_faults_of_each_kind(build, seed, tmp_path):
    perform_all([run for run in draw_runs(seed + 1, 1)[::6] if run.fault != "cut"], build, tmp_path)
