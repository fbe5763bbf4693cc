"""Tells a metadata store that has been rebuilt from the one that it replaces.

A cluster's first store has generation 0, and each rebuild has a higher one. Revisions, leases and
replica groups of two generations have nothing to do with each other.

Invariant: a process uses the store, and links to the nodes, of one generation only. A data
directory records a generation before its node serves, and never goes back to an earlier one.
"""

from typing import Final, NamedTuple

from leveret.cluster.errors import ClusterError
from leveret.cluster.membership.records import ClusterRecord, read_json
from leveret.cluster.metadata.operations import Compare, MetadataEntry, NotOlder, Put, Unchanged

REBUILD_ADVICE: Final = (
    "if etcd is lost for good, stop one node, run 'leveret rebuild-etcd' there, and start it"
)
REBUILT_MESSAGE: Final = "etcd has been rebuilt; restart this node, and it joins the new one"

_REBUILT_KEY = "rebuilt"


class KnownGeneration(NamedTuple):
    """What a data directory has recorded about the generations of its cluster's store."""

    number: int = 0  # The generation that it last used.
    ordered: int = 0  # The one that an operator has told it to create, or 0.
    has_definitions: bool = False  # Whether it can fill a new store.


def require_not_replaced(cluster: ClusterRecord, known: int) -> None:
    """Refuse a store that has been moved, or is of an earlier generation than `known`."""
    if cluster.state == "moved":
        raise ClusterError(
            "the cluster has moved to the built-in etcd; replace the setting etcd by cluster_seeds"
        )
    if cluster.generation < known:
        raise ClusterError(
            "this etcd holds the cluster as it was before it was rebuilt; check the setting etcd,"
            " or see 'If etcd is lost' in the manual"
        )


def require_generation(entry: MetadataEntry | None, generation: int) -> None:
    """Raise `ClusterError` unless the key `cluster` is that of the store which this node joined."""
    if entry is None:
        raise ClusterError(f"the cluster has been deleted from etcd; {REBUILD_ADVICE}")
    cluster = read_json(entry, ClusterRecord)
    require_not_replaced(cluster, generation)
    if cluster.generation > generation:
        raise ClusterError(REBUILT_MESSAGE)


def generation_markers(generation: int) -> list[Put]:
    """Return the keys that a rebuilt store begins with, for `is_generation`."""
    return [Put(_REBUILT_KEY, b""), Put(f"{_REBUILT_KEY}/{generation}", b"")]


def is_generation(generation: int) -> Compare:
    """Return a compare that holds only in a store of that generation.

    A node that was frozen during a rebuild may send a write whose revisions match by chance.
    """
    return NotOlder(f"{_REBUILT_KEY}/{generation}", 1) if generation else Unchanged(_REBUILT_KEY, 0)
