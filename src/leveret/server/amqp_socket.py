"""The socket under an AMQP connection."""

import asyncio
import logging
from collections.abc import Callable
from typing import cast

from leveret.amqp.connection import Connection
from leveret.broker.broker import Broker
from leveret.broker.endpoint import Endpoint
from leveret.broker.errors import Code, RefusalError
from leveret.server.loop_host import LoopHost
from leveret.storage.errors import StorageError

_log = logging.getLogger("leveret.connection")


class AmqpSocket(asyncio.Protocol):
    __slots__ = ("_broker", "_connection", "_host", "_paused", "_sockets", "_transport", "endpoint")

    def __init__(self, host: LoopHost, broker: Broker, sockets: "Sockets") -> None:
        self._host = host
        self._broker = broker
        self._sockets = sockets
        self._connection: Connection | None = None
        self._paused = False

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        endpoint = self._sockets.describe(transport)
        if endpoint is None or self._broker.stopping:
            self._transport.abort()
            return
        self.endpoint = endpoint
        self._sockets.add(self)
        # The kernel's buffer keeps the wire busy. Whatever it refuses is reason to wait.
        self._transport.set_write_buffer_limits(1, 0)
        self._host.scheduler.read_clock()
        self._connection = Connection(self._broker, self)

    def data_received(self, data: bytes) -> None:
        if self._connection is None or self._host.is_halted():
            return
        try:
            self._host.scheduler.read_clock()
            self.endpoint.received_bytes += len(data)
            self._connection.feed(data)
        except StorageError as error:
            self._host.fail(error)
        except Exception:
            _log.exception("A fault in Leveret ended the connection of %s.", self.endpoint.peer())
            fault = RefusalError(Code.INTERNAL_ERROR, "see the broker's log")
            self._call(lambda connection: connection.fail(fault))

    def pause_writing(self) -> None:
        self._paused = True

    def resume_writing(self) -> None:
        self._paused = False
        self._call(Connection.drained)

    def connection_lost(self, exc: Exception | None) -> None:
        self._sockets.remove(self)
        self._call(Connection.lost)
        self._connection = None

    def shut_down(self, reason: str) -> None:
        self._call(lambda connection: connection.shut_down(reason))

    def write(self, parts: list[bytes | memoryview]) -> int:
        if self._transport.is_closing():
            return 1
        self.endpoint.sent_bytes += sum(map(len, parts))
        if len(parts) == 1:
            self._transport.write(parts[0])
        elif parts:
            self._transport.writelines(parts)
        return self._transport.get_write_buffer_size() if self._paused else 0

    def set_reading(self, reading: bool) -> None:
        if self._transport.is_closing():
            return
        if reading:
            self._transport.resume_reading()
        else:
            self._transport.pause_reading()

    def close(self) -> None:
        self._transport.close()

    def abort(self) -> None:
        self._transport.abort()

    def _call(self, action: Callable[[Connection], None]) -> None:
        connection = self._connection
        if connection is not None:
            self._host.scheduler.read_clock()
            self._host.guard(lambda: action(connection))


class Sockets:
    """The open AMQP sockets."""

    def __init__(self, describe: Callable[[asyncio.BaseTransport], Endpoint | None]) -> None:
        self.describe = describe
        self.open: set[AmqpSocket] = set()
        self.emptied = asyncio.Event()

    def add(self, socket: AmqpSocket) -> None:
        self.open.add(socket)
        self.emptied.clear()

    def remove(self, socket: AmqpSocket) -> None:
        self.open.discard(socket)
        if not self.open:
            self.emptied.set()
