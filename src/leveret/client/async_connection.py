"""The socket, the heartbeats and the deadlines around the AMQP client."""

import asyncio
import contextlib
import os
import ssl
from collections.abc import Callable
from typing import cast

from leveret.broker.access.users import GUEST
from leveret.client.protocol import ClientError, ClientProtocol, Event, Opened, Reply
from leveret.client.uri import Uri
from leveret.protocols.amqp091 import methods
from leveret.protocols.amqp091.methods import Method

WHOLE_BODY_BYTES_MAX = 1 << 20

_ANSWER_SECONDS = 60.0
_GOODBYE_SECONDS = 5.0
_SILENT_TICKS_MAX = 5  # Two to a heartbeat.


def ignore(events: list[Event]) -> None:
    pass


class Connection(asyncio.Protocol):
    """Every failure is a `ClientError` that names the broker."""

    def __init__(self, uri: Uri, role: str, name: str) -> None:
        self.uri = uri
        self.declared: list[str] = []  # The queues that were missing, and were declared on it.
        password = GUEST if uri.password is None else uri.password
        heartbeat_seconds = uri.heartbeat_seconds if uri.host else 0
        self.client = ClientProtocol(uri.user or GUEST, password, uri.vhost, heartbeat_seconds)
        self.client.name, self.client.whole_body_bytes_max = name, WHOLE_BODY_BYTES_MAX
        if uri.is_external:
            self.client.mechanism = "EXTERNAL"
        # Is also called, with no events, when the socket has room again.
        self.listener: Callable[[list[Event]], None] = ignore
        self.is_writable = True
        self._loop = asyncio.get_running_loop()
        self.failure: asyncio.Future[ClientError] = self._loop.create_future()
        self._role = role
        self._transport: asyncio.Transport | None = None
        self._answer: asyncio.Future[bytes | ClientError] = self._loop.create_future()
        self._awaited_id = methods.CHANNEL_OPEN_OK.id
        self._ticker: asyncio.TimerHandle | None = None
        self._silent_ticks = 0
        self._is_reading = True

    async def dial(self) -> None:
        uri = self.uri
        try:
            async with asyncio.timeout(uri.connect_seconds):
                tls = await asyncio.to_thread(uri.load_tls) if uri.is_secure else None
                name = uri.server_name() if tls else None
                await self._loop.create_connection(
                    lambda: self, uri.host, uri.port, ssl=tls, server_hostname=name
                )
        except (OSError, ValueError) as error:
            raise self.error(f"cannot connect: {_cause(error)}") from None

    async def opened(self) -> None:
        await self._await_answer(self.uri.connect_seconds)
        self._tick()

    async def call(self, method: Method, *values: object) -> bytes:
        """The payload of the answer."""
        self.client.request(method, *values)
        return await self._expect(method.id + 1, _ANSWER_SECONDS)

    async def reopen_channel(self) -> None:
        """After a call was refused."""
        self.client.open_channel()
        await self._expect(methods.CHANNEL_OPEN_OK.id, _ANSWER_SECONDS)

    async def close(self) -> None:
        """The broker's answer shows that it has seen all that was sent."""
        self.listener = ignore
        try:
            if self.client.is_open and self._transport is not None:
                self.set_reading(True)
                self.client.close()
                with contextlib.suppress(ClientError):
                    await self._expect(methods.CONNECTION_CLOSE_OK.id, _GOODBYE_SECONDS)
        finally:
            self._drop(self.error("it is closed"))

    def flush(self) -> None:
        output = self.client.output
        if output and self._transport is not None:
            self._transport.write(bytes(output))
        output.clear()

    def set_reading(self, is_reading: bool) -> None:
        if is_reading != self._is_reading and self._transport is not None:
            self._is_reading = is_reading
            (self._transport.resume_reading if is_reading else self._transport.pause_reading)()

    def error(self, problem: str, code: int = 0) -> ClientError:
        return ClientError(f"{self._role} {self.uri.shown}: {problem}", code)

    def fail(self, error: ClientError) -> None:
        """It can still be closed properly."""
        if not self.failure.done():
            self.failure.set_result(error)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self.flush()

    def data_received(self, data: bytes) -> None:
        self._silent_ticks = 0
        events: list[Event] = []
        refusal = None
        try:
            self.client.feed(data, events)
        except ClientError as error:
            refusal = self.error(str(error), error.code)
        for event in events if not self._answer.done() else ():
            if isinstance(event, Opened):
                event = Reply(methods.CHANNEL_OPEN_OK.id)
            if isinstance(event, Reply) and event.method_id == self._awaited_id:
                self._answer.set_result(event.payload)
                break
        if refusal is not None:
            self._take_refusal(refusal)
        self.listener(events)
        self.flush()

    def pause_writing(self) -> None:
        self.is_writable = False

    def resume_writing(self) -> None:
        if not self.is_writable:
            self.is_writable = True
            self._loop.call_soon(lambda: self.listener([]))

    def connection_lost(self, exc: Exception | None) -> None:
        self._drop(self.error(f"the connection was lost: {_cause(exc) if exc else 'it hung up'}"))

    def _take_refusal(self, refusal: ClientError) -> None:
        if not self.client.is_open:
            self.flush()
            self._drop(refusal)
        elif self._answer.done():
            self.fail(refusal)
        else:
            self._answer.set_result(refusal)

    async def _expect(self, method_id: int, seconds: float) -> bytes:
        if self._transport is None:
            raise _copy(self.failure.result())
        self._answer, self._awaited_id = self._loop.create_future(), method_id
        self.flush()
        return await self._await_answer(seconds)

    async def _await_answer(self, seconds: float) -> bytes:
        await asyncio.wait([self._answer], timeout=seconds)
        if not self._answer.done():
            self._drop(self.error(f"it did not answer in {seconds:g} s"))
        answer = self._answer.result()
        if isinstance(answer, ClientError):
            raise _copy(answer)
        return answer

    def _tick(self) -> None:
        if not self.client.heartbeat_s or self._transport is None:
            return
        self._silent_ticks = self._silent_ticks + 1 if self._is_reading else 0
        if self._silent_ticks > _SILENT_TICKS_MAX:
            self._drop(self.error("its heartbeats have stopped"))
            return
        if self.is_writable:
            self.client.send_heartbeat()
            self.flush()
        self._ticker = self._loop.call_later(self.client.heartbeat_s / 2, self._tick)

    def _drop(self, error: ClientError) -> None:
        transport, self._transport = self._transport, None
        self.fail(error)
        if not self._answer.done():
            self._answer.set_result(error)
        if self._ticker is not None:
            self._ticker.cancel()
            self._ticker = None
        if transport is not None:
            transport.abort()


def _copy(error: ClientError) -> ClientError:
    """Raising the one that is kept would tie it, and all its frames, to the connection."""
    return ClientError(str(error), error.code)


def _cause(error: BaseException) -> str:
    if isinstance(error, ssl.SSLCertVerificationError):
        return f"its certificate is not trusted: {error.verify_message}"
    if isinstance(error, ssl.SSLError):
        return f"TLS failed: {error.reason or error}"
    if isinstance(error, FileNotFoundError | PermissionError):
        return f"{error.strerror} (a certificate's file, or the socket)"
    if isinstance(error, OSError) and error.errno is not None and error.errno > 0:
        return os.strerror(error.errno)
    return str(error) or ("it timed out" if isinstance(error, TimeoutError) else "it hung up")
