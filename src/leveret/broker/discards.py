"""Every message that the broker discards is counted by cause."""

from typing import Final, final

# Beside these, the reasons for dead-lettering are causes, in a queue that has no exchange for it.
UNROUTABLE: Final = "unroutable"  # Not mandatory, or it would have been returned.
REFUSED: Final = "refused"  # By a full queue.
PURGED: Final = "purged"
QUEUE_DELETED: Final = "queue_deleted"  # Or the delayed exchange in which it waited.
NODE_DOWN: Final = "node_down"  # The home of its queue was out of reach.
DUPLICATE: Final = "duplicate"
CANCELLED: Final = "cancelled"  # While it waited to be due.
NOT_PARKED: Final = "not_parked"  # Had nowhere to go, and its queue has `x-park: false`.


@final
class Discards:
    def __init__(self, parent: "Discards | None") -> None:
        self._parent = parent
        self.by_cause: dict[str, int] = {}

    def count(self, cause: str, messages: int = 1) -> None:
        if messages:
            self.by_cause[cause] = self.by_cause.get(cause, 0) + messages
            if self._parent is not None:
                self._parent.count(cause, messages)
