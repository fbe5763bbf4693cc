"""Reads some of a stream's messages from any point, without being one of its consumers."""

from collections.abc import Awaitable, Callable

from leveret.broker.queue.queue import Queue
from leveret.broker.stream.chunk_reader import ChunkReader
from leveret.broker.stream.messages import MessageMaker
from leveret.broker.stream.records import Records
from leveret.broker.stream.seeking import Wakeup, require_intact
from leveret.broker.stream.start import NEXT, Start
from leveret.broker.stream.stream import stream_of
from leveret.message.message import Message
from leveret.runtime.future import next_turn

_MESSAGES_PER_TURN = 512

# Is given a message, its offset and the time of its chunk. Returns whether it wants more.
Visit = Callable[[Message, int, int], Awaitable[bool]]


async def visit_messages(queue: Queue, start: Start, skip: int, visit: Visit) -> None:
    """Call `visit` for each message from `skip` after `start`, up to the stream's present end."""
    stream, wakeup = stream_of(queue), Wakeup()
    assert stream is not None
    first, end = await stream.seek(start) + skip, await stream.seek(Start(NEXT))
    reader, maker = (
        ChunkReader(stream, first, wakeup.wake, is_listed=False),
        MessageMaker(queue.name),
    )
    try:
        while max(reader.next_offset(), reader.start_offset()) < end and not queue.deleted:
            chunk = reader.next()
            if chunk is None:
                require_intact(queue, reader.error())
                if reader.next_offset() < end:
                    await wakeup.wait()
                continue
            records = Records(chunk, max(first, reader.start_offset()), None)
            while records.advance():
                if not await visit(maker.make(records), records.offset, chunk.timestamp_ms):
                    return
                if records.offset % _MESSAGES_PER_TURN == 0:
                    await next_turn()
    finally:
        reader.close()
