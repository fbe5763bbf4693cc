"""One connection's traffic: frames in, parsed by offset, and frames out.

Only what comes with every message is read here. All else is handed back, for `amqp.client`.
"""

from collections import deque
from typing import Final, final

from librt.strings import BytesWriter, read_i64_be, read_u16_be, read_u32_be
from mypy_extensions import i64

from leveret.client.perf.tracker import STAMP_BYTES
from leveret.message.table import MalformedError
from leveret.protocols.amqp091.frames import (
    BODY,
    FRAME_END,
    HEADER,
    HEARTBEAT,
    METHOD,
    PREFIX_BYTES,
)

_FRAME_BYTES_MAX: Final = 1 << 18


@final
class OutputBuffer:
    def __init__(self, written: list["OutputBuffer"]) -> None:
        self.chunks: deque[bytes | memoryview] = deque()  # The shell takes these after `seal`.
        self.is_backed_up = False  # The shell has more than its socket takes.
        self._writer = BytesWriter()
        self._dirty = written
        self._is_dirty = False

    def writer(self) -> BytesWriter:
        if not self._is_dirty:
            self._is_dirty = True
            self._dirty.append(self)
        return self._writer

    def write_shared(self, data: bytes) -> None:
        """Sends it without a copy, after what has been written since `begin`."""
        self._end_chunk()
        self.chunks.append(data)

    def flush(self) -> None:
        self._end_chunk()
        self._is_dirty = False

    def _end_chunk(self) -> None:
        if len(self._writer):
            self.chunks.append(self._writer.getvalue())
            self._writer.truncate(0)


class ChannelHandler:
    """Of each body that comes, it keeps only the size and the stamp."""

    def __init__(self, output: OutputBuffer) -> None:
        self.output = output
        self.body_bytes: i64 = 0
        self.sent_ns: i64 = 0
        self.message_id: i64 = 0
        self._bytes_left: i64 = 0
        self._stamp = b""

    def on_method(self, method_id: i64, data: bytes, at: i64, now_ns: i64) -> bool:
        """Its fields start at `at`. Returns whether it is one for this channel to read."""
        raise NotImplementedError

    def on_message(self, now_ns: i64) -> None:
        raise NotImplementedError

    def on_header(self, body_bytes: i64) -> None:
        self.body_bytes = self._bytes_left = body_bytes
        self.message_id = -1

    def on_body(self, data: bytes, at: i64, size: i64) -> None:
        seen = self.body_bytes - self._bytes_left
        if size > self._bytes_left:
            raise MalformedError
        self._bytes_left -= size
        if seen >= STAMP_BYTES:
            return
        if seen or size < STAMP_BYTES:  # A broker may cut a body anywhere.
            self._stamp = self._stamp[:seen] + data[at : at + min(size, i64(STAMP_BYTES))]
            if len(self._stamp) < STAMP_BYTES:
                return
            data, at = self._stamp, 0
        self.sent_ns = read_i64_be(data, at)
        self.message_id = read_i64_be(data, at + 8)

    def end_content_frame(self, now_ns: i64) -> None:
        if not self._bytes_left:
            self.on_message(now_ns)


@final
class FrameParser:
    def __init__(self, written: list[OutputBuffer]) -> None:
        """`output` joins `written` whenever it gets something to send."""
        self.output = OutputBuffer(written)
        self.channels: list[ChannelHandler] = []  # From number 1 on.
        self._partial_frame = b""  # The start of a frame that a read has cut.
        self._skipping: ChannelHandler | None = (
            None  # A body frame is passed over, not put together.
        )
        self._bytes_to_skip: i64 = 0

    def feed(self, data: bytes, now_ns: i64) -> bytes:
        """Returns the frames that are not for it. Raises `MalformedError` or `IndexError`."""
        others = b""
        at: i64 = 0
        if self._skipping is not None:
            at = self._skip_body(self._skipping, data, now_ns)
        elif len(self._partial_frame):
            data = self._partial_frame + data
        end: i64 = len(data)
        while at + PREFIX_BYTES <= end:
            kind: i64 = data[at]
            size = i64(read_u32_be(data, at + 3))
            if size > _FRAME_BYTES_MAX or not (METHOD <= kind <= BODY or kind == HEARTBEAT):
                raise MalformedError
            number = i64(read_u16_be(data, at + 1))
            channel = self.channels[number - 1] if 0 < number <= len(self.channels) else None
            start = at + PREFIX_BYTES
            stop = start + size
            if stop >= end:
                if kind == BODY and channel is not None and start + STAMP_BYTES <= end:
                    channel.on_body(data, start, size)
                    self._skipping, self._bytes_to_skip, at = channel, stop - end, end
                break
            if data[stop] != FRAME_END:
                raise MalformedError
            if channel is None or not _dispatch_frame(channel, kind, data, start, size, now_ns):
                others += data[at : stop + 1]
            at = stop + 1
        self._partial_frame = data[at:]
        return others

    def _skip_body(self, channel: ChannelHandler, data: bytes, now_ns: i64) -> i64:
        stop = self._bytes_to_skip
        if stop >= len(data):
            self._bytes_to_skip -= len(data)
            return len(data)
        if data[stop] != FRAME_END:
            raise MalformedError
        self._skipping = None
        channel.end_content_frame(now_ns)
        return stop + 1


def _dispatch_frame(
    channel: ChannelHandler, kind: i64, data: bytes, at: i64, size: i64, now_ns: i64
) -> bool:
    if kind == METHOD:
        return channel.on_method(i64(read_u32_be(data, at)), data, at + 4, now_ns)
    if kind == HEADER:
        channel.on_header(read_i64_be(data, at + 4))
    elif kind == BODY and size:
        channel.on_body(data, at, size)
    else:
        return True
    channel.end_content_frame(now_ns)
    return True
