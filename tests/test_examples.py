"""The examples, and the benchmark that compares Tutti with MPI libraries."""

import json
import sys
from pathlib import Path

import pytest

COMPARE = Path(__file__).parents[1] / "bench/compare"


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
    operations += ["memcpy"]
    output = job(ranks, build / "bench/collectives", ",".join([*operations, "barrier"]), "8,300000").stdout
    expected = [[operation, size] for operation in operations for size in ("8", "300000")] + [["barrier", "8"]]
    assert [line.split()[:2] for line in output.splitlines()] == expected


def test_the_benchmark_of_patterns_passes_its_own_checks(build, job):
    names = "stream,anysource,reversed,waitany,persistent,iprobe,column,indexed,newtype,newcomm,put,fetch_add"
    output = job(2, build / "bench/patterns", names, "1,700").stdout
    expected = [[name, count] for name in names.split(",") for count in ("1", "700")]
    assert [line.split()[:2] for line in output.splitlines()] == expected


def test_a_kept_comparison_is_shown_again(run, tmp_path):
    def cell(op, *placed):
        return {"op": op, "bytes": 1000000, "rounds": [1, *placed], "placed": placed}

    times = {
        "peer": [cell("allreduce", 800, 900), cell("bcast", 200)],
        "tutti": [cell("allreduce", 300, 200), cell("bcast", 200)],
        "memcpy": [cell("memcpy", 100, 150)],
    }
    kept = json.dumps({"scene": "shm", "ranks": 4, "placement": "here", "microseconds": times})
    (tmp_path / "kept").write_text(kept)
    command = [sys.executable, COMPARE, "--load", tmp_path / "kept"]
    output = " ".join(run(*command, "--json", tmp_path / "again").stdout.split())
    assert "allreduce 1000000 12% 50% 4000000 100.00 40.0 bcast 1000000 25% 25% 2000000 50.00 40.0" in output
    assert "allreduce 1000000 800.00 200.00 4.00x bcast 1000000 200.00 200.00 1.00x shm: 2.00x" in output
    assert json.loads((tmp_path / "again").read_text()) == json.loads(kept)
    assert run(*command, "--mean", 2.1, check=False).returncode == 1
    (tmp_path / "kept").write_text("[]")
    assert "is not a file that --json wrote" in run(*command, check=False).stderr


def test_the_scaling_benchmark_measures_and_forecasts(build, run):
    options = ["--tutti", build, "--ranks", 3, "--rounds", 1, "--parts", "growth", "forecast"]
    lines = run(sys.executable, COMPARE.with_name("scaling"), *options).stdout.splitlines()
    (growth,) = [line.strip("| ").replace(",", "").split(" | ") for line in lines if line.startswith("| 3 |")]
    assert [float(cell) > 0 for cell in growth] == [True] * 8
    assert lines[-1].startswith("| 16,384 | 2,048 |")
