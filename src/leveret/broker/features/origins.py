"""The order of the parking queue: a lane for each origin, so that each can be trimmed alone."""

from hashlib import blake2b
from typing import Final, final

from mypy_extensions import i64

from leveret.broker.features.order import MAIN_LANE, OUTBOX_LANE, LaneOrder
from leveret.message.message import Message
from leveret.message.properties import Properties
from leveret.message.table import decode_value
from leveret.storage.backlog import Backlog
from leveret.storage.lane import Lane

PARKED_QUEUE: Final = "leveret.parked"
PARKED_AT: Final = "x-parked-at"  # Microseconds since the epoch; no two are equal.

_FIRST_ORIGIN_LANE: Final = 1 << 56


def parked_at(message: Message) -> int:
    value = decode_value(Properties(message.properties).headers().get(PARKED_AT, b"V"))
    return value if isinstance(value, int) else 0


@final
class Origins(LaneOrder):
    """Serves the oldest message of all lanes, and trims the lane that holds most."""

    def __init__(self, backlog: Backlog) -> None:
        self._backlog = backlog
        # A lane's head was parked no earlier than this, so most lanes need not be read.
        self._head_after: dict[Lane, int] = {}
        self.overhead_bytes: i64 = 512  # What a letter takes beside its body, on average.

    def lane_for(self, message: Message) -> Lane:
        self.overhead_bytes += (len(message.properties) - self.overhead_bytes) // 16
        origin = Properties(message.properties).headers().get("x-last-death-queue")
        if origin is None:
            return self._backlog.lane(MAIN_LANE)
        digest = int.from_bytes(blake2b(origin, digest_size=7).digest(), "big")
        return self._backlog.lane(_FIRST_ORIGIN_LANE + digest)

    def next_lane(self) -> Lane:
        lanes = self._ready_lanes()
        for lane in lanes:
            if lane not in self._head_after and not self._read_head(lane):
                return lane
        while True:
            lane = min(lanes, key=self._head_after.__getitem__)
            believed = self._head_after[lane]
            if not self._read_head(lane) or self._head_after[lane] == believed:
                return lane

    def lane_to_trim(self) -> Lane:
        return max(self._ready_lanes(), key=self._footprint)

    def note_return(self, lane: Lane) -> None:
        self._head_after.pop(lane, None)

    def _footprint(self, lane: Lane) -> int:
        return lane.ready_bytes + lane.ready * self.overhead_bytes

    def _read_head(self, lane: Lane) -> bool:
        entry = lane.peek()
        if entry is None or entry.message is None:
            return False
        self._head_after[lane] = parked_at(entry.message)
        return True

    def _ready_lanes(self) -> list[Lane]:
        ready: list[Lane] = []
        for lane in list(self._backlog.lanes.values()):
            if lane.ready and lane.key != OUTBOX_LANE:
                ready.append(lane)
            elif lane.key >= _FIRST_ORIGIN_LANE and lane.is_empty():
                self._head_after.pop(lane, None)
                self._backlog.drop_lane(lane)
        return ready
