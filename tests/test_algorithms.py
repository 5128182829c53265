"""The algorithms across hosts, on real sockets. unit/schedule_test.c proves them for many more ranks."""

import json
import re

import pytest
from beds import SWITCH, Bed

pytestmark = pytest.mark.checked

ALGORITHMS = ["ring", "tree", "rd", "hd", "nhr", "mesh", "binomial", "pipeline", "bruck", "pairwise"]
KIB, MIB = 1 << 10, 1 << 20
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


def algorithms_in(log):
    return set(re.findall(r"algorithm (\w+)", log))


@pytest.mark.parametrize("hosts", [range(5), UNEVEN], ids=["one_each", "uneven"])
@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_each_algorithm(check, algorithm, hosts):
    settings = {"TUTTI_ALGO": algorithm, "TUTTI_DEBUG": "info"}
    assert algorithm in algorithms_in(check(hosts, 200, MIB, "--any-order", env=settings, labels="TUTTI_SWITCH").stderr)


@pytest.mark.asan
@pytest.mark.parametrize("hosts", [range(2), SEVERAL_EACH], ids=["two", "several_each"])
def test_many_segments_and_node_leaders(check, hosts):
    log = check(hosts, 150, 16 * MIB, "--any-order", env={"TUTTI_DEBUG": "info"}).stderr
    assert ("hierarchical with 2" in log) == (hosts == SEVERAL_EACH)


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


def test_the_plan_is_what_a_job_does(plan, spread, allreduce, tmp_path):
    own_machine = (
        f'hostname >{tmp_path}/$RANK; mount --bind {tmp_path}/$RANK /proc/sys/kernel/random/boot_id; exec "$@"'
    )
    chosen = set()
    for size in ["64", "16M"]:
        first = json.loads(plan("--hosts=6", "--bytes", size, "--json").stdout)["plans"][0]
        log = spread(
            range(6), "unshare", "-m", "sh", "-ec", own_machine, "sh", *allreduce(size), env={"TUTTI_DEBUG": "info"}
        ).stderr
        assert re.search(rf"allreduce of \d+ bytes on 6 hosts: algorithm {first['algorithm']} ", log)
        chosen.add(first["algorithm"])
    assert len(chosen) == 2


def test_the_plan_is_the_quickest_and_no_quicker_than_the_links(plan):
    question = ["AllReduce", "--hosts", 4, "--ranks-per-host", 2, "--bandwidth", "1000 Mbit", "--bytes", "64MiB"]
    plans = json.loads(plan(*question, "--json").stdout)["plans"]
    assert [row["chosen"] for row in plans] == [True] + [False] * (len(plans) - 1)
    assert plans[0]["seconds"] == min(row["seconds"] for row in plans)
    assert 1 <= plans[0]["seconds"] / (1.5 * 64 * MIB * 8 / 1e9) < 1.1
    assert re.search(
        r"^ *67108864 \*tree +double binary tree", plan(*question, env={"TUTTI_ALGO": "tree"}).stdout, re.M
    )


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
