"""The socket under a link: read piece by piece in the handshake, then handed to a `Receiver`."""

import asyncio
import ipaddress
import logging
import ssl
from collections.abc import Callable
from typing import Protocol, cast

from leveret.broker.endpoint import Endpoint
from leveret.broker.faults import stop_if_fatal
from leveret.cluster.errors import LinkError
from leveret.cluster.tasks import BrokerHost, Signal
from leveret.cluster.tls import fingerprint

_EARLY_BYTES_MAX = 4096

_log = logging.getLogger("leveret.cluster")


def is_loopback(address: str) -> bool:
    """A listener on `::` sees IPv4 addresses in IPv6's form."""
    parsed = ipaddress.ip_address(address)
    return (getattr(parsed, "ipv4_mapped", None) or parsed).is_loopback


class Receiver(Protocol):
    def feed(self, data: bytes) -> None: ...

    def drained(self) -> None: ...

    def lost(self) -> None: ...


class PeerConnection(asyncio.Protocol):
    """It is a `wire.Link` too."""

    def __init__(self, loop: BrokerHost) -> None:
        self._loop = loop
        self.scheduler = loop.scheduler
        self._receiver: Receiver | None = None
        self._on_end: Callable[[], None] | None = None
        self._early = bytearray()
        self._changed = Signal()
        self._is_fed = False
        self._is_full = False
        self._transport: asyncio.Transport | None = None
        self.endpoint = Endpoint("", 0, "", 0, False)
        self._silent_seconds = 0.0
        self.is_reading = True
        self.is_lost = False
        self.was_closed_by_peer = False
        self.peer_fingerprint = b""  # Of its certificate.

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        peer, own = transport.get_extra_info("peername"), transport.get_extra_info("sockname")
        if not peer or not own or self.is_lost:
            self._transport.abort()
            return
        self.endpoint = Endpoint(peer[0], peer[1], own[0], own[1], is_loopback(peer[0]))
        self._adopt(self._transport)

    def data_received(self, data: bytes) -> None:
        self._silent_seconds = 0
        if self._receiver is not None and self._is_fed:
            self.endpoint.received_bytes += len(data)
            self._call(self._receiver.feed, data)
        elif not self.is_lost:
            self._early += data
            if len(self._early) > _EARLY_BYTES_MAX:
                self.set_reading(False)
            self._changed.fire()

    def pause_writing(self) -> None:
        self._is_full = True

    def resume_writing(self) -> None:
        self._is_full = False
        if self._receiver is not None:
            self._call(self._receiver.drained)

    def connection_lost(self, exc: Exception | None) -> None:
        if not self.is_lost:
            ended = ConnectionResetError | BrokenPipeError | ssl.SSLEOFError
            self.was_closed_by_peer = exc is None or isinstance(exc, ended)
            self._end()

    async def read(self, size: int) -> bytes:
        await self._changed.until(lambda: len(self._early) >= size or self.is_lost)
        if len(self._early) < size:
            raise ConnectionResetError("it closed the connection")
        data = bytes(self._early[:size])
        del self._early[:size]
        return data

    async def start_tls(self, context: ssl.SSLContext, is_listener: bool) -> None:
        if self._early:  # It would pass for something that came under TLS.
            raise LinkError("its handshake is malformed")
        secure, plain = None, self._transport
        if plain is not None and not plain.is_closing():
            loop = asyncio.get_running_loop()
            secure = await loop.start_tls(plain, self, context, server_side=is_listener)
        if secure is None or secure.is_closing():
            raise ConnectionResetError("it closed the connection")
        self._adopt(secure)

    def attach(self, receiver: Receiver, on_end: Callable[[], None]) -> None:
        """`on_end` follows the receiver's `lost`."""
        self._receiver, self._on_end = receiver, on_end
        asyncio.get_running_loop().call_soon(self._resume)

    def write(self, parts: list[bytes | memoryview]) -> int:
        if self._transport is None or self._transport.is_closing():
            return 1
        self.endpoint.sent_bytes += sum(map(len, parts))
        if parts:
            self._transport.writelines(parts)
        return self._transport.get_write_buffer_size() if self._is_full else 0

    def set_reading(self, reading: bool) -> None:
        self.is_reading = reading
        if self._transport is not None and not self._transport.is_closing():
            if reading:
                self._transport.resume_reading()
            else:
                self._transport.pause_reading()

    def close(self) -> None:
        if self._transport is not None:
            self._transport.close()

    def abort(self) -> None:
        if self._transport is not None:
            self._transport.abort()

    def drop(self) -> None:
        """Abort, and tell the receiver at once."""
        self.abort()
        self._end()

    def add_silence(self, seconds: float, is_due: bool = True) -> float:
        """Returns for how long nothing has come although something was due."""
        self._silent_seconds = self._silent_seconds + seconds if is_due and self.is_reading else 0
        return self._silent_seconds

    async def wait_closed(self) -> None:
        await self._changed.until(lambda: self.is_lost)

    def _adopt(self, transport: asyncio.Transport) -> None:
        self._transport = transport
        transport.set_write_buffer_limits(1, 0)
        secure = transport.get_extra_info("ssl_object")
        if secure is not None and (certificate := secure.getpeercert(binary_form=True)):
            self.peer_fingerprint = fingerprint(certificate)

    def _resume(self) -> None:
        """Only now, so that whoever handed it over has finished setting up."""
        early, self._early = bytes(self._early), bytearray()
        self._is_fed = True
        self.set_reading(True)
        if early:
            self.data_received(early)

    def _end(self) -> None:
        self.is_lost = True
        receiver, on_end, self._receiver, self._on_end = self._receiver, self._on_end, None, None
        if receiver is not None and on_end is not None:
            self._loop.scheduler.read_clock()
            self._loop.guard(receiver.lost)
            on_end()
        self._changed.fire()

    def _call(self, action: Callable[..., None], *arguments: bytes) -> None:
        if self._loop.is_halted():
            return
        self._loop.scheduler.read_clock()
        try:
            action(*arguments)
        except LinkError as error:
            _log.warning("Closed the link with %s: %s.", self.endpoint.peer(), error)
            self.drop()
        except BaseException as error:
            if not stop_if_fatal(self._loop.scheduler, error):
                _log.exception("A fault in Leveret ended the link with %s.", self.endpoint.peer())
            self.drop()
            if not isinstance(error, Exception):
                raise
