"""The changes to a node's own record that a rebuild of the metadata store makes."""

from msgspec.structs import replace

from leveret.broker.records import NodeRecord


def with_rebuild_ordered(record: NodeRecord, wall_ms: int, newest_seen: int = 0) -> NodeRecord:
    """Return the record with an order to rebuild the store at the node's next start.

    The generation is the time, as a rollback's number is, since this node may have missed either.
    `newest_seen` is a generation that another node or the old store has shown.
    """
    known = max(record.generation, record.ordered_generation, record.last_rollback, newest_seen)
    return replace(record, ordered_generation=max(known + 1, wall_ms))


def in_generation(record: NodeRecord, generation: int) -> NodeRecord:
    """Return the record of a node that uses that generation, without a revision of another."""
    if generation == record.generation:
        return record
    return replace(record, generation=generation, revision=0)
