"""The interface through which links get their connections. `tcp.py` implements it."""

import asyncio
import ssl
from abc import ABC, abstractmethod
from collections.abc import Callable


class IncomingConnection(ABC):
    """A connection that has been accepted, and has no protocol yet."""

    host: str  # The address that it came from.

    @abstractmethod
    async def attach(self, protocol: asyncio.Protocol, tls: ssl.SSLContext | None) -> None:
        """Complete TLS, if any, and give the connection to `protocol`."""

    @abstractmethod
    def release(self) -> None:
        """Close the connection, unless it has been given to a protocol."""


class ServerSocket(ABC):
    """A bound port. It refuses connections before `listen` and after `close`."""

    port: int

    @abstractmethod
    def listen(self, on_accept: Callable[[IncomingConnection], None]) -> None: ...

    @abstractmethod
    def close(self) -> None:
        """Free the port. A second call does nothing."""


class Network(ABC):
    """Opens the connections between nodes. Failures are raised as `OSError`."""

    @abstractmethod
    def bind(self, address: str, port: int) -> ServerSocket:
        """Reserve a port. Port 0 means any free one."""

    @abstractmethod
    async def connect(
        self, host: str, port: int, protocol: asyncio.Protocol, tls: ssl.SSLContext | None
    ) -> None:
        """Connect `protocol` to a port. Raise `ConnectionRefusedError` if nothing listens."""
