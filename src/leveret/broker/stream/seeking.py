"""Single look-ups in a log, which wait for the disk."""

from typing import Final

from leveret.broker.errors import precondition_failed
from leveret.broker.queue.queue import Queue
from leveret.broker.stream.start import FIRST, LAST, OFFSET, TIMESTAMP, Start
from leveret.runtime.future import Future
from leveret.runtime.scheduler import Timer
from leveret.storage.stream.chunk import Chunk
from leveret.storage.stream.log import StreamLog
from leveret.storage.stream.reader import LogReader

_READ_BYTES: Final = 256 << 10
_READ_CHUNKS_MAX: Final = 1024
_READ_WAIT_MS: Final = 5000


class Wakeup:
    """Turns a reader's `on_ready` into something to await."""

    def __init__(self) -> None:
        self._awaited = Future(done=True)

    def wait(self) -> Future:
        self._awaited = Future()
        return self._awaited

    def wake(self) -> None:
        if not self._awaited.done:
            self._awaited.resolve()


async def offset_of(log: StreamLog, start: Start) -> int:
    """Return the offset of the first message that a reader from there must get.

    What has been published counts, even if it has yet to be committed. Otherwise a reader that
    comes just after a publisher would begin too early.
    """
    end = log.end_offset
    is_known = start.kind == FIRST or (start.kind == OFFSET and start.value <= log.committed_offset)
    if log.committed_offset < end and not is_known:
        await log.committed()
    if start.kind == TIMESTAMP:
        return await log.offset_at(start.value)
    offset = min(end, log.committed_offset)
    if start.kind == FIRST:
        offset = 0
    elif start.kind == LAST and log.committed_chunk_offset >= 0:
        offset = min(offset, log.committed_chunk_offset)
    elif start.kind == OFFSET:
        offset = min(offset, start.value)
    return max(offset, log.start_offset)


async def read_chunks(queue: Queue, log: StreamLog, offset: int) -> tuple[list[Chunk], int, int]:
    """Answer `StreamLeader.read`."""
    wakeup, chunks, size = Wakeup(), list[Chunk](), 0
    reader, timeout = (
        LogReader(log, wakeup.wake, offset=offset),
        Timer(queue.scheduler, wakeup.wake),
    )
    timeout.set(queue.scheduler.now_ms + _READ_WAIT_MS)
    try:
        while size < _READ_BYTES and len(chunks) < _READ_CHUNKS_MAX:
            chunk = reader.next()
            if chunk is not None:
                chunks.append(chunk)
                size += chunk.size + chunk.body_size()
                if chunk.file is not None:
                    queue.vhost.context.bodies.retain(chunk.file)
            elif chunks or not timeout.entry_number:
                break
            else:
                require_intact(queue, reader.error)
                await wakeup.wait()
    finally:
        reader.close()
        timeout.close()
    return chunks, log.start_offset, log.committed_offset


def require_intact(queue: Queue, error: Exception | None) -> None:
    if error is not None:
        detail = f"{queue.description()} cannot be read there: {error}"
        raise precondition_failed(f"{detail}; see 'leveret check --repair'")
