"""How far a leader had delivered when it stopped, so that the next flags only true redeliveries."""

from functools import partial
from typing import Final, final

from leveret.broker.queue.queue import Queue
from leveret.runtime.scheduler import Scheduler, Timer
from leveret.storage.queue.backlog import Backlog

_KEPT_MS: Final = 10_000


def delivered_positions(queue: Queue) -> list[tuple[int, int]]:
    """Return the key of each subqueue with ready messages, and its first undelivered position.

    Groups are delivered out of order, so a queue that has them gives none.
    """
    subqueues = [] if queue.groups is not None else list(queue.backlog.subqueues.values())
    return [
        (subqueue.key, subqueue.delivered_until)
        for subqueue in subqueues
        if subqueue.is_deliverable and subqueue.ready
    ]


@final
class DeliveredPositions:
    """Keeps what former leaders have reported. Without a report, a whole subqueue is flagged.

    A report's `key` is the queue's id plus the epoch, as in the frames between nodes.
    """

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._positions: dict[tuple[int, int], int] = {}  # By queue id plus epoch, and subqueue.

    def note(self, key: int, subqueue: int, position: int) -> None:
        self._positions[key, subqueue] = position
        expiry = Timer(self._scheduler, partial(self._forget, key, subqueue), steady=True)
        expiry.set(self._scheduler.now_ms + _KEPT_MS)

    def apply(self, key: int, backlog: Backlog) -> None:
        """Set the subqueues' first undelivered positions. `key` must be of the previous epoch."""
        for subqueue in backlog.subqueues.values():
            position = self._positions.get((key, subqueue.key))
            if position is not None:
                subqueue.delivered_until = position

    def _forget(self, key: int, subqueue: int) -> None:
        self._positions.pop((key, subqueue), None)
