"""Many hosts on one machine.

    with Bed(4, rate="1gbit") as bed:
        run(*bed.on(2), "ip", "address")
        for rank in bed.start_ranks(start, program, per_host=2):
            rank.finish()

Host N is called hostN, and has an eth0 and its own /etc/hosts. The switches are bridges in a namespace with no way out.
Rail R joins every host's ethR, on a subnet of its own.
Each namespace is held by a process that reads a pipe from this one. Closing the bed kills whatever still runs in it.
"""

import contextlib
import os
import shlex
import signal
import subprocess
import tempfile
import unittest
from pathlib import Path

SWITCH = None  # stands for a host's number, and means the namespace of the bridges
MASTER_PORT = 29500
PATH = os.environ["PATH"] + ":/usr/sbin:/sbin"


class Bed(contextlib.ExitStack):
    """`rate` shapes each link both ways, like "1gbit". `switches` gives each host's; all others hang from switch 0."""

    def __init__(
        self, hosts: int, ipv4=True, ipv6=False, rate: str | None = None, switches: list[int] | None = None, rails=1
    ):
        super().__init__()
        self.hosts = range(hosts)
        self.rails = range(rails)
        self.families = [family for family, wanted in ((4, ipv4), (6, ipv6)) if wanted]
        self.switches = switches or [0] * hosts
        self.holders: dict[int | None, int] = {}
        try:
            self.folder = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="bed")))
            self._make_switches()
            for host in self.hosts:
                self._make_host(host)
                for rail in self.rails:
                    self._connect(host, rail)
                    if rate:
                        self.shape(host, rate, rail)
            self.callback(self._kill_processes)
        except BaseException:
            self.close()
            raise

    def on(self, host: int | None) -> list[str]:
        """The start of a command that runs there. The command keeps the process id."""
        user = ["--user", "--preserve-credentials"] if os.geteuid() else []
        return ["nsenter", f"--target={self.holders[host]}", *user, "--net", "--uts", "--mount", f"--wd={Path.cwd()}"]

    def shell(self, host: int | None, script: str) -> str:
        """Runs a script there, which must succeed, and returns its output."""
        command = [*self.on(host), "sh", "-ec", script]
        result = subprocess.run(command, capture_output=True, text=True, env={"PATH": PATH})
        assert result.returncode == 0, f"{script}\n{result.stderr}"
        return result.stdout

    def remote_shell(self) -> str:
        """A program called ssh, which reaches the hosts. It skips its options, and passes on no variable or folder."""
        command = 'env -i PATH="$PATH" HOME="$HOME" {} sh -c "$*"'
        cases = "".join(
            f"host{host}) exec {command.format(shlex.join(self.on(host)[:-1]))} ;;\n" for host in self.hosts
        )
        path = self.folder / "ssh"
        path.write_text(
            '#!/bin/sh\nwhile [ "${1#-}" != "$1" ]; do shift; done\nat=$1\nshift\n'
            f"case $at in\n{cases}*) exit 255 ;;\nesac\n"
        )
        path.chmod(0o755)
        return str(path)

    def address(self, host: int, family: int | None = None, rail=0) -> str:
        return f"10.77.{rail}.{host + 1}" if (family or self.families[0]) == 4 else f"fd{0x77 + rail:x}::{host + 1:x}"

    def start_ranks(self, start, *command, per_host=1, env=None, **options) -> list:
        """Starts a job with conftest's `start`, and returns its processes by rank."""
        size = len(self.hosts) * per_host
        return [
            start(*self.on(rank // per_host), *command, env=self.variables(rank, size) | (env or {}), **options)
            for rank in range(size)
        ]

    def variables(self, rank: int, size: int) -> dict[str, object]:
        return {"RANK": rank, "WORLD_SIZE": size, "MASTER_ADDR": "host0", "MASTER_PORT": MASTER_PORT}

    def set_names(self, host: int, **changes: str | None) -> None:
        """Rewrites its /etc/hosts, where `changes` gives names another address, or none."""
        lines = [(self.address(other, family), f"host{other}") for other in self.hosts for family in self.families]
        lines = [line for line in lines if line[1] not in changes] + [(ip, name) for name, ip in changes.items() if ip]
        text = "127.0.0.1 localhost\n::1 localhost\n" + "".join(f"{ip} {name}\n" for ip, name in lines)
        (self.folder / f"hosts{host}").write_text(text)

    def shape(self, host: int, rate: str, rail=0, steady=False) -> None:
        """Unless it is `steady`, which costs more processor time, a link that has rested lets 256 KiB go at once."""
        self._shape(host, f"eth{rail}", rate, steady)
        self._shape(SWITCH, self._port(host, rail), rate, steady)

    def cut(self, host: int, rail=0) -> None:
        """From now on its packets vanish, and neither end is told."""
        self.shell(SWITCH, f"ip link set {self._port(host, rail)} nomaster")

    def heal(self, host: int, rail=0) -> None:
        self.shell(SWITCH, f"ip link set {self._port(host, rail)} master {self._bridge(host, rail)}")

    def show_interfaces(self) -> None:
        """Gives each host a /sys that lists its own, which is where UCX looks."""
        for host in self.hosts:
            self.shell(host, "mount -t sysfs none /sys")

    def route_over(self, paths: int, rate: str) -> None:
        """Puts each of two hosts behind a router. Those hash flows onto their links path0, path1 and so on."""
        for host in self.hosts:
            hashing = {"policy": 3, "fields": 0x37}
            settings = {"ip_forward": 1} | {f"fib_multipath_hash_{name}": value for name, value in hashing.items()}
            script = "\n".join(f"echo {value} >/proc/sys/net/ipv4/{name}" for name, value in settings.items())
            self._hold(self.router(host), [*self.on(SWITCH), "unshare"], script)
            self._ip(SWITCH, f"link set port{host} netns {self.holders[self.router(host)]}")
            self._ip(
                host,
                "address flush dev eth0",
                "neighbor flush dev eth0 nud all",
                f"address add {self.address(host)} peer 10.78.255.1 dev eth0",
                "route add default via 10.78.255.1",
            )
        far = self.holders[self.router(1)]
        self._ip(
            self.router(0), *(f"link add path{path} type veth peer path{path} netns {far}" for path in range(paths))
        )
        for host in self.hosts:
            self._ip(
                self.router(host),
                f"link set port{host} up",
                f"address add 10.78.255.1 peer {self.address(host)} dev port{host}",
                *(f"link set path{path} up" for path in range(paths)),
                *(f"address add 10.78.{path}.{host + 1}/24 dev path{path}" for path in range(paths)),
                "route add default " + " ".join(f"nexthop via 10.78.{path}.{2 - host}" for path in range(paths)),
            )
            for path in range(paths):
                self._shape(self.router(host), f"path{path}", rate)

    def contain(self, host: int, published: str) -> int:
        """Starts a container there as Docker would, at 172.17.0.2 behind NAT, and returns what stands for its number.

        `published` lists the TCP ports that lead to it, like "80, 50000-50009".
        """
        container = 2 * len(self.hosts) + host
        self._hold(container, [*self.on(host), "unshare"], "ip link set lo up")
        self._ip(
            host,
            f"link add docker0 index 900 up type veth peer eth0 netns {self.holders[container]}",
            "address add 172.17.0.1/16 dev docker0",
        )
        self._ip(
            container, "link set eth0 up", "address add 172.17.0.2/16 dev eth0", "route add default via 172.17.0.1"
        )
        chains = (
            "chain out { type nat hook postrouting priority 100; ip saddr 172.17.0.0/16 masquerade; };"
            "chain in { type nat hook prerouting priority -100;"
            f"fib daddr type local tcp dport {{ {published} }} dnat to 172.17.0.2; }};"
        )
        self.shell(host, f"echo 1 >/proc/sys/net/ipv4/ip_forward; nft 'table ip nat {{ {chains} }}'")
        return container

    def router(self, host: int) -> int:
        """Stands for a host's number."""
        return len(self.hosts) + host

    def sent(self, host: int | None, link: str = "eth0") -> int:
        """Bytes so far. At SWITCH, upN and downN are the two ways between switch N and switch 0."""
        table = Path(f"/proc/{self.holders[host]}/net/dev").read_text().splitlines()[2:]
        return {name.strip(): int(row.split()[8]) for name, row in (line.split(":") for line in table)}[link]

    def _port(self, host: int, rail: int) -> str:
        return f"port{host}.{rail}" if rail else f"port{host}"

    def _bridge(self, host: int, rail: int) -> str:
        return f"rail{rail}" if rail else f"switch{self.switches[host]}"

    def _shape(self, where: int | None, link: str, rate: str, steady=False) -> None:
        bucket = "burst 8k limit 270k" if steady else "burst 256k latency 5ms"
        self.shell(where, f"tc qdisc replace dev {link} root tbf rate {rate} {bucket}")

    def _kill_processes(self) -> None:
        """Launchers' daemons leave their sessions, but not their hosts."""
        ours = {os.readlink(f"/proc/{self.holders[host]}/ns/net") for host in (SWITCH, *self.hosts)}
        for folder in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                if os.readlink(folder / "ns/net") in ours:
                    os.kill(int(folder.name), signal.SIGKILL)

    def _hold(self, host: int | None, prefix: list[str], script: str) -> None:
        command = [*prefix, "--net", "--uts", "--mount", "sh", "-ec", f"{script}\necho ready\nexec cat"]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        holder = self.enter_context(subprocess.Popen(command, text=True, env={"PATH": PATH}, **pipes))
        assert holder.stdout
        if (line := holder.stdout.readline()) != "ready\n":
            raise unittest.SkipTest(f"no namespaces here: {line}")
        self.holders[host] = holder.pid

    def _ip(self, host: int | None, *lines: str) -> None:
        self.shell(host, "ip -batch - <<END\n" + "\n".join(lines) + "\nEND")

    def _make_switches(self) -> None:
        (self.folder / "nsswitch").write_text("passwd: files\ngroup: files\nhosts: files\n")
        self._hold(
            SWITCH,
            ["unshare", *(["--map-root-user"] if os.geteuid() else [])],
            f"mount --bind {shlex.quote(str(self.folder))}/nsswitch /etc/nsswitch.conf\n"
            "echo 1 >/proc/sys/net/ipv6/conf/default/disable_ipv6",
        )
        for rail in self.rails[1:]:
            self._ip(SWITCH, f"link add rail{rail} up type bridge mcast_snooping 0")
        for switch in sorted({0, *self.switches}):
            self._ip(SWITCH, f"link add switch{switch} up type bridge mcast_snooping 0")
            if switch:
                self._ip(
                    SWITCH,
                    f"link add up{switch} up master switch{switch} type veth peer down{switch}",
                    f"link set down{switch} up master switch0",
                )

    def _make_host(self, host: int) -> None:
        self.set_names(host)
        self._hold(
            host,
            [*self.on(SWITCH), "unshare"],
            f"mount --bind {shlex.quote(str(self.folder))}/hosts{host} /etc/hosts\n"
            f"hostname host{host}\n"
            "ip link set lo up\n"
            f"echo {int(6 not in self.families)} >/proc/sys/net/ipv6/conf/default/disable_ipv6",
        )

    def _connect(self, host: int, rail: int) -> None:
        # A veth whose ends have one index reports its link up a second late.
        self._ip(
            SWITCH,
            f"link add {self._port(host, rail)} index {1000 * (rail + 1) + host} up master {self._bridge(host, rail)} "
            f"type veth peer eth{rail} address 02:77:00:00:{rail:02x}:{host:02x} netns {self.holders[host]}",
        )
        # Neighbors are fixed, since all namespaces share one table with room for 1,024 learned ones.
        self._ip(
            host,
            f"link set eth{rail} up",
            *(
                f"address add {self.address(host, family, rail)}/{'24' if family == 4 else '64 nodad'} dev eth{rail}"
                for family in self.families
            ),
            *(
                f"neighbor add {self.address(other, family, rail)} lladdr 02:77:00:00:{rail:02x}:{other:02x} "
                f"dev eth{rail}"
                for other in self.hosts
                for family in self.families
                if other != host
            ),
        )
