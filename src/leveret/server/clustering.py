"""Builds a cluster node from the settings. A single broker never imports this."""

import asyncio
import contextlib
import logging
from collections.abc import Callable, Iterator
from typing import Any
from urllib.parse import urlsplit

from leveret.broker.broker import Broker
from leveret.cluster.builtin_etcd.certificates import write_certificates
from leveret.cluster.builtin_etcd.directory import EtcdDirectory
from leveret.cluster.builtin_etcd.supervisor import BuiltinEtcd
from leveret.cluster.environment import Environment
from leveret.cluster.errors import ClusterError
from leveret.cluster.metadata.etcd.store import EtcdStore
from leveret.cluster.node import ClusterNode
from leveret.cluster.options import ClusterOptions
from leveret.server.cluster_options import cluster_options, etcd_options, link_tls_files
from leveret.server.errors import StartError, StoppedWhileStartingError
from leveret.server.loop_host import LoopHost
from leveret.server.settings import SettingError, Settings
from leveret.server.settings.changes import Changes
from leveret.storage.layout import ETCD

_SECRET_LENGTH_ADVISED = 16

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
        directory, builtin_etcd = EtcdDirectory(settings.data_path() / ETCD), None
        if options.builtin_etcd is not None:
            prepare_etcd_directory(directory, options)
        store = EtcdStore(options.etcd, options.timing)
        if options.builtin_etcd is not None:
            builtin_etcd = BuiltinEtcd(options, options.builtin_etcd, directory, store, host)
        node = ClusterNode(options, broker, host, Environment(store), builtin_etcd)
        with contextlib.closing(node.members.listener):
            yield node
    except ClusterError as error:
        raise StartError(str(error)) from None


def prepare_etcd_directory(directory: EtcdDirectory, options: ClusterOptions) -> None:
    """Create the built-in etcd's folder, and write new certificates into it."""
    directory.create()
    # Until they have a quorum, the other members still call this one by its former name.
    former = [urlsplit(url).hostname or "" for url in directory.known_urls()]
    hosts = list(dict.fromkeys(filter(None, [options.advertised_host, *former])))
    write_certificates(directory.tls, options.secret, options.etcd.prefix, hosts)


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


def prepare_credentials(node: ClusterNode, changes: Changes) -> list[Callable[[], None]]:
    """Load the certificates for links and for etcd, and return functions that switch to them."""
    members, settings, switches = node.members, changes.effective, []
    try:
        if "cluster_tls_" not in changes.held_prefixes:
            loaders = filter(None, [members.dialer.tls, members.listener.tls])
            switches += [loader.prepare(link_tls_files(settings)) for loader in loaders]
        store = members.metadata.store
        # A built-in etcd has no such settings: its certificates derive from the cluster's secret.
        if settings.etcd and "etcd_" not in changes.held_prefixes and isinstance(store, EtcdStore):
            switches.append(store.gateway.prepare(etcd_options(settings, None)))
    except ClusterError as error:
        raise SettingError(str(error)) from None
    return switches
