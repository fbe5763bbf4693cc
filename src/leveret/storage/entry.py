from __future__ import annotations

from typing import TYPE_CHECKING, Final, final

from mypy_extensions import i16, i32, i64, mypyc_attr, u8

from leveret.message.message import Message

if TYPE_CHECKING:
    from leveret.storage.lane import Lane

READY: Final = 0
TAKEN: Final = 1  # Delivered and not yet acknowledged, or on its way to a dead-letter exchange.
SETTLED: Final = 2


@final
@mypyc_attr(acyclic=True)  # Its lane lets go of it, when it is settled or the queue is dropped.
class Entry:
    """A message's place in one queue. A ready message that rests on disk has no such object."""

    __slots__ = (
        "deadline_ms",
        "deliveries",
        "durable",
        "era",
        "lane",
        "message",
        "position",
        "size",
        "state",
        "weight",
    )

    def __init__(self, lane: Lane, position: i64, size: i64, deadline_ms: i64) -> None:
        self.lane = lane
        self.position = position
        self.deadline_ms = deadline_ms
        self.message: Message | None = None  # A taken entry lets go of it once it is on disk.
        self.size = i32(size)  # Of the body.
        self.weight: i32 = 0  # What it counts for in the memory budget.
        self.deliveries: i32 = 0  # Counted only by queues that need to know.
        self.state: u8 = READY
        self.durable = False
        self.era: i16 = lane.era

    def is_stale(self) -> bool:
        """Its queue has had another leader since it was taken, and has the message back."""
        return self.era != self.lane.era

    def __lt__(self, other: Entry) -> bool:
        """Whether it is due first."""
        if self.deadline_ms == other.deadline_ms:
            return self.position < other.position
        return self.deadline_ms < other.deadline_ms


def index_of(entries: list[Entry], position: i64, low: i64) -> i64:
    """The first index from `low` at which `entries`, in order of position, reach `position`."""
    high: i64 = len(entries)
    while low < high:
        middle = (low + high) >> 1
        if entries[middle].position < position:
            low = middle + 1
        else:
            high = middle
    return low


def position_of(entry: Entry) -> int:
    return entry.position
