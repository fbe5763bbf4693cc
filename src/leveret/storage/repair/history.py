"""What the journal says about positions. Replay forgets it for those that no row names."""

import struct
from bisect import bisect_right
from collections import defaultdict
from dataclasses import dataclass, field
from functools import cached_property

from leveret.storage.bodies import BodyFiles
from leveret.storage.journal import writer
from leveret.storage.message_codec import message_length, read_message, read_sized

Label = tuple[int, int]  # Queue id and subqueue.

_PLACE = struct.Struct(">xqqqq")


@dataclass
class SubqueueHistory:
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
    def __init__(self, bodies: BodyFiles) -> None:
        self._bodies = bodies
        self.subqueues: defaultdict[Label, SubqueueHistory] = defaultdict(SubqueueHistory)
        self.dropped: set[int] = set()

    def read(self, batch: bytes) -> None:
        """Only a batch that replay has accepted."""
        at = size = 0
        while at < len(batch):
            operation = batch[at]
            if operation == writer.MESSAGE:
                message = read_message(batch, at + 1, self._bodies)
                size = message.size()
                at += 1 + message_length(message)
            elif operation in (writer.DEFINE, writer.UNDEFINE):
                at += 5 + len(read_sized(batch, at + 1))
                if operation == writer.DEFINE:
                    at += 4 + len(read_sized(batch, at))
            elif operation == writer.DROP:
                self.dropped.add(int.from_bytes(batch[at + 1 : at + 9]))
                at += 9
            else:
                at = self._read_on_subqueue(batch, at, size)

    def _read_on_subqueue(self, batch: bytes, at: int, size: int) -> int:
        operation = batch[at]
        queue_id, _, key, position = _PLACE.unpack_from(batch, at)
        subqueue = self.subqueues[queue_id, key]
        at += writer.SUBQUEUE_ENTRY_BYTES
        if operation == writer.ENQUEUE:
            subqueue.sizes[position] = size
            return at + 12
        if operation == writer.SETTLE:
            subqueue.settles.append((position, position + int.from_bytes(batch[at : at + 8])))
            return at + 16
        subqueue.deliveries[position] = int.from_bytes(batch[at : at + 4])
        return at + 4
