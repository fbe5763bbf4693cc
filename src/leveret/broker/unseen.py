"""Messages that were sent to another node, and came back before any client had them."""

from typing import final

from mypy_extensions import i64

from leveret.storage.entry import Entry
from leveret.storage.lane import Lane


@final
class Unseen:
    """Remembers which ready messages no client has had, although later ones were delivered."""

    def __init__(self) -> None:
        self._positions: dict[Lane, set[int]] = {}

    def add(self, entry: Entry) -> None:
        self._positions.setdefault(entry.lane, set()).add(entry.position)

    def is_redelivery(self, lane: Lane, position: i64, is_flagged: bool) -> bool:
        """Return the `redelivered` flag of a message that is being delivered, and forget it."""
        positions = self._positions.get(lane)
        if positions is None:
            return is_flagged
        if not is_flagged:  # The lane has moved on, so the rest have expired or were dropped.
            del self._positions[lane]
        elif position in positions:
            positions.remove(position)
            return False
        return is_flagged
