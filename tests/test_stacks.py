"""Warnings, errors and `tutti status` give the culprit's line of code. The programs are in places/."""

import contextlib
import json
import os
import re
import time
from pathlib import Path

import pytest
from beds import Bed
from prebuilt import from_conda, from_debian, wrapper
from test_watch import told, until

pytest_plugins = ["wheels"]
pytestmark = pytest.mark.checked

SOURCES = Path(__file__).parent / "places"
FUNCTIONS = {"fetches": "train_step", "steps": "train_step", "receives": "train_step", "meets": "main"}
FUNCTIONS |= {
    "sums loss": "sum_loss",
    "sums metrics": "sum_metrics",
    "shares weights": "share_weights",
    "works": "work",
}
each_bed = pytest.mark.parametrize("hosts", [1, 4])


def line_of(source, mark):
    lines = (SOURCES / source).read_text().splitlines()
    return next(number for number, line in enumerate(lines, 1) if re.search(rf"(/\*|#|!) {mark}( \*/)?$", line))


def frames(source, *marks):
    """The text for the lines that end in those comments, from the innermost."""
    names = FUNCTIONS | {"trains": "main" if source == "job.c" else "train"}
    return ", from ".join(f"{names.get(mark, 'fetch_shard')} ({source}:{line_of(source, mark)})" for mark in marks)


class Job:
    """Four ranks. Each is a process of the test's, so the others go on when one ends."""

    def __init__(self, bed, ranks, run, build):
        self.bed, self.ranks, self.run, self.build = bed, ranks, run, build

    def output(self, stream=1):
        return "".join(rank.output(stream) for rank in self.ranks)

    def line(self, pattern, stream=2):
        return until(lambda: re.search(rf"{pattern}.*(?=\n)", self.output(stream)), lambda: self.output(2))[0]

    def warning(self, rank):
        """The line on that rank after the scene's stall. A loaded machine may have stalled before that."""
        pattern = rf"warning: MPI_(?:Allreduce|Recv) .*\n(?:.*warning: rank .*\n)*?.*warning: (rank {rank}\b.*)\n"
        return until(lambda: re.search(pattern, self.output(2)), lambda: self.output(2))[1]

    def errors(self, *ranks):
        until(lambda: set(ranks) <= set(told(self.output())), lambda: self.output(2))
        return [told(self.output())[rank][0] for rank in ranks]

    def status(self, *options):
        return self.run(*self.bed.on(0), self.build / "bin/tutti", "status", *options).stdout

    def stalled(self, *options):
        until(lambda: re.search(r"\nstalled: (MPI_A|a)llreduce ", self.status()))
        return json.loads(self.status("--json", *options))["jobs"][0]


@pytest.fixture
def launch(build, start, run, tmp_path):
    """launch(*command, hosts=1, per_host=4 // hosts, env={}, **settings) gives a Job."""
    with contextlib.ExitStack() as stack:

        def launch(*command, hosts=1, per_host=None, env=None, **settings):
            bed = stack.enter_context(Bed(hosts))
            env = {"TMPDIR": tmp_path} | (env or {}) | {f"TUTTI_{name.upper()}": settings[name] for name in settings}
            return Job(bed, bed.start_ranks(start, *command, per_host=per_host or 4 // hosts, env=env), run, build)

        yield launch


@pytest.fixture
def program(build):
    return build / "tests/places"


@pytest.fixture
def compiled(build, run, tmp_path):
    def compiled(compiler, source, *flags):
        run(wrapper(build, "standard", compiler), *flags, SOURCES / source, "-o", "job", cwd=tmp_path)
        return tmp_path / "job"

    return compiled


@pytest.fixture
def mpi4py(build):
    return [
        "env",
        f"LD_PRELOAD={build}/lib/tutti/mpich/libmpi.so.12",
        from_conda("mpi4py/bin/python"),
        SOURCES / "job.py",
        "mpi4py",
    ]


# ---- A late rank ----


@pytest.mark.asan
@pytest.mark.tsan
@each_bed
def test_a_late_rank_in_c_that_sleeps(launch, program, hosts):
    """It exits if it gets SIGCHLD, or if its poll() is interrupted."""
    job = launch(program, "sleeps", hosts=hosts, stall=0.3)
    place = frames("job.c", "sleeps", "fetches", "trains")
    assert re.fullmatch(rf"rank 2 is in \w*poll \(.*\), from {re.escape(place)}", job.warning(2))
    assert job.stalled()["places"] == [job.warning(2)]
    assert job.status("--stacks").splitlines()[2] == job.warning(2)
    assert job.output(2).count("warning: MPI_Allreduce ") == job.output(2).count(job.warning(2)) == 1
    assert job.ranks[2].poll() is None


@each_bed
def test_a_late_rank_in_c_that_computes(launch, program, hosts):
    """The error has its line even where the kernel refuses to sample a thread."""
    job = launch(program, "computes", hosts=hosts, timeout=4)
    for error in job.errors(0, 1, 3):
        assert error.endswith(f"; rank 2 is in {frames('job.c', 'computes', 'fetches', 'trains')}")


@each_bed
@pytest.mark.parametrize("scene", ["sleeps", "computes", "holds-gil", "computes-in-c"])
def test_a_late_rank_in_python(launch, mpi4py, scene, hosts):
    job = launch(*mpi4py, scene, hosts=hosts, stall=3)
    job.line("ready 2", stream=1)
    place = f"rank 2 is in {frames('job.py', scene, 'fetches', 'trains')}, from <module> (job.py:"
    assert job.stalled()["places"][0].startswith(place)
    job.line(re.escape(f"warning: {place}"))


def test_pythons_own_frames_come_before_the_programs(launch, mpi4py):
    job = launch(*mpi4py, "waits")
    job.line("ready 2", stream=1)
    inner = r"rank 2 is in wait \(threading.py:\d+\), \.\.\. from "
    assert re.match(inner + re.escape(frames("job.py", "waits", "fetches")), job.stalled()["places"][0])


def test_the_stack_is_that_of_the_thread_that_makes_the_calls(launch, mpi4py):
    job = launch(*mpi4py, "in-thread")
    job.line("ready 2", stream=1)
    assert job.stalled()["places"] == [f"rank 2 is in {frames('job.py', 'sleeps', 'fetches', 'trains')}"]


@pytest.mark.tsan
def test_ranks_that_are_threads_have_a_stack_each(launch, build):
    job = launch(build / "tests/places_of_threads", per_host=1, stall=1)
    job.line(rf"rank 2 is in \w*pause \(.*\), from {re.escape(frames('threads.c', 'works'))}")
    assert [stack["ranks"] for stack in job.stalled("--stacks")["stacks"]] == [[2], [0, 1, 3]]


def test_a_late_rank_in_torch(launch, python, env):
    job = launch(python, SOURCES / "job.py", "torch", "computes", env=env, stall=3)
    until(lambda: "ready 2" in job.output() or time.sleep(0.1))
    job.line(re.escape(f"warning: rank 2 is in {frames('job.py', 'computes', 'fetches', 'trains')}"))


def test_a_late_rank_in_fortran(launch, compiled):
    job = launch(compiled("mpifort", "job.f90", "-g", "-O2"), "sleeps", stall=0.3)
    assert f"(job.f90:{line_of('job.f90', 'sleeps')})" in job.warning(2)


def test_a_prebuilt_application_gives_the_functions_of_its_library(build, start, tmp_path):
    """Debian's LAMMPS is stripped, and all of it is in /usr/lib. Its rank 0 reads the input."""
    os.mkfifo(tmp_path / "input")
    command = [from_debian("lmp"), "-in", "input", "-log", "none"]
    job = start(build / "bin/tutti", "run", "-n", 2, *command, env={"TUTTI_STALL": 0.3}, cwd=tmp_path)
    wanted = (
        r"rank 0 is in \w*open\w* \([^()]*\), from LAMMPS_NS::LAMMPS::LAMMPS \(liblammps.so.0\), from 0x\w+ \(lmp\)"
    )
    until(lambda: re.search(wanted, job.output(2)), lambda: job.output(2))


def test_a_large_job_asks_along_its_tree(launch, program):
    job = launch(program, "sleeps", hosts=2, per_host=10, stall=2)
    assert frames("job.c", "sleeps", "fetches") in job.warning(2)
    assert [stack["ranks"] for stack in job.stalled("--stacks")["stacks"]] == [[2], [0, 1, *range(3, 20)]]


# ---- Where a stack is hard to get ----


def test_a_running_thread_is_stopped_only_on_request(launch, program, build):
    job = launch(build / "tests/deny", "perf_event_open", "--", program, "computes", stall=0.3)
    last_call = f"; its last MPI_Barrier was called in {frames('job.c', 'meets')}"
    assert re.fullmatch(f"rank 2's stack is not known: it is running.*{re.escape(last_call)}", job.warning(2))
    assert job.stalled()["places"] == [job.warning(2)]
    assert job.stalled("--stacks")["places"] == [f"rank 2 is in {frames('job.c', 'computes', 'fetches', 'trains')}"]


def test_no_other_thread_stands_in_for_one_that_is_running(launch, program, build):
    job = launch(build / "tests/deny", "perf_event_open", "--", program, "computes", "in-thread", stall=0.3)
    until(lambda: "MPI_Allreduce" in job.stalled()["verdict"])
    assert job.stalled()["places"] == [
        "rank 2's stack is not known: it is running, and would have to be stopped; "
        f"its last MPI_Barrier was called in {frames('job.c', 'works')}"
    ]
    assert job.stalled("--stacks")["places"][0].startswith(f"rank 2 is in {frames('job.c', 'computes', 'fetches')}")


def test_a_stack_that_ends_before_the_program_says_so(launch, program, tmp_path):
    (tmp_path / "libdw.so.1").touch()
    job = launch(program, "sleeps", env={"LD_LIBRARY_PATH": tmp_path}, stall=0.3)
    assert job.warning(2).endswith(
        ", from callers that are not known; its last MPI_Barrier was called in main (places)"
    )


def test_a_stopped_rank_is_read_by_another(launch, program):
    job = launch(program, "stops", hosts=2, stall=0.3)
    assert frames("job.c", "stops", "fetches", "trains") in job.warning(2)
    assert "which is stopped" in job.output(2)
    assert job.stalled("--stacks")["stacks"][0]["frames"][-1]["function"] == "main"
    assert ") T " in Path(f"/proc/{job.ranks[2].pid}/stat").read_text()


def test_a_stopped_rank_that_no_other_can_read(launch, program, unshare):
    job = launch(*unshare("--pid", "--fork", "--mount-proc"), "sh", "-c", '"$0" stops; :', program, hosts=4, stall=0.3)
    assert job.warning(2) == "rank 2's stack is not known: it does not answer"


@pytest.mark.parametrize("arenas", [0, 1])
def test_a_rank_that_is_stuck_in_malloc(launch, program, arenas):
    """With one arena, the service thread cannot allocate either, so another rank reads the stack."""
    job = launch(program, "allocates", env={"MALLOC_ARENA_MAX": arenas}, stall=0.3)
    assert frames("job.c", "allocates", "fetches", "trains") in job.warning(2)


def test_a_stripped_program_gives_offsets(launch, compiled, run, tmp_path):
    program = compiled("mpicc", "job.c", "-g", "-O2")
    run("strip", program, "-o", tmp_path / "stripped")
    offsets = re.findall(r"(0x\w+) \(stripped\)", launch(tmp_path / "stripped", "sleeps", stall=0.3).warning(2))
    assert run("addr2line", "-fe", program, *offsets[:2]).stdout.split()[::2][:2] == ["fetch_shard", "train_step"]


def test_names_stay_text(launch, mpi4py, tmp_path):
    job = launch(*mpi4py, "named", timeout=5, trace=tmp_path / "trace")
    place = f'rank 2 is in a"b\\?[2J?<é>%s (?%n.py:{line_of("job.py", "sleeps")})'
    assert place in job.errors(0)[0]
    assert place in json.loads((tmp_path / "trace").read_text())["traceEvents"][1]["name"]
    assert '  a"b\\?[2J?<é>%s (/x/?%n.py:' in job.status("--stacks")
    stacks = json.loads(job.status("--stacks", "--json"))["jobs"][0]["stacks"]
    assert stacks[0]["frames"][0]["function"] == 'a"b\\?[2J?<é>%s'


# ---- Mismatches and cycles ----


@pytest.mark.asan
@each_bed
def test_both_sides_of_a_mismatch_in_c(launch, program, hosts):
    odd, usual = (re.escape(frames("job.c", mark)) for mark in ("sums metrics", "sums loss"))
    for error in launch(program, "differs", hosts=hosts).errors(0, 1, 2, 3):
        assert re.search(rf"; rank 2 is in {odd}, from train_step [^;]*; rank 0 is in {usual}, from train_step ", error)


@each_bed
def test_a_side_that_has_gone_on_gives_its_call(launch, program, hosts):
    call = frames("job.c", "shares weights")
    assert (
        f"; rank 2 made the call in {call}; rank 0 is in {call}, "
        in launch(program, "goes-on", hosts=hosts).errors(0)[0]
    )


@pytest.mark.parametrize("interface", ["mpi4py", "torch"])
def test_both_sides_of_a_mismatch_in_python(launch, request, interface):
    command, env = request.getfixturevalue("mpi4py"), {}
    if interface == "torch":
        command, env = [request.getfixturevalue("python"), SOURCES / "job.py", "torch"], request.getfixturevalue("env")
    error = launch(*command, "differs", hosts=2, env=env).errors(1)[0]
    assert f"; rank 2 is in {frames('job.py', 'sums metrics')}, from train_step " in error
    assert f"; rank 0 is in {frames('job.py', 'sums loss')}, from train_step " in error


def test_both_sides_of_a_mismatch_in_fortran(launch, compiled):
    error = launch(compiled("mpifort", "job.f90", "-g", "-O2"), "differs").line("passed 3")
    for rank, mark in [(2, "sums metrics"), (0, "sums loss")]:
        assert re.search(rf"; rank {rank} is in \S*sum_loss \(job.f90:{line_of('job.f90', mark)}\)", error)


def test_a_cycle_gives_the_line_of_each_rank(launch, program):
    job = launch(program, "cycles", hosts=2)
    for rank in range(4):
        assert job.warning(rank) == f"rank {rank} is in {frames('job.c', 'receives', 'trains')}"


# ---- tutti status --stacks ----


@pytest.mark.asan
@each_bed
def test_equal_stacks_are_merged(launch, program, hosts):
    job = launch(program, "sleeps", hosts=hosts)
    late, waiting = job.stalled("--stacks")["stacks"]
    assert (late["ranks"], waiting["ranks"], waiting["who"]) == ([2], [0, 1, 3], "ranks 0-1,3")
    names = [frame["function"] for frame in waiting["frames"]]
    assert names[0].endswith("MPI_Allreduce") and names[1:4] == ["sum_loss", "train_step", "main"]
    assert waiting["frames"][2]["line"] == line_of("job.c", "steps")
    text = job.status("--stacks")
    assert re.search(
        rf"^rank 2 \(host \S+, pid {job.ranks[2].pid}\)\n(  .*\n)*  fetch_shard \(.*/job.c:\d+\)", text, re.M
    )
    assert "\nranks 0-1,3\n" in text
