"""A job ends on an abort, and when a rank will never join; and not for a rank's child. test_launchers.py has the same
under other launchers."""

import re
import sys

import pytest

pytestmark = pytest.mark.checked


def worlds(result):
    return sorted((int(size), int(rank)) for rank, size in re.findall(r"rank (\d+) of (\d+)", result.stdout))


def assert_children_ran_alone(result, children=6):
    assert worlds(result) == [(1, 0)] * (children - 2) + [(4, rank) for rank in range(4)]
    assert (result.stdout + result.stderr).count("ends was started by a rank, so it is a job of its own") == children


@pytest.mark.parametrize(
    ("options", "code", "status"),
    [
        ("", 0, 0),
        ("--keep-going", 256, 1),
        ("--respawn", -3, 253),
        ("--with-ft=ulfm", 0, 0),
        ("--with-ft=ulfm", 7, 7),
    ],
)
def test_abort_ends_ranks_that_compute_and_their_scripts(job, ends, options, code, status):
    result = job(3, *options.split(), "sh", "-c", f'"$0" abort {code}; exec sleep 600', ends, check=False)
    assert (result.returncode, result.stdout) == (status, "before\n")
    assert result.stderr.endswith(f"rank 2 aborted the job with status {status}\n")


@pytest.mark.asan
def test_abort_ends_ranks_that_no_launcher_watches(ends, start, tmp_path):
    """Their communicator has failed before, so the abort is not its first cause."""
    env = {"WORLD_SIZE": 6, "LOCAL_WORLD_SIZE": 6, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": 29500}
    env["TUTTI_SECRET"] = tmp_path  # which keeps it apart from other jobs
    ranks = [start(ends, "late", 9, env=env | {"RANK": rank}) for rank in range(6)]
    results = [rank.finish(check=False) for rank in ranks]
    assert [result.returncode for result in results] == [9] * 6
    assert all("ends, since rank 5 has aborted the job" in result.stderr for result in results[:5])


def test_ranks_that_fail_for_a_death_are_started_again(job, ends):
    assert worlds(job(2, "--respawn", ends, "die-once")) == [(2, 0), (2, 1)]


@pytest.mark.parametrize(("absent", "options", "status"), [(0, "", 0), (2, "", 0), (1, "--keep-going", 3)])
def test_rank_that_exits_before_init_ends_the_job(job, ends, absent, options, status):
    script = f'[ $RANK != {absent} ] || exit {status}; exec "$0"'
    result = job(3, *options.split(), "sh", "-c", script, ends, check=False)
    assert result.returncode != 0
    assert re.search(rf"init: .*rank {absent} on host \S+ has exited, and so will never join", result.stderr)


def test_late_rank_is_waited_for_in_each_program_of_a_script(job, ends):
    result = job(2, "sh", "-c", '"$0"; [ $RANK = 0 ] || sleep 2.5; "$0"', ends)
    assert (worlds(result), result.stderr) == ([(2, 0), (2, 0), (2, 1), (2, 1)], "")


@pytest.mark.parametrize("wrapper", ["./torchrun_wrapper.sh", f"{sys.executable} wrapper.py --launcher torchrun"])
def test_wrapper_that_mentions_a_launcher_is_not_taken_for_it(job, ends, tmp_path, wrapper):
    (tmp_path / "torchrun_wrapper.sh").write_text('#!/bin/sh\n[ $RANK = 0 ] || sleep 2.5; "$1"; exit\n')
    (tmp_path / "torchrun_wrapper.sh").chmod(0o755)
    (tmp_path / "wrapper.py").write_text(
        "import subprocess, sys\nsubprocess.run(['sh', 'torchrun_wrapper.sh', sys.argv[-1]])"
    )
    result = job(2, *wrapper.split(), ends, cwd=tmp_path)
    assert (worlds(result), result.stderr) == ([(2, 0), (2, 1)], "")


@pytest.mark.asan
def test_children_of_a_rank_are_jobs_of_their_own(job, ends):
    assert_children_ran_alone(job(4, ends, "children"))


def test_orphan_of_a_rank_is_a_job_of_its_own(job, build, ends, tmp_path):
    """The shell's background process is no descendant of the rank, as one that a rank has left behind is not."""
    script = '"$0" say=in await=go$RANK >log$RANK & until [ -s log$RANK ]; do sleep 0.1; done; "$1"; >go$RANK; wait'
    assert worlds(job(2, "sh", "-c", script, build / "tests/member", ends, cwd=tmp_path)) == [(1, 0)] * 2


def test_job_that_a_rank_starts_ends_alone(job, build, ends):
    script = '[ $RANK = 0 ] || { "$0" run -n 2 "$1" abort 5; echo "inner $?"; }; exec "$1"'
    result = job(2, "sh", "-c", script, build / "bin/tutti", ends)
    assert "inner 5" in result.stdout
    assert worlds(result) == [(2, 0), (2, 1)]
