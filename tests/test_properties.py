"""Every operation, type and operator against a plain reference; see engine/properties/.

A failure prints its seed and round. Its command, with --from=ROUND added, gets there sooner.
"""

import os

import pytest

pytestmark = pytest.mark.checked

EVERY_COMBINATION = 17 * 14 * 14  # operations, types, operators
KIB, MIB = 1 << 10, 1 << 20


def rank_counts(**marked):
    """1 to 9, where `marked` gives the counts that get each marker."""
    marks = {ranks: [getattr(pytest.mark, name) for name in marked if ranks in marked[name]] for ranks in range(1, 10)}
    return pytest.mark.parametrize("ranks", [pytest.param(ranks, marks=marks[ranks]) for ranks in marks])


@pytest.fixture
def check(job, run, properties, full):
    """Runs the property test, as a job unless `ranks` is None. A hang fails with the library's account of it."""

    def check(ranks, calls, *options, env=None):
        command = [*properties, f"--calls={calls * 2 if full else calls}", *options]
        limits = {"env": {"TUTTI_TIMEOUT": 30} | (env or {}), "timeout": 1200 if full else 120}
        result = job(ranks, *command, **limits) if ranks else run(*command, **limits)
        assert result.stderr == ""
        assert result.stdout == "" or "--any-order" in options
        return result.stdout

    return check


@rank_counts(asan=[3], quick=[3])
def test_every_combination(check, ranks):
    check(ranks, EVERY_COMBINATION, f"--max-bytes={16 * KIB}")


@rank_counts(asan=[1, 2, 5], quick=[2])
def test_every_size(check, ranks):
    check(ranks, 3000 // (ranks + 1), f"--max-bytes={4 * MIB}")


@pytest.mark.parametrize("ranks", [2, 3])
def test_sizes_past_the_cache(check, ranks):
    check(ranks, 200, f"--max-bytes={64 * MIB}")


@pytest.mark.quick
@pytest.mark.parametrize("per_host", [1, 2])
def test_over_tcp(job, properties, per_host):
    """TUTTI_HOSTID makes the hosts here, so unlike test_algorithms.py this needs no namespaces."""
    on_its_host = ["sh", "-c", f'TUTTI_HOSTID=$((RANK / {per_host})) exec "$@"', "sh"]
    command = [*on_its_host, *properties, "--calls=400", f"--max-bytes={MIB}", "--any-order"]
    result = job(per_host + 2, *command, env={"TUTTI_TIMEOUT": 30, "TUTTI_SOCKET_IFNAME": "lo", "TUTTI_DEBUG": "info"})
    assert "algorithm" in result.stderr  # which only a collective across hosts logs


def on_synthetic(topology):
    return ["env", f"HWLOC_SYNTHETIC={topology}", "TUTTI_DEBUG=info"]


@pytest.mark.asan
@pytest.mark.parametrize("buffers", [[], ["--shared"]], ids=["own", "shared"])
@pytest.mark.parametrize("groups", [(2, 2), (1, 3), (2, 1, 2)], ids=str)
def test_numa_nodes(job, properties, full, groups, buffers):
    cpus = sorted(os.sched_getaffinity(0))[:2]
    if len(cpus) < 2:
        pytest.skip("two NUMA nodes need two processors")
    rank = [*on_synthetic(f"numa:2 core:1 pu:1(indexes={cpus[0]},{cpus[1]})"), "HWLOC_THISSYSTEM=1", *properties]
    rank += [*buffers, f"--calls={600 if full else 150}", f"--max-bytes={2 * MIB}"]
    programs = [
        word for i, size in enumerate(groups) for word in [":", "-n", size, "taskset", "-c", cpus[i % 2], *rank]
    ]
    result = job(groups[0], "--bind", "none", *programs[3:], timeout=300)
    assert f"the {sum(groups)} ranks of this host have {len(groups)} NUMA leaders" in result.stderr


@pytest.mark.parametrize("ranks, sections", [(33, 3), pytest.param(128, 8, marks=pytest.mark.full)])
def test_many_cores(job, properties, ranks, sections):
    rank = [*on_synthetic("core:128 pu:1"), *properties, "--calls=150", f"--max-bytes={2 * KIB}"]
    assert f"1 NUMA leaders and {sections} sections" in job(ranks, *rank, timeout=300).stderr


@pytest.mark.asan
@pytest.mark.tsan
@pytest.mark.parametrize("ranks", [2, 5])
def test_ranks_as_threads(check, ranks):
    check(None, 1500 // ranks, f"--threads={ranks}", f"--max-bytes={MIB}")


@pytest.mark.asan
@pytest.mark.tsan
@pytest.mark.parametrize("ranks", [2, 7])
def test_ranks_in_one_thread(check, ranks):
    check(None, 1000 // ranks, f"--one-thread={ranks}", f"--max-bytes={MIB}")


@rank_counts(asan=[3], quick=[2])
def test_shared_buffers(check, ranks):
    check(ranks, 1000 // (ranks + 1), "--shared", f"--max-bytes={MIB}")


@pytest.mark.tsan
@pytest.mark.parametrize("how", ["--threads=3", "--one-thread=2"])
def test_shared_buffers_in_one_process(check, how):
    check(None, 200, how, "--shared", f"--max-bytes={MIB}")


def test_plain_kernels(check):
    check(3, EVERY_COMBINATION, f"--max-bytes={4 * KIB}", env={"TUTTI_KERNELS": "plain"})


def test_same_job_gets_same_bits(check):
    digests = {check(5, 1000, "--any-order", f"--max-bytes={256 * KIB}") for _ in range(2)}
    assert len(digests) == 1
    assert int(digests.pop(), 16)
