"""The algorithms across hosts, on real sockets. unit/schedule proves them for many more ranks."""

import json
import re
import tempfile
from pathlib import Path

import pytest
from beds import SWITCH, Bed
from sysfs import adapter, interface, slingshot, write_files

pytestmark = pytest.mark.checked

ALGORITHMS = ["ring", "tree", "rd", "hd", "nhr", "mesh", "binomial", "pipeline", "bruck", "pairwise"]
KIB, MIB = 1 << 10, 1 << 20
HEADER = 56  # bytes of a frame
UNEVEN = [0, 1, 2, 1, 0, 1]  # each rank's host
SEVERAL_EACH = [0, 1, 1, 2, 0, 2, 1]


@pytest.fixture(scope="module")
def bed():
    with Bed(6, switches=[0, 1, 0, 1, 0, 1]) as bed:
        yield bed


@pytest.fixture
def spread(bed, start):
    """spread(hosts, *command, env={}, labels="") runs rank r on hosts[r], and returns rank 0's result.

    `labels` names the variable that tells each rank its switches.
    """

    def spread(hosts, *command, env=None, labels=""):
        ranks = []
        for rank, host in enumerate(hosts):
            path = f"spine.leaf{bed.switches[host]}"
            label = {labels: path + f".host{host}" * labels.startswith("SLURM")} if labels else {}
            variables = bed.variables(rank, len(hosts)) | {"TUTTI_TIMEOUT": 30} | label | (env or {})
            ranks.append(start(*bed.on(host), *command, env=variables))
        results = [rank.finish(timeout=600) for rank in ranks]
        return results[0]

    return spread


@pytest.fixture
def check(spread, properties, full):
    def check(hosts, calls, max_bytes, *options, **settings):
        calls *= 10 if full else 1
        return spread(hosts, *properties, f"--calls={calls}", f"--max-bytes={max_bytes}", *options, **settings)

    return check


@pytest.fixture
def machine(tmp_path):
    """machine(*parts_by_rank) starts a command that has a boot id of its own, and its rank's files as /sys/class."""

    def machine(*parts_by_rank):
        folder = Path(tempfile.mkdtemp(dir=tmp_path))
        for rank, parts in enumerate(parts_by_rank):
            write_files(folder / str(rank), parts, {"boot_id": rank})
        script = f"cd {folder}/${{RANK:-0}}; mount --bind boot_id /proc/sys/kernel/random/boot_id; "
        return ["unshare", "-m", "sh", "-ec", script + 'mount --rbind . /sys/class; exec "$@"', "sh"]

    return machine


def algorithms_in(log):
    return set(re.findall(r"algorithm (\w+)", log))


@pytest.mark.parametrize("hosts", [range(5), UNEVEN], ids=["one_each", "uneven"])
@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_each_algorithm(check, algorithm, hosts):
    settings = {"TUTTI_ALGO": algorithm, "TUTTI_DEBUG": "info"}
    assert algorithm in algorithms_in(check(hosts, 200, MIB, "--any-order", env=settings, labels="TUTTI_SWITCH").stderr)


@pytest.mark.parametrize("hosts", [UNEVEN, pytest.param(SEVERAL_EACH, marks=pytest.mark.asan)], ids=str)
def test_aggregated_all_to_all(check, hosts):
    log = check(hosts, 400, 512 * KIB, "--any-order", env={"TUTTI_ALGO": "aggregate", "TUTTI_DEBUG": "info"}).stderr
    assert re.search(r"alltoall of \d+ bytes on 3 hosts: algorithm aggregate", log)
    assert "alltoall on 3 hosts: algorithm aggregate" in log


@pytest.fixture
def traffic(start, scenarios, machine):
    """traffic(call) gives the bytes of one call from each rank to each of another host, among 4 hosts of 4 ranks."""
    with Bed(4) as bed:

        def traffic(call):
            command = [*machine(*[{}] * 16), scenarios, "traffic", call]  # so this machine's cores do not count
            ranks = bed.start_ranks(start, *command, per_host=4, env={"TUTTI_TIMEOUT": 30})
            return sorted(int(line) for rank in ranks for line in rank.finish().stdout.split())

        yield traffic


@pytest.mark.parametrize(("call", "payload"), [("alltoall", 16 * 1000), ("alltoallv", 8 * 1000 + 16 * 8)])
def test_a_pair_of_hosts_trades_one_message(traffic, call, payload):
    """The margin is for a header and an acknowledgement."""
    assert traffic(call) == pytest.approx([payload + HEADER] * 4 * 3, abs=1.5 * HEADER)


@pytest.mark.parametrize("op", ["avg", "premulsum"])
def test_small_average_takes_the_way_of_the_sum(traffic, op):
    """The margin is also for the scalars, which go ahead."""
    of_sum = traffic("sum")
    assert 0 < len(of_sum) <= 4 * 3
    assert traffic(op) == pytest.approx(of_sum, abs=5 * HEADER)


@pytest.mark.asan
@pytest.mark.parametrize("hosts", [range(2), SEVERAL_EACH], ids=["two", "several_each"])
def test_many_segments_and_node_leaders(check, hosts, seed):
    """About one seed in 25 draws no call that is long enough for a second leader, so the next seeds follow it."""
    seeds = range(seed, seed + (6 if hosts == SEVERAL_EACH else 1))
    runs = (check(hosts, 150, 16 * MIB, "--any-order", f"--seed={each}", env={"TUTTI_DEBUG": "info"}) for each in seeds)
    assert any("hierarchical with 2" in run.stderr for run in runs) == (hosts == SEVERAL_EACH)


@pytest.mark.parametrize("hosts", [range(2), range(5), pytest.param(UNEVEN, marks=pytest.mark.asan)], ids=str)
def test_reproducible_gives_the_bits_of_one_host(check, hosts):
    assert check(hosts, 600, 512 * KIB, env={"TUTTI_REPRODUCIBLE": 1, "TUTTI_ALGO": "ring"}).stderr == ""


@pytest.fixture
def accuracy(job, properties):
    """accuracy(hosts, per_host, max_bytes, **settings) gives each type's RMS error over one host's."""

    def accuracy(hosts, per_host, max_bytes, **env):
        script = f'TUTTI_HOSTID=$((RANK / {per_host})) exec "$@"'
        command = ["sh", "-c", script, "sh", *properties, "--accuracy", f"--max-bytes={max_bytes}"]
        lines = job(hosts * per_host, *command, env=env, timeout=600).stdout.splitlines()
        ratios = {name: float(ratio) for name, ratio in map(str.split, lines)}
        assert ratios["e4m3"] == ratios["e5m2"] == 1 and ratios["float16"] <= 1.01
        return ratios

    return accuracy


@pytest.mark.parametrize(("hosts", "per_host"), [(8, 1), (3, 3)])
@pytest.mark.parametrize("algorithm", ALGORITHMS[:-1])
def test_narrow_floats_neither_overflow_nor_stop_growing(accuracy, algorithm, hosts, per_host):
    assert accuracy(hosts, per_host, 128 * KIB, TUTTI_ALGO=algorithm)["bfloat16"] <= 3


@pytest.mark.parametrize(
    ("hosts", "per_host", "max_bytes"),
    [
        pytest.param(3, 2, 3 * MIB, marks=pytest.mark.asan),
        (17, 1, 32 * KIB),
        pytest.param(63, 1, 256 * KIB, marks=pytest.mark.full),
        pytest.param(64, 2, 256 * KIB, marks=pytest.mark.full),
    ],
)
def test_narrow_sums_are_near_one_hosts(accuracy, hosts, per_host, max_bytes):
    assert accuracy(hosts, per_host, max_bytes, TUTTI_LATENCY=2, TUTTI_BANDWIDTH=1)["bfloat16"] <= 3


@pytest.mark.parametrize(("type", "op"), [("bfloat16", "sum"), ("bfloat16", "avg"), ("float", "mulsum")])
def test_large_reduction_sends_the_fewest_bytes(bed, spread, build, type, op):
    def sent(type, op):
        before = sum(map(bed.sent, bed.hosts))
        command = [build / "bin/tutti", "perf", "allreduce", "-b8M", "-e8M", "-n1", "-d", type, "-o", op]
        spread([0, 0, 1, 1, 2, 2], *command, env={"TUTTI_BANDWIDTH": 1})
        return sum(map(bed.sent, bed.hosts)) - before

    assert sent(type, op) == pytest.approx(sent("float", "sum"), rel=0.03)


def test_same_job_gets_same_bits(check):
    digests = {check(UNEVEN, 200, 4 * MIB, "--any-order").stdout for _ in range(2)}
    assert len(digests) == 1
    assert int(digests.pop(), 16)


@pytest.fixture
def allreduce(build):
    return lambda size: [build / "bin/tutti", "perf", "allreduce", "-b", size, "-e", size, "-n", 2]


@pytest.mark.parametrize(("algorithm", "most"), [("Ring", 2 / 6), ("Tree", 1 / 5)])
def test_labels_keep_traffic_under_its_switch(bed, spread, allreduce, algorithm, most):
    def part_that_crosses(labels):
        def counters():
            return bed.sent(SWITCH, "up1") + bed.sent(SWITCH, "down1"), sum(map(bed.sent, bed.hosts))

        before = counters()
        spread(bed.hosts, *allreduce("4M"), env={"TUTTI_ALGO": algorithm}, labels=labels)
        crossed, sent = (now - then for now, then in zip(counters(), before, strict=True))
        return crossed / sent

    assert part_that_crosses("TUTTI_SWITCH") == pytest.approx(most, rel=0.05)
    assert part_that_crosses("SLURM_TOPOLOGY_ADDR") == pytest.approx(most, rel=0.05)
    assert part_that_crosses("") > 1.5 * most


def test_a_choice_is_logged_once(spread, allreduce):
    log = spread(range(3), *allreduce("1M"), env={"TUTTI_ALGO": " NHR ", "TUTTI_DEBUG": "info"}).stderr
    assert len(re.findall(r"world: allreduce of \d+ bytes on 3 hosts: algorithm nhr", log)) == 1


@pytest.mark.full
def test_the_simulator_on_everything(build, run, seed):
    assert "of 4096 ranks" in run(build / "tests/schedule_test", "--full", seed, timeout=1800).stdout


@pytest.fixture
def plan(build, run):
    return lambda *arguments, **options: run(build / "bin/tutti", "info", "--plan", *arguments, **options)


@pytest.fixture
def planned(plan):
    def planned(size, gbits):
        answer = plan("--hosts=6", "--bytes", size, "--bandwidth", gbits, "--json").stdout
        return "{algorithm} ({title})".format(**json.loads(answer)["plans"][0])

    return planned


@pytest.fixture
def chosen(spread, allreduce):
    def chosen(size, machine, **env):
        log = spread(range(6), *machine, *allreduce(size), env={"TUTTI_DEBUG": "info"} | env).stderr
        return max(re.findall(r"allreduce of (\d+) bytes on 6 hosts: algorithm (.*\))", log), key=lambda c: int(c[0]))[
            1
        ]

    return chosen


def test_the_plan_is_what_a_job_does(planned, chosen, machine):
    algorithms = {size: chosen(size, machine(*[{}] * 6)) for size in ["64", "16M"]}
    assert algorithms == {size: planned(size, 10) for size in algorithms}
    assert len(set(algorithms.values())) == 2


FAST, SLOW = interface("eth0", 400_000), interface("eth0", 1000)


@pytest.mark.parametrize(
    ("nics", "settings", "gbits"),
    [
        ([FAST] * 6, {}, 400),
        ([FAST] * 5 + [SLOW], {}, 1),
        ([interface("eth0", -1)] + [FAST] * 5, {}, 400),
        ([FAST] * 6, {"TUTTI_BANDWIDTH": 1}, 1),
        ([SLOW | adapter("none_0", rate="400 Gb/sec (4X NDR)")] * 6, {}, 400),
        ([SLOW | adapter("none_0", rate="400 Gb/sec (4X NDR)")] * 5 + [SLOW], {}, 1),
    ],
    ids=["fast", "one_slow", "one_unknown", "set", "rdma", "one_without_rdma"],
)
def test_the_choice_follows_the_slowest_hosts_nics(planned, chosen, machine, nics, settings, gbits):
    assert planned("96K", 400) not in (planned("96K", 10), planned("96K", 1))
    assert chosen("96K", machine(*nics), **settings) == planned("96K", gbits)


@pytest.mark.parametrize(
    ("nics", "settings", "gbits"),
    [
        (interface("eth0", 25_000) | interface("eth1", 2500), {}, 27.5),
        (interface("eth0", 25_000) | interface("eth1", 2500), {"TUTTI_SOCKET_IFNAME": "eth1"}, 2.5),
        (interface("eth0", 25_000) | interface("eth1", 25_000, "lower_eth0") | {"net/eth1/address": "eth0"}, {}, 25),
        (interface("eth0", 25_000, "iflink"), {}, 10),
        (FAST | adapter("a") | adapter("b", rate="2.5 Gb/sec (1X SDR)") | adapter("c", state="1: DOWN"), {}, 102.5),
        (FAST | adapter("a") | adapter("b"), {"TUTTI_IB_HCA": "b"}, 100),
        (SLOW | slingshot(0, 200_000) | slingshot(1, 200_000) | slingshot(2, -1), {}, 400),
        (FAST | adapter("a"), {"TUTTI_TRANSPORTS": "shm,tcp"}, 400),
    ],
    ids=["two", "named", "vlan", "veth", "rdma", "named_rdma", "slingshot", "no_fabric"],
)
def test_the_rate_is_that_of_the_nics_in_use(run, build, machine, nics, settings, gbits):
    with Bed(1, rails=2) as bed:
        command = [*bed.on(0), *machine(nics), build / "bin/tutti", "info", "--plan", "--hosts=2", "--json"]
        assert json.loads(run(*command, env=settings).stdout)["bandwidth_gbit"] == gbits


def test_the_plan_is_the_quickest_and_no_quicker_than_the_links(plan):
    question = ["AllReduce", "--hosts", 4, "--ranks-per-host", 2, "--bandwidth", "1000 Mbit", "--bytes", "64MiB"]
    plans = json.loads(plan(*question, "--json").stdout)["plans"]
    assert [row["chosen"] for row in plans] == [True] + [False] * (len(plans) - 1)
    assert plans[0]["seconds"] == min(row["seconds"] for row in plans)
    assert 1 <= plans[0]["seconds"] / (1.5 * 64 * MIB * 8 / 1e9) < 1.1
    assert re.search(
        r"^ *67108864 \*tree +double binary tree", plan(*question, env={"TUTTI_ALGO": "tree"}).stdout, re.M
    )


@pytest.mark.parametrize(("gbits", "latency"), [(10, 20), (100, 20), (400, 5), (400, 20), (800, 20), (10, 1000)])
def test_the_pieces_in_flight_cover_the_links_rate_times_its_latency(plan, gbits, latency):
    question = ["--hosts=8", "--bandwidth", gbits, "--latency", latency, "--bytes=256M", "--json"]
    ring = json.loads(plan(*question, env={"TUTTI_ALGO": "ring"}).stdout)["plans"][0]
    in_flight = 4 * (256 * MIB / 8 / ring["segments"])
    assert in_flight >= 2 * gbits * 1e9 / 8 * latency * 1e-6


def test_the_plan_has_help(plan):
    assert "--ranks-per-host" in plan("-h").stdout == plan("--help").stdout


@pytest.mark.parametrize("rate", ["100", "100Gbps", "100 Gb/s", "100000Mb/s", "12.5GB/s", "12.5GBps", "12500MBps"])
def test_the_plan_tells_bits_from_bytes(plan, rate):
    assert "with 1.5 us and 100 Gbit/s" in plan("--hosts=4", "--latency=1.5µs", "--bandwidth", rate).stdout


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([], "needs --hosts"),
        (["--hosts"], "--hosts needs a value"),
        (["--host", 2], "did you mean '--hosts'"),
        (["--hosts", 2, "sum"], "must be one of barrier, broadcast"),
        (["--hosts", 2, "--bandwidth", 0], "--bandwidth must be a positive figure"),
        (["--hosts", 2, "--bytes", "64X"], "--bytes must be a size such as"),
        (["--hosts", 2, "--latency", "nan"], "--latency must be a positive figure"),
        (["--hosts", 1 << 20, "--ranks-per-host", 2], "outside the limits"),
    ],
)
def test_a_bad_question_names_its_cause(plan, arguments, cause):
    result = plan(*arguments, check=False)
    assert result.returncode == 2
    assert cause in result.stderr
