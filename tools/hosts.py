"""Stand-ins for several hosts on one machine: network namespaces, joined by a switch.

The namespaces have no names, and no link to the machine's own network. Each is held by a process
that ends with this one, so nothing is left behind, even after a kill. It needs iproute2, util-linux,
MPICH's mpiexec, and root or `unshare --user --map-root-user`.
"""

from __future__ import annotations

import collections
import contextlib
import fcntl
import os
import select
import shlex
import shutil
import struct
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Sequence

# Ranks of one machine would otherwise find each other's shared memory.
OVER_TCP = {
    "MPIR_CVAR_NOLOCAL": "1",
    "UCX_TLS": "tcp,self",
    "FI_PROVIDER": "tcp",
    "OMPI_MCA_pml": "ob1",
    "OMPI_MCA_btl": "tcp,self",
}
# MPI finds a host's links in /sys, which shows those of the namespace that mounted it.
_WITH_OWN_SYS = ["unshare", "--mount", "sh", "-c", 'mount -t sysfs sysfs /sys && exec "$@"', "sh"]
_MTU = 9000
_TUNSETIFF, _IFF_TAP, _IFF_NO_PI = 0x400454CA, 0x0002, 0x1000


def mpiexec() -> str:
    return shutil.which("mpiexec", path=str(Path(sys.executable).parent)) or "mpiexec"


def obstacle() -> str | None:
    """Why this machine cannot have such hosts."""
    for program in ("ip", "tc", "unshare", "nsenter", "mount", "hostname"):
        if shutil.which(program) is None:
            return f"there is no `{program}` on the PATH: install iproute2 and util-linux"
    link = ["ip", "link", "add", "name", "near", "type", "veth", "peer", "name", "far"]
    probe = ["unshare", "--net", "--uts", *_WITH_OWN_SYS, *link]
    tried = subprocess.run(probe, capture_output=True, text=True)
    if tried.returncode != 0:
        return f"cannot make a network namespace with a link ({tried.stderr.strip()}): run as root"
    if "HYDRA" not in subprocess.getoutput(f"{shlex.quote(mpiexec())} --version"):
        return "mpiexec is not MPICH's: pip install mpich"
    return None


def counted_bytes(device: str, process: int | str = "self") -> tuple[int, int]:
    """What the kernel has sent and received on a device of that process's namespace."""
    lines = Path(f"/proc/{process}/net/dev").read_text().splitlines()[2:]
    counters = {name.strip(): rest.split() for name, rest in (line.split(":") for line in lines)}
    return int(counters[device][8]), int(counters[device][0])


class Hosts(contextlib.ExitStack):
    """`host0`, `host1` and so on, each with a link `eth0` to the switch.

    A frame takes `delay_ms` from one host to another. Each link carries `megabits` a second each way.
    """

    def __init__(self, count: int, delay_ms: float = 0, megabits: float | None = None) -> None:
        super().__init__()
        self.count, self._delay_ms, self._megabits = count, delay_ms, megabits
        self._addresses = [f"10.0.0.{host + 1}" for host in range(count)]

    def __enter__(self) -> Hosts:
        reason = obstacle()
        if reason is not None:
            raise SystemExit(f"Several hosts need network namespaces, and {reason}.")
        try:
            self._connect()
        except BaseException:
            self.close()
            raise
        return self

    def launch(self, command: Sequence[str]) -> list[str]:
        """The command that runs a rank on each host. mpiexec is on host0, as it would be."""
        options = ["-launcher", "rsh", "-launcher-exec", str(self._shell), "-iface", "eth0"]
        options += ["-hosts", ",".join(self._addresses), "-n", str(self.count)]
        settings = [f"{name}={value}" for name, value in OVER_TCP.items()]
        launcher = [*_inside(self._hosts[0]), "env", *settings, mpiexec(), *options]
        return [*launcher, *_WITH_OWN_SYS, *command]

    def counted_bytes(self, host: int) -> tuple[int, int]:
        return counted_bytes("eth0", self._hosts[host])

    def drop(self, host: int) -> None:
        """The host's frames vanish, and its link looks as it did."""
        _run(self._switch, f"ip link set port{host} nomaster")

    def mend(self, host: int) -> None:
        _run(self._switch, f"ip link set port{host} master switch")

    def take_down(self, host: int) -> None:
        _run(self._hosts[host], "ip link set eth0 down")

    def _connect(self) -> None:
        def namespace() -> int:
            return self._hold(["unshare", "--net", "--uts", "sh", "-c", "echo; exec cat"])

        self._switch, self._hosts = namespace(), [namespace() for _ in range(self.count)]
        _run(self._switch, "ip link add name switch up type bridge")
        if self._delay_ms:
            relay = [sys.executable, __file__, str(self.count), str(self._delay_ms)]
            self._hold([*_inside(self._switch), *relay])
        for host, (holder, address) in enumerate(zip(self._hosts, self._addresses)):
            if not self._delay_ms:
                _run(self._switch, f"ip link add name port{host} type veth peer name end{host}")
            _run(self._switch, f"ip link set end{host} netns {holder} name eth0 mtu {_MTU}")
            _run(self._switch, f"ip link set port{host} mtu {_MTU} master switch up")
            _run(holder, f"hostname host{host}")
            _run(holder, f"ip address add {address}/24 dev eth0")
            _run(holder, "ip link set eth0 up")
            _run(holder, "ip link set lo up")
            if self._megabits is not None:
                limit = f"root tbf rate {self._megabits:f}mbit burst 128kb limit 16mb"
                _run(holder, f"tc qdisc add dev eth0 {limit}")
                _run(self._switch, f"tc qdisc add dev port{host} {limit}")
        self._write_shell()

    def _hold(self, command: Sequence[str]) -> int:
        """Starts a program that prints a line once it is ready, and ends when its input does."""
        process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self.enter_context(process)
        if process.stdout is None or not process.stdout.readline():
            raise SystemExit(f"{' '.join(command)} failed.")
        return process.pid

    def _write_shell(self) -> None:
        """In place of ssh: it takes a host's address, and a command line."""
        self._shell = Path(self.enter_context(tempfile.TemporaryDirectory()), "shell")
        cases = "".join(
            f'{address}) shift; exec {" ".join(_inside(holder))} sh -c "$*";;\n'
            for address, holder in zip(self._addresses, self._hosts)
        )
        self._shell.write_text(f"#!/bin/sh\ncase $1 in\n{cases}esac\nexit 1\n")
        self._shell.chmod(0o700)


def _inside(holder: int) -> list[str]:
    return ["nsenter", "--target", str(holder), "--net", "--uts"]


def _run(holder: int, command: str) -> None:
    subprocess.run([*_inside(holder), *command.split()], check=True)


def _tap(name: str) -> int:
    device = os.open("/dev/net/tun", os.O_RDWR | os.O_NONBLOCK)
    fcntl.ioctl(device, _TUNSETIFF, struct.pack("16sH22x", name.encode(), _IFF_TAP | _IFF_NO_PI))
    return device


def _relay(count: int, delay_ms: float) -> None:
    """Is each host's cable, and delays what the host sends. Not every kernel has tc's netem."""
    cables = [(_tap(f"end{host}"), _tap(f"port{host}")) for host in range(count)]
    to_switch, to_host = dict(cables), {port: end for end, port in cables}
    delayed: collections.deque[tuple[float, int, bytes]] = collections.deque()

    def deliver(device: int, frame: bytes) -> None:
        with contextlib.suppress(OSError):  # Its link is down.
            os.write(device, frame)

    print(flush=True)
    while True:
        pause = max(0.0, delayed[0][0] - time.monotonic()) if delayed else None
        for device in select.select([0, *to_switch, *to_host], [], [], pause)[0]:
            if device == 0:
                return
            with contextlib.suppress(BlockingIOError):
                for _ in range(64):
                    frame = os.read(device, 2 * _MTU)
                    if device in to_host:
                        deliver(to_host[device], frame)
                    else:
                        due = time.monotonic() + delay_ms / 1000
                        delayed.append((due, to_switch[device], frame))
        while delayed and delayed[0][0] <= time.monotonic():
            deliver(*delayed.popleft()[1:])


if __name__ == "__main__":
    _relay(int(sys.argv[1]), float(sys.argv[2]))
