"""Throwaway brokers with default settings, on loopback only."""

import itertools
import os
import shutil
import signal
import socket
import subprocess
import time
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import urlsplit

import trustme

from leveret.cli.address import parse_amqp_address
from leveret.cli.perf.amqp091 import describe_broker
from leveret.cli.perf.connections import ConnectionPool
from tests.cluster.harness import Cluster
from tests.support.process import BrokerProcess

_START_SECONDS_MAX = 120
# Debian's command on the PATH is a wrapper that runs the system's own node, as its own user.
_SEARCHED_FIRST = "/usr/lib/rabbitmq/bin"
_PLUGINS = {"stomp": "rabbitmq_stomp", "mqtt": "rabbitmq_mqtt", "stream": "rabbitmq_stream"}


@dataclass
class Server:
    url: str = field(repr=False)
    pid: int | None = None
    tls_url: str | None = None
    ca_file: Path | None = None
    other_url: str | None = None  # Of a second node.
    ports: dict = field(default_factory=dict)  # By protocol.
    start_seconds: float | None = None

    def stream_url(self):
        """None if it has no stream port."""
        parts = urlsplit(self.url)
        place = parts.netloc.removesuffix(f":{parts.port}")
        port = self.ports.get("stream")
        return port and f"rabbitmq-stream://{place}:{port}{parts.path}"

    def name(self):
        """Its product and version, as it gives them."""
        with closing(ConnectionPool(timeout_s=10)) as pool:
            connection = pool.connect(parse_amqp_address(self.url, None), "benchmark")
            pool.close_connections([connection])
        return describe_broker(connection.protocol.server_properties)


def find_rabbitmq():
    return shutil.which("rabbitmq-server", path=f"{_SEARCHED_FIRST}:{os.environ.get('PATH', '')}")


def _certify(folder):
    """Returns the files of an authority, and of a certificate with its key."""
    authority = trustme.CA()
    authority.cert_pem.write_to_path(folder / "ca.pem")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(
        folder / "it.pem"
    )
    return folder / "ca.pem", folder / "it.pem"


@contextmanager
def leveret(folder, group):
    if group.nodes > 1:
        with Cluster(folder, group.nodes) as cluster:
            yield Server(cluster.nodes[0].url, other_url=cluster.nodes[1].url)
        return
    ca_file, certificate = _certify(folder)
    settings = {f"{protocol}_port": 0 for protocol in (*group.protocols, "amqps")}
    began = time.monotonic()
    with BrokerProcess(folder / "data", tls_certificate=certificate, **settings) as broker:
        yield Server(
            broker.url,
            broker.pid,
            broker.listener("amqps"),
            ca_file,
            ports={each: urlsplit(broker.listener(each)).port for each in group.protocols},
            start_seconds=time.monotonic() - began,
        )


def _free_ports(first):
    for port in itertools.count(first):
        with suppress(OSError):
            socket.create_server(("127.0.0.1", port)).close()
            yield port


@contextmanager
def _running(command, environment, log):
    """In a session of its own, so that its children end with it."""
    with (
        log.open("wb") as output,
        subprocess.Popen(
            command,
            env=environment,
            cwd=log.parent,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
        ) as process,
    ):
        try:
            yield process
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)


def _wait_until_listening(process, ports, log):
    deadline = time.monotonic() + _START_SECONDS_MAX
    for port in ports:
        while True:
            with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
                break
            if process.poll() is not None or time.monotonic() > deadline:
                raise SystemExit(f"{process.args[0]} did not start:\n{log.read_text()}")
            time.sleep(0.05)


@contextmanager
def rabbitmq(folder, group, first_port):
    """It reads none of the system's settings, and has an Erlang port mapper of its own."""
    ports = _free_ports(first_port)
    mapper_port = next(ports)
    environment = {
        "PATH": os.environ.get("PATH", ""),
        "LANG": "C.UTF-8",
        "HOME": folder,
        "ERL_EPMD_ADDRESS": "127.0.0.1",
        "ERL_EPMD_PORT": str(mapper_port),
    }
    with ExitStack() as stack:
        mapper = stack.enter_context(_running(["epmd"], environment, folder / "epmd.log"))
        _wait_until_listening(mapper, [mapper_port], folder / "epmd.log")
        first, *others = [
            stack.enter_context(_node(folder / f"bench{number}", environment, ports, group))
            for number in range(group.nodes)
        ]
        yield Server(first.url, other_url=others[0].url) if others else first


@contextmanager
def _node(folder, environment, ports, group):
    folder.mkdir()
    ca_file, certificate = _certify(folder)
    port, tls_port = next(ports), next(ports)
    others = {protocol: next(ports) for protocol in group.protocols}
    settings = {
        "listeners.tcp.1": f"127.0.0.1:{port}",
        "listeners.ssl.1": f"127.0.0.1:{tls_port}",
        "ssl_options.certfile": certificate,
        "ssl_options.keyfile": certificate,
        "ssl_options.verify": "verify_none",
        "distribution.listener.interface": "127.0.0.1",
        **{f"{each}.listeners.tcp.1": f"127.0.0.1:{at}" for each, at in others.items()},
    }
    if folder.name != "bench0":
        settings["cluster_formation.peer_discovery_backend"] = "classic_config"
        settings["cluster_formation.classic_config.nodes.1"] = "bench0@localhost"
    (folder / "rabbitmq.conf").write_text("".join(f"{k} = {v}\n" for k, v in settings.items()))
    (folder / "plugins").write_text(f"[{','.join(_PLUGINS[each] for each in others)}].")
    environment = environment | {
        "RABBITMQ_NODENAME": f"{folder.name}@localhost",
        "RABBITMQ_DIST_PORT": str(next(ports)),
        "RABBITMQ_CONF_ENV_FILE": folder / "none",
        "RABBITMQ_ADVANCED_CONFIG_FILE": folder / "none.config",
        "RABBITMQ_CONFIG_FILE": folder / "rabbitmq.conf",
        "RABBITMQ_ENABLED_PLUGINS_FILE": folder / "plugins",
        "RABBITMQ_MNESIA_BASE": folder / "data",
        "RABBITMQ_LOG_BASE": folder / "log",
        "RABBITMQ_PID_FILE": folder / "pid",
    }
    began = time.monotonic()
    with _running([find_rabbitmq()], environment, folder / "output") as process:
        _wait_until_listening(process, [port, tls_port, *others.values()], folder / "output")
        yield Server(
            f"amqp://127.0.0.1:{port}/",
            int((folder / "pid").read_text()),
            f"amqps://127.0.0.1:{tls_port}/",
            ca_file,
            ports=others,
            start_seconds=time.monotonic() - began,
        )
