"""Where `mpirun` puts ranks: on made-up machines, beside the launchers whose flags it takes, and on this one."""

import os
import re
import socket

import pytest
from prebuilt import from_conda, from_debian

# Core c has processors 2c and 2c + 1. An L3 cache has two cores, and a package four.
MACHINE = {"HWLOC_SYNTHETIC": "package:2 numa:1 l3:2 l2:2 l1:1 core:1 pu:2"}
HOST = socket.gethostname()
PROCESSORS = sorted(os.sched_getaffinity(0))[:2]

# The flags, each rank's processors, and the launchers that must agree: Hydra, and Open MPI 4 and 5.
PLANS = [
    ("-n 3", "0-3 4-9 10-15", ""),
    ("-n 3 -bind-to core", "0-1 2-3 4-5", "H5"),
    ("-n 3 -bind-to hwthread", "0 1 2", "H"),
    ("-n 5 -bind-to core:2", "0-3 4-7 8-11 12-15 0-3", "H"),
    ("-n 3 -bind-to core:3", "0-5 6-11 0-1,12-15", "H"),
    ("-n 3 -bind-to socket", "0-7 8-15 0-7", "H4"),
    ("-n 3 -bind-to numa", "0-7 8-15 0-7", "H4"),
    ("-n 3 -bind-to l3cache", "0-3 4-7 8-11", "H"),
    ("-n 2 -bind-to l1dcache:2", "0-3 4-7", "H"),
    ("-n 3 -bind-to core:2 -map-by socket", "0-3 8-11 4-7", "H"),
    ("-n 5 -bind-to core -map-by core:2", "0-1 4-5 8-9 12-13 2-3", "H"),
    ("-n 2 -bind-to core:2 -map-by core", "0-3 2-5", "H"),
    ("-n 4 -bind-to hwthread -map-by l3cache:3", "0 12 8 4", "H"),
    ("-n 3 -bind-to hwthread -map-by socket", "0 8 1", "H4"),
    ("-n 3 -bind-to user:0+2,1+4,3", "0,2 1,4 3", "H"),
    ("-n 4 -bind-to user:4-7x2,1", "4-7 4-7 1 -", ""),
    ("-n 3 -bind-to rr", "0 1 2", "H"),
    ("-n 4 --map-by socket --bind-to core", "0-1 8-9 2-3 10-11", "H4"),
    ("-n 4 --map-by package --rank-by slot --bind-to core", "0-1 8-9 2-3 10-11", "5"),
    ("-n 4 --map-by package --rank-by fill --bind-to core", "0-1 2-3 8-9 10-11", "5"),
    ("-n 4 --map-by socket --rank-by core --bind-to core", "0-1 2-3 8-9 10-11", "4"),
    ("-n 6 --map-by core --rank-by socket --bind-to core", "0-1 8-9 2-3 10-11 4-5 6-7", "4"),
    ("-n 5 --map-by core --bind-to socket", "0-7 0-7 0-7 0-7 8-15", "H4"),
    ("-n 4 --map-by l3cache", "0-3 4-7 8-11 12-15", "45"),
    ("-n 3 --map-by numa", "0-7 8-15 0-7", "4"),
    ("-n 3 --map-by hwthread --use-hwthread-cpus", "0 1 2", "45"),
    ("-n 3 --map-by slot:PE=2 --bind-to core", "0-3 4-7 8-11", "45"),
    ("-n 3 --map-by node:PE=2", "0-3 4-7 8-11", "45"),
    ("-n 3 --map-by socket:PE=2", "0-3 8-11 4-7", "4"),
    ("-n 2 --map-by slot:PE=3 --use-hwthread-cpus", "0-2 3-5", "45"),
    ("--map-by core:PE=4", "0-7 8-15", ""),
    ("-n 2 --cpus-per-proc 3", "0-5 6-11", ""),
    ("--map-by ppr:2:socket", "0-7 0-7 8-15 8-15", "45"),
    ("--map-by ppr:2:socket:PE=2", "0-3 4-7 8-11 12-15", "45"),
    ("--map-by ppr:1:l3cache --bind-to core", "0-1 4-5 8-9 12-13", "5"),
    ("--map-by ppr:2:socket --rank-by socket --bind-to core", "0-1 8-9 2-3 10-11", "4"),
    ("-npersocket 1", "0-7 8-15", ""),
    ("-n 3 --cpu-set 2-4 --bind-to core", "4-5 6-7 8-9", ""),
    ("-n 2 --cpu-set 2-5", "4-7 8-11", ""),
    ("-n 2 --cpu-list 1,3 --bind-to cpu-list", "2-3,6-7 2-3,6-7", ""),
    ("-n 3 --cpu-list 0,2,5 --bind-to cpu-list:ordered", "0-1 4-5 10-11", ""),
    ("-n 2 --map-by pe-list=1,6:ordered", "2-3 12-13", "5"),
    ("-n 2 --mca rmaps_base_mapping_policy PACK --mca hwloc_base_binding_policy L2", "0-1 8-9", ""),
    ("-n 2 --map-by slot:PE=2 --bind-to none", "- -", ""),
    ("-n 9 --map-by core", "- " * 9, ""),
]


@pytest.fixture
def mpirun(build, run):
    return lambda *words, **options: run(build / "lib/tutti/mpi/bin/mpirun", *words, **options)


@pytest.fixture
def plan(mpirun, tmp_path):
    return lambda flags, env=MACHINE, **options: mpirun(
        "--display-map", "--do-not-launch", *flags.split(), "no-program", env=env, cwd=tmp_path, **options
    )


def processors_in(output):
    return [line.rpartition(" ")[2].replace("bound", "-") for line in output.splitlines()]


def numbers(ranges):
    pairs = (item.split("-") for item in ranges.split(","))
    return {number for pair in pairs for number in range(int(pair[0]), int(pair[-1]) + 1)}


@pytest.mark.parametrize(("flags", "expected"), [case[:2] for case in PLANS])
def test_plan(plan, flags, expected):
    result = plan(flags)
    assert (processors_in(result.stdout), result.stderr) == (expected.split(), "")


def ones(mask, mark):
    return {index for index, character in enumerate(mask) if character == mark}


def ask_hydra(run, flags, _):
    output = run(from_debian("mpiexec.hydra"), *flags, "true", env=MACHINE | {"HYDRA_TOPO_DEBUG": 1}).stdout
    return [ones(mask.replace(" ", ""), "1") for _, mask in sorted(re.findall(r"process (\d) binding: (.*)", output))]


def ask_open_mpi_4(run, flags, machine):
    """It fails once it has shown the map."""
    flags = ["--allow-run-as-root", "-H", "localhost:8", "--display-map", "--do-not-launch", *flags]
    env = {"HWLOC_XMLFILE": machine, "HWLOC_THISSYSTEM": 1}
    output = run(from_debian("mpirun.openmpi"), *flags, "true", env=env, check=False).stdout
    return [ones(re.sub(r"[][/]", "", mask), "B") for _, mask in sorted(re.findall(r"rank: (\d) .*:(\[.*)", output))]


def ask_open_mpi_5(run, flags, machine):
    flags = ["--allow-run-as-root", "--prtemca", "hwloc_use_topo_file", machine, "--display", "map", *flags]
    output = run(from_conda("openmpi/bin/mpirun"), "--do-not-launch", *flags, "true", check=False).stdout
    places = sorted(re.findall(r"rank: (\d) Bound: package\[\d\]\[(core|hwt):L?(.*)\]", output))
    return [
        numbers(ranges) if kind == "hwt" else {2 * core + thread for core in numbers(ranges) for thread in (0, 1)}
        for _, kind, ranges in places
    ]


@pytest.mark.parametrize(
    ("launcher", "flags"), [(launcher, flags) for flags, _, launchers in PLANS for launcher in launchers]
)
def test_the_real_launcher_agrees(plan, run, tmp_path, launcher, flags):
    machine = tmp_path / "machine.xml"
    if launcher != "H":
        run(from_conda("openmpi/bin/lstopo-no-graphics"), "-i", MACHINE["HWLOC_SYNTHETIC"], machine)
    theirs = {"H": ask_hydra, "4": ask_open_mpi_4, "5": ask_open_mpi_5}[launcher](run, flags.split(), machine)
    assert [numbers(ranges) for ranges in processors_in(plan(flags).stdout)] == theirs


@pytest.mark.parametrize(
    ("machine", "flags", "expected"),
    [
        ("package:2 core:2 pu:2(indexes=0,4,1,5,2,6,3,7)", "-n 3 -bind-to core", "0,4 1,5 2,6"),
        ("package:2 core:2 pu:2(indexes=0,4,1,5,2,6,3,7)", "-n 3 -bind-to hwthread", "0 4 1"),
        ("package:2 core:2 pu:2(indexes=0,4,1,5,2,6,3,7)", "-n 3 -bind-to rr", "0 1 2"),
        ("package:2 [numa] [numa] core:2 pu:1", "--map-by ppr:1:numa", "0-1 2-3"),
        ("package:1 die:2 core:2 pu:1", "-n 2 --bind-to die", "0-1 2-3"),
        ("pu:4", "-n 2 --map-by socket:PE=2", "0-1 2-3"),
    ],
)
def test_other_machines(plan, machine, flags, expected):
    assert processors_in(plan(flags, env={"HWLOC_SYNTHETIC": machine}).stdout) == expected.split()


def test_a_small_socket_is_not_overloaded(plan):
    output = plan("-n 4 --cpu-set 3-6 --map-by socket --bind-to core").stdout
    assert processors_in(output) == ["6-7", "8-9", "10-11", "12-13"]


def test_ranks_that_share_the_cores_they_asked_for_are_a_warning(plan):
    assert "some share them" in plan("-n 3 --map-by slot:PE=4").stderr
    assert plan("-n 3 --map-by slot:PE=4 --oversubscribe").stderr == ""


@pytest.mark.parametrize(
    ("text", "flags", "expected"),
    [
        ("rank 1=localhost slot=1:0-2\nrank 0=localhost slot=0:0,1\n", "-rf places", "0-3 8-13"),
        ("\ufeff# two\r\n\r\n RANK 0 = localhost  Slot = 1 : 0 - 2 \r\nrank 1=localhost", "-rf places", "8-13 0-15"),
        ("rank 0=+n0 slot=0:*;1:3\nrank 1=+n0 slot=2", "-n 1 -H localhost --map-by rankfile:file=places", "0-7,14-15"),
        ("rank 0=localhost slot=1:2:1\nrank 1=localhost slot=6,1", "-rf places", "13 2-3,12-13"),
        ("rank 0=localhost slot=5", "-rf places --use-hwthread-cpus", "5"),
        ("rank 0=localhost slot=5", "-rf places --mca rmaps_rank_file_physical 1", "4-5"),
    ],
)
def test_rank_file(plan, tmp_path, text, flags, expected):
    (tmp_path / "places").write_bytes(text.encode())
    assert processors_in(plan(flags).stdout) == expected.split()


@pytest.mark.parametrize(
    ("flags", "text", "message"),
    [
        ("--map-by shelf", "", "--map-by must be slot, node"),
        ("--map-by slot:PE=two", "", "the number in --map-by slot:PE=two must be a whole number"),
        ("--map-by slot:fast", "", "unknown qualifier 'fast'"),
        ("--map-by ppr:2", "", "must end in node"),
        ("--map-by slot:PE=9", "", "asks for 9 of type Core"),
        ("--map-by slot:PE=2 --bind-to socket", "", "--bind-to must be core, hwthread or none"),
        ("--rank-by luck", "", "--rank-by must be"),
        ("--bind-to l4cache", "", "hwloc finds no L4Cache"),
        ("--bind-to gpu:1", "", "use numa, or a rank file"),
        ("--bind-to cpu-list", "", "add --cpu-list"),
        ("--bind-to user:0,16", "", "names processor 16"),
        ("--bind-to user:0;1", "", "is not like 0+2"),
        ("--cpu-set 7-8", "", "names core 8"),
        ("--cpu-set 3-1", "", "is not like 0,2-5"),
        ("-n 9 --nooversubscribe", "", "9 ranks are too many for one host, which takes 8"),
        ("-nolocal", "", "no host is left"),
        ("-H a,b -rankmap 0,2", "", "names host 2"),
        ("-H a,b -rankmap (0,2", "", "-rankmap must be like"),
        ("-rf missing", "", "cannot read the rank file 'missing'"),
        ("-rf places", "", "no line for rank 0"),
        ("-rf places -n 2", "rank 0=localhost slot=0", "no line for rank 1"),
        ("-rf places", "rank 0=a slot=0\nrank 0=a slot=1", "places:2: rank 0 has a line already"),
        ("-rf places", "localhost slots=2", "expected a line like"),
        ("-rf places", "rank 0=a;b slot=0", "not a valid host name"),
        ("-rf places", "rank 0=+n1 slot=0", "add -host or -hostfile"),
        ("-rf places", "rank 0=localhost slot=all", "the slot 'all' is not like"),
        ("-rf places", "rank 0=localhost slot=2:0", "names package 2"),
    ],
)
def test_mistakes(plan, tmp_path, flags, text, message):
    (tmp_path / "places").write_text(text)
    result = plan(flags, check=False)
    assert (result.returncode, result.stdout, result.stderr.count("\n")) == (2, "", 1) and message in result.stderr


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("-H a:2,b:2", "aabb"),
        ("-H a:2,b:1 -n 5", "aabaa"),
        ("-H a:4,b:2 --map-by node", "ababaa"),
        ("-H a:4,b:4 -n 4 --map-by node --rank-by slot", "aabb"),
        ("-H a:4,b:4 -n 6 --rank-by node", "ababaa"),
        ("-H a:8,b:8 -n 6 --map-by socket:span", "aabbaa"),
        ("-H a,b --map-by ppr:2:socket", "aaaabbbb"),
        ("-H a,b --map-by ppr:2:socket --rank-by socket:span", "aabbaabb"),
        ("-H a:9,b -pernode", "ab"),
        ("-H b,a,b:4,c --map-by seq", "babc"),
        ("-H localhost:2,a,b -nolocal", "ab"),
        ("-H a,b:3,c:2 -order-nodes descending", "bbbcca"),
        ("-H a,b,c -rankmap 2,(0,2,2) -n 6", "caabbc"),
        ("-H b -n 1 x : -H a,b -n 2", "bab"),
        ("-H b,a -n 1 x : -n 2", "bab"),
        ("-H a:2,b:2 -n 2 x : -H a:2,b:2 -n 2 y : -H a:2,b:2 -n 1", "aabba"),
        ("-H a:2,b:2 --mca rmaps round_robin", "aabb"),
        ("-H a:2,b:2 --mca rmaps seq", "ab"),
    ],
)
def test_hosts_of_ranks(plan, flags, expected):
    assert plan(flags).stdout == "".join(f"rank {rank} on {host}\n" for rank, host in enumerate(expected))


@pytest.mark.parametrize(
    ("flags", "env", "expected"),
    [
        ("", {}, "r1n09x r1n09x r1n10x r1n10x r3n09x r3n10x b"),
        ("-n 2 --map-by node", {"SLURM_STEP_ID": 4294967290}, "r1n09x r1n10x"),
        ("-n 2", {"SLURM_STEP_ID": 0}, "0-7 8-15"),
        ("-n 2 -rmk user", {}, "0-7 8-15"),
        ("", {"SLURM_JOB_NODELIST": "n1", "SLURMD_NODENAME": "n1"}, "0-7 8-15"),
    ],
)
def test_slurms_allocation(plan, flags, env, expected):
    allocation = {"SLURM_JOB_NODELIST": "r[1,3]n[09-10]x,b", "SLURM_TASKS_PER_NODE": "2(x2),1(x3)"}
    assert processors_in(plan(flags, env=MACHINE | allocation | env).stdout) == expected.split()


@pytest.mark.parametrize(("nodes", "tasks"), [("n[1-", "1"), ("n[2-1]", "1"), ("n[1-2]", "1"), ("n", "1(x")])
def test_a_damaged_allocation(plan, nodes, tasks):
    result = plan("", env={"SLURM_JOB_NODELIST": nodes, "SLURM_TASKS_PER_NODE": tasks}, check=False)
    assert result.returncode == 2 and "cannot read Slurm's allocation" in result.stderr


def test_a_full_host_takes_no_more(plan, tmp_path):
    (tmp_path / "hosts").write_text("a slots=1 max_slots=1\nb slots=1\n")
    assert processors_in(plan("-f hosts -n 4").stdout) == list("abbb")


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("-n 1 --map-by slot:PE=2 --bind-to core", [[0, 1]]),
        ("-n 2 -bind-to core:2", [[0, 1], [0, 1]]),
        ("-n 2 --cpu-list 1,0 --bind-to cpu-list:ordered", [[1], [0]]),
    ],
)
def test_ranks_get_what_is_reported(mpirun, flags, expected):
    if len(PROCESSORS) < 2:
        pytest.skip("needs two processors")
    env = {"HWLOC_SYNTHETIC": f"core:2 pu:1(indexes={PROCESSORS[0]},{PROCESSORS[1]})", "HWLOC_THISSYSTEM": 1}
    result = mpirun(
        "-l", "--report-bindings", *flags.split(), "grep", "Cpus_allowed_list", "/proc/self/status", env=env
    )
    lists = [line.split()[-1] for line in sorted(result.stdout.splitlines())]
    assert [numbers(each) for each in lists] == [{PROCESSORS[core] for core in cores} for cores in expected]
    assert processors_in(result.stderr) == lists
    assert re.match(f"rank 0 on {re.escape(HOST)}: package 0, cores? [-01]+, processors? ", result.stderr)


def test_memory_policy(mpirun):
    show = "head", "-1", "/proc/self/numa_maps"
    assert mpirun("-n", 1, "-membind", "interleave:0", *show).stdout.split()[1] == "interleave:0"
    assert "-membind must be" in mpirun("-n", 1, "-membind", "bind:0x", *show, check=False).stderr
