"""Who may join a job: the user's key file, TUTTI_SECRET, and the kernel's word on one host."""

import os
import shutil
import stat
import tempfile
from pathlib import Path

import pytest
from beds import Bed
from test_network import BOOTSTRAP_PORT, QUICK, assert_right, failure, listening_ports, wait_until

pytestmark = pytest.mark.checked

asan = pytest.mark.asan
NOBODY = 65534
NO_HOME = {"HOME": "/proc/none", "XDG_CONFIG_HOME": ""}
ADVICE = "add this line to the job: export TUTTI_SECRET="
REFUSED = rf"(.*warning: this job was contacted from 10\.77\.0\.\d by a process that was refused: .*{ADVICE}.*\n)"


@pytest.fixture
def bed():
    with Bed(3) as bed:
        yield bed


@pytest.fixture
def folder():
    """One that other users can enter."""
    with tempfile.TemporaryDirectory() as name:
        Path(name).chmod(0o755)
        yield Path(name)


@pytest.fixture
def member(build):
    return [build / "tests/member"]


@pytest.fixture
def other_user(build, folder):
    """The same program, as another user, whose home is the folder "theirs"."""
    if os.geteuid():
        pytest.skip("only root can act as another user")
    for file in ("tests/member", "lib/libtutti.so.0"):
        shutil.copy(build / file, folder)
    (folder / "theirs").mkdir()
    os.chown(folder / "theirs", NOBODY, NOBODY)
    user = ["setpriv", f"--reuid={NOBODY}", f"--regid={NOBODY}", "--clear-groups"]
    return [*user, "env", f"LD_LIBRARY_PATH={folder}", folder / "member"]


@pytest.fixture
def start_rank(bed, start, member, folder):
    def start_rank(rank, host, home="ours", program=member, size=2, **env):
        env = bed.variables(rank, size) | QUICK | {"HOME": folder / home, "XDG_CONFIG_HOME": ""} | env
        return start(*bed.on(host), *program, "sum", env=env)

    return start_rank


def write_key(home, text, mode=0o600):
    path = home / ".config/tutti/key"
    path.parent.mkdir(parents=True)
    path.write_bytes(text)
    path.chmod(mode)
    return path


# ---- The key file ----


@asan
def test_ranks_that_share_a_home_race_to_make_one_key(start_rank, folder):
    keys = set()
    for home in ("first", "second", "third"):
        assert_right([start_rank(rank, rank % 3, home, size=12) for rank in range(12)])
        (key,) = (folder / home / ".config/tutti").iterdir()
        assert (key.name, stat.S_IMODE(key.stat().st_mode)) == ("key", 0o600)
        keys.add(key.read_text())
    assert len(keys) == 3 and {len(key) for key in keys} == {65}


def test_key_follows_the_config_folder(start_rank, folder):
    assert_right([start_rank(rank, rank, f"home{rank}", XDG_CONFIG_HOME=folder / "shared") for rank in range(2)])
    assert [path.relative_to(folder) for path in folder.rglob("key")] == [Path("shared/tutti/key")]


@pytest.mark.parametrize("host", [0, 2])
def test_another_user_is_kept_out(bed, start_rank, other_user, host):
    root = start_rank(0, 0)
    wait_until(lambda: BOOTSTRAP_PORT in listening_ports(bed, 0))
    assert "another user's" in failure(start_rank(1, host, "theirs", other_user, TUTTI_TIMEOUT=1))
    assert_right([root, start_rank(1, 1)], REFUSED + "?")


def test_another_user_who_comes_first_holds_nobody_up(bed, start_rank, other_user):
    early = start_rank(1, 0, "theirs", other_user)
    wait_until(lambda: listening_ports(bed, 0))
    assert_right([start_rank(0, 0), start_rank(1, 0)])
    assert early.output() == ""


@asan
def test_hosts_that_share_no_home_are_told_what_to_add(start_rank, folder):
    root, other = (start_rank(rank, rank, f"home{rank}", TUTTI_TIMEOUT=0) for rank in range(2))
    error = other.finish(timeout=15, check=False).stderr
    assert f"not the same as {folder}/home1/.config/tutti/key" in error and ADVICE in error
    assert ADVICE in root.output(2)


@pytest.mark.parametrize("secrets", [("abc", " abc\r"), ("none", " None ")], ids=str)
def test_secret_takes_the_place_of_the_file(start_rank, secrets):
    assert_right([start_rank(rank, rank, TUTTI_SECRET=secrets[rank], **NO_HOME) for rank in range(2)])


def test_root_is_told_of_a_process_with_another_secret(start_rank):
    for rank in [start_rank(rank, rank, TUTTI_SECRET=rank, TUTTI_TIMEOUT=2) for rank in range(2)]:
        assert "TUTTI_SECRET differs" in failure(rank)


def test_key_that_root_makes_in_a_users_home_is_that_users(start_rank, other_user):
    assert_right([start_rank(rank, rank, "theirs") for rank in range(2)])
    assert_right([start_rank(rank, rank, "theirs", other_user) for rank in range(2)])


def test_key_may_be_copied_by_hand(start_rank, folder):
    write_key(folder / "home0", b"0123456789abcdef")
    write_key(folder / "home1", b"\n  0123456789abcdef \r\n\r\n", 0o400)
    assert_right([start_rank(rank, rank, f"home{rank}") for rank in range(2)])


@asan
@pytest.mark.parametrize(
    ("text", "mode", "owner", "cause"),
    [
        (b"x" * 64, 0o644, None, "is refused, since it is open to other users (mode 644)"),
        (b"x" * 64, 0o620, None, "is refused, since it is open to other users (mode 620)"),
        (b"x" * 64, 0o600, NOBODY, f"is refused, since it belongs to user {NOBODY}"),
        (b"short\n", 0o600, None, "must hold 16 to 4096 characters"),
        (b"x" * 4097, 0o600, None, "must hold 16 to 4096 characters"),
    ],
    ids=["readable", "writable", "planted", "short", "long"],
)
def test_unsafe_key_is_refused(start_rank, folder, text, mode, owner, cause):
    path = write_key(folder / "ours", text, mode)
    if owner:
        pytest.skip("only root can give a file away") if os.geteuid() else os.chown(path, owner, owner)
    ranks = [start_rank(rank, rank, TUTTI_TIMEOUT=0 if mode == 0o644 else 2) for rank in range(2)]
    for rank in ranks:
        assert f"the key file {path} {cause}" in failure(rank)
    assert path.read_bytes() == text


def test_key_file_is_still_blamed_once_the_root_has_given_up(start_rank, folder):
    path = write_key(folder / "ours", b"short\n", 0o600)
    root = start_rank(0, 0, TUTTI_TIMEOUT=0)
    late = start_rank(1, 1, TUTTI_TIMEOUT=3)
    wait_until(lambda: "was contacted from" in root.output(2))
    root.kill()
    assert f"the key file {path} must hold" in failure(late)


def test_key_file_that_is_mended_during_init_is_read_again(start_rank, folder):
    path = write_key(folder / "ours", b"x" * 64, 0o644)
    ranks = [start_rank(rank, rank) for rank in range(2)]
    wait_until(lambda: "was contacted from" in ranks[0].output(2))
    path.chmod(0o600)
    for rank in ranks:
        rank.finish()


@pytest.mark.parametrize(("home", "cause"), [("/proc/none", "cannot be made: No such"), ("", "has no home folder")])
def test_hosts_with_no_home_are_told_what_to_add(bed, start_rank, home, cause):
    for host in bed.hosts:
        bed.shell(host, "mount --bind /dev/null /etc/passwd")
    for rank in [start_rank(rank, rank, HOME=home, TUTTI_TIMEOUT=2) for rank in range(2)]:
        assert cause in (error := failure(rank)) and ADVICE in error


def test_home_is_found_without_the_variable(bed, start_rank, folder):
    (folder / "passwd").write_text(f"root:x:0:0::{folder}/ours:/bin/sh\n")
    bed.shell(1, f"mount --bind {folder}/passwd /etc/passwd")
    assert_right([start_rank(0, 0), start_rank(1, 1, HOME="")])


# ---- One host ----


@asan
@pytest.mark.parametrize("transports", ["shm,tcp", "tcp"])
@pytest.mark.parametrize("master", ["host0", "localhost"])
def test_one_host_needs_no_home(start_rank, master, transports):
    env = NO_HOME | {"MASTER_ADDR": master, "TUTTI_TRANSPORTS": transports}
    assert_right([start_rank(rank, 0, size=7, **env) for rank in reversed(range(7))][::-1])


def test_one_host_may_spell_its_address_in_several_ways(start_rank):
    masters = ["0.0.0.0", "host0", "localhost"]
    assert_right([start_rank(rank, 0, size=3, MASTER_ADDR=master, **NO_HOME) for rank, master in enumerate(masters)])


@asan
def test_ranks_of_one_launcher_open_ports_when_they_share_no_memory(job, member):
    script = '[ "$RANK" != 5 ] || export TUTTI_HOSTID=apart; exec "$0" sum join sum'
    assert job(7, "sh", "-c", script, *member, env=NO_HOME).stdout.count("right") == 14


def test_users_who_share_a_secret_share_a_host(bed, start_rank, other_user):
    assert_right([start_rank(0, 0, TUTTI_SECRET="both"), start_rank(1, 0, "theirs", other_user, TUTTI_SECRET="both")])


def test_jobs_of_one_user_with_one_port_and_different_masters(bed, start_rank):
    """Host 1 has the first job's rank 1, and the second job's root."""
    second = start_rank(0, 1, MASTER_ADDR="host1")
    wait_until(lambda: BOOTSTRAP_PORT in listening_ports(bed, 1))
    assert_right([start_rank(0, 0), start_rank(1, 1)])
    assert_right([second, start_rank(1, 2, MASTER_ADDR="host1")])


# ---- Ids ----


@pytest.fixture
def pair(bed, start, member, folder):
    """Gives the process that made an id on host 0, and the one that was given it."""

    def pair(host, program=member, prefix=(), envs=({}, {})):
        maker = start(*bed.on(0), *prefix, *member, f"invite={folder}/id", env=QUICK | NO_HOME | envs[0])
        wait_until(maker.output)
        return maker, start(*bed.on(host), *prefix, *program, f"visit={folder}/id", env=QUICK | NO_HOME | envs[1])

    return pair


@pytest.mark.parametrize("host", [0, 1])
def test_two_runs_connect_through_an_id(pair, build, host):
    for process in pair(host, prefix=[build / "bin/tutti", "run", "-n", 1]):
        assert "paired" in process.finish().stdout


@pytest.mark.parametrize("theirs", ["other", ""])
def test_secret_is_part_of_an_ids_key(pair, theirs):
    _, joiner = pair(1, envs=({"TUTTI_SECRET": "ours"}, {"TUTTI_SECRET": theirs, "TUTTI_TIMEOUT": 1}))
    assert "TUTTI_SECRET differs" in failure(joiner)


def test_id_does_not_admit_another_user_of_the_host(pair, other_user):
    _, joiner = pair(0, other_user)
    assert "it is another user's process" in failure(joiner)


def test_id_and_secret_admit_another_user_of_the_host(pair, other_user):
    for process in pair(0, other_user, envs=[{"TUTTI_SECRET": "both"}] * 2):
        assert "paired" in process.finish().stdout
