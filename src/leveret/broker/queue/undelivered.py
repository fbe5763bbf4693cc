"""Messages that were sent to another node, and came back before any client had them."""

from typing import final

from leveret.storage.entry import QueueEntry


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
