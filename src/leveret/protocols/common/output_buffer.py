"""A connection's frames on their way out: one write per turn."""

from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Final, final

from librt.strings import BytesWriter
from mypy_extensions import i64

from leveret.broker.broker import Broker
from leveret.message.message import BodyFile, Message
from leveret.protocols.common.link import Link
from leveret.runtime.future import Future, do_nothing
from leveret.runtime.scheduler import OUTPUT, PhaseTask
from leveret.storage.bodies import BodyReader
from leveret.storage.errors import DamageError
from leveret.storage.queue.backlog import Backlog
from leveret.storage.reader import ReadRequest

# How much of deliveries a client is sent per turn; less while many sockets are backed up.
_BURST_BYTES: Final = 1 << 20
_SMALL_BURST_BYTES: Final = 16 << 10
# A client that reads none of its replies is not read either, past this.
_BACKLOG_BYTES_MAX: Final = 4 << 20

_PIECE_BYTES: Final = 48 << 10  # Then the buffer is reused, rather than grown beyond the cache.
_SLACK_BYTES: Final = 16 << 20
_STREAM_WEIGHT: Final = 64 << 10
_HOLD_WEIGHT: Final = 512
COPIED_BODY_BYTES_MAX: Final = 16 << 10

# Turns a body, or a piece of one, into what is sent for it.
Framing = Callable[[bytes], list[bytes | memoryview]]


def _unframed(piece: bytes) -> list[bytes | memoryview]:
    return [piece]


@final
class _Stream:
    """A body file, in its place among the frames."""

    def __init__(self, file: BodyFile, source: Backlog | None, framing: Framing) -> None:
        self.framing = framing
        self.reader = BodyReader(file)
        self.source = source
        self.reading = False
        self.piece = b""


_Part = bytes | memoryview | _Stream | Future


@final
class OutputBuffer:
    def __init__(self, broker: Broker, link: Link, eased: Callable[[], None]) -> None:
        self._broker = broker
        self._link = link
        self._eased = eased
        self.heartbeat = b""  # What the protocol sends to show that it is alive.
        self._sent = False  # Anything but a heartbeat, since `keep_alive` was last called.
        self._buffer = BytesWriter()
        self._queued: deque[_Part] = deque()  # Comes before `_buffer`.
        self._last_hold: Future | None = None
        self._queued_bytes: i64 = 0
        self._streams = 0
        self._in_link: i64 = 0
        self._seen_in_link = 0
        self._burst_bytes: i64 = _BURST_BYTES
        self._closing = False
        self._discarding = False
        self._task = PhaseTask(broker.scheduler, OUTPUT, self._flush)

    def begin(self) -> BytesWriter:
        """Where to write the next frames."""
        if not len(self._buffer):
            self._task.schedule()
            self._sent = True
            self._burst_bytes = (
                _BURST_BYTES if self._broker.output_budget.has_room(0) else _SMALL_BURST_BYTES
            )
        elif len(self._buffer) >= _PIECE_BYTES:
            self._queued.append(self._buffer.getvalue())
            self._queued_bytes += len(self._buffer)
            self._buffer.truncate(0)
        return self._buffer

    def send(self, frames: bytes) -> None:
        self.begin().write(frames)

    def send_body(self, message: Message, source: Backlog | None) -> None:
        """As it is. Call `begin` anew for what follows. `source` is told of a damaged file."""
        if message.file is None and len(message.body) <= COPIED_BODY_BYTES_MAX:
            self._buffer.write(message.body)
        else:
            self.send_framed_body(message, source, _unframed)

    def send_framed_body(self, message: Message, source: Backlog | None, framing: Framing) -> None:
        """Without a copy. Like `send_body`, it follows something written after `begin`."""
        if message.file is None:
            for part in framing(message.body):
                self._queue(part, len(part))
        else:
            self._broker.store.bodies.retain(message.file)
            self._queue(_Stream(message.file, source, framing), _STREAM_WEIGHT)
            self._streams += 1

    def hold_until(self, pending: Future | None) -> None:
        """What is written from now on leaves only once it is done. Call `begin` anew.

        If it fails, nothing more leaves, and the socket is cut.
        """
        if pending is None or pending is self._last_hold:
            return
        if not pending.done or pending.error is not None:
            self._last_hold = pending
            self._queue(pending, _HOLD_WEIGHT)
            pending.then(self._task.schedule)

    def keep_alive(self) -> None:
        if not self._sent and len(self.heartbeat) and self.wants_deliveries():
            self.send(self.heartbeat)
        self._sent = False

    def wants_deliveries(self) -> bool:
        return (
            len(self._buffer) + self._queued_bytes < self._burst_bytes
            and not self._in_link
            and not self._streams
        )

    def spare_bytes(self) -> i64:
        if (
            self._closing
            or self._discarding
            or not self._broker.output_budget.has_room(-_SLACK_BYTES)
        ):
            return 0
        return _SLACK_BYTES - self.unsent_bytes()

    def has_progressed(self) -> bool:
        """Whether the socket has taken any of what waits in it, since the last call."""
        before, self._seen_in_link = self._seen_in_link, self._link.write([])
        return not self._seen_in_link or self._seen_in_link != before

    def is_backed_up(self) -> bool:
        return self.unsent_bytes() > _BACKLOG_BYTES_MAX

    def unsent_bytes(self) -> i64:
        return len(self._buffer) + self._queued_bytes + self._in_link

    def drained(self) -> None:
        self._set_in_link(0)
        self._task.schedule()

    def close(self) -> None:
        """Close the socket after all that was sent so far."""
        self._closing = True
        self._task.schedule()

    def discard(self) -> None:
        """The socket is gone."""
        self._discarding = True
        self._set_in_link(0)
        self._task.schedule()

    def release(self) -> None:
        """After `discard`, when nothing more will be sent."""
        self._eased = do_nothing
        self._task.close()
        self._flush()

    def _queue(self, part: _Part, size: i64) -> None:
        self._cut()
        self._queued.append(part)
        self._queued_bytes += size

    def _cut(self) -> None:
        if len(self._buffer):
            self._queued.append(self._buffer.getvalue())
            self._queued_bytes += len(self._buffer)
            self._buffer = BytesWriter()  # A new one, so that an idle connection holds little.

    def _flush(self) -> None:
        self._cut()
        parts: list[bytes | memoryview] = []
        while self._queued:
            part = self._queued[0]
            if isinstance(part, Future):
                if not part.done and not self._discarding:
                    break
                if part.error is not None and not self._discarding:
                    self._link.write(parts)
                    parts, self._discarding = [], True
                    self._link.abort()
                self._queued_bytes -= _HOLD_WEIGHT
            elif not isinstance(part, _Stream):
                parts.append(part)
                self._queued_bytes -= len(part)
            elif not self._advance(part, parts):
                break
            self._queued.popleft()
        if parts and not self._discarding:
            self._set_in_link(self._link.write(parts))
        if self._closing and not self._queued and not self._discarding:
            self._link.close()
        self._eased()

    def _advance(self, stream: _Stream, parts: list[bytes | memoryview]) -> bool:
        """True once the whole body is in `parts`."""
        reader = stream.reader
        if stream.piece:
            if self._in_link:
                return False
            parts.extend(stream.framing(stream.piece))
            stream.piece = b""
        if reader.remaining and not self._discarding:
            if not stream.reading:
                stream.reading = True
                use, fail = partial(self._use_piece, stream), partial(self._fail_stream, stream)
                self._broker.store.reader.submit(
                    ReadRequest(reader.name, [reader.next_range()], use, fail)
                )
            return False
        self._broker.store.bodies.release(reader.file)
        self._queued_bytes -= _STREAM_WEIGHT
        self._streams -= 1
        return True

    def _use_piece(self, stream: _Stream, pieces: list[bytes]) -> None:
        stream.piece, stream.reading = stream.reader.decode(pieces[0]), False
        self._task.schedule()

    def _fail_stream(self, stream: _Stream, damage: DamageError) -> None:
        """Half a message cannot be taken back, except by ending the connection."""
        if not self._discarding:
            if stream.source is not None:
                stream.source.report_damage(damage)
            self._link.abort()

    def _set_in_link(self, size: i64) -> None:
        self._broker.output_budget.used += size - self._in_link
        self._in_link = size
