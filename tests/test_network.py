"""Jobs across the hosts of a bed: networks as they really are, faults, and who gets in."""

import contextlib
import json
import re
import signal
import sys
import time
from pathlib import Path

import pytest
from beds import MASTER_PORT, Bed

pytestmark = pytest.mark.checked

asan = pytest.mark.asan
BOOTSTRAP_PORT = MASTER_PORT + 1
QUICK = {"TUTTI_TIMEOUT": 30}


@pytest.fixture
def make_bed():
    with contextlib.ExitStack() as stack:
        yield lambda *hosts, **options: stack.enter_context(Bed(*hosts, **options))


@pytest.fixture
def member(build):
    return build / "tests/member"


@pytest.fixture
def start_rank(start, member):
    """Starts one rank, on the host of its number unless told otherwise."""

    def start_rank(bed, rank, size, *steps, host=None, **env):
        where = bed.on(rank if host is None else host)
        return start(*where, member, *(steps or ["sum"]), env=bed.variables(rank, size) | QUICK | env)

    return start_rank


@pytest.fixture
def check(start, member):
    """Runs a checked job on all hosts."""

    def check(bed, per_host=2, **env):
        assert_right(bed.start_ranks(start, member, "sum", "join", "sum", per_host=per_host, env=QUICK | env))

    return check


def assert_right(ranks, warning=""):
    """`warning` is a pattern for all that a rank may write to standard error."""
    for number, rank in enumerate(ranks):
        result = rank.finish()
        assert result.stdout.endswith(f"rank {number} of {len(ranks)}: right\n")
        assert re.fullmatch(warning, result.stderr)


def failure(rank):
    result = rank.finish(check=False)
    assert result.returncode == 1, result.stderr
    return result.stderr


def wait_until(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def add_interface(bed, host, name, *addresses):
    """One that is up, and leads nowhere."""
    lines = [f"ip link add name {name} up type veth peer name _{name}", f"ip link set dev _{name} up"]
    lines += [f"ip address add {address} dev {name} {'nodad' * (':' in address)}" for address in addresses]
    bed.shell(host, "\n".join(lines))


def filter_packets(bed, host, *rules, hook="input"):
    chain = f"type filter hook {hook} priority 0; {'; '.join(rules)};"
    bed.shell(host, f"nft 'table inet test {{ chain {hook} {{ {chain} }}; }}'")


def counted(bed, host):
    """What the packet filter's first counter has seen."""
    return int(re.search(r"counter packets (\d+)", bed.shell(host, "nft list ruleset"))[1])


def listening_ports(bed, host):
    return {int(port) for port in re.findall(r":(\d+) ", bed.shell(host, "ss -Htln"))}


def connections(bed, host):
    return len(bed.shell(host, "ss -Htn state established").splitlines())


# ---- Size ----


def test_properties_on_uneven_hosts(make_bed, start, properties):
    bed = make_bed(3)
    command = [*properties, "--calls=300", "--max-bytes=1000000", "--any-order"]
    places = [0, 1, 0, 2, 0, 1]
    for rank in [start(*bed.on(host), *command, env=bed.variables(r, 6) | QUICK) for r, host in enumerate(places)]:
        assert rank.finish().stderr == ""


def test_32_hosts_start_with_few_connections(make_bed, start_rank, tmp_path):
    bed = make_bed(32)
    steps = ["say=joined", f"await={tmp_path}/go", "sum"]
    ranks = [start_rank(bed, rank, 32, *steps) for rank in range(31)]
    # While the last is awaited, the others wait in a tree. The root's own rank comes over a Unix socket.
    wait_until(lambda: sum(counts := [connections(bed, host) for host in range(31)]) >= 2 * 30 and max(counts) <= 10)
    ranks.append(start_rank(bed, 31, 32, *steps))
    wait_until(lambda: all("joined" in rank.output() for rank in ranks))
    assert max(connections(bed, host) for host in bed.hosts) <= 10
    (tmp_path / "go").touch()
    assert_right(ranks)


# ---- Addresses ----


@pytest.mark.parametrize("master", ["host0", "10.77.0.1"])
def test_docker0_has_the_same_address_everywhere(make_bed, check, master):
    bed = make_bed(3)
    for host in bed.hosts:
        add_interface(bed, host, "docker0", "172.17.0.1/16")
    # One port for all makes the twin address answer, as the wrong process.
    check(bed, per_host=1, MASTER_ADDR=master, TUTTI_PORT_RANGE=40000, TUTTI_SOCKET_IFNAME="docker,eth")
    check(bed, MASTER_ADDR=master)


def test_best_interface_leads_nowhere(make_bed, check):
    bed = make_bed(3)
    for host in bed.hosts:
        add_interface(bed, host, "ib0", f"192.168.0.{host + 1}/24")
    check(bed)


@asan
def test_host_name_resolves_to_loopback(make_bed, check):
    bed = make_bed(3)
    for host in bed.hosts:
        bed.set_names(host, **{f"host{host}": "127.0.1.1"})
    check(bed)


@pytest.mark.parametrize("master", [pytest.param("host0", marks=asan), "fd77::1", "[fd77::1]"])
def test_ipv6_only(make_bed, check, master):
    bed = make_bed(3, ipv4=False, ipv6=True)
    for host in bed.hosts:
        bed.shell(host, "ip address del 127.0.0.1/8 dev lo")
    check(bed, MASTER_ADDR=master)
    check(bed, MASTER_ADDR=master, TUTTI_TRANSPORTS="tcp")


@pytest.mark.parametrize("family", ["ipv4", "ipv6"])
def test_one_of_two_families_is_filtered(make_bed, check, family):
    bed = make_bed(3, ipv6=True)
    for host in bed.hosts:
        filter_packets(bed, host, f"iifname eth0 meta nfproto {family} drop")
    check(bed)


def test_host_with_no_network(make_bed, job, run, build, member):
    bed = make_bed(1)
    bed.shell(0, "ip link del eth0")
    for transports in ("shm,tcp", "tcp"):
        command = [*bed.on(0), build / "bin/tutti", "run", "-n", 3, member, "sum"]
        assert run(*command, env=QUICK | {"TUTTI_TRANSPORTS": transports}).stdout.count("right") == 3


@pytest.mark.parametrize("transports", ["shm,tcp", "tcp"])
def test_job_on_one_host_sends_nothing_to_the_network(make_bed, check, transports):
    bed = make_bed(1)
    bed.shell(0, "ip route add default via 10.77.0.254")
    check(bed, per_host=6, TUTTI_TRANSPORTS=transports)
    assert bed.sent(0) == 0
    assert transports == "tcp" or bed.sent(0, "lo") < 10000  # tries to connect to a root that is not there yet


# ---- A late root ----


@asan
def test_root_starts_late(make_bed, start_rank):
    bed = make_bed(3)
    filter_packets(bed, 0, f"tcp dport {BOOTSTRAP_PORT} counter")
    others = [start_rank(bed, rank, 3) for rank in (1, 2)]
    wait_until(lambda: counted(bed, 0) > 10)
    assert_right([start_rank(bed, 0, 3), *others])


@pytest.mark.full
def test_root_comes_onto_the_network_late(make_bed, start_rank):
    bed = make_bed(2)
    bed.cut(0)
    ranks = [start_rank(bed, rank, 2) for rank in bed.hosts]
    time.sleep(6)  # longer than a peer that was once reached may be silent
    bed.heal(0)
    assert_right(ranks)


@asan
def test_root_resolves_late(make_bed, start_rank):
    bed = make_bed(2)
    for host in bed.hosts:
        bed.set_names(host, host0=None)
    ranks = [start_rank(bed, rank, 2) for rank in bed.hosts]
    time.sleep(0.5)
    for host in bed.hosts:
        bed.set_names(host)
    assert_right(ranks)


def test_root_never_resolves(make_bed, start_rank):
    assert '"nowhere"' in failure(start_rank(make_bed(2), 1, 2, MASTER_ADDR="nowhere", TUTTI_TIMEOUT=0.5))


def test_root_never_comes(make_bed, start_rank):
    message = failure(start_rank(make_bed(2, ipv6=True), 1, 2, TUTTI_TIMEOUT=1))
    assert "rank 0" in message
    assert f"10.77.0.1:{BOOTSTRAP_PORT}: refused" in message
    assert f"[fd77::1]:{BOOTSTRAP_PORT}: refused" in message


# ---- Settings ----


@pytest.fixture(scope="module")
def many_interfaces():
    with Bed(1, ipv6=True) as bed:
        add_interface(bed, 0, "docker0", "172.17.0.1/16")
        add_interface(bed, 0, "eth1", "10.1.0.1/24", "10.1.0.2/24", "10.1.0.3/24")
        add_interface(bed, 0, "eth10", "10.10.0.1/24")
        add_interface(bed, 0, "ib0", "10.2.0.1/24")
        add_interface(bed, 0, "bmc", "169.254.3.1/24")
        add_interface(bed, 0, "eth2", "10.3.0.1/24")
        bed.shell(0, "ip link set _eth2 down; until ip link show eth2 | grep -q NO-CARRIER; do sleep 0.1; done")
        yield bed


@asan
@pytest.mark.parametrize(
    ("setting", "advertised"),
    [
        ("", "10.2.0.1 10.77.0.1 fd77::1 10.1.0.1 10.10.0.1 10.1.0.2"),
        ("eth1", "10.1.0.1 10.10.0.1 10.1.0.2 10.1.0.3"),
        ("=eth10,ib0", "10.10.0.1 10.2.0.1"),
        (" = ETH10 , ib ,", "10.10.0.1"),
        ("docker,ib", "172.17.0.1 10.2.0.1"),
        ("^eth", "10.2.0.1 172.17.0.1"),
        ("^=eth1,eth0", "10.2.0.1 10.10.0.1 172.17.0.1"),
        ("lo", "127.0.0.1 ::1"),
        ("bmc", "169.254.3.1"),
        ("=10.1.0.2/31,fd77::/16,10.2.0.0/33,10.10.0.0/", "10.1.0.2 fd77::1 10.1.0.3"),
        ("^10.0.0.0/9,docker", "fd77::1"),
    ],
)
def test_advertised_addresses(many_interfaces, run, build, setting, advertised):
    info = run(*many_interfaces.on(0), build / "bin/tutti", "info", env={"TUTTI_SOCKET_IFNAME": setting}).stdout
    choices = sorted(
        (place, ip) for ip, place in re.findall(r"address (\S+)\s+\S+\s+\W*advertised as choice (\d)", info)
    )
    assert [ip for _, ip in choices] == advertised.split()


@pytest.mark.parametrize(
    ("setting", "message"),
    [("=eth", "eth0 (10.77.0.1)"), ("eth2", "eth2 (the link is down)"), ("eth,^docker", "^ must come first")],
)
def test_bad_interface_names(many_interfaces, start_rank, setting, message):
    error = failure(start_rank(many_interfaces, 0, 2, TUTTI_SOCKET_IFNAME=setting))
    assert f'TUTTI_SOCKET_IFNAME is "{setting}"' in error
    assert message in error


def test_bad_interface_name_is_blamed_on_the_alias_that_gave_it(many_interfaces, start_rank):
    assert 'NCCL_SOCKET_IFNAME is "none"' in failure(start_rank(many_interfaces, 0, 2, NCCL_SOCKET_IFNAME="none"))


@pytest.mark.parametrize("deaf", [0, 1])
def test_hosts_without_tcp_blame_the_setting(make_bed, start_rank, deaf):
    bed = make_bed(2)
    ranks = [start_rank(bed, rank, 2, TUTTI_TRANSPORTS="shm" if rank == deaf else "shm,tcp") for rank in bed.hosts]
    cause = f"rank {deaf} (host host{deaf}, pid {ranks[deaf].pid}) has no tcp in TUTTI_TRANSPORTS, but cannot share "
    for rank in ranks:
        assert f"{cause}memory with rank {1 - deaf} (host host{1 - deaf})" in failure(rank)


def test_hosts_that_advertise_only_loopback_blame_the_setting(make_bed, start_rank):
    bed = make_bed(2)
    for rank in [start_rank(bed, rank, 2, NCCL_SOCKET_IFNAME="lo") for rank in bed.hosts]:
        assert "SOCKET_IFNAME setting names only loopback" in failure(rank)


def test_data_takes_the_named_interface(make_bed, check):
    bed = make_bed(2)
    bed.shell(0, f"ip link add fast0 up type veth peer fast0 netns {bed.holders[1]}")
    for host in bed.hosts:
        bed.shell(host, f"ip link set fast0 up; ip address add 10.1.0.{host + 1}/24 dev fast0")
    check(bed, TUTTI_SOCKET_IFNAME="fast")
    assert bed.sent(1, "eth0") < 50000 < bed.sent(1, "fast0")


def test_port_range_behind_a_firewall(make_bed, check):
    bed = make_bed(3)
    for host in bed.hosts:
        allowed = f"tcp dport {{ {BOOTSTRAP_PORT}, 50000-50001 }} accept"
        filter_packets(bed, host, allowed, "iifname eth0 tcp flags syn / syn,ack counter drop")
    check(bed, TUTTI_PORT_RANGE="50000-50001")
    assert [counted(bed, host) for host in bed.hosts] == [0, 0, 0]


def test_port_range_is_too_small(make_bed, start_rank):
    bed = make_bed(1)
    start_rank(bed, 0, 2, TUTTI_PORT_RANGE=50000)
    wait_until(lambda: 50000 in listening_ports(bed, 0))
    assert "TUTTI_PORT_RANGE is 50000-50000" in failure(start_rank(bed, 1, 2, host=0, TUTTI_PORT_RANGE=50000))


# ---- Containers ----

PUBLISHED = {"TUTTI_PORT_RANGE": "50000-50009"}


@pytest.fixture
def containers(make_bed):
    """containers(hosts, ports) gives a bed, and a container on each host. All of those have one address."""

    def containers(hosts, ports=PUBLISHED["TUTTI_PORT_RANGE"]):
        bed = make_bed(hosts)
        return bed, [bed.contain(host, f"{BOOTSTRAP_PORT}, {ports}") for host in bed.hosts]

    return containers


@asan
def test_containers_behind_published_ports(containers, start, properties):
    """With more ranks than the root takes as children."""
    bed, inside = containers(3)
    command, env = [*properties, "--calls=100", "--max-bytes=2000000", "--any-order"], QUICK | PUBLISHED
    ranks = [start(*bed.on(inside[rank % 3]), *command, env=bed.variables(rank, 7) | env) for rank in range(7)]
    assert [rank.finish().stderr for rank in ranks] == [""] * 7


def test_exit_in_a_container_is_known(containers, start_rank):
    bed, inside = containers(2)
    ranks = [start_rank(bed, rank, 2, "sum", "crash@1", "sum", host=inside[rank], **PUBLISHED) for rank in bed.hosts]
    assert re.search(r"rank 1 \(.*\) exited", failure(ranks[0]))


@pytest.mark.parametrize("settings", [{}, pytest.param(PUBLISHED, marks=pytest.mark.full)], ids=["no_range", "range"])
def test_containers_whose_ports_are_not_published(containers, start_rank, settings):
    bed, inside = containers(2, ports=80)
    errors = [failure(rank) for rank in [start_rank(bed, rank, 2, host=inside[rank], **settings) for rank in bed.hosts]]
    for peer, error in zip((1, 0), errors, strict=True):
        assert re.search(rf"rank {peer} \(.*\) cannot be reached .*{bed.address(peer)}:\d+: refused", error), error
        assert "it is at 172.17.0.2 behind NAT, as in a container, so set TUTTI_PORT_RANGE and publish" in error


@pytest.mark.parametrize("is_told", [True, False])
def test_id_that_is_made_in_a_container(containers, start, member, tmp_path, is_told):
    """Before any bootstrap, a process cannot learn its host's address."""
    bed, inside = containers(2)
    env = QUICK | PUBLISHED
    inviter = start(
        *bed.on(inside[0]), member, f"invite={tmp_path}/id", env=env | {"TUTTI_PUBLIC_ADDRESS": "host0" * is_told}
    )
    wait_until(lambda: "invites" in inviter.output())
    visitor = start(*bed.on(inside[1]), member, f"visit={tmp_path}/id", env=env)
    if is_told:
        assert all("paired" in process.finish().stdout for process in (inviter, visitor))
    else:
        assert re.search("172.17.0.2, is this host's too: .* needs TUTTI_PUBLIC_ADDRESS", failure(visitor))


def test_public_address_that_does_not_resolve(make_bed, start_rank):
    rank = start_rank(make_bed(1), 0, 2, TUTTI_PUBLIC_ADDRESS="nowhere")
    assert 'TUTTI_PUBLIC_ADDRESS: cannot resolve "nowhere"' in failure(rank)


# ---- Faults ----


@pytest.mark.parametrize("verdict", [pytest.param("drop", marks=pytest.mark.full), "reject with tcp reset"])
def test_failure_names_the_peer_and_each_address(make_bed, start_rank, verdict):
    bed = make_bed(2, ipv6=True)
    for host in bed.hosts:
        filter_packets(bed, host, f"iifname eth0 tcp dport 50000 {verdict}")
    errors = [failure(rank) for rank in [start_rank(bed, rank, 2, TUTTI_PORT_RANGE=50000) for rank in bed.hosts]]
    for peer, error in zip((1, 0), errors, strict=True):
        assert re.search(rf"rank {peer} \(host host{peer}", error), error
        assert f"{bed.address(peer, 4)}:50000: " in error
        assert f"[{bed.address(peer, 6)}]:50000: " in error


@asan
def test_resets_in_mid_transfer_are_replayed(make_bed, start, member, tmp_path, full):
    bed = make_bed(3, rate="1gbit")
    ranks = bed.start_ranks(start, member, "sum", f"until={tmp_path}/stop", per_host=2, env=QUICK)
    wait_until(lambda: all(rank.output() for rank in ranks))
    for host in bed.hosts:  # each packet of data has a small chance to end its connection
        rule = "iifname eth0 meta length > 1000 numgen random mod 100 == 0 counter reject with tcp reset"
        filter_packets(bed, host, rule)
    resets = 300 if full else 30
    wait_until(
        lambda: any(rank.poll() for rank in ranks) or min(counted(bed, host) for host in bed.hosts) >= resets, 90
    )
    (tmp_path / "stop").touch()
    assert_right(ranks, r"(.*: warning: the tcp rail from eth0 to .* has failed: its connection was reset.*\n)?")


def test_short_cut_heals(make_bed, start, member, tmp_path):
    bed = make_bed(2)
    ranks = bed.start_ranks(start, member, "sum", f"until={tmp_path}/stop", env=QUICK)
    wait_until(lambda: all(rank.output() for rank in ranks))
    bed.cut(1)
    time.sleep(1)
    bed.heal(1)
    (tmp_path / "stop").touch()
    assert_right(ranks, r"(.*: warning: the tcp rail from eth0 to .* has failed: its packets get no answer.*\n)?")


@pytest.mark.full
def test_long_cut_names_the_peer_and_its_address(make_bed, start, member, tmp_path):
    bed = make_bed(2)
    ranks = bed.start_ranks(start, member, "sum", f"until={tmp_path}/never", env=QUICK)
    wait_until(lambda: all(rank.output() for rank in ranks))
    bed.cut(1)
    for peer, rank in zip((1, 0), ranks, strict=True):
        assert re.search(rf"rank {peer} \(host host{peer}.* cannot be reached.* {bed.address(peer)}:", failure(rank))


@pytest.mark.full
def test_stopped_rank_with_full_sockets_is_not_lost(make_bed, start, build):
    bed = make_bed(2, rate="1gbit")
    ranks = bed.start_ranks(start, build / "bin/tutti", "perf", "sendrecv", "-b", "64M", "-e", "64M", "-n", 1)
    wait_until(lambda: bed.sent(0) > 1 << 20)
    ranks[1].send_signal(signal.SIGSTOP)
    time.sleep(15)  # longer than a rail may be silent
    ranks[1].send_signal(signal.SIGCONT)
    for rank in ranks:
        assert "rail" not in rank.finish().stderr


# ---- Only members get in ----

IDLERS = """
import socket, sys, time
held = [socket.create_connection(("host0", int(port))) for port in sys.argv[1:] for _ in range(300)]
for number, connection in enumerate(held):
    try:
        connection.send([b"", b"TTUT", b"GET / HTTP/1.1\\r\\n\\r\\n" * 3][number % 3])
    except OSError:
        pass
print("holding", flush=True)
time.sleep(600)
"""


@asan
def test_silent_connections_do_not_delay_the_job(make_bed, start, start_rank):
    bed = make_bed(2)
    # The deadline is shorter than the time that a silent connection is kept.
    root = start_rank(bed, 0, 2)
    wait_until(lambda: len(listening_ports(bed, 0)) == 2)
    idlers = start(*bed.on(1), sys.executable, "-c", IDLERS, *listening_ports(bed, 0))
    wait_until(idlers.output)
    assert_right([root, start_rank(bed, 1, 2, TUTTI_TIMEOUT=5)])


@pytest.mark.parametrize(
    "other", [{"TUTTI_SECRET": "theirs"}, {"TUTTI_SECRET": ""}, {"TORCHELASTIC_RUN_ID": "theirs"}], ids=json.dumps
)
def test_rank_of_another_job_is_kept_out(make_bed, start_rank, other):
    bed = make_bed(2)
    ours = {"TUTTI_SECRET": "ours", "TORCHELASTIC_RUN_ID": "ours"}
    root = start_rank(bed, 0, 2, **ours)
    wait_until(lambda: BOOTSTRAP_PORT in listening_ports(bed, 0))
    assert "another secret" in failure(start_rank(bed, 1, 2, TUTTI_TIMEOUT=1, **ours | other))
    assert_right([root, start_rank(bed, 1, 2, **ours)])


def test_bootstrap_port_is_taken(make_bed, start_rank):
    bed = make_bed(2)
    root = start_rank(bed, 0, 2)
    wait_until(lambda: BOOTSTRAP_PORT in listening_ports(bed, 0))
    assert "TUTTI_MASTER_PORT" in failure(start_rank(bed, 0, 2, TUTTI_SECRET="theirs"))
    assert_right([root, start_rank(bed, 1, 2)])


@asan
@pytest.mark.parametrize("part", ["handshake", "joins", "bad_root", "channel", "fifo", "outsider"])
def test_fuzz(make_bed, run, build, seed, full, part):
    """A peer that breaks the protocol is only suspected, so a third of a link's cases last until the target's timeout.
    fuzz.py itself finds a hang, case by case."""
    command = [sys.executable, Path(__file__).with_name("fuzz.py"), build / "tests/echo", part, seed]
    cases = 3 if part == "outsider" else 2000 if full else 300 if part in ("handshake", "joins") else 50
    assert run(*make_bed(1).on(0), *command, cases, timeout=1500 if full else 60).stderr == ""
