"""Hosts on one machine: Linux network namespaces on a bridge. It needs root, iproute2 and nftables.

The bridge is in a namespace too, which the calling thread enters. So the machine's own network is
not touched, and no packet can leave.
"""

import ctypes
import os
import subprocess
from contextlib import ExitStack
from pathlib import Path

_CLONE_NEWNET = 0x40000000
_HOSTS_MAX = 200


class Host:
    """One namespace. `launcher` is the start of a command that runs there."""

    def __init__(self, namespace, number):
        self.address, self.address6 = f"10.0.0.{number}", f"fd00::{number}"
        self.launcher = ["ip", "netns", "exec", namespace]

    def run(self, *command, text=None):
        subprocess.run(
            [*self.launcher, *command], input=text, text=True, check=True, stdout=subprocess.DEVNULL
        )

    def move_to(self, address):
        self.run("ip", "address", "del", f"{self.address}/24", "dev", "eth0")
        self.run("ip", "address", "add", f"{address}/24", "dev", "eth0")
        self.address = address

    def drop(self, matches):
        """Drop the incoming packets that meet any of these nftables matches, and no others."""
        rules = "".join(f"{match} drop\n" for match in matches)
        chain = f"chain input {{ type filter hook input priority 0;\n{rules}}}"
        self.run("nft", "-f", "-", text=f"flush ruleset\ntable inet faults {{\n{chain}\n}}\n")

    def reset_connections(self, *ports):
        self.run("ss", "--kill", "--tcp", " or ".join(f"dport = :{port}" for port in ports))


class Namespaces:
    """Within the block, this thread and those that it starts are at 10.0.0.254 on the bridge."""

    def __init__(self):
        self.hosts = []
        self._hub = f"leveret-{os.getpid()}"
        self._stack = ExitStack()

    def __enter__(self):
        assert os.geteuid() == 0, "network namespaces need root"
        with ExitStack() as self._stack:
            self._create(self._hub)
            _ip(self._hub, "link add hub up type bridge", "address add 10.0.0.254/24 dev hub")
            self._stack.callback(_enter, self._stack.enter_context(_open("/proc/self/ns/net")))
            with _open(f"/run/netns/{self._hub}") as hub:
                _enter(hub)
            self._stack = self._stack.pop_all()
        return self

    def __exit__(self, *_):
        self._stack.close()

    def add(self):
        """Return a new host. The first is at 10.0.0.1, the next at 10.0.0.2, and so on."""
        number = len(self.hosts) + 1
        assert number <= _HOSTS_MAX
        name = f"{self._hub}-{number}"
        host = Host(name, number)
        self._create(name)
        _ip(self._hub, f"link add port{number} up master hub type veth peer eth0 netns {name}")
        _ip(
            name,
            f"address add {host.address}/24 dev eth0",
            f"address add {host.address6}/64 dev eth0 nodad",
            "link set eth0 up",
        )
        self.hosts.append(host)
        return host

    def _create(self, name):
        subprocess.run(["ip", "netns", "add", name], check=True)
        self._stack.callback(subprocess.run, ["ip", "netns", "delete", name], check=True)
        _ip(name, "link set lo up")


def _ip(namespace, *commands):
    script = "\n".join(commands) + "\n"
    subprocess.run(["ip", "-netns", namespace, "-batch", "-"], input=script, text=True, check=True)


def _open(path):
    return Path(path).open("rb")


def _enter(namespace_file):
    if ctypes.CDLL(None, use_errno=True).setns(namespace_file.fileno(), _CLONE_NEWNET):
        raise OSError(ctypes.get_errno(), "cannot enter a network namespace")
