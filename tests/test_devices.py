"""Collectives on device memory: on the stand-in drivers of driver/, or with --gpu on real ones.

A route is how data moves: in one kernel inside a host, by a hierarchy of such kernels across hosts, or forwarded
through the host. A rank with no kernels forwards with copies and stream waits.
"""

import json
import os
import re
import signal
import tempfile
from collections import namedtuple

import pytest
from beds import Bed

pytestmark = pytest.mark.checked

KIB = 1 << 10
EVERY_REDUCTION = 17 * 14 * 14  # operations, types, operators
APART = {"TUTTI_TRANSPORTS": "tcp"}  # makes each process a host
FEW_SIZES = ["-b8", "-e512K", "-f256", "-n2"]  # for tutti perf
NO_KERNELS = {"STANDIN_VERSION": 12000}
ONE_QUEUE = {"CUDA_DEVICE_MAX_CONNECTIONS": 1}
EIGHT_GPUS = ",".join(f"cuda:{index}" for index in range(8))
LAYOUTS = ["threads", "processes", "hierarchy", "forward", "streams"]  # of a scenario's three ranks


def on_hosts(host):
    """The start of a command whose rank is on the host that this expression of RANK gives."""
    return ["sh", "-c", f'TUTTI_HOSTID=host$(({host})) exec "$@"', "sh"]


@pytest.fixture
def check(build, run, job, driver, real, seed, full):
    """Runs the property test, as a job unless `ranks` is None, and returns the routes that its ranks took."""

    def check(ranks, calls, *options, env=None, host=None):
        command = [*(on_hosts(host) if host else []), build / "tests/device_properties", f"--seed={seed}"]
        command += [f"--calls={calls * 10 if full else calls}", f"--max-bytes={128 * KIB}", *options]
        if (
            real
            and "--graphs" in options
            and any(option.startswith(("--threads", "--one-thread")) for option in options)
        ):
            if env == ONE_QUEUE:  # with fewer GPUs than the test names, ranks share one, and their graphs need two
                command.remove("--graphs")
            env = {"CUDA_DEVICE_MAX_CONNECTIONS": 32} | (env or {})
        env = driver | {"TUTTI_DEBUG": "info"} | ({} if ranks else {"STANDIN_TIDY": 1}) | (env or {})
        limits = {"env": env, "timeout": 1200 if full else 40}
        log = (job(ranks, *command, **limits) if ranks else run(*command, **limits)).stderr
        assert not re.search("warning: (?!cuda:. cannot load .* 12.1 or later)", log)
        return set(re.findall(r'of "(?:world|unnamed)" is on \S+, and its route is (\w+)', log))

    return check


@pytest.fixture
def run_scenario(build, run, job, driver, real):
    """Runs a scenario of device/scenarios on three ranks, and returns the (status, cause) that each has printed."""

    def run_scenario(scenario, layout, devices="cuda:0,cuda:0,cuda:1", env=None, prefix=(), log=None):
        if real and layout == "streams":
            pytest.skip("needs the stand-in")
        command = [*prefix, *on_hosts("RANK / 2") * (layout == "hierarchy"), build / "tests/device_scenarios", scenario]
        env = driver | {"forward": APART, "streams": NO_KERNELS}.get(layout, {}) | (env or {})
        if layout == "threads":
            result = run(*command, 3, devices, env=env | {"STANDIN_TIDY": 1})
        else:
            result = job(3, "--keep-going", *command, 0, devices, env=env, check=not scenario.startswith("killed"))
        assert not re.search("FAILED|forbids|Sanitizer", result.stderr), result.stderr
        assert not log or re.search(log, result.stderr), result.stderr
        lines = [line.split("|", 2) for line in result.stdout.splitlines()]
        return {int(rank): (status, cause) for rank, status, cause in lines}

    return run_scenario


# ---- The stand-in ----


def test_driver_refuses_what_its_header_does(build, run, driver):
    run(build / "tests/device_rules", env=driver)


@pytest.mark.parametrize(
    ("breach", "words"),
    [("touch", ""), ("overlap", "overlap"), ("overrun", "past the end"), ("dead_stream", "not one of its streams")],
)
def test_standin_ends_what_is_undefined(build, run, standin, breach, words):
    result = run(build / "tests/device_rules", breach, env=standin, check=False)
    assert -result.returncode == (signal.SIGABRT if words else signal.SIGSEGV)
    assert words in result.stderr


def test_nvidias_stub_has_every_function_and_is_named(build, run):
    if not (build / "tests/driver/stub").exists():
        pytest.skip("needs a CUDA toolkit")
    info = run(build / "bin/tutti", "info", "--json", env={"LD_LIBRARY_PATH": build / "tests/driver/stub"})
    assert re.match("cuInit: .*the toolkit's stub", json.loads(info.stdout)["devices"]["cuda"]["note"])


# Each function has one side of a pair of fences, or the barriers around a block's own state.
FENCES = ["fifo_post", "fifo_peek", "fifo_return_credit", "fifo_reserve", "fifo_is_drained"]
FENCES += ["host_post", "host_is_done", "reset_lane", "earlier_ops_have_ended", "count_ended_block", "run_lanes"]


@pytest.mark.tsan
@pytest.mark.only_tsan
@pytest.mark.parametrize("function", FENCES)
def test_standin_finds_the_race_when_a_fence_is_taken_out(build, job, standin, function):
    env = standin | {"STANDIN_THREADS": 2, "TUTTI_DEVICE_STAGING": 0.03, "TSAN_OPTIONS": "halt_on_error=1"}
    hosts = 2 if function.startswith("host") else 1
    program = "device_properties", "--one-thread=2", "--calls=300", "--any-order", "--devices=cuda:0,cuda:1"
    if function in ("reset_lane", "earlier_ops_have_ended", "count_ended_block"):
        program = "device_scenarios", "long_group", "2", "cuda:0,cuda:1"
    if function == "fifo_is_drained":
        program = "device_scenarios", "overwritten", "2", "cuda:0,cuda:1"
    command = [*on_hosts("RANK"), build / "tests" / program[0], *program[1:]]
    log = job(hosts, *command, env=env | {"STANDIN_RELAX": function}, check=False, timeout=300).stderr
    assert re.search(r"ThreadSanitizer: data race.*src/device/kernel/", log, re.DOTALL), log


# ---- Properties ----


@pytest.mark.smoke
def test_every_operation_type_and_operator(check):
    assert check(None, EVERY_REDUCTION, "--one-thread=3", f"--max-bytes={KIB}") == {"kernel"}


def test_every_operation_type_and_operator_in_a_hierarchy(check):
    options = ["--one-thread=2", "--any-order", f"--max-bytes={KIB}"]
    assert check(2, EVERY_REDUCTION, *options, host="RANK") == {"hierarchy"}


@pytest.mark.parametrize("ranks", range(2, 9))
@pytest.mark.parametrize("driven", ["--threads", "--one-thread"])
@pytest.mark.parametrize("devices", ["cuda:0", "cuda:0,cuda:1", EIGHT_GPUS], ids=["one", "two", "eight"])
def test_ranks_of_one_process(check, real, devices, driven, ranks):
    if real and devices != EIGHT_GPUS and ranks != 4:
        pytest.skip("the list wraps round the GPUs that there are, so one serves")
    options = [f"{driven}={ranks}", f"--devices={devices}", "--graphs"]
    assert check(None, 60, *options, env={"STANDIN_DEVICES": 8}) == {"kernel"}


@pytest.mark.parametrize("ranks", [1, *(pytest.param(n, marks=[pytest.mark.smoke] * (n == 2)) for n in range(2, 10))])
def test_ranks_in_processes(check, ranks):
    options = ["--devices=cuda:0,cuda:1,cuda:0", "--graphs", *["--mapped"] * (ranks % 2)]
    assert check(ranks, 80, *options, env={"TUTTI_DEVICE_BLOCKS": 1 + 2 * ranks}) == {"kernel"}


@pytest.mark.asan
@pytest.mark.tsan
@pytest.mark.parametrize(
    ("processes", "options", "host", "route"),
    [
        (None, ["--threads=3", "--devices=cuda:0,cuda:1"], None, "kernel"),
        (2, ["--one-thread=2", "--devices=cuda:0,cuda:1", "--mapped"], None, "kernel"),
        (2, ["--threads=2", "--devices=cuda:0,cuda:1", "--any-order"], "RANK", "hierarchy"),
    ],
)
def test_blocks_of_several_threads(check, processes, options, host, route):
    assert check(processes, 40, *options, "--graphs", host=host, env={"STANDIN_THREADS": 3}) == {route}


@pytest.mark.parametrize(
    ("ranks", "host"),
    [
        pytest.param(4, "RANK / 2", marks=pytest.mark.smoke),
        (3, "RANK / 2"),
        (5, "RANK % 2"),
        (6, "RANK % 3"),
        (6, "RANK / 3"),
        (7, "RANK / 4"),
        (8, "RANK / 2"),
        (8, "RANK / 4"),
    ],
)
def test_hierarchy_across_hosts(check, ranks, host):
    options = ["--graphs", "--any-order", "--devices=cuda:0,cuda:1", *["--mapped"] * (ranks > 5)]
    assert check(ranks, 80, *options, host=host) == {"hierarchy"}


def test_reproducible_sums_have_the_bits_of_one_host(check):
    assert check(4, 100, host="RANK % 2", env={"TUTTI_REPRODUCIBLE": 1}) == {"hierarchy"}


@pytest.mark.asan
@pytest.mark.parametrize("ranks", [2, 3, 8])
def test_one_gpu_on_each_host(check, ranks):
    assert check(
        ranks, 80, "--graphs", "--any-order", env=APART | {"TUTTI_DEVICE_BLOCKS": 9, "TUTTI_DEVICE_STAGING": 2}
    ) == {"forward"}


@pytest.mark.asan
def test_ranks_with_no_kernels(standin, check):
    assert check(3, 100, "--graphs", env=NO_KERNELS) == {"forward"}


@pytest.mark.parametrize("staging", [0.01, 0.1])
def test_least_staging(check, staging):
    env = {"TUTTI_DEVICE_STAGING": staging, "TUTTI_DEVICE_BLOCKS": 7}
    assert check(2, 30, "--one-thread=4", "--any-order", "--max-bytes=16384", host="RANK", env=env) == {"hierarchy"}


def test_default_staging(check):
    big = ["--max-bytes=4194304", "--devices=cuda:0,cuda:1"]
    assert check(3, 20, *big, env={"TUTTI_DEVICE_STAGING": "", "TUTTI_DEVICE_BLOCKS": ""}) == {"kernel"}


def test_memory_from_a_pool(check):
    assert check(None, 100, "--one-thread=3", "--devices=cuda:0,cuda:1", "--pooled") == {"kernel"}


@pytest.mark.tsan
def test_devices_beside_the_host(check):
    assert check(None, 50, "--threads=3", "--devices=cuda,host,cuda:1") == {"forward"}


@pytest.mark.parametrize(("ranks", "route"), [(16, "kernel"), (17, "forward"), (33, "forward")])
def test_many_ranks(standin, check, ranks, route):
    assert check(None, 20, f"--one-thread={ranks}", f"--max-bytes={4 * KIB}") == {route}


@pytest.mark.parametrize(
    ("ranks", "options", "lacking"),
    [(None, ["--one-thread=3"], "STANDIN_PEERS"), (3, [], "STANDIN_PEERS"), (2, [], "STANDIN_IPC")],
)
def test_devices_that_cannot_reach_each_other(standin, check, ranks, options, lacking):
    assert check(ranks, 60, *options, "--devices=cuda:0,cuda:1", "--graphs", env={lacking: 0}) == {"forward"}


@pytest.mark.parametrize(
    ("route", "ranks", "options", "host"),
    [
        ("kernel", None, ["--one-thread=3"], None),
        pytest.param("kernel", None, ["--threads=4"], None, marks=pytest.mark.smoke),
        ("kernel", None, ["--threads=2", "--devices=cuda:0,cuda:1", "--graphs"], None),
        ("kernel", 3, ["--graphs"], None),
        ("kernel", 2, ["--one-thread=2"], None),
        ("hierarchy", 4, ["--graphs"], "RANK / 2"),
        ("hierarchy", 2, ["--one-thread=2"], "RANK"),
        ("forward", 3, ["--graphs"], "RANK"),
    ],
)
def test_streams_that_share_one_queue(check, route, ranks, options, host):
    assert check(ranks, 150, *options, "--any-order", "--max-bytes=65536", host=host, env=ONE_QUEUE) == {route}


@pytest.mark.parametrize(("ranks", "options"), [(3, []), (None, ["--one-thread=3"])])
def test_stream_waits_survive_one_queue_if_groups_are_alike(standin, check, ranks, options):
    assert check(ranks, 300, *options, "--alike", "--max-bytes=65536", env=ONE_QUEUE | NO_KERNELS) == {"forward"}


@pytest.mark.parametrize("ranks", [2, 5])
def test_threads_on_the_null_stream(check, ranks):
    assert check(None, 150, f"--threads={ranks}", "--null-stream") == {"kernel"}


def test_vendors_and_hosts_in_one_job(build, start, standin, seed, full):
    command = [build / "tests/device_properties", f"--seed={seed}", f"--calls={1000 if full else 100}", "--any-order"]
    command += [f"--max-bytes={64 * KIB}", "--devices=cuda:0,cuda:1,musa:0,host,hip:1,musa:1"]
    with Bed(3) as bed:
        ranks = bed.start_ranks(start, *command, per_host=2, env=standin)
        assert [rank.finish(600).stderr for rank in ranks] == [""] * 6
        assert all(bed.sent(host) > 100 * KIB for host in bed.hosts)


# ---- What the stand-in counts ----

Counts = namedtuple("Counts", "launches stream_waits to_host from_host from_peers")
MEASURED = 840 * KIB  # any number of ranks up to 8 divides it
FLAG_BYTES = KIB  # more than the scalars and spans that a kernel also passes to the host


@pytest.fixture
def traffic(build, job, standin):
    """{operation: the counts of each rank's device}"""

    def traffic(processes, threads, devices, *options, host="0"):
        command = [*on_hosts(host), build / "tests/device_traffic", threads, devices, MEASURED, *options]
        found = {}
        for line in job(processes, *command, env=standin | {"STANDIN_DEVICES": 8}).stdout.splitlines():
            operation, _, *numbers = line.split()
            found.setdefault(operation, []).append(Counts(*map(int, numbers)))
        assert [len(counts) for counts in found.values()] == [processes * max(1, threads)] * 13
        return found

    return traffic


@pytest.mark.parametrize("ranks", range(2, 9))
@pytest.mark.parametrize("layout", ["processes", "threads", "threads on one GPU"])
def test_an_operation_inside_a_host_is_one_launch_and_no_stream_wait(traffic, layout, ranks):
    shape = (ranks, 0) if layout == "processes" else (1, ranks)
    for operation, counts in traffic(*shape, "cuda:0" if "one GPU" in layout else EIGHT_GPUS).items():
        assert {count[:4] for count in counts} == {(1, 0, 0, 0)}, operation


@pytest.mark.parametrize(("hosts", "gpus"), [(2, 2), (2, 4), (4, 2), (2, 3)])
def test_each_gpu_of_a_host_copies_only_its_share(traffic, hosts, gpus):
    found = traffic(hosts * gpus, 0, EIGHT_GPUS, host=f"RANK / {gpus}")
    share, block = MEASURED // gpus, MEASURED // gpus // hosts
    most = dict.fromkeys(["allreduce", "average", "reduce", "broadcast"], (share, share))
    most |= {"reduce_scatter": (share, block), "allgather": (block, share)}
    most |= {"messages": (MEASURED - gpus * block,) * 2}
    for operation, counts in found.items():
        assert {count[:2] for count in counts} == {(1, 0)}, operation
    for operation, (to_host, from_host) in most.items():
        assert to_host <= max(count.to_host for count in found[operation]) < to_host + FLAG_BYTES, operation
        assert from_host <= max(count.from_host for count in found[operation]) < from_host + FLAG_BYTES, operation


def test_peers_read_mapped_buffers_in_place(traffic):
    assert {count.from_peers for counts in traffic(4, 0, EIGHT_GPUS).values() for count in counts} == {0}
    found, others = traffic(4, 0, EIGHT_GPUS, "mapped"), MEASURED * 3 // 4
    expected = dict.fromkeys(["reduce_scatter", "allgather", "alltoall", "alltoallv", "messages"], others)
    assert sorted(count.from_peers for count in found["broadcast"]) == [0, *[MEASURED] * 3]
    for operation, read in (expected | {"allreduce": 2 * others, "average": 2 * others}).items():
        assert {count.from_peers for count in found[operation]} == {read}, operation


def test_ranks_with_no_kernels_are_counted_waiting(traffic, standin):
    standin |= NO_KERNELS
    assert all(count.stream_waits and not count.launches for count in traffic(2, 0, "cuda:0")["allreduce"])


# ---- Scenarios ----

SCENARIOS = ["order", "default_streams", "scalar", "destroy_beside_wait", "attach_beside_wait", "finalize", "refusals"]
SCENARIOS += ["long_group", "partial_sums"]


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("scenario", SCENARIOS)
def test_scenario(run_scenario, scenario, layout):
    assert run_scenario(scenario, layout) == {}


@pytest.mark.smoke
@pytest.mark.parametrize("layout", ["threads", "processes"])
def test_kernel_has_the_bits_of_the_host(run_scenario, layout):
    assert run_scenario("same_bits", layout, "cuda:0") == {}


@pytest.mark.tsan
@pytest.mark.parametrize(("scenario", "processes"), [("chain", 1), ("ring", 1), ("ring", 2)])
def test_messages_among_threads_that_share_a_gpu_and_its_null_stream(build, job, driver, scenario, processes):
    job(processes, build / "tests/device_scenarios", scenario, 4, env=driver | {"TUTTI_DEVICE_STAGING": 0.03})


@pytest.mark.tsan
@pytest.mark.parametrize("scenario", ["overwritten", "long_group"])
def test_buffers_pass_between_kernels_with_no_race(run_scenario, scenario):
    env = {"STANDIN_THREADS": 2, "TUTTI_DEVICE_STAGING": 0.03}
    assert run_scenario(scenario, "threads", "cuda:0,cuda:1", env=env) == {}


@pytest.mark.tsan
@pytest.mark.parametrize("layout", ["forward", "streams"])
def test_the_host_forwards_a_group_while_it_is_enqueued(run_scenario, layout):
    assert run_scenario("long_group", layout) == {}


@pytest.mark.asan
@pytest.mark.tsan
@pytest.mark.parametrize("layout", ["hierarchy", "forward", "streams"])
def test_a_destroyed_graph_takes_its_operations_along(standin, run_scenario, layout):
    """The host's records of one graph take over 100 KiB. The stand-in keeps about 8 KiB of each. The sanitizers have
    heaps of their own, which show no growth; they check that nothing is freed too soon."""
    reports = run_scenario("recaptured", layout)
    assert [int(growth) < 50 * KIB for _, growth in reports.values()] == [True] * 3, reports


@pytest.mark.asan
@pytest.mark.parametrize("layout", ["hierarchy", "forward", "streams"])
def test_graphs_drain_and_are_destroyed_after_a_failure(run_scenario, layout):
    assert run_scenario("graphs_after_abort", layout) == {}


@pytest.mark.parametrize("layout", ["threads", "processes", "hierarchy"])
def test_the_order_inside_a_group_cannot_deadlock_one_queue(run_scenario, layout):
    assert run_scenario("any_order", layout, "cuda:0", env=ONE_QUEUE) == {}


@pytest.mark.asan
@pytest.mark.parametrize("layout", ["processes", "hierarchy"])
@pytest.mark.parametrize("scenario", ["mapped_buffers", "freed_while_pending"])
def test_mapped_buffers_come_and_go(run_scenario, scenario, layout):
    assert run_scenario(scenario, layout, env={"STANDIN_TIDY": 1, "TUTTI_DEVICE_STAGING": 0.06}) == {}


@pytest.mark.parametrize("layout", ["threads", "processes", "forward"])
def test_a_group_too_long_for_one_launch_meets_short_ones(run_scenario, layout):
    assert run_scenario("long_group_of_one_rank", layout, env=ONE_QUEUE) == {}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_program_that_never_asks_gets_no_data_that_looks_right(run_scenario, layout):
    reports = run_scenario("never_asks", layout, log="warning: rank 2 fills .* NaN.*: rank 1 .*aborted .*for the test")
    assert [status for status, _ in reports.values()] == ["a rank aborted or revoked the communicator"] * 3


def test_the_cause_is_logged_for_a_program_that_asks_too(run_scenario):
    reports = run_scenario("polled_graph", "processes", log="warning: rank 0 fills .* for rank 1 .*has not reached it")
    assert reports[0][0] == "deadline passed"


def test_a_buffer_that_its_failed_owner_has_reused_is_not_read(standin, run_scenario):
    reports = run_scenario("reused_buffer", "threads", "cuda:0,cuda:1,cuda:2", env={"STANDIN_DEVICES": 3})
    assert re.search(r"rank 1 .*revoked", reports[2][1])


FAULTS = {
    "other_count": ("ranks made different calls", [0, 1, 2], r"rank 1\b"),
    "other_operator": ("ranks made different calls", [0, 1, 2], r"rank 1\b.*max|max.*rank 1\b"),
    "other_graph": ("ranks made different calls", [0, 1, 2], r"rank 1\b"),
    "other_message": ("ranks made different calls", [0, 1, 2], "differ in the size of a message.* 800"),
    "other_block": ("ranks made different calls", [0, 1, 2], r"rank 1\b"),
    "aborted": ("a rank aborted or revoked the communicator", [0, 1, 2], r"rank 1 .*for the test"),
    "failed_broadcast": ("a rank aborted or revoked the communicator", [0, 1, 2], r"rank 1 .*for the test"),
    "destroyed": ("a rank aborted or revoked the communicator", [0, 2], r"rank 1 .*destroyed"),
    "absent": ("deadline passed", [0, 2], r"rank 1\b"),
    "absent_sender": ("deadline passed", [0, 2], r"rank 1\b"),
    "stuck_stream": ("deadline passed", [0, 2], r"rank 1\b"),
    "unlaunched_graph": ("deadline passed", [0, 2], r"for rank 1 .*has not (reached it|made the call)"),
    "killed": ("a rank exited, left or cannot be reached", [0, 2], r"rank 1\b"),
    "killed_in_graph": ("a rank exited, left or cannot be reached", [0, 2], r"rank 1\b"),
}


def can_happen(scenario, layout):
    """Threads die together, and the stream of a rank that shares a launch holds up the other's as any event does."""
    return layout != "threads" or scenario not in ("killed", "killed_in_graph", "stuck_stream")


SANITIZED = {
    "aborted": [pytest.mark.tsan],
    "destroyed": [pytest.mark.asan, pytest.mark.tsan],
    "killed": [pytest.mark.asan],
}


@pytest.mark.parametrize(
    ("scenario", "layout"),
    [
        pytest.param(scenario, layout, marks=SANITIZED.get(scenario, []))
        for scenario in FAULTS
        for layout in LAYOUTS
        if can_happen(scenario, layout)
    ],
)
def test_fault_is_named_and_streams_drain(run_scenario, scenario, layout):
    status, ranks, words = FAULTS[scenario]
    reports = run_scenario(scenario, layout)
    assert sorted(reports) == ranks
    for its_status, cause in reports.values():
        assert its_status == status, cause
        assert re.search(words, cause), cause


@pytest.mark.parametrize("layout", ["forward", "streams"])
def test_a_forwarded_message_has_the_place_of_its_own_call(run_scenario, layout):
    _, cause = run_scenario("cycle_beside_graph", layout)[0]
    assert set(re.findall(r"made the call in (\w+)", cause)) == {"cycle_beside_graph"}, cause


@pytest.mark.full
def test_a_slow_disk_does_not_blur_a_mismatch(run_scenario, start):
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:  # only under /dev is a pipe written in place
        os.mkfifo(pipe := f"{folder}/trace")
        start("sh", "-c", 'sleep 3; while cat "$0"; do :; done', pipe)
        reports = run_scenario("other_operator", "processes", env={"TUTTI_TRACE": pipe})
    assert ["passed max" in cause for _, cause in reports.values()] == [True] * 3, reports


def on_rank_1(setting):
    return ["sh", "-c", f'[ "$RANK" != 1 ] || export {setting}; exec "$@"', "sh"]


@pytest.mark.parametrize(
    ("layout", "failure"),
    [
        *(
            (layout, failure)
            for layout in ("processes", "hierarchy", "forward")
            for failure in ("cuEventCreate:2", "cuMemHostRegister:3", "cuMemcpyAsync:1", "cuLaunchKernel:2")
        ),
        ("streams", "cuMemcpyAsync:2"),
        ("streams", "cuStreamBatchMemOp:3"),
    ],
)
def test_driver_fails_on_one_rank(standin, run_scenario, layout, failure):
    reports = run_scenario("plain", layout, prefix=on_rank_1(f"STANDIN_FAIL={failure}"))
    assert sorted(reports) == [0, 1, 2]
    for status, cause in reports.values():
        assert status == "a device's driver failed"
        assert re.search(rf"rank 1 .*{failure.split(':')[0]}", cause), cause


def test_a_device_that_cannot_load_the_kernels_forwards(build, job, standin):
    command = [*on_rank_1("STANDIN_FAIL=cuModuleLoadData:1"), build / "tests/device_scenarios", "order", 0]
    log = job(3, *command, env=standin | {"TUTTI_DEBUG": "info"}).stderr
    assert re.findall(r"its route is (\w+)", log) == ["forward"] * 3
    assert len(re.findall("warning: cuda:0 cannot load Tutti's kernels.*cuModuleLoadData", log)) == 1


def test_an_attach_names_a_stopped_rank_that_it_has_no_link_to(build, job, standin):
    result = job(9, build / "tests/device_scenarios", "first_is_stopped", 0, env=standin | {"TUTTI_STALL": 0.5})
    for text in result.stdout, result.stderr:  # the error, and the warning before it
        assert re.search(r"rank 0 .*is stopped", text), text


def test_no_room_for_staging(standin, run_scenario):
    reports = run_scenario("plain", "processes", env={"TUTTI_DEVICE_STAGING": 1}, prefix=on_rank_1("STANDIN_MEMORY=2"))
    assert sorted(reports) == [0, 1, 2]
    for status, cause in reports.values():
        assert status == "out of memory"
        assert re.search("rank 1 .*TUTTI_DEVICE_STAGING", cause), cause


# ---- Faces and commands ----


@pytest.mark.asan
@pytest.mark.parametrize("scenario", ["each", "all", "nonblocking", "split", "abort"])
@pytest.mark.parametrize("face", ["nccl", "mccl"])
def test_face(build, run, driver, real, face, scenario):
    if real and face == "mccl":
        pytest.skip("needs the stand-in")
    run(build / f"tests/device_{face}", scenario, 3, env=driver | {"STANDIN_TIDY": 1})


@pytest.mark.parametrize(("setting", "words"), [("cuda", "cuda is off: "), ("gpu", "TUTTI_DEVICE")])
def test_face_does_not_fall_back_when_told_not_to(build, run, setting, words):
    result = run(build / "bench/nccl_overhead", env={"TUTTI_DEVICE": setting, "STANDIN_DEVICES": 0}, check=False)
    assert result.returncode
    assert words in result.stderr


@pytest.mark.asan
def test_mpi_takes_device_buffers(build, job, driver):
    assert job(3, build / "tests/device_mpi", env=driver).stderr == ""


def test_benchmark_checks_its_results(build, run, job, driver):
    bench = build / "tests/device_bench"
    assert run(bench, 2, 1024, env=driver).stdout.startswith("2 ranks in one process")
    assert job(2, bench, 0, 1024, env=driver).stdout.startswith("2 ranks in processes")


def test_info_lists_devices_or_says_why_not(build, run, standin):
    def devices(**env):
        return json.loads(run(build / "bin/tutti", "info", "--json", env=standin | env).stdout)["devices"]

    found = devices()
    assert re.fullmatch(r"1\d\.\d+", found.pop("cuda driver")["value"])
    assert re.fullmatch(r"1\d\.\d+", found.pop("cuda toolkit")["value"])
    vendors = ("cuda", "musa", "hip", "ascend")
    assert list(found) == [f"{vendor}{index}" for vendor in vendors for index in ("", ":0", ":1")]
    assert (found["cuda"]["value"], found["cuda:1"]["value"]) == ("on", "Stand-in 1")
    assert "forwards" in found["musa"]["note"]
    assert "no CUDA-capable device" in devices(STANDIN_DEVICES=0)["cuda"]["note"]
    only = devices(TUTTI_DEVICE=" Musa\r")
    assert [only[vendor]["value"] for vendor in ("cuda", "musa", "hip")] == ["off", "on", "off"]
    assert only["cuda"]["note"] == "TUTTI_DEVICE is musa"


OPERATIONS = ["allreduce", "reduce", "broadcast", "allgather", "reduce_scatter", "alltoall", "gather", "scatter"]
OPERATIONS += ["sendrecv", "scan", "exscan", "barrier"]


@pytest.mark.parametrize("operation", OPERATIONS)
def test_perf_checks_device_buffers(build, run, driver, operation):
    output = run(build / "bin/tutti", "perf", operation, "-g3", *FEW_SIZES, env=driver).stdout
    assert len(re.findall(r"Rank .* device cuda:\d", output)) == 3
    assert "# Out of bounds values : 0 OK" in output


@pytest.mark.parametrize("operation", ["allreduce", "alltoall", "sendrecv"])
def test_several_ranks_in_each_process(build, job, driver, operation):
    result = job(2, build / "bin/tutti", "perf", operation, "-g3", *FEW_SIZES, env=driver | {"TUTTI_DEBUG": "info"})
    assert result.stderr.count("its route is kernel") == 6
    assert "# Out of bounds values : 0 OK" in result.stdout


def test_perf_mixes_vendors_and_deals_out_devices(build, job, standin):
    choose = ["sh", "-c", 'export TUTTI_DEVICE=$(echo cuda host musa | cut -d" " -f$((RANK + 1))); exec "$@"', "sh"]
    output = job(3, *choose, build / "bin/all_reduce_perf", "-t2", *FEW_SIZES, env=standin).stdout
    assert re.findall(r"Rank .* device (\S+)", output) == ["cuda:0", "cuda:1", "cpu", "cpu", "musa:0", "musa:1"]
    assert "# Out of bounds values : 0 OK" in output


@pytest.mark.parametrize(
    ("env", "words"),
    [({"STANDIN_MEMORY": 8}, "out of memory (error 2); lower -e"), ({"STANDIN_DEVICES": 0}, "cuda is off: cuInit")],
)
def test_perf_says_what_the_device_lacks(build, run, standin, env, words):
    result = run(build / "bin/all_reduce_perf", env=standin | env | {"TUTTI_DEVICE": "cuda"}, check=False)
    assert result.returncode == 1
    assert words in result.stderr
