"""Non-blocking sockets for commands, which poll them instead of running an event loop.

asyncio would cost every command its import time, and `leveret perf` its sub-millisecond timers.
"""

import select
import selectors
import socket
import ssl
import time
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import Protocol

from leveret.client.errors import ClientError, describe_os_error
from leveret.client.uri import Uri

TICK_NS = 100_000_000
NO_DEADLINE_NS = 1 << 61

_READ_BYTES = 1 << 18
_TLS_RECORD_BYTES = 1 << 14
_NOT_READY = (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError)


@dataclass(frozen=True)
class Address:
    """A URI with the TLS context for connecting to it, which is loaded only once."""

    uri: Uri
    tls: ssl.SSLContext | None

    def __str__(self) -> str:
        host = f"[{self.uri.host}]" if ":" in self.uri.host else self.uri.host
        return f"{self.uri.scheme}://{host}:{self.uri.port}"

    def connect(self, timeout_s: float | None) -> socket.socket:
        """Return a blocking socket, connected directly: no proxy variable is read."""
        host = self.uri.host
        try:
            plain = socket.create_connection((host, self.uri.port), timeout_s)
            plain.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            return self.tls.wrap_socket(plain, server_hostname=host) if self.tls else plain
        except (OSError, UnicodeError) as error:
            raise ClientError(f"cannot connect to {self}: {describe_os_error(error)}") from None


class SocketHandler(Protocol):
    """The callbacks of a `SocketTransport`: those of asyncio's protocols, and a periodic tick."""

    def data_received(self, data: bytes) -> None: ...

    def pause_writing(self) -> None: ...

    def resume_writing(self) -> None: ...

    def connection_lost(self, exc: Exception | None) -> None: ...

    def on_tick(self, now_ns: int) -> None: ...


class SocketTransport:
    """A non-blocking socket with a queue of the output that it has not yet accepted."""

    def __init__(
        self, selector: selectors.BaseSelector, connected: socket.socket, handler: SocketHandler
    ) -> None:
        self.handler = handler
        self._unsent: deque[bytes | bytearray | memoryview] = deque()
        self._selector = selector
        self._socket = connected
        self._is_tls = isinstance(connected, ssl.SSLSocket)
        self._is_paused = False
        connected.setblocking(False)
        selector.register(connected, selectors.EVENT_READ, self)

    def write(self, data: bytearray) -> None:
        self.writelines([data])

    def writelines(self, chunks: Iterable[bytes | bytearray]) -> None:
        self._unsent += chunks
        if not self._is_paused:
            self.send()

    def abort(self) -> None:
        self._selector.unregister(self._socket)
        self._socket.close()

    def send(self) -> None:
        """Send as much output as the socket accepts, and pause the handler if any is left."""
        unsent = self._unsent
        try:
            while unsent:
                sent = self._socket.send(unsent[0])
                if sent < len(unsent[0]):
                    unsent[0] = memoryview(unsent[0])[sent:]
                else:
                    unsent.popleft()
        except _NOT_READY:
            pass
        except OSError:
            unsent.clear()  # Reading fails too, but first yields any error that the broker sent.
        if self._is_paused != bool(unsent):
            self._is_paused = bool(unsent)
            events = selectors.EVENT_READ | (selectors.EVENT_WRITE if unsent else 0)
            self._selector.modify(self._socket, events, self)
            (self.handler.pause_writing if unsent else self.handler.resume_writing)()

    def receive(self) -> None:
        """Read once. A read takes whole TLS records, so no data hides from the selector."""
        try:
            data = self._socket.recv(_READ_BYTES)
        except _NOT_READY:
            return
        except OSError as error:
            self.handler.connection_lost(error)
            return
        if not data:
            self.handler.connection_lost(None)
        elif self._is_tls and len(data) == _TLS_RECORD_BYTES:
            self.handler.data_received(self._with_further_records(data))
        else:
            self.handler.data_received(data)

    def _with_further_records(self, first: bytes) -> bytes:
        records = [first]
        with suppress(OSError):  # The next read meets any failure again.
            while len(records) < _READ_BYTES // _TLS_RECORD_BYTES:
                records.append(self._socket.recv(_READ_BYTES))
        return b"".join(records)


class Poller:
    """Drives any number of sockets on one thread."""

    def __init__(self, check_interrupt: Callable[[], None]) -> None:
        """`check_interrupt` is called while a reply is awaited, and raises to end that wait."""
        self.check_interrupt = check_interrupt
        self.error: ClientError | None = None  # Set by a handler, for `poll` to raise.
        self._selector = selectors.DefaultSelector()
        self._next_tick_ns = 0

    def add(self, connected: socket.socket, handler: SocketHandler) -> SocketTransport:
        return SocketTransport(self._selector, connected, handler)

    def poll(self, until_ns: int = NO_DEADLINE_NS, descriptor: int | None = None) -> bool:
        """Wait until `until_ns`, but for at most a tick, and serve each ready socket once.

        Return whether `descriptor`, which may be a regular file, is readable.
        """
        timeout_ns, is_readable = min(max(until_ns - time.monotonic_ns(), 0), TICK_NS), False
        if descriptor is not None or 0 < timeout_ns < TICK_NS:
            # A selector refuses regular files, and rounds its timeout up to a millisecond.
            watched = [self._selector.fileno(), *([] if descriptor is None else [descriptor])]
            is_readable = descriptor in select.select(watched, [], [], timeout_ns / 1e9)[0]
            timeout_ns = 0
        for key, events in self._selector.select(timeout_ns / 1e9):
            if events & selectors.EVENT_WRITE:
                key.data.send()
            if events & selectors.EVENT_READ:
                key.data.receive()
        if (now_ns := time.monotonic_ns()) > self._next_tick_ns:
            self._next_tick_ns = now_ns + TICK_NS
            for key in list(self._selector.get_map().values()):
                key.data.handler.on_tick(now_ns)
        if self.error is not None:
            error, self.error = self.error, None
            raise error
        return is_readable

    def close(self) -> None:
        self._selector.close()
