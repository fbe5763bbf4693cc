"""Collects the journal's operations by position, for segment files whose catalog row is lost."""

from bisect import bisect_right
from collections import defaultdict
from dataclasses import dataclass, field
from functools import cached_property

from leveret.storage.bodies import BodyFiles
from leveret.storage.journal.operations import DELIVER, DROP, ENQUEUE, REMOVE, OperationCursor

Label = tuple[int, int]  # A queue's id and a subqueue's key, as at the start of a segment file.


@dataclass
class SubqueueHistory:
    """The journal's operations on one subqueue."""

    sizes: dict[int, int] = field(default_factory=dict)  # Of the enqueued bodies, by position.
    deliveries: dict[int, int] = field(default_factory=dict)
    removals: list[tuple[int, int]] = field(default_factory=list)

    def is_removed(self, position: int) -> bool:
        """Return whether the journal removes a position. The whole journal must have been read."""
        return bisect_right(self._edges, position) % 2 == 1

    @cached_property
    def _edges(self) -> list[int]:
        """The start and the end of each removed range, in one ascending list."""
        edges: list[int] = []
        for first, end in sorted(self.removals):
            if edges and first <= edges[-1]:
                edges[-1] = max(edges[-1], end)
            else:
                edges += [first, end]
        return edges


class History:
    """The journal's operations on all subqueues, and the queues that it drops."""

    def __init__(self, bodies: BodyFiles) -> None:
        self._bodies = bodies
        self.subqueues: defaultdict[Label, SubqueueHistory] = defaultdict(SubqueueHistory)
        self.dropped: set[int] = set()

    def read(self, batch: bytes) -> None:
        """Add the operations of a batch that replay has accepted."""
        cursor = OperationCursor(batch, self._bodies)
        operation = cursor.operation
        while cursor.advance():
            label = cursor.queue_id, operation.key
            if cursor.code == DROP:
                self.dropped.add(cursor.queue_id)
            elif cursor.code == ENQUEUE and cursor.message is not None:
                self.subqueues[label].sizes[operation.position] = cursor.message.size()
            elif cursor.code == REMOVE:
                self.subqueues[label].removals.append((operation.position, operation.end))
            elif cursor.code == DELIVER:
                self.subqueues[label].deliveries[operation.position] = operation.deliveries
