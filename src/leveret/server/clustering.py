"""Builds a cluster node from the settings. A broker without `etcd` never imports this."""

import asyncio
import contextlib
import logging
import socket
from collections.abc import Iterator
from typing import Any
from urllib.parse import urlsplit

from leveret.broker.broker import Broker
from leveret.cluster.environment import Environment
from leveret.cluster.errors import ClusterError
from leveret.cluster.metadata.etcd.store import EtcdStore
from leveret.cluster.node import ClusterNode
from leveret.cluster.options import ClusterOptions, EtcdOptions, Timing, TlsFiles
from leveret.server.errors import StartError, StoppedWhileStartingError
from leveret.server.loop_host import LoopHost
from leveret.server.network.origins import is_loopback
from leveret.server.settings import Settings, split_address

_SECRET_LENGTH_ADVISED = 16
_EVERY_ADDRESS = ("0.0.0.0", "::")

_log = logging.getLogger("leveret.cluster")


@contextlib.contextmanager
def cluster_node(settings: Settings, broker: Broker, host: LoopHost) -> Iterator[ClusterNode]:
    """Create the node. A `ClusterError`, now or within the block, is raised as a `StartError`."""
    if not settings.cluster_secret:
        raise StartError(
            "a cluster needs a secret that its nodes share: set LEVERET_CLUSTER_SECRET"
        )
    if len(settings.cluster_secret) < _SECRET_LENGTH_ADVISED:
        _log.warning("The cluster's secret is short enough to guess. Try: openssl rand -hex 16")
    try:
        options = cluster_options(settings)
        store = EtcdStore(options.etcd, options.timing)
        node = ClusterNode(options, broker, host, Environment(store))
        with contextlib.closing(node.members.listener):
            yield node
    except ClusterError as error:
        raise StartError(str(error)) from None


async def join(node: ClusterNode, host: LoopHost, asked_to_stop: asyncio.Event | None) -> None:
    """Join the cluster, unless asked to stop first. Waiting for etcd or the founder takes time."""
    joining = asyncio.create_task(node.join())
    stopping = asyncio.create_task((asked_to_stop or asyncio.Event()).wait())
    any_of: list[asyncio.Future[Any]] = [joining, stopping, host.failure]
    try:
        await asyncio.wait(any_of, return_when=asyncio.FIRST_COMPLETED)
    finally:
        joining.cancel()
        stopping.cancel()
        await asyncio.wait([joining, stopping])
    if not joining.cancelled():
        joining.result()
    if host.failure.done():
        raise host.failure.result()
    if joining.cancelled():
        raise StoppedWhileStartingError


def cluster_options(settings: Settings) -> ClusterOptions:
    etcd = EtcdOptions(
        urls=tuple(dict.fromkeys(url.rstrip("/") for url in settings.etcd)),
        prefix=f"/leveret/{settings.cluster_name}/",
        tls=TlsFiles(settings.etcd_tls_ca, settings.etcd_tls_certificate, settings.etcd_tls_key),
        user=settings.etcd_user,
        password=settings.etcd_password,
    )
    tls = TlsFiles(
        settings.cluster_tls_ca, settings.cluster_tls_certificate, settings.cluster_tls_key
    )
    host, port = split_address(settings.cluster_address)
    bind = settings.cluster_bind or _default_bind(settings, host)
    if not host and bind in _EVERY_ADDRESS:
        host = _address_towards(settings.etcd) or _host_name()
    for url in map(urlsplit, etcd.urls):
        if url.scheme == "http" and not is_loopback(url.hostname or ""):
            _log.warning("Requests to etcd, and any login, are unencrypted. Give it https URLs.")
            break
    return ClusterOptions(
        etcd=etcd,
        node_name=settings.broker_options().node_name,
        secret=settings.cluster_secret,
        bind=bind,
        port=settings.cluster_port,
        advertised_host=host or bind,
        advertised_port=port,
        tls=tls if tls.certificate else None,
        timing=Timing(settings.cluster_lease_seconds),
        etcd_wait_seconds=settings.etcd_wait_seconds,
        accepts_restored_etcd=settings.etcd_restored,
    )


def _default_bind(settings: Settings, advertised: str) -> str:
    """Return the address to listen on: loopback only if the cluster seems to be on one host."""
    if not is_loopback(settings.bind):
        return settings.bind
    if advertised:
        everywhere = "::" if ":" in advertised else "0.0.0.0"
        return advertised if is_loopback(advertised) else everywhere
    return _address_towards(settings.etcd) or settings.bind


def _address_towards(urls: list[str]) -> str | None:
    """Return this host's address on the route to the first member of etcd beyond loopback."""
    for url in map(urlsplit, urls):
        with contextlib.suppress(OSError, UnicodeError):
            family, *_, target = socket.getaddrinfo(url.hostname, url.port or 2379)[0]
            with socket.socket(family, socket.SOCK_DGRAM) as probe:
                probe.connect(target)  # This sends nothing, and only looks up the route.
                if not is_loopback(address := str(probe.getsockname()[0])):
                    return address
    return None


def _host_name() -> str:
    """Return this host's name if it resolves, or else the loopback address."""
    try:
        socket.getaddrinfo(name := socket.gethostname(), None)
    except (OSError, UnicodeError):
        return "127.0.0.1"
    return name
