"""`tutti run`, with shell and Python programs as its ranks."""

import contextlib
import os
import pty
import random
import re
import select
import shutil
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest

CORES = sorted(os.sched_getaffinity(0))[:2]
IDLE = "echo ready; while :; do sleep 0.05; done"


def sh(script):
    return "sh", "-c", script


def python(script):
    return sys.executable, "-Sc", f"import os, sys, time\nrank = int(os.environ['RANK'])\n{script}"


def lines(text):
    return sorted(text.splitlines())


def until(condition, what, seconds=30):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, f"never happened: {what}"
        time.sleep(0.01)


def await_text(process, text, count=1, stream=1):
    until(lambda: process.output(stream).count(text) >= count, f"{count} times {text!r}")


def state(pid):
    with contextlib.suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0]
    return None


def alive(pid):
    return state(pid) not in (None, "Z")


@pytest.fixture
def tutti(build):
    return build / "bin/tutti"


@pytest.fixture
def launch(tutti, start):
    return lambda *words, **options: start(tutti, "run", *words, **options)


# ---- What a rank is given


def test_variables(job):
    script = "echo $RANK $WORLD_SIZE $LOCAL_RANK $LOCAL_WORLD_SIZE $GROUP_RANK $MASTER_ADDR ${TUTTI_RESPAWNED-no} $MINE"
    inherited = {"RANK": 7, "WORLD_SIZE": 9, "GROUP_RANK": 2, "TUTTI_RESPAWNED": 1, "MINE": "kept"}
    result = job(3, *sh(script), env=inherited)
    assert lines(result.stdout) == [f"{rank} 3 {rank} 3 0 127.0.0.1 no kept" for rank in range(3)]
    assert result.stderr == ""


def test_secret_is_fresh_unless_given(job):
    first, second = (set(job(2, "printenv", "TUTTI_SECRET").stdout.split()) for _ in range(2))
    assert len(first) == len(second) == 1 and first != second and len(first.pop()) == 64
    assert job(1, "printenv", "TUTTI_SECRET", env={"TUTTI_SECRET": "mine"}).stdout == "mine\n"


def test_ports_are_reserved_and_usable(launch, job):
    process = launch("-n", 1, *sh("echo $MASTER_PORT $TUTTI_MASTER_PORT; " + IDLE))
    await_text(process, "ready")
    ports = [int(word) for word in process.output().split()[:2]]
    assert ports[0] != ports[1]
    for port in ports:
        with socket.socket() as plain, pytest.raises(OSError, match="in use"):
            plain.bind(("127.0.0.1", port))
        socket.create_server(("127.0.0.1", port)).close()


def test_several_programs(launch):
    a, b = (sh(f"echo {name} $RANK $WORLD_SIZE $0") for name in "ab")
    result = launch(*a, "-n", ":", "-n2", *b, "--tag", ":", "--", *a, "x y").finish()
    assert lines(result.stdout) == ["a 0 4 -n", "a 3 4 x y", "b 1 4 --tag", "b 2 4 --tag"]


def test_nodes(launch):
    script = "echo $RANK $WORLD_SIZE $LOCAL_RANK $MASTER_ADDR $MASTER_PORT $TUTTI_MASTER_PORT ${TUTTI_SECRET-no} $(cat)"
    flags = ["-n", 2, "--nnodes", 3, "--node-rank=1", "--master"]
    result = launch(*flags, "[::1]:5000", *sh(script), input="not for this node").finish()
    assert lines(result.stdout) == ["2 6 0 ::1 5000 5001 no", "3 6 1 ::1 5000 5001 no"]
    result = launch(*flags, "localhost:5000", *sh(script), env={"TUTTI_MASTER_PORT": 7, "TUTTI_SECRET": "s"}).finish()
    assert lines(result.stdout) == ["2 6 0 localhost 5000 7 s", "3 6 1 localhost 5000 7 s"]


def test_only_rank_0_gets_input(job):
    text = "0123456789\n" * 100_000
    assert lines(job(3, *sh("echo $RANK $(wc -c)"), input=text).stdout) == [f"0 {len(text)}", "1 0", "2 0"]


def test_ranks_inherit_nothing_of_the_launcher(job, run):
    for command in (["ls", "/proc/self/fd"], ["grep", "-E", "^Sig(Blk|Ign)", "/proc/self/status"]):
        assert lines(job(2, "--keep-mpi", *command).stdout) == lines(run(*command).stdout * 2)
    descriptors = job(2, "sh", "-c", "ls /proc/self/fd | grep -vx $PMI_FD").stdout
    assert lines(descriptors) == lines(run("ls", "/proc/self/fd").stdout * 2)


def test_closed_descriptors_and_ignored_sigchld(tutti, run):
    script = 'trap "" CHLD; exec "$0" run -n 2 sh -c "cat && echo && exit 5" <&- >&-'
    assert run("bash", "-c", script, tutti, check=False).returncode == 5


@pytest.mark.parametrize("ranks", [300, pytest.param(1024, marks=pytest.mark.full)])
def test_many_ranks_under_a_low_descriptor_limit(tutti, run, ranks):
    result = run(*sh(f'ulimit -Sn 64; exec "$0" run -n {ranks} sh -c "echo \\$RANK; exec sleep 1"'), tutti)
    assert sorted(map(int, result.stdout.split())) == list(range(ranks))


def test_hard_descriptor_limit_is_explained(tutti, run):
    result = run(*sh('ulimit -n 64; exec "$0" run -n 100 true'), tutti, check=False)
    assert result.returncode == 1 and "ulimit -Hn" in result.stderr


# ---- Binding


@pytest.mark.parametrize(
    ("topology", "allowed", "flags", "expected"),
    [
        ("core:2 pu:1", [0, 1], [], [[0], [1]]),
        ("core:2 pu:1", [0, 1], ["-n", 1], [[0, 1]]),
        ("core:2 pu:1", [0, 1], ["-n", 3], [[0, 1]] * 3),
        ("core:2 pu:1", [0, 1], ["-n", 4], [[0], [1]] * 2),
        ("core:2 pu:1", [0, 1], ["--bind", "none"], [[0, 1]] * 2),
        ("core:2 pu:1", [0, 1], ["--bind", "Core", "-n", 3], [[0], [1], [0]]),
        ("core:2 pu:1", [1], [], [[1]]),
        ("core:2 pu:1", [1], ["--bind", "core", "-n", 2], [[1], [1]]),
        ("core:1 pu:2", [0, 1], [], [[0, 1]]),
    ],
)
def test_binding(tutti, run, topology, allowed, flags, expected):
    if len(CORES) < 2:
        pytest.skip("needs two processors")
    env = {"HWLOC_SYNTHETIC": f"{topology}(indexes={CORES[0]},{CORES[1]})", "HWLOC_THISSYSTEM": 1}
    show = python("print(rank, sorted(os.sched_getaffinity(0)))")
    result = run("taskset", "-c", ",".join(str(CORES[i]) for i in allowed), tutti, "run", *flags, *show, env=env)
    assert lines(result.stdout) == [f"{rank} {[CORES[i] for i in cores]}" for rank, cores in enumerate(expected)]


# ---- Output


@pytest.mark.parametrize("stderr", [{}, {"stderr": subprocess.STDOUT}], ids=["apart", "merged"])
def test_lines_stay_whole(job, seed, stderr):
    script = f"""
import random
random.seed({seed} + rank)
for fd in 1, 2:
    text = "".join(f"{{fd}} {{i}} " + str(rank) * (i * i % 9000) + "\\n" for i in range(200)).encode()
    while text:
        text = text[os.write(fd, text[:random.choice([1, 7, 300, 5000])]):]
        os.sched_yield()
"""
    result = job(5, "--tag", *python(script), **stderr)
    got = (result.stdout + result.stderr).splitlines()
    assert len(got) == 2000 and (stderr or all(line[4] == "1" for line in result.stdout.splitlines()))
    for rank in range(5):
        for fd in 1, 2:
            expected = [f"[{rank}] {fd} {i} " + str(rank) * (i * i % 9000) for i in range(200)]
            assert [line for line in got if line.startswith(f"[{rank}] {fd} ")] == expected


def test_a_pause_does_not_split_a_line(job):
    assert lines(job(3, *sh("printf $RANK; sleep 0.5; echo $RANK")).stdout) == ["00", "11", "22"]


def test_lines_longer_than_the_buffer_stay_whole(job):
    result = job(3, *python("print(str(rank) * 12_000_000)"))
    assert [(set(line), len(line)) for line in lines(result.stdout)] == [({rank}, 12_000_000) for rank in "012"]


def test_an_endless_line_does_not_block_the_others(launch):
    process = launch(*sh("head -c 9000000 /dev/zero; sleep 99"), ":", *sh("while :; do echo other; sleep 0.1; done"))
    await_text(process, "\0\nother\n")


def test_missing_final_newline(job):
    assert job(1, "printf", "a").stdout == "a"
    assert job(3, "printf", "a").stdout == "a\na\na"
    assert lines(job(2, "--tag", "printf", "a").stdout) == ["[0] a", "[1] a"]


def test_binary_output_of_one_rank_is_unchanged(job, tmp_path, seed):
    data = random.Random(seed).randbytes(2_000_000)
    (tmp_path / "data").write_bytes(data)
    with (tmp_path / "copy").open("wb") as copy:
        job(1, "cat", tmp_path / "data", ":", "true", stdout=copy)
    assert (tmp_path / "copy").read_bytes() == data


def test_progress_bar_shows_at_once(launch):
    bar = sh("printf '\\r10%%'; read _; printf '\\r20%%\\r\\n'")
    process = launch("--tag", *bar, ":", "true", stdin=subprocess.PIPE)
    await_text(process, "10%")
    process.stdin.close()
    assert process.finish().stdout == "[0] \r[0] 10%\r[0] 20%\r\n"


def test_closed_output_ends_the_job(launch):
    process = launch("-n", 2, "yes", stdout=subprocess.PIPE)
    assert process.stdout.readline() == b"y\n"
    process.stdout.close()
    assert process.finish(check=False).returncode == 128 + signal.SIGPIPE


def test_full_disk_is_an_error(job):
    with open("/dev/full", "w") as full:
        result = job(1, "echo", stdout=full, check=False)
    assert result.returncode == 1 and "No space left on device" in result.stderr


@pytest.mark.parametrize("blocking", [True, False])
def test_slow_reader_loses_nothing_and_memory_stays_small(launch, blocking):
    reader, writer = os.pipe()
    os.set_blocking(writer, blocking)
    process = launch("-n", 2, *sh("echo $PPID >&2; head -c 200000000 /dev/zero; sleep 0.1"), stdout=writer)
    os.close(writer)
    await_text(process, "\n", stream=2)
    time.sleep(0.5)
    status = Path(f"/proc/{process.output(2).split()[0]}/status").read_text()
    assert int(re.search(r"VmHWM:\s*(\d+)", status)[1]) < 100_000
    with open(reader, "rb") as output:
        assert sum(chunk.count(0) for chunk in iter(lambda: output.read(1 << 20), b"")) == 400_000_000
    process.finish()


def test_stalled_reader_delays_neither_verdict_nor_signal(launch):
    process = launch("yes", ":", *sh("exit 4"), stdout=subprocess.PIPE)
    await_text(process, "exited with status 4", stream=2)
    process.terminate()
    assert process.finish(check=False).returncode == 4
    process.stdout.close()


# ---- Failure


@pytest.mark.quick
def test_first_failure_ends_the_job(launch):
    others = sh("trap 'echo term >&2' TERM; sleep 0.5; printf 'last words' >&2; while :; do sleep 1; done 2>/dev/null")
    began = time.monotonic()
    process = launch(*sh("sleep 0.5; exit 9"), ":", *sh("exit 3"), ":", *others)
    result = process.finish(check=False)
    assert result.returncode == 3 and time.monotonic() - began > 2 and not process.family()
    assert re.fullmatch(r"last words.*\ntutti run: rank 1 \(sh, pid \d+\) exited with status 3\n", result.stderr)


def test_death_by_signal_is_named(job):
    result = job(2, *sh("[ $RANK = 0 ] || kill -KILL $$"), check=False)
    assert result.returncode == 137
    assert re.fullmatch(r"tutti run: rank 1 \(sh, pid \d+\) was killed by signal 9 \(Killed\)\n", result.stderr)


def test_first_failure_is_found_among_deaths_seen_together(launch):
    process = launch("-n", 3, *sh("trap 'exit 1$RANK' USR1; echo $RANK $$ $PPID; " + IDLE))
    await_text(process, "ready", 3)
    ranks = [[int(word) for word in line.split()[1:]] for line in lines(process.output())[:3]]
    keeper = ranks[0][1]
    os.kill(keeper, signal.SIGSTOP)
    for rank in 2, 0, 1:
        os.kill(ranks[rank][0], signal.SIGUSR1)
        until(lambda rank=rank: not alive(ranks[rank][0]), "a rank's exit")
    os.kill(keeper, signal.SIGCONT)
    assert process.finish(check=False).returncode == 12


def test_keep_going(job):
    result = job(3, "--keep-going", *sh("[ $RANK = 1 ] && exit 6; sleep 3.3; echo $RANK"), check=False)
    assert result.returncode == 6 and lines(result.stdout) == ["0", "2"]
    assert re.fullmatch(r"tutti run: rank 1 .* exited with status 6\n", result.stderr)


@pytest.mark.parametrize(
    ("first", "second", "status"),
    [("kill -9 $$", "exit 0", 0), ("kill -9 $$", "exit 6", 6), ("kill -9 $$", "kill $$", 137), ("exit 5", "exit 0", 5)],
)
def test_with_ft_a_kill_counts_only_if_no_rank_succeeds(job, first, second, status):
    script = f"[ $RANK = 0 ] && {first}; sleep 3.3; echo $TUTTI_WITH_FT; {second}"
    result = job(2, "--with-ft", "ulfm", *sh(script), check=False)
    assert (result.returncode, result.stdout) == (status, "ulfm\n")
    assert result.stderr.startswith("tutti run: rank 0 ")


def test_respawn(launch):
    script = 'printf "$RANK ${TUTTI_RESPAWNED-0}"; [ $RANK = 0 -o "$TUTTI_RESPAWNED" = 2 ] || { sleep 99 & kill $$; }'
    process = launch("-n", 2, "--respawn", *sh(script))
    result = process.finish()
    assert lines(result.stdout) == ["0 0", "1 0", "1 1", "1 2"] and not process.family()
    assert re.fullmatch(r"(tutti run: rank 1 .* signal 15 .*; starting it again\n){2}", result.stderr)


def test_respawn_is_bounded(job):
    result = job(1, "--respawn", *sh("echo; exit 8"), check=False)
    assert result.returncode == 8 and result.stdout == "\n" * 11 and "too often" in result.stderr.splitlines()[-1]


# ---- Signals, and what is left behind


@pytest.mark.parametrize("name", ["HUP", "INT", "TERM", "USR1", "USR2"])
def test_signal_reaches_each_rank_once(launch, name):
    script = f"""
import signal
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIG{name}])
print("ready", flush=True)
signal.sigwait([signal.SIG{name}])
print("again" if signal.sigtimedwait([signal.SIG{name}], 0.2) else "once")
"""
    number = signal.Signals[f"SIG{name}"]
    process = launch("-n", 2, *python(script), preexec_fn=lambda: signal.signal(number, signal.SIG_DFL))
    await_text(process, "ready", 2)
    os.killpg(process.pid, number)
    assert lines(process.finish().stdout) == ["once", "once", "ready", "ready"]


def test_signal_reaches_a_wrapped_program_which_may_take_its_time(launch):
    process = launch("-n", 1, "--respawn", *sh(f"sh -c \"trap 'sleep 1.3; echo saved; exit' TERM; {IDLE}\"; true"))
    await_text(process, "ready")
    process.terminate()
    result = process.finish(check=False)
    assert result.returncode == 128 + signal.SIGTERM and result.stdout == "ready\nsaved\n"


def test_checkpoint_on_sigterm_may_take_long_and_a_daemon_is_not_waited_for(launch):
    script = f"(setsid sleep 60 &); sh -c \"trap 'sleep 11.5; echo saved; exit' TERM; {IDLE}\"; true"
    process = launch("-n", 1, *sh(script))
    await_text(process, "ready")
    process.terminate()
    result = process.finish(timeout=30, check=False)
    assert (
        result.stdout == "ready\nsaved\n"
        and result.stderr.count("a child of rank 0 still runs 10 s after SIGTERM") == 1
    )


@pytest.mark.parametrize(("grace", "repeat"), [(["--grace", 1], False), (["--grace", 999], True), ([], True)])
def test_ranks_that_ignore_a_signal_are_killed(launch, grace, repeat):
    process = launch("-n", 2, *grace, *sh("trap '' TERM; " + IDLE))
    await_text(process, "ready", 2)
    process.terminate()
    if repeat:
        until(lambda: process.terminate() or process.poll() is not None, "the end")
    result = process.finish(check=False)
    assert result.returncode == 128 + signal.SIGTERM and "did not exit" in result.stderr and not process.family()


@pytest.mark.parametrize("victim", ["launcher", "group", "keeper", "nobody"])
def test_no_process_is_left(launch, victim):
    script = "echo $PPID $$; sleep 60 & echo $!; (setsid sh -c 'echo $$ ready; exec sleep 60' &); [ $RANK = 0 ] && cat"
    process = launch("-n", 2, *sh(script + "; true"), stdin=subprocess.PIPE)
    await_text(process, "ready", 2)
    pids = [int(word) for word in process.output().split() if word != "ready"]
    if victim == "nobody":
        process.stdin.close()
    else:
        os.kill({"launcher": process.pid, "group": -process.pid, "keeper": pids[0]}[victim], signal.SIGKILL)
    status = process.finish(check=False).returncode
    assert status == {"nobody": 0, "keeper": 137}.get(victim, -signal.SIGKILL)
    until(lambda: not any(map(alive, pids)), "the end of all descendants", seconds=10)
    process.stdin.close()


class Terminal:
    """An interactive shell on a pseudo-terminal."""

    def __init__(self, start, tutti):
        self.fd, far_end = pty.openpty()
        self.unread = ""
        env = {"PS1": "shell> ", "TERM": "dumb", "HISTFILE": "", "T": tutti}
        shell = ["env", "--default-signal", "bash", "--norc", "-i"]
        start(*sh(f'exec "$@" <>{os.ttyname(far_end)} >&0 2>&0'), "sh", *shell, env=env)
        self.expect("shell> ")
        os.close(far_end)

    def type(self, text):
        os.write(self.fd, text.encode())

    def expect(self, pattern):
        while not (match := re.search(pattern, self.unread, re.DOTALL)):
            assert select.select([self.fd], [], [], 30)[0], f"no {pattern!r} in {self.unread!r}"
            self.unread += os.read(self.fd, 4096).decode()
        self.unread = self.unread[match.end() :]
        return match


@pytest.fixture
def terminal(start, tutti):
    terminal = Terminal(start, tutti)
    yield terminal
    os.close(terminal.fd)


def test_terminal_prompt_input_and_line_buffering(terminal):
    script = '[ -t 1 ] && echo tty$RANK; [ $RANK = 1 ] || { printf "name$RANK? "; read n; echo hello $n; }'
    terminal.type(f"$T run -n 2 sh -c '{script}'\n")
    terminal.expect(r"(?=.*tty0\r\n)(?=.*tty1\r\n).*name0\? ")
    terminal.type("world\n")
    terminal.expect("hello world\r\nshell> ")


def test_terminal_keys(terminal):
    terminal.type("$T run -n 2 sh -c 'echo pid=$$; exec sleep 99'\n")
    pids = [terminal.expect(r"pid=(\d+)\r")[1] for _ in range(2)]
    terminal.type("\x1a")
    terminal.expect("Stopped.*shell> ")
    until(lambda: all(state(pid) == "T" for pid in pids), "Ctrl-Z")
    terminal.type("fg\n")
    until(lambda: all(state(pid) == "S" for pid in pids), "fg")
    terminal.type("\x03")
    terminal.expect("killed by signal 2.*shell> ")
    assert not any(map(alive, pids))


def test_terminal_interrupt_leaves_a_shell_loop(terminal):
    terminal.type("for i in 1 2; do $T run -n 2 sh -c 'echo rank$RANK; exec sleep 99'; done\n")
    terminal.expect("(?=.*rank0)(?=.*rank1)")
    terminal.type("\x03")
    terminal.expect("killed by signal 2.*shell> ")


def test_suspend_with_no_shell_does_not_freeze_the_job(launch):
    process = launch("-n", 1, *sh("trap 'echo continued' CONT; " + IDLE))
    await_text(process, "ready")
    process.send_signal(signal.SIGTSTP)
    await_text(process, "continued")


def test_another_rank_at_the_terminal_is_reported(terminal):
    terminal.type("$T run true : cat /dev/tty\n")
    terminal.expect("rank 1 is stopped")


# ---- Mistakes


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("", "no program to run"),
        ("true :", "no program to run after ':'"),
        ("-n", "-n needs a value"),
        ("-n true", "-n must be a whole number"),
        ("-n 0 true", "from 1 to"),
        ("-n 99999999999999999999 true", "-n must be a whole number"),
        ("-n 1000 true : -n 25 true", "1025 ranks are too many for one host: the limit is 1024"),
        ("-np 2 true", "did you mean '-n'"),
        ("--keep_going true", "did you mean '--keep-going'"),
        ("--x\x1b[2Jyz true", "unknown option '--x?[2Jyz'"),
        ("--tag=1 true", "--tag takes no value"),
        ("--bind socket true", "none or core"),
        ("--with-ft always true", "ulfm or no"),
        ("--with-ft ulfm --respawn true", "--respawn cannot be used with --with-ft"),
        ("--as ucc true", "nccl, mccl, mpi, mpich, openmpi or gloo"),
        ("--nnodes 2 --master a:1 true", "needs --node-rank"),
        ("--nnodes 2 --node-rank 0 true", "needs --master"),
        ("--nnodes 2 --node-rank 2 --master a:1 true", "less than --nnodes"),
        ("--nnodes 1000000 --node-rank 0 --master a:1 -n 2 true", "the limit is 1048576"),
        ("--master a true", "HOST:PORT"),
        ("--master ::1:80 true", "[ADDRESS]:PORT"),
        ("--master [::1:80 true", "[ADDRESS]:PORT"),
        ("--master a:65535 true", "from 1 to 65534"),
        ("--hostfile x --respawn true", "--respawn cannot be used with --hostfile"),
        ("--hostfile /no/such true", "No such file"),
        ("--hostfile / true", "Is a directory"),
    ],
)
def test_bad_command_line(launch, words, message):
    result = launch(*words.split()).finish(check=False)
    assert result.returncode == 2 and message in result.stderr and result.stderr.count("\n") == 1


@pytest.mark.parametrize(
    ("program", "status", "message"),
    [
        ("no-such-program", 127, "not in PATH"),
        ("./no-such-program", 127, "No such file"),
        ("windows", 127, "put ./ in front"),
        ("./windows", 127, "carriage return"),
        ("./text", 126, "Permission denied"),
    ],
)
def test_program_that_cannot_run(launch, tmp_path, program, status, message):
    (tmp_path / "text").write_text("")
    (tmp_path / "windows").write_bytes(b"#!/bin/sh\r\n")
    (tmp_path / "windows").chmod(0o755)
    process = launch("--respawn", "sleep", 99, ":", "-n", 4, program, cwd=tmp_path)
    result = process.finish(check=False)
    assert result.returncode == status and not process.family()
    assert re.fullmatch(f"tutti run: cannot run '{program}': .*{message}.*\n", result.stderr)


def test_command_help_and_hint(tutti, run):
    assert "--hostfile FILE" in run(tutti, "help", "run").stdout and "run" in run(tutti, "--help").stdout
    assert re.fullmatch(r"tutti \d+\.\d+\.\d+\n", run(tutti, "--version").stdout)
    assert "did you mean 'run'" in run(tutti, "rnu", check=False).stderr


# ---- Faces


@pytest.fixture
def prefix(build, tmp_path):
    """An installation with no faces."""
    for folder in "bin", "lib":
        (tmp_path / folder).mkdir()
    shutil.copy(build / "bin/tutti", tmp_path / "bin")
    for library in build.glob("lib/libtutti.so*"):
        (tmp_path / "lib" / library.name).symlink_to(library)
    return tmp_path


def test_missing_face(prefix, run):
    result = run(prefix / "bin/tutti", "run", "--as", "mccl", "true", check=False)
    assert result.returncode == 1 and "does not have that face" in result.stderr and "libmccl.so.2" in result.stderr


def test_as_gloo_sets_a_variable_and_loads_nothing(prefix, run):
    command = prefix / "bin/tutti", "run", "--as", "Gloo"
    show = sh('echo "$TUTTI_AS $LD_PRELOAD $LD_LIBRARY_PATH $ASAN_OPTIONS"')
    env = {"LD_PRELOAD": "", "LD_LIBRARY_PATH": "/x", "ASAN_OPTIONS": "verbosity=0"}
    assert run(*command, "--keep-mpi", "-n", 2, *show, env=env).stdout == "gloo  /x verbosity=0\n" * 2
    assert run(*command, *show, env={**env, "PMI_RANK": 0}).stdout == "gloo  /x verbosity=0\n"


def test_as_gloo_in_a_list_and_through_mpirun(build, job, run):
    assert re.fullmatch(r"gloo .*libnccl.*\n", job(1, "--as", "nccl,gloo", *sh("echo $TUTTI_AS $LD_PRELOAD")).stdout)
    assert run(build / "lib/tutti/mpi/bin/mpirun", "--as", "gloo", "-n", 1, "printenv", "TUTTI_AS").stdout == "gloo\n"
    assert job(1, *sh("echo ${TUTTI_AS-no}")).stdout == "no\n"


def test_group_rank_is_the_hosts_number(job):
    flags = "--nnodes", 3, "--node-rank", 2, "--master", "127.0.0.1:1"
    assert lines(job(2, *flags, *sh("echo $RANK $GROUP_RANK")).stdout) == ["4 2", "5 2"]


def test_face_beats_a_programs_own_run_path(prefix, run):
    def compile_c(source, output, *flags):
        output.parent.mkdir(parents=True, exist_ok=True)
        run("cc", "-o", output, "-xc", "-", "-xnone", *flags, input=source)

    theirs, ours, program = prefix / "vendor/libnccl.so.2", prefix / "lib/tutti/nccl/libnccl.so.2", prefix / "program"
    for library in theirs, ours:
        source = f'const char *who(void) {{ return "{library.parent.name}"; }}'
        compile_c(source, library, "-shared", "-fPIC", "-Wl,-soname,libnccl.so.2")
    source = "int puts(const char *); const char *who(void); int main(void) { puts(who()); }"
    compile_c(source, program, theirs, f"-Wl,--disable-new-dtags,-rpath,{theirs.parent}")

    command = prefix / "bin/tutti", "run", "--as", "nccl"
    assert run(program).stdout == "vendor\n"
    assert run(*command, "--keep-mpi", "-n", 2, program).stdout == "nccl\nnccl\n"
    assert run(*command, program, env={"PMI_RANK": 0}).stdout == "nccl\n"
    result = run(*command, *sh("echo $PPID ${RANK-no} $LD_LIBRARY_PATH"), env={"PMIX_RANK": 3, "LD_LIBRARY_PATH": "/x"})
    assert result.stdout == f"{os.getpid()} no {ours.parent}:/x\n"


# ---- Hostfiles


@pytest.fixture
def hand_over(launch, tmp_path):
    """Hands a hostfile to a launcher that only shows its arguments and the hosts that it is given."""

    def hand_over(launcher, text, *flags, **env):
        (tmp_path / "hosts").write_bytes(text if isinstance(text, bytes) else text.encode())
        (tmp_path / launcher).write_text('#!/bin/sh\nshift; /bin/cat "$1"; shift; echo "$*"\n')
        (tmp_path / launcher).chmod(0o755)
        process = launch("--hostfile", tmp_path / "hosts", *flags, "program", env={"PATH": tmp_path, **env})
        return process.finish(check=False)

    return hand_over


@pytest.mark.parametrize(
    "text",
    [
        "a:2\nb.example\n",
        "a slots=2\nb.example slots=1",
        "a\nb.example\nA\n",
        "# hosts\ra:2\rb.example\r",
        "\ufeff# hosts\r\n\r\n  a : 2  # two\r\n\tb.example\t\r\n",
        "/* a\n * comment */ a SLOTS = 2 // two /*\nb.example /**/ cpu=1\n",
        "a max-slots=2\nb.example:1 slots=1\n",
    ],
)
def test_hostfile_formats(build, hand_over, text):
    command = f"-n 3 {build}/bin/tutti run --as=mpi program"
    assert hand_over("mpiexec.hydra", text).stdout == f"a:2\nb.example:1\n{command}\n"


def test_hostfile_carries_as_gloo(build, hand_over):
    result = hand_over("mpiexec.hydra", "a\n", "--as", "gloo", "--keep-mpi")
    assert result.stdout.endswith(f"{build}/bin/tutti run --as=gloo program\n")


def test_hostfile_settings_are_translated(hand_over):
    text = "me@a slots=2 max_slots=4 port=22\nb:1 user=you ifhn=b-ib\n"
    result = hand_over("mpirun.openmpi", text, TUTTI_SECRET="hidden", NCCL_DEBUG="INFO")
    assert result.stdout.startswith("a slots=2 max_slots=4 username=me port=22\nb slots=1 username=you\n")
    assert "-x TUTTI_SECRET" in result.stdout and "-x NCCL_DEBUG" in result.stdout and "hidden" not in result.stdout
    assert "ifhn=b-ib is ignored" in result.stderr
    result = hand_over("mpiexec.hydra", text)
    assert result.stdout.startswith("a:2 user=me\nb:1 user=you\n") and "port=22 is ignored" in result.stderr


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("# nothing\n", "names no host"),
        ("a\r\nb:two\n", "hosts:2: slots must be a whole number"),
        ("a slots=0\n", "from 1 to 1024"),
        ("a:1000\na:25\n", "more than 1024 slots"),
        ("a:2 slots=3\n", "both '2' and '3'"),
        ("a slots=3 max_slots=2\n", "more slots than max_slots"),
        ("a max_slots=2\n", "take 2 at most"),
        ("a b\n", "a line of its own"),
        ("a slot=2\n", "unknown setting 'slot'"),
        ("a;b\n", "not a valid host name"),
        ("-oOption\n", "not a valid host name"),
        ("::1\n", "IPv6"),
        ("a /* b\n", "comment is not closed"),
        ("a\n".encode("utf-16"), "not plain text"),
        pytest.param("a" * 5000, "longer than 4096", id="long"),
    ],
)
def test_bad_hostfile(hand_over, text, message):
    result = hand_over("mpiexec.hydra", text, "-n", 3)
    assert result.returncode == 2 and message in result.stderr


def test_hostfile_with_no_launcher_names_the_packages(hand_over):
    result = hand_over("mpirun", "a\n")
    assert result.returncode == 1 and "mpich or openmpi-bin" in result.stderr


@pytest.mark.parametrize(("launcher", "package"), [("mpiexec.hydra", "mpich"), ("mpirun.openmpi", "openmpi-bin")])
def test_hostfile_under_a_real_launcher(launch, tmp_path, launcher, package):
    if not (path := shutil.which(launcher)):
        pytest.skip(f"needs the package {package}")
    (tmp_path / launcher).write_text(f'#!/bin/sh\nexec "{path}" "$@"\n')
    (tmp_path / launcher).chmod(0o755)
    (tmp_path / "hosts").write_text("localhost slots=1 port=22\nlocalhost:2 user=me ifhn=localhost binding=core\n")
    env = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "RANK": 5, "WORLD_SIZE": 9, "TUTTI_SECRET": "a b"}
    show = sh("echo $PMI_RANK$PMIX_RANK ${RANK-no} ${WORLD_SIZE-no} $TUTTI_SECRET")
    result = launch("--hostfile", tmp_path / "hosts", "--bind", "core", *show, env=env).finish()
    assert lines(result.stdout) == [f"{rank} no no a b" for rank in range(3)]
    process = launch("--hostfile", tmp_path / "hosts", "--tag", "true", ":", "-n", 4, *sh("exit 3"), env=env)
    assert process.finish(check=False).returncode == 3
