"""Bodies that arrive in several frames."""

from typing import Final, final

from mypy_extensions import i64

from leveret.broker.broker import Broker
from leveret.broker.errors import Code, RefusalError
from leveret.message.message import Message
from leveret.runtime.pending import NotYetError
from leveret.storage.bodies import BodyWriter
from leveret.storage.space import RETRY_MS

_BODY_BYTES_MAX: Final = 1 << 30
_PROPERTY_BYTES_MAX: Final = 4 << 20
_PIECES_MAX: Final = 512


@final
class HalfSent:
    """What one connection has announced in content headers and not yet completed."""

    def __init__(self) -> None:
        self._body_bytes: i64 = 0
        self._property_bytes: i64 = 0

    def add(self, body_bytes: i64, property_bytes: i64) -> None:
        self._body_bytes += body_bytes
        self._property_bytes += property_bytes
        if self._body_bytes > _BODY_BYTES_MAX or self._property_bytes > _PROPERTY_BYTES_MAX:
            raise RefusalError(
                Code.RESOURCE_ERROR,
                f"half-sent messages on one connection may have {_BODY_BYTES_MAX} bytes of bodies"
                f" and {_PROPERTY_BYTES_MAX} bytes of properties; finish some first",
            )

    def remove(self, body_bytes: i64, property_bytes: i64) -> None:
        self._body_bytes -= body_bytes
        self._property_bytes -= property_bytes


@final
class Assembly:
    """Gathers one body: in memory if it is small and the budget allows, otherwise in a file."""

    def __init__(self, broker: Broker, size: i64) -> None:
        self._broker = broker
        self._size = size
        self.remaining = size
        self._pieces: list[bytes | memoryview] = []
        self._writer: BodyWriter | None = None
        if size <= broker.store.limits.inline_body_bytes_max and broker.half_sent.has_room(size):
            broker.half_sent.used += size
        else:
            self._writer = broker.store.bodies.create(size)

    def add(self, data: bytes, at: i64, end: i64) -> None:
        if self._writer is None:
            if len(self._pieces) == _PIECES_MAX:
                self._pieces = [b"".join(self._pieces)]
            # A view saves a copy, but keeps all of `data` in memory.
            is_most = 4 * (end - at) > len(data)
            self._pieces.append(memoryview(data)[at:end] if is_most else data[at:end])
        elif self._broker.store.space.low:
            raise NotYetError(self._broker.gate.changed())
        elif not self._writer.write(data[at:end]):
            raise NotYetError(self._broker.scheduler.sleep(RETRY_MS))
        self.remaining -= end - at

    def complete(self, message: Message) -> None:
        if self._writer is None:
            message.body = b"".join(self._pieces)
        else:
            message.file = self._writer.file

    def release(self) -> None:
        """Once whoever needs the body holds it."""
        if self._writer is None:
            self._broker.half_sent.used -= self._size
        else:
            self._broker.store.bodies.release(self._writer.file)
