"""Runs this node's member of etcd as a child process, and restarts it when it exits."""

import asyncio
import contextlib
import logging
import os
import platform
import re
import shutil
import socket
import subprocess
from itertools import chain, repeat

from leveret.cluster.builtin_etcd.addresses import client_url, peer_url
from leveret.cluster.builtin_etcd.directory import EtcdDirectory
from leveret.cluster.errors import ClusterError
from leveret.cluster.options import BuiltinEtcdOptions, ClusterOptions
from leveret.cluster.tasks import Tasks

_VERSION_MIN = (3, 4)
_HEARTBEAT_MS = 50
_ELECTION_MS = 500
_RESTART_SECONDS_MIN = 0.1
_RESTART_SECONDS_MAX = 5.0
_STABLE_SECONDS = 30  # An exit after this long does not add to the exits in a row.
# Its input ends when this process does, even by SIGKILL.
_WATCHDOG = 'read _; kill -9 "$1"'

_log = logging.getLogger("leveret.cluster")


class EtcdProcess:
    """The child process. It never outlives this one."""

    def __init__(
        self,
        options: ClusterOptions,
        builtin: BuiltinEtcdOptions,
        directory: EtcdDirectory,
        tasks: Tasks,
    ) -> None:
        self._options = options
        self._builtin = builtin
        self._directory = directory
        self._tasks = tasks
        self._program, self._version = _find_program()
        self._task: asyncio.Task[None] | None = None
        self.exits_in_a_row = 0
        self.last_error = ""
        port = options.advertised_port or options.port
        self.client_url = client_url(options.advertised_host, port)
        self.peer_url = peer_url(options.advertised_host, port)
        self.local_url = ""  # Where this node reaches its own member. Set by `start`.

    @property
    def is_started(self) -> bool:
        return self._task is not None

    def start(self, other_peers: dict[str, str], *, is_founding: bool = False) -> None:
        """Run the member until `stop`. A new member needs the others' peer URLs, by any names."""
        assert self._task is None
        self.exits_in_a_row = 0
        # Only the first run may found, or the loss of its data would create a second store.
        first, later = self._command(other_peers, is_founding), self._command(other_peers, False)
        self._task = self._tasks.spawn(self._keep_running(first, later))

    async def stop(self) -> None:
        """Kill the member. That loses nothing, while etcd's clean stop waits for every watch."""
        task, self._task = self._task, None
        if task is not None:
            task.cancel()
            await asyncio.wait([task])

    async def _keep_running(self, first: list[str], later: list[str]) -> None:
        for command in chain([first], repeat(later)):
            began_at = self._tasks.now()
            try:
                status = await self._run(command)
                error = f"it exited with status {status}: {self._directory.last_log_line()!r}"
            except OSError as failure:
                status, error = 1, f"it cannot be started: {failure}"
            if self._tasks.now() - began_at > _STABLE_SECONDS:
                self.exits_in_a_row = 0
            if status and self.exits_in_a_row < 2:  # A member that is removed exits with 0.
                _log.warning("Restarting this node's etcd, because %s", error)
            self.exits_in_a_row, self.last_error = self.exits_in_a_row + 1, error
            delay = _RESTART_SECONDS_MIN * 2 ** min(self.exits_in_a_row - 1, 10)
            await asyncio.sleep(min(delay, _RESTART_SECONDS_MAX))

    async def _run(self, command: list[str]) -> int:
        """Run etcd once, and return its exit status."""
        self._directory.limit_log()
        async with contextlib.AsyncExitStack() as children:
            # Each gets a session of its own, so that Ctrl-C leaves it to this node to stop them.
            with self._directory.log.open("ab") as log:
                etcd = await asyncio.create_subprocess_exec(
                    *command,
                    env=_environment(),
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    start_new_session=True,
                )
            children.push_async_callback(_kill, etcd)
            watchdog = await asyncio.create_subprocess_exec(
                *("/bin/sh", "-c", _WATCHDOG, "watchdog", str(etcd.pid)),
                env={},
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            )
            children.push_async_callback(_kill, watchdog)
            return await etcd.wait()

    def _command(self, other_peers: dict[str, str], is_founding: bool) -> list[str]:
        options, tls = self._options, self._directory.tls
        bind = str(socket.getaddrinfo(options.bind, None)[0][4][0])  # etcd takes no host name.
        loopback = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(bind, bind)
        self.local_url = client_url(loopback, options.port)
        peers = other_peers | {options.node_name: self.peer_url}
        experimental = "experimental-" if self._version < (3, 6) else ""
        flags = {
            "name": options.node_name,
            "data-dir": self._directory.data,
            "listen-client-urls": client_url(bind, options.port),
            "listen-peer-urls": peer_url(bind, options.port),
            "advertise-client-urls": self.client_url,
            "initial-advertise-peer-urls": self.peer_url,
            # etcd ignores these three once it has data.
            "initial-cluster": ",".join(f"{name}={url}" for name, url in peers.items()),
            "initial-cluster-state": "new" if is_founding else "existing",
            "initial-cluster-token": os.urandom(16).hex(),
            "heartbeat-interval": _HEARTBEAT_MS,
            "election-timeout": _ELECTION_MS,
            "pre-vote": "true",
            # etcd's check refuses to replace a member while one is down. `plan` has its own.
            "strict-reconfig-check": "false",
            "auto-compaction-retention": "1h",
            "quota-backend-bytes": self._builtin.quota_bytes,
            "snapshot-count": 10_000,  # This bounds the Raft log that etcd keeps in memory.
            "logger": "zap",
            "log-level": "error",  # etcd 3.4 warns of every request that its gateway passes on.
            # Behind NAT, a member connects from another address than it advertises.
            f"{experimental}peer-skip-client-san-verification": "true",
        }
        for side in ("", "peer-"):
            flags[f"{side}client-cert-auth"] = "true"
            flags[f"{side}trusted-ca-file"] = tls.ca
            flags[f"{side}cert-file"] = tls.certificate
            flags[f"{side}key-file"] = tls.key
        return [self._program, *[f"--{name}={value}" for name, value in flags.items()]]


def _find_program() -> tuple[str, tuple[int, int]]:
    """Return the path and the version of the etcd on PATH."""
    program = shutil.which("etcd")
    if program is None:
        raise ClusterError(
            "cluster_seeds needs the program etcd, which is not on PATH; install Debian's"
            " etcd-server or a release of etcd, or name an etcd of your own in the setting etcd"
        )
    try:
        output = subprocess.run(
            [program, "--version"], env=_environment(), capture_output=True, timeout=30, check=False
        ).stdout
    except (OSError, subprocess.TimeoutExpired) as error:
        raise ClusterError(f"cannot run {program}: {error}") from None
    match = re.search(rb"etcd Version: (\d+)\.(\d+)", output)
    if match is None or (version := (int(match[1]), int(match[2]))) < _VERSION_MIN:
        raise ClusterError(f"{program} is not etcd 3.4 or later")
    return program, version


def _environment() -> dict[str, str]:
    """Return etcd's variables. It inherits none, since they may hold secrets, flags or a proxy."""
    return {"ETCD_UNSUPPORTED_ARCH": "arm64"} if platform.machine() in ("aarch64", "arm64") else {}


async def _kill(process: asyncio.subprocess.Process) -> None:
    with contextlib.suppress(ProcessLookupError):
        process.kill()
    await process.wait()
