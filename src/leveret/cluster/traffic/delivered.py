"""How far a leader had delivered when it stopped, so that the next flags only true redeliveries."""

from functools import partial
from typing import Final, final

from leveret.broker.queue import Queue
from leveret.runtime.scheduler import Scheduler, Timer
from leveret.storage.backlog import Backlog

_KEPT_MS: Final = 10_000


def delivered_positions(queue: Queue) -> list[tuple[int, int]]:
    """Return the key of each lane with ready messages, and its first undelivered position.

    Groups are delivered out of order, so a queue that has them gives none.
    """
    lanes = [] if queue.groups is not None else list(queue.backlog.lanes.values())
    return [(lane.key, lane.delivered_until) for lane in lanes if lane.served and lane.ready]


@final
class DeliveredPositions:
    """Keeps what former leaders have reported. Without a report, a whole lane is flagged.

    A report's `key` is the queue's id plus the epoch, as in the frames between nodes.
    """

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._positions: dict[tuple[int, int], int] = {}  # By queue id plus epoch, and lane.

    def note(self, key: int, lane: int, position: int) -> None:
        self._positions[key, lane] = position
        expiry = Timer(self._scheduler, partial(self._forget, key, lane), steady=True)
        expiry.set(self._scheduler.now_ms + _KEPT_MS)

    def apply(self, key: int, backlog: Backlog) -> None:
        """Set the lanes' first undelivered positions. `key` must be of the previous epoch."""
        for lane in backlog.lanes.values():
            position = self._positions.get((key, lane.key))
            if position is not None:
                lane.delivered_until = position

    def _forget(self, key: int, lane: int) -> None:
        self._positions.pop((key, lane), None)
