"""The interface for protocols: the ports to listen on, and the two ways to serve a socket."""

from dataclasses import astuple, dataclass
from typing import Protocol

from leveret.broker.link import Link
from leveret.plugin.channels import Channel
from leveret.plugin.runtime import Runtime

__all__ = ["Connection", "Link", "Peer", "Ports"]


@dataclass(frozen=True)
class Ports:
    """The ports of a protocol. None is not listened on, and 0 takes a free port.

    An instance is true if any port is set.
    """

    port: int | None = None
    tls_port: int | None = None
    websocket_port: int | None = None
    websocket_tls_port: int | None = None

    def __bool__(self) -> bool:
        return any(port is not None for port in astuple(self))


class Peer(Protocol):
    """The client of a stream protocol.

    Once the client has gone, reading raises `EOFError` and sending raises `ConnectionError`.
    Neither need be caught.
    """

    @property
    def host(self) -> str: ...

    @property
    def runtime(self) -> Runtime: ...

    async def read_line(self) -> bytes:
        """Read a line, including its line feed. A line of more than 64 KiB is refused."""

    async def read(self, size: int) -> bytes:
        """Read exactly `size` bytes."""

    async def send(self, data: bytes) -> None:
        """Send bytes, and wait if the client is not reading them."""

    async def log_in(self, name: str, password: str, vhost: str = "/") -> Channel:
        """Log in and return a channel, or raise `RefusalError`.

        The connection is then listed as one of that user's.
        """


class Connection(Protocol):
    """The object that serves one socket, made from the broker and a `Link`.

    If one of its methods raises, only this connection ends.
    """

    def feed(self, data: bytes, /) -> None:
        """Handle received bytes, which may be split anywhere."""

    def drained(self) -> None:
        """Resume writing: all the output that `Link.write` reported as unsent has been sent."""

    def lost(self) -> None:
        """Clean up after the socket has closed. This is the last call."""

    def shut_down(self, reason: str, /) -> None:
        """Tell the peer why, if the protocol can, and close."""
