"""The archive and its installer, the Debian package, and the wheel, as `./setup.sh package` leaves them."""

import contextlib
import os
import re
import select
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest
from prebuilt import from_debian

ROOT = Path(__file__).parents[1]
FACES = ["tutti", "nccl", "mccl", "mpi", "mpich"]
PATH = "/usr/sbin:/usr/bin:/sbin:/bin"


def find_package(build, pattern):
    (package,) = sorted(build.glob(f"dist/{pattern}")) or pytest.skip("run ./setup.sh package first")
    return package


@pytest.fixture(scope="module")
def archive(build, tmp_path_factory):
    """The archive's one top folder."""
    folder = tmp_path_factory.mktemp("un packed")
    subprocess.run(["tar", "-xJf", find_package(build, "*.txz"), "-C", folder], check=True)
    (top,) = folder.iterdir()
    return top


@pytest.fixture
def elsewhere(build, start, run, unshare, tmp_path):
    """elsewhere(script) runs it in a new mount namespace, and gives a `run` for there. The checkout is out of reach."""

    def elsewhere(script=""):
        hide = 'for folder; do ! [ -e "$folder" ] || mount -t tmpfs none "$folder"; done'
        command = f"{hide}\n{script or 'echo ready; exec sleep 600'}"
        holder = start(*unshare("--mount"), "sh", "-ec", command, "sh", build, ROOT, cwd=tmp_path)
        while not holder.output():
            assert holder.poll() is None, holder.output(2)
            time.sleep(0.01)
        user = ["--user", "--preserve-credentials"] if os.geteuid() else []
        enter = ["nsenter", f"--target={holder.pid}", *user, "--mount", "--root", "--wd"]
        return lambda *command, **options: run(*enter, *command, **options)

    shutil.copytree(ROOT / "tests/package", tmp_path / "user")
    shutil.copy(ROOT / "tests/trampoline/client.c", tmp_path / "user")
    (tmp_path / "user/mpich").mkdir()
    shutil.copy(build / "faces/mpi/mpich/mpi.h", tmp_path / "user/mpich")  # stands in for MPICH's own
    return elsewhere


def try_installation(run, prefix, env):
    """Runs an allreduce, and builds and runs a program for each face in each way."""
    env = {"PATH": PATH, "TUTTI_DEVICE": "host"} | env
    version = run("tutti", "--version", env=env).stdout.split()[1]
    table = run("tutti", "run", "-n", 2, prefix / "bin/all_reduce_perf", "-b", 64, "-e", 64, env=env).stdout
    assert re.search(r"Out of bounds values *: 0 OK", table)
    assert re.search(r"stacks +on\n", run("tutti", "info", env=env).stdout)
    assert version in run(prefix / "bin/mccl_version", env=env).stdout
    run("test", "-s", prefix / "share/man/man1/tutti.1", "-a", "-s", prefix / "share/bash-completion/completions/tutti")

    run("cmake", "-GNinja", "-Suser", "-Bwith-cmake", f"-DVERSION={version}", f"-DFACES={';'.join(FACES)}", env=env)
    run("ninja", "-Cwith-cmake", env=env)
    programs = [f"with-cmake/{face}" for face in FACES]
    for face in FACES:
        name = "tutti" if face == "tutti" else f"tutti-{face}"
        flags = shlex.split(run("pkg-config", "--cflags", "--libs", f"{name} = {version}", env=env).stdout)
        flags += ["-Iuser/mpich"] if face == "mpich" else []
        run("cc", f"-DFACE_{face}", "user/program.c", *flags, "-o", face, env=env)
        programs.append(f"./{face}")
    for program in programs:
        assert run("tutti", "run", "-n", 2, program, env=env).stdout == "2\n2\n"
    plugin = prefix / "lib/libnccl-profiler-tutti.so"
    loaded = re.findall(r"\blib(?:tutti|[nm]ccl|mpi)\S* => (.*) \(", run("ldd", *programs, plugin, env=env).stdout)
    assert len(loaded) == 2 * (2 * len(FACES) - 1) + 1
    assert all(Path(library).resolve().is_relative_to(prefix) for library in loaded), loaded

    run(prefix / "lib/tutti/mpi/bin/mpicc", "-DFACE_mpi", "user/program.c", "-o", "wrapped", env=env)
    assert run(prefix / "lib/tutti/mpi/bin/mpirun", "-n", 2, "./wrapped", env=env).stdout == "2\n2\n"

    run("cc", "-D_GNU_SOURCE", "user/client.c", "-pthread", "-ldl", "-o", "trampoline", env=env)
    run("tutti", "run", "-n", 2, "./trampoline", "standard", env=env | {"JAX_CPU_COLLECTIVES_IMPLEMENTATION": "mpi"})

    run(prefix / "lib/tutti/mpi/bin/mpif90", "user/program.f90", "-o", "fortran", env=env)
    rpath = f"-Wl,--disable-new-dtags,-rpath,{from_debian('libmpi.so.40').parent}"
    run(from_debian("mpifort.openmpi"), "user/program.f90", rpath, "-o", "prebuilt", env=env)
    for program in ("./fortran", "./prebuilt"):
        assert run("tutti", "run", "-n", 2, program, env=env).stdout == "2\n2\n"


def exported(run, script):
    """The variables after a shell has read what install.sh printed."""
    names = ["PATH", "LD_LIBRARY_PATH", "PKG_CONFIG_PATH"]
    values = run("env", "-i", f"PATH={PATH}", "sh", "-ec", f"{script}\nprintenv {' '.join(names)}").stdout
    return dict(zip(names, values.splitlines(), strict=True))


def test_archive(archive, elsewhere, tmp_path):
    run, first, prefix = elsewhere(), tmp_path / "first", tmp_path / "moved here"
    env = exported(run, run(archive / "install.sh", "-d", "first").stdout)
    first.rename(prefix)
    del env["LD_LIBRARY_PATH"]  # it only lets a program change its version
    try_installation(run, prefix, {name: value.replace(str(first), str(prefix)) for name, value in env.items()})
    run(archive / "install.sh", "-u", "-d", prefix)
    assert not prefix.exists()


@pytest.mark.full
def test_debian_package(build, elsewhere, tmp_path):
    if os.geteuid():
        pytest.skip("only root can lay an overlay on /")
    shutil.copy(find_package(build, "*.deb"), tmp_path / "tutti.deb")
    # Whatever dpkg writes, anywhere, goes to memory that ends with the namespace.
    run = elsewhere("""
        mkdir scratch && mount -t tmpfs none scratch
        mkdir scratch/upper scratch/work scratch/root
        mount -t overlay none -o lowerdir=/,upperdir=scratch/upper,workdir=scratch/work scratch/root
        for folder in /dev /proc /sys; do mount --rbind $folder scratch/root$folder; done
        for folder; do ! [ -e "scratch/root$folder" ] || mount -t tmpfs none "scratch/root$folder"; done
        mkdir scratch/root/trial && cp -R user tutti.deb scratch/root/trial
        exec chroot scratch/root sh -c 'cd /trial && echo ready && exec sleep 600'""")
    assert run("pwd", "-P").stdout == "/trial\n"
    assert {"libhwloc15", "libjansson4"} <= set(run("dpkg-deb", "--field", "tutti.deb", "Depends").stdout.split())
    run("dpkg", "--no-triggers", "--install", "tutti.deb", env={"PATH": PATH})
    files = run("dpkg", "--listfiles", "tutti").stdout.splitlines()
    assert [file for file in files if not re.match(r"/\.$|/usr(/(bin|include|lib|share)\b|$)", file)] == []
    try_installation(run, Path("/usr"), {})
    run("dpkg", "--no-triggers", "--purge", "tutti", env={"PATH": PATH})
    run("test", "!", "-e", "/usr/lib/tutti")


@pytest.mark.full
def test_wheel(build, run, elsewhere, tmp_path):
    site = tmp_path / "site packages"
    pip = [ROOT / ".venv/bin/python", "-m", "pip", "install", "--disable-pip-version-check", "--no-compile"]
    run(*pip, "--no-index", "--target", site, find_package(build, "*.whl"))
    prefix = site / "tutti_ccl"
    there = elsewhere()
    there(sys.executable, "-c", "import tutti_ccl._native", env={"PYTHONPATH": site})
    try_installation(there, prefix, {"PATH": f"{prefix}/bin:{PATH}", "PKG_CONFIG_PATH": prefix / "lib/pkgconfig"})


# ---- Versions that cannot talk. The other one is a stand-in, which greets with the next version's number. ----

CANNOT_TALK = "a version of Tutti that cannot talk to this one"


def rank_of_two(rank, port, timeout):
    master = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": 1, "TUTTI_MASTER_PORT": port}
    return master | {"RANK": rank, "WORLD_SIZE": 2, "TUTTI_SECRET": os.getpid(), "TUTTI_TIMEOUT": timeout}


def answer_as_another_version(rank, *servers):
    while rank.poll() is None:
        for server in select.select(servers, [], [], 0.05)[0]:
            with contextlib.suppress(OSError), server.accept()[0] as connection:
                greeting = bytearray(connection.recv(40, socket.MSG_WAITALL).ljust(72))  # and room for a proof
                greeting[4] += 1
                connection.sendall(greeting)


def local_names(process):
    """Of the Unix sockets that it has bound."""
    held = set()
    for link in Path(f"/proc/{process.pid}/fd").iterdir():
        with contextlib.suppress(OSError):
            held.add(os.readlink(link))
    rows = [line.split() for line in Path("/proc/net/unix").read_text().splitlines()]
    return {"\0" + row[7][1:] for row in rows if len(row) == 8 and f"socket:[{row[6]}]" in held}


@pytest.mark.full
def test_a_rank_says_that_another_version_cannot_talk_to_it(build, start):
    with socket.create_server(("127.0.0.1", 0)) as server:
        rank = start(build / "bin/barrier_perf", env=rank_of_two(1, server.getsockname()[1], 20))
        answer_as_another_version(rank, server)
    assert rank.returncode == 1
    assert CANNOT_TALK in rank.output(2)


@pytest.mark.full
def test_it_says_so_when_the_other_version_came_first_on_its_host(build, start):
    """The stand-in takes over the local names of an earlier run, of which one decides who shares a host."""
    with socket.create_server(("127.0.0.1", 0)) as server, contextlib.ExitStack() as stack:
        env = rank_of_two(1, server.getsockname()[1], 20)
        earlier = start(build / "bin/barrier_perf", env=env)
        server.settimeout(20)
        with server.accept()[0]:
            names = local_names(earlier)
            earlier.kill()
            earlier.wait()
        assert names
        local = [stack.enter_context(socket.create_server(name, family=socket.AF_UNIX)) for name in names]
        rank = start(build / "bin/barrier_perf", env=env)
        answer_as_another_version(rank, server, *local)
    assert rank.returncode == 1
    assert CANNOT_TALK in rank.output(2)


def test_rank_0_says_that_another_version_has_called(build, start):
    with socket.socket() as reserved:
        reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reserved.bind(("127.0.0.1", 0))
        rank = start(build / "bin/barrier_perf", env=rank_of_two(0, reserved.getsockname()[1], 2))
        while rank.poll() is None:
            with contextlib.suppress(OSError), socket.create_connection(reserved.getsockname(), 5) as connection:
                connection.sendall(b"TTUT\xff\xff".ljust(40))
                connection.recv(72)
            time.sleep(0.05)
    assert rank.returncode == 1
    assert f"1 of 2 never came; the bootstrap root was contacted from 127.0.0.1 by {CANNOT_TALK}" in rank.output(2)


# ---- install.sh ----


def contents(folder):
    return {
        str(path.relative_to(folder)): path.readlink() if path.is_symlink() else path.is_dir() or path.read_bytes()
        for path in folder.rglob("*")
    }


@pytest.fixture
def install(run, archive):
    return lambda *arguments, source=archive, **options: run(source / "install.sh", *arguments, **options)


@pytest.fixture
def newer(archive, tmp_path):
    """A release with one file changed, one gone and one new."""
    folder = shutil.copytree(archive, tmp_path / "newer", symlinks=True)
    (folder / "include/tutti.h").write_text("changed")
    (folder / "bin/mccl_version").unlink()
    (folder / "include/more").mkdir()
    (folder / "include/more/new.h").write_text("new")
    return folder


def test_upgrade_and_removal_touch_only_what_was_installed(install, newer, tmp_path):
    prefix = tmp_path / "it's $shared"
    (prefix / "include").mkdir(parents=True)
    (prefix / "bin").mkdir()
    (prefix / "bin/theirs").write_text("theirs")
    before = contents(prefix)
    install("-d", prefix)
    install("-d", prefix, source=newer)
    now = contents(prefix)
    del now["share/tutti"], now["share/tutti/manifest"]
    assert now | {"install.sh": (newer / "install.sh").read_bytes()} == before | contents(newer)
    (prefix / "lib/later").write_text("later")
    install("-u", "-d", prefix)
    assert contents(prefix) == before | {"lib": True, "lib/later": b"later"}


def test_an_archive_that_is_read_only(run, unshare, newer, tmp_path):
    """As on a shared disk. Root may write anyway, so a namespace takes that right away."""
    run("chmod", "-R", "a-w", newer)
    as_user = [*unshare(), "unshare", "--user", "--map-user=1", "--map-group=1"]
    run(*as_user, newer / "install.sh", "-d", tmp_path / "prefix")
    assert (tmp_path / "prefix/include/more/new.h").read_text() == "new"
    run(*as_user, newer / "install.sh", "-u", "-d", tmp_path / "prefix")
    assert not (tmp_path / "prefix").exists()


def test_the_paths_choose_among_installations(install, run, newer, tmp_path):
    prefixes = [tmp_path / "it's $old", tmp_path / "new one"]
    old, new = install("-d", prefixes[0]).stdout, install("-d", prefixes[1], source=newer).stdout
    for scripts, prefix in ((old + new, prefixes[1]), (old + new + old, prefixes[0])):
        env = exported(run, scripts)
        assert shutil.which("tutti", path=env["PATH"]) == f"{prefix}/bin/tutti"
        assert f"=> {prefix}/lib/libtutti.so" in run("ldd", prefixes[1] / "bin/tutti", env=env).stdout


def test_a_face_is_swapped_in_from_a_path_with_a_space(run, archive, tmp_path):
    """Also where the program's own run path has another library of that name."""
    source = "int ncclGetVersion(int *version) { return *version = 1, 0; }"
    run("cc", "-shared", "-xc", "-", "-Wl,-soname,libnccl.so.2", "-o", tmp_path / "libnccl.so.2", input=source)
    source = "int ncclGetVersion(int *); int main(void) { int version; ncclGetVersion(&version); return version == 1; }"
    flags = [f"-L{tmp_path}", "-l:libnccl.so.2", f"-Wl,-rpath,{tmp_path},--disable-new-dtags"]
    run("cc", "-xc", "-", *flags, "-o", tmp_path / "program", input=source)
    assert " " in str(archive)
    assert run(tmp_path / "program", check=False).returncode == 1
    assert run(archive / "bin/tutti", "run", "-n", 1, "--as", "nccl,mccl,mpich", tmp_path / "program").stderr == ""


@pytest.fixture
def faulty(tmp_path):
    """faulty(tool, word, fault) gives an environment where the tool's first call with that argument runs the fault."""

    def faulty(tool, word, fault):
        script = tmp_path / "tools" / tool
        script.parent.mkdir()
        once = f'case "$*" in *{word}*) mkdir "$0.done" 2>/dev/null && {{ {fault}; exit 1; }};; esac'
        script.write_text(f'#!/bin/sh\n{once}\nexec {shutil.which(tool)} "$@"\n')
        script.chmod(0o755)
        return {"PATH": f"{script.parent}:{PATH}"}

    return faulty


@pytest.mark.parametrize(
    ("tool", "word", "fault"),
    [("cp", "new", "true"), ("mv", "new/lib/libtutti.so.", "true"), ("mv", "new/share/tutti", "kill -TERM $PPID")],
)
def test_a_failed_install_leaves_the_earlier_one_whole(install, newer, faulty, tmp_path, tool, word, fault):
    prefix = tmp_path / "prefix"
    install("-d", prefix)
    before = contents(prefix)
    result = install("-d", prefix, source=newer, env=faulty(tool, word, fault), check=False)
    assert (bool(result.returncode), result.stdout) == (True, "")
    assert contents(prefix) == before


def test_a_killed_install_is_taken_back_by_the_next_run(install, newer, faulty, tmp_path):
    prefix = tmp_path / "prefix"
    install("-d", prefix)
    before = contents(prefix)
    env = faulty("mv", "new/share/tutti", "kill -KILL $PPID")
    assert install("-d", prefix, source=newer, env=env, check=False).returncode == -signal.SIGKILL
    (newer / "lib/libtutti.so").resolve().write_text("damaged")
    assert "does not run here" in install("-d", prefix, source=newer, check=False).stderr
    assert contents(prefix) == before


def test_refusals(install, run, archive, tmp_path):
    (tmp_path / "taken/bin").mkdir(parents=True)
    (tmp_path / "taken/bin/all_reduce_perf").write_text("theirs")
    before = contents(tmp_path)
    for arguments, status, words in [
        ([], 2, "usage"),
        (["-d", tmp_path / "two", "words"], 2, "usage"),
        (["-d", tmp_path / "a:b"], 1, "colon"),
        (["-d", tmp_path / "taken"], 1, "bin/all_reduce_perf is in the way"),
        (["-u", "-d", tmp_path / "taken"], 1, "installed nothing"),
        (["-u", "-d", tmp_path / "absent"], 1, "not a folder"),
    ]:
        result = install(*arguments, check=False)
        assert (result.returncode, words in result.stderr) == (status, True), result.stderr
    assert "at work" in run("flock", tmp_path, archive / "install.sh", "-d", tmp_path, check=False).stderr
    assert contents(tmp_path) == before
