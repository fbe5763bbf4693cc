"""The changes to a node's own record that a rebuild of the metadata store makes."""

from msgspec.structs import replace

from leveret.broker.records import NodeRecord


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
