"""Errors that name the culprit, reports of stalls, recovery, and the commands status and top."""

import json
import os
import pty
import re
import select
import signal
import socket
import struct
import tempfile
import termios
import time
from pathlib import Path

import pytest
from beds import Bed

pytestmark = pytest.mark.checked

WHO = r"\(host \S+, pid \d+\)"
HOSTILE = 'a"b\\\x1b[2J\n<é>'
TAMED = 'a"b\\?[2J?<é>'
UNSURE_CYCLE = ": a cycle, unless another thread or a later call ends it"
each_link = pytest.mark.parametrize("links", ["shm,tcp", "tcp"])


def until(condition, what=""):
    deadline = time.monotonic() + 30
    while not (result := condition()):
        assert time.monotonic() < deadline, what() if callable(what) else what
        time.sleep(0.02)
    return result


def told(output):
    """What each rank has printed."""
    lines = {}
    for rank, text in re.findall(r"^(\d+): (.*)", output, re.M):
        lines.setdefault(int(rank), []).append(text)
    return lines


def places(*ranks):
    """What follows a cause: a line of symptoms.c for each of those ranks, which may be patterns."""
    where = r"( \(global rank \d+\))? (is in|made the call in) [^;]*\(symptoms.c:\d+\)"
    return "".join(f"; rank {rank}{where}" for rank in ranks)


def who(job, rank, global_rank):
    return rf"rank {rank} \(global rank {global_rank}, host \S+, pid {job.pids[global_rank]}\)"


def stall_reports(output):
    return re.findall(r"warning: (.* waited .*)", output)


def stop(pid):
    os.kill(pid, signal.SIGSTOP)
    until(lambda: all(") T " in (task / "stat").read_text() for task in Path(f"/proc/{pid}/task").iterdir()))


@pytest.fixture
def tutti(build, run):
    return lambda *words, **options: run(build / "bin/tutti", *words, **options)


@pytest.fixture
def play(build, start, tmp_path):
    """play(ranks, scene, ...) starts engine/symptoms.c, and gives the job once all ranks are up, with their `pids`."""

    def play(ranks, *scene, **settings):
        env = {"TMPDIR": tmp_path} | {f"TUTTI_{name.upper()}": value for name, value in settings.items()}
        job = start(build / "bin/tutti", "run", "-n", ranks, "--keep-going", build / "tests/symptoms", *scene, env=env)
        until(lambda: job.output().count("ready") == ranks, lambda: job.output(2))
        job.pids = {int(rank): int(pid) for rank, pid in re.findall(r"ready (\d+) (\d+)", job.output())}
        return job

    return play


@pytest.fixture
def status(tutti):
    """status(pid, health) waits for that process's job to be in that state, and returns it."""

    def status(pid, health, prefix=None):
        jobs = []

        def ask():
            jobs[:] = json.loads((prefix or tutti)("status", "--json", pid).stdout)["jobs"]
            return jobs[0]["health"] == health

        until(ask, lambda: jobs)
        assert len(jobs) == 1
        return jobs[0]

    return status


# ---- Mismatches ----


@pytest.mark.asan
@each_link
@pytest.mark.parametrize(
    ("what", "call", "odd", "usual"),
    [
        ("count", "allreduce", "passed 1000 float32", "passed 1024 float32"),
        ("algorithm", "allreduce", "passed 1048576 float32", "passed 1024 float32"),
        ("type", "allreduce", "passed 1024 int32", "passed 1024 float32"),
        ("operator", "allreduce", "passed max", "passed sum"),
        ("operation", "allreduce", "called barrier", r"called allreduce \(1024 float32, sum\)"),
        ("root", "broadcast", "passed root 1", "passed root 0"),
    ],
)
def test_a_mismatch_names_the_odd_rank_and_both_calls(play, links, what, call, odd, usual):
    job = play(8, "differ", what, transports=links)
    lines = told(job.finish().stdout)
    wanted = rf'{call} #412 on "world": rank 3 \(host \S+, pid {job.pids[3]}\) {odd}, ranks 0-2,4-7 {usual}'
    wanted += places(3, 0)
    for rank in range(8):
        assert re.fullmatch(wanted, lines[rank][1])
        assert lines[rank][0] == lines[rank][1] or (what == "root" and rank != 3)


@each_link
@pytest.mark.quick
def test_unlike_sizes_of_one_block(play, links):
    lines = told(play(4, "differ", "block", transports=links).finish().stdout)
    wanted = rf"alltoallv #412 .*: rank 2 {WHO} and rank 3 {WHO} .* rank 3 expects 2 float32"
    assert re.fullmatch(wanted + places(2, 3), lines[3][0])


@each_link
@pytest.mark.parametrize("afterward", ["leaves", "computes"])
def test_an_odd_rank_that_only_sends(play, links, afterward):
    job = play(4, "send", afterward, transports=links)
    error = until(lambda: told(job.output()))[0][0]
    assert re.match(rf'reduce #1 on "world": rank 3 {WHO} passed 3 float32, ranks 0-2 passed 4 float32', error)


# ---- Stalls ----


@each_link
@pytest.mark.parametrize("ranks", [4, 20])
def test_a_late_rank_is_reported_once_and_is_no_fault(play, links, ranks):
    job = play(ranks, "late", transports=links, stall=0.3)
    until(lambda: stall_reports(job.output(2)))
    time.sleep(2)
    os.kill(job.pids[ranks - 1], signal.SIGUSR1)
    result = job.finish()
    assert told(result.stdout) == {rank: ["success"] for rank in range(ranks)}
    [report] = stall_reports(result.stderr)
    late = rf"rank {ranks - 1} {WHO}"
    assert re.match(rf'allreduce #2 on "world": ranks? .* waited .* for {late}, which has not made the', report)


def test_a_chain_through_another_communicator_to_a_stopped_rank(play, status):
    job = play(4, "elsewhere")
    assert "which has not made the call" in status(job.pids[0], "stalled")["verdict"]
    os.kill(job.pids[2], signal.SIGSTOP)
    until(lambda: "stopped" in status(job.pids[0], "stalled")["verdict"])
    verdict = status(job.pids[0], "stalled")["verdict"]
    assert re.search(rf'barrier #1 on "pair".* for {who(job, 1, 2)}, which is stopped', verdict)


@each_link
def test_a_cycle_is_reported_once(play, links):
    job = play(4, "elsewhere", "cycle", transports=links)
    until(lambda: stall_reports(job.output(2)))
    time.sleep(1.5)
    [report] = stall_reports(job.output(2))
    assert report.endswith(": a cycle")
    assert 'barrier #1 on "pair"' in report
    assert 'allreduce #2 on "world"' in report
    assert not told(job.output())


@pytest.mark.parametrize("way_out", ["thread", "background", "any", "deadline"])
def test_waits_that_the_program_can_still_end_are_no_deadlock(play, status, way_out):
    job = play(3, "seeming", way_out)
    time.sleep(3)
    assert not status(job.pids[0], "stalled")["verdict"].endswith(": a cycle")
    for rank in range(3):  # rank 2 is last, since it lets the others end
        os.kill(job.pids[rank], signal.SIGUSR1)
    result = job.finish()
    assert told(result.stdout) == {0: ["success"], 1: ["success"]}
    assert not stall_reports(result.stderr)


@pytest.mark.parametrize("thread", ["idles", "listens"])
def test_a_deadlock_beside_other_threads_is_named_as_a_stall(play, thread):
    job = play(2, "threaded", thread, stall=2.5)
    assert until(lambda: [report for report in stall_reports(job.output(2)) if report.endswith(UNSURE_CYCLE)])


@pytest.mark.quick
def test_the_deadline_gives_the_chain(play):
    result = play(3, "receive", timeout=1).finish()
    for [error] in told(result.stdout).values():
        chain = r'recv on "world": rank \d has waited (.*which waits in recv){3} on "world": a cycle'
        assert re.fullmatch(chain + places(*[r"\d"] * 3), error)


def test_a_slow_disk_does_not_hide_the_chain(play):
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:  # only under /dev is a pipe written in place
        os.mkfifo(pipe := Path(folder, "trace"))
        job = play(3, "receive", timeout=1, trace=pipe)
        until(lambda: len(told(job.output())) == 3)
    assert all(": a cycle; rank " in error for [error] in told(job.output()).values())


def test_init_names_the_ranks_that_never_came(build, start, status):
    env = {"WORLD_SIZE": 4, "MASTER_ADDR": "host0", "MASTER_PORT": 29500, "TUTTI_STALL": 0.5}
    with Bed(1) as bed:
        ranks = [start(*bed.on(0), build / "tests/symptoms", "late", env=env | {"RANK": rank}) for rank in (0, 2)]
        until(lambda: "init: after 0.5 s, ranks 1,3 of 4 never came" in ranks[0].output(2))
        job = status(ranks[1].pid, "stalled", lambda *words: start(*bed.on(0), build / "bin/tutti", *words).finish())
        assert "ranks 1,3 of 4 never came" in job["verdict"]
        assert [(rank["rank"], rank["call"]) for rank in job["ranks"]] == [(0, "init"), (2, "init")]


@pytest.mark.asan
def test_a_rank_that_comes_just_after_a_death_in_init_is_told_of_it(build, start):
    with Bed(3) as bed:

        def join(rank):
            env = bed.variables(rank, 3) | {"TUTTI_TIMEOUT": 20}
            return start(*bed.on(rank), build / "tests/member", env=env)

        root, victim = join(0), join(2)
        status = [*bed.on(0), build / "bin/tutti", "status"]
        until(lambda: "rank 1 of 3 never came" in start(*status, root.pid).finish(check=False).stdout)
        root.send_signal(signal.SIGSTOP)  # so that it finds the death and the late rank's connection together
        victim.kill()
        victim.wait()
        late = join(1)
        until(lambda: bed.shell(1, "ss -Htn state established"))
        root.send_signal(signal.SIGCONT)
        for survivor in root, late:
            assert f"init: rank 2 (host host2, pid {victim.pid}) exited" in survivor.finish(check=False).stderr


@pytest.mark.asan
@pytest.mark.parametrize(
    ("memory", "wanted"),
    [
        ("remembers", rf', rank 0 {WHO} of "world", has exited, .*; before that, rank 2 {WHO} exited'),
        ("forgets", " has exited, .*; if init had failed before this rank came, the others' errors say why"),
    ],
    ids=["known", "unknown"],
)
def test_a_rank_that_comes_after_the_roots_death(play, memory, wanted):
    job = play(3, "late-join", memory, socket_ifname="lo")
    for lines, victim in enumerate([2, 0], 1):
        until(lambda lines=lines: [len(told(job.output()).get(rank, [])) for rank in (0, 1)] == [lines] * 2)
        os.kill(job.pids[victim], signal.SIGKILL)
    until(lambda: not os.path.exists(f"/proc/{job.pids[0]}"))
    os.kill(job.pids[1], signal.SIGUSR1)
    assert re.fullmatch(f"init: the bootstrap root{wanted}", told(job.finish(check=False).stdout)[1][2])


# ---- Global ranks ----


@pytest.mark.asan
@pytest.mark.tsan
@pytest.mark.parametrize("origin", ["split", "subset", "shrink", "init"])
def test_every_text_gives_the_global_ranks(play, status, tutti, origin):
    job = play(6, "part", origin, stall=1.5)
    odd, others = who(job, 3, 3), r"ranks 0-2 \(global ranks 5,0-1\)"
    truncation, mismatch, abort, timeout = until(lambda: len(lines := told(job.output()).get(0, [])) == 4 and lines)
    assert truncation.startswith("rank 3 (global rank 3) sent 8 bytes")
    assert re.fullmatch(
        rf'allreduce #1 on "part": {odd} passed 2 float32, {others} passed 1 float32{places(3, 0)}', mismatch
    )
    assert re.fullmatch(rf'{odd} aborted "part": enough', abort)
    late = rf'allreduce #1 on "part": ranks? \S+ \(global ranks? \S+\) ha\w+ waited \S+ s for {odd}, which has not'
    assert re.match(late, timeout)
    assert re.match(late, until(lambda: stall_reports(job.output(2)))[0])

    answer = status(job.pids[0], "stalled")
    assert re.search(rf"{others} have waited \S+ s for {odd}", answer["verdict"])
    numbers = {(rank["comm"], rank["rank"], rank["global_rank"]) for rank in answer["ranks"]}
    assert numbers >= {("part", 0, 5), ("part", 1, 0), ("world", 0, None)}
    assert re.search(rf"RANK +GLOBAL +HOST .*\n  0 +5 +\S+ +{job.pids[5]} ", tutti("status", job.pids[0]).stdout)
    wanted = rf'most waited for: rank 3 of "part" \(global rank 3, host \S+, pid {job.pids[3]}\)'
    until(lambda: re.search(wanted, tutti("top", "--frames", 1, job.pids[0]).stdout))

    stop(job.pids[3])
    until(lambda: re.search(f"{odd}, which is stopped", status(job.pids[0], "stalled")["verdict"]))
    os.kill(job.pids[5], signal.SIGKILL)
    assert re.search(rf'on "part": {who(job, 0, 5)} exited', until(lambda: told(job.output())[0][4:])[0])


@pytest.mark.asan
@pytest.mark.parametrize(("numbers", "wanted"), [("own", ""), ("other", " (global ranks 20,10)")])
def test_init_gives_the_global_ranks_that_never_came(play, numbers, wanted):
    error = f"init: after 2 s, ranks 1-2{wanted} of 4 never came"
    assert told(play(3, "missing", numbers).finish().stdout) == {0: [error], 1: [error]}


def test_a_grow_keeps_the_global_ranks_that_it_has(play):
    job = play(3, "grown")
    [error] = until(lambda: told(job.output()))[2]
    assert "rank 1 (global rank 2) has waited" in error
    assert re.search(who(job, 0, 1) + r".*missing: rank 2;|rank 2 \(host.*missing: rank 0 \(global rank 1\);", error)


# ---- Pauses in init ----


def test_a_pause_in_the_handshake_with_the_root(build, start):
    """The root gives up on a handshake after 10 s, when the rank has its answer and has yet to read it."""
    with Bed(2) as bed:

        def join(rank):
            return start(*bed.on(rank), build / "tests/member", "sum", env=bed.variables(rank, 2))

        def has_unread(host):
            return re.search(r"^[1-9]", bed.shell(host, "ss -Htn state established"), re.M)

        root = join(0)
        until(lambda: ":29501" in bed.shell(0, "ss -Htln"))
        stop(root.pid)
        late = join(1)
        until(lambda: has_unread(0))
        stop(late.pid)
        root.send_signal(signal.SIGCONT)
        until(lambda: has_unread(1))
        until(lambda: bed.shell(1, "ss -Htn state close-wait"))
        late.send_signal(signal.SIGCONT)
        assert all("right" in rank.finish().stdout for rank in (late, root))


def test_a_pause_does_not_use_up_the_time_to_connect(build, start, tmp_path):
    with Bed(2) as bed:
        inviter = start(*bed.on(0), build / "tests/member", f"invite={tmp_path}/id")
        until(lambda: "invites" in inviter.output())
        bed.shell(1, f"ip route add unreachable {bed.address(0)}")
        visitor = start(*bed.on(1), build / "tests/member", "say=visits", f"visit={tmp_path}/id")
        until(lambda: "visits" in visitor.output())
        time.sleep(0.5)
        stop(visitor.pid)
        time.sleep(5)
        visitor.send_signal(signal.SIGCONT)
        time.sleep(0.5)
        bed.shell(1, f"ip route delete unreachable {bed.address(0)}")
        assert all("paired" in rank.finish().stdout for rank in (visitor, inviter))


def test_a_pause_while_the_table_fills_the_socket(build, start):
    size = 24
    with Bed(2) as bed:

        def join(rank, host=0):
            return start(*bed.on(host), build / "tests/member", "sum", env=bed.variables(rank, size))

        def await_missing(ranks):
            status = [*bed.on(0), build / "bin/tutti", "status"]
            until(lambda: f"{ranks} of {size} never came" in start(*status).finish(check=False).stdout)

        bed.shell(1, "echo 4096 4096 4096 >/proc/sys/net/ipv4/tcp_rmem")  # stands for the table of a large job
        ranks = [join(rank) for rank in range(22)]
        await_missing("ranks 22-23")
        paused = join(22, host=1)
        await_missing("rank 23")
        stop(paused.pid)
        ranks += [paused, join(23)]
        time.sleep(7)
        bed.shell(1, "echo 4096 131072 6291456 >/proc/sys/net/ipv4/tcp_rmem")
        paused.send_signal(signal.SIGCONT)
        assert all("right" in rank.finish().stdout for rank in ranks)


# ---- Recovery ----


@pytest.mark.asan
@pytest.mark.tsan
@each_link
@pytest.mark.parametrize("scene", ["revoke", "finalize", "grow"])
@pytest.mark.quick
def test_recovery(play, links, scene):
    play(4, scene, transports=links).finish()


def test_death_in_a_grow_needs_no_deadline(play):
    job = play(4, "die")
    until(lambda: len(told(job.output())) == 2)
    assert all(re.search(r"rank 2 \(.*\) exited", error) for [error] in told(job.output()).values())


@pytest.mark.parametrize(
    ("peer", "ending"), [("leaves", "has destroyed|exited"), ("computes", "has not made the call")]
)
def test_finalize_does_not_wait_for_ever(play, peer, ending):
    job = play(2, "vain", peer, timeout=1)
    [error] = until(lambda: told(job.output()))[0]
    assert re.match(rf'finalize on "world": .*rank 1 {WHO}.*({ending})', error)


@each_link
def test_abort_from_another_thread_while_a_peer_is_stopped(play, links):
    job = play(4, "abort", transports=links)
    until(lambda: {0, 1, 3} <= told(job.output()).keys())
    os.kill(job.pids[2], signal.SIGCONT)
    for [error] in told(job.finish().stdout).values():
        assert re.fullmatch(rf'rank 0 {WHO} aborted "world": enough', error)


def end_beside_a_stopped_rank(play, ending):
    job = play(2, "end", ending, transports="tcp")
    until(lambda: len(told(job.output())) == 2)
    stop(job.pids[1])
    os.kill(job.pids[0], signal.SIGUSR1)
    return job


@pytest.mark.parametrize("ending", ["aborted", "abandoned", "pinged"])
def test_no_destroy_waits_for_what_need_not_arrive(play, ending):
    job = end_beside_a_stopped_rank(play, ending)
    assert int(until(lambda: told(job.output())[0][1:])[0]) < 2


def test_a_destroy_waits_for_its_data_to_arrive(play):
    job = end_beside_a_stopped_rank(play, "destroyed")
    time.sleep(1.5)
    assert told(job.output())[0] == ["success"]
    os.kill(job.pids[1], signal.SIGCONT)
    assert int(until(lambda: told(job.output())[0][1:])[0]) < 5


@pytest.mark.asan
@pytest.mark.parametrize(("option", "way", "survivors"), [("--respawn", "rejoin", 4), ("--keep-going", "shrink", 1)])
def test_the_example_trains_on(build, job, tmp_path, option, way, survivors):
    result = job(4, option, build / "examples/survive", way, env={"TMPDIR": tmp_path}, check=way == "rejoin")
    assert result.stdout.count(f"of {survivors}: y = 3.0000 x + 2.0000, which is right") == survivors
    assert result.stderr.count("killed by signal 9") == 3


# ---- The flight recorder and the counters ----


def spans(path):
    """The calls in a trace, by the name of their track."""
    events = json.loads(path.read_text())["traceEvents"]
    names = {event["tid"]: event["args"]["name"] for event in events if event["name"] == "thread_name"}
    tracks = {}
    for event in events:
        if event["ph"] == "X":
            track = tracks.setdefault(names.get(event["tid"], "verdict"), [])
            assert not track or event["ts"] >= track[-1]["ts"] + track[-1]["dur"] - 0.002
            track.append(event)
    return tracks


def test_a_failure_leaves_one_trace(play, tmp_path):
    job = play(4, "work", HOSTILE)
    time.sleep(0.3)
    os.kill(job.pids[2], signal.SIGKILL)
    result = job.finish(check=False)
    [path] = tmp_path.iterdir()
    assert result.stderr.count(f"last calls are in {path}") == 1
    tracks = spans(path)
    assert tracks["verdict"][0]["name"] == told(result.stdout)[0][0]
    assert tracks[f'rank 2 of "{TAMED}"'][-1]["name"] == "gone"
    for rank in (0, 1, 3):
        assert tracks[f'rank {rank} of "{TAMED}"'][-1]["args"]["arguments"] == "25000 float32, sum"


@pytest.mark.parametrize("setting", ["None", "off", "0", "missing/trace.json"])
def test_the_error_comes_with_no_trace_too(play, tmp_path, setting):
    result = play(4, "differ", "count", trace=setting).finish()
    assert "passed 1000 float32" in told(result.stdout)[0][0]
    assert ("cannot write the trace missing/trace.json" in result.stderr) == ("/" in setting)
    assert not list(tmp_path.iterdir())


@pytest.mark.asan
@pytest.mark.tsan
@each_link
def test_counters_and_a_trace_on_request(play, links, tmp_path):
    lines = told(play(2, "records", tmp_path / "trace.json", transports=links).finish().stdout)
    for rank, message in enumerate(["send", "recv"]):
        found = re.findall(
            rf"^(calls|bytes) (\d+) .* comm=world .* rank={rank} operation=(\w+)", "\n".join(lines[rank]), re.M
        )
        assert {(operation, name): int(value) for name, value, operation in found} == {
            ("allreduce", "calls"): 300,
            ("allreduce", "bytes"): 12000,
            ("allgather", "calls"): 1,
            ("allgather", "bytes"): 40,
            (message, "calls"): 1,
            (message, "bytes"): 12,
        }
    tracks = spans(tmp_path / "trace.json")
    calls = {event["args"]["number"]: event["name"] for event in tracks['rank 1 of "world"']}
    assert [calls[number] for number in range(200, 303)] == ["allreduce"] * 101 + ["allgather", "barrier"]
    assert tracks['rank 0 of "world", messages'][0]["args"]["arguments"] == "12 bytes to rank 1, tag 9"


# ---- tutti status ----


@pytest.mark.asan
@pytest.mark.tsan
@pytest.mark.quick
def test_status_marks_the_late_rank(play, status, tutti, tmp_path):
    job = play(4, "late", HOSTILE)
    play(2, "late")
    answer = status(job.pids[1], "stalled")
    assert [(rank["comm"], rank["pid"], rank["state"], rank["odd"]) for rank in answer["ranks"]] == [
        (TAMED, job.pids[rank], "computing" if rank == 3 else "waiting", rank == 3) for rank in range(4)
    ]
    assert answer["ranks"][0]["call"] == "allreduce #2 (1024 float32, sum)"
    text = tutti("status", "--trace", tmp_path / "trace.json", job.pids[0]).stdout
    assert re.search(rf"^\* 3 .* {job.pids[3]} +computing +allreduce #1 ", text, re.M)
    assert "\x1b" not in text
    assert spans(tmp_path / "trace.json")[f'rank 0 of "{TAMED}"'][-1]["args"]["finished"] is False


def test_status_with_ranks_that_are_stopped_or_dead(play, status):
    job = play(3, "late", transports="tcp")
    os.kill(job.pids[0], signal.SIGSTOP)
    until(lambda: status(job.pids[0], "stalled")["ranks"][0]["state"] == "stopped")
    os.kill(job.pids[1], signal.SIGKILL)
    answer = status(job.pids[2], "incomplete")
    assert [rank["state"] for rank in answer["ranks"]] == ["stopped", "gone", "computing"]
    os.kill(job.pids[2], signal.SIGSTOP)
    until(lambda: [rank["state"] for rank in status(job.pids[2], "incomplete")["ranks"]] == ["stopped"] * 2)


def test_status_reaches_the_ranks_behind_those_that_are_stopped_or_dead(play, status):
    """Ranks 4, 8 and 16 have children in the tree that a query floods."""
    job = play(20, "idle")
    stop(job.pids[4])
    stop(job.pids[16])
    os.kill(job.pids[8], signal.SIGKILL)

    def absent():
        ranks = status(job.pids[0], "incomplete")["ranks"]
        return {rank["rank"]: rank["state"] for rank in ranks if rank["state"] in ("stopped", "gone", "silent")}

    until(lambda: absent() == {4: "stopped", 8: "gone", 16: "stopped"}, absent)


@each_link
@pytest.mark.parametrize("past", ["destroyed", "finished", "aborted", "revoked", "evicted", "shrunk"])
def test_a_job_that_goes_on_is_healthy(play, tutti, links, past):
    job = play(7, "go-on", past, transports=links)
    until(lambda: len(told(job.output())) == 7, lambda: job.output(2))
    ended = {"finished": range(2, 7), "shrunk": [6]}.get(past, [])
    if past == "shrunk":
        os.kill(job.pids[6], signal.SIGKILL)
    until(lambda: not any(os.path.exists(f"/proc/{job.pids[rank]}") for rank in ended))
    for _ in range(2):  # the first query may teach the ranks who has gone
        [answer] = json.loads(tutti("status", "--json", job.pids[0]).stdout)["jobs"]
        assert answer["health"] == "healthy", answer["verdict"]
    for rank in job.pids.keys() - ended:
        os.kill(job.pids[rank], signal.SIGUSR1)
    job.finish(check=past != "shrunk")


def test_a_failure_after_a_recovery_is_the_verdict(play, status):
    job = play(3, "again")
    until(lambda: any(rank["state"] == "failed" for rank in status(job.pids[0], "healthy")["ranks"]))
    os.kill(job.pids[0], signal.SIGUSR1)
    assert status(job.pids[0], "failed")["verdict"].endswith('aborted "world": second')


def test_status_and_top_reach_other_hosts(build, start, status):
    with Bed(3) as bed:

        def there(*words):
            return start(*bed.on(0), build / "bin/tutti", *words).finish()

        ranks = bed.start_ranks(start, build / "tests/symptoms", "work", per_host=2)
        until(lambda: all("ready" in rank.output() for rank in ranks))
        answer = status(ranks[0].pid, "healthy", there)
        assert [rank["host"] for rank in answer["ranks"]] == [f"host{rank // 2}" for rank in range(6)]
        frame = there("top", "--frames", 1).stdout
        assert f'most waited for: rank 2 of "world" (host host1, pid {ranks[2].pid})' in frame
        assert re.search(r"^tcp +host2 +host\d +[\d.]+ [kM]B/s", frame, re.M)
        bed.cut(2)
        answer = status(ranks[0].pid, "stalled", there)
        assert [rank["state"] for rank in answer["ranks"]][4:] == ["silent"] * 2


def test_a_rail_that_is_down_and_then_rejoins(build, start):
    with Bed(3, rails=2) as bed:

        def there(*words):
            return start(*bed.on(0), build / "bin/tutti", *words).finish().stdout

        def rails():
            [job] = json.loads(there("status", "--json"))["jobs"]
            return {(rail["host"], rail["interface"]): rail for rail in job["rails"]}

        def await_peers(name):
            wanted = {(host, f"eth{rail}"): [] for host in ("host0", "host1", "host2") for rail in (0, 1)}
            if name:
                wanted |= {
                    ("host0", "eth1"): ["host2"],
                    ("host1", "eth1"): ["host2"],
                    ("host2", "eth1"): ["host0", "host1"],
                }
            until(lambda: {key: sorted(rail[name or "down_to"]) for key, rail in rails().items()} == wanted, rails)

        def heard_on_eth1():
            samples = re.findall(r"^tutti_rail_received\w*\{(.*)\} [1-9]", there("top", "--prometheus"), re.M)
            labels = [dict(re.findall(r'(\w+)="([^"]*)"', sample)) for sample in samples]
            return {(each["host"], each["peer_host"]) for each in labels if each["interface"] == "eth1"}

        def faults(*words):
            return re.findall(r"^rail (\w+): (\w+ of \w+) \(tcp\), to (?:host\d(?:, )?)+", there(*words), re.M)

        ranks = bed.start_ranks(start, build / "tests/symptoms", "work", per_host=2)
        until(lambda: all("ready" in rank.output() for rank in ranks))
        until(lambda: len(heard_on_eth1()) == 6, heard_on_eth1)  # a rail that has yet to connect cannot fail
        await_peers(None)
        assert not faults("status")
        for change, state, far_state in ((bed.cut, "down", "peer down"), (bed.heal, "rejoined", "up")):
            change(2, 1)
            await_peers(f"{state}_to")
            assert rails()["host2", "eth1"]["state"] == state
            assert faults("status") == [(state, "eth1 of host2")]
            assert faults("status", "--all") == [(state, f"eth1 of host{host}") for host in range(3)]
            frame = there("top", "--frames", 1, "--interval", 0.2)
            assert f"\nrail {state}: eth1 of host2 (tcp), to " in frame
            assert re.search(rf"^tcp +host2 +eth1 +{state} ", frame, re.M)
            assert re.search(rf"^tcp +host0 +eth1 +{far_state} ", frame, re.M)
            assert re.search(r"^tcp +host2 +eth0 +up ", frame, re.M)
        assert not any(told(rank.output()) for rank in ranks)


def test_other_users_get_nothing(build, play, start):
    """A socket of the test's takes the command's question, and puts it to a rank as each of two users."""
    if os.geteuid():
        pytest.skip("only root can act as another user")
    job = play(2, "late")
    name = re.search(rf"@(tutti-watch-0-{job.pids[0]}-\w+)", Path("/proc/net/unix").read_text())[1]
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as decoy:
        decoy.bind(f"\0tutti-watch-0-{os.getpid()}-1")
        decoy.settimeout(30)
        start(build / "bin/tutti", "status", job.pids[0])
        question = decoy.recv(4096)

    def is_answered(user, timeout):
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as client:
            client.bind("")
            credentials = (socket.SOL_SOCKET, socket.SCM_CREDENTIALS, struct.pack("iII", os.getpid(), user, user))
            client.sendmsg([question], [credentials], 0, "\0" + name)
            return bool(select.select([client], [], [], timeout)[0])

    assert is_answered(0, 30)
    assert not is_answered(12345, 0.5)


@pytest.mark.parametrize(
    ("words", "code", "complaint"),
    [
        (["status", "--jsno"], 2, "did you mean '--json'"),
        (["status", "--trace"], 2, "--trace needs a value"),
        (["status", "x"], 2, "PID must be a whole number"),
        (["status", 2**31 - 1], 1, "is not a rank of any"),
        (["top", "--interval", "0"], 2, "from 0.1 to 3600"),
        (["top", 2**31 - 1], 1, "is not a rank of any"),
        (["doctor", "now"], 2, "unknown option 'now'"),
    ],
)
def test_mistakes_on_the_command_line(tutti, words, code, complaint):
    result = tutti(*words, check=False)
    assert result.returncode == code
    assert complaint in result.stderr


# ---- tutti top ----


@pytest.mark.asan
def test_prometheus_text(play, tutti):
    job = play(4, "work", HOSTILE)
    until(lambda: tutti("top", "--prometheus", job.pids[0]).stdout.count("\ntutti_calls_total") == 4)
    text, metrics, samples = tutti("top", "--prometheus", job.pids[0]).stdout, [], {}
    for line in text.splitlines():
        if kind := re.fullmatch(r"# TYPE (\w+) counter", line):
            metrics.append(kind[1])
        elif not line.startswith("# HELP "):
            sample = re.fullmatch(r'(\w+)\{((?:\w+="(?:[^"\\]|\\["\\])*",?)+)\} (\S+)', line)
            assert sample[1] == metrics[-1]
            assert sample.group(1, 2) not in samples
            samples[sample.group(1, 2)] = float(sample[3])
    assert len(metrics) == len(set(metrics))
    calls = {labels: value for (name, labels), value in samples.items() if name == "tutti_calls_total"}
    assert len(calls) == 4
    for labels, value in calls.items():
        assert f"comm={json.dumps(TAMED, ensure_ascii=False)}" in labels
        assert abs(samples["tutti_bytes_total", labels] / 100000 - value) <= 1


@pytest.mark.parametrize(("ranks", "count"), [(7, 100000), (33, 1)], ids=["chain", "sections"])
def test_top_sees_past_the_ranks_in_between(build, start, tutti, ranks, count):
    symptoms = ["env", "HWLOC_SYNTHETIC=core:64 pu:1", build / "tests/symptoms", "lag", count]
    job = start(build / "bin/tutti", "run", "-n", ranks, *symptoms)
    until(lambda: job.output().count("ready") == ranks, lambda: job.output(2))
    pid = re.search(r"ready 0 (\d+)", job.output())[1]
    until(lambda: re.search(r"most waited for: rank 2\b", tutti("top", "--frames", 1, pid).stdout))


def test_top_in_a_terminal(build, play, start):
    job = play(4, "work", HOSTILE)
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (24, 60))
    mode, screen = termios.tcgetattr(theirs), bytearray()
    top = start(build / "bin/tutti", "top", "--interval=0.1", job.pids[0], stdin=theirs, stdout=theirs)

    def shows(text):
        while select.select([ours], [], [], 0)[0]:
            screen.extend(os.read(ours, 65536))
        return text.encode() in screen

    until(lambda: shows("most waited for: rank 2") and shows(f"{TAMED}  allreduce"), lambda: screen)
    os.kill(job.pids[3], signal.SIGSTOP)  # each frame now takes longer than the interval
    until(lambda: shows("stopped"), lambda: screen)
    os.write(ours, b"q")
    until(lambda: shows("\x1b[?1049l"))
    top.finish()
    assert termios.tcgetattr(theirs) == mode
    assert b"\x1b[2J" not in screen
    for line in re.split(r"\r*\n|\x1b\[H", screen.decode()):
        assert len(re.sub(r"\x1b\[[?\d]*\w", "", line)) < 60
    os.close(ours)
    os.close(theirs)
