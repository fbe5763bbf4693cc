"""The order of the parking queue: a lane for each origin, so that each can be trimmed alone."""

import heapq
from hashlib import blake2b
from typing import Final, final

from mypy_extensions import i64

from leveret.broker.features.order import LaneOrder
from leveret.message.message import Message
from leveret.message.properties import Properties
from leveret.message.table import decode_value
from leveret.storage.backlog import Backlog
from leveret.storage.lane import Lane
from leveret.storage.lane_keys import MAIN_LANE, ORIGIN_LANES

PARKED_QUEUE: Final = "leveret.parked"
PARKED_AT: Final = "x-parked-at"  # Microseconds since the epoch; no two are equal.
PARKED_AT_LEAST_ONCE: Final = "x-parked-at-least-once"  # Such a message is never dropped.

_KEPT_LANES: Final = 2 * ORIGIN_LANES  # The lanes of those messages start here.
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
    """Lanes by a rank that rises unannounced. A lane whose rank may have fallen is `reset`."""

    def __init__(self) -> None:
        self._believed: dict[int, int] = {}  # By the lane's key.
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

    def first(self, lanes: dict[int, Lane]) -> Lane | None:
        """The ready lane that is believed to rank lowest."""
        while self._heap:
            rank, key = self._heap[0]
            if self._believed.get(key) == rank:
                if lanes[key].ready:
                    return lanes[key]
                self.remove(key)
            heapq.heappop(self._heap)
        return None


@final
class Origins(LaneOrder):
    """Serves the oldest message of all lanes, and trims the lane that holds most."""

    def __init__(self, backlog: Backlog) -> None:
        self._backlog = backlog
        self._oldest = _Ranking()
        self._largest = _Ranking()
        self._sweep_at = _SLACK
        self._disk_room_bytes: i64 = _NO_LIMIT
        self._bytes_allowed: i64 = _NO_LIMIT
        self.overhead_bytes: i64 = _LETTER_BYTES  # The average of recent letters.
        for lane in backlog.lanes.values():
            if lane.served:
                self.note_return(lane)

    def lane_for(self, message: Message) -> Lane:
        self.overhead_bytes += (len(message.properties) - self.overhead_bytes) // 16
        if len(self._backlog.lanes) > self._sweep_at:
            self._drop_empty_lanes()
        key = MAIN_LANE
        headers = Properties(message.properties).headers()
        origin = headers.get("x-last-death-queue")
        if origin is not None:
            first = _KEPT_LANES if PARKED_AT_LEAST_ONCE in headers else ORIGIN_LANES
            key = first + int.from_bytes(blake2b(origin, digest_size=7).digest(), "big")
        self._oldest.include(key)
        if key < _KEPT_LANES:
            self._largest.reset(key)
        return self._backlog.lane(key)

    def next_lane(self) -> Lane:
        while True:
            lane = self._oldest.first(self._backlog.lanes)
            assert lane is not None
            head = lane.peek()
            if head is None or head.message is None:
                return lane  # It is being read.
            if self._oldest.rank(lane.key, parked_at(head.message)):
                return lane

    def lane_to_trim(self) -> Lane:
        while True:
            lane = self._largest.first(self._backlog.lanes)
            assert lane is not None
            if self._largest.rank(lane.key, -(lane.ready_bytes + lane.ready * _LETTER_BYTES)):
                return lane

    def note_return(self, lane: Lane) -> None:
        self._oldest.reset(lane.key)
        if lane.key < _KEPT_LANES:
            self._largest.reset(lane.key)

    def can_trim(self) -> bool:
        return self._largest.first(self._backlog.lanes) is not None

    def size(self) -> i64:
        """About what the ready messages take, with their headers."""
        return self._backlog.ready_bytes + self._backlog.ready * self.overhead_bytes

    def bytes_allowed(self) -> i64:
        """The size that the queue may reach without bringing on the disk alarm.

        If something else fills the disk, the queue stops growing but does not shrink.
        """
        room_bytes: i64 = self._backlog.store.space.room_bytes
        if room_bytes != self._disk_room_bytes:
            size, self._disk_room_bytes = self.size(), room_bytes
            total = size + max(room_bytes, i64(0))
            margin = min(total // 2, i64(_DISK_MARGIN_BYTES))
            self._bytes_allowed = max(min(size, self._bytes_allowed), total - margin)
        return self._bytes_allowed

    def _drop_empty_lanes(self) -> None:
        for lane in list(self._backlog.lanes.values()):
            if lane.key >= ORIGIN_LANES and self._backlog.can_drop(lane):
                self._oldest.remove(lane.key)
                self._largest.remove(lane.key)
                self._backlog.drop_lane(lane)
        self._sweep_at = 2 * len(self._backlog.lanes) + _SLACK
