"""A real etcd, of one member or several."""

import base64
import json
import os
import platform
import random
import shutil
import signal
import socket
import subprocess
import urllib.request
from contextlib import ExitStack, contextmanager, suppress

from tests.support.waiting import wait_until

_reserved = []


def free_port(count=1):
    """Return the first of `count` ports in a row, for a server that must come back on them.

    They are below the range from which the kernel gives ports to outgoing connections. A UDP
    socket of the same number keeps other runs of these tests from choosing one too.
    """
    while True:
        first = random.SystemRandom().randrange(10_000, 15_000)
        with suppress(OSError), ExitStack() as claims:
            for port in range(first, first + count):
                claim = claims.enter_context(socket.socket(type=socket.SOCK_DGRAM))
                claim.bind(("127.0.0.1", port))
                socket.create_server(("127.0.0.1", port)).close()
            _reserved.append(claims.pop_all())
            return first


class EtcdProcess:
    """One member of etcd, running as a child process."""

    def __init__(self, folder, name="etcd", arguments=(), tls=None):
        """Prepare a member. If `tls` is a client's SSLContext, `arguments` must turn on TLS."""
        self.name, self.port = name, free_port()
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.port}"
        self.peer_url = f"http://127.0.0.1:{free_port()}"
        self.members = [self]
        self.arguments = list(arguments)
        self._data_dir, self._log_path = folder / name, folder / f"{name}.log"
        self._opener = urllib.request.build_opener(
            urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=tls)
        )
        self._process = None

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        self.stop()

    def start(self):
        return self.launch().wait_until_ready()

    def launch(self):
        assert shutil.which("etcd"), "these tests need etcd: apt-get install etcd-server"
        options = {
            "name": self.name,
            "data-dir": self._data_dir,
            "listen-client-urls": self.url,
            "advertise-client-urls": self.url,
            "listen-peer-urls": self.peer_url,
            "initial-advertise-peer-urls": self.peer_url,
            "initial-cluster": ",".join(f"{peer.name}={peer.peer_url}" for peer in self.members),
            # No lease is shorter than one and a half election timeouts.
            "heartbeat-interval": 20,
            "election-timeout": 100 if len(self.members) == 1 else 300,
        }
        is_arm = platform.machine() in ("aarch64", "arm64")
        with self._log_path.open("ab") as log:
            self._process = subprocess.Popen(
                ["etcd", *(f"--{key}={value}" for key, value in options.items()), *self.arguments],
                env={"PATH": os.environ["PATH"]}
                | ({"ETCD_UNSUPPORTED_ARCH": "arm64"} if is_arm else {}),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
        return self

    def wait_until_ready(self):
        def is_ready():
            assert self._process.poll() is None, self._log_path.read_text()
            with suppress(OSError):
                return self.revision()

        wait_until(is_ready)
        return self

    def stop(self):
        if self._process is not None:
            self._process.kill()
            self._process.wait()
            self._process = None

    def freeze(self):
        self._process.send_signal(signal.SIGSTOP)
        os.waitid(os.P_PID, self._process.pid, os.WSTOPPED)

    def thaw(self):
        self._process.send_signal(signal.SIGCONT)

    def wipe(self):
        shutil.rmtree(self._data_dir)

    def ask(self, path, token=None, **body):
        """Send a request to the JSON gateway and return its reply. Bytes are sent in Base64."""
        text = json.dumps(body, default=lambda data: base64.b64encode(data).decode())
        headers = {"Authorization": token} if token else {}
        request = urllib.request.Request(f"{self.url}/v3/{path}", text.encode(), headers)
        with self._opener.open(request, timeout=10) as response:
            return json.load(response)

    def revision(self):
        """Return etcd's current revision."""
        return int(self.ask("kv/range", key=b"x")["header"]["revision"])

    def written_at(self, prefix="/leveret/default/"):
        """Return the revision of each key, but for `linked/`, which follows the nodes' load."""
        found = self.ask("kv/range", key=prefix.encode(), range_end=prefix.encode() + b"\xff")
        revisions = {base64.b64decode(kv["key"]): kv["mod_revision"] for kv in found.get("kvs", [])}
        return {key: revision for key, revision in revisions.items() if b"/linked/" not in key}

    def is_leader(self):
        status = self.ask("maintenance/status")
        return status["leader"] == status["header"]["member_id"]

    def values(self, prefix="/leveret/default/"):
        """Return the values under `prefix`, by the rest of their keys."""
        found = self.ask("kv/range", key=prefix.encode(), range_end=prefix.encode() + b"\xff")
        return {
            base64.b64decode(kv["key"]).decode(errors="surrogateescape").removeprefix(prefix): (
                base64.b64decode(kv.get("value", ""))
            )
            for kv in found.get("kvs", [])
        }

    def compact(self):
        self.ask("kv/compaction", revision=self.revision(), physical=True)


@contextmanager
def etcd_members(folder, count):
    """Run an etcd of `count` members for the duration of the block."""
    members = [EtcdProcess(folder, f"etcd{number}") for number in range(count)]
    with ExitStack() as stack:
        for member in members:
            member.members = members
            stack.callback(member.launch().stop)
        for member in members:
            member.wait_until_ready()
        yield members
