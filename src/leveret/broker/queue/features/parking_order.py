"""The order of the parking queue: a subqueue for each origin, so that each can be trimmed alone."""

import heapq
from hashlib import blake2b
from typing import Final, final

from mypy_extensions import i64

from leveret.broker.queue.features.order import SubqueueOrder
from leveret.message.message import Message
from leveret.message.properties import Properties
from leveret.message.table import decode_value
from leveret.storage.queue.backlog import Backlog
from leveret.storage.queue.subqueue import Subqueue
from leveret.storage.subqueue_keys import FIRST_PARKING_SUBQUEUE, MAIN_SUBQUEUE

PARKED_QUEUE: Final = "leveret.parked"
PARKED_AT: Final = "x-parked-at"  # Microseconds since the epoch; no two are equal.
PARKED_AT_LEAST_ONCE: Final = "x-parked-at-least-once"  # Such a message is never dropped.

_KEPT_SUBQUEUES: Final = 2 * FIRST_PARKING_SUBQUEUE  # The subqueues of those messages start here.
_NO_LIMIT: Final = 1 << 61
_DISK_MARGIN_BYTES: Final = 384 << 20  # What the journal and one second's letters may take.
_LETTER_BYTES: Final = 512  # About what a letter takes beside its body.
_UNKNOWN: Final = -(1 << 64)
_SLACK: Final = 64


def parked_at(message: Message) -> int:
    value = decode_value(Properties(message.properties).headers().get(PARKED_AT, b"V"))
    return value if isinstance(value, int) else 0


@final
class _Ranking:
    """Subqueues by a rank that rises unannounced. A subqueue whose rank may have fallen is `reset`."""

    def __init__(self) -> None:
        self._believed: dict[int, int] = {}  # By the subqueue's key.
        self._heap: list[tuple[int, int]] = []

    def reset(self, key: int) -> None:
        self.rank(key, _UNKNOWN)

    def include(self, key: int) -> None:
        if key not in self._believed:
            self.reset(key)

    def rank(self, key: int, rank: int) -> bool:
        """True if that is the rank that it was believed to have."""
        if self._believed.get(key) == rank:
            return True
        self._believed[key] = rank
        heapq.heappush(self._heap, (rank, key))
        if len(self._heap) > 2 * len(self._believed) + _SLACK:
            self._heap = sorted([(rank, key) for key, rank in self._believed.items()])
        return False

    def remove(self, key: int) -> None:
        self._believed.pop(key, None)

    def first(self, subqueues: dict[int, Subqueue]) -> Subqueue | None:
        """The ready subqueue that is believed to rank lowest."""
        while self._heap:
            rank, key = self._heap[0]
            if self._believed.get(key) == rank:
                if subqueues[key].ready:
                    return subqueues[key]
                self.remove(key)
            heapq.heappop(self._heap)
        return None


@final
class ParkingOrder(SubqueueOrder):
    """Serves the oldest message of all subqueues, and trims the subqueue that holds most."""

    def __init__(self, backlog: Backlog) -> None:
        self._backlog = backlog
        self._oldest = _Ranking()
        self._largest = _Ranking()
        self._sweep_at = _SLACK
        self._disk_room_bytes: i64 = _NO_LIMIT
        self._bytes_allowed: i64 = _NO_LIMIT
        self.overhead_bytes: i64 = _LETTER_BYTES  # The average of recent letters.
        for subqueue in backlog.subqueues.values():
            if subqueue.is_deliverable:
                self.on_returned(subqueue)

    def subqueue_for(self, message: Message) -> Subqueue:
        self.overhead_bytes += (len(message.properties) - self.overhead_bytes) // 16
        if len(self._backlog.subqueues) > self._sweep_at:
            self._drop_empty_subqueues()
        key = MAIN_SUBQUEUE
        headers = Properties(message.properties).headers()
        origin = headers.get("x-last-death-queue")
        if origin is not None:
            first = _KEPT_SUBQUEUES if PARKED_AT_LEAST_ONCE in headers else FIRST_PARKING_SUBQUEUE
            key = first + int.from_bytes(blake2b(origin, digest_size=7).digest(), "big")
        self._oldest.include(key)
        if key < _KEPT_SUBQUEUES:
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
            if self._largest.rank(
                subqueue.key, -(subqueue.ready_bytes + subqueue.ready * _LETTER_BYTES)
            ):
                return subqueue

    def on_returned(self, subqueue: Subqueue) -> None:
        self._oldest.reset(subqueue.key)
        if subqueue.key < _KEPT_SUBQUEUES:
            self._largest.reset(subqueue.key)

    def can_trim(self) -> bool:
        return self._largest.first(self._backlog.subqueues) is not None

    def size(self) -> i64:
        """About what the ready messages take, with their headers."""
        return self._backlog.ready_bytes + self._backlog.ready * self.overhead_bytes

    def bytes_allowed(self) -> i64:
        """The size that the queue may reach without bringing on the disk alarm.

        If something else fills the disk, the queue stops growing but does not shrink.
        """
        room_bytes: i64 = self._backlog.resources.segment_files._space.headroom_bytes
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
        self._sweep_at = 2 * len(self._backlog.subqueues) + _SLACK
