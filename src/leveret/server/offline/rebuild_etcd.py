"""`leveret rebuild-etcd`: orders a stopped node to create a new etcd when it next starts.

The command only checks that the old etcd is out of service, and writes the order. The start carries
it out, so that the new store is filled by the code that repairs a restored one.
"""

import contextlib
from collections.abc import AsyncIterator

import msgspec

from leveret.broker.records import NodeRecord
from leveret.cluster.builtin_etcd.addresses import client_url
from leveret.cluster.builtin_etcd.directory import EtcdDirectory
from leveret.cluster.builtin_etcd.stores import survey
from leveret.cluster.errors import ClusterError, MetadataError, MetadataUnavailableError
from leveret.cluster.membership.records import NODE_PREFIX, MemberRecord
from leveret.cluster.metadata.etcd.store import EtcdStore
from leveret.cluster.options import ClusterOptions, EtcdOptions
from leveret.cluster.restore.etcd_snapshot import write_snapshot
from leveret.cluster.restore.rebuild import with_rebuild_ordered
from leveret.cluster.restore.retiring import read_idle_cluster, require_emptied, retire
from leveret.cluster.tls import TlsContextLoader
from leveret.server.cluster_options import cluster_options
from leveret.server.clustering import prepare_etcd_directory
from leveret.server.offline.stopped_node import Confirm, StoppedNode, stopped_node
from leveret.server.settings import Settings
from leveret.storage.layout import ETCD


async def order_rebuild(settings: Settings, confirm: Confirm, *, is_moving: bool) -> list[str]:
    """Write the order, and return what to tell the operator. `is_moving` retires their own etcd."""
    async with stopped_node(settings) as node:
        nodes = _nodes_known_to(node.record)
        _require_usable(settings, node.record, nodes, is_moving=is_moving)
        options = cluster_options(settings)
        if is_moving:
            newest_seen = await _retire_own_etcd(node, options, confirm)
        else:
            directory = EtcdDirectory(settings.data_path() / ETCD)
            newest_seen = await _require_no_builtin_etcd(node.record, nodes, options, directory)
            if options.builtin_etcd is None:
                async with _own_etcd(options) as store:
                    await require_emptied(store, node.record.cluster, node.record.generation)
            confirm(_describe(node.record, nodes), "Is the old etcd lost for good?")
        record = with_rebuild_ordered(node.record, node.host.scheduler.wall_ms(), newest_seen)
        await node.host.wait(node.broker.record_store.add(record))
        node.audit("etcd.rebuild_requested", {"to_builtin": is_moving})
    if is_moving:
        return ["On every node, replace the setting etcd by cluster_seeds. Then start them all."]
    return [
        "Start this node, which then rebuilds etcd. Start the others too, or restart them.",
        "For each node that will not return, run 'leveretctl forget_cluster_node'.",
    ]


def _nodes_known_to(record: NodeRecord) -> dict[str, MemberRecord]:
    return {
        key.removeprefix(NODE_PREFIX): msgspec.json.decode(value, type=MemberRecord)
        for key, value in record.members.items()
    }


def _require_usable(
    settings: Settings, record: NodeRecord, nodes: dict[str, MemberRecord], *, is_moving: bool
) -> None:
    if not record.changed_at or record.name not in nodes:
        raise ClusterError(
            "it has never caught up with its cluster on this release; use another node, or"
            " after an upgrade first start every node once with the former etcd"
        )
    if not (settings.etcd or settings.cluster_seeds) or not settings.cluster_secret:
        raise ClusterError("give the node's settings: cluster_seeds or etcd, and cluster_secret")
    if is_moving and not settings.etcd:
        raise ClusterError("--to-builtin needs the settings of the etcd that the cluster leaves")
    had_own_etcd = not nodes[record.name].etcd_members and not record.ordered_generation
    if settings.cluster_seeds and had_own_etcd:
        raise ClusterError(
            "the node has used an etcd of your own, which may still work; run this with the"
            " node's former settings and --to-builtin"
        )


async def _require_no_builtin_etcd(
    record: NodeRecord,
    nodes: dict[str, MemberRecord],
    options: ClusterOptions,
    directory: EtcdDirectory,
) -> int:
    """Refuse if the built-in etcd has a quorum. Return the newest generation that a node shows."""
    seeds = options.etcd.urls if options.builtin_etcd else ()
    urls = [client_url(each.host, each.port) for each in nodes.values() if each.etcd_members]
    if not seeds and not urls:
        return 0
    prepare_etcd_directory(directory, options)
    urls += [*seeds, *directory.known_urls()]
    etcd = EtcdOptions(tuple(urls), options.etcd.prefix, directory.tls, checks_host=False)
    tls = TlsContextLoader(directory.tls).context()
    found = await survey(urls, tls, etcd, options.timing, [])
    if (store := found.current_store(record.cluster, record.generation)) is not None:
        raise ClusterError(f"etcd has a quorum, at {store.url}, so just start this node")
    for answer in found.answers:
        if answer.has_other_secret and answer.url in seeds:
            raise ClusterError(f"{answer.url} cannot be asked, since {answer.problem}")
    return found.newest_generation(record.cluster)


async def _retire_own_etcd(node: StoppedNode, options: ClusterOptions, confirm: Confirm) -> int:
    """Make the user's etcd refuse the nodes from now on, and return its generation."""
    question = "Move the cluster to the built-in etcd?"
    async with _own_etcd(options) as store:
        try:
            entries = await read_idle_cluster(store, node.record.cluster)
        except MetadataUnavailableError as error:
            warning = f"etcd does not answer ({error}). Go on only if it is lost for good."
            confirm([warning], question)
            return 0
        confirm(["The nodes will never use this etcd again."], question)
        if not entries:
            return 0
        write_snapshot(node.broker.store.disk, entries.values())
        return await retire(store, entries)


@contextlib.asynccontextmanager
async def _own_etcd(options: ClusterOptions) -> AsyncIterator[EtcdStore]:
    store = EtcdStore(options.etcd, options.timing)
    try:
        yield store
    except MetadataUnavailableError as error:
        raise ClusterError(f"cannot reach etcd, which must run, even if empty: {error}") from None
    except MetadataError as error:
        raise ClusterError(f"etcd refuses this node: {error}") from None
    finally:
        await store.close()


def _describe(record: NodeRecord, nodes: dict[str, MemberRecord]) -> list[str]:
    return [
        f"Node '{record.name}' finds no etcd that holds its cluster of {', '.join(sorted(nodes))}.",
        "The new etcd gets the newest definitions and replicas of the nodes that join it.",
        "Publishers and replicated queues wait until each of those has joined, or is forgotten.",
        "Nodes that are only cut off from this one may still be serving. Stop them first.",
    ]
