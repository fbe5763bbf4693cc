"""Tells a new leader how far the old one had delivered, so that it flags only true redeliveries."""

from functools import partial
from typing import Final, final

from leveret.broker.queue.feature import Selector
from leveret.broker.queue.features.filtering import Filtering
from leveret.broker.queue.local.local_queue import feature_of
from leveret.broker.queue.queue import Queue
from leveret.broker.queue.redelivery import flag_only_before
from leveret.runtime.scheduler import Scheduler, Timer
from leveret.storage.queue.backlog import Backlog

_KEPT_MS: Final = 10_000


def delivered_positions(queue: Queue) -> list[tuple[int, int]]:
    """Return the key of each subqueue with ready messages, and its first undelivered position.

    Groups, tenants and filters deliver out of order, so a queue that has them gives none.
    """
    is_out_of_order = feature_of(queue, Selector) or feature_of(queue, Filtering)
    subqueues = [] if is_out_of_order else list(queue.backlog.subqueues.values())
    return [
        (subqueue.key, subqueue.delivered_until)
        for subqueue in subqueues
        if subqueue.is_deliverable and subqueue.ready
    ]


@final
class DeliveredPositions:
    """Keeps former leaders' reports. Without one, a whole subqueue is flagged as redelivered.

    A `queue_key` is the queue's id plus the reporting leader's epoch.
    """

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._positions: dict[tuple[int, int], int] = {}  # By queue key and subqueue key.

    def record(self, queue_key: int, subqueue_key: int, position: int) -> None:
        self._positions[queue_key, subqueue_key] = position
        expiry = Timer(self._scheduler, partial(self._forget, queue_key, subqueue_key), steady=True)
        expiry.set(self._scheduler.now_ms + _KEPT_MS)

    def apply(self, queue_key: int, backlog: Backlog) -> None:
        """Set each subqueue's first undelivered position from the previous epoch's report."""
        for subqueue in backlog.subqueues.values():
            position = self._positions.get((queue_key, subqueue.key))
            if position is not None:
                flag_only_before(subqueue, position)

    def _forget(self, queue_key: int, subqueue_key: int) -> None:
        self._positions.pop((queue_key, subqueue_key), None)
