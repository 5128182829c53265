"""Frameworks' ordinary programs, which are in frameworks/, give on Tutti what they give on Gloo.

Who carried the bytes is the kernel's word: Tutti is held to TCP and to ports of its own, and nftables counts.
"""

import os
import re
import signal
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import NamedTuple

import pytest
from beds import Bed

pytest_plugins = ["wheels"]

PROGRAMS = Path(__file__).parent / "frameworks"
STEPS = 6
PORTS = "5000-5099"  # below those that Ray, torch and the kernel choose
NO_TELEMETRY = {
    "HF_HUB_OFFLINE": 1,
    "HF_HUB_DISABLE_TELEMETRY": 1,
    "RAY_USAGE_STATS_ENABLED": 0,
    "TORCHFT_USE_OTEL": "false",
}


class Cluster:
    """Hosts with no way out, since frameworks look for a cloud's metadata service."""

    def __init__(self, bed, start, env):
        self._bed, self._start = bed, start
        self._env = env | {"HOME": bed.folder, "XDG_CONFIG_HOME": "", "XDG_CACHE_HOME": ""}
        self._env["TMPDIR"] = bed.folder  # a short path, for Ray's sockets
        rules = f"type filter hook output priority 0; tcp sport {PORTS} counter; tcp dport {PORTS} counter"
        bed.shell(0, f"nft 'table inet test {{ chain output {{ {rules}; }}; }}'")
        bed.shell(0, "mount -t tmpfs none /dev/shm")  # DeepSpeed's files there would clash with another test's

    def start(self, *command, host=0, **env):
        """Each command has an empty working folder."""
        folder = tempfile.mkdtemp(dir=self._bed.folder)
        return self._start(*self._bed.on(host), "env", "--chdir", folder, *command, env=self._env | env)

    def bytes_through_tutti(self):
        """Those that host 0 has sent."""
        return sum(map(int, re.findall(r"bytes (\d+)", self._bed.shell(0, "nft list ruleset"))))


@pytest.fixture
def cluster(python, installed, start, tmp_path_factory):
    env = installed | NO_TELEMETRY | {"TUTTI_TRANSPORTS": "tcp", "TUTTI_PORT_RANGE": PORTS}
    env["PATH"] = f"{python.parent}:{env['PATH']}"
    env["PYTHONPATH"] = f"{env['PYTHONPATH']}:{PROGRAMS.parent / 'python'}"  # for checks.py
    env["TORCH_EXTENSIONS_DIR"] = tmp_path_factory.getbasetemp() / "extensions"  # so DeepSpeed compiles only once
    with Bed(3) as bed:
        yield Cluster(bed, start, env)


class Training(NamedTuple):
    losses: list[float]
    gradient_bytes: int  # of all steps

    @classmethod
    def of(cls, process):
        steps = re.findall(r"loss (\S+) with (\d+) bytes of gradients", process.finish(timeout=600).stdout)
        return cls([float(loss) for loss, _ in steps], sum(int(size) for _, size in steps))


def assert_switches(cluster, start_on_gloo, start_on_tutti, ranks_on_host=2):
    """Each of two ranks sends at least the size of its gradients, and on Gloo none of that is counted."""
    expected = Training.of(start_on_gloo())
    assert len(expected.losses) == STEPS and expected.losses[-1] < expected.losses[0]
    assert cluster.bytes_through_tutti() == 0
    assert Training.of(start_on_tutti()).losses == pytest.approx(expected.losses, rel=1e-5)
    assert cluster.bytes_through_tutti() >= ranks_on_host * expected.gradient_bytes


TORCHRUN = ["torchrun", "--nproc-per-node=2"]
COMMANDS = {
    # Accelerate starts several processes on one host only under this option, though the program asks for processors.
    "accelerate": ["accelerate", "launch", "--multi_gpu", "--num_processes=2", PROGRAMS / "train_accelerate.py"],
    "transformers": [*TORCHRUN, PROGRAMS / "train_transformers.py"],
}
FULL_COMMANDS = {
    "lightning": ["python", PROGRAMS / "train_lightning.py"],
    "zero2": ["deepspeed", "--num_accelerators=2", PROGRAMS / "train_deepspeed.py", "--stage=2"],
    "zero3": [*TORCHRUN, PROGRAMS / "train_deepspeed.py", "--stage=3"],
    "ray_train": ["python", PROGRAMS / "train_ray.py"],
    "ray_collective": ["python", PROGRAMS / "train_ray_collective.py"],
}


@pytest.mark.parametrize("name", [*COMMANDS, *(pytest.param(name, marks=pytest.mark.full) for name in FULL_COMMANDS)])
def test_the_setting_switches(cluster, name):
    start = partial(cluster.start, *(COMMANDS | FULL_COMMANDS)[name])
    assert_switches(cluster, start, partial(start, TUTTI_AS="gloo"))


def test_the_option_switches(cluster):
    def start(*options):
        return cluster.start("tutti", "run", "-n", 2, *options, "python", PROGRAMS / "train_accelerate.py")

    assert_switches(cluster, start, partial(start, "--as", "gloo"))


# ---- Ray ----


def test_buffers_hold_the_floats_that_numpy_lacks(tutti_run):
    """Ray's backend passes such tensors as their bits. Twice 1.0 is 0x4000 in bfloat16, and 0x40 in e4m3."""
    program = """
import array, tutti_ccl
with tutti_ccl.world() as comm:
    wide, narrow = array.array("H", [0x3F80]), bytearray([0x38])
    comm.allreduce(wide, element="bfloat16")
    comm.reduce_scatter(narrow * 2, narrow, element="e4m3")
    try:
        comm.allreduce(wide, element="e4m3")
    except TypeError as error:
        print(f"{wide[0]:x} {narrow[0]:x} {error}")
"""
    refusal = "items of the format 'H' cannot hold elements of the type 'e4m3'"
    assert tutti_run(2, "-c", program) == f"4000 40 {refusal}\n" * 2


@pytest.mark.full
def test_the_backend_switches_ray(cluster):
    start = partial(cluster.start, *FULL_COMMANDS["ray_collective"])
    assert_switches(cluster, start, partial(start, "--backend=tutti_ccl.ray.TUTTI"))


@pytest.mark.full
def test_backend_of_ray(cluster):
    driver = cluster.start("python", PROGRAMS / "ray_backend.py", RANK=0, TUTTI_TRANSPORTS="")
    assert re.search(r"passed [1-9]\d* checks", driver.finish(timeout=600).stdout)


# ---- torchft ----

ON_GLOO, ON_TUTTI = "torchft.ProcessGroupGloo", "tutti_ccl.torchft.ProcessGroupTutti"


def start_lighthouse(cluster, port):
    cluster.start("torchft_lighthouse", "--min_replicas=2", "--join_timeout_ms=1000", f"--bind=0.0.0.0:{port}")
    return f"http://host0:{port}"


def start_replica(cluster, lighthouse, replica, *options):
    """Each is a job of torchrun's on a host of its own, with the same port for its store."""
    command = ["torchrun", "--nproc-per-node=1", f"--master-addr=host{replica}", "--master-port=29500"]
    command += [PROGRAMS / "train_torchft.py", f"--replica={replica}", *options]
    return cluster.start(*command, host=replica, TORCHFT_LIGHTHOUSE=lighthouse)


@pytest.mark.full
def test_the_group_switches_torchft(cluster):
    def train(group, port):
        lighthouse = start_lighthouse(cluster, port)
        replicas = [start_replica(cluster, lighthouse, replica, f"--steps={STEPS}", group) for replica in range(2)]
        replicas[1].finish(timeout=600)
        return replicas[0]

    assert_switches(cluster, partial(train, ON_GLOO, 29510), partial(train, ON_TUTTI, 29511), ranks_on_host=1)


@pytest.mark.full
def test_torchft_goes_on_while_a_replica_is_killed_and_replaced(cluster):
    def steps(process):
        """{step: (how many replicas took part, the sum of the weights after it)}"""
        found = re.findall(r"step (\d+) of (\d+) replicas left weights (\S+)\n", process.output())
        return {int(step): (int(count), weights) for step, count, weights in found}

    def await_steps_together(replicas, after):
        """Waits for STEPS in which just those take part, and gives the number of the last."""
        deadline = time.monotonic() + 300
        while True:
            logs = [steps(replica) for replica in replicas]
            shared = [step for step in logs[0] if step > after and all(step in log for log in logs)]
            assert all(len({log[step][1] for log in logs}) == 1 for step in shared)
            if len(together := [step for step in shared if logs[0][step][0] == len(replicas)]) >= STEPS:
                return together[-1]
            for replica in replicas:
                assert replica.poll() is None and time.monotonic() < deadline, replica.output(2)[-8000:]
            time.sleep(0.1)

    lighthouse = start_lighthouse(cluster, 29510)
    victim, *others = (start_replica(cluster, lighthouse, replica, ON_TUTTI) for replica in range(3))
    step = await_steps_together([victim, *others], after=0)
    os.kill(int(re.search(r"pid (\d+)", victim.output())[1]), signal.SIGKILL)
    victim.finish(check=False)
    step = await_steps_together(others, after=step)
    before = cluster.bytes_through_tutti()
    await_steps_together([replacement := start_replica(cluster, lighthouse, 0, ON_TUTTI), *others], after=step)
    assert min(steps(replacement)) > step
    gradient_bytes = int(re.search(r"(\d+) bytes of gradients", replacement.output())[1])
    assert cluster.bytes_through_tutti() - before >= STEPS * gradient_bytes


@pytest.mark.full
def test_a_group_spans_jobs_that_each_keep_to_one_host(cluster):
    """As under torchft 0.2, which meets in the store of one replica's torchrun."""
    program = """
import datetime, torch.distributed as dist
from tutti_ccl._torch.groups import create_group
group = create_group(*next(dist.rendezvous("env://")), datetime.timedelta(seconds=60), "replicas")
group.barrier().wait()
"""
    env = {"MASTER_ADDR": "host0", "MASTER_PORT": 29500, "WORLD_SIZE": 2, "LOCAL_WORLD_SIZE": 1, "GROUP_WORLD_SIZE": 1}
    for rank in [cluster.start("python", "-c", program, host=host, RANK=host, **env) for host in range(2)]:
        rank.finish(timeout=600)
    assert cluster.bytes_through_tutti() > 0


@pytest.mark.full
def test_group_of_torchft(cluster):
    job = cluster.start("tutti", "run", "-n", 3, "python", PROGRAMS / "torchft_group.py", TUTTI_TRANSPORTS="")
    assert len(re.findall(r"passed [1-9]\d* checks", job.finish(timeout=600).stdout)) == 3
