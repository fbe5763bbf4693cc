"""Implements `Network` with TCP sockets on the running event loop."""

import asyncio
import socket
import ssl
from collections.abc import Callable

from leveret.cluster.links.network import IncomingConnection, Network, ServerSocket

_ACCEPT_RETRY_SECONDS = 0.1


class TcpNetwork(Network):
    """The real network."""

    def bind(self, address: str, port: int) -> ServerSocket:
        family, *_, socket_address = socket.getaddrinfo(address, port, type=socket.SOCK_STREAM)[0]
        with socket.socket(family) as bound:
            bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, True)
            if family == socket.AF_INET6:
                bound.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, False)
            bound.bind(socket_address)
            bound.setblocking(False)
            return _TcpServerSocket(bound.dup())

    async def connect(
        self, host: str, port: int, protocol: asyncio.Protocol, tls: ssl.SSLContext | None
    ) -> None:
        connected = await _connect_to_any_address(host, port)
        await asyncio.get_running_loop().create_connection(
            lambda: protocol, sock=connected, ssl=tls, server_hostname="" if tls else None
        )


class _TcpServerSocket(ServerSocket):
    """Accepts by hand, so that the listener can limit connections before their TLS begins."""

    def __init__(self, bound: socket.socket) -> None:
        self._socket = bound
        self._loop = asyncio.get_running_loop()
        self.port = bound.getsockname()[1]

    def listen(self, on_accept: Callable[[IncomingConnection], None]) -> None:
        self._socket.listen()
        self._start_accepting(on_accept)

    def close(self) -> None:
        if self._socket.fileno() >= 0:
            self._loop.remove_reader(self._socket.fileno())
            self._socket.close()

    def _start_accepting(self, on_accept: Callable[[IncomingConnection], None]) -> None:
        if self._socket.fileno() >= 0:
            self._loop.add_reader(self._socket.fileno(), self._accept, on_accept)

    def _accept(self, on_accept: Callable[[IncomingConnection], None]) -> None:
        try:
            accepted, (host, *_) = self._socket.accept()
        except (BlockingIOError, ConnectionAbortedError):
            return
        except OSError:  # The process has no file descriptor to spare.
            self._loop.remove_reader(self._socket.fileno())
            self._loop.call_later(_ACCEPT_RETRY_SECONDS, self._start_accepting, on_accept)
            return
        on_accept(_TcpIncomingConnection(accepted, host))


class _TcpIncomingConnection(IncomingConnection):
    """An accepted socket. Its transport gets a duplicate, so `release` can always close it."""

    def __init__(self, accepted: socket.socket, host: str) -> None:
        self._socket = accepted
        self.host = host

    async def attach(self, protocol: asyncio.Protocol, tls: ssl.SSLContext | None) -> None:
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        loop = asyncio.get_running_loop()
        await loop.connect_accepted_socket(lambda: protocol, self._socket.dup(), ssl=tls)

    def release(self) -> None:
        self._socket.close()


async def _connect_to_any_address(host: str, port: int) -> socket.socket:
    """Try each address of `host`. Raise `ConnectionRefusedError` only if all of them refuse."""
    loop = asyncio.get_running_loop()
    failure: OSError = ConnectionRefusedError()
    addresses = await loop.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    for family, kind, protocol, _, socket_address in addresses:
        attempt = socket.socket(family, kind, protocol or socket.IPPROTO_TCP)
        try:
            attempt.setblocking(False)
            await loop.sock_connect(attempt, socket_address)
            # On loopback, TCP lets a socket connect to itself when nothing listens on the port.
            if attempt.getsockname() == attempt.getpeername():
                raise ConnectionRefusedError
            return attempt
        except BaseException as error:
            attempt.close()
            if not isinstance(error, OSError):
                raise
            if not isinstance(error, ConnectionRefusedError):
                failure = error
    raise failure
