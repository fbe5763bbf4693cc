"""The operation by which a leader keeps a follower's copy of a history equal to its own.

It says from which offset on the follower's chunks are not the leader's, and may bring the next one.
Applying it twice is harmless, so log entries and a catch-up use the same operation.
"""

import struct
from bisect import bisect_left
from typing import Final

from mypy_extensions import i64

from leveret.storage.stream.chunk import Chunk
from leveret.storage.stream.log import StreamLog
from leveret.storage.stream.segment import StreamSegment
from leveret.storage.stream.state import LogState

# The kept, start and committed offsets, whether the chunk begins a segment, the id of its body
# file, and its length.
_FIELDS: Final = struct.Struct(">qqq?qI")


def encode_operation(log: LogState, kept_offset: i64, chunk: Chunk | None) -> bytes:
    begins_segment, file_id, stored = False, 0, b""
    if chunk is not None:
        number = bisect_left(log.segments, chunk.first_offset, key=_first_offset)
        if number < len(log.segments):
            begins_segment = log.segments[number].first_offset == chunk.first_offset
        file_id, stored = 0 if chunk.file is None else int(chunk.file.id), chunk.stored()
    offsets = kept_offset, log.start_offset, log.committed_offset
    return _FIELDS.pack(*offsets, begins_segment, file_id, len(stored)) + stored


def apply_operation(log: StreamLog, data: bytes, at: i64, files: dict[int, int]) -> i64:
    """Apply the operation at `at` to a follower's copy, and return where it ends.

    `files` maps the leader's id of each body file to this node's.
    """
    kept, start, committed, begins_segment, file_id, length = _FIELDS.unpack_from(data, at)
    at += _FIELDS.size
    if kept < log.committed_offset:  # Only after a forced promotion, or a restored disk.
        log.reset(kept)
    log.cut(kept)
    if start > log.end_offset:
        log.reset(start)
    if length:
        if begins_segment and log.segments:  # So that retention frees the same space everywhere.
            log.segments[-1].is_sealed = True
        file = log.resources.bodies.files[files[file_id]] if file_id else None
        log.append_stored(data[at : at + length], file)
    log.commit(committed)
    log.move_start(min(start, log.committed_offset))
    return at + i64(length)


def _first_offset(segment: StreamSegment) -> int:
    return segment.first_offset
