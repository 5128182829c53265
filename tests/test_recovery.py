"""Going on after several faults at once, with real processes and real cuts. The simulator has the breadth."""

import concurrent.futures
import contextlib
import re
import time

import pytest
from beds import Bed
from conftest import Process
from test_watch import WHO, told, until

pytestmark = pytest.mark.checked

LOST = "a rank exited, left or cannot be reached"
REFUSED = "this rank is not among those that may go on"
each_shrink = pytest.mark.parametrize("how", [{}, {"BY_LIST": 1}], ids=["to_survivors", "by_list"])


@pytest.fixture
def play(build, start):
    def play(ranks, *scene, **env):
        command = [build / "bin/tutti", "run", "-n", ranks, "--bind=none", "--keep-going", build / "tests/recovery"]
        env |= {"TUTTI_TRACE": "none", "TUTTI_SOCKET_IFNAME": "lo"}
        result = start(*command, *scene, env=env).finish(check=False)
        assert "FAILED" not in result.stdout + result.stderr
        return told(result.stdout)

    return play


def ended_together(lines, ranks):
    """Whether just these ranks have ended, in one communicator."""
    endings = {rank: texts[-1] for rank, texts in lines.items() if texts[-1].startswith("ends")}
    return endings == dict.fromkeys(ranks, f"ends with {sum(1 << rank for rank in ranks):#x}")


@pytest.mark.asan
@each_shrink
@pytest.mark.parametrize(
    ("ranks", "per_host", "victims"), [(6, 3, [3, 5]), (12, 1, [4, 0, 8]), (20, 2, [0, 1, 2, 3, 16, 17])]
)
def test_news_gets_past_dead_relays(play, how, ranks, per_host, victims):
    lines = play(ranks, "deaths", *victims, RANKS_PER_HOST=per_host, **how)
    assert ended_together(lines, set(range(ranks)) - set(victims)), lines


@pytest.mark.tsan
@each_shrink
@pytest.mark.parametrize("per_host", [5, 1])
def test_a_shrink_outlives_its_root_beside_a_stopped_rank(play, how, per_host):
    lines = play(5, "root", 4, 0, RANKS_PER_HOST=per_host, **how)
    assert ended_together(lines, {1, 2, 3}), lines


@pytest.mark.parametrize("sender", [5, 2])
def test_a_rank_without_descriptors_blames_only_itself(play, sender):
    lines = play(8, "descriptors", sender, RANKS_PER_HOST=1)
    assert ended_together(lines, set(range(8)) - {5}), lines
    for rank, texts in lines.items():
        status = "system call failed" if rank == 5 else LOST
        assert re.match(rf"{status}: .*rank 5 {WHO} has hit a limit of its own", texts[0])


@pytest.mark.parametrize(("ranks", "arguments"), [(2, []), (2, ["unread"]), (7, [])])
def test_a_rank_that_only_polls_learns_of_a_death(play, ranks, arguments):
    lines = play(ranks, "idle", *arguments, RANKS_PER_HOST=2)
    assert set(lines) == set(range(ranks - 1))
    assert all(re.match(rf'{LOST}: "world": rank {ranks - 1} {WHO} exited', texts[0]) for texts in lines.values())


@pytest.mark.parametrize("ranks", [5, 8], ids=["quorum_first", "quorum_second"])
def test_groups_may_leave_each_other_out_unless_the_parent_has_failed(play, ranks):
    assert play(ranks, "rivals", RANKS_PER_HOST=2) == {rank: ["success: "] for rank in range(ranks)}
    lines = play(ranks, "rivals", "failed", RANKS_PER_HOST=2)
    assert [lines[rank][0].split(":")[0] for rank in range(ranks)] == ["success"] * 3 + [REFUSED] * (ranks - 3)


@pytest.mark.parametrize("per_host", [4, 1])
@pytest.mark.parametrize(
    ("ranks", "sleeper", "first", "then"),
    [
        (2, 0, "revoke", "by_list"),
        (4, 3, "revoke", "by_list"),
        (4, 0, "revoke", "to_survivors"),
        (4, 3, "destroy", "to_survivors"),
    ],
)
def test_a_stopped_rank_that_was_left_out_does_not_go_on(play, per_host, ranks, sleeper, first, then):
    lines = play(ranks, "wake", sleeper, first, then, RANKS_PER_HOST=per_host)
    assert ended_together(lines, set(range(ranks)) - {sleeper}), lines
    assert re.match(rf"{REFUSED}: .* has shrunk without rank {sleeper}", lines[sleeper][0])


@pytest.mark.asan
@pytest.mark.parametrize(("scene", "ranks"), [("impatient", 4), ("series", 10), ("many", 4)])
def test_calls_match_when_given_up_repeated_or_piled_up(play, seed, scene, ranks):
    assert play(ranks, scene, seed) == {rank: ["success: "] for rank in range(ranks)}


def test_a_minority_may_stay_when_the_rest_have_finished(play):
    assert ended_together(play(8, "behind", RANKS_PER_HOST=1), {5, 6, 7})


@pytest.mark.asan
@pytest.mark.tsan
@pytest.mark.quick
@pytest.mark.parametrize("per_host", [4, 1])
def test_a_communicator_that_tolerates_losses(play, per_host):
    assert play(4, "tolerate", RANKS_PER_HOST=per_host) == {rank: ["success: "] for rank in [0, 2, 3]}


def run_through_cut(build, folder, pairs, seconds=None, **env):
    """Cuts the links between those pairs of four hosts: for that long, or until every rank has had an error."""
    folder.mkdir()
    with Bed(4) as bed, contextlib.ExitStack() as stack:

        def start(*command, **options):
            return stack.enter_context(contextlib.closing(Process(command, **options)))

        def lines():
            return told("".join(rank.output() for rank in ranks))

        def misdirect(wrongly):
            for host, other in [*pairs, *((b, a) for a, b in pairs)]:
                address = f"02:77:00:00:{0xFF * wrongly:02x}:{other:02x}"
                bed.shell(host, f"ip neighbor replace {bed.address(other)} lladdr {address} dev eth0")

        ranks = bed.start_ranks(
            start, build / "tests/recovery", "steady", folder / "stop", env={"TMPDIR": folder} | env
        )
        until(lambda: len(lines()) == 4)
        misdirect(True)
        if seconds:
            time.sleep(seconds)
            misdirect(False)
        else:
            until(lambda: all(len(texts) > 1 for texts in lines().values()), lines)
        if "REJOIN" in env:
            time.sleep(3)  # the others give up their links to the refused rank
            misdirect(False)
        (folder / "stop").touch()
        for rank in ranks:
            rank.finish()
        return lines()


def test_cuts_leave_one_group_and_evict_no_bystander(build, tmp_path):
    """They run side by side, since they mostly wait."""
    host_0, halves = [(0, 1), (0, 2), (0, 3)], [(0, 2), (0, 3), (1, 2), (1, 3)]
    cuts = {
        "healed": (host_0, {"seconds": 7}),
        "host": (host_0, {}),
        "rejoin": (host_0, {"REJOIN": 1}),
        "halves": (halves, {}),
        "halves by list": (halves, {"BY_LIST": 1}),
        "fenced": (halves, {"TUTTI_QUORUM": 0}),
        "link": ([(0, 1)], {}),
    }
    with concurrent.futures.ThreadPoolExecutor(len(cuts)) as pool:
        runs = {
            name: pool.submit(run_through_cut, build, tmp_path / name, pairs, **options)
            for name, (pairs, options) in cuts.items()
        }
    lines = {name: run.result() for name, run in runs.items()}

    assert lines["healed"] == {rank: ["ready", "ends with 0xf"] for rank in range(4)}
    assert ended_together(lines["host"], {1, 2, 3}), lines["host"]
    assert all(re.search(r"rank 0 \(host host0.* cannot be reached", lines["host"][rank][1]) for rank in (1, 2, 3))
    for name, refused in [("host", [0]), ("halves", [2, 3]), ("halves by list", [2, 3])]:
        assert ended_together(lines[name], set(range(4)) - set(refused)), lines[name]
        assert all(re.match(rf"{REFUSED}: .*TUTTI_QUORUM=0", lines[name][rank][-1]) for rank in refused), lines[name]
    assert [lines["fenced"][rank][-1] for rank in range(4)] == ["ends with 0x3"] * 2 + ["ends with 0xc"] * 2
    assert ended_together(lines["rejoin"], range(4)), lines["rejoin"]
    assert ended_together(lines["link"], {0, 2, 3}), lines["link"]
    assert re.search(r"rank 1 \(host host1.* from host host0, .* one end of that link", lines["link"][2][1])
