"""The plug-in for NVIDIA's NCCL, driven through each version of its interface by the mock in tests/profiler."""

import json
import os
import re
import signal
import sys
from pathlib import Path

import pytest
from beds import Bed
from test_ccl import nvidia
from test_watch import stop, until

pytestmark = pytest.mark.checked

VERSIONS = range(1, 9)
SANITIZED = [pytest.mark.asan, pytest.mark.tsan]
each_version = pytest.mark.parametrize("version", VERSIONS)
each_version_sanitized = pytest.mark.parametrize(  # one with no events of kernels, and one with them
    "version", [pytest.param(version, marks=SANITIZED if version in (2, 8) else ()) for version in VERSIONS]
)
STEPS = ["Broadcast:16:1", "times:3", "AllReduce:1024", "sync"]  # collectives #1 to #4


class Job:
    """Processes of the mock. The words `load:start` and `load:go` wait for job.open("start") and job.open("go")."""

    def __init__(self, build, start, run, folder):
        self.build, self.start, self.run, self.folder = build, start, run, folder
        self.ranks, self.places = [], []

    def add(self, *words, version=6, on=(), env=None):
        plugin = self.build / "lib/libnccl-profiler-tutti.so"
        words = [re.sub("^(load|hold):", rf"\1:{self.folder}/", word) for word in words]
        self.launch(self.build / "tests/mock_nccl", plugin, version, self.folder / "board", *words, on=on, env=env)

    def launch(self, *command, on=(), env=None):
        own = {"TUTTI_STALL": 1, "TMPDIR": self.folder, "XDG_CONFIG_HOME": self.folder}
        own |= {"MASTER_ADDR": "localhost", "MASTER_PORT": os.getpid()}  # only tells it from other tests' jobs
        self.ranks.append(self.start(*on, *command, env=own | (env or {})))
        self.places.append(on)

    def world(self, scripts, bed=None, env=None, **options):
        """A process for each script, with a communicator of all. They make STEPS, and go on at begin()."""
        size = len(scripts)
        for rank, script in enumerate(scripts):
            on = bed.on(rank * len(bed.hosts) // size) if bed else ()
            own = (bed.variables(rank, size) if bed else {"RANK": rank}) | (env or {})
            self.add(f"init:0:{rank}:{size}:world", *STEPS, "load:start", *script, on=on, env=own, **options)

    def open(self, name):
        (self.folder / name).touch()

    def tutti(self, *words, rank=0):
        return self.run(*self.places[rank], self.build / "bin/tutti", *words, check=False).stdout

    def status(self, condition=lambda job: True, rank=0):
        """Waits for `tutti status`, on that rank's host, to show its job in such a state."""
        seen = []

        def find():
            seen[:] = json.loads(self.tutti("status", "--json", self.ranks[rank].pid, rank=rank) or '{"jobs": []}')[
                "jobs"
            ]
            own = (job for job in seen if self.ranks[rank].pid in {row["pid"] for row in job["ranks"]})
            return next(filter(condition, own), None)

        return until(find, lambda: f"{seen}\n{self.log()}")

    def begin(self, rows=None, ranks=(0,)):
        for rank in ranks:
            self.status(lambda job: len(job["ranks"]) == (rows or len(self.ranks)), rank)
        self.open("start")

    def log(self):
        return "".join(rank.output(2) for rank in self.ranks)

    def expect(self, pattern):
        return until(lambda: re.search(f"warning: {pattern}", self.log()), lambda: f"{pattern}\n{self.log()}")

    def who(self, rank):
        return rf"rank {rank} \(host \S+, pid {self.ranks[rank].pid}\)"

    def finish(self):
        self.open("go")
        for rank in self.ranks:
            rank.finish()
        return self.log()


@pytest.fixture
def job(build, start, run, tmp_path):
    return Job(build, start, run, tmp_path)


def in_full(*values):
    return pytest.param(*values, marks=pytest.mark.full)


def late(size, culprit, *calls):
    return [
        [*["load:go"] * (rank == culprit), *(calls or ["AllReduce:1024"]), "sync", "finalize"] for rank in range(size)
    ]


def line_of(text):
    lines = (Path(__file__).with_name("profiler") / "main.c").read_text().splitlines()
    return next(number for number, line in enumerate(lines, 1) if text in line)


def waited(ranks):
    return rf"{ranks} ha(s|ve) waited [\d.]+ s for"


# ---- Culprits, in each version ----


@each_version_sanitized
def test_a_late_rank(job, version):
    job.world(late(3, 1), version=version)
    job.begin()
    verdict = rf'allreduce #5 on "world": {waited("ranks 0,2")} {job.who(1)}, which has not made the call'
    job.expect(verdict)
    job.expect(rf"rank 1 is in .*load_shard \(main.c:{line_of('the line that a stack shows')}\), from main ")
    assert re.match(verdict, job.status(lambda status: status["health"] == "stalled")["verdict"])
    assert job.finish().count(" waited ") == 1


@each_version
def test_a_skipped_call(job, version):
    calls = ["AllGather:8", "AllReduce:1024", "sync"]
    job.world([[*calls[rank == 2 :], "load:go"] for rank in range(4)], version=version)
    job.begin()
    differ = rf"{job.who(2)} called allreduce \(1024 float32\), ranks 0-1,3 called allgather \(32 int8\)"
    places = r"; rank 2 is in .* main \(main.c:\d+\); rank 0 .*is in .* main \(main.c:\d+\)"
    job.expect(rf'allgather #5 on "world": {differ}{places}')
    assert re.search(differ, job.status(lambda status: status["health"] in ("mismatched", "failed"))["verdict"])
    assert " waited " not in job.log()


@each_version_sanitized
def test_a_different_count_that_does_not_hang(job, version):
    counts = [1024, 1024, 1000]
    job.world(
        [[f"AllReduce:{count}", "AllReduce:8", "sync", "load:go", "finalize"] for count in counts], version=version
    )
    job.begin()
    job.expect(rf'allreduce #5 on "world": {job.who(2)} passed 1000 float32, ranks 0-1 passed 1024 float32')
    trace = json.loads(Path(job.expect(r".* last calls are in (\S+)")[1]).read_text())
    assert sum(event["name"] == "allreduce" for event in trace["traceEvents"]) == 3 * 5
    assert job.finish().count(" passed 1000 ") == 1


@each_version_sanitized
def test_a_correct_program_is_left_alone(job, version):
    """It runs further ahead of its GPU than a rank's queue is long, and uses one id twice, with other calls."""
    for rank in range(3):
        ring = ["[", f"Send:8:{(rank + 1) % 3}", f"Recv:8:{(rank - 1) % 3}", "]"]
        mixed = ["times:5", "[", "ReduceScatter:64", "Reduce:32:2", "]", "times:3", *ring, "foreign"]
        ahead = [
            "hold:start",
            "times:100",
            "[",
            *["AllReduce:4"] * 50,
            "]",
            "say:ahead",
            "load:start",
            "times:3",
            "replay",
            "AllGather:8",
            "sync",
        ]
        alone = [f"init:{rank + 1}:0:1", "[", "Send:8:0", "Recv:8:0", "]", "sync", "finalize"]
        again = [f"init:0:{rank}:3:again", "AllReduce:7", "sync", "say:done", "load:go"]
        job.add(
            *[f"init:0:{rank}:3", *STEPS, *mixed, "sync", "load:met", *ahead, "finalize", *alone, *again],
            version=version,
            env={"TUTTI_STALL": 20, "TUTTI_TIMEOUT": 0.01},
        )
    job.status(lambda status: len(status["ranks"]) == 3)
    job.open("met")
    until(lambda: all("ahead" in rank.output() for rank in job.ranks), job.log)
    job.open("start")
    until(lambda: all("done" in rank.output() for rank in job.ranks), job.log)
    last = [("again", "allreduce #1 (7 float32)")] * 3
    status = job.status(lambda status: [(row["comm"], row["call"]) for row in status["ranks"]] == last)
    assert status["health"] == "healthy"
    assert job.finish() == ""


def test_in_nvidias_own_library(job, build):
    library = nvidia("2.32.7") / "lib/libnccl.so.2"
    env = {"NCCL_PROFILER_PLUGIN": "tutti", "LD_LIBRARY_PATH": build / "lib", "NCCL_DEBUG": "INFO"}
    script = Path(__file__).with_name("profiler") / "inside_nccl.py"
    for rank in range(2):
        job.launch(sys.executable, script, library, rank, env=env)
    job.expect(rf'allreduce #3 on "real": {waited("rank 0")} {job.who(1)}, which has not made the call')
    job.expect(r"rank 1 is in <module> \(inside_nccl.py:\d+\)")
    assert job.status()["ranks"][0]["call"] == "allreduce #3 (1000 bfloat16)"
    assert "Loaded Tutti (v8)" in job.ranks[0].output()


# ---- More kinds of stall ----


def test_the_first_call_that_waits_is_named_though_the_host_has_run_ahead(job):
    job.world(late(2, 1, "times:300", "AllReduce:8"))
    job.begin()
    job.expect(rf'allreduce #5 on "world": {waited("rank 0")} {job.who(1)}, which has not made the call')
    job.finish()


@pytest.mark.parametrize("version", [in_full(5), 8])
def test_a_rank_that_is_late_for_the_call_in_which_nccl_connects(job, version):
    for rank, script in enumerate(late(2, 1, "connect", "AllGather:8")):
        job.add(f"init:0:{rank}:2:world", *script, version=version)
    job.expect(rf'allgather on "world": {waited("rank 0")} {job.who(1)}, which has not made the call')
    job.finish()


def test_a_stream_that_is_held_up(job):
    job.world([[*["hold:go"] * rank, "replay", "AllReduce:8", "sync"] for rank in range(2)])
    job.begin()
    job.expect(rf'allreduce #5 on "world": {waited("rank 0")} {job.who(1)}, whose stream has not reached it')
    job.finish()


@pytest.mark.parametrize("version", [in_full(4), 6])
def test_a_late_rank_where_kernels_seem_to_stop_at_once(job, version):
    job.world([["early", *script] for script in late(3, 1)], version=version)
    job.begin()
    job.expect(rf'allreduce #5 on "world": {waited("ranks 0,2")} {job.who(1)}, which has not made the call')
    job.finish()


@pytest.mark.parametrize(("version", "word"), [in_full(3, "exit"), (6, "exit"), (7, "miss")])
def test_a_rank_whose_last_news_is_out_of_date_is_not_awaited(job, version, word):
    """It exits with no destroy, or its events are switched off. The pair's stall shows that there was time to warn."""
    pair = {6: ["init:1:0:2:pair", "AllReduce:8", "pause:500", "AllReduce:8"], 9: ["init:1:1:2:pair", "AllReduce:8"]}
    scripts = [["times:20", "AllReduce:8", "sync", *pair.get(rank, []), "load:go"] for rank in range(10)]
    for rank in (0, 1, 3, 4, 5, 7, 8):
        scripts[rank] = scripts[rank][:-1] if word == "exit" else ["miss", *scripts[rank]]
    job.world(scripts, version=version)
    job.begin()
    job.expect('allreduce #2 on "pair"')
    job.expect("rank 1")
    assert job.finish().count("warning") == 2  # and its stack


@pytest.mark.parametrize("version", [in_full(4), 8])
def test_of_a_group_of_messages_the_one_that_is_not_matched(job, version):
    def ring(rank):
        return ["[", f"Recv:8:{(rank - 1) % 4}", f"Send:8:{(rank + 1) % 4}", "]", "sync", "load:go"]

    job.world([[*["load:go"] * (rank == 2), *ring(rank)] for rank in range(4)], version=version, env={"TUTTI_STALL": 3})
    job.begin()
    waits = {1: 2, 3: 2}
    job.status(lambda status: {row["rank"]: row["awaited"] for row in status["ranks"] if row["waited"]} == waits)
    job.expect(rf'(send|recv) on "world": {waited("rank [13]")} {job.who(2)}, which has not made the call')
    job.finish()


def test_a_stopped_rank(job):
    job.world(late(3, 0))
    job.begin()
    job.status(lambda status: [row["awaited"] for row in status["ranks"][1:]] == [0, 0])
    stop(job.ranks[0].pid)
    verdict = rf'allreduce #5 on "world": {waited("ranks 1-2")} {job.who(0)}, which is stopped'
    job.status(lambda status: re.match(verdict, status["verdict"]), rank=1)


def test_a_rank_that_has_died_and_left_a_child(job):
    job.world([["fork", "say:forked", "load:go"], ["AllReduce:8", "sync"]])
    job.begin()
    until(job.ranks[0].output)
    job.status(lambda status: status["ranks"][1]["awaited"] == 0)
    os.kill(job.ranks[0].pid, signal.SIGKILL)
    verdict = rf'allreduce #5 on "world": {waited("rank 1")} {job.who(0)}, which exited'
    job.status(lambda status: re.match(verdict, status["verdict"]), rank=1)
    assert job.ranks[1].poll() is None


def test_several_ranks_in_one_process(job):
    job.add("init:0:0:3", "init:0:1:3", "init:0:2:3", "AllReduce:8", "use:0", "AllReduce:8", "load:go")
    job.expect(rf'allreduce #1 on "0x\w+": {waited("ranks 0,2")} rank 1 \(host \S+, pid {job.ranks[0].pid}\)')


@pytest.mark.parametrize("version", [in_full(2), 6])
def test_many_ranks_of_which_some_lack_the_plugin(job, version):
    """Ranks 0, 4, 8 and 12 would be the inner nodes of the tree."""
    for rank, script in enumerate(late(16, 14)):
        job.add(f"init:0:{rank}:16:world", *STEPS, "load:start", *script, version=version if rank % 4 else 0)
    job.begin(12, ranks=[1])
    others = waited("ranks 1-3,5-7,9-11,13,15")
    job.expect(rf'allreduce #5 on "world": {others} {job.who(14)}, which has not made the call')
    job.expect("rank 14")
    assert job.finish().count("warning") == 2  # and its stack
    assert "missing" not in job.log()


@pytest.mark.parametrize(("version", "word"), [(3, "replay"), (7, "miss")])
def test_a_rank_whose_events_cannot_be_compared_withdraws(job, version, word):
    """Before version 4, only some ranks are told of a graph's calls. From 7 on, the mask may be switched off."""
    calls = ["AllReduce:8", "AllReduce:16", "sync", "say:done", "load:go"]
    job.world([[word, *calls], [word, *calls], calls, calls][::-1], version=version, env={"TUTTI_STALL": 20})
    job.begin()
    until(lambda: all(rank.output() for rank in job.ranks))
    job.status(lambda status: [row["rank"] for row in status["ranks"]] == [0, 1] and status["health"] == "healthy")
    assert job.finish() == ""


# ---- Hosts ----


@pytest.mark.parametrize(
    "variables",
    [
        {},
        {"MASTER_ADDR": "", "SLURM_JOB_ID": 7, "SLURM_STEP_ID": 0, "SLURM_STEP_NODELIST": "host[0-2]"},
        in_full({"MASTER_ADDR": "", "NCCL_COMM_ID": "host1:29500"}),
    ],
    ids=["MASTER_ADDR", "Slurm", "NCCL_COMM_ID"],
)
def test_a_split_across_hosts_that_leaves_out_the_master(job, variables):
    with Bed(3) as bed:
        pairs = {
            2: ["init:1:0:2:pair", "AllReduce:8", "sync"],
            5: ["init:1:1:2:pair", "load:go", "AllReduce:8", "sync"],
        }
        job.world([pairs.get(rank, ["load:go"]) for rank in range(6)], bed, variables)
        job.begin()
        culprit = rf"rank 1 \(global rank 5, host host2, pid {job.ranks[5].pid}\), which has not made the call"
        job.expect(rf'allreduce #1 on "pair": {waited(re.escape("rank 0 (global rank 2)"))} {culprit}')
        assert re.search(culprit, job.status(lambda status: status["health"] == "stalled")["verdict"])
        assert not re.search(r":2950\d ", bed.shell(0, "ss -ltn") + bed.shell(1, "ss -ltn"))
        job.finish()


@pytest.mark.full
def test_hosts_meet_again_after_the_first_process_has_exited(job):
    with Bed(2) as bed:
        job.add("init:2:0:2", "AllReduce:8", "load:exit", on=bed.on(0), env=bed.variables(2, 3))
        job.status()
        for rank in range(2):
            words = [
                f"init:0:{rank}:2",
                "load:start",
                f"init:1:{rank}:2:next",
                *["load:go"] * rank,
                "AllReduce:8",
                "sync",
            ]
            job.add(*words, on=bed.on(rank), env=bed.variables(rank, 3))
        job.status(lambda status: len(status["ranks"]) == 2, rank=1)
        job.open("exit")
        job.ranks[0].finish()
        job.open("start")
        job.expect(rf'allreduce #1 on "next": {waited("rank 0")} rank 1 \(host host1, pid {job.ranks[2].pid}\)')


@pytest.mark.parametrize("trouble", ["no master", in_full("other secrets")])
def test_each_host_reports_for_itself(job, trouble):
    with Bed(2) as bed:
        for rank, script in enumerate(late(4, 3)):
            env = (
                {"MASTER_ADDR": ""} if trouble == "no master" else bed.variables(rank, 4) | {"TUTTI_SECRET": rank // 2}
            )
            job.add(f"init:0:{rank}:4:world", "load:start", *script, on=bed.on(rank // 2), env=env)
        job.begin(2, ranks=(0, 2))
        job.expect(rf'allreduce #1 on "world": {waited("rank 2")} {job.who(3)}, which has not made the call')
        job.expect(rf".*: {waited('ranks 0-1')} the network or a rank that is not in view; not in view: ranks 2-3")
        if trouble == "no master":
            assert bed.shell(0, "ss -Hltn") == ""
        assert job.finish().count(" waited ") == 2


@pytest.mark.parametrize(
    "variables",
    [
        {"LOCAL_WORLD_SIZE": 2, "WORLD_SIZE": 2},
        {"OMPI_COMM_WORLD_LOCAL_SIZE": 2, "OMPI_COMM_WORLD_SIZE": 2},
        {"WORLD_SIZE": 1},
        {"MASTER_ADDR": " LocalHost\r"},
        {"MASTER_ADDR": "", "NCCL_COMM_ID": "127.0.0.1:29500"},
        {"SLURM_JOB_ID": 7, "SLURM_JOB_NUM_NODES": 1},
        {"MASTER_ADDR": "", "SLURM_JOB_ID": 7, "SLURM_JOB_NODELIST": "host0", "SLURM_JOB_NUM_NODES": 1},
    ],
    ids=["torchrun", "mpirun", "one rank", "localhost", "NCCL_COMM_ID", "srun", "sbatch"],
)
def test_a_job_on_one_host_opens_no_port(job, variables):
    with Bed(1) as bed:
        job.add("init:0:0:1", "load:go", on=bed.on(0), env={"MASTER_ADDR": "host0"} | variables)
        job.status()
        assert bed.shell(0, "ss -Hltun") == ""
        assert not (job.folder / "tutti/key").exists()


def test_past_the_limit_of_ranks_each_host_reports_for_itself(job):
    with Bed(2) as bed:
        for first, size in ((0, 2049), (2, 2048)):
            for rank in range(2):
                job.add(f"init:{first}:{rank}:{size}", "load:go", on=bed.on(rank), env=bed.variables(rank, 2))
                job.status(rank=first + rank)
        job.status(lambda status: status["hosts"] == 2, rank=2)
        assert job.status()["hosts"] == 1


# ---- The commands, and the settings ----


def test_top_and_the_trace(job):
    job.world([["times:4000", f"pause:{20 if rank == 1 else 0}", "AllReduce:1024", "sync"] for rank in range(3)])
    job.begin()
    counters = []

    def has_waits():
        counters[:] = job.tutti("top", "--prometheus", job.ranks[0].pid).splitlines()
        return [
            line for line in counters if "waited_seconds" in line and 'comm="world"' in line and 'awaited="1"' in line
        ]

    until(has_waits, lambda: "\n".join(counters))
    assert any("tutti_calls" in line and 'operation="allreduce"' in line for line in counters)
    job.tutti("status", "--trace", job.folder / "trace.json", job.ranks[0].pid)
    events = json.loads((job.folder / "trace.json").read_text())["traceEvents"]
    assert any(event["name"].startswith("allreduce") and event["dur"] > 1000 for event in events)


def test_settings_do_the_job_no_harm(job):
    nccl = {"NCCL_DEBUG": "VERSION", "NCCL_SHM_DISABLE": 1, "NCCL_ALGO": "nonsense", "NCCL_IB_GID_INDEX": "x"}
    nccl |= dict.fromkeys(("NCCL_DEBUG_FILE", "NCCL_TOPO_DUMP_FILE"), job.folder / "nccl's")
    launcher = {"PMI_FD": 0, "PMI_SIZE": 2, "PMIX_RANK": 0, "WORLD_SIZE": "many"}
    job.world(late(2, 1), env=nccl | launcher | {"TUTTI_TIMEOUT": 0.1, "TUTTI_TRANSPORTS": "ofi"})
    job.begin()
    job.expect(rf'allreduce #5 on "world": {waited("rank 0")} {job.who(1)}')
    job.expect("rank 1")
    assert not re.search("libfabric|libucp|libpmix", Path(f"/proc/{job.ranks[0].pid}/maps").read_text())
    assert job.finish().count("warning") == 2  # and its stack
    assert not (job.folder / "nccl's").exists()


@pytest.mark.parametrize(
    ("name", "warning"),
    [
        ("TUTTI_STALL", "TUTTI_STALL is .*; the default is used"),
        ("TUTTI_SOCKET_IFNAME", "this process's calls are not"),
    ],
)
def test_a_bad_setting_gets_one_warning(job, name, warning):
    job.add("init:0:0:1", "init:1:0:1", *STEPS[1:], "load:go", *STEPS[1:], "finalize", env={name: "nonsense"})
    job.expect(warning)
    assert job.finish().count("warning") == 1
