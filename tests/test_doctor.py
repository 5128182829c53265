"""`tutti doctor`, on hosts whose network hardware is made up of files, and on the stand-in for CUDA's driver."""

import contextlib
import json
import os
import re
import signal
import time
from pathlib import Path

import pytest
from beds import Bed
from sysfs import ROCE_GIDS, adapter, interface, write_files

NO_FABRIC = {"TUTTI_TRANSPORTS": "shm,tcp"}
QUICK = {"TUTTI_TRANSPORTS": "shm"}
FIGURES = r"[\d.]+ Gbit/s and [\d.]+ us"


@pytest.fixture
def examine(build, start):
    """examine(bed, ...) runs the doctor as a job, and returns its report."""

    def examine(bed, env=NO_FABRIC, **options):
        result = bed.start_ranks(start, build / "bin/tutti", "doctor", env=env, **options)[0].finish(check=False)
        assert result.returncode == ("PROBLEM" in result.stdout), result.stdout + result.stderr
        return result.stdout

    return examine


@pytest.fixture
def fit(tmp_path):
    """fit(bed, host, *parts) gives the host a /sys/class with those files alone."""

    def fit(bed, host, *parts):
        write_files(tmp_path / str(host), *parts)
        bed.shell(host, f"mount --bind {tmp_path / str(host)} /sys/class")

    return fit


def findings(text, topic):
    """{what it says: (level, advice)}. Whatever is not in order must have advice."""
    found = re.findall(rf"^(\w+) +{topic} +(.*)(?:\n {{22}}(.*))?", text, re.M)
    assert all(level == "ok" or advice for level, _, advice in found), text
    return {words: (level, advice) for level, words, advice in found}


def levels(text, topic):
    return {words: level for words, (level, _) in findings(text, topic).items()}


# ---- Settings, limits and links ----


@pytest.mark.asan
def test_doctor_alone(build, run):
    text = run(build / "bin/tutti", "doctor", env=NO_FABRIC).stdout
    assert "0 problems" in text
    assert re.findall(rf"^ok +transport +(\w+) has {FIGURES} within a host$", text, re.M) == ["shm", "tcp"]
    result = run(build / "bin/tutti", "doctor", env={"TUTTI_TIMEOUT": "soon"}, check=False)
    assert result.returncode == 1
    assert re.search(r"PROBLEM +settings +TUTTI_TIMEOUT", result.stdout)


def test_doctor_sees_limits_and_permissions(build, run):
    limits = ["prlimit", "--nofile=40", build / "tests/deny", "process_vm_readv", "--"]
    text = run(*limits, build / "bin/tutti", "doctor", env=QUICK).stdout
    assert re.search(r"warning +limits +a process may open 40 files.*\n.*ulimit -n", text)
    assert re.search(r"ok +single copy +ranks may not.*\n.*ptrace_scope", text)


@pytest.mark.asan
def test_doctor_compares_settings_that_would_stop_a_job(build, job):
    doctor = [build / "bin/tutti", "doctor"]
    result = job(3, *doctor, ":", "env", "TUTTI_ALGO=ring", *doctor, env={"TUTTI_TRANSPORTS": "tcp"}, check=False)
    assert result.returncode == 1
    assert re.search(r'PROBLEM +difference +TUTTI_ALGO is "auto" on ranks 0-2 .*, "ring" on rank 3', result.stdout)


def test_doctor_names_a_slow_host(examine):
    with Bed(3, rate="400mbit") as bed:
        bed.shape(2, "20mbit", steady=True)
        text = examine(bed)
    assert re.search(r"PROBLEM +slow host +all slow links have host2 \(rank 2\)", text)
    assert re.search(r"from host2 \(rank 2\) to host0 \(rank 0\): 0.0[12]\d* Gbit/s", text)
    assert re.search(r"TUTTI_BANDWIDTH=0.[234]", text)
    assert re.search(r"ok +transport +tcp has 0.0[12]\d* Gbit/s and [\d.]+ us between hosts, at worst of 2 pairs", text)
    assert re.search(r"bus +an allreduce of .* of the 0.0[12]\d* measured on the slowest link", text)


def test_doctor_names_a_dead_link(examine):
    with Bed(3) as bed:
        bed.shell(1, f"ip route add blackhole {bed.address(2)}")
        bed.shell(2, f"ip route add blackhole {bed.address(1)}")
        text = examine(bed)
    ends = re.search(r"PROBLEM +dead link .*\(host (\w+), pid \d+\) cannot be reached from host (\w+)", text)
    assert set(ends.groups()) == {"host1", "host2"}


# ---- RDMA ----


@pytest.mark.asan
def test_the_state_and_gids_of_each_port(examine, fit):
    infiniband = {"link_layer": "InfiniBand", "gids": ROCE_GIDS[:1]}
    with Bed(1) as bed:
        fit(
            bed,
            0,
            adapter("mlx5_0"),
            adapter("mlx5_0", port=2, state="1: DOWN", phys_state="2: Polling"),
            adapter("mlx5_1", state="1: DOWN", phys_state="3: Disabled"),
            adapter("mlx5_2", state="2: INIT", **infiniband),
            adapter("mlx5_3", rate="2.5 Gb/sec (1X SDR)", **infiniband),
            adapter("mlx5_4", gids=ROCE_GIDS[:2]),
            adapter("mlx5_5", gids=ROCE_GIDS[::2]),
            adapter("mlx5_6", gids=[]),
            adapter("irdma0", gids=[], node_type="4: RNIC"),
        )
        text = examine(bed, QUICK)
    found = findings(text, "RDMA")
    wanted = {
        "irdma0:1 is active: Ethernet, 100 Gb/sec (4X EDR)": ("ok", ""),
        "mlx5_0:1 is active: RoCE, 100 Gb/sec (4X EDR)": ("ok", ""),
        'mlx5_0:2 is not active: its state is "1: DOWN", and its link\'s "2: Polling"': ("warning", "Check its cable"),
        'mlx5_1:1 is not active: its state is "1: DOWN", and its link\'s "3: Disabled"': ("warning", "Enable it"),
        'mlx5_2:1 is not active: its state is "2: INIT", and its link\'s "5: LinkUp"': ("warning", "subnet manager"),
        "mlx5_3:1 is active: InfiniBand, 2.5 Gb/sec (1X SDR)": ("ok", ""),
        "the best GID of mlx5_4:1 is link-local, which no router passes": ("warning", "an IP address"),
        "the best GID of mlx5_5:1 is of RoCE v1, which no router passes": ("warning", "an IP address"),
        "mlx5_6:1 has no GID": ("PROBLEM", "an IP address"),
    }
    assert list(found)[:-1] == list(wanted)
    for words, (level, advice) in wanted.items():
        assert found[words][0] == level
        assert advice in found[words][1]
    assert list(found)[-1].startswith("jobs will use TCP, since ofi is off")


@pytest.mark.parametrize(
    ("index", "level", "flaw"),
    [
        (" 2\r", "warning", "is of RoCE v1"),
        (4, "PROBLEM", "is empty"),
        pytest.param(1, "warning", "is link-local", marks=pytest.mark.full),
        pytest.param(5, "PROBLEM", "is empty", marks=pytest.mark.full),
        pytest.param(200, "PROBLEM", "does not exist", marks=pytest.mark.full),
    ],
)
def test_a_wrong_gid_index_gets_the_right_one(examine, fit, index, level, flaw):
    with Bed(1) as bed:
        fit(bed, 0, adapter("mlx5_0"))
        text = examine(bed, QUICK | {"MCCL_IB_GID_INDEX": index})
    [found] = [finding for words, finding in findings(text, "RDMA").items() if "GID of" in words]
    assert found == (level, "Set MCCL_IB_GID_INDEX=3, or unset it.")
    assert f"MCCL_IB_GID_INDEX is {int(index)}, but that GID of mlx5_0:1 {flaw}" in text


@pytest.mark.parametrize(
    ("names", "wanted"),
    [
        ("mlx5_1:1, mlx5_0:2", {"mlx5_0:2": "PROBLEM", "mlx5_1:1": "ok", "mlx5_10:1": "ok"}),
        pytest.param("^=mlx5_1", {"mlx5_0:1": "ok", "mlx5_0:2": "warning", "mlx5_10:1": "ok"}, marks=pytest.mark.full),
        pytest.param("=mlx5_1", {"mlx5_1:1": "ok"}, marks=pytest.mark.full),
        pytest.param("mlx4", {}, marks=pytest.mark.full),
        pytest.param("None", {}, marks=pytest.mark.full),
    ],
)
def test_only_the_ports_that_are_asked_for_count(examine, fit, names, wanted):
    with Bed(1) as bed:
        fit(bed, 0, *map(adapter, ["mlx5_0", "mlx5_1", "mlx5_10"]), adapter("mlx5_0", port=2, state="1: DOWN"))
        text = examine(bed, QUICK | {"NCCL_IB_HCA": names})
    assert {words.split()[0]: level for words, level in levels(text, "RDMA").items() if words[:3] == "mlx"} == wanted
    assert ("leaves none of this host's 4 RDMA ports" in text) == (names == "mlx4")


# ---- CUDA ----


@pytest.fixture
def cuda(build, run):
    """cuda(**variables) gives the finding on the stand-in, and cuda.toolkit is the kernels' version in its terms."""
    if not (build / "tests/driver/libcuda.so.1").exists():
        pytest.skip("the stand-in is built only where there is a CUDA toolkit")
    env = QUICK | {"LD_LIBRARY_PATH": build / "tests/driver", "TUTTI_DEVICE": "cuda"}

    def cuda(**variables):
        result = run(build / "bin/tutti", "doctor", env=env | variables, check=False)
        [(words, level)] = levels(result.stdout, "CUDA").items()
        assert result.returncode == (level == "PROBLEM")
        return f"{level}: {words}"

    cuda.toolkit = json.loads(run(build / "bin/tutti", "info", "--json", env=env).stdout)["devices"]["cuda toolkit"][
        "value"
    ]
    return cuda


def test_the_version_of_the_cuda_driver(cuda):
    assert cuda(STANDIN_VERSION=99010) == "ok: the driver is for CUDA 99.1"
    assert cuda(STANDIN_VERSION=11080).startswith("PROBLEM: the driver is for CUDA 11.8, and Tutti needs 1")
    assert re.match(r"warning: .* no GPU can be used: .*no CUDA-capable device", cuda(STANDIN_DEVICES=0))
    if cuda.toolkit != "12.0":
        level = "warning" if cuda.toolkit.startswith("12.") else "PROBLEM"
        wanted = f"{level}: the driver is for CUDA 12.0, but the kernels were built with {cuda.toolkit}"
        assert cuda(STANDIN_VERSION=12000) == wanted


# ---- Transports ----


@pytest.mark.full
def test_each_transport_that_can_be_had(build, run, examine):
    with Bed(2, rate="200mbit") as bed:
        components = json.loads(run(*bed.on(0), build / "bin/tutti", "info", "--json").stdout)["components"]
        text = examine(bed, {}, per_host=2)
    wanted = [name for name in ("shm", "tcp", "ofi", "ucx") if components.get(name, {}).get("value") == "on"]
    assert re.findall(rf"^ok +transport +(\w+) has {FIGURES} (within|between)", text, re.M) == [
        (name, "within" if name == "shm" else "between") for name in wanted
    ]


def test_each_fabric_is_tried_between_hosts(examine):
    with Bed(2) as bed:
        bed.show_interfaces()
        text = examine(bed, {"TUTTI_TRANSPORTS": "ofi,ucx"})
    assert re.findall(rf"^ok +transport +(\w+) has {FIGURES} between hosts", text, re.M) == ["ofi", "ucx"]


def test_a_transport_that_crashes_is_named(build, start):
    def kill_players():
        doctor = start(build / "bin/tutti", "doctor", env=NO_FABRIC)
        while doctor.poll() is None:
            for pid in doctor.family():
                with contextlib.suppress(OSError):
                    if b"--probe\0tcp" in Path(f"/proc/{pid}/cmdline").read_bytes():
                        os.kill(pid, signal.SIGKILL)
        return doctor.output()

    text = next(text for _ in range(10) if "PROBLEM" in (text := kill_players()))
    assert re.search(r"ok +transport +shm has", text)
    assert re.search(r"PROBLEM +transport +tcp fails on \S+: the process that tried it was killed by signal 9", text)


def test_a_tight_range_of_ports_is_no_problem(examine):
    with Bed(1) as bed:
        text = examine(bed, {"TUTTI_TRANSPORTS": "tcp", "TUTTI_PORT_RANGE": "50000-50000"})
    [(words, level)] = levels(text, "transport").items()
    assert (level, words.split(":")[0]) == ("warning", "tcp was not tried on host0")


# ---- The choice of interfaces, and the bus bandwidth ----


@pytest.mark.asan
def test_a_faster_interface_that_a_job_would_not_use(examine, fit):
    with Bed(1) as bed:
        bed.shell(
            0, "ip link add fast0 up type veth peer fast1; ip link set fast1 up; ip address add 10.9.0.1/24 dev fast0"
        )
        fit(
            bed,
            0,
            interface("eth0", 1000),
            interface("fast0", 25000),
            interface("fast1", 10000, "lower_member"),
            interface("member", 10000, "device", "upper_fast1"),
            interface("unplugged", 100000, state="down"),
            interface("veth0", 10000, "brport"),
            interface("virtio0", -1),
            adapter("mlx5_0"),
        )
        text = examine(bed, QUICK | {"TUTTI_SOCKET_IFNAME": "eth"})
    assert levels(text, "slow choice") == {
        f"eth0 is chosen, with 1 Gbit/s, though {rest}": "warning"
        for rest in (
            "fast0 has 25: left out by TUTTI_SOCKET_IFNAME",
            "fast1 has 10: it has no address",
            "mlx5_0:1 has 100: ofi and ucx are off",
        )
    }


def bus(text):
    """The finding's level, the percentage, the link's rate and the advice."""
    [(words, (level, advice))] = findings(text, "bus").items()
    figures = re.fullmatch(
        r".* bandwidth of ([\d.]+) Gbit/s, (\d+)% of the ([\d.]+) of the slowest host's ports", words
    )
    assert float(figures[1]) / float(figures[3]) == pytest.approx(int(figures[2]) / 100, abs=0.02)
    assert (level == "ok") == (int(figures[2]) >= 80)
    return level, int(figures[2]), float(figures[3]), advice


@pytest.mark.full
def test_the_bus_bandwidth_is_held_against_all_rails(examine, fit):
    """The ports claim far less than they can carry, so that a busy machine passes too."""
    with Bed(2, rate="100mbit", rails=2) as bed:
        for host, claimed in enumerate([25, 50]):
            fit(bed, host, interface("eth0", claimed), interface("eth1", claimed))
        text = examine(bed, per_host=2)
    level, _, rate, _ = bus(text)
    assert (level, rate) == ("ok", 0.05)
    assert not re.search("slow choice|idle rail|failed rail", text)


def test_a_low_bus_bandwidth_and_ports_that_carry_nothing(examine, fit):
    with Bed(2, rails=3) as bed:
        bed.shape(1, "100mbit", steady=True)
        bed.cut(1, 1)
        bed.cut(1, 2)
        fit(bed, 0, interface("eth0", 200), interface("eth1", 200), interface("eth2", 100))
        fit(bed, 1, interface("eth0", 200), interface("eth1", 100), interface("eth2", 1000))
        text = examine(bed)
    level, percent, rate, advice = bus(text)
    assert (level, rate) == ("warning", 0.2)
    assert percent < 60
    assert "tc qdisc" in advice
    assert list(findings(text, "idle rail")) == [
        "rank 0 (host host0): eth1 has carried nothing, though it is as fast as eth0"
    ]
    assert list(findings(text, "slow choice")) == [
        "rank 1 (host host1): eth0 is chosen, with 0.2 Gbit/s, though eth2 has 1: it has carried nothing"
    ]


@pytest.mark.full
def test_a_rail_that_fails_under_the_doctor(build, start):
    with Bed(2, rate="20mbit", rails=2) as bed:
        doctor = bed.start_ranks(start, build / "bin/tutti", "doctor", env=NO_FABRIC)[0]
        while " network " not in doctor.output() and doctor.poll() is None:
            time.sleep(0.01)
        bed.cut(1, 1)
        text = doctor.finish(check=False).stdout
    assert re.search(r"PROBLEM +failed rail +.*a connection through eth1 has failed", text)
