"""A rank that is stopped after it has joined a bootstrap is named, and the init goes on when it does."""

import re
import signal
import time

import pytest
from beds import Bed
from test_watch import stop, until

pytestmark = [pytest.mark.checked, pytest.mark.asan]


class Init:
    """Its ranks join in the order of their numbers, so rank 0 is the parent of ranks 4 to 7, and rank 1 of the next."""

    def __init__(self, build, start, bed, size, **settings):
        self.build, self.start, self.bed, self.size, self.settings = build, start, bed, size, settings
        self.ranks = []

    def status(self):
        return self.start(*self.bed.on(0), self.build / "bin/tutti", "status").finish(check=False).stdout

    def await_status(self, pattern):
        until(lambda: re.search(pattern, self.status()), self.status)

    def join(self, host=0, **settings):
        env = self.bed.variables(len(self.ranks), self.size) | self.settings | settings
        self.ranks.append(self.start(*self.bed.on(host), self.build / "tests/member", "sum", env=env))

    def join_in_order(self, count, **settings):
        for _ in range(count):
            self.join(**settings)
            self.await_status(rf"ranks? {len(self.ranks)}\S* of {self.size} never came")

    def silent(self, rank):
        return rf"rank {rank} \(host \S+, pid {self.ranks[rank].pid}\) does not answer"

    def finish(self):
        assert all("right" in rank.finish().stdout for rank in self.ranks)


def test_the_root_is_named_in_place_of_its_last_list(build, start):
    with Bed(1) as bed:
        init = Init(build, start, bed, 6)
        init.join_in_order(5)
        stop(init.ranks[0].pid)
        init.await_status(init.silent(0))
        init.ranks[0].send_signal(signal.SIGCONT)
        init.await_status("rank 5 of 6 never came")
        init.join()
        init.finish()


def test_a_parent_is_named_by_its_child(build, start):
    with Bed(1) as bed:
        init = Init(build, start, bed, 10)
        init.join_in_order(8)
        init.join_in_order(1, TUTTI_TIMEOUT=20)  # the stop must come 4 s before that, on a busy machine too
        stop(init.ranks[1].pid)
        error = init.ranks[8].finish(check=False).stderr
        assert re.search(f"init: after 20 s, {init.silent(1)}", error), error


def test_a_rank_is_named_that_has_yet_to_open_its_port(build, start):
    with Bed(1) as bed:
        init = Init(build, start, bed, 3, TUTTI_TRANSPORTS="tcp")
        init.join_in_order(2)
        stop(init.ranks[1].pid)
        init.join()
        init.await_status(f"all ranks came, but {init.silent(1)}")
        init.ranks[1].send_signal(signal.SIGCONT)
        init.finish()


def test_a_rank_is_named_below_a_child_that_it_never_admitted(build, start):
    """The ninth rank to join gets rank 1 as its parent, and is itself the parent of rank 36."""
    with Bed(1) as bed:
        init = Init(build, start, bed, 38)
        init.join_in_order(2)
        stop(init.ranks[1].pid)
        for _ in range(33):
            init.join()
        init.join_in_order(1)
        init.join(TUTTI_TIMEOUT=8)
        error = init.ranks[36].finish(check=False).stderr
        assert re.search(f"init: after 8 s, {init.silent(1)}", error), error


@pytest.mark.full
def test_heartbeats_leave_a_stopped_rank_room_for_the_cause(build, start):
    """Those of 45 s would fill a Unix socket."""
    with Bed(1) as bed:
        init = Init(build, start, bed, 7)
        init.join_in_order(5)
        init.join_in_order(1, TUTTI_TIMEOUT=45)
        stop(init.ranks[4].pid)
        init.ranks[0].finish(check=False, timeout=120)
        init.ranks[4].send_signal(signal.SIGCONT)
        error = init.ranks[4].finish(check=False).stderr
        assert "init: after 45 s, " in error, error


@pytest.fixture
def long_stop(build, start):
    """Rank 1 of 3 has long been stopped, on a host of its own. A small TCP buffer there stands for a longer time."""
    with Bed(2) as bed:
        bed.shell(1, "echo 4096 32768 32768 > /proc/sys/net/ipv4/tcp_rmem")
        init = Init(build, start, bed, 3)
        init.join_in_order(1)
        init.join_in_order(1, host=1, TUTTI_TIMEOUT=20)
        stop(init.ranks[1].pid)
        time.sleep(30)
        yield init


@pytest.mark.full
def test_a_host_is_missed_in_time_after_a_long_stop(long_stop):
    """It would not be, had heartbeats closed its window."""
    long_stop.bed.cut(1)
    error = long_stop.ranks[0].finish(check=False, timeout=30).stderr
    assert "init: rank 1 (host host1" in error, error


@pytest.mark.full
def test_heartbeats_resume_after_a_long_stop(long_stop):
    long_stop.ranks[1].send_signal(signal.SIGCONT)
    error = long_stop.ranks[1].finish(check=False).stderr
    assert "init: after 20 s, rank 2 of 3 never came" in error, error
