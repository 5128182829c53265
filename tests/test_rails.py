"""Hosts with several ways between them: striping, failover, and flows."""

import contextlib
import os
import random
import re
import signal
import sys
import time

import pytest
from beds import Bed
from test_network import QUICK, assert_right, connections, failure, filter_packets, wait_until

pytestmark = pytest.mark.checked

asan, slow = pytest.mark.asan, pytest.mark.full
MB = 1_000_000
# The line with the rank's stack follows the warning, unless the wait ends before it has been read.
STOPPED = r".* has waited .* for rank 1 .*, which is stopped.*\n(.*: warning: rank 1('s stack| is in) .*\n)?"
FAULT = r".*: warning: the tcp rail from eth{} to 10\.77\.{}\.\d \(host host\d, pid \d+\) has failed: .*\n"


class Job:
    """Checked sums of many sizes, on and on."""

    def __init__(self, bed, start, member, stop, env):
        self.bed, self.stop = bed, stop
        self.ranks = bed.start_ranks(start, member, "sum", f"until={stop}", env=QUICK | env)
        self.wait(lambda: all(rank.output() for rank in self.ranks))

    def wait(self, condition):
        wait_until(lambda: any(rank.poll() is not None for rank in self.ranks) or condition(), 60)
        assert all(rank.poll() is None for rank in self.ranks), "".join(
            f"status {rank.poll()}:\n{rank.output(2)}" for rank in self.ranks
        )

    def carry(self, count, host, link):
        """Waits for that many more bytes to leave on a link."""
        goal = self.bed.sent(host, link) + count
        self.wait(lambda: self.bed.sent(host, link) > goal)

    def finish(self, warning=""):
        self.stop.touch()
        assert_right(self.ranks, warning)


@pytest.fixture
def busy(start, build, tmp_path):
    return lambda bed, **env: Job(bed, start, build / "tests/member", tmp_path / "stop", env)


@contextlib.contextmanager
def broken(bed, host, rail, way):
    if way == "cut":
        bed.cut(host, rail)
        yield
        bed.heal(host, rail)
    elif way == "down":
        bed.shell(host, f"ip link set eth{rail} down")
        yield
        bed.shell(host, f"ip link set eth{rail} up")
    else:
        verdict = {"drop": "drop", "reset": "meta l4proto tcp reject with tcp reset"}[way]
        filter_packets(bed, host, f"iifname eth{rail} {verdict}")
        yield
        bed.shell(host, "nft flush ruleset")


# ---- Striping ----


@asan
def test_properties_on_three_rails(start, properties):
    """A rail that seems slow at first is tried again every 0.1 s, so the job must last several times as long."""
    with Bed(3, ipv6=True, rails=3, rate="1gbit") as bed:
        command = [*properties, "--calls=600", "--max-bytes=2000000", "--any-order"]
        for rank in bed.start_ranks(start, *command, env=QUICK):
            assert rank.finish(timeout=180).stderr == ""
        assert min(sum(bed.sent(host, f"eth{rail}") for host in bed.hosts) for rail in bed.rails) > MB


@pytest.mark.parametrize("slower", [0, pytest.param(1, marks=slow)])
def test_each_rail_gets_what_it_can_carry(busy, slower):
    with Bed(2, rails=2, rate="80mbit") as bed:
        for host in bed.hosts:
            bed.shape(host, "20mbit", slower)
        job = busy(bed)
        job.carry(5 * MB, 0, f"eth{1 - slower}")
        before = bed.sent(0, f"eth{slower}")
        job.carry(12 * MB, 0, f"eth{1 - slower}")
        assert 1.5 * MB < bed.sent(0, f"eth{slower}") - before < 6 * MB
        assert connections(bed, 0) == 2
        job.finish()


def test_rails_follow_the_interface_setting(busy):
    with Bed(2, rails=3) as bed:
        job = busy(bed, TUTTI_SOCKET_IFNAME="^eth1")
        job.carry(MB, 0, "eth2")
        job.finish()
        assert bed.sent(0, "eth1") == bed.sent(1, "eth1") == 0


HOG = """
import socket, time
hog = socket.socket(socket.AF_INET, socket.SOCK_DGRAM)
hog.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 20000)
while True:
    hog.sendto(bytes(1400), ("10.77.0.2", 9))
"""


def test_small_messages_take_the_quicker_rail(start, build):
    with Bed(2, rails=2) as bed:
        bed.shell(0, "tc qdisc replace dev eth0 root tbf rate 5mbit burst 1600 limit 1m")
        filter_packets(bed, 1, "udp dport 9 drop")
        start(*bed.on(0), sys.executable, "-c", HOG)
        wait_until(lambda: bed.sent(0) > 50000)
        command = [build / "bin/tutti", "perf", "allreduce", "-b", 1024, "-e", 1024, "-n", 500]
        for rank in bed.start_ranks(start, *command, env=QUICK):
            rank.finish()
        assert bed.sent(1, "eth1") > 10 * bed.sent(1, "eth0")


@pytest.mark.parametrize("core", [0, 1])
def test_interfaces_near_the_rank_come_first(run, build, core):
    cores = sorted(os.sched_getaffinity(0))[:2]
    if len(cores) < 2:
        pytest.skip("it takes two cores")
    with Bed(1, rails=2) as bed:
        bed.shell(0, "mount -t tmpfs none /sys/class/net")
        for rail, near in enumerate(cores):
            mask = ",".join(re.findall(".{8}", f"{1 << near:0{near // 32 * 8 + 8}x}"))
            folder = f"/sys/class/net/eth{rail}/device"
            bed.shell(0, f"mkdir -p {folder}; echo {mask} >{folder}/local_cpus")
        info = run(*bed.on(0), "taskset", "-c", cores[core], build / "bin/tutti", "info").stdout
    assert re.search(rf"eth{core}\W+advertised as choice 1", info)


# ---- Failover ----


@pytest.mark.parametrize(
    ("way", "first"),
    [
        pytest.param("cut", 0, marks=asan),
        ("down", 1),
        *(pytest.param(way, 0, marks=slow) for way in ("down", "drop", "reset")),
        pytest.param("cut", 1, marks=slow),
    ],
)
def test_each_rail_fails_in_turn_and_rejoins(busy, way, first):
    with Bed(2, rails=2, rate="1gbit") as bed:
        job = busy(bed)
        for rail in (first, 1 - first):
            job.carry(MB, 0, f"eth{rail}")
            with broken(bed, 1, rail, way):
                job.carry(40 * MB, 0, f"eth{1 - rail}")  # more than may be unacknowledged
            job.carry(MB, 0, f"eth{rail}")
        job.finish(FAULT.format(first, first) + FAULT.format(1 - first, 1 - first))


def test_only_rail_comes_back_in_time(busy):
    with Bed(2, rate="200mbit") as bed:
        job = busy(bed)
        with broken(bed, 1, 0, "cut"):
            job.wait(lambda: any(rank.output(2) for rank in job.ranks))
        job.carry(10 * MB, 0, "eth0")
        job.finish(f"({FAULT.format(0, 0)})?")


def test_cut_between_two_ranks_of_a_call_is_no_cycle(busy, run, build):
    def is_explained():
        status = run(*bed.on(0), build / "bin/tutti", "status").stdout
        assert "a cycle" not in status
        return ": messages are held up on the way" in status

    with Bed(3) as bed:
        job = busy(bed)
        filter_packets(bed, 1, "ip saddr 10.77.0.3 drop")
        job.wait(is_explained)
        bed.shell(1, "nft flush ruleset")
        job.finish(f"({FAULT.format(0, 0)}|.* waited .* which does not answer.*\n)*")


@pytest.mark.parametrize("loses_syns", [False, True])
def test_rail_that_refuses_is_not_an_exit(busy, loses_syns):
    """The other rail has healed, but has not been dialled again yet."""
    with Bed(2, rails=2, rate="1gbit") as bed:
        job = busy(bed)
        job.carry(MB, 0, "eth1")
        for host in bed.hosts:
            filter_packets(bed, host, "iifname eth0 drop")
        job.wait(lambda: all(rank.output(2) for rank in job.ranks))
        for host in bed.hosts:
            bed.shell(host, "nft flush ruleset")
            if loses_syns:  # the first two of each host
                rule = "oifname eth0 tcp flags == syn numgen inc mod 1000000 < 2 drop"
                filter_packets(bed, host, rule, hook="output")
        with broken(bed, 1, 1, "reset"):
            job.carry(5 * MB, 0, "eth0")
        job.finish(f"({FAULT.format('[01]', '[01]')})*")


@slow
def test_rail_that_drops_large_packets_backs_off(busy):
    """As behind a switch port with too small an MTU, it connects each time, and then stalls the channel."""
    with Bed(2, rails=2, rate="1gbit") as bed:
        for host in bed.hosts:
            filter_packets(bed, host, "iifname eth1 meta length gt 1000 drop")
        job = busy(bed, TUTTI_DEBUG="info")
        job.carry(200 * MB, 0, "eth0")
        job.finish("(?s).*")
        assert 1 <= job.ranks[0].output(2).count("has failed") <= 7


@slow
def test_rail_that_is_cut_from_the_start_joins_later(busy):
    with Bed(2, rails=2, rate="1gbit") as bed:
        with broken(bed, 1, 1, "cut"):
            job = busy(bed)
            job.carry(10 * MB, 0, "eth0")
        job.carry(MB, 0, "eth1")
        job.finish()


@asan
def test_random_cuts(busy, seed, full):
    rng = random.Random(seed)
    with Bed(3, rails=2, rate="500mbit") as bed:
        job = busy(bed)
        for _ in range(200 if full else 10):
            host, rail = rng.choice(bed.hosts), rng.choice(bed.rails)
            job.carry(MB / 4, host, f"eth{rail}")
            with broken(bed, host, rail, rng.choice(["cut", "down", "drop", "reset"])):
                time.sleep(rng.choice([0.01, 0.05, 0.2, 0.9]))
        job.finish(f"({FAULT.format('[01]', '[01]')})*")


def test_peer_that_does_not_read_is_no_fault(start, build, full):
    with Bed(2, rails=2, rate="1gbit") as bed:
        command = [build / "bin/tutti", "perf", "sendrecv", "-b", "32M", "-e", "32M", "-n", 2, "-w", 0]
        ranks = bed.start_ranks(start, *command)
        wait_until(lambda: bed.sent(0, "eth1") > MB)
        ranks[1].send_signal(signal.SIGSTOP)
        time.sleep(8 if full else 2)
        ranks[1].send_signal(signal.SIGCONT)
        for rank in ranks:
            assert re.fullmatch(f"({STOPPED})?", rank.finish().stderr)


@pytest.mark.parametrize("is_cut", [False, True])
def test_exit_is_not_blamed_on_a_rail(busy, is_cut):
    with Bed(2, rails=2, rate="1gbit") as bed:
        job = busy(bed)
        job.carry(MB, 0, "eth1")
        if is_cut:
            bed.cut(1, 0)
            job.wait(lambda: job.ranks[0].output(2))
        job.ranks[1].kill()
        error = failure(job.ranks[0])
        assert re.search(r"rank 1 \(host host1, pid \d+\) .*exited", error)
        assert "eth1" not in error


@slow
def test_last_probe_replies_of_a_killed_peer_blame_no_rail(busy):
    with Bed(2, rails=2, rate="200mbit") as bed:
        job = busy(bed, TUTTI_FLOWS=8)
        job.wait(lambda: connections(bed, 0) == 16)
        job.carry(MB, 0, "eth1")
        survivor, victim = job.ranks
        for rank, number in [(victim, signal.SIGSTOP), (survivor, signal.SIGSTOP), (victim, signal.SIGCONT)]:
            rank.send_signal(number)
            time.sleep(0.5)  # to send probes, or to reply to them
        victim.kill()
        victim.wait()
        survivor.send_signal(signal.SIGCONT)
        error = failure(survivor)
        assert "exited" in error and "rail" not in error


@slow
def test_peer_is_lost_with_its_last_rail(busy):
    with Bed(2, rails=2, rate="1gbit") as bed:
        job = busy(bed)
        for rail in bed.rails:
            bed.cut(1, rail)
        error = failure(job.ranks[0])
        assert re.search(r"rank 1 \(host host1.* cannot be reached", error)
        assert all(f"{bed.address(1, rail=rail)}:" in error for rail in bed.rails)


# ---- Flows ----


def ports(bed):
    """The two ports of each connection."""
    return {
        tuple(re.findall(r":(\d+)\s", line + " ")) for line in bed.shell(0, "ss -Htn state established").splitlines()
    }


@asan
def test_flows_spread_over_routed_paths(busy):
    with Bed(2) as bed:
        bed.route_over(paths=2, rate="200mbit")
        job = busy(bed)
        for host in bed.hosts:
            for path in range(2):
                job.carry(2 * MB, bed.router(host), f"path{path}")
        job.wait(lambda: connections(bed, 0) == 8)
        for host in bed.hosts:
            job.wait(lambda host=host: "bbr" not in bed.shell(host, "ss -Hti state established"))
        job.finish()


def test_slow_flow_moves_to_another_port(busy):
    with Bed(2, rate="400mbit") as bed:
        job = busy(bed, TUTTI_FLOWS=3)
        job.wait(lambda: len(ports(bed)) == 3)
        own, theirs = min(ports(bed))
        for host, (source, destination) in enumerate([(own, theirs), (theirs, own)]):
            bed.shell(
                host,
                "tc qdisc replace dev eth0 root handle 1: htb default 1\n"
                "tc class add dev eth0 parent 1: classid 1:1 htb rate 400mbit quantum 1514\n"
                "tc class add dev eth0 parent 1: classid 1:2 htb rate 20mbit quantum 1514\n"
                f"tc filter add dev eth0 parent 1: u32 match ip sport {source} 0xffff "
                f"match ip dport {destination} 0xffff flowid 1:2",
            )
        job.wait(lambda: (own, theirs) not in ports(bed))
        job.wait(lambda: len(ports(bed)) == 3)
        job.finish()


@slow
def test_accepted_flows_count_toward_the_limit(start, build):
    with Bed(1) as bed:
        command = [build / "bin/tutti", "perf", "alltoall", "-b", "16M", "-e", "16M", "-n", 100000]
        ranks = bed.start_ranks(start, *command, per_host=12, env={"TUTTI_TRANSPORTS": "tcp", "TUTTI_FLOWS": 32})

        def most_descriptors():
            time.sleep(0.2)
            return max(len(os.listdir(f"/proc/{rank.pid}/fd")) for rank in ranks)

        wait_until(lambda: connections(bed, 0) > 12 * 230, 60)
        assert min([most_descriptors() for _ in range(20)][10:]) < 256 + 60  # 31 for each peer would be 341


@pytest.mark.parametrize("value", ["0", "33", "many", "2.5"])
def test_bad_number_of_flows(job, build, value):
    result = job(1, build / "tests/member", env={"TUTTI_FLOWS": value}, check=False)
    assert f'TUTTI_FLOWS is "{value}"' in result.stderr
