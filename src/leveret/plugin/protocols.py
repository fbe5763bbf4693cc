"""A protocol: the ports that it listens on, and what is made of each socket."""

from dataclasses import astuple, dataclass
from typing import Protocol

from leveret.plugin.channels import Channel
from leveret.plugin.runtime import Runtime
from leveret.protocols.common.link import Link

__all__ = ["Connection", "Link", "Peer", "Ports"]


@dataclass(frozen=True)
class Ports:
    """None is not listened on, and 0 takes a free port. True if any is set."""

    port: int | None = None
    tls_port: int | None = None
    websocket_port: int | None = None
    websocket_tls_port: int | None = None

    def __bool__(self) -> bool:
        return any(port is not None for port in astuple(self))


class Peer(Protocol):
    """The other end of a connection. Once it has gone, reading raises `EOFError`, and sending
    raises `ConnectionError`. Neither need be caught.
    """

    @property
    def host(self) -> str: ...

    @property
    def runtime(self) -> Runtime: ...

    async def read_line(self) -> bytes:
        """With its line feed. One of more than 64 KiB is refused."""

    async def read(self, size: int) -> bytes:
        """Exactly that many bytes."""

    async def send(self, data: bytes) -> None:
        """Waits while the peer is not reading."""

    async def log_in(self, name: str, password: str, vhost: str = "/") -> Channel:
        """Lists it as a connection of that user, or raises `RefusalError`."""


class Connection(Protocol):
    """Made from the broker and a `Link`. If one of these raises, only this connection ends."""

    def feed(self, data: bytes, /) -> None:
        """Bytes have come, cut anywhere."""

    def drained(self) -> None:
        """All that `Link.write` said was waiting has been sent."""

    def lost(self) -> None:
        """The socket has closed. This is the last call."""

    def shut_down(self, reason: str, /) -> None:
        """Tell the peer why, if the protocol can, and close."""
