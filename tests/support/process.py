"""A real broker in a process of its own."""

import os
import re
import select
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from tests.support.waiting import DEADLINE_S

READY_LINE = re.compile(r"amqps?://(?:\S*@)?(?P<host>[^\s/:]+):(?P<port>\d+)/")


class BrokerProcess:
    """Runs `leveret serve`; each keyword becomes a LEVERET_* variable.

    Every start takes a new free port unless `amqp_port` says otherwise. The log is kept beside
    the data directory, and continues across restarts.
    """

    def __init__(self, data_dir, **settings):
        self.data_dir = Path(data_dir)
        ports = {"amqp_port": 0, "http_port": 0, "metrics_port": "off"}
        if "tls_certificate" in settings:
            ports |= {"amqps_port": 0, "https_port": 0}
        self.settings = {"data_dir": data_dir, **ports, **settings}
        self.variables = {}  # Further ones, under their full names.
        self.launcher = []  # A command that execs the broker's, as in another namespace.
        self.start_seconds = DEADLINE_S
        self.url = None
        self.port = None
        self.http_url = None
        self._log_path = self.data_dir.with_name(f"{self.data_dir.name}.log")
        self._process = None

    def __enter__(self):
        return self.start()

    def __exit__(self, error_type, error, traceback):
        if self._process is None:
            return
        if error_type is None:
            self.stop()
        else:
            self.kill()

    @property
    def pid(self):
        return self._process.pid

    def start(self):
        assert self._process is None, "the broker is already running"
        with self._log_path.open("ab") as log:
            self._process = subprocess.Popen(
                [*self.launcher, sys.executable, "-m", "leveret", "serve"],
                env=self._environment(),
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=log,
                bufsize=0,
            )
        ready = self._read_ready_line()
        if ready is None:
            self.kill()
            raise AssertionError(f"the broker did not start:\n{self.log()}")
        self.port = int(ready["port"])
        self.url = f"amqp://guest:guest@{ready['host']}:{self.port}/"
        self.http_url = self.listener("http")
        return self

    def listener(self, scheme):
        """The URL of the running broker's listener of that kind, if it has one."""
        urls = re.findall(rf"Listening at ({scheme}://\S+/)", self.log())
        return urls[-1] if urls else None

    def stop(self):
        self._process.terminate()
        try:
            status = self._process.wait(DEADLINE_S)
        finally:
            self.kill()
        assert status == 0, f"the broker exited with status {status}:\n{self.log()}"

    def wait_for_exit(self, seconds):
        """Give a broker that may be failing the time to log why."""
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(seconds)

    def kill(self):
        self._process.kill()
        self._process.wait()
        self._process.stdout.close()
        self._process = None

    def log(self):
        return self._log_path.read_text(errors="replace")

    def _environment(self):
        inherited = {
            k: v for k, v in os.environ.items() if not k.startswith(("LEVERET_", "RABBITMQ_"))
        }
        settings = {f"LEVERET_{k.upper()}": str(v) for k, v in self.settings.items()}
        return inherited | settings | self.variables

    def _read_ready_line(self):
        stdout = self._process.stdout
        while select.select([stdout], [], [], self.start_seconds)[0] and (
            line := stdout.readline()
        ):
            if ready := READY_LINE.search(line.decode()):
                return ready
        return None
