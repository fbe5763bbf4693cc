"""Messages that were sent to another node, and came back before any client had them."""

from typing import final

from mypy_extensions import i64

from leveret.storage.entry import Entry
from leveret.storage.lane import Lane


@final
class Unseen:
    """The ready messages that are no redeliveries, although later ones have been delivered."""

    def __init__(self) -> None:
        self._positions: dict[Lane, set[int]] = {}

    def add(self, entry: Entry) -> None:
        self._positions.setdefault(entry.lane, set()).add(entry.position)

    def is_redelivery(self, lane: Lane, position: i64, seems_one: bool) -> bool:
        """Return the true flag of a message that is being delivered, and forget the message."""
        positions = self._positions.get(lane)
        if positions is None:
            return seems_one
        if not seems_one:  # The lane has moved on, so the rest have expired or were dropped.
            del self._positions[lane]
        elif position in positions:
            positions.remove(position)
            return False
        return seems_one
