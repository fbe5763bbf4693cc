"""What the journal says about positions. Replay forgets it for those that no row names."""

import struct
from bisect import bisect_right
from collections import defaultdict
from dataclasses import dataclass, field
from functools import cached_property

from leveret.storage import log
from leveret.storage.bodies import Bodies
from leveret.storage.record import message_length, read_message, read_sized

Label = tuple[int, int]  # Queue id and lane.

_PLACE = struct.Struct(">xqqqq")


@dataclass
class LaneHistory:
    sizes: dict[int, int] = field(default_factory=dict)  # Of what it enqueues, by position.
    deliveries: dict[int, int] = field(default_factory=dict)
    settles: list[tuple[int, int]] = field(default_factory=list)

    def is_settled(self, position: int) -> bool:
        """Only once the whole journal has been read."""
        return bisect_right(self._edges, position) % 2 == 1

    @cached_property
    def _edges(self) -> list[int]:
        """Where settled stretches start and end, by turns."""
        edges: list[int] = []
        for first, end in sorted(self.settles):
            if edges and first <= edges[-1]:
                edges[-1] = max(edges[-1], end)
            else:
                edges += [first, end]
        return edges


class History:
    def __init__(self, bodies: Bodies) -> None:
        self._bodies = bodies
        self.lanes: defaultdict[Label, LaneHistory] = defaultdict(LaneHistory)
        self.dropped: set[int] = set()

    def read(self, batch: bytes) -> None:
        """Only a batch that replay has accepted."""
        at = size = 0
        while at < len(batch):
            operation = batch[at]
            if operation == log.MESSAGE:
                message = read_message(batch, at + 1, self._bodies)
                size = message.size()
                at += 1 + message_length(message)
            elif operation in (log.DEFINE, log.UNDEFINE):
                at += 5 + len(read_sized(batch, at + 1))
                if operation == log.DEFINE:
                    at += 4 + len(read_sized(batch, at))
            elif operation == log.DROP:
                self.dropped.add(int.from_bytes(batch[at + 1 : at + 9]))
                at += 9
            else:
                at = self._read_on_lane(batch, at, size)

    def _read_on_lane(self, batch: bytes, at: int, size: int) -> int:
        operation = batch[at]
        queue_id, _, key, position = _PLACE.unpack_from(batch, at)
        lane = self.lanes[queue_id, key]
        at += log.LANE_ENTRY_BYTES
        if operation == log.ENQUEUE:
            lane.sizes[position] = size
            return at + 12
        if operation == log.SETTLE:
            lane.settles.append((position, position + int.from_bytes(batch[at : at + 8])))
            return at + 16
        lane.deliveries[position] = int.from_bytes(batch[at : at + 4])
        return at + 4
