"""A client connection: the protocol on a transport, with heartbeats, replies and failure.

This module does no I/O and never waits. A subclass supplies the transport and the clock, and words
the errors for its readers.
"""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable
from typing import Generic, Protocol, cast

from typing_extensions import TypeVar

from leveret.client.base_protocol import BaseProtocol
from leveret.client.errors import ClientError
from leveret.client.events import Event, Opened, Reply
from leveret.client.protocol import ClientProtocol
from leveret.client.uri import Uri
from leveret.protocols.amqp091 import methods
from leveret.protocols.amqp091.methods import Method

CLOSE_TIMEOUT_S = 5.0
TICKS_PER_HEARTBEAT = 2

P = TypeVar("P", bound=BaseProtocol, default=ClientProtocol)


class Transport(Protocol):
    """The part of asyncio's transport interface that a connection uses."""

    def write(self, data: bytearray, /) -> None: ...

    def abort(self) -> None: ...


def ignore_events(events: list[Event]) -> None:
    """Serve as the listener of a connection that has none."""


def _amqp091_protocol(uri: Uri, name: str) -> ClientProtocol:
    return ClientProtocol(
        *uri.credentials(),
        uri.vhost,
        uri.heartbeat_s,
        mechanism=uri.mechanism,
        connection_name=name,
    )


class Connection(ABC, Generic[P]):
    """A connection to a broker. What is written to `protocol` is sent by the next `flush`."""

    def __init__(self, uri: Uri, name: str, protocol: P | None = None) -> None:
        """Speak 0-9-1, unless given a protocol. `name` labels the connection at the broker."""
        self.uri = uri
        self.protocol = protocol or cast(P, _amqp091_protocol(uri, name))
        self.listener: Callable[[list[Event]], None] = ignore_events
        self.is_writable = True  # False while the transport's buffer is full.
        self.failure: ClientError | None = None
        # The ids of the replies that are still due, in order. The handshake ends with the first.
        self.expected_replies: deque[int] = deque([methods.CHANNEL_OPEN_OK.id])
        self._transport: Transport | None = None
        self._silent_ticks = 0

    @property
    def is_connected(self) -> bool:
        return self._transport is not None

    def send_request(
        self: "Connection[ClientProtocol]", method: Method, *values: object, channel: int = 1
    ) -> None:
        """Send a method, and expect its `-ok`, which always has the next id."""
        self.protocol.request(method, *values, channel=channel)
        self.expected_replies.append(method.id + 1)
        self.flush()

    def send_close(self) -> None:
        """Start the closing handshake. The reply shows that the broker has read all before it."""
        self.protocol.close()
        self.expected_replies = deque([self.protocol.close_reply_id])
        self.flush()

    def send_heartbeat(self) -> None:
        if self.is_writable:
            self.protocol.send_heartbeat()
            self.flush()

    def flush(self) -> None:
        if self.protocol.output:
            output = self.protocol.take_output()
            if self._transport is not None:
                self._transport.write(output)

    def fail(self, error: ClientError) -> None:
        """Record the first failure. The transport stays open, so a clean close is possible."""
        self.failure = self.failure or error

    def abort(self) -> None:
        """Close the transport at once, without the closing handshake."""
        transport, self._transport = self._transport, None
        self.expected_replies.clear()
        if transport is not None:
            transport.abort()

    # Called by the transport

    def data_received(self, data: bytes) -> None:
        self._silent_ticks = 0
        events: list[Event] = []
        refusal = None
        try:
            self.protocol.feed(data, events)
        except ClientError as error:
            refusal = self._broker_error(error)
        if self.expected_replies:
            self._match_replies(events)
        # The failure is recorded first, so that the listener does not write to a closed channel.
        if refusal is not None and self.protocol.is_open:
            self._on_channel_closed(refusal)
        elif refusal is not None:
            self.flush()
            self._fail_and_abort(refusal)
        self.listener(events)
        self.flush()

    def pause_writing(self) -> None:
        self.is_writable = False

    def resume_writing(self) -> None:
        self.is_writable = True

    def connection_lost(self, exc: Exception | None) -> None:
        if self._transport is not None:
            self._fail_and_abort(self._lost_error(exc))

    # For subclasses

    def _start(self, transport: Transport) -> None:
        """Begin the handshake on a connected transport."""
        self._transport = transport
        self.flush()

    def _on_heartbeat_tick(self) -> None:
        """Send a heartbeat, or fail if the broker has been silent for too long.

        Silence is counted in ticks, not in time, so that a stall of this process is not blamed on
        the broker.
        """
        self._silent_ticks += 1
        if self._silent_ticks >= TICKS_PER_HEARTBEAT * self.protocol.silent_heartbeats_max:
            self._fail_and_abort(self.error("its heartbeats have stopped"))
        else:
            self.send_heartbeat()

    def _fail_and_abort(self, error: ClientError) -> None:
        self.fail(error)
        self.abort()

    def _match_replies(self, events: list[Event]) -> None:
        expected = self.expected_replies
        for event in events:
            reply = Reply(methods.CHANNEL_OPEN_OK.id) if isinstance(event, Opened) else event
            if isinstance(reply, Reply) and expected and reply.method_id == expected[0]:
                expected.popleft()
                self._on_reply(reply.payload)
                if reply.method_id == self.protocol.close_reply_id:
                    self.abort()

    @abstractmethod
    def _on_reply(self, payload: bytes) -> None:
        """Handle the oldest expected reply."""

    @abstractmethod
    def _on_channel_closed(self, error: ClientError) -> None:
        """Handle the broker closing the channel while the connection stays open."""

    @abstractmethod
    def _broker_error(self, error: ClientError) -> ClientError:
        """Return the error to report when the broker refuses something."""

    @abstractmethod
    def _lost_error(self, cause: Exception | None) -> ClientError:
        """Return the error to report when the transport ends. `cause` is None after an EOF."""

    @abstractmethod
    def error(self, problem: str) -> ClientError:
        """Return an error that names this connection's broker."""
