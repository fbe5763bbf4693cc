"""The keys and values of the catalog's rows for streams. Field names are stored."""

from typing import Final

import msgspec

STREAM_PREFIX: Final = "stream/"
STREAM_SEGMENT_PREFIX: Final = "stream_segment/"
TRACKING_PREFIX: Final = "stream_tracking/"

MarkRow = tuple[int, int]  # A publishing id, and the offset of the chunk that has it.
# A chunk's first offset, timestamp and position, and the marks that it replaced.
UncommittedRow = tuple[int, int, int, dict[bytes, MarkRow | None]]


class StreamRow(msgspec.Struct):
    """A stream's log as of its last checkpoint. `LogState` explains the fields."""

    log_id: int
    journal_offset: int  # The log's rows include its operations before this offset of the journal.
    start_offset: int
    end_offset: int
    committed_offset: int
    committed_chunk_offset: int
    committed_ms: int
    uncommitted: list[UncommittedRow]
    replica_state: bytes


class StreamSegmentRow(msgspec.Struct):
    """A stream's segment as of its last checkpoint. `StreamSegment` explains the fields."""

    log_id: int
    file_id: int
    first_offset: int
    end_offset: int
    first_ms: int
    last_ms: int
    length: int
    index_length: int
    indexed_position: int
    is_sealed: bool
    bodies: dict[int, tuple[int, int]]  # By offset: the id and size of a body file.


class TrackingRow(msgspec.Struct):
    """A stream's stored offsets and publishers' marks, by name."""

    log_id: int
    offsets: dict[bytes, int]
    publishers: dict[bytes, MarkRow]


class TrackingChange(msgspec.Struct, array_like=True):
    """A stored offset that is set or deleted, or a publisher that is forgotten."""

    is_publisher: bool
    name: bytes
    offset: int | None


class TrackingSnapshot(msgspec.Struct):
    """What a follower needs from its leader besides the chunks."""

    start_offset: int
    offsets: dict[bytes, int]
    publishers: dict[bytes, list[MarkRow]]  # From the newest back to the last committed.


def stream_row_key(log_id: int) -> str:
    return f"{STREAM_PREFIX}{log_id:x}"


def stream_segment_row_key(log_id: int, file_id: int) -> str:
    return f"{STREAM_SEGMENT_PREFIX}{log_id:x}/{file_id:x}"


def tracking_row_key(log_id: int) -> str:
    return f"{TRACKING_PREFIX}{log_id:x}"


encode: Final = msgspec.msgpack.encode
decode_stream: Final = msgspec.msgpack.Decoder(StreamRow).decode
decode_stream_segment: Final = msgspec.msgpack.Decoder(StreamSegmentRow).decode
decode_tracking: Final = msgspec.msgpack.Decoder(TrackingRow).decode
decode_change: Final = msgspec.msgpack.Decoder(TrackingChange).decode
decode_snapshot: Final = msgspec.msgpack.Decoder(TrackingSnapshot).decode
