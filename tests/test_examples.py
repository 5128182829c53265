"""The examples, and the benchmark that compares Tutti with MPI libraries."""

import pytest


@pytest.mark.parametrize("ranks", [1, 3])
def test_pi(build, job, ranks):
    lines = job(ranks, build / "examples/pi").stdout.splitlines()
    assert sorted(lines) == [f"rank {rank} of {ranks}: pi is about 3.141592654" for rank in range(ranks)]


def test_pi_needs_no_launcher(build, run):
    assert run(build / "examples/pi").stdout == "rank 0 of 1: pi is about 3.141592654\n"


def test_overlap(build, run):
    lines = run(build / "examples/overlap").stdout.splitlines()
    assert lines == [f"layer {layer}:" + f" {10 * layer + 1.5}" * 4 for layer in range(3)]


@pytest.mark.parametrize("ranks", [2, 3])
def test_the_benchmark_passes_its_own_checks(build, job, ranks):
    operations = ["allreduce", "inplace", "reduce", "bcast", "allgather", "reduce_scatter", "alltoall", "sendrecv"]
    output = job(ranks, build / "bench/collectives", ",".join([*operations, "barrier"]), "8,300000").stdout
    expected = [[operation, size] for operation in operations for size in ("8", "300000")] + [["barrier", "8"]]
    assert [line.split()[:2] for line in output.splitlines()] == expected
