"""Whole jobs on simulated hosts, with faults that a seed picks. See "The simulator" in docs/testing.md."""

import json
import math
import os

import pytest

SEEDS_APART = 1_000_000  # so that two of pytest's seeds share none of the simulator's


@pytest.fixture
def simulator(build):
    """The program. A release build has none, so its tests take the checked preset's."""
    own = build / "tests/simulator"
    return own if own.exists() else build.with_name("build-checked") / "tests/simulator"


@pytest.fixture
def simulate(run, simulator, seed):
    """simulate(seeds) runs that many, and fails with the end of the history of the first that violates a check."""

    def simulate(seeds, timeout):
        jobs = len(os.sched_getaffinity(0))
        result = run(simulator, f"--seeds={seeds}", f"--jobs={jobs}", seed * SEEDS_APART, timeout=timeout)
        assert result.stdout == f"0 of {seeds} seeds failed\n"

    return simulate


@pytest.mark.checked
@pytest.mark.quick
@pytest.mark.asan
def test_a_few_seeds(simulate):
    simulate(300, timeout=300)


@pytest.mark.checked
def test_a_sample_of_seeds(simulate):
    simulate(5000, timeout=600)


@pytest.mark.full
def test_many_seeds(simulate):
    simulate(100_000, timeout=7200)


@pytest.mark.checked
@pytest.mark.quick
def test_a_seed_repeats_exactly(run, simulator, seed):
    def histories(first, seeds):
        command = [simulator, "--verbose", "--keep-going", f"--seeds={seeds}", seed * SEEDS_APART + first]
        return run(*command, check=False).stdout.splitlines()[:-1]

    together = histories(0, 40)
    assert together == histories(0, 15) + histories(15, 25)
    assert len({line.split()[-1] for line in together if "with the digest" in line}) > 1


@pytest.mark.checked
@pytest.mark.parametrize("ranks", [64, 256, 1024, pytest.param(16384, marks=pytest.mark.full)])
def test_a_large_job_costs_the_logarithm_of_its_ranks(run, simulator, ranks):
    """Each rank calls the bootstrap's root once as it joins. Nothing else may be linear."""
    lines = run(simulator, f"--scale={ranks}", timeout=7200).stdout.splitlines()
    steps = {step["step"]: step for step in map(json.loads, lines)}
    assert list(steps) == ["join", "init", "split", "allreduce", "query", "death", "shrink", "allreduce again"]
    log = math.log2(ranks)
    for name, step in steps.items():
        is_linear = name == "join"
        assert max(step["connections"]) <= 5 * log, step
        assert step["rounds"] <= 15 * log or is_linear, step
        assert max(step["messages"]) <= (3 * ranks if is_linear else 20 * log), step


@pytest.mark.checked
@pytest.mark.parametrize("arguments", ["--scale=3", "--per-host=0", "--jobs=0", "--seeds=many", "--fast", "1 2"])
def test_a_bad_command_line_gets_the_usage(run, simulator, arguments):
    result = run(simulator, *arguments.split(), check=False)
    assert result.returncode == 2
    assert "Usage: simulator" in result.stderr
