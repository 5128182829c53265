"""libfabric and UCX, on their TCP providers. `soft_roce` runs them on real verbs."""

import contextlib
import itertools
import json
import random
import re
import signal
import time
from pathlib import Path

import beds
import pytest
from prebuilt import CACHE
from test_faults import draw_runs, perform_all
from test_network import QUICK, assert_right, counted, failure, filter_packets, wait_until
from test_rails import MB, STOPPED, Job, broken

pytestmark = pytest.mark.checked

slow = pytest.mark.full
NEWER = CACHE / "mpi4py/lib"  # conda-forge's MPICH brings both libraries, in releases years newer than Debian's
FABRICS = {
    "tcp": {"TUTTI_TRANSPORTS": "shm,ofi", "FI_PROVIDER": "tcp", "FI_TCP_MAX_SAVED": 0, "LD_LIBRARY_PATH": NEWER},
    "tcp;ofi_rxm": {"TUTTI_TRANSPORTS": "shm,ofi", "LD_LIBRARY_PATH": NEWER},
    "older-ofi": {"TUTTI_TRANSPORTS": "shm,ofi"},
    "older-rxm": {"TUTTI_TRANSPORTS": "shm,ofi", "FI_PROVIDER": "tcp;ofi_rxm"},  # which crashes on faults
    "ucx": {"TUTTI_TRANSPORTS": "shm,ucx"},
    "newer-ucx": {"TUTTI_TRANSPORTS": "shm,ucx", "LD_LIBRARY_PATH": NEWER},
}


class Bed(beds.Bed):
    def __init__(self, hosts, **options):
        super().__init__(hosts, **options)
        self.show_interfaces()


def on(*sample, full=("tcp", "tcp;ofi_rxm", "older-ofi", "ucx", "newer-ucx")):
    names = dict.fromkeys([*sample, *full])
    cases = [pytest.param(name, marks=[] if name in sample else [slow]) for name in names]
    return pytest.mark.parametrize("fabric", cases, indirect=True)


@pytest.fixture
def fabric(request):
    """The environment that selects the fabric."""
    if "LD_LIBRARY_PATH" in FABRICS[request.param] and not NEWER.exists():
        pytest.skip("needs the newer libraries from conda-forge, which ./setup.sh test installs")
    return FABRICS[request.param]


@pytest.fixture
def member(build):
    return build / "tests/member"


def bytes_on_own_sockets(bed, host):
    """The bytes sent on the connections to or from Tutti's own port."""
    table = bed.shell(host, "ss -Htin '( sport = :50000 or dport = :50000 )'")
    return sum(map(int, re.findall(r"bytes_sent:(\d+)", table)))


@contextlib.contextmanager
def resetting_own_sockets(bed, link):
    rule = "iifname {} tcp {} 50000 tcp flags & rst == 0 reject with tcp reset"
    for host in bed.hosts:
        filter_packets(bed, host, rule.format(link, "dport"), rule.format(link, "sport"))
    yield
    for host in bed.hosts:
        bed.shell(host, "nft flush ruleset")


# ---- Moving data ----


@on("tcp", "tcp;ofi_rxm", "ucx", full=["older-ofi", "older-rxm", "newer-ucx"])
def test_properties(start, properties, fabric, full):
    with Bed(3, rails=2) as bed:
        command = [*properties, f"--calls={400 if full else 60}", "--max-bytes=2000000", "--any-order"]
        for rank in bed.start_ranks(start, *command, env=QUICK | fabric):
            assert rank.finish(timeout=180).stderr == ""
        assert min(sum(bed.sent(host, f"eth{rail}") for host in bed.hosts) for rail in bed.rails) > MB / 10


@on("ucx", full=["older-ofi"])  # the newer libraries' folder has an MPI of its own
@pytest.mark.parametrize("name", ["cancelled_sends", "cancel_races"])
def test_cancelling_sends(start, build, fabric, tmp_path, name):
    with Bed(2, rails=2) as bed:
        for rank in bed.start_ranks(start, "env", "-C", tmp_path, build / "tests/checks_mpi_abi", name, env=fabric):
            rank.finish(timeout=180)


@on("ucx", full=["tcp"])
def test_messages_keep_off_tutti_s_own_sockets(start, member, fabric, tmp_path):
    with Bed(2) as bed:
        job = Job(bed, start, member, tmp_path / "stop", fabric | {"TUTTI_PORT_RANGE": 50000})
        job.carry(20 * MB, 0, "eth0")
        assert 0 < bytes_on_own_sockets(bed, 0) < MB / 10
        job.finish()


@on("tcp", "ucx")
def test_registration_is_kept_and_abort_releases_buffers(start, member, fabric):
    with Bed(3, rate="1gbit") as bed:
        env = QUICK | fabric | {"TUTTI_DEBUG": "trace", "TUTTI_TRACE": "none"}
        for rank in bed.start_ranks(start, member, "register", "withdraw", "fork", "sum", env=env):
            log = rank.finish().stderr
            assert log.count("eth0 keeps a registration of 4194304 bytes") == 1
            assert "has failed" not in log


def assert_silent(start, *command, env):
    with Bed(2) as bed:
        for rank in bed.start_ranks(start, *command, env=QUICK | env):
            result = rank.finish()
            assert result.stdout + result.stderr == ""


@on("ucx")
def test_signals_stay_the_program_s(start, scenarios, fabric):
    assert_silent(start, scenarios, "signals_untouched", env=fabric)


@on("older-ofi", "ucx", full=())
def test_child_inherits_nothing_of_a_library_that_is_loading(run, scenarios, fabric):
    with Bed(1) as bed:
        run(*bed.on(0), scenarios, "fork_in_describe", env=fabric)


@on(full=["tcp", "tcp;ofi_rxm", "ucx", "newer-ucx"])  # net takes more, as docs/rdma.md says
def test_waiting_takes_under_one_percent_of_a_core(start, scenarios, fabric):
    assert_silent(start, scenarios, "idle", env=fabric)


@on("tcp")
def test_exit_with_no_goodbye(start, member, fabric):
    with Bed(2) as bed:
        assert_right(bed.start_ranks(start, member, "sum", "exit=0", env=QUICK | fabric))


# ---- Copies and registrations, on a stand-in for the providers that need hardware ----

PROVIDERS = ["verbs;ofi_rxm", "efa"]


@pytest.fixture
def strict(start, build):
    """Starts ranks on each host, whose one RDMA port is the stand-in's."""
    if not (build / "tests/provider/libfabric.so.1").exists():
        pytest.skip("needs libfabric")
    library = re.search(r"TUTTI_LIBFABRIC:FILEPATH=(.*)", (build / "CMakeCache.txt").read_text())[1]

    def strict(bed, *command, provider=PROVIDERS[0], per_host=1, **env):
        port = "/sys/class/infiniband/mlx5_0/ports/1"
        script = f"mount -t tmpfs none /sys/class; mkdir -p {port}; cd {port}"
        for host in bed.hosts:
            bed.shell(host, f"{script}; echo 4: ACTIVE >state; echo 400 Gb/sec >rate")
        env |= {"LD_LIBRARY_PATH": build / "tests/provider", "STRICT_LIBRARY": library, "STRICT_PROVIDER": provider}
        env = QUICK | {"STRICT_RANKS": per_host * len(bed.hosts)} | env
        return bed.start_ranks(start, *command, per_host=per_host, env=env)

    return strict


@pytest.fixture
def zero_copy(build):
    return build / "tests/zero_copy"


def assert_quiet(ranks):
    """A failure shows each rank's error, since the first may only be about another's exit."""
    results = [rank.finish(timeout=120, check=False) for rank in ranks]
    assert not any(result.returncode or result.stderr for result in results), "\n".join(map(repr, results))


@pytest.mark.parametrize(("provider", "hosts"), zip(PROVIDERS, [3, 2], strict=True))
def test_long_calls_copy_nothing_and_register_each_buffer_once(strict, zero_copy, provider, hosts):
    with Bed(hosts) as bed:
        checks = ["guarded", "plain", "registered", "constant", "remapped"]
        assert_quiet(strict(bed, zero_copy, 16, *checks, provider=provider))


@pytest.mark.parametrize("env", [{"FI_MR_CACHE_MAX_COUNT": 1024}, {"STRICT_MEMLOCK": 2**22}], ids=["cache", "memlock"])
def test_buffer_that_the_nic_refuses_is_copied(strict, zero_copy, env):
    with Bed(2) as bed:
        assert_quiet(strict(bed, zero_copy, 8, "refused", **env))


@pytest.mark.parametrize("provider", PROVIDERS)
def test_properties_on_the_stand_in(strict, properties, provider, full):
    with Bed(3) as bed:
        options = [f"--calls={300 if full else 40}", "--max-bytes=4000000", "--any-order"]
        assert_quiet(strict(bed, *properties, *options, provider=provider))


@pytest.mark.parametrize("algorithm", ["aggregate", "pairwise"])
@pytest.mark.parametrize("scenario", ["varied_blocks", "mismatched_blocks"])
def test_all_to_all_v_with_short_and_long_blocks(strict, scenarios, scenario, algorithm):
    env = {"TUTTI_TRANSPORTS": "shm,ofi", "TUTTI_ALGO": algorithm, "TUTTI_TRACE": "none"}
    with Bed(2) as bed:
        assert_quiet(strict(bed, scenarios, scenario, per_host=2, TUTTI_BANDWIDTH=400, TUTTI_LATENCY=100, **env))


def test_top_and_doctor_show_copies_and_registrations(strict, run, build, member, tmp_path):
    with Bed(2) as bed:
        ranks = strict(bed, member, f"until={tmp_path / 'stop'}")
        table = r"NIC +DATA +COPIED +REGISTERS +RESETS\nofi +host\d +mlx5_0:1 +[\d.]+ [MG]B/s .*B/s +[1-9].*/s +0.00 /s"
        top = [*bed.on(0), build / "bin/tutti", "top", "--frames=1"]
        wait_until(lambda: re.search(table, run(*top).stdout), 60)
        (tmp_path / "stop").touch()
        assert_quiet(ranks)
    with Bed(2) as bed:
        ranks = strict(bed, build / "bin/tutti", "doctor", TUTTI_TRANSPORTS="tcp,ofi", STRICT_RANKS=0)
        report = ranks[0].finish(120, check=False)  # it finds fault with the made-up port
    assert re.search(r"ok +zero copy +.* copies 0.0% of the bytes, and registers 1 times a NIC", report.stdout)


def test_next_provider_is_tried_and_efa_survives_a_fork(strict, member):
    with Bed(2) as bed:
        for rank in strict(bed, member, "sum", "fork", "sum", provider="efa", TUTTI_DEBUG="info"):
            log = rank.finish().stderr
            assert re.search(r"provider broken cannot use mlx5_0:1(.|\n)* on mlx5_0:1 \(efa\)", log)


@pytest.mark.parametrize("is_in_mid_call", [False, True])
def test_rail_that_fails_loses_nothing_and_inserts_no_address_twice(strict, zero_copy, seed, is_in_mid_call):
    send = random.Random(seed).randrange(30, 150) if is_in_mid_call else 2
    env = {"STRICT_FAIL_SEND": send, "TUTTI_DEBUG": "trace", "TUTTI_TRACE": "none"}
    with Bed(2) as bed:
        for rank in strict(bed, zero_copy, 8, "remapped", **env):
            assert "attempt 2" in rank.finish().stderr


def test_abort_leaves_other_communicators_alone_on_the_stand_in(strict, zero_copy):
    with Bed(3, rate="1gbit") as bed:
        assert_quiet(strict(bed, zero_copy, 16, "aborted"))


@on("ucx")
def test_abort_leaves_other_communicators_alone(start, zero_copy, fabric):
    with Bed(3, rate="1gbit") as bed:
        assert_quiet(bed.start_ranks(start, zero_copy, 16, "aborted", env=QUICK | fabric))


@pytest.mark.parametrize(("fate", "resets"), [("killed", "0"), ("stopped", r"\d+")])
def test_others_go_on_without_a_rank_that_had_transfers_under_way(strict, zero_copy, fate, resets):
    with Bed(3, rate="1gbit") as bed:
        for rank in strict(bed, zero_copy, 16, fate)[:2]:
            assert re.search(f"has gone on, with {resets} resets", rank.finish().stdout)


# ---- The NIC nearest to a GPU ----

# PCI paths, as under /sys/devices: a switch on each NUMA node, with one of the stand-in's devices below it.
SWITCHES = ["pci0000:17/0000:17:02.0/0000:18:00.0", "pci0000:97/0000:97:02.0/0000:98:00.0"]
GPUS = [f"{SWITCHES[0]}/0000:19:00.0/0000:1a:00.0", f"{SWITCHES[1]}/0000:99:00.0/0000:9a:00.0"]
NEAR_GPU_0 = {
    "PIX": f"{SWITCHES[0]}/0000:19:08.0/0000:20:00.0",
    "PXB": f"{SWITCHES[0]}/0000:19:09.0/0000:21:00.0/0000:22:00.0/0000:23:00.0",
    "PHB": "pci0000:17/0000:17:04.0/0000:24:00.0",
    "NODE": "pci0000:37/0000:37:02.0/0000:38:00.0",
    "SYS": f"{SWITCHES[1]}/0000:99:08.0/0000:a0:00.0",  # and PIX from GPU 1
}
ONE_EACH = [NEAR_GPU_0["PIX"], NEAR_GPU_0["SYS"]]


def place_devices(bed, nics, far_from_cores=()):
    """Gives each host a PCI tree with the GPUs, and with ethN at nics[N]. libfabric needs no more of /sys than that."""
    script = ["mount -t tmpfs none /sys", "mkdir -p /sys/bus/pci/devices"]
    for path in [*GPUS, *nics]:
        folder = f"/sys/devices/{path}"
        script += [f"mkdir -p {folder}", f"ln -s {folder} /sys/bus/pci/devices/"]
        script += [f"echo {int(path.startswith('pci0000:9'))} >{folder}/numa_node"]
    for rail, path in enumerate(nics):
        script += [f"mkdir -p /sys/class/net/eth{rail}", f"ln -s /sys/devices/{path} /sys/class/net/eth{rail}/device"]
        if rail in far_from_cores:  # it is near processor 1023 alone
            script += [f"echo 80000000{',00000000' * 31} >/sys/devices/{path}/local_cpus"]
    for host in bed.hosts:
        bed.shell(host, "\n".join(script))


@pytest.fixture
def gpu_env(standin, fabric):
    return standin | fabric | {"LD_LIBRARY_PATH": f"{standin['LD_LIBRARY_PATH']}:{fabric['LD_LIBRARY_PATH']}"}


@pytest.fixture
def sum_on(start, build, gpu_env):
    """Runs sums on a rank a host. Returns for each the rails that carried its data, and its log."""

    def sum_on(bed, *arguments):
        env = gpu_env | {"TUTTI_DEBUG": "info"}
        ranks = bed.start_ranks(start, build / "tests/device_vendors", "sums", *arguments, env=env)
        logs = [rank.finish().stderr for rank in ranks]
        sent = [[bed.sent(host, f"eth{rail}") for rail in bed.rails] for host in bed.hosts]
        assert all(sum(counts) > 10 * MB for counts in sent)
        return [[rail for rail, count in enumerate(counts) if count > MB] for counts in sent], logs

    return sum_on


@on("tcp", full=[])
@pytest.mark.parametrize("vendor", ["cuda", "musa", "hip", "ascend"])
def test_each_rank_sends_through_the_nic_of_the_gpu_that_it_attaches_later(sum_on, vendor):
    with Bed(2, rails=2) as bed:
        place_devices(bed, ONE_EACH)
        rails, logs = sum_on(bed, f"{vendor}:1,{vendor}:0")
    assert rails == [[1], [0]]
    assert "GPU 0000:9a:00.0 is nearest to eth1, at distance PIX\n" in logs[0]
    assert "GPU 0000:1a:00.0 is nearest to eth0, at distance PIX\n" in logs[1]


@on("tcp", full=[])
@pytest.mark.parametrize(("near", "far"), list(itertools.pairwise(NEAR_GPU_0)))
def test_order_of_pci_distances(sum_on, near, far):
    with Bed(2, rails=2) as bed:
        place_devices(bed, [NEAR_GPU_0[far], NEAR_GPU_0[near]])
        rails, logs = sum_on(bed, "cuda:0")
    assert rails == [[1], [1]]
    assert f"is nearest to eth1, at distance {near}\n" in logs[0]


@on("tcp", full=[])
@pytest.mark.parametrize(
    ("far_from_cores", "attached", "first_gpu", "rail"),
    [
        pytest.param(1, 1, [1], 1, id="the thread's GPU gets its NIC paired"),
        pytest.param(0, 1, [0], 1, id="a GPU that is only touched takes no rail away"),
        pytest.param(0, 0, [], 1, id="a thread with no context has no GPU"),
    ],
)
def test_gpu_and_cores_on_different_nodes(sum_on, far_from_cores, attached, first_gpu, rail):
    with Bed(2, rails=2) as bed:
        place_devices(bed, ONE_EACH, [far_from_cores])
        assert sum_on(bed, f"cuda:{attached}", *first_gpu)[0] == [[rail], [rail]]


@on("tcp", full=[])
@pytest.mark.parametrize("gpu", [0, 1])
def test_ports_and_interfaces_near_the_gpu_are_opened_first(sum_on, gpu):
    """There are more RDMA ports than a process uses. None is real, so libfabric goes on to the interfaces."""
    with Bed(2, rails=2) as bed:
        place_devices(bed, ONE_EACH)
        for host, port in itertools.product(bed.hosts, range(10)):
            folder = f"/sys/class/infiniband/mlx5_{port}"
            bed.shell(host, f"mkdir -p {folder}/ports/1; echo 4: ACTIVE >{folder}/ports/1/state")
            bed.shell(host, f"ln -s /sys/devices/{ONE_EACH[port == 9]} {folder}/device")
        log = sum_on(bed, f"cuda:{gpu}", gpu)[1][0]
    assert f"cannot use mlx5_{9 * gpu}:1" in log
    assert re.search(f"messages go through libfabric .* on eth{gpu} .*, eth{1 - gpu} ", log)


@on("tcp", full=[])
def test_process_with_two_gpus_uses_both_nics(start, build, gpu_env):
    with Bed(2, rails=3) as bed:
        place_devices(bed, [NEAR_GPU_0[distance] for distance in ("PXB", "SYS", "PHB")])
        command = [build / "bin/tutti", "perf", "allreduce", "-g2", "-b1M", "-e1M", "-n5"]
        for rank in bed.start_ranks(start, *command, env=gpu_env | {"TUTTI_DEBUG": "info"}):
            choices = re.findall(r"GPU (\S+) is nearest to (.+), at distance (.+)", rank.finish().stderr)
            assert set(choices) == {("0000:1a:00.0", "eth0", "PXB"), ("0000:9a:00.0", "eth1", "PIX")}
        assert bed.sent(0, "eth0") + bed.sent(0, "eth1") > 5 * MB > 10 * bed.sent(0, "eth2")


@on("tcp", full=[])
def test_farther_nic_takes_over_from_one_that_fails(start, build, gpu_env):
    with Bed(2, rails=2) as bed:
        place_devices(bed, ONE_EACH)
        ranks = bed.start_ranks(start, build / "tests/device_vendors", "plain", "cuda:1", env=gpu_env)
        wait_until(lambda: bed.sent(0, "eth1") > 5 * MB, 30)
        before = bed.sent(0, "eth0")
        assert before < MB
        bed.cut(0, 1)
        wait_until(lambda: bed.sent(0, "eth0") > before + 5 * MB, 30)
        assert [rank.output() for rank in ranks] == ["", ""]


# ---- Faults ----


@on("tcp", "tcp;ofi_rxm", "ucx")
def test_random_faults(build, seed, full, fabric, tmp_path):
    runs = [run for run in draw_runs(seed + 2, 1) if run.hosts > 1 and (full or (run.fault != "cut" and run.ranks < 5))]
    perform_all(runs[:: 4 if full else 7], build, tmp_path, **fabric)


@pytest.mark.parametrize(
    ("fabric", "env", "note"),
    [
        ("tcp;ofi_rxm", {}, "(tcp;ofi_rxm)"),
        ("tcp", {}, "(tcp)"),
        ("tcp", {"FI_TCP_MAX_SAVED": 3}, "(tcp;ofi_rxm)"),
        ("older-ofi", {}, "(net;ofi_rxm)"),
        ("older-ofi", {"FI_PROVIDER": "^ofi_rxm"}, "its provider net can crash"),
        ("older-ofi", {"FI_PROVIDER": "tcp"}, "its provider tcp;ofi_rxm can crash"),
    ],
    indirect=["fabric"],
)
def test_libfabric_saves_no_messages(run, build, fabric, env, note):
    """libfabric frees a saved message twice if its connection ends. Random cuts hit that once in some 60 jobs."""
    with Bed(1) as bed:
        facts = json.loads(run(*bed.on(0), build / "bin/tutti", "info", "--json", env=fabric | env).stdout)
    assert note in facts["components"]["ofi"]["note"]


def test_unsafe_provider_gives_way_to_another_transport(start, member):
    env = QUICK | {"TUTTI_TRANSPORTS": "ofi,ucx", "FI_PROVIDER": "^ofi_rxm", "TUTTI_DEBUG": "info"}
    with Bed(2) as bed:
        for rank in bed.start_ranks(start, member, "sum", env=env):
            assert re.search(r"provider net can crash(.|\n)*messages go through UCX", rank.finish().stderr)


@pytest.mark.parametrize("order", ["tutti,mpi", "mpi,tutti"])
@pytest.mark.parametrize("fabric", ["tcp;ofi_rxm"], indirect=True)
def test_beside_an_mpi_that_uses_libfabric(run, build, fabric, order):
    env = QUICK | {"TUTTI_TRANSPORTS": "ofi", "TUTTI_DEBUG": "info", "FI_PROVIDER": "tcp", "FI_OFI_RXM_USE_SRX": 0}
    env |= {"MPIR_CVAR_CH4_NETMOD": "ofi", "MPIR_CVAR_NOLOCAL": 1}
    programs, script = NEWER.parent / "bin", Path(__file__).with_name("python") / "beside_mpi.py"
    with Bed(1) as bed:
        command = [programs / "mpiexec", "-n", 2, programs / "python", script, build / "lib/libtutti.so.0", order]
        result = run(*bed.on(0), *command, env=env, timeout=30)
    assert result.stdout.count("right") == 2
    assert set(re.findall(r"messages go through libfabric .* \((.*)\)", result.stderr)) == {"tcp;ofi_rxm"}


# Packets on libfabric's sockets that are longer than its own handshake.
FABRIC_MESSAGES = "tcp dport != { 29501, 50000 } tcp sport != { 29501, 50000 } meta length > 120"


@on("tcp", full=["older-ofi"])
def test_first_probes_that_are_lost_are_no_fault(start, member, fabric):
    """libfabric itself loses the first probes now and then, if both ends connect at once."""
    with Bed(2) as bed:
        for host in bed.hosts:
            filter_packets(bed, host, f"{FABRIC_MESSAGES} numgen inc mod 1000000 0 counter reject with tcp reset")
        assert_right(bed.start_ranks(start, member, "sum", env=QUICK | fabric | {"TUTTI_PORT_RANGE": 50000}))
        assert [counted(bed, host) for host in bed.hosts] == [1, 1]


@on(full=["tcp"])
def test_rail_that_works_one_way_is_given_up_by_the_end_that_has_data_on_it(start, member, fabric):
    """The other end is still connecting, and would wait for seconds."""
    with Bed(2) as bed:
        filter_packets(bed, 1, f"{FABRIC_MESSAGES} drop")
        ranks = bed.start_ranks(start, member, "sum", env=QUICK | fabric | {"TUTTI_PORT_RANGE": 50000})
        wait_until(lambda: all(rank.output(2) for rank in ranks))
        assert "its packets get no answer" in ranks[0].output(2)
        assert "the other end has lost it" in ranks[1].output(2)


@on("ucx")
def test_rail_fails_and_rejoins(start, member, fabric, tmp_path):
    with Bed(2, rails=2, rate="1gbit") as bed:
        job = Job(bed, start, member, tmp_path / "stop", fabric | {"TUTTI_PORT_RANGE": 50000})
        job.carry(MB, 0, "eth1")
        with broken(bed, 1, 1, "cut"):
            job.carry(40 * MB, 0, "eth0")
        job.carry(5 * MB, 0, "eth1")
        job.finish(r".*: warning: the \w+ rail from eth1 .* has failed: .*\n")


@on()
def test_random_cuts(start, member, fabric, seed, tmp_path):
    rng = random.Random(seed)
    with Bed(3, rails=2, rate="500mbit") as bed:
        job = Job(bed, start, member, tmp_path / "stop", fabric)
        for _ in range(8):
            host, rail = rng.choice(bed.hosts), rng.choice(bed.rails)
            job.carry(MB / 4, host, f"eth{rail}")
            with broken(bed, host, rail, rng.choice(["cut", "down", "drop", "reset"])):
                time.sleep(rng.choice([0.01, 0.2, 0.9]))
        job.finish(r"(.*: warning: the \w+ rail .* has failed: .*\n)*")


@on("tcp", full=["ucx"])
def test_peer_that_refuses_tcp_lives_while_its_fabric_answers(start, member, fabric, tmp_path):
    with Bed(2, rate="200mbit") as bed:
        job = Job(bed, start, member, tmp_path / "stop", fabric | {"TUTTI_PORT_RANGE": 50000})
        job.carry(MB, 0, "eth0")
        with resetting_own_sockets(bed, "eth0"):
            job.wait(lambda: not any(bytes_on_own_sockets(bed, host) for host in bed.hosts))
            job.carry(10 * MB, 0, "eth0")
        job.wait(lambda: bytes_on_own_sockets(bed, 0))
        job.finish(r"(.*: warning: the tcp rail .* has failed: .*\n)*")


@on(full=["tcp"])
def test_socket_does_not_back_off_while_a_fabric_is_up(start, member, fabric, tmp_path):
    with Bed(2, rails=2, rate="200mbit") as bed:
        job = Job(bed, start, member, tmp_path / "stop", fabric | {"TUTTI_PORT_RANGE": 50000})

        def sockets():
            return bed.shell(0, "ss -Htn state established '( sport = :50000 or dport = :50000 )'").count("\n")

        for _ in range(4):  # after which the back-off would be 13 s
            job.wait(lambda: sockets() == 2)
            time.sleep(0.5)  # long enough for the break to count as a stall
            with resetting_own_sockets(bed, "eth1"):
                job.wait(lambda: sockets() == 1)
        wait_until(lambda: sockets() == 2, 8)
        job.finish(r"(.*: warning: the tcp rail .* has failed: .*\n)*")


@on()
def test_peer_that_does_not_read_is_no_fault(start, member, fabric, tmp_path):
    with Bed(2, rate="1gbit") as bed:
        job = Job(bed, start, member, tmp_path / "stop", fabric)
        job.carry(5 * MB, 0, "eth0")
        job.ranks[1].send_signal(signal.SIGSTOP)
        time.sleep(2)
        job.ranks[1].send_signal(signal.SIGCONT)
        job.finish(f"({STOPPED})?")


@on(full=["ucx"])
def test_fabric_that_leads_nowhere_is_an_error(start, member, fabric):
    with Bed(2) as bed:
        ours = "{ 29501, 50000 }"
        filter_packets(bed, 1, f"tcp dport != {ours} tcp sport != {ours} drop")
        ranks = bed.start_ranks(start, member, "sum", env=fabric | {"TUTTI_PORT_RANGE": 50000})
        for rank in ranks:
            assert re.search(r"leaves out tcp, and .* has had no ucx connection from eth0 to eth0", failure(rank))


@pytest.mark.parametrize(
    ("other", "cause"),
    [
        ("shm,tcp", "has no fabric: TUTTI_TRANSPORTS has neither ofi nor ucx"),
        pytest.param("ofi", r"has (ofi|ucx) \(.*\), where this process has (ofi|ucx)", marks=slow),
    ],
)
def test_peer_without_the_fabric_is_an_error(start, member, other, cause):
    with Bed(2) as bed:
        ranks = [
            start(*bed.on(rank), member, "sum", env=bed.variables(rank, 2) | QUICK | {"TUTTI_TRANSPORTS": transports})
            for rank, transports in enumerate(["ucx", other])
        ]
        assert re.search(f"TUTTI_TRANSPORTS leaves out tcp, and .*{cause}", failure(ranks[0]))


def test_forced_fabric_that_is_not_available(start, member):
    with Bed(1) as bed:
        [rank] = bed.start_ranks(start, member, env={"TUTTI_TRANSPORTS": "ofi", "FI_PROVIDER": "verbs"})
        assert re.search(
            r"no fabric is available: this host has no RDMA port; libfabric .* FI_PROVIDER is verbs", failure(rank)
        )


# ---- Choosing ----

PORTS = {"mlx5_0/ports/1": "4: ACTIVE", "mlx5_1/ports/1": "1: DOWN", "mlx5_10/ports/1": "4: ACTIVE"}
PORTS |= {"mlx5_10/ports/2": "4: ACTIVE"}


def pretend_rdma(bed, host):
    """The kernel seems to list ports, which no library can open."""
    script = ["mount -t tmpfs none /sys/class"]
    for port, state in PORTS.items():
        script += [f"mkdir -p /sys/class/infiniband/{port}/gids", f"cd /sys/class/infiniband/{port}"]
        script += [f"echo {state} >state", "echo 0000:0000:0000:0000:0000:ffff:0a4d:0001 >gids/3"]
    bed.shell(host, "\n".join(script))


def loaded(rank):
    with open(f"/proc/{rank.pid}/maps") as maps:
        return set(re.findall(r"libfabric|libucp", maps.read()))


@pytest.mark.parametrize(("hosts", "has_rdma"), [(2, False), (1, True), (2, True)])
def test_libraries_are_loaded_only_for_rdma_between_hosts(start, member, tmp_path, hosts, has_rdma):
    with Bed(hosts) as bed:
        for host in bed.hosts if has_rdma else ():
            pretend_rdma(bed, host)
        steps = ["sum", f"await={tmp_path / 'go'}"]
        env = QUICK | {"TUTTI_DEBUG": "trace", "TUTTI_TRACE": "none"}
        ranks = bed.start_ranks(start, member, *steps, per_host=2 // hosts, env=env)
        wait_until(lambda: ranks[0].output() or ranks[0].poll() is not None)
        assert loaded(ranks[0]) == ({"libfabric", "libucp"} if hosts == 2 and has_rdma else set())
        (tmp_path / "go").touch()
        log = ranks[0].finish().stderr
    why = (
        "warning: .* TCP: libfabric .* cannot use mlx5_0:1.*; UCX .* cannot use" if has_rdma else "TCP: .* no RDMA port"
    )
    assert bool(re.search(why, log)) == (hosts == 2)
    if hosts == 2:  # or a call could return, and set a signal handler, while a library still loads
        assert log.index("between hosts, messages go through") < log.index("connected to host")


def test_settings_choose_the_ports(run, build):
    with Bed(1) as bed:
        pretend_rdma(bed, 0)

        def info(**env):
            env |= {"TUTTI_TRANSPORTS": "tcp,ucx"}
            return json.loads(run(*bed.on(0), build / "bin/tutti", "info", "--json", env=env).stdout)

        def note(**env):
            facts = info(**env)
            assert facts["components"]["ofi"] == {"value": "off", "note": "TUTTI_TRANSPORTS leaves it out"}
            return facts["components"]["ucx"]["note"]

        def tried(**env):
            return re.findall(r"(mlx5_\d+:\d): ", note(**env))

        topology = info(NCCL_IB_HCA="^mlx5_10:2")["topology"]
        assert {name: fact["note"] for name, fact in topology.items() if name.startswith("RDMA")} == {
            "RDMA port mlx5_0:1": "",
            "RDMA port mlx5_1:1": "not used: it is not active",
            "RDMA port mlx5_10:1": "",
            "RDMA port mlx5_10:2": "not used: it is left out",
        }
        assert tried(MCCL_IB_GID_INDEX=3) == ["mlx5_0:1", "mlx5_10:1", "mlx5_10:2"]
        assert tried(NCCL_IB_HCA="mlx5_0:1,mlx5_1:2") == ["mlx5_0:1", "mlx5_10:2"]
        assert tried(TUTTI_IB_HCA=" ^=MLX5_0, mlx5_1, mlx5_10:1\r\n") == ["mlx5_10:2"]
        assert re.search(r'mlx5_1:1 is not active, .* NCCL_IB_HCA allows "=mlx5_1"', note(NCCL_IB_HCA="=mlx5_1"))
        assert re.search(r"mlx5_0:1 has no such GID.* NCCL_IB_GID_INDEX is 2", note(NCCL_IB_GID_INDEX=2))
        assert 'NCCL_IB_DISABLE allows "none"' in note(NCCL_IB_DISABLE=1, NCCL_IB_HCA="mlx5_0")


@pytest.mark.parametrize(("name", "value"), [("NCCL_IB_HCA", "mlx5_0:one"), ("MCCL_IB_GID_INDEX", "256")])
def test_bad_settings(run, build, name, value):
    result = run(build / "bin/tutti", "info", env={name: value}, check=False)
    assert f'{name} is "{value}", but must be' in result.stderr
