"""A WebSocket as a transport.

Output is framed here, not by aiohttp: a turn's must be one write whose backlog is known at once.
"""

import asyncio
import struct
from collections.abc import Callable, Iterable
from typing import Any

from aiohttp import WSCloseCode, WSMsgType, web

_STREAM_MESSAGE_BYTES = 64 << 10
_FINAL = 0x80

# The offset after the frame that starts at the given one. It may lie beyond the data.
MessageEnd = Callable[[bytes, int], int]


class WebSocketTransport(asyncio.Transport):
    """What the carried protocol takes for its socket."""

    def __init__(
        self,
        wire: asyncio.Transport,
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
        self._wire = wire
        self._websocket = websocket
        self._message_end = message_end
        self._owed_bytes = 0  # Of a message that an earlier write began.

    def write(self, data: bytes | bytearray | memoryview) -> None:
        self.writelines([data])

    def writelines(self, list_of_data: Iterable[bytes | bytearray | memoryview]) -> None:
        data, at, frames = b"".join(list_of_data), 0, []
        while at < len(data):
            if self._owed_bytes:
                kind, end = WSMsgType.CONTINUATION, at + self._owed_bytes
            elif self._message_end is None:
                kind, end = WSMsgType.BINARY, min(at + _STREAM_MESSAGE_BYTES, len(data))
            else:
                kind, end = WSMsgType.TEXT, self._message_end(data, at)
                assert end > at
            payload, at = data[at:end], end
            self._owed_bytes = max(end - len(data), 0)
            if kind is WSMsgType.TEXT and (self._owed_bytes or not _is_utf8(payload)):
                kind = WSMsgType.BINARY
            frames += [_head(kind if self._owed_bytes else kind | _FINAL, len(payload)), payload]
        if frames and not self.is_closing():
            self._wire.write(b"".join(frames))

    def get_extra_info(self, name: str, default: Any = None) -> Any:
        return self._wire.get_extra_info(name, default)

    def set_write_buffer_limits(self, high: int | None = None, low: int | None = None) -> None:
        self._wire.set_write_buffer_limits(high, low)

    def get_write_buffer_size(self) -> int:
        return self._wire.get_write_buffer_size()

    def pause_reading(self) -> None:
        """aiohttp stops reading the socket once its small queue is full."""
        self.may_read.clear()

    def resume_reading(self) -> None:
        self.may_read.set()

    def is_closing(self) -> bool:
        return self.reading is None or self._websocket.closed or self._wire.is_closing()

    def close(self) -> None:
        reading, self.reading = self.reading, None
        if reading is not None:
            reading.cancel()

    def abort(self) -> None:
        self.close()
        self._wire.abort()


def _head(first: int, size: int) -> bytes:
    """RFC 6455, section 5.2."""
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
