"""Checked jobs under real launchers, on the hosts of a bed; and what a process makes of the variables that it finds."""

import getpass
import os
import re
import shlex
import shutil
import socket
import time
from pathlib import Path

import pytest
from beds import Bed
from test_job_end import assert_children_ran_alone
from test_network import wait_until

SLURM = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "tutti/slurm/usr"  # setup.sh unpacks it
QUICK = {"TUTTI_TIMEOUT": 30}


def find(package, *names):
    """The first of these programs in PATH."""
    folders = [*os.environ["PATH"].split(":"), SLURM / "bin", SLURM / "sbin"]
    found = (shutil.which(name, path=folder) for folder in folders for name in names)
    return next(filter(None, found), None) or pytest.skip(f"{names[0]} is missing: install {package}")


def assert_right(output, size, times=1):
    expected = [(str(rank), str(size)) for rank in range(size)] * times
    assert sorted(re.findall(r"rank (\d+) of (\d+): right", output)) == sorted(expected), output


@pytest.fixture(scope="module")
def member(build):
    return build / "tests/member"


@pytest.fixture(scope="module")
def bed():
    with Bed(2) as bed:
        yield bed


@pytest.fixture(scope="module")
def ssh(bed):
    """The environment in which `ssh HOST COMMAND` reaches the bed's hosts."""
    return {"PATH": f"{Path(bed.remote_shell()).parent}:{os.environ['PATH']}"}


@pytest.fixture(scope="module")
def slurm_conf(bed):
    """The configuration of a private cluster, whose daemons run on the bed."""
    if os.geteuid():
        pytest.skip("Slurm's daemons need root")
    names = ("munged", "slurmctld", "slurmd", "slurmstepd")
    daemon = {name: find("slurm-wlm", name, f"{name}-wlm") for name in names}
    folder = bed.folder
    (folder / "key").write_bytes(os.urandom(128))
    (folder / "tmp").mkdir()
    (folder / "slurm.conf").write_text(f"""
        ClusterName=bed
        SlurmctldHost=host0
        SlurmUser={getpass.getuser()}
        AuthInfo=socket={folder}/munge
        StateSaveLocation={folder}/state
        SlurmdSpoolDir={folder}/%n
        SlurmctldPidFile={folder}/slurmctld.pid
        SlurmdPidFile={folder}/%n.pid
        SlurmctldLogFile={folder}/slurmctld.log
        SlurmdLogFile={folder}/%n.log
        TmpFS={folder}/tmp
        MpiParams=ports=20000-20099
        MailProg=/bin/true
        ProctrackType=proctrack/linuxproc
        SlurmdParameters=config_overrides
        SchedulerParameters=batch_sched_delay=0
        NodeName=host[0-1] CPUs=4
        PartitionName=all Nodes=ALL Default=YES OverSubscribe=FORCE
    """)
    env = f"cd {folder}; export SLURM_CONF={folder}/slurm.conf; "
    files = " ".join(f"--{name}-file={folder}/{name}" for name in ("key", "log", "pid", "seed"))
    bed.shell(0, f"{env} {daemon['munged']} --force --socket={folder}/munge {files}; {daemon['slurmctld']}")
    for host in bed.hosts:
        bed.shell(host, f"{env} mount -t tmpfs none tmp; {daemon['slurmd']} -d {daemon['slurmstepd']}")
    return folder / "slurm.conf"


@pytest.fixture
def idle_slurm(bed, slurm_conf):
    """idle_slurm() waits for both nodes, and gives the environment in which Slurm's commands reach them."""
    states = f"SLURM_CONF={slurm_conf} {find('slurm-wlm', 'sinfo')} --noheader --format='%D %T'"

    # A node becomes idle by registering, so the file gives it no State. A job that is placed on it sooner gets Slurm's
    # oldest protocol, and srun drops all of its output. After a job, a node is "completing" for a moment, and an
    # srun that has to queue for it says so on standard error.
    def idle_slurm():
        deadline = time.monotonic() + 30
        while bed.shell(0, states) != "2 idle\n":
            assert time.monotonic() < deadline, (bed.folder / "slurmctld.log").read_text()
            time.sleep(0.05)
        return {"SLURM_CONF": slurm_conf}

    return idle_slurm


@pytest.fixture
def srun(bed, idle_slurm, run):
    def srun(*words, program="srun", env=None, **options):
        return run(*bed.on(0), find("slurm-wlm", program), *words, env=idle_slurm() | QUICK | (env or {}), **options)

    return srun


def hydra():
    return [find("mpich", "mpiexec.hydra"), "-hosts", "host0:2,host1:2"]


def open_mpi():
    folder = Path(find("openmpi-bin", "ompi_info")).parent
    program = shutil.which("mpirun.openmpi", path=folder) or folder / "mpirun"
    return [program, "--allow-run-as-root", "--oversubscribe", "--host", "host0:2,host1:2", "-x", "TUTTI_TIMEOUT"]


def torchrun(*options):
    # Under Python 3.11, torch 1.13 starts only if its workers' output is redirected.
    return [find("python3-torch", "torchrun"), "--no_python", "--monitor_interval=0.1", "-r1", "-t1", *options]


@pytest.fixture(params=["srun-pmix", "srun-pmi2", "hydra", "open-mpi"])
def launch(request, bed, run):
    """Runs a command as four ranks on two hosts, under each launcher that speaks a protocol."""
    if request.param.startswith("srun"):
        prefix = [find("slurm-wlm", "srun"), f"--mpi={request.param[5:]}", "-N2"]
        base = request.getfixturevalue("idle_slurm")()
    else:
        prefix, base = hydra() if request.param == "hydra" else open_mpi(), request.getfixturevalue("ssh")

    def launch(*command, kill_on_bad_exit=True, **options):
        """Without that, srun lets the other tasks go on."""
        env = base | QUICK | {"SLURM_KILL_BAD_EXIT": int(kill_on_bad_exit)}
        return run(*bed.on(0), *prefix, "-n", 4, *command, env=env, timeout=20, **options)

    return launch


# ---- Launchers that speak a protocol ----


def test_job_ends_cleanly_after_a_fork_and_a_second_world(launch, member):
    result = launch(member, "sum", "fork", "join", "sum")
    assert_right(result.stdout, 4, times=2)
    # Open MPI's launcher warns when its child has called exec before its own setpgid(), which is a race of its own.
    assert [line for line in result.stderr.splitlines() if "plm:rsh: Warning: setpgid(" not in line] == []


@pytest.mark.parametrize("launch", ["srun-pmix", "srun-pmi2", "hydra"], indirect=True)
def test_a_job_that_fills_its_slots_spawns(launch, build):
    """Open MPI 4.1's launcher fails at that, with its own library too. test_spawn.py leaves it some slots."""
    assert launch(build / "tests/dynamic_mpi_abi", "grandparent").stdout == "replaced\n"


def test_crash_stops_ranks_that_are_not_in_a_call(launch, member):
    result = launch(member, "sum", "crash@3", "await=/never", check=False)
    assert result.returncode != 0
    assert "rank 3 of 4: right" in result.stdout


def test_exit_status_fails_the_job(launch, member):
    result = launch(member, "sum", "exit=3@3", "sum", check=False)
    assert result.returncode != 0
    assert result.stdout.count("rank 3 of 4: right") == 1


@pytest.mark.parametrize("code", [7, 0, pytest.param(-2, marks=pytest.mark.full)])
def test_mpi_abort_stops_ranks_that_are_not_in_a_call(request, launch, ends, code):
    result = launch(ends, "abort", code, kill_on_bad_exit=False, check=False)
    assert "before" in result.stdout
    assert f"rank 3: MPI_Abort: called with error code {code}" in result.stderr
    assert result.returncode == code % 256 or "srun" in request.node.name  # which reports the others' signal


def test_rank_that_exits_before_init_ends_the_job(request, launch, ends):
    script = 'TUTTI_TIMEOUT=0; [ "$PMI_RANK$PMIX_RANK" = 3 ] || exec "$0"'
    result = launch("sh", "-c", script, ends, kill_on_bad_exit=False, check=False)
    assert result.returncode != 0
    if "open-mpi" not in request.node.name:  # whose launcher may notice first
        assert "local rank 1 on host host1 has exited, and so will never join" in result.stderr


def test_children_of_a_rank_are_jobs_of_their_own(launch, ends):
    assert_children_ran_alone(launch(ends, "children", "after"), children=8)


def test_children_of_a_lone_rank_leave_pmix_alone(bed, run, ends):
    result = run(*bed.on(0), *open_mpi()[:3], "-n", 1, ends, "children", "after")
    assert result.stderr.count("so it is a job of its own") == 4


def test_rank_that_never_joins_is_a_timeout(launch, member):
    script = f'[ "$PMI_RANK$PMIX_RANK" != 3 ] || exec sleep 3; TUTTI_TIMEOUT=0.5 exec {shlex.quote(str(member))}'
    result = launch("sh", "-c", script, check=False)
    assert result.returncode != 0
    assert "not every rank has started Tutti" in result.stderr


def test_rank_that_is_late_for_the_launcher_is_a_warning(launch, member):
    script = f'[ "$PMI_RANK$PMIX_RANK" != 3 ] || sleep 2.5; TUTTI_STALL=0.2 exec {shlex.quote(str(member))} sum'
    result = launch("sh", "-c", script)
    assert_right(result.stdout, 4)
    assert "warning: init: after 0.2 s, not every rank has started Tutti" in result.stderr


@pytest.mark.parametrize("launcher", ["srun-pmix", "srun-pmi2", "hydra", "open-mpi", "torchrun", "tutti-run"])
def test_job_on_one_host_listens_on_no_port(request, bed, start, build, member, tmp_path, launcher):
    env = request.getfixturevalue("idle_slurm")() if launcher.startswith("srun") else {}
    prefix = {
        "hydra": lambda: [hydra()[0], "-n", 3],
        "open-mpi": lambda: [*open_mpi()[:3], "-n", 3],
        "torchrun": lambda: torchrun("--nproc_per_node=3"),
        "tutti-run": lambda: [build / "bin/tutti", "run", "-n", 3],
    }.get(launcher, lambda: [find("slurm-wlm", "srun"), f"--mpi={launcher[5:]}", "-whost0", "-N1", "-n", 3])()
    job = start(*bed.on(0), *prefix, member, "sum", f"await={tmp_path}/go", env=env | QUICK)
    wait_until(lambda: job.output().count("right") == 3)
    sockets = bed.shell(0, "ss -Hxtulp").splitlines()
    (tmp_path / "go").touch()
    own = [line for line in sockets if set(re.findall(r'\("(.*?)",', line)) == {"member"}]  # launchers leak theirs
    assert {line.split()[0] for line in own} <= {"u_str", "u_dgr"} and own, sockets
    job.finish()


def test_ranks_that_a_wrapper_moves_to_other_networks(bed, run, member):
    ranks = [word for host in bed.hosts for word in (":", "-n", 1, *bed.on(host)[:2], "--net", member, "sum")]
    assert_right(run(*bed.on(0), hydra()[0], *ranks[1:], env=QUICK).stdout, 2)


def test_variables_from_outside_the_launcher_are_ignored(launch, member):
    result = launch("env", "RANK=0", "WORLD_SIZE=1", member, "sum")
    assert_right(result.stdout, 4)
    assert "WORLD_SIZE is 1, but a launcher started 4 processes" in result.stderr


# ---- Slurm ----


def test_srun_with_no_pmi_is_an_error(srun, member):
    result = srun("--mpi=none", "-N2", "-n2", member, "sum", check=False)
    assert (result.returncode, result.stdout) == (1, "")
    assert result.stderr.count("add --mpi=pmix or --mpi=pmi2") == 2


@pytest.mark.parametrize("options", ["-N1", "-N2 --resv-ports=1", "-N2 --export=ALL,TUTTI_MASTER_PORT=29500"])
def test_srun_with_cray_shasta(srun, member, options):
    result = srun("--mpi=cray_shasta", "-n3", *options.split(), member, "sum", "join", "sum")
    assert_right(result.stdout, 3, times=2)


def test_srun_with_variables_set_by_hand(srun, member):
    script = 'RANK=$SLURM_PROCID exec "$0" sum'
    env = {"WORLD_SIZE": 3, "MASTER_ADDR": "host0", "MASTER_PORT": 29500}
    assert_right(srun("--mpi=none", "-N2", "-n3", "sh", "-c", script, member, env=env).stdout, 3)


def test_plain_process_in_an_allocation_is_a_world_of_one(srun, member, tmp_path):
    assert_right(srun("-N2", "-n4", member, "sum", program="salloc").stdout, 1)
    script = f"{shlex.quote(str(member))} sum; touch {tmp_path}/done"
    srun("-N2", "-n4", "-o", tmp_path / "out", "--wrap", script, program="sbatch")
    deadline = time.monotonic() + 30
    while not (tmp_path / "done").exists() and time.monotonic() < deadline:
        time.sleep(0.05)
    assert_right((tmp_path / "out").read_text(), 1)


def test_tutti_run_under_srun(srun, build, member):
    script = '"$0" run -n 2 --nnodes 2 --node-rank $SLURM_NODEID --master host0:29500 "$1" sum'
    result = srun("--mpi=pmix", "-N2", "-n2", "sh", "-c", script, build / "bin/tutti", member)
    assert_right(result.stdout, 4)
    assert result.stderr == ""


def test_hydra_whose_proxies_srun_starts(srun, member):
    env = {"SLURM_MPI_TYPE": "pmix", "PATH": f"{Path(find('slurm-wlm', 'srun')).parent}:{os.environ['PATH']}"}
    assert_right(srun("-N2", "-n4", hydra()[0], member, "sum", program="salloc", env=env).stdout, 4)


@pytest.mark.parametrize("launcher", [hydra, open_mpi])
def test_tuttis_mpirun_in_an_allocation(srun, build, member, tmp_path, launcher):
    chosen = tmp_path / ("mpiexec.hydra" if launcher is hydra else "mpirun.openmpi")
    chosen.write_text(f'#!/bin/sh\nexec {launcher()[0]} "$@"\n')
    chosen.chmod(0o755)
    env = {
        "SLURM_MPI_TYPE": "pmix",
        "PATH": f"{tmp_path}:{Path(find('slurm-wlm', 'srun')).parent}:{os.environ['PATH']}",
    }
    command = [build / "bin/tutti", "mpirun", "--map-by", "node", "sh", "-c", 'echo $PMI_RANK@$(hostname); "$0" sum']
    output = srun("-N2", "--ntasks-per-node=2", *command, member, program="salloc", env=env).stdout
    assert_right(output, 4)
    assert sorted(re.findall(r"\d@\w+", output)) == [f"{rank}@host{rank % 2}" for rank in range(4)]


# ---- torchrun ----


def test_torchrun_under_srun(srun, member, tmp_path):
    command = torchrun("--nnodes=2", "--nproc_per_node=2", "--master_addr=host0", f"--log_dir={tmp_path}")
    script = 'exec "$0" --node_rank=$SLURM_NODEID "$@"'
    assert_right(srun("--mpi=pmi2", "-N2", "-n2", "sh", "-c", script, *command, member, "sum").stdout, 4)


def test_torchrun_restarts_a_job(bed, run, member, tmp_path):
    command = torchrun("--standalone", "--nproc_per_node=2", "--max_restarts=1", f"--log_dir={tmp_path}")
    script = '[ $TORCHELASTIC_RESTART_COUNT = 1 ] || exec "$0" crash@1 await=/never; exec "$0" sum'
    assert_right(run(*bed.on(0), *command, "sh", "-c", script, member, env=QUICK).stdout, 2)


def test_torchrun_ends_after_an_abort_with_0(bed, run, ends, tmp_path):
    result = run(*bed.on(0), *torchrun("--nproc_per_node=4", f"--log_dir={tmp_path}"), ends, "abort", 0)
    assert (result.stdout + result.stderr).count("ends, since rank 3 has aborted the job") == 3


def test_torchrun_ends_if_a_rank_exits_before_init(bed, run, ends, tmp_path):
    command = torchrun("--nproc_per_node=2", f"--log_dir={tmp_path}")
    result = run(*bed.on(0), *command, "sh", "-c", '[ $RANK = 1 ] || exec "$0"', ends, check=False)
    assert result.returncode != 0
    assert "rank 1 on host host0 has exited, and so will never join" in result.stdout + result.stderr


@pytest.mark.full
def test_children_of_torchruns_ranks_are_jobs_of_their_own(bed, run, ends, tmp_path):
    command = torchrun("--nproc_per_node=4", f"--log_dir={tmp_path}")
    assert_children_ran_alone(run(*bed.on(0), *command, ends, "children"))


def test_torchrun_jobs_on_neighboring_ports(bed, start, member, tmp_path):
    def start_job(port, *steps):
        command = torchrun("--nproc_per_node=2", f"--master_port={port}", f"--log_dir={tmp_path}")
        return start(*bed.on(0), *command, member, *steps, env=QUICK | {"PYTHONUNBUFFERED": 1})  # it forwards "joined"

    first = start_job(29501, "say=joined", f"await={tmp_path}/go", "sum")
    deadline = time.monotonic() + 120
    while "joined" not in first.output():
        assert first.poll() is None and time.monotonic() < deadline
        time.sleep(0.05)
    assert_right(start_job(29500, "sum").finish().stdout, 2)
    (tmp_path / "go").touch()
    assert_right(first.finish().stdout, 2)


def test_torchrun_agents_may_disagree_on_the_restart_count(bed, start, member):
    env = QUICK | {"TORCHELASTIC_RUN_ID": "job", "GROUP_WORLD_SIZE": 2}
    ranks = bed.start_ranks(start, "sh", "-c", 'TORCHELASTIC_RESTART_COUNT=$RANK exec "$0" sum', member, env=env)
    assert_right("".join(rank.finish().stdout for rank in ranks), 2)


# ---- tutti run ----


@pytest.mark.asan
def test_tutti_run_on_each_node(bed, start, build, member):
    command = [build / "bin/tutti", "run", "-n", 2, "--nnodes", 2, "--master", "host0:29500", "--node-rank"]
    nodes = [start(*bed.on(host), *command, host, member, "sum", "join", "sum", env=QUICK) for host in (1, 0)]
    assert_right("".join(node.finish().stdout for node in nodes), 4, times=2)


def finish_on_each_node(bed, start, build, *command):
    launcher = [build / "bin/tutti", "run", "-n", 2, "--nnodes", 2, "--master", "host0:29500", "--node-rank"]
    nodes = [start(*bed.on(host), *launcher, host, *command) for host in bed.hosts]
    return [node.finish(check=False) for node in nodes]


@pytest.mark.parametrize("code", [0, 7])
def test_abort_ends_tutti_run_on_each_node(bed, start, build, ends, code):
    for node in finish_on_each_node(bed, start, build, "sh", "-c", f'"$0" abort {code}; exec sleep 600', ends):
        assert node.returncode == code
        assert f"rank 3 aborted the job with status {code}" in node.stderr


def test_rank_that_exits_before_init_ends_tutti_run_on_each_node(bed, start, build, ends):
    for node in finish_on_each_node(bed, start, build, "sh", "-c", '[ $RANK = 3 ] || exec "$0"', ends):
        assert node.returncode != 0
        assert "local rank 1 on host host1 has exited" in node.stderr


KUBEFLOW = {"PET_NNODES": 2, "PET_NPROC_PER_NODE": 3, "PET_MASTER_ADDR": "host0", "PET_MASTER_PORT": 29500}


@pytest.mark.parametrize(("options", "size"), [([], 6), (["-n", 1], 2)])
def test_tutti_run_in_kubeflows_pods(bed, start, build, member, options, size):
    command = [build / "bin/tutti", "run", *options, member, "sum"]
    pods = [start(*bed.on(host), *command, env=QUICK | KUBEFLOW | {"PET_NODE_RANK": host}) for host in bed.hosts]
    assert_right("".join(pod.finish().stdout for pod in pods), size)


def test_job_of_its_own_in_kubeflows_pod(bed, run, build, member):
    env = QUICK | KUBEFLOW | {"PET_NODE_RANK": 1}
    assert_right(run(*bed.on(1), build / "bin/tutti", "run", "--nnodes=1", "-n2", member, "sum", env=env).stdout, 2)
    alone = run(*bed.on(1), member, "sum", env=env)
    assert_right(alone.stdout, 1)
    assert "PET_NNODES is 2, but no launcher started this process" in alone.stderr


@pytest.mark.parametrize("launcher", [hydra, open_mpi])
def test_tutti_run_with_a_hostfile(bed, ssh, run, build, member, tmp_path, launcher):
    program = launcher()[0]
    chosen = tmp_path / ("mpiexec.hydra" if launcher is hydra else "mpirun.openmpi")
    chosen.write_text(f'#!/bin/sh\nexec {program} "$@"\n')
    chosen.chmod(0o755)
    (tmp_path / "hosts").write_text("host0:1\nhost1 slots=2\n")
    command = [build / "bin/tutti", "run", "--hostfile", tmp_path / "hosts", "sh", "-c", 'hostname; exec "$0" sum']
    output = run(*bed.on(0), *command, member, env=QUICK | {"PATH": f"{tmp_path}:{ssh['PATH']}"}).stdout
    assert_right(output, 3)
    assert sorted(re.findall(r"host\d", output)) == ["host0", "host1", "host1"]


# ---- The process ----


def test_rank_raises_its_limit_on_open_files(job, build):
    """Each rank has a socket for each other one."""
    command = ["prlimit", "--nofile=20:500", build / "bin/tutti", "perf", "alltoall", "-b1K", "-e1K", "-n1"]
    assert job(20, *command, env=QUICK | {"TUTTI_TRANSPORTS": "tcp", "TUTTI_ALGO": "pairwise"}).stderr == ""


@pytest.fixture
def under_yama(build, tmp_path):
    return {"env": {"LD_PRELOAD": build / "tests/libyama.so", "TUTTI_TRANSPORTS": "shm"}, "cwd": tmp_path}


def ptracers_in(folder):
    return [int(file.read_text()) for file in folder.glob("[0-9]*")]


EXCHANGE = ["perf", "sendrecv", "-b4M", "-e4M", "-n20"]


@pytest.mark.parametrize("single_copy", [1, 0])
def test_ranks_let_only_their_job_read_them_under_yama(job, build, under_yama, tmp_path, single_copy):
    """A shell stands between each rank and the launcher, whose pid it prints."""
    under_yama["env"] |= {"TUTTI_SINGLE_COPY": single_copy, "TUTTI_DEBUG": "info"}
    result = job(3, "sh", "-c", '"$@" && echo "parent $PPID"', "sh", build / "bin/tutti", *EXCHANGE, **under_yama)
    launchers = [int(pid) for pid in re.findall(r"parent (\d+)", result.stdout)]
    assert ((tmp_path / "read").exists(), ptracers_in(tmp_path)) == (single_copy, launchers * single_copy)
    assert "copied twice" not in result.stderr


def test_what_another_library_has_allowed_under_yama_stays(job, build, under_yama, tmp_path):
    under_yama["env"]["YAMA_ANY"] = 1
    job(2, build / "bin/tutti", *EXCHANGE, **under_yama)
    assert (tmp_path / "read").exists() and set(ptracers_in(tmp_path)) == {-1}


def test_doctor_knows_that_yama_is_no_obstacle(run, build, under_yama):
    assert "ranks may read each other's memory" in run(build / "bin/tutti", "doctor", **under_yama).stdout


# ---- Variables ----

SHASTA = "PALS_APID=1.0 SLURM_STEP_NUM_TASKS=2 SLURM_STEP_NUM_NODES=2 PMI_SIZE=2 PALS_RANKID=1 PALS_NODEID=1"


def variables(text):
    return dict(word.split("=", 1) for word in shlex.split(text))


@pytest.mark.asan
@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("RANK=0", "RANK is set, but WORLD_SIZE is not"),
        ("WORLD_SIZE=2", "WORLD_SIZE is set, but RANK is not"),
        ("RANK=2 WORLD_SIZE=2", 'RANK is "2", but must be a number from 0 to 1'),
        ("RANK=1x WORLD_SIZE=2", 'RANK is "1x"'),
        ("RANK=0 WORLD_SIZE=0", 'WORLD_SIZE is "0"'),
        ("RANK=0 WORLD_SIZE=99999999999999999999", "from 1 to 1048576"),
        ("RANK=0 WORLD_SIZE=2", "MASTER_ADDR is not"),
        ("RANK=0 WORLD_SIZE=2 MASTER_ADDR=host0", "MASTER_PORT is not"),
        ("RANK=0 WORLD_SIZE=2 MASTER_ADDR=host0 MASTER_PORT=65535", "from 1 to 65534"),
        ("RANK=0 WORLD_SIZE=2 MASTER_ADDR=host0:80 MASTER_PORT=80", "with no port"),
        ("RANK=0 WORLD_SIZE=2 MASTER_ADDR='host0 host1' MASTER_PORT=80", "one host's name"),
        ("RANK=0 WORLD_SIZE=1 SLURM_STEP_NUM_TASKS=2", "one of 2 processes"),
        ("PMI_RANK=1", "PMI_FD and PMI_SIZE are not"),
        ("PMI_RANK=1 PMI_SIZE=2", "PMI_FD is not set"),
        (f"{SHASTA} SLURM_STEP_NODELIST=a,b", "has reserved no port"),
        (f"{SHASTA} SLURM_STEP_NODELIST=a,b PALS_RANKID=0", "rank 0 must be on the step's first host"),
        (f"{SHASTA} SLURM_STEP_NODELIST=r[07,09]n[3-4]x,b PMI_CONTROL_PORT=9 TUTTI_TIMEOUT=0.1", 'resolve "r07n3x"'),
        ("PMI_FD=9", "PMI_SIZE is not"),
        ("PMI_RANK=1 PMI_SIZE=2 PMI_FD=99", "cannot talk to the launcher on PMI_FD=99"),
        ("PMI_RANK=1 PMI_SIZE=2 PMI_FD=1", "cannot talk to the launcher on PMI_FD=1"),
        ("PMI_PORT=host0:1 PMI_ID=0", "without -pmi-port"),
        ("OMPI_COMM_WORLD_SIZE=2", "did not set PMIX_RANK"),
        ("PMIX_RANK=1", "cannot talk to the launcher: PMIx_Init"),
        ("PMIX_RANK=1 PMIX_NAMESPACE=gone", "cannot talk to the launcher: PMIx_Init"),
    ],
)
def test_launcher_that_cannot_be_followed(bed, run, member, text, message):
    result = run(*bed.on(0), member, "sum", env=variables(text), check=False)
    assert (result.returncode, result.stdout) == (1, "")
    assert message in result.stderr


@pytest.mark.parametrize("text", ["MASTER_ADDR=host1 MASTER_PORT=1", "RANK= WORLD_SIZE=", "RANK=0 WORLD_SIZE=1"])
def test_variables_that_mean_a_world_of_one(bed, run, member, text):
    assert_right(run(*bed.on(0), member, "sum", env=variables(text)).stdout, 1)


def test_variables_with_stray_spaces(bed, start, member):
    env = QUICK | {"WORLD_SIZE": " 2\r", "MASTER_ADDR": " HOST0\r\n", "MASTER_PORT": "29500 "}
    assert_right("".join(rank.finish().stdout for rank in bed.start_ranks(start, member, "sum", env=env)), 2)


def test_pmix_with_no_library(run, build, member, tmp_path):
    (tmp_path / "libpmix.so.2").touch()
    result = run(member, env={"PMIX_RANK": 0, "LD_LIBRARY_PATH": tmp_path}, check=False)
    assert result.returncode == 1
    assert "speaks PMIx, but its library is missing" in result.stderr
    assert re.search(r"pmix +off", run(build / "bin/tutti", "info", env={"LD_LIBRARY_PATH": tmp_path}).stdout)


INIT_REPLIES = ["cmd=response_to_init rc=0\n", "cmd=my_kvsname kvsname=store\n"]


@pytest.mark.asan
@pytest.mark.parametrize(
    ("replies", "message"),
    [
        ([], "it closed the connection"),
        (["cmd=response_to_init rc=-1\n"], "refused PMI's cmd=init with rc=-1"),
        (["HTTP/1.1 400\n"], "answered PMI's cmd=init with"),
        (["x" * 5000], "a line of more than 1024 bytes"),
        ([INIT_REPLIES[0], f"cmd=my_kvsname kvsname={'x' * 900}\n"], "did not name its PMI store"),
        ([*INIT_REPLIES, "cmd=barrier_out\n", "cmd=get_result rc=0 value=abc\n"], "a damaged copy"),
    ],
)
def test_pmi_server_that_misbehaves(start, member, replies, message):
    ours, theirs = socket.socketpair()
    with ours, theirs:
        rank = start(member, env={"PMI_FD": theirs.fileno(), "PMI_RANK": 1, "PMI_SIZE": 2}, pass_fds=[theirs.fileno()])
        ours.settimeout(30)
        for reply in replies:
            assert ours.recv(1024).startswith(b"cmd=")
            ours.sendall(reply.encode())
        ours.shutdown(socket.SHUT_WR)
        result = rank.finish(check=False)
    assert result.returncode == 1
    assert message in result.stderr
