"""Reads a leader's history for a follower that catches up.

The follower's cursor is its committed offset. Its later chunks may be an earlier leader's, so it
cuts them off and takes this leader's.
"""

from typing import Final

from leveret.storage.history.operations import encode_operation
from leveret.storage.history.reading import HistoryReader
from leveret.storage.replica.operations import OperationWriter
from leveret.storage.stream.chunk import Chunk
from leveret.storage.stream.state import LogState

HISTORY_CURSOR: Final = -1  # Its key among the cursors of the subqueues.

_PART_READS: Final = 4  # The most that a part holds, in units of `catch_up_read_bytes`.


def last_chunks(log: LogState, cursors: dict[int, int]) -> list[Chunk] | None:
    """Return all the chunks that the follower lacks, if they are few and in memory."""
    cursor = max(cursors.get(HISTORY_CURSOR, 0), log.start_offset)
    room = _PART_READS * log.resources.limits.catch_up_read_bytes
    chunks: list[Chunk] = []
    for segment in reversed(log.segments):
        offset = segment.end_offset
        for chunk in reversed(segment.recent.values()):
            if offset <= cursor:
                break
            chunks.append(chunk)
            offset, room = chunk.first_offset, room - chunk.size - chunk.body_size()
            if room < 0:
                return None
        if offset <= cursor:
            break
        if offset > segment.first_offset:
            return None
    return chunks[::-1]


def write_last_part(
    log: LogState, cursors: dict[int, int], chunks: list[Chunk], writer: OperationWriter
) -> None:
    """Write the result of `last_chunks`, and where the log ends."""
    cursor = cursors.get(HISTORY_CURSOR, 0)
    for chunk in chunks:
        cursor = _write_chunk(log, cursor, chunk, writer)
    writer.add_history(encode_operation(log, min(cursor, log.sealed_offset), None), None)


async def read_part(log: LogState, cursors: dict[int, int]) -> OperationWriter:
    """Read the next few chunks, and advance the cursor. The caller must release their files."""
    size_max = _PART_READS * log.resources.limits.catch_up_read_bytes
    cursor, end_offset = cursors.get(HISTORY_CURSOR, 0), int(log.sealed_offset)
    writer, reader = OperationWriter(), HistoryReader(log, cursor, end_offset)
    while writer.size() < size_max:
        chunk = await reader.next()
        if chunk is None:
            writer.add_history(encode_operation(log, min(cursor, end_offset), None), None)
            cursor = end_offset  # Also past any damage.
            break
        cursor = _write_chunk(log, cursor, chunk, writer)
        if chunk.file is not None:
            log.resources.bodies.retain(chunk.file)
    reader.close()
    cursors[HISTORY_CURSOR] = cursor
    return writer


def _write_chunk(log: LogState, cursor: int, chunk: Chunk, writer: OperationWriter) -> int:
    kept_offset = min(cursor, chunk.first_offset)
    writer.add_history(encode_operation(log, kept_offset, chunk), chunk.file)
    return chunk.end_offset
