"""Makes sure that an etcd of the user's no longer serves a cluster that is about to be rebuilt."""

from msgspec.structs import replace

from leveret.cluster.errors import ClusterError
from leveret.cluster.membership.generations import require_not_replaced
from leveret.cluster.membership.records import (
    CLUSTER_KEY,
    FORMAT,
    LIVE_PREFIX,
    ClusterRecord,
    put_json,
    read_json,
)
from leveret.cluster.metadata.operations import Get, MetadataEntry, NoneNewer, Unchanged
from leveret.cluster.metadata.store import MetadataStore


async def require_emptied(store: MetadataStore, cluster_uuid: str, generation: int) -> None:
    """Raise `ClusterError` if the store holds a cluster."""
    (entry,) = (await store.txn([], [Get(CLUSTER_KEY)], [])).entries
    if entry is not None:
        require_not_replaced(_read_own(entry, cluster_uuid), generation)
        raise ClusterError("etcd has a quorum and still holds the cluster, so just start this node")


async def read_idle_cluster(store: MetadataStore, cluster_uuid: str) -> dict[str, MetadataEntry]:
    """Return the keys of a cluster that may be moved, or none if the store has lost it."""
    _, entries = await store.read_all()
    if CLUSTER_KEY not in entries:
        return {}
    if _read_own(entries[CLUSTER_KEY], cluster_uuid).format != FORMAT:
        raise ClusterError(
            "the cluster's upgrade is unfinished; first start every node on this release"
        )
    if live := [key.removeprefix(LIVE_PREFIX) for key in entries if key.startswith(LIVE_PREFIX)]:
        raise ClusterError(
            f"nodes are running, or were killed less than a lease ago: {', '.join(live)};"
            " stop them all first"
        )
    return entries


async def retire(store: MetadataStore, entries: dict[str, MetadataEntry]) -> int:
    """Mark the store as moved, so that no node uses it again. Return its generation."""
    entry = entries[CLUSTER_KEY]
    cluster = replace(read_json(entry, ClusterRecord), state="moved")
    is_idle = Unchanged(CLUSTER_KEY, entry.mod_revision), NoneNewer(LIVE_PREFIX, 0)
    if not (await store.txn(is_idle, [put_json(CLUSTER_KEY, cluster)], [])).succeeded:
        raise ClusterError("a node has started meanwhile; stop it, and try again")
    return cluster.generation


def _read_own(entry: MetadataEntry, cluster_uuid: str) -> ClusterRecord:
    cluster = read_json(entry, ClusterRecord)
    if cluster.uuid != cluster_uuid:
        raise ClusterError(
            f"etcd holds another cluster, {cluster.uuid}; check the settings etcd and cluster_name."
            " If a new node has founded it in the emptied etcd, stop that node and delete its keys"
        )
    return cluster
