"""What a rebuild of the metadata store changes in a node's own record, and whom it waits for."""

from msgspec.structs import replace

from leveret.broker.records import NodeRecord
from leveret.cluster.definitions.keys import starts_key
from leveret.cluster.membership.members import Members
from leveret.cluster.membership.records import NODE_PREFIX
from leveret.cluster.metadata.operations import revision_of
from leveret.cluster.restore.rollbacks import RollbackLog


def with_rebuild_ordered(record: NodeRecord, wall_ms: int, newest_seen: int = 0) -> NodeRecord:
    """Return the record with an order to rebuild the store at the node's next start.

    The new generation is the time of day, so that it exceeds any that this node has missed.
    `newest_seen` is a generation that another node or the old store has shown.
    """
    known = max(record.generation, record.ordered_generation, record.last_rollback, newest_seen)
    return replace(record, ordered_generation=max(known + 1, wall_ms))


def in_generation(record: NodeRecord, generation: int) -> NodeRecord:
    """Return the record for that generation. A change of generation resets its revision."""
    if generation == record.generation:
        return record
    return replace(record, generation=generation, revision=0)


def nodes_yet_to_rejoin(members: Members) -> list[str]:
    """Return the nodes that a rebuilt store lists, but that have not joined it.

    Each may have definitions that the store lacks, so a message could miss a queue until it joins.
    """
    entries = members.mirror.entries
    absent = [
        name
        for name, peer in members.peers.items()
        if members.generation and not peer.is_live and starts_key(name) not in entries
    ]
    # A new node has no count of starts at first either, but it has registered itself.
    repairs = RollbackLog.read(entries).repair_revisions if absent else []
    return [name for name in absent if revision_of(entries.get(NODE_PREFIX + name)) in repairs]
