"""The socket under an AMQP connection."""

import asyncio
import ipaddress
import logging
from collections.abc import Callable
from typing import cast

from leveret.amqp.connection import Connection
from leveret.broker.broker import Broker
from leveret.broker.errors import Code, RefusalError
from leveret.server.loop_host import LoopHost
from leveret.storage.errors import StorageError

_log = logging.getLogger("leveret.connection")


def _is_loopback(host: str) -> bool:
    address = ipaddress.ip_address(host)
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


class AmqpSocket(asyncio.Protocol):
    __slots__ = ("_broker", "_connection", "_host", "_sockets", "_transport", "is_loopback", "peer")

    def __init__(self, host: LoopHost, broker: Broker, sockets: "Sockets") -> None:
        self._host = host
        self._broker = broker
        self._sockets = sockets
        self._connection: Connection | None = None

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        address = transport.get_extra_info("peername")
        if address is None or not self._sockets.admit(self):
            self._transport.abort()
            return
        self.peer = f"{address[0]}:{address[1]}"
        self.is_loopback = _is_loopback(address[0])
        # The kernel's buffer keeps the wire busy. Whatever it refuses is reason to wait.
        self._transport.set_write_buffer_limits(0)
        self._host.scheduler.read_clock()
        self._connection = Connection(self._broker, self)

    def data_received(self, data: bytes) -> None:
        if self._connection is None or self._host.is_halted():
            return
        try:
            self._host.scheduler.read_clock()
            self._connection.feed(data)
        except StorageError as error:
            self._host.fail(error)
        except Exception:
            _log.exception("A fault in Leveret ended the connection of %s.", self.peer)
            fault = RefusalError(Code.INTERNAL_ERROR, "see the broker's log")
            self._call(lambda connection: connection.fail(fault, 0))

    def resume_writing(self) -> None:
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
        if len(parts) == 1:
            self._transport.write(parts[0])
        else:
            self._transport.writelines(parts)
        return self._transport.get_write_buffer_size()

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
    """The open client sockets. Their number is capped, so that storage can always open a file."""

    def __init__(self, broker: Broker, count_max: int) -> None:
        self._broker = broker
        self._count_max = count_max
        self.open: set[AmqpSocket] = set()
        self.emptied = asyncio.Event()

    def admit(self, socket: AmqpSocket) -> bool:
        if len(self.open) >= self._count_max:
            self._broker.connection_log.warning(
                "Refused a connection: the limit on open files allows %d. Raise it with ulimit -n.",
                self._count_max,
            )
            return False
        if self._broker.stopping:
            return False
        self.open.add(socket)
        self.emptied.clear()
        return True

    def remove(self, socket: AmqpSocket) -> None:
        self.open.discard(socket)
        if not self.open:
            self.emptied.set()
