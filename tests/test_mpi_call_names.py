"""Errors, `tutti status` and traces name the MPI function that each rank has called, not those inside it."""

import json
import re

import pytest
from test_network import wait_until

pytestmark = pytest.mark.checked

ENGINE_NAMES = r"\b(barrier|broadcast|allreduce|allgather|sparse_\w+|send|recv|split|dup|subset)( #\d+| on | of )"
WAITING = ["MPI_File_close", "MPI_File_iwrite_all", "MPI_Win_fence", "MPI_Comm_split", "MPI_Comm_dup", "MPI_Finalize"]
WAITING += ["MPI_Neighbor_alltoallv", "MPI_Iallreduce", "MPI_Sendrecv", "MPI_Irecv", "MPI_Recv_init", "MPI_Probe"]


@pytest.fixture
def calls(build, start, tmp_path):
    """calls(*functions) starts a rank for each. They take turns in their ABIs, unless they open a file."""

    def calls(*functions, **env):
        libraries = ["mpi_abi"] * 3 if "File" in functions[0] else ["mpi_abi", "mpi", "openmpi"]
        programs = [[":", build / f"tests/calls_{library}", *functions] for library in libraries[: len(functions)]]
        words = [word for program in programs for word in program][1:]
        return start(build / "bin/tutti", "run", *words, env=env, cwd=tmp_path)

    return calls


def error_of(job, rank):
    wait_until(lambda: re.search(rf"^{rank}: .*\n", job.output(), re.M))
    error = re.search(rf"^{rank}: (.*)", job.output(), re.M)[1]
    assert not re.search(ENGINE_NAMES, error), error
    return error


@pytest.mark.parametrize("function", WAITING)
def test_stall_and_status_name_the_call(calls, build, run, function):
    job = calls(function, "pause", TUTTI_STALL=0.2)
    wait_until(lambda: re.search(rf"warning: {function}( #\d+)? on .* for rank 1 ", job.output(2)))
    family = job.family()
    jobs = json.loads(run(build / "bin/tutti", "status", "--json", check=False).stdout)["jobs"]
    ranks = [rank for each in jobs for rank in each["ranks"] if rank["pid"] in family]
    assert {re.match(r"\w+", rank["call"])[0] for rank in ranks if rank["state"] == "waiting"} == {function}
    assert all(rank["call"].startswith("MPI_") for rank in ranks if rank["call"]), ranks


@pytest.mark.asan
@pytest.mark.parametrize("transports", ["shm", "tcp"])
def test_mismatch_names_the_call_of_each_rank(calls, tmp_path, transports):
    """MPI_Finalize comes to a barrier too."""
    job = calls("MPI_Finalize", "MPI_Barrier", "MPI_Comm_split", TUTTI_TRANSPORTS=transports, TUTTI_TRACE="trace")
    error = error_of(job, 1)
    for rank, function in enumerate(["MPI_Finalize", "MPI_Barrier", "MPI_Comm_split"]):
        assert re.search(rf"rank {rank} \([^()]*\) called {function}[,;]", error), error
    wait_until((tmp_path / "trace").exists)
    events = json.loads((tmp_path / "trace").read_text())["traceEvents"]
    names = {event["name"] for event in events if "timed" in event["args"]}
    assert "MPI_Comm_split" in names and all(name.startswith("MPI_") for name in names), names


def test_mismatch_gives_only_the_programs_own_arguments(calls):
    error = error_of(calls("MPI_Comm_dup", "MPI_Bcast"), 0)
    assert re.search(r"called MPI_Comm_dup, rank 1 \(.*\) called MPI_Bcast \(8 uint8, root 1\)", error), error


def test_early_close_is_named(calls):
    error = error_of(calls("MPI_File_close", "MPI_File_write_at_all"), 1)
    assert re.search(r"rank 0 \(.*\) called MPI_File_close, rank 1 \(.*\) called MPI_File_write_at_all;", error), error


def test_timeout_names_the_last_call_of_the_late_rank(calls):
    error = error_of(calls("MPI_Win_fence", "pause", TUTTI_TIMEOUT=2), 0)
    assert re.search(r'MPI_Win_fence #\d+ on "window".*its last collective there was MPI_Win_create #', error), error


def test_cycle_names_the_calls_of_other_hosts(calls):
    job = calls("MPI_Irecv", "MPI_Sendrecv", "MPI_Recv_init", TUTTI_TRANSPORTS="tcp")
    wait_until(lambda: ": a cycle" in job.output(2))
    assert set(re.findall(r"waits in (\w+) on", job.output(2))) == {"MPI_Irecv", "MPI_Sendrecv", "MPI_Recv_init"}
