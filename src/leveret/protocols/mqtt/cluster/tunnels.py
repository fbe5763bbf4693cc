"""Carries a connection's bytes between the node that has its socket and the node of its session.

Each end has at most one chunk in flight. The other end answers when it has room for the next.
"""

import asyncio
import contextlib
import secrets
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from msgspec import Struct

from leveret.broker.endpoint import Endpoint, TlsInfo
from leveret.broker.errors import RefusalError
from leveret.plugin import Connection, Link, Peers

_CHUNK_BYTES_MAX = 256 << 10
_CLOSE_SECONDS = 3
# Release 0.1 refuses a tunnel that names any other field.
_SOCKET_FIELDS = ("peer_host", "peer_port", "host", "port", "is_loopback", "certificate_name")
_TLS_FIELDS = ("version", "cipher", "subject", "issuer", "validity")


def endpoint_fields(endpoint: Endpoint) -> dict[str, Any]:
    """Return what the session's node needs of a socket. Its handshake fills in the rest."""
    tls = endpoint.tls and {name: getattr(endpoint.tls, name) for name in _TLS_FIELDS}
    fields = {name: getattr(endpoint, name) for name in _SOCKET_FIELDS}
    return fields | {"protocol": endpoint.protocol, "tls": tls}


class OpenTunnel(Struct):
    """The request that opens a tunnel."""

    tunnel: bytes
    endpoint: dict[str, Any]  # From `endpoint_fields`.


class TunnelChunk(Struct):
    """A chunk of a tunnel's bytes."""

    tunnel: bytes
    data: bytes  # Empty data closes the tunnel.


class TunnelEnd:
    """One end of a tunnel, as a `Link` whose peer is the other end."""

    connection: Connection

    def __init__(self, tunnels: "Tunnels", node: str, tunnel: bytes, endpoint: Endpoint) -> None:
        self._tunnels = tunnels
        self.node = node
        self.tunnel = tunnel
        self.endpoint = endpoint
        self._unsent = bytearray()
        self._is_closing = self._is_aborted = self._is_lost = False
        self._wake_pump = asyncio.Event()
        self._may_read = asyncio.Event()
        self._may_read.set()

    def write(self, parts: list[bytes | memoryview]) -> int:
        for part in parts:
            self._unsent += part
        self._wake_pump.set()
        return len(self._unsent)

    def set_reading(self, reading: bool) -> None:
        if reading or self._is_lost:
            self._may_read.set()
        else:
            self._may_read.clear()

    def close(self) -> None:
        self._is_closing = True
        self._wake_pump.set()

    def abort(self) -> None:
        """Close at once, since the last chunk may be waiting for room that never comes."""
        if not self._is_aborted and not self._is_lost:
            self._is_aborted = True
            self._tunnels.peers.spawn(self._finish())

    def receive(self, data: bytes) -> "asyncio.Future[bool] | None":
        """Feed a chunk to the connection. If reading is paused, return what delays the answer."""
        if not data:
            self.on_lost()
            return None
        self.endpoint.received_bytes += len(data)
        self.connection.feed(data)
        return None if self._may_read.is_set() else asyncio.ensure_future(self._may_read.wait())

    def on_lost(self) -> None:
        if not self._is_lost:
            self._is_lost = True
            del self._tunnels.ends[self.node, self.tunnel]
            self._wake_pump.set()
            self._may_read.set()
            self.connection.lost()
            self.endpoint.abort = None
            del self.connection  # The connection refers to this end, which would be a cycle.

    async def pump(self, opening: OpenTunnel | None) -> None:
        """Send output to the other end until the tunnel closes."""
        try:
            with contextlib.suppress(RefusalError):
                if opening is not None:
                    await self._tunnels.peers.call(self.node, "open", opening, type(None))
                await self._send_all()
        except asyncio.CancelledError:
            if not self._is_lost:
                self.connection.shut_down("its node is stopping")
            self.on_lost()
            raise
        await self._finish()

    async def _send_all(self) -> None:
        while not self._is_lost and (self._unsent or not self._is_closing):
            if not self._unsent:
                self._wake_pump.clear()
                await self._wake_pump.wait()
                continue
            data = bytes(self._unsent[:_CHUNK_BYTES_MAX])
            await self._tunnels.peers.call(
                self.node, "piece", TunnelChunk(self.tunnel, data), object
            )
            del self._unsent[: len(data)]
            self.endpoint.sent_bytes += len(data)
            if not self._unsent and not self._is_lost:
                self.connection.drained()

    async def _finish(self) -> None:
        if not self._is_lost:
            self.on_lost()
            with contextlib.suppress(RefusalError):
                await self._tunnels.peers.call(
                    self.node, "piece", TunnelChunk(self.tunnel, b""), object
                )


class LinkPipe:
    """A `Connection` that writes what it is fed to another link."""

    def __init__(self, source: Link, target: Link) -> None:
        self._source = source
        self._target = target

    def feed(self, data: bytes) -> None:
        if self._target.write([data]):
            self._source.set_reading(False)

    def drained(self) -> None:
        self._target.set_reading(True)

    def lost(self) -> None:
        self._target.close()
        asyncio.get_running_loop().call_later(_CLOSE_SECONDS, self._target.abort)

    def shut_down(self, reason: str) -> None:
        self._source.abort()


class Tunnels:
    """The tunnels that start or end on this node."""

    def __init__(self, peers: Peers, serve: Callable[[Link], Connection]) -> None:
        self.peers = peers
        self._serve = serve
        self.ends: dict[tuple[str, bytes], TunnelEnd] = {}
        peers.handle("open", OpenTunnel, self._on_open)
        peers.handle("piece", TunnelChunk, self._on_chunk)

    def open(self, node: str, socket: Link) -> Connection:
        """Open a tunnel to a node, and return the connection that the socket must feed."""
        end = self._add(node, secrets.token_bytes(12), replace(socket.endpoint, abort=None))
        end.connection = LinkPipe(end, socket)
        self.peers.spawn(end.pump(OpenTunnel(end.tunnel, endpoint_fields(end.endpoint))))
        return LinkPipe(socket, end)

    def close_all_to(self, node: str) -> None:
        for end in [end for end in self.ends.values() if end.node == node]:
            end.on_lost()

    def _add(self, node: str, tunnel: bytes, endpoint: Endpoint) -> TunnelEnd:
        end = self.ends[node, tunnel] = TunnelEnd(self, node, tunnel, endpoint)
        return end

    def _on_open(self, node: str, opening: OpenTunnel) -> None:
        fields = opening.endpoint
        fields["tls"] = fields["tls"] and TlsInfo(**fields["tls"])
        end = self._add(node, opening.tunnel, Endpoint(**fields))
        end.endpoint.received_bytes, end.endpoint.abort = 0, end.abort
        end.connection = self._serve(end)
        self.peers.spawn(end.pump(None))

    def _on_chunk(self, node: str, chunk: TunnelChunk) -> object:
        end = self.ends.get((node, chunk.tunnel))
        return None if end is None else end.receive(chunk.data)
