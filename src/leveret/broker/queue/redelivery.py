"""Corrects which messages count as redelivered, after a lost link or a change of leader.

A ready message is flagged as redelivered if it stands before its subqueue's `delivered_until`.
"""

from typing import final

from mypy_extensions import i64

from leveret.storage.entry import QueueEntry
from leveret.storage.queue.backlog import Backlog
from leveret.storage.queue.subqueue import Subqueue


def flag_as_redelivered(entry: QueueEntry) -> None:
    """Flag a message. Its delivery has done so already, except in a queue with groups."""
    entry.subqueue.delivered_until = max(entry.subqueue.delivered_until, entry.position + 1)


def flag_all_as_redelivered(backlog: Backlog) -> None:
    for subqueue in backlog.subqueues.values():
        subqueue.delivered_until = subqueue.next_position


def flag_only_before(subqueue: Subqueue, position: i64) -> None:
    """Flag the messages before a position as redelivered, and no others."""
    subqueue.delivered_until = position


@final
class Undelivered:
    """Remembers which ready messages no client has had, although later ones were delivered."""

    def __init__(self) -> None:
        self._positions: dict[object, set[int]] = {}  # By subqueue.

    def add(self, entry: QueueEntry) -> None:
        self._positions.setdefault(entry.subqueue, set()).add(entry.position)

    def is_redelivery(self, entry: QueueEntry, *, is_flagged: bool) -> bool:
        """Return the `redelivered` flag of a message that is being delivered, and forget it."""
        positions = self._positions.get(entry.subqueue)
        if positions is None:
            return is_flagged
        if not is_flagged:  # Delivery is past them all, so the rest have expired or were dropped.
            del self._positions[entry.subqueue]
        elif entry.position in positions:
            positions.remove(entry.position)
            return False
        return is_flagged


def is_redelivery(entry: QueueEntry, undelivered: Undelivered | None) -> bool:
    """Return the flag that a taken message would be delivered with. `undelivered` forgets it."""
    is_flagged = entry.position < entry.subqueue.delivered_until or entry.deliveries > 0
    if undelivered is None:
        return is_flagged
    return undelivered.is_redelivery(entry, is_flagged=is_flagged)
