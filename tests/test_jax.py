"""The real JAX, on Tutti and on Gloo. It may ask a cloud's metadata server, so it runs in a bed, with no way out."""

import json
import re
import shlex
from pathlib import Path

import pytest
from beds import Bed
from prebuilt import CACHE, from_debian
from test_trampoline import JAX_ON_MPI, LIBRARY

pytestmark = pytest.mark.full

PATIENCE = 240
STEPS, GRADIENT_VALUES = 20, 256 * 512  # of the program's training, and of its first layer


@pytest.fixture
def program():
    python = CACHE / "jax/bin/python"
    if not python.exists():
        pytest.skip("needs JAX, which ./setup.sh test --full installs")
    return [python, Path(__file__).parent / "trampoline/program.py"]


@pytest.fixture
def bed():
    with Bed(2) as bed:
        yield bed


@pytest.fixture
def launch(build, bed, run):
    """launch(ranks, *command, env={}, **run_options) is `job` on the first host, with JAX's MPI collectives."""

    def launch(ranks, *command, env=None, **options):
        tutti = [*bed.on(0), build / "bin/tutti", "run", "-n", ranks]
        return run(*tutti, *command, env=JAX_ON_MPI | (env or {}), timeout=PATIENCE, **options)

    return launch


def results_of(output):
    """Gloo prints lines of its own."""
    return json.loads(next(line for line in output.splitlines() if line.startswith("{")))


@pytest.fixture
def check(launch, program):
    """check(ranks, output) compares with Gloo."""

    def check(ranks, output):
        gloo = launch(ranks, "env", "JAX_CPU_COLLECTIVES_IMPLEMENTATION=gloo", *program, "compute")
        ours, theirs = results_of(output), results_of(gloo.stdout)
        assert ours["collectives"] == theirs["collectives"]
        assert ours["losses"] == pytest.approx(theirs["losses"], rel=0 if ranks == 2 else 1e-5, abs=0)
        assert ours["losses"][-1] < ours["losses"][0] / 2

    return check


@pytest.mark.parametrize("ranks", [2, 4])
def test_one_setting_gives_gloos_results_and_tutti_carries_them(build, launch, program, check, tmp_path, ranks):
    trace = shlex.join([str(build / "bin/tutti"), "status", "--trace", str(tmp_path / "trace.json")])
    check(ranks, launch(ranks, *program, "compute", f"--then={trace}").stdout)
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    calls = [(event["name"], event["args"].get("arguments")) for event in events]
    assert calls.count(("MPI_Allreduce", f"{GRADIENT_VALUES} float32, sum")) == STEPS * ranks
    assert {"MPI_Allgather", "MPI_Reduce_scatter", "MPI_Isend", "MPI_Irecv"} <= {name for name, _ in calls}


def test_under_tuttis_mpirun_with_numbers_that_are_not_the_ranks(build, bed, run, program, check):
    mpirun = [*bed.on(0), build / "lib/tutti/mpi/bin/mpirun", "-n", 2]
    check(2, run(*mpirun, *program, "compute", "--coordinator=host0:1234", env=JAX_ON_MPI, timeout=PATIENCE).stdout)


def test_under_open_mpis_launcher(build, bed, run, program, check):
    mpirun = [*bed.on(0), from_debian("mpirun.openmpi"), "--allow-run-as-root", "--oversubscribe", "-n", 2]
    as_mpi = [build / "bin/tutti", "run", "--as", "mpi"]
    check(2, run(*mpirun, *as_mpi, *program, "compute", env=JAX_ON_MPI, timeout=PATIENCE).stdout)


def test_two_hosts_with_only_variables(build, bed, start, program, check):
    env = JAX_ON_MPI | {"MPITRAMPOLINE_LIB": build / LIBRARY, "TUTTI_SECRET": "shared"}
    ranks = bed.start_ranks(start, *program, "compute", "--coordinator=host1:1234", env=env)
    check(2, "".join(rank.finish(PATIENCE).stdout for rank in ranks))


def test_collectives_in_the_background_whose_results_nobody_reads(launch, program):
    launch(2, *program, "background")


def test_two_devices_in_a_process_are_refused(launch, program):
    result = launch(2, *program, "compute", env={"JAX_NUM_CPU_DEVICES": 2}, check=False)
    assert result.returncode and not result.stdout
    assert "need exactly one device in each process" in result.stderr


@pytest.mark.parametrize(
    ("fault", "env", "words"),
    [
        ("killed", {}, r"rank 0: MPI_Allreduce: .* rank 1 \(host host0, pid \d+\) exited"),
        ("raises", {"TUTTI_TIMEOUT": 10}, r"rank 0: MPI_Allreduce: .* rank 1 \(host host0, .* has not made the call"),
        ("absent", {"TUTTI_TIMEOUT": 10}, r"MPI_Init_thread: .*rank 1 of 2 never came"),
    ],
)
def test_a_rank_that_fails_is_named(launch, program, fault, env, words):
    result = launch(2, *program, fault, env=env | {"TUTTI_TRACE": "none"}, check=False)
    assert result.returncode
    assert re.search(words, result.stderr), result.stderr
