"""The order of the parking queue, which has a subqueue for each queue that has parked messages.

So a flood from one queue pushes out only that queue's messages.
"""

import heapq
from hashlib import blake2b
from typing import Final, final

from mypy_extensions import i64

from leveret.broker.queue.features.length_limit import NO_LIMIT
from leveret.broker.queue.local.order import SubqueueOrder
from leveret.broker.queue.parking import PARKED_AT_LEAST_ONCE, parked_at
from leveret.message.message import Message
from leveret.message.properties import Properties
from leveret.storage.disk_space import DiskSpace
from leveret.storage.queue.backlog import Backlog
from leveret.storage.queue.subqueue import Subqueue
from leveret.storage.subqueue_keys import FIRST_PARKING_SUBQUEUE, MAIN_SUBQUEUE

# The subqueues of at-least-once messages, which are never dropped, start at this key.
_FIRST_AT_LEAST_ONCE_KEY: Final = 2 * FIRST_PARKING_SUBQUEUE
_DISK_MARGIN_BYTES: Final = 384 << 20  # For the journal, and one second's dead letters.
_OVERHEAD_BYTES: Final = 512  # About what a dead letter takes beside its body.
_UNKNOWN: Final = -(1 << 64)
_STALE_ITEMS_MAX: Final = 64


@final
class _Ranking:
    """A heap of subqueues by a rank that is checked only when a subqueue comes first.

    So a rank may rise without notice, but a subqueue whose rank may have fallen must be `reset`.
    """

    def __init__(self) -> None:
        self._ranks: dict[int, int] = {}  # By the subqueue's key.
        self._heap: list[tuple[int, int]] = []

    def reset(self, key: int) -> None:
        self.rank(key, _UNKNOWN)

    def include(self, key: int) -> None:
        if key not in self._ranks:
            self.reset(key)

    def rank(self, key: int, rank: int) -> bool:
        """Record a subqueue's rank, and return whether it was unchanged."""
        if self._ranks.get(key) == rank:
            return True
        self._ranks[key] = rank
        heapq.heappush(self._heap, (rank, key))
        if len(self._heap) > 2 * len(self._ranks) + _STALE_ITEMS_MAX:
            self._heap = sorted([(rank, key) for key, rank in self._ranks.items()])
        return False

    def remove(self, key: int) -> None:
        self._ranks.pop(key, None)

    def first(self, subqueues: dict[int, Subqueue]) -> Subqueue | None:
        """Return the subqueue with a ready message whose recorded rank is lowest."""
        while self._heap:
            rank, key = self._heap[0]
            if self._ranks.get(key) == rank:
                if subqueues[key].ready:
                    return subqueues[key]
                self.remove(key)
            heapq.heappop(self._heap)
        return None


@final
class ParkingOrder(SubqueueOrder):
    """Serves the oldest message of all subqueues, and trims the subqueue that holds most."""

    def __init__(self, backlog: Backlog, space: DiskSpace) -> None:
        self._space = space
        self._backlog = backlog
        self._oldest = _Ranking()
        self._largest = _Ranking()
        self._sweep_at = _STALE_ITEMS_MAX
        self._disk_room_bytes: i64 = NO_LIMIT
        self._bytes_allowed: i64 = NO_LIMIT
        self._overhead_bytes: i64 = _OVERHEAD_BYTES  # The average of recent messages.
        for subqueue in backlog.subqueues.values():
            if subqueue.is_deliverable:
                self.on_returned(subqueue.key)

    def subqueue_for(self, message: Message) -> Subqueue:
        self._overhead_bytes += (message.property_bytes() - self._overhead_bytes) // 16
        if len(self._backlog.subqueues) > self._sweep_at:
            self._drop_empty_subqueues()
        key = MAIN_SUBQUEUE
        headers = Properties(message.properties).headers()
        origin = headers.get("x-last-death-queue")
        if origin is not None:
            is_at_least_once = PARKED_AT_LEAST_ONCE in headers
            first = _FIRST_AT_LEAST_ONCE_KEY if is_at_least_once else FIRST_PARKING_SUBQUEUE
            key = first + int.from_bytes(blake2b(origin, digest_size=7).digest(), "big")
        self._oldest.include(key)
        if key < _FIRST_AT_LEAST_ONCE_KEY:
            self._largest.reset(key)
        return self._backlog.subqueue(key)

    def next_subqueue(self) -> Subqueue:
        while True:
            subqueue = self._oldest.first(self._backlog.subqueues)
            assert subqueue is not None
            head = subqueue.peek()
            if head is None or head.message is None:
                return subqueue  # It is being read.
            if self._oldest.rank(subqueue.key, parked_at(head.message)):
                return subqueue

    def subqueue_to_trim(self) -> Subqueue:
        while True:
            subqueue = self._largest.first(self._backlog.subqueues)
            assert subqueue is not None
            size = subqueue.ready_bytes + subqueue.ready * _OVERHEAD_BYTES
            if self._largest.rank(subqueue.key, -size):
                return subqueue

    def on_returned(self, key: i64) -> None:
        self._oldest.reset(key)
        if key < _FIRST_AT_LEAST_ONCE_KEY:
            self._largest.reset(key)

    def can_trim(self) -> bool:
        return self._largest.first(self._backlog.subqueues) is not None

    def size(self) -> i64:
        """Return about how many bytes the ready messages take, with their headers."""
        return self._backlog.ready_bytes + self._backlog.ready * self._overhead_bytes

    def bytes_allowed(self) -> i64:
        """Return the size that the queue may reach without bringing on the disk alarm.

        If something else fills the disk, the queue stops growing but does not shrink.
        """
        room_bytes: i64 = self._space.headroom_bytes
        if room_bytes != self._disk_room_bytes:
            size, self._disk_room_bytes = self.size(), room_bytes
            total = size + max(room_bytes, i64(0))
            margin = min(total // 2, i64(_DISK_MARGIN_BYTES))
            self._bytes_allowed = max(min(size, self._bytes_allowed), total - margin)
        return self._bytes_allowed

    def _drop_empty_subqueues(self) -> None:
        for subqueue in list(self._backlog.subqueues.values()):
            if subqueue.key >= FIRST_PARKING_SUBQUEUE and self._backlog.can_drop(subqueue):
                self._oldest.remove(subqueue.key)
                self._largest.remove(subqueue.key)
                self._backlog.drop_subqueue(subqueue)
        self._sweep_at = 2 * len(self._backlog.subqueues) + _STALE_ITEMS_MAX
