from __future__ import annotations

from typing import TYPE_CHECKING, Final, final

from mypy_extensions import i16, i32, i64, mypyc_attr, u8

from leveret.message.message import Message

if TYPE_CHECKING:
    from leveret.storage.queue.subqueue import Subqueue

READY: Final = 0
TAKEN: Final = 1  # Delivered and not yet acknowledged, or on its way to a dead-letter exchange.
SETTLED: Final = 2


@final
@mypyc_attr(acyclic=True)  # Its subqueue lets go of it, when it is settled or the queue is dropped.
class QueueEntry:
    """A message's place in one queue. A ready message that rests on disk has no such object."""

    __slots__ = (
        "deadline_ms",
        "deliveries",
        "durable",
        "generation",
        "memory_bytes",
        "message",
        "position",
        "size",
        "state",
        "subqueue",
    )

    def __init__(self, subqueue: Subqueue, position: i64, size: i64, deadline_ms: i64) -> None:
        self.subqueue = subqueue
        self.position = position
        self.deadline_ms = deadline_ms
        self.message: Message | None = None  # A taken entry lets go of it once it is on disk.
        self.size = i32(size)  # Of the body.
        self.memory_bytes: i32 = 0  # What it counts for in the memory budget.
        self.deliveries: i32 = 0  # Counted only by queues that need to know.
        self.state: u8 = READY
        self.durable = False
        self.generation: i16 = subqueue.generation

    def is_stale(self) -> bool:
        """Its queue has had another leader since it was taken, and has the message back."""
        return self.generation != self.subqueue.generation

    def __lt__(self, other: QueueEntry) -> bool:
        """Whether it is due first."""
        if self.deadline_ms == other.deadline_ms:
            return self.position < other.position
        return self.deadline_ms < other.deadline_ms


def index_of(entries: list[QueueEntry], position: i64, low: i64) -> i64:
    """The first index from `low` at which `entries`, in order of position, reach `position`."""
    high: i64 = len(entries)
    while low < high:
        middle = (low + high) >> 1
        if entries[middle].position < position:
            low = middle + 1
        else:
            high = middle
    return low


def position_of(entry: QueueEntry) -> int:
    return entry.position
