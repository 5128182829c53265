"""Bad input, hard places and the design's promises, on one host; see engine/scenarios/."""

import os
import re
from pathlib import Path

import pytest
from beds import Bed

pytestmark = pytest.mark.checked

asan, tsan = pytest.mark.asan, pytest.mark.tsan


@pytest.fixture
def play(job, scenarios):
    """Runs a scenario, during which the library must print nothing."""

    def play(ranks, *scenario, env=None, **options):
        result = job(ranks, scenarios, *scenario, env={"TUTTI_TIMEOUT": 30} | (env or {}), **options)
        # LeakSanitizer says this of the parent's threads in a forked child. A leak there still fails the scenario.
        errors = re.sub(r"==\d+==Running thread \d+ was not suspended\. .*\n", "", result.stderr)
        assert (result.stdout, errors) == ("", "")

    return play


@pytest.fixture
def unseen(build):
    """`tutti run -n` for a job that measures itself, on a host that no other test's `tutti status` reaches."""
    with Bed(1) as bed:
        yield [*bed.on(0), build / "bin/tutti", "run", "-n"]


# ---- The interface ----


@asan
@pytest.mark.parametrize("what", ["collectives", "messages", "communicators", "operators", "groups"])
@pytest.mark.quick
def test_refusal_names_the_argument_and_has_no_effect(play, what):
    play(2, f"bad_{what}")


INTERFACE = ["barrier", "time_limits", "ids", "sent_before_destroy", "destroy_pending", "concurrent_threads"]


@asan
@pytest.mark.parametrize("name", INTERFACE)
@pytest.mark.quick
def test_interface(job, scenarios, name):
    assert job(3, scenarios, name).stdout == ""


@asan
@tsan
@pytest.mark.parametrize("name", INTERFACE)
def test_interface_with_ranks_as_threads(run, scenarios, name):
    assert run(scenarios, "--threads=3", name).stdout == ""


@asan
@tsan
@pytest.mark.parametrize("links", ["shm,tcp", "tcp"])
def test_an_operation_has_a_timeout_of_its_own(job, scenarios, links):
    assert job(2, scenarios, "own_timeouts", env={"TUTTI_TRANSPORTS": links, "TUTTI_TRACE": "none"}).stdout == ""


@asan
@pytest.mark.parametrize("name", ["names", "sum"])
def test_without_a_launcher(run, scenarios, name):
    result = run(scenarios, name)
    assert (result.stdout, result.stderr) == ("", "")


@asan
def test_calls_that_differ_share_no_plan(run, scenarios):
    run(scenarios, "plan_cache", env={"TUTTI_TIMEOUT": 20})


def test_query_leaves_a_running_jobs_log_alone(run, scenarios):
    assert "warning: still here" in run(scenarios, "log_is_kept").stderr


def test_program_logs_before_any_communicator(run, scenarios):
    def logged(**env):
        return re.findall(r": ((?:warning: )?a \w+)$", run(scenarios, "early_log", env=env).stderr, re.M)

    assert logged() == ["warning: a worry"]
    assert logged(TUTTI_DEBUG="info") == ["a fact", "warning: a worry"]


@asan
def test_thousands_of_communicators(play):
    play(3, "many_communicators")


@asan
def test_operations_advance_while_the_program_computes(play, tmp_path):
    play(2, "background", tmp_path / "done")


@tsan
def test_operations_advance_while_threads_compute(run, scenarios, tmp_path):
    run(scenarios, "--threads=2", "background", tmp_path / "done")


# ---- Settings ----


@asan
@pytest.mark.parametrize(
    "name, value",
    [
        ("TUTTI_TRANSPORTS", "shm,pigeon"),
        ("TUTTI_TRANSPORTS", ","),
        ("TUTTI_TIMEOUT", "soon"),
        ("TUTTI_TIMEOUT", "-1"),
        ("TUTTI_TIMEOUT", "nan"),
        ("TUTTI_TIMEOUT", "10ms"),
        pytest.param("TUTTI_TIMEOUT", "9" * 5000, id="TUTTI_TIMEOUT-long"),
        ("TUTTI_DEBUG", "loud"),
        ("TUTTI_DEBUG", "\x1b[2J%n\nwarn"),
        ("TUTTI_REPRODUCIBLE", "2"),
        ("TUTTI_ALGO", "fastest"),
        ("TUTTI_KERNELS", "mmx"),
        ("TUTTI_AS", "gloo,nccl"),
    ],
)
def test_bad_setting_fails_init_and_is_named(run, scenarios, name, value):
    result = run(scenarios, "sum", env={name: value}, check=False)
    assert result.returncode == 1
    assert re.search(rf'tutti_comm_init_world.* gave "invalid setting".*{name}', result.stderr)
    assert "\x1b" not in result.stderr


def test_setting_that_names_a_library_points_at_the_launcher(run, scenarios):
    result = run(scenarios, "sum", env={"TUTTI_AS": "nccl"}, check=False)
    assert re.search('TUTTI_AS is "nccl", but must be gloo; .*`tutti run --as`', result.stderr)


def test_kernels_of_another_processor_fail_init(run, scenarios):
    results = [run(scenarios, "sum", env={"TUTTI_KERNELS": name}, check=False) for name in ("avx2", "neon")]
    assert any(re.search('"invalid setting".*TUTTI_KERNELS', result.stderr) for result in results)


@asan
def test_settings_as_people_type_them(play):
    typed = {"TRANSPORTS": " SHM , tcp\r", "TIMEOUT": " 1e2 ", "DEBUG": "Warn\r\n", "KERNELS": "PLAIN", "ALGO": ""}
    typed["AS"] = " Gloo "
    play(2, "sum", env={f"TUTTI_{name}": value for name, value in typed.items()})


@asan
@pytest.mark.parametrize(
    "typed, meant",
    [("TUTTI_TIMOUT", "TUTTI_TIMEOUT"), ("TUTTI_TRANSPORT", "TUTTI_TRANSPORTS"), ("TUTTI_debug", "TUTTI_DEBUG")],
)
def test_unknown_setting_draws_one_warning_with_the_nearest(run, scenarios, typed, meant):
    [warning] = run(scenarios, "no_leaks", env={typed: "1"}).stderr.splitlines()
    assert re.search(rf"\b{typed}\b.*\b{meant}\b", warning)


def test_log_stays_off_standard_output(job, scenarios):
    result = job(2, scenarios, "sum", env={"TUTTI_DEBUG": "trace"})
    assert result.stdout == ""
    assert result.stderr != ""


def test_log_file_that_cannot_be_written(job, scenarios, tmp_path):
    log = job(1, scenarios, "sum", env={"TUTTI_DEBUG": "trace", "TUTTI_DEBUG_FILE": tmp_path / "missing/log"}).stderr
    assert log.count(f"cannot write the log to {tmp_path}/missing/log: No such file or directory") == 1
    assert " kernels" in log


# ---- Hard places ----


def test_a_long_message_at_any_place_in_a_fifo(job, scenarios):
    job(2, scenarios, "long_at_any_place", env=SHM_ONLY | {"TUTTI_TIMEOUT": 20})


def test_offsets_past_4_gib(play):
    play(2, "far_offsets")


@pytest.mark.full
def test_neon_gives_the_same_bits_for_every_value(build, run):
    result = run(Path(__file__).parent / "unit/kernel_neon.sh", build / "tests/kernel_test", timeout=900, check=False)
    if result.returncode == 77:
        pytest.skip(result.stdout)
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.full
def test_buffers_past_4_gib(play):
    play(2, "huge_buffers", timeout=600)


# With shared memory as the only link, a job that could not use it would fail, and not just slow down.
SHM_ONLY = {"TUTTI_TRANSPORTS": "shm", "TUTTI_TIMEOUT": 30}


def test_tiny_dev_shm(run, unshare, build, properties):
    script = 'mount -t tmpfs -o size=64k tmpfs /dev/shm && "$@" && ls -A /dev/shm'
    launch = [build / "bin/tutti", "run", "-n", 3, *properties]
    assert run(*unshare("--mount"), "sh", "-c", script, "sh", *launch, env=SHM_ONLY).stdout == ""


@pytest.mark.parametrize("denied, allowed", [(2, 0), (1, 1), (1, 3)])
def test_process_vm_readv_denied(job, build, properties, denied, allowed):
    others = [":", "-n", allowed, *properties] if allowed else []
    job(denied, build / "tests/deny", "process_vm_readv", "--", *properties, *others, env=SHM_ONLY)


@pytest.mark.asan
@pytest.mark.parametrize("denied, single_copy, refusals", [(False, 1, 0), (True, 1, 2), (True, 0, 0)])
def test_long_exchanges_try_a_single_copy(job, build, denied, single_copy, refusals):
    perf = [build / "bin/tutti", "perf", "sendrecv", "-b", "1536K", "-e", "1536K", "-n", 70]
    env = SHM_ONLY | {"TUTTI_SINGLE_COPY": single_copy, "TUTTI_DEBUG": "info"}
    result = job(2, *[build / "tests/deny", "process_vm_readv", "--"] * denied, *perf, env=env)
    assert result.stderr.count("so its messages are copied twice: Operation not permitted") == refusals
    assert result.stderr.count("copied twice") == refusals


@pytest.mark.parametrize("apart, together", [(3, 0), (1, 2)])
def test_separate_pid_namespaces(job, unshare, properties, apart, together):
    others = [":", "-n", together, *properties] if together else []
    job(apart, *unshare("--pid", "--kill-child", "--mount-proc"), *properties, *others, env=SHM_ONLY)


@pytest.mark.parametrize("ranks", [96, pytest.param(256, marks=pytest.mark.full)])
def test_many_ranks(job, properties, ranks):
    """With the limit on descriptors that most accounts have."""
    job(ranks, "prlimit", "--nofile=1024", *properties, "--calls=20", "--max-bytes=65536", timeout=600)


@asan
@pytest.mark.parametrize("ranks", [2, 4])
@pytest.mark.parametrize("operation", ["barrier", "allreduce", "send", "recv"])
@pytest.mark.quick
def test_peer_exit_is_an_error_that_names_it(job, scenarios, ranks, operation):
    job(ranks, scenarios, "peer_exit", operation, timeout=20)


@pytest.mark.release
def test_waiting_takes_under_one_percent_of_a_core(start, unseen, scenarios):
    """Two ranks may spin where four may not, so try both."""
    for process in [start(*unseen, ranks, scenarios, "idle") for ranks in (2, 4)]:
        process.finish()


@pytest.mark.parametrize("transports", ["shm", "tcp"])
def test_blocking_call_does_other_work_before_it_sleeps(run, unseen, scenarios, transports):
    one_core = ["taskset", "--cpu-list", min(os.sched_getaffinity(0))]
    run(*one_core, *unseen, 2, scenarios, "busy_core", env={"TUTTI_TRANSPORTS": transports, "TUTTI_TIMEOUT": 20})


@pytest.fixture
def shared_kib(job, scenarios):
    def shared_kib(ranks, mib):
        return int(job(ranks, scenarios, "shared_memory", mib).stdout)

    return shared_kib


def test_shared_memory_does_not_grow_with_message_size(shared_kib):
    assert 0 < shared_kib(3, 256) <= 1.25 * shared_kib(3, 32)


def test_shared_memory_does_not_grow_with_the_square_of_the_ranks(shared_kib):
    assert 0 < shared_kib(48, 8) / 48 <= 1.5 * shared_kib(8, 8) / 8


def test_broadcast_that_has_arrived_outlives_its_root(job, build):
    job(2, build / "tests/preempted", env={"TUTTI_TRANSPORTS": "tcp", "TUTTI_TRACE": "none"})


# ---- Signals, forks and leftovers ----


@pytest.mark.parametrize("ranks", [2, 3])
@pytest.mark.release
def test_warmed_collectives_allocate_nothing(run, unseen, build, ranks):
    run(*unseen, ranks, build / "tests/allocations")


@asan
@pytest.mark.parametrize("name", ["signals_untouched", "forked_child", "no_leaks"])
@pytest.mark.release
def test_leaves_the_process_as_it_was(play, name):
    play(3, name)


@pytest.mark.parametrize("ranks", [2, 3])
def test_survives_interruptions(job, scenarios, ranks):
    job(ranks, scenarios, "interrupted")
