"""What a rank holds as its host gets more ranks, and ranks of a large host that have no link; see docs/scaling.md."""

import math
import os
import re

import pytest

pytestmark = pytest.mark.checked

LARGE = 12  # ranks, which are too many for a mesh
OWN_DESCRIPTORS = 12  # the standard three, and the engine's
WINDOW_KIB = 4096


@pytest.mark.parametrize("ranks", [16, 64, pytest.param(256, marks=pytest.mark.full)])
def test_a_rank_holds_only_what_its_neighbours_need(job, scenarios, tmp_path, ranks):
    output = job(ranks, scenarios, "footprint", tmp_path / "trace.json", timeout=600).stdout
    steps = {step: [int(count) for count in counts] for step, *counts in map(str.split, output.splitlines())}
    assert list(steps) == ["init", "dup", "split", "shrink", "query", "straggler", "allreduce"]
    neighbours = 3 * round(math.log(ranks, 4))  # of the root of a tree
    for step, (descriptors, files, kib) in steps.items():
        trees = 1 if step in ("init", "dup") else 2  # a half has one of its own
        peers = trees * neighbours + 3  # and any rank may ping or query a few
        assert descriptors <= OWN_DESCRIPTORS + peers, step
        assert files <= peers + 2, step  # its own arena and the host's
        assert kib <= (peers + 4 + ranks * (step == "allreduce")) * (WINDOW_KIB + 64), step
    assert (tmp_path / "trace.json").read_text().count('"rank ') >= ranks


@pytest.mark.release
@pytest.mark.parametrize("ranks", [8, LARGE])
def test_ranks_run_in_4_gb_of_address_space_each(job, properties, ranks):
    job(ranks, "prlimit", f"--as={4_000_000 * 1024}", *properties, "--calls=40", "--max-bytes=1000000", "--shared")


@pytest.mark.asan
@pytest.mark.parametrize("name", ["first_message_outlives_sender", "stranger_leaves", "map_stranger"])
def test_ranks_that_have_no_link(job, scenarios, name):
    job(LARGE, scenarios, name, env={"TUTTI_TIMEOUT": 30, "TUTTI_TRACE": "none"})


def test_a_map_names_a_stopped_rank_that_it_has_no_link_to(job, scenarios):
    result = job(LARGE, scenarios, "map_stopped_stranger", env={"TUTTI_STALL": 0.5, "TUTTI_TRACE": "none"})
    for text in result.stdout, result.stderr:  # the error, and the warning before it
        assert re.search(rf"map .*rank {LARGE - 1} .*is stopped", text), text


def test_ranks_that_await_the_arena_do_not_blame_its_relays(job, scenarios):
    """The relays start late, so their own timeouts come after those of the ranks behind them."""
    script = 'case $RANK in 0) exec timeout -s KILL 5 "$@";; 4|8) sleep 0.1;; esac; exec "$@"'
    command = "--keep-going", "sh", "-c", script, "sh", scenarios, "first_stops_in_init"
    causes = job(LARGE, *command, env={"TUTTI_TIMEOUT": 2}, check=False).stdout.splitlines()
    assert len(causes) == LARGE - 1
    assert all(re.search(r"rank 0 .* does not answer", cause) for cause in causes), causes


def test_ranks_whose_parent_in_the_bootstrap_is_stopped_are_not_called_missing(job, scenarios):
    """Rank 1 is the second to join, which makes it the parent of the last four."""
    script = """case $RANK in
        0) ;;
        1) sleep 0.4; (sleep 0.7; kill -STOP $$; sleep 4; kill -KILL $$) & ;;
        *) sleep 1.5;;
    esac; exec "$@" """
    command = "--keep-going", "sh", "-c", script, "sh", scenarios, "sum"
    log = job(LARGE, *command, env={"TUTTI_TIMEOUT": 3}, check=False).stderr
    assert re.search(r"init: after 3 s, .*rank 1 ", log), log
    assert not re.search(r"ranks [\d,-]+ of \d+ never came", log), log


@pytest.mark.asan
@pytest.mark.parametrize("operation", ["barrier", "allreduce", "send", "recv"])
def test_an_exit_is_named_by_every_rank(job, scenarios, operation):
    job(LARGE, scenarios, "peer_exit", operation, env={"TUTTI_TRACE": "none"})


@pytest.mark.asan
@pytest.mark.tsan
@pytest.mark.parametrize("ranks", [9, 20])
def test_ranks_that_share_a_cpu_share_results(job, scenarios, ranks):
    on_one_cpu = ["--bind", "none", "taskset", "-c", min(os.sched_getaffinity(0))]
    job(ranks, *on_one_cpu, scenarios, "shared_results", env={"TUTTI_TIMEOUT": 30, "TUTTI_TRACE": "none"})


@pytest.mark.asan
def test_a_large_host_leaves_nothing_behind(job, scenarios):
    job(LARGE, scenarios, "no_leaks")


@pytest.mark.tsan
@pytest.mark.asan
def test_collectives_in_the_arena_of_a_host(job, properties):
    job(9, *properties, "--calls=60", "--max-bytes=1000000", "--shared", timeout=300)
