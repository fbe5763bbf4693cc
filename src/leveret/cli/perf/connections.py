"""The connections of a run, which one thread polls, with the compiled fast path plugged in."""

import time
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any, Protocol

from leveret.client.blocking_connection import BlockingConnection
from leveret.client.connection import P
from leveret.client.errors import ClientError, ReplyTimeoutError
from leveret.client.events import Blocked, Cancelled, Event, Unblocked
from leveret.client.perf.fast_path import FrameParser, OutputBuffer
from leveret.client.perf.topology import Request
from leveret.client.sockets import NO_DEADLINE_NS, Address, Poller
from leveret.message.table import MalformedError
from leveret.protocols.amqp091 import methods

_REQUESTS_PER_BATCH = 50


class PooledConnection(Protocol):
    """What the pool needs of a connection of any protocol."""

    def flush(self) -> None:
        """Send what its `OutputBuffer` holds."""

    def abort(self) -> None: ...


class PerfConnection(BlockingConnection[P]):
    """A connection whose messages, acks and confirms bypass the client's general parser."""

    def __init__(
        self,
        poller: Poller,
        address: Address,
        name: str,
        dirty_buffers: list[OutputBuffer],
        protocol: P | None = None,
    ) -> None:
        super().__init__(poller, address, name, protocol)
        self.fast_path = FrameParser(dirty_buffers)
        self.blocked_reason: str | None = None
        self.listener = self._on_events

    def require_unblocked(self) -> None:
        if self.blocked_reason is not None:
            raise ClientError(f"the broker still blocks publishers: {self.blocked_reason}")

    def flush(self) -> None:
        """Send the fast path's frames first, so that its acks precede a `connection.close`."""
        output = self.fast_path.output
        output.flush()
        if self._transport is not None:
            self.socket.writelines(output.chunks)
        output.chunks.clear()
        super().flush()

    def data_received(self, data: bytes) -> None:
        self._silent_ticks = 0
        if other_frames := self._take_fast_path(data):
            super().data_received(other_frames)

    def pause_writing(self) -> None:
        super().pause_writing()
        self.fast_path.output.is_backed_up = True

    def resume_writing(self) -> None:
        super().resume_writing()
        self.fast_path.output.is_backed_up = False

    def _take_fast_path(self, data: bytes) -> bytes:
        """Return the frames that are left for the general parser."""
        try:
            return self.fast_path.feed(data, time.monotonic_ns())
        except (MalformedError, IndexError):
            self._fail_and_abort(self.error("it does not speak AMQP 0-9-1"))
            return b""

    def _on_channel_closed(self, error: ClientError) -> None:
        self._fail_and_abort(error)  # The client cannot tell which of the channels has closed.

    def _on_events(self, events: list[Event]) -> None:
        for event in events:
            match event:
                case Blocked(reason):
                    self.blocked_reason = reason
                case Unblocked():
                    self.blocked_reason = None
                case Cancelled():
                    self.fail(ClientError("the broker cancelled a consumer; is its queue gone?"))


class ConnectionPool(Poller):
    """All the open connections of a run."""

    def __init__(self, timeout_s: float) -> None:
        super().__init__(self._raise_if_interrupted)
        self.timeout_s = timeout_s  # For each reply.
        self.interruptions = 0  # Signals that have not been acted on yet.
        self.dirty_buffers: list[OutputBuffer] = []
        self._connections: dict[OutputBuffer, PooledConnection] = {}

    def add_connection(self, output: OutputBuffer, connection: PooledConnection) -> None:
        """Flush a connection whenever its buffer, made with `dirty_buffers`, has been written."""
        self._connections[output] = connection

    def begin_connect(self, address: Address, name: str, channels: int = 1) -> PerfConnection:
        """Open a socket and begin the handshake, which ends when no reply is expected."""
        connection = PerfConnection(self, address, name, self.dirty_buffers)
        connection.protocol.channels_max = channels
        connection.connect(self.timeout_s)
        self.add_connection(connection.fast_path.output, connection)
        return connection

    def connect(self, address: Address, name: str, channels: int = 1) -> PerfConnection:
        """Open a connection with all its channels."""
        connection = self.begin_connect(address, name, channels)
        self.wait_for_replies(connection)
        for number in range(2, channels + 1):
            connection.send_request(methods.CHANNEL_OPEN, "", channel=number)
        self.wait_for_replies(connection)
        return connection

    def poll(self, until_ns: int = NO_DEADLINE_NS, descriptor: int | None = None) -> bool:
        """Send what the fast paths have written, and then serve the sockets."""
        for buffer in self.dirty_buffers:
            if connection := self._connections.get(buffer):
                connection.flush()
        self.dirty_buffers.clear()
        return super().poll(until_ns, descriptor)

    def wait_for_replies(self, connection: PerfConnection[Any]) -> list[bytes]:
        try:
            return connection.wait_for_replies(self.timeout_s)
        except ReplyTimeoutError:
            connection.require_unblocked()
            raise

    def call_all(self, connection: PerfConnection, requests: Iterable[Request]) -> Iterator[bytes]:
        """Send requests in batches, and yield the payload of each reply."""
        for batch in _batches(requests):
            for method, values in batch:
                connection.send_request(method, *values)
            yield from self.wait_for_replies(connection)

    def send_all(self, connection: PerfConnection, requests: Iterable[Request]) -> None:
        """Send `no-wait` requests, so that one sync can serve many, and wait for their effect."""
        for batch in _batches(requests):
            for method, values in batch:
                connection.protocol.request(method, *values)
            connection.send_request(methods.BASIC_QOS, 0, 0, False)  # Its reply comes after them.
            self.wait_for_replies(connection)

    def close_connections(self, connections: list[PerfConnection[Any]]) -> None:
        """Close connections with the handshake, but abort blocked ones, which get no reply."""
        try:
            closing = [
                connection
                for connection in connections
                if connection.is_connected and connection.blocked_reason is None
            ]
            for connection in closing:
                connection.send_close()
            for connection in closing:
                self.wait_for_replies(connection)
        finally:
            for connection in connections:
                self.remove(connection)

    def remove(self, connection: PerfConnection[Any]) -> None:
        connection.abort()
        self._connections.pop(connection.fast_path.output, None)

    def remove_all(self, *, keep: PooledConnection | None = None) -> None:
        for output, connection in list(self._connections.items()):
            if connection is not keep:
                connection.abort()
                del self._connections[output]

    def close(self) -> None:
        self.remove_all()
        super().close()

    def _raise_if_interrupted(self) -> None:
        if self.interruptions:
            self.interruptions = 0
            raise ClientError("interrupted")


def _batches(requests: Iterable[Request]) -> Iterator[list[Request]]:
    remaining = iter(requests)
    return iter(lambda: list(islice(remaining, _REQUESTS_PER_BATCH)), [])
