"""The keys and values of the catalog's rows.

Field names are stored, so none may change. The format calls a subqueue a "lane".
"""

from typing import Final

import msgspec

STATE_KEY: Final = "state"
DEFINITION_PREFIX: Final = "definition/"
SUBQUEUE_PREFIX: Final = "lane/"
SEGMENT_PREFIX: Final = "segment/"


class StateRow(msgspec.Struct):
    """The one row about the directory as a whole."""

    salt: int  # Opens every batch of the journal.
    journal_start: int  # Recovery replays from this offset.
    stopped_cleanly: bool


class SubqueueRow(msgspec.Struct):
    """A subqueue as of its last checkpoint."""

    queue_id: int
    subqueue: int = msgspec.field(name="lane")
    index: int  # This row and its segments' rows include the queue's log up to this index.
    next_position: int
    delivered_until: int
    durable_bytes: int
    arrivals: bytes = b""  # See `queue/arrivals.py`.


class SegmentRow(msgspec.Struct):
    """A segment as of its last checkpoint. `Segment` explains the fields."""

    queue_id: int
    subqueue: int = msgspec.field(name="lane")
    first: int
    span: int
    file_id: int
    length: int  # How much of the file is synced.
    records: int
    inline_bytes: int
    live_inline_bytes: int
    earliest_deadline_ms: int
    live: bytes  # One bit per position, the first in the highest place.
    extents: list[int]
    deliveries: dict[int, int]  # By slot, where the record's own count is out of date.
    bodies: dict[int, tuple[int, int]]  # By slot: the id and size of a body file.


def subqueue_row_key(queue_id: int, subqueue: int) -> str:
    return f"{SUBQUEUE_PREFIX}{queue_id:x}/{subqueue:x}"


def segment_row_key(queue_id: int, subqueue: int, first: int) -> str:
    return f"{SEGMENT_PREFIX}{queue_id:x}/{subqueue:x}/{first:016x}"


def encode(row: StateRow | SubqueueRow | SegmentRow) -> bytes:
    return msgspec.msgpack.encode(row)


decode_state: Final = msgspec.msgpack.Decoder(StateRow).decode
decode_subqueue: Final = msgspec.msgpack.Decoder(SubqueueRow).decode
decode_segment: Final = msgspec.msgpack.Decoder(SegmentRow).decode
