"""src/stack on its own: the frames that it finds, and that the program cannot notice. tests/stack has the programs."""

import contextlib
import ctypes
import errno
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections import namedtuple
from pathlib import Path

import pytest

SOURCES = Path(__file__).parent / "stack"
CACHE = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")) / "tutti"
PROGRAM, LIBRARY, COMMUNICATION, RUNTIME = range(4)
ORDINARY_USER = {"user": 65534, "group": 65534, "extra_groups": []} if os.geteuid() == 0 else {}
PATIENCE = 30  # seconds
FORBIDDEN = "the kernel does not let its memory be read"

Frame = namedtuple("Frame", "owner line file function")
Stack = namedtuple("Stack", "is_python is_cut problem frames")


def line_of(source, name):
    lines = (SOURCES / source).read_text().splitlines()
    return next(number for number, line in enumerate(lines, 1) if re.search(rf"[*/#!] at {name}\b", line))


def own(stack):
    """The functions of the program's own frames."""
    return [frame.function for frame in stack.frames if frame.owner == PROGRAM]


def places(stack):
    return [(frame.function, Path(frame.file).name, frame.line) for frame in stack.frames if frame.owner == PROGRAM]


def wait_for(condition):
    deadline = time.monotonic() + PATIENCE
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.005)
    return result


def state_of(thread):
    return Path(f"/proc/{thread}/stat").read_text().rpartition(")")[2].split()[0]


class Subject:
    """A program that has the thread of tests/stack/driver.c."""

    def __init__(self, process):
        self.process, self.pid = process, process.pid
        line = process.stdout.readline()
        assert line.startswith(b"ready"), process.output(2)
        self.thread = int(line.split()[1])

    def ask(self, *keys, of=None, may_stop=False, timeout=PATIENCE):
        of = of or self
        self.process.stdin.write(
            f"{of.pid} {may_stop:d} {timeout} {' '.join(map(str, keys or [of.thread]))}\n".encode()
        )
        self.process.stdin.flush()

    def read_all(self, *keys, **options):
        self.ask(*keys, **options)
        stacks = []
        while (words := self.process.stdout.readline().decode().rstrip("\n").split("\t"))[0] != "end":
            assert words[0], self.process.output(2)
            if words[0] == "stack":
                stacks.append(Stack(words[1] == "1", words[2] == "1", words[3], []))
            else:
                stacks[-1].frames.append(Frame(int(words[1]), int(words[2]), *words[3:]))
        assert all(bool(stack.frames) != bool(stack.problem) for stack in stacks)
        return stacks

    def read(self, *keys, **options):
        return self.read_all(*keys, **options)[0]

    def read_until(self, is_right, **options):
        """The thread says that it is ready a moment before it is, and a loaded machine may keep it from running."""
        deadline = time.monotonic() + PATIENCE
        while not is_right(stack := self.read(**options)):
            assert time.monotonic() < deadline, stack
        return stack

    def asleep(self):
        wait_for(lambda: state_of(self.thread) == "S")
        return self


@pytest.fixture(scope="module")
def prefix(build):
    """A folder that any user can reach, with the driver, the reader and the sources."""
    with tempfile.TemporaryDirectory(prefix="tutti stacks ") as name:
        folder = Path(name)
        folder.chmod(0o755)
        shutil.copytree(SOURCES, folder, dirs_exist_ok=True)
        (folder / "tutti").mkdir()
        shutil.copy(build / "lib/tutti/tutti-stack", folder / "tutti")
        for file in ("libstack_driver.so", "stack_subject", "deny"):
            shutil.copy(build / "tests" / file, folder)
        yield folder


@pytest.fixture(scope="module")
def compiled(prefix):
    """compiled("gcc -O2 subject.c") gives the program."""

    def compiled(command):
        program = prefix / re.sub(r"\W", "", command)
        if not program.exists():
            words = [*command.split(), "-D_GNU_SOURCE", "-pthread", "-L.", "-lstack_driver", "-o", program]
            subprocess.run(words, cwd=prefix, check=True)
        return program

    return compiled


@pytest.fixture
def subject(prefix, start):
    """subject(*command, deny="", env={}) starts it as an ordinary user. The driver is found by a relative path."""

    def subject(*command, deny="", env=None, cwd=prefix, user=ORDINARY_USER):
        command = [prefix / "deny", *deny.split(), "--", *command]
        env = {"LD_LIBRARY_PATH": ".", "PYTHONDONTWRITEBYTECODE": 1} | (env or {})
        return Subject(start(*command, env=env, cwd=cwd, stdin=subprocess.PIPE, stdout=subprocess.PIPE, **user))

    return subject


# ---- C, C++ and Fortran ----


def c_places(way):
    names = {"fetch_shard": way, "load_batch": "load_batch", "train_step": "train_step", "main": "main"}
    return [(function, "subject.c", line_of("subject.c", name)) for function, name in names.items()]


C_CALLERS = ["fetch_shard", "load_batch", "train_step", "main"]
C_BUILDS = ["gcc -O0", "gcc -O2", "gcc -O2 -fno-omit-frame-pointer -no-pie", "clang -O0", "clang -O2"]


@pytest.mark.parametrize("compiler", C_BUILDS)
def test_c_gives_functions_and_lines_up_to_main(subject, compiled, compiler):
    program = compiled(f"{compiler} -g subject.c")
    for way in ("sleep", "pause"):  # only the first saves the frame pointer
        stack, site = subject(program, way, deny="perf_event_open ptrace").asleep().read_all(1 << 30, "site")
        assert places(stack) == c_places(way)
        assert (stack.is_python, stack.is_cut, stack.frames[0].owner) == (False, False, RUNTIME)
        assert places(site) == [("load_batch", "subject.c", line_of("subject.c", "site")), c_places(way)[2]]
    subject(program, "compute").read_until(lambda stack: places(stack) == c_places("compute"), may_stop=True)


@pytest.mark.parametrize("compiler", C_BUILDS[:3])
def test_unusual_frames_are_unwound_or_left_out(subject, compiled, compiler):
    def read(*arguments):
        return subject(compiled(f"{compiler} -g subject.c"), *arguments).asleep().read()

    assert own(read("signal")) == ["on_signal", *C_CALLERS]
    assert own(read("large")) == ["with_large_frame", *C_CALLERS]
    assert [frame.function for frame in read("pause", "thread").frames[-3:]] == C_CALLERS[:3]
    deep = read("recurse")
    assert (len(deep.frames), deep.is_cut, set(own(deep))) == (64, True, {"on_signal", "recurse"})
    stale = read("stale")
    assert (own(stale), stale.is_cut) in [(["revisit"], True), (["revisit", *C_CALLERS], False)]
    assert own(read("arguments")) == ["with_many_arguments", "aligned", *C_CALLERS]
    assert own(read("pointer")) == ["over_old_frames", *C_CALLERS]
    assert own(read("tail")) == ["over_old_frames", *["by_tail_call"] * ("-O0" in compiler), *C_CALLERS]


def test_a_blocked_thread_is_stopped_only_for_a_register_that_is_needed(subject, compiled):
    program = compiled("gcc -O0 -g subject.c")
    assert own(subject(program, "stale").asleep().read(may_stop=True)) == ["revisit", *C_CALLERS]
    refusing = subject(program, "stale", deny="ptrace").asleep().read(may_stop=True)
    assert (own(refusing), refusing.is_cut) == (["revisit"], True)
    sleeper = subject(program, "epoll").asleep()
    assert own(sleeper.read(may_stop=True)) == C_CALLERS
    assert own(sleeper.read()) == C_CALLERS


@pytest.mark.parametrize("level", ["-O0", "-O2"])
def test_cpp_names_have_no_parameters(subject, compiled, level):
    stack = subject(compiled(f"g++ {level} -g subject.cc")).asleep().read()
    assert places(stack)[0] == ("data::wait", "subject.cc", line_of("subject.cc", "wait"))
    assert own(stack)[1:3] == ["data::Loader::fetch", "data::Loader::operator+"]
    assert own(stack)[3:] in (["operator()", "main"], ["main::{lambda#1}::operator()", "main"])
    assert places(stack)[3][2] == line_of("subject.cc", "lambda")


@pytest.mark.parametrize("level", ["-O0", "-O2 -fno-inline"])
def test_fortran_names_are_those_of_the_source(subject, compiled, level):
    stack = subject(compiled(f"gfortran {level} -g subject.f90")).asleep().read()
    functions = ["shards::fetch_shard", "train_step", "train"]
    assert places(stack) == [(name, "subject.f90", line_of("subject.f90", name.split(":")[-1])) for name in functions]


def test_without_debug_information_there_are_symbols_and_then_offsets(subject, compiled, run):
    whole = compiled("gcc -O0 -g subject.c")
    named, stripped, linked, debug = (f"{whole}.{kind}" for kind in ("named", "stripped", "linked", "debug"))
    run("objcopy", "--strip-debug", whole, named)
    run("objcopy", "--strip-all", whole, stripped)
    run("objcopy", "--only-keep-debug", whole, debug)
    run("objcopy", "--strip-all", f"--add-gnu-debuglink={debug}", whole, linked)
    functions = ["fetch_shard", "train_step", "main"]
    assert places(subject(named, "pause").asleep().read()) == [(name, Path(named).name, 0) for name in functions]
    offsets = own(subject(stripped, "pause").asleep().read())
    found = re.findall(r":(\d+)", run("addr2line", "-ie", whole, *offsets).stdout)
    assert [int(line) for line in found] == [line for _, _, line in c_places("pause")]
    assert places(subject(linked, "pause").asleep().read()) == c_places("pause")


def test_a_program_that_was_rebuilt_meanwhile_keeps_its_lines(subject, compiled, prefix):
    copy = Path(shutil.copy(compiled("gcc -O2 -g subject.c"), prefix / "rebuilt"))
    program = subject(copy, "pause").asleep()
    copy.unlink()
    shutil.copy("/bin/true", copy)
    assert places(program.read()) == c_places("pause")


@pytest.fixture
def no_libdw(prefix):
    (prefix / "broken").mkdir(exist_ok=True)
    (prefix / "broken/libdw.so.1").touch()
    return {"LD_LIBRARY_PATH": f".:{prefix}/broken"}


def test_without_libdw_a_site_and_the_innermost_frame_have_symbols(subject, compiled, no_libdw):
    program = subject(compiled("gcc -O2 -g subject.c"), "pause", env=no_libdw).asleep()
    stack, site = program.read_all(program.thread, "site")
    assert (len(stack.frames), Path(stack.frames[0].file).name, stack.is_cut) == (1, "libc.so.6", True)
    assert own(site) == ["train_step"]


def test_info_says_what_is_missing(build, run, no_libdw, tmp_path):
    def components(folder, **options):
        return " ".join(run(folder / "bin/tutti", "info", **options).stdout.split())

    assert re.search(r"stacks on elfutils on 0\.\d+", components(build))
    assert re.search(r"elfutils off .*libdw.so.1: file too short", components(build, env=no_libdw))
    for file in ("bin/tutti", "lib/libtutti.so.0"):
        (tmp_path / file).parent.mkdir()
        shutil.copy(build / file, tmp_path / file)
    assert re.search(r"stacks off lib/tutti/tutti-stack is missing", components(tmp_path))


# ---- Running threads ----


def perf_is_allowed():
    """Unless a seccomp filter refuses the call, it gets as far as its null pointer."""
    ctypes.CDLL(None, use_errno=True).syscall({"x86_64": 298, "aarch64": 241}[os.uname().machine], None, 0, -1, -1, 0)
    return ctypes.get_errno() == errno.EFAULT and int(Path("/proc/sys/kernel/perf_event_paranoid").read_text()) <= 2


@pytest.mark.parametrize("way", ["compute", "yield", "clock", "stub", "nap"])
def test_a_running_thread_is_sampled_or_stopped(subject, prefix, way):
    program = prefix / "stack_subject"
    for deny in ["perf_event_open", *["ptrace"] * (perf_is_allowed() or way == "nap")]:
        running, may_stop = subject(program, way, deny=deny), deny != "ptrace"
        running.read_until(lambda stack: own(stack) == C_CALLERS, may_stop=may_stop)
        for _ in range(5):
            assert own(running.read_until(lambda stack: stack.frames, may_stop=may_stop)) == C_CALLERS
        running.process.kill()


def test_a_running_thread_is_not_stopped_without_leave(subject, prefix):
    program = subject(prefix / "stack_subject", "compute", deny="perf_event_open ptrace")
    program.read_until(lambda stack: stack.problem == "it is running, and would have to be stopped")
    assert program.read(may_stop=True).problem == "it is running, and the kernel does not let it be stopped"
    assert own(program.read("site")) == ["load_batch", "train_step"]


@pytest.mark.parametrize("level", ["-O0", "-O2"])
def test_another_process_that_is_stopped_stays_so(subject, compiled, level):
    program = compiled(f"gcc {level} -g subject.c")
    reader, other = subject(program, "pause"), subject(program, "compute", "granted")
    reader.read_until(lambda stack: places(stack) == c_places("compute"), of=other, may_stop=True)
    os.kill(other.pid, signal.SIGSTOP)
    wait_for(lambda: state_of(other.pid) == "T")
    assert places(reader.read(of=other, may_stop=True)) == c_places("compute")
    assert state_of(other.pid) == "T"
    other.process.kill()
    other.process.wait()
    assert reader.read(of=other).problem == "its process has ended"


def test_a_stop_keeps_what_yama_has_granted(subject, prefix):
    """Only tests/yama gives this a kernel that refuses anything."""
    scope = Path("/proc/sys/kernel/yama/ptrace_scope")
    is_restricted = scope.exists() and int(scope.read_text()) > 0
    reader = subject(prefix / "stack_subject", "pause")
    for twist, is_readable in [("", not is_restricted), ("granted", True)]:
        program = subject(prefix / "stack_subject", "compute", twist, deny="perf_event_open")
        program.read_until(lambda stack: own(stack) == C_CALLERS, may_stop=True)
        os.kill(program.pid, signal.SIGSTOP)
        wait_for(lambda pid=program.pid: state_of(pid) == "T")
        assert reader.read(of=program).problem == ("" if is_readable else FORBIDDEN)


# ---- No harm ----


@pytest.mark.asan
@pytest.mark.tsan
@pytest.mark.quick
def test_the_program_sees_no_signal_and_no_child(subject, prefix):
    program = subject(prefix / "stack_subject", "harm")
    for _ in range(5):
        program.read_until(lambda stack: "watch_for_harm" in own(stack))
    assert (program.process.poll(), program.process.output(2)) == (None, "")
    assert {Path(task, "children").read_text() for task in Path(f"/proc/{program.pid}/task").iterdir()} == {""}


def test_children_may_be_ignored(subject, prefix):
    assert own(subject(prefix / "stack_subject", "pause", "ignore-children").asleep().read()) == C_CALLERS


def test_a_thread_may_hold_the_lock_of_malloc(subject, prefix):
    stack = subject(prefix / "stack_subject", "malloc", env={"MALLOC_ARENA_MAX": 1}).asleep().read()
    assert own(stack) == ["block_in_write", "hold_malloc_lock", *C_CALLERS]


def test_a_process_that_forbids_reading_gets_a_problem(subject, prefix):
    stack = subject(prefix / "stack_subject", "pause", "undumpable").read(may_stop=True)
    assert stack.problem == FORBIDDEN


def test_under_valgrind_there_are_only_sites(subject, prefix):
    program = subject("valgrind", "-q", "--vgdb=no", prefix / "stack_subject", "pause")
    stack, site = program.read_all(program.thread, "site")
    assert (stack.problem, own(site)) == ("it runs under Valgrind", ["load_batch", "train_step"])


@pytest.fixture
def stuck(compiled, run):
    """A program whose separate debug file is a FIFO, on which the reader blocks."""
    whole = compiled("gcc -O2 -g subject.c")
    program, debug = Path(f"{whole}.stuck"), Path(f"{whole}.fifo")
    if not program.exists():
        debug.touch()
        run("objcopy", "--strip-debug", f"--add-gnu-debuglink={debug}", whole, program)
        debug.unlink()
        os.mkfifo(debug)
    return program


def stuck_reader(program):
    def find():
        for pid in program.process.family():
            with contextlib.suppress(OSError):
                if Path(f"/proc/{pid}/comm").read_text() == "tutti-stack\n" and state_of(pid) == "S":
                    return pid
        return None

    program.ask(timeout=1000)
    return wait_for(find)


def test_function_names_survive_the_timeout(subject, stuck):
    program = subject(stuck, "pause").asleep()
    program.read_until(lambda stack: own(stack) == ["fetch_shard", "train_step", "main"], timeout=0.5)
    assert program.read(timeout=1e-9).problem == "reading it took too long"
    wait_for(lambda: program.process.family() == [program.pid])


@pytest.mark.parametrize("end", [signal.SIGKILL, signal.SIGUSR2], ids=["exit", "exec"])
def test_the_reader_inherits_nothing_and_ends_with_the_program(subject, stuck, end):
    program = subject(stuck, "pause", "exec", env={"LD_PRELOAD": "libm.so.6", "DEBUGINFOD_URLS": " "}).asleep()
    reader = stuck_reader(program)
    if os.geteuid() == 0:  # the reader is not dumpable
        assert Path(f"/proc/{reader}/environ").read_text() == "LD_LIBRARY_PATH=.\0"
        for helper in set(program.process.family()) - {program.pid}:
            assert not [link for link in Path(f"/proc/{helper}/fd").iterdir() if "pipe:" in str(link.readlink())]
    os.kill(program.pid, end)
    wait_for(lambda: set(program.process.family()) <= {program.pid})


# ---- Python ----


def find_pythons():
    """This one and those that setup.sh installs, most of them only for --full."""
    yield pytest.param(sys.executable, id="own")
    yield from (pytest.param(python, id="conda") for python in CACHE.glob("mpi4py/bin/python"))
    for python in sorted(CACHE.glob("python-*/bin/python")):
        yield pytest.param(python, id=python.parts[-3], marks=pytest.mark.full)


@pytest.fixture
def script(subject, prefix, no_libdw):
    """Python's frames need none of libdw, perf and ptrace. Only root may reach some of the interpreters."""

    def script(python, *arguments, file="subject.py", env=no_libdw):
        user = ORDINARY_USER if str(python).startswith("/usr/") else {}
        command = [python, prefix / file, "./libstack_driver.so", *arguments]
        return subject(*command, deny="perf_event_open ptrace process_vm_readv", env=env, user=user)

    return script


def python_places(way):
    names = {"fetch_shard": way, "train_step": "train_step", "<module>": "main"}
    return [(function, "subject.py", line_of("subject.py", name)) for function, name in names.items()]


@pytest.mark.parametrize("python", list(find_pythons()))
def test_python_gives_its_own_frames(script, prefix, python):
    for way in ("sleep", "compute", "hold"):
        program = script(python, way)
        stack = program.read_until(lambda stack, way=way: places(stack) == python_places(way))
        assert (stack.is_python, stack.is_cut, len(stack.frames)) == (True, False, 3)
        program.process.kill()

    program = script(python, "compute", "thread")
    program.read_until(lambda stack: places(stack) == python_places("compute")[:2])
    program.process.kill()

    program = script(python, "calls")
    program.read_until(lambda stack: "fibonacci" in own(stack))
    for _ in range(10):
        stack = program.read()
        assert (set(own(stack)[:-3]), places(stack)[-3:]) == ({"fibonacci"}, python_places("calls"))
    program.process.kill()

    callers = ["fetch_shard", "train_step", "<module>"]
    shutil.copy(SOURCES / "subject.py", prefix / f"{'é' * 60}.py")
    stack = script(python, "names", file=f"{'é' * 60}.py").asleep().read()
    assert (own(stack), stack.frames[0].file) == (["größe", "读取𠀀", *callers], f"...{'é' * 48}.py")
    assert own(script(python, "generator").asleep().read()) == ["batches", "__init__", "__init__", *callers]
    stack = script(python, "queue").read_until(lambda stack: stack.frames[0].function == "wait")
    assert [frame.owner for frame in stack.frames] == [LIBRARY] * 2 + [PROGRAM] * 3
    stack = script(python, "recurse").asleep().read()
    assert (own(stack), stack.is_cut) == (["recurse"] * 64, True)


@pytest.mark.parametrize(
    ("module", "owner"),
    [
        ("site-packages/torch/distributed/distributed_c10d", COMMUNICATION),
        ("site-packages/mpi4py/run", LIBRARY),
        ("tutti_ccl/call", COMMUNICATION),
    ],
)
def test_a_python_frame_is_owned_by_its_package(script, prefix, module, owner):
    file = prefix / f"{module}.py"
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text("def call(function):\n    function()\n")
    program = script(sys.executable, "import", file.stem, env={"PYTHONPATH": file.parent})
    assert [frame.owner for frame in program.asleep().read().frames[:3]] == [PROGRAM, owner, PROGRAM]


def test_a_native_thread_of_python_gives_native_frames(script, subject, prefix):
    program = script(sys.executable, "sleep", "granted", env={}).asleep()
    (other,) = {int(task.name) for task in Path(f"/proc/{program.pid}/task").iterdir()} - {program.thread}
    wait_for(lambda: state_of(other) == "S")
    native, python = subject(prefix / "stack_subject", "pause").read_all(other, program.thread, of=program)
    assert (native.is_python, own(native), places(python)) == (False, ["serve"], python_places("sleep"))
