"""A client connection for commands, which block on a `Poller` while they wait."""

import math
import time

from leveret.client.connection import TICKS_PER_HEARTBEAT, Connection, P
from leveret.client.errors import ClientError, ReplyTimeoutError, describe_os_error
from leveret.client.sockets import Address, Poller, SocketTransport


class BlockingConnection(Connection[P]):
    """A connection whose failure is raised by the `Poller.poll` that finds it."""

    socket: SocketTransport  # Set by `connect`.

    def __init__(
        self, poller: Poller, address: Address, name: str = "", protocol: P | None = None
    ) -> None:
        super().__init__(address.uri, name, protocol)
        self.address = address
        self._poller = poller
        self._replies: list[bytes] = []
        self._next_heartbeat_ns = 0

    def connect(self, timeout_s: float) -> None:
        """Open the socket and begin the handshake, which `wait_for_replies` completes."""
        self.socket = self._poller.add(self.address.connect(timeout_s), self)
        self._start(self.socket)

    def wait_for_replies(self, timeout_s: float = math.inf) -> list[bytes]:
        """Wait for every expected reply, and return their payloads. Each restarts the timeout."""
        outstanding, since = len(self.expected_replies), time.monotonic()
        while self.expected_replies:
            if self.failure is not None and not self.is_connected:
                raise self.failure
            self._poller.check_interrupt()
            if len(self.expected_replies) != outstanding:
                outstanding, since = len(self.expected_replies), time.monotonic()
            elif time.monotonic() - since > timeout_s:
                raise ReplyTimeoutError(f"{self.address} did not answer in {timeout_s:g} s")
            self._poller.poll()
        return self.take_replies()

    def take_replies(self) -> list[bytes]:
        replies, self._replies = self._replies, []
        return replies

    def error(self, problem: str) -> ClientError:
        return ClientError(f"lost {self.address}: {problem}")

    def fail(self, error: ClientError) -> None:
        super().fail(error)
        self._poller.error = self._poller.error or error

    def on_tick(self, now_ns: int) -> None:
        heartbeat_s = self.protocol.heartbeat_s
        if heartbeat_s and self.protocol.is_open and now_ns >= self._next_heartbeat_ns:
            self._next_heartbeat_ns = now_ns + int(heartbeat_s * 10**9) // TICKS_PER_HEARTBEAT
            self._on_heartbeat_tick()

    def _on_reply(self, payload: bytes) -> None:
        self._replies.append(payload)

    def _on_channel_closed(self, error: ClientError) -> None:
        self.expected_replies.clear()
        self.fail(error)

    def _broker_error(self, error: ClientError) -> ClientError:
        return error

    def _lost_error(self, cause: Exception | None) -> ClientError:
        return self.error(describe_os_error(cause) if cause else "it hung up")
