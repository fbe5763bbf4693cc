"""Connects a client's socket to the broker's connection object, for any protocol."""

import asyncio
import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import cast

from leveret.broker.broker import Broker
from leveret.broker.endpoint import Endpoint
from leveret.broker.errors import RefusalError, ReplyCode
from leveret.broker.faults import stop_if_fatal
from leveret.plugin import Connection, Link
from leveret.protocols.common.connection import BaseConnection
from leveret.server.loop_host import LoopHost
from leveret.server.plugin_faults import PLUGIN_ERRORS, FaultReporter

Connect = Callable[[Broker, Link], Connection]

_log = logging.getLogger("leveret.connection")


@dataclass(frozen=True)
class ServedProtocol:
    """A protocol that the broker serves, and how to create a connection of it."""

    name: str
    connect: Connect
    websocket_subprotocols: tuple[str, ...] = ()
    websocket_message_end: Callable[[bytes, int], int] | None = None
    faults: FaultReporter | None = None  # Set if a plugin provides the protocol.


class ClientSocket(asyncio.Protocol):
    """An accepted socket: an asyncio protocol towards the loop, and a `Link` for the connection."""

    __slots__ = (
        "_connection", "_host", "_paused", "_protocol", "_sockets", "_transport", "endpoint",
    )  # fmt: skip

    def __init__(self, sockets: "Sockets", protocol: ServedProtocol) -> None:
        self._host = sockets.host
        self._sockets = sockets
        self._protocol = protocol
        self._connection: Connection | None = None
        self._paused = False

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        endpoint = self._sockets.describe(transport)
        if endpoint is None or self._sockets.broker.stopping or self._host.is_halted():
            self._transport.abort()
            return
        self.endpoint, endpoint.abort = endpoint, self._transport.abort
        self._sockets.add(self)
        # The kernel's buffer is enough to keep the network busy, so pause as soon as it is full.
        self._transport.set_write_buffer_limits(1, 0)
        self._host.scheduler.read_clock()
        try:
            self._connection = self._protocol.connect(self._sockets.broker, self)
        except PLUGIN_ERRORS as error:
            self._on_fault(error)
            self._abort_and_close_clients()

    def data_received(self, data: bytes) -> None:
        if self._connection is None or self._host.is_halted():
            return
        try:
            self._host.scheduler.read_clock()
            if self._sockets.before_input is not None:
                self._sockets.before_input()
            self.endpoint.received_bytes += len(data)
            self._connection.feed(data)
        except PLUGIN_ERRORS as error:
            self._on_fault(error)
            self._call(self._end_after_fault)

    def switch_protocol(self, connect: Connect, received: bytes) -> None:
        """Replace a connection that has given up the socket, and feed the new one its input."""
        self._connection = connect(self._sockets.broker, self)
        self._connection.feed(received)

    def pause_writing(self) -> None:
        self._paused = True

    def resume_writing(self) -> None:
        self._paused = False
        self._call(lambda connection: connection.drained())

    def connection_lost(self, exc: Exception | None) -> None:
        self._sockets.remove(self)
        self._call(lambda connection: connection.lost())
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
        if self._connection is None or self._host.is_halted():
            return
        self._host.scheduler.read_clock()
        try:
            action(self._connection)
        except PLUGIN_ERRORS as error:
            self._on_fault(error)
            self._abort_and_close_clients()

    def _on_fault(self, error: BaseException) -> None:
        peer = self.endpoint.peer()
        if stop_if_fatal(self._host.scheduler, error):
            return
        if isinstance(error, RefusalError):
            self._sockets.broker.connection_log.warning("Closed %s: %r", peer, str(error))
        elif self._protocol.faults is not None:
            self._protocol.faults.report(f"in the connection of {peer}", error, log_text=False)
        else:
            _log.error("An internal error ended the connection of %s.", peer, exc_info=error)

    def _end_after_fault(self, connection: Connection) -> None:
        if isinstance(connection, BaseConnection):
            connection.fail(RefusalError(ReplyCode.INTERNAL_ERROR, "see the broker's log"))
        else:
            self._abort_and_close_clients()

    def _abort_and_close_clients(self) -> None:
        """Abort, and close the clients here, since a faulty connection may fail to do so."""
        self._transport.abort()
        for client in list(self._sockets.broker.clients):
            if client.endpoint is self.endpoint:
                self._host.guard(client.close)


class Sockets:
    """The open sockets of all protocols but HTTP."""

    def __init__(
        self,
        host: LoopHost,
        broker: Broker,
        describe: Callable[[asyncio.BaseTransport], Endpoint | None],
    ) -> None:
        self.host = host
        self.broker = broker
        self.describe = describe
        self.open: set[ClientSocket] = set()
        self.emptied = asyncio.Event()
        self.before_input: Callable[[], None] | None = None

    def add(self, socket: ClientSocket) -> None:
        self.open.add(socket)
        self.emptied.clear()

    def remove(self, socket: ClientSocket) -> None:
        self.open.discard(socket)
        if not self.open:
            self.emptied.set()
