"""MPI's dynamic processes: spawn, connect, accept, join and published names."""

import os
import re
import signal
import socket
import subprocess
from pathlib import Path

import pytest
from beds import Bed
from prebuilt import from_conda, wrapper
from test_launchers import hydra, open_mpi
from test_mpi import PROGRAM
from test_network import wait_until

pytestmark = pytest.mark.checked

ABIS = ["mpi_abi", "mpi", "openmpi"]


@pytest.fixture(autouse=True)
def home(monkeypatch, tmp_path):
    """Published names and the key file go here."""
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("XDG_CONFIG_HOME", raising=False)
    return tmp_path


@pytest.fixture(scope="module")
def dynamic(build):
    return build / "tests/dynamic_mpi_abi"


@pytest.fixture(scope="module")
def bed():
    with Bed(2) as bed:
        yield bed


@pytest.fixture
def child(build, run, tmp_path):
    """child(statements) builds a program in which `parent` is the intercommunicator."""

    def child(statements):
        source = PROGRAM % ("#include <stdlib.h>", f"MPI_Comm parent; MPI_Comm_get_parent(&parent); {statements}")
        run(build / "bin/tutti-mpicc", "-xc", "-", "-o", tmp_path / "child", input=source)
        return tmp_path / "child"

    return child


def hosts_of_children(output):
    return [host for _, host in sorted(re.findall(r"^child (\d) on (.*)", output, re.MULTILINE))]


def published(folder):
    return [*folder.glob(".tutti-names-*/*")]


# ---- Spawning


@pytest.mark.asan
@pytest.mark.parametrize(("ranks", "abi"), [*zip([1, 2, 3], ABIS, strict=True)])
def test_children_get_their_arguments_and_info_and_work_with_the_parents(build, job, home, ranks, abi):
    result = job(ranks, build / f"tests/dynamic_{abi}", "parent")
    assert (len(hosts_of_children(result.stdout)), result.stderr, published(home)) == (3, "", [])


@pytest.mark.quick
@pytest.mark.tsan
@pytest.mark.parametrize("env", [{}, {"TUTTI_TRANSPORTS": "tcp"}], ids=["shm", "tcp"])
def test_a_program_with_no_launcher_spawns(dynamic, run, env):
    assert len(hosts_of_children(run(dynamic, "parent", env=env).stdout)) == 3


@pytest.mark.asan
def test_two_spawned_jobs_meet_through_their_parents_and_spawn_in_turn(dynamic, job):
    assert job(2, dynamic, "grandparent").stdout == "replaced\n"


@pytest.mark.asan
@pytest.mark.parametrize("abi", ABIS)
def test_every_rank_is_told_why_a_call_has_failed(build, job, abi):
    job(2, build / f"tests/dynamic_{abi}", "refusals")


@pytest.mark.parametrize("abi", ["standard", "mpich", "openmpi"])
def test_in_fortran(build, job, run, tmp_path, abi):
    lines = ["0", "0", "0 <a b> <c>", "0 <d>", "1", "1 <e> <f>", "2 <e> <f>"]
    for style in ("MPIF", "MPI", "F08"):
        options = [f"-D{style}", "-fallow-argument-mismatch", "-w", Path(__file__).parent / "fortran/spawn.F90"]
        run(wrapper(build, abi, "mpifort"), *options, cwd=tmp_path)
        output = job(2, "./a.out", cwd=tmp_path).stdout
        if (abi, style) == ("mpich", "F08"):  # its own library keeps an argument's leading blanks
            output = output.replace("< a b>", "<a b>")
        assert sorted(output.splitlines()) == [f"child {line}" for line in lines], style


POOL = """
from mpi4py import MPI
from mpi4py.futures import MPIPoolExecutor

def square(number):
    return number**2, MPI.Get_library_version()[:5], MPI.COMM_WORLD.size

if __name__ == "__main__":
    with MPIPoolExecutor() as pool:
        print(*pool.map(square, range(4)))
"""


@pytest.mark.parametrize("prefix", ["mpi4py", "openmpi"])
def test_a_pool_of_mpi4py_fills_the_universe(job, tmp_path, prefix):
    (tmp_path / "pool.py").write_text(POOL)
    result = job(1, from_conda(f"{prefix}/bin/python"), tmp_path / "pool.py", env={"MPIEXEC_UNIVERSE_SIZE": 4})
    assert result.stdout.strip() == " ".join(str((number**2, "Tutti", 3)) for number in range(4))


def test_survivors_spawn_a_replacement(dynamic, job):
    assert job(3, "--with-ft", "ulfm", dynamic, "survivor").stdout == "replaced\n"


def test_children_are_not_kept_to_their_parents_core_and_open_no_network_port(dynamic, child, job, unshare, run, build):
    program = child('if (!rank) system("nproc; tail -q -n +2 /proc/net/tcp* | grep -c \\" 0A \\""); MPI_Barrier(ALL)')
    command = [build / "bin/tutti", "run", "--bind=core", "-n", 1, dynamic, "spawn", "finalize", program]
    lines = run(*unshare("--net"), *command, env={"OMP_NUM_THREADS": ""}).stdout.splitlines()
    assert [line for line in lines if "spawned" not in line] == [str(len(os.sched_getaffinity(0))), "0"]


def test_a_job_that_a_child_starts_has_no_parent(build, dynamic, child, job):
    program = child(f'if (!rank) assert(!system("{build}/bin/tutti run -n 2 {dynamic} parent")); MPI_Barrier(ALL)')
    assert len(hosts_of_children(job(1, dynamic, "spawn", "finalize", program).stdout)) == 3


# ---- The end of a spawned job


@pytest.mark.parametrize("parents", ["disconnect", "finalize"])
def test_the_job_waits_for_children_that_outlive_their_parents(dynamic, child, job, parents):
    program = child('MPI_Comm_disconnect(&parent); usleep(1500000); puts("late")')
    result = job(2, dynamic, "spawn", parents, program)
    assert result.stdout.count("late") == 2
    assert parents == "finalize" or not result.stderr


AWAIT_PARENTS = "for (int i = 0; rank && i < 2; i++) MPI_Recv(in, 0, MPI_INT, i, 0, parent, &status); "


@pytest.mark.parametrize(
    ("parents", "statements", "status"),
    [
        ("sleep", AWAIT_PARENTS + "if (rank) MPI_Abort(ALL, 7); sleep(600)", 7),
        ("sleep", AWAIT_PARENTS + "if (rank) MPI_Abort(ALL, 0); sleep(600)", 1),
        ("disconnect", "MPI_Comm_disconnect(&parent); MPI_Finalize(); return 3", 3),
    ],
    ids=["abort", "abort with 0", "exit"],
)
def test_a_childs_failure_is_the_jobs(dynamic, child, job, parents, statements, status):
    result = job(2, dynamic, "spawn", parents, program := child(statements), check=False)
    assert result.returncode == status
    assert f"MPI_Comm_spawn: the job that it started, '{program}', " in result.stderr
    assert "MPI_Abort" in statements or f"({program}, pid " in result.stderr


def test_no_child_outlives_a_parent_that_is_killed(dynamic, child, start):
    parent = start(dynamic, "spawn", "sleep", child("sleep(600)"))
    wait_until(lambda: "spawned" in parent.output())
    assert len(parent.family()) > 3
    parent.send_signal(signal.SIGKILL)
    wait_until(lambda: not parent.family())


def test_a_child_that_never_calls_init_is_named(dynamic, start):
    parent = start(dynamic, "spawn", "sleep", "sleep", 600, env={"TUTTI_STALL": 0.1, "TUTTI_TIMEOUT": 0.5})
    result = parent.finish(check=False)
    assert result.returncode
    assert re.findall(r"MPI_Comm_spawn: after (\S+) s, 'sleep' has not", result.stderr) == ["0.1", "0.5"]
    wait_until(lambda: not parent.family())


# ---- On other hosts


@pytest.fixture
def ssh(bed):
    path = f"{Path(bed.remote_shell()).parent}:{os.environ['PATH']}"
    return {"PATH": path, "TUTTI_TIMEOUT": 30, "EVENT_NOEPOLL": 1}  # docs/mpi-spawn.md says why


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("launcher", [hydra, open_mpi])
def test_the_jobs_own_launcher_places_the_children(bed, dynamic, run, ssh, launcher, ranks):
    hosts = hosts_of_children(run(*bed.on(0), *launcher(), "-n", ranks, dynamic, "parent", env=ssh).stdout)
    assert len(hosts) == 3
    assert "host1" in hosts


@pytest.mark.parametrize("launcher", [hydra, open_mpi, list], ids=["hydra", "open_mpi", "none"])
def test_the_info_key_host_chooses_the_host(bed, dynamic, run, ssh, launcher):
    command = launcher() and [*launcher(), "-n", 1]
    result = run(*bed.on(0), *command, dynamic, "parent", "host1", env=ssh)
    assert hosts_of_children(result.stdout) == ["host1"] * 3


# ---- Connecting


@pytest.fixture
def serve(build, dynamic, start):
    """serve(clients) starts a server, and gives it with its port's name. It accepts once its input has a line."""

    def serve(clients, on=(), env=None):
        command = [build / "bin/tutti", "run", "-n", 2, dynamic, "server", clients]
        server = start(*on, *command, stdin=subprocess.PIPE, env=env)
        wait_until(lambda: "\n" in server.output())
        return server, server.output().strip()

    return serve


def release(server):
    server.stdin.write(b"\n")
    server.stdin.close()


WAITING = {"TUTTI_STALL": 0.2}


def await_in_line(client):
    wait_until(lambda: re.search(r"MPI_Comm_connect: after .* \(host .*, pid \d+\) has not accepted", client.output(2)))


@pytest.mark.asan
def test_clients_of_any_abi_wait_in_line_and_one_that_gives_up_loses_its_place(build, dynamic, run, serve, start):
    server, port = serve(3)
    result = run(dynamic, "impatient", port, check=False)
    assert "MPI_Comm_connect: after 1 s, the port's process" in result.stderr
    commands = [
        [build / "bin/tutti", "run", "-n", ranks, build / f"tests/dynamic_{abi}", "client", f" {port}\r\n"]
        for ranks, abi in enumerate(ABIS, 1)
    ]
    clients = [start(*command, env=WAITING) for command in commands]
    await_in_line(clients[0])
    release(server)
    for process in (*clients, server):
        process.finish()


def test_a_client_in_line_is_told_of_the_servers_end(dynamic, run, serve, start):
    server, port = serve(0)
    client = start(dynamic, "client", port, env=WAITING)
    await_in_line(client)
    release(server)
    assert ") has closed it" in client.finish(check=False).stderr
    server.finish()
    assert "the port's process has exited" in run(dynamic, "client", port, check=False).stderr


def test_an_abort_on_a_connection_ends_the_server(child, run, serve):
    server, port = serve(1)
    release(server)
    client = child(f'MPI_Comm_connect("{port}", MPI_INFO_NULL, 0, ALL, &parent); MPI_Abort(parent, 7)')
    assert (run(client, check=False).returncode, server.finish(check=False).returncode) == (7, 7)


def test_a_client_on_another_host_needs_the_ports_key_and_the_secret(bed, dynamic, run, serve):
    server, port = serve(1, bed.on(0), {"TUTTI_SECRET": "ours"})
    guessed = port[:-5] + "AB"[port[-5] == "A"] + port[-4:]
    for name, secret in ((guessed, "ours"), (port, "theirs")):
        result = run(*bed.on(1), dynamic, "client", name, env={"TUTTI_SECRET": secret}, check=False)
        assert "the port's process does not admit this one" in result.stderr
    release(server)
    run(*bed.on(1), dynamic, "client", port, env={"TUTTI_SECRET": "ours"})
    server.finish()


def test_jobs_share_names_only_through_the_setting(dynamic, home, run, serve):
    server, _ = serve(0)
    assert "'ocean' is not published" in run(dynamic, "client", check=False).stderr
    release(server)
    server.finish()
    shared = {"TUTTI_NAME_FOLDER": home}
    server, _ = serve(1, env=shared)
    assert [link.parent.stat().st_mode & 0o777 for link in published(home)] == [0o700]
    release(server)
    run(dynamic, "client", env=shared)
    server.finish()
    assert published(home) == []


def test_a_folder_of_names_that_others_can_enter_is_refused(dynamic, home, run):
    (home / f".tutti-names-{os.geteuid()}").mkdir(0o750)
    assert "is open to other users" in run(dynamic, "client", check=False).stderr


@pytest.mark.parametrize("homes", [["a", "a"], ["a", "b"]], ids=["one key file", "two key files"])
def test_a_join_between_hosts_needs_the_key_file(bed, dynamic, home, start, homes):
    joiners = []
    for side, end in enumerate(socket.socketpair()):
        with end:
            command = [*bed.on(side), dynamic, "joiner", end.fileno(), side]
            joiners.append(start(*command, pass_fds=[end.fileno()], env={"HOME": home / homes[side]}))
    for joiner in joiners:
        result = joiner.finish(check=homes == ["a", "a"])
        assert ("key file" in result.stderr) == bool(result.returncode) == (homes == ["a", "b"])
