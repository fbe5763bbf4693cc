"""The compiled path of one connection: it parses frames by offset, and buffers the output.

Only the frames that come with every message are handled here. All others are returned to the
caller, for the client's general parser.
"""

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
    """Collects the frames that a connection's channels write."""

    def __init__(self, dirty_buffers: list["OutputBuffer"]) -> None:
        self.chunks: list[bytes] = []  # The connection takes these after `flush`.
        self.is_backed_up = False  # The socket has not yet accepted all earlier output.
        self._writer = BytesWriter()
        self._dirty = dirty_buffers
        self._is_dirty = False

    def writer(self) -> BytesWriter:
        """Return the writer for new frames, and add this buffer to the list of dirty buffers."""
        if not self._is_dirty:
            self._is_dirty = True
            self._dirty.append(self)
        return self._writer

    def write_shared(self, data: bytes) -> None:
        """Queue `data` without copying it. `writer` must have been called since the last flush."""
        self._end_chunk()
        self.chunks.append(data)

    def flush(self) -> None:
        """Move all that has been written to `chunks`."""
        self._end_chunk()
        self._is_dirty = False

    def _end_chunk(self) -> None:
        if len(self._writer):
            self.chunks.append(self._writer.getvalue())
            self._writer.truncate(0)


class ChannelHandler:
    """Receives one channel's frames. Of each body it keeps only the size and the stamp."""

    def __init__(self, output: OutputBuffer) -> None:
        self.output = output
        self.body_bytes: i64 = 0
        self.sent_ns: i64 = 0
        self.message_id: i64 = 0
        self._bytes_left: i64 = 0
        self._stamp = b""

    def on_method(self, method_id: i64, data: bytes, at: i64, now_ns: i64) -> bool:
        """Handle a method whose fields start at `at`, or return False to leave it to the caller."""
        raise NotImplementedError

    def on_message(self, now_ns: i64) -> None:
        """Handle a message whose body is complete."""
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
        if seen or size < STAMP_BYTES:  # A broker may split a body anywhere, even in the stamp.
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
    """Splits a connection's input into frames, and passes each to its channel's handler."""

    def __init__(self, dirty_buffers: list[OutputBuffer]) -> None:
        """`output` adds itself to `dirty_buffers` whenever it has something to send."""
        self.output = OutputBuffer(dirty_buffers)
        self.channels: list[ChannelHandler] = []  # The first is channel 1.
        self._partial_frame = b""  # The start of a frame whose rest has not arrived.
        # The rest of a partial body frame is skipped as it arrives, and never reassembled.
        self._skipping: ChannelHandler | None = None
        self._bytes_to_skip: i64 = 0

    def feed(self, data: bytes, now_ns: i64) -> bytes:
        """Parse input, and return the frames that no channel handled.

        Invalid input raises `MalformedError` or `IndexError`.
        """
        other_frames = b""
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
                other_frames += data[at : stop + 1]
            at = stop + 1
        self._partial_frame = data[at:]
        return other_frames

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
    """Pass a whole frame to its channel, and return whether the channel handled it."""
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
