"""Presents a WebSocket as an asyncio transport.

Output is framed here and not by aiohttp, because a turn's output must be one write whose unsent
size is known at once.
"""

import asyncio
import struct
from collections.abc import Callable, Iterable
from typing import Any

from aiohttp import WSCloseCode, WSMsgType, web

_STREAM_MESSAGE_BYTES = 64 << 10
_FINAL = 0x80

# Given data and the offset of a frame, this returns the frame's end, which may lie beyond the data.
MessageEnd = Callable[[bytes, int], int]


class WebSocketTransport(asyncio.Transport):
    """The transport that the inner protocol uses in place of a socket."""

    def __init__(
        self,
        raw_transport: asyncio.Transport,
        websocket: web.WebSocketResponse,
        protocol: asyncio.Protocol,
        message_end: MessageEnd | None,
    ) -> None:
        super().__init__()
        self.protocol = protocol
        self.reading: asyncio.Task[None] | None = None  # None once it is closed.
        self.may_read = asyncio.Event()
        self.may_read.set()
        self.close_code = WSCloseCode.OK
        self._raw_transport = raw_transport
        self._websocket = websocket
        self._message_end = message_end
        self._message_bytes_left = 0  # Of a message that an earlier write began.

    def write(self, data: bytes | bytearray | memoryview) -> None:
        self.writelines([data])

    def writelines(self, list_of_data: Iterable[bytes | bytearray | memoryview]) -> None:
        data, at, frames = b"".join(list_of_data), 0, []
        while at < len(data):
            if self._message_bytes_left:
                kind, end = WSMsgType.CONTINUATION, at + self._message_bytes_left
            elif self._message_end is None:
                kind, end = WSMsgType.BINARY, min(at + _STREAM_MESSAGE_BYTES, len(data))
            else:
                kind, end = WSMsgType.TEXT, self._message_end(data, at)
                assert end > at
            payload, at = data[at:end], end
            self._message_bytes_left = max(end - len(data), 0)
            if kind is WSMsgType.TEXT and (self._message_bytes_left or not _is_utf8(payload)):
                kind = WSMsgType.BINARY
            frames += [
                _frame_header(kind if self._message_bytes_left else kind | _FINAL, len(payload)),
                payload,
            ]
        if frames and not self.is_closing():
            self._raw_transport.write(b"".join(frames))

    def get_extra_info(self, name: str, default: Any = None) -> Any:
        return self._raw_transport.get_extra_info(name, default)

    def set_write_buffer_limits(self, high: int | None = None, low: int | None = None) -> None:
        self._raw_transport.set_write_buffer_limits(high, low)

    def get_write_buffer_size(self) -> int:
        return self._raw_transport.get_write_buffer_size()

    def pause_reading(self) -> None:
        """Stop taking messages. aiohttp stops reading the socket once its small queue is full."""
        self.may_read.clear()

    def resume_reading(self) -> None:
        self.may_read.set()

    def is_closing(self) -> bool:
        return self.reading is None or self._websocket.closed or self._raw_transport.is_closing()

    def close(self) -> None:
        reading, self.reading = self.reading, None
        if reading is not None:
            reading.cancel()

    def abort(self) -> None:
        self.close()
        self._raw_transport.abort()


def _frame_header(first: int, size: int) -> bytes:
    """Encode a frame's header, as in RFC 6455, section 5.2."""
    if size < 126:
        return bytes((first, size))
    if size < 1 << 16:
        return struct.pack(">BBH", first, 126, size)
    return struct.pack(">BBQ", first, 127, size)


def _is_utf8(data: bytes) -> bool:
    try:
        return data.isascii() or bool(data.decode())
    except UnicodeDecodeError:
        return False
