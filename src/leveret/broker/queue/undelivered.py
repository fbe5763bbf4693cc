"""Messages that were sent to another node, and came back before any client had them."""

from typing import final

from mypy_extensions import i64

from leveret.storage.entry import QueueEntry, SubqueueBase


@final
class Undelivered:
    """Remembers which ready messages no client has had, although later ones were delivered."""

    def __init__(self) -> None:
        self._positions: dict[SubqueueBase, set[int]] = {}

    def add(self, entry: QueueEntry) -> None:
        self._positions.setdefault(entry.subqueue, set()).add(entry.position)

    def is_redelivery(self, subqueue: SubqueueBase, position: i64, is_flagged: bool) -> bool:
        """Return the `redelivered` flag of a message that is being delivered, and forget it."""
        positions = self._positions.get(subqueue)
        if positions is None:
            return is_flagged
        if not is_flagged:  # The subqueue has moved on, so the rest have expired or were dropped.
            del self._positions[subqueue]
        elif position in positions:
            positions.remove(position)
            return False
        return is_flagged
