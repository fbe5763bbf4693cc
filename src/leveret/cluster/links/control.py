"""The control link: messages, calls and streamed answers between two nodes, by topic.

A frame is its length in four bytes, and a `Frame` in MessagePack.
"""

import asyncio
import inspect
import logging
from collections import deque
from collections.abc import AsyncGenerator, Awaitable, Callable
from dataclasses import dataclass
from enum import IntEnum
from itertools import count
from typing import Any, Final

import msgspec
from msgspec import Raw, Struct

from leveret.broker.errors import RefusalError, ReplyCode
from leveret.broker.faults import stop_if_fatal
from leveret.cluster.errors import LinkError, PeerDownError
from leveret.cluster.links.connection import PeerConnection
from leveret.cluster.metadata.mirror import MetadataMirror
from leveret.cluster.tasks import Signal, Tasks

MESSAGE_BYTES_MAX: Final = 16 << 20

_FRAME_BYTES_MAX = MESSAGE_BYTES_MAX + 1024
_BACKLOG_BYTES_MAX = 128 << 20  # Unsent, and likewise held for a revision. More ends the link.
_HELD_OVERHEAD_BYTES = 256
_HELD_PER_TURN = 256
_BATCH_BYTES = 64 << 10

_log = logging.getLogger("leveret.cluster")


class FrameKind(IntEnum):
    SEND = 0
    CALL = 1
    NEXT = 2  # Asks for a further part of a streamed answer.
    CANCEL = 3
    ANSWER = 4
    PART = 5
    REFUSAL = 6


class Frame(Struct, array_like=True):
    kind: FrameKind
    call: int
    topic: str
    revision: int  # That the sender had applied.
    body: Raw


@dataclass(frozen=True)
class Topic:
    decode: Callable[[Raw], Any]
    handle: Callable[[Any, Any], Any]
    in_step: bool


_frames = msgspec.msgpack.Decoder(Frame)


def encode(message: object) -> Raw:
    body = msgspec.msgpack.encode(message)
    if len(body) > MESSAGE_BYTES_MAX:
        raise RefusalError(
            ReplyCode.RESOURCE_ERROR,
            f"a message between nodes has {len(body)} bytes, over {MESSAGE_BYTES_MAX}",
        )
    return Raw(body)


EMPTY_BODY: Final = encode(None)


class ControlLink:
    def __init__(
        self,
        stream: PeerConnection,
        name: str,
        peer: object,  # What the handlers are given.
        topics: dict[str, Topic],
        mirror: MetadataMirror,
        tasks: Tasks,
    ) -> None:
        self.connection = stream
        self._name, self._peer = name, peer
        self._topics = topics
        self._mirror = mirror
        self._tasks = tasks
        self._input = bytearray()
        self._output: list[bytes | memoryview] = []
        self._output_bytes = 0
        self._is_full = False
        self._room = Signal()
        self._numbers = count(1)
        self._calls: dict[int, asyncio.Future[Frame | None]] = {}
        self._streams: dict[int, AsyncGenerator[object]] = {}
        self._held: deque[Frame] = deque()
        self._held_bytes = 0
        self._releasing: asyncio.Task[None] | None = None

    def send(self, topic: str, body: Raw) -> None:
        self._put(FrameKind.SEND, 0, body, topic)

    async def call(self, topic: str, body: Raw) -> Raw:
        return (await self._ask(FrameKind.CALL, next(self._numbers), body, topic)).body

    async def call_stream(self, topic: str, body: Raw) -> AsyncGenerator[Raw]:
        """Each is made when it is asked for, so neither end holds more than one."""
        number = next(self._numbers)
        try:
            frame = await self._ask(FrameKind.CALL, number, body, topic)
            while frame.kind is FrameKind.PART:
                yield frame.body
                frame = await self._ask(FrameKind.NEXT, number, EMPTY_BODY)
        finally:
            self._put(FrameKind.CANCEL, number, EMPTY_BODY)

    async def wait_writable(self) -> None:
        await self._room.until(lambda: not self._is_full or self.connection.is_lost)

    def flush(self) -> None:
        parts, self._output, self._output_bytes = self._output, [], 0
        if parts:
            unsent = self.connection.write(parts)
            self._is_full = unsent > 0
            if unsent > _BACKLOG_BYTES_MAX:
                _log.warning("Closed the link with node %r: it does not read.", self._name)
                self.connection.abort()

    def feed(self, data: bytes) -> None:
        buffer, at = self._input, 0
        buffer += data
        while len(buffer) - at >= 4 and not self.connection.is_lost:
            size = int.from_bytes(buffer[at : at + 4])
            if size > _FRAME_BYTES_MAX:
                raise LinkError(f"it sent a frame of {size} bytes")
            if len(buffer) - at - 4 < size:
                break
            try:
                frame = _frames.decode(buffer[at + 4 : at + 4 + size])
            except (ValueError, msgspec.DecodeError, RecursionError):
                raise LinkError("it sent a malformed frame") from None
            at += 4 + size
            self._receive(frame)
        del buffer[:at]

    def drained(self) -> None:
        self._is_full = False
        self._room.fire()

    def lost(self) -> None:
        for waiter in self._calls.values():
            if not waiter.done():
                waiter.set_result(None)
        if self._releasing is not None:
            self._releasing.cancel()
        self._held.clear()
        self._streams.clear()  # The loop closes a generator that is dropped.
        self._room.fire()

    async def _ask(self, kind: FrameKind, number: int, body: Raw, topic: str = "") -> Frame:
        if self.connection.is_lost:
            raise PeerDownError(self._name)
        self._calls[number] = waiter = asyncio.get_running_loop().create_future()
        self._put(kind, number, body, topic)
        try:
            frame: Frame | None = await waiter
        finally:
            del self._calls[number]
        if frame is None:
            raise PeerDownError(self._name)
        if frame.kind is FrameKind.REFUSAL:
            raise RefusalError(*_decode_refusal(frame.body))
        return frame

    def _put(self, kind: FrameKind, number: int, body: Raw, topic: str = "") -> None:
        if self.connection.is_lost:
            return
        frame = msgspec.msgpack.encode(Frame(kind, number, topic, self._mirror.changed_at, body))
        if not self._output:
            asyncio.get_running_loop().call_soon(self.flush)
        self._output.append(len(frame).to_bytes(4) + frame)
        self._output_bytes += len(frame)
        if self._output_bytes > _BATCH_BYTES:
            self.flush()

    def _receive(self, frame: Frame) -> None:
        if frame.kind >= FrameKind.ANSWER:
            if (waiter := self._calls.get(frame.call)) is not None and not waiter.done():
                waiter.set_result(frame)
        elif frame.kind is FrameKind.CANCEL:
            if self._streams.pop(frame.call, None) is None and self._held:
                self._hold(frame)  # Behind its call.
        elif frame.kind is FrameKind.NEXT:
            if frame.call in self._streams:
                self._tasks.spawn(self._answer_part(frame.call, self._streams[frame.call]))
        elif (topic := self._topics.get(frame.topic)) is None:  # It runs a later release.
            refusal = RefusalError(
                ReplyCode.NOT_IMPLEMENTED, f"a node does not know {frame.topic!r}"
            )
            self._refuse(frame.call, refusal)
        elif topic.in_step and (self._held or frame.revision > self._mirror.revision):
            self._hold(frame)
        else:
            self._handle(frame)

    def _hold(self, frame: Frame) -> None:
        self._held.append(frame)
        self._held_bytes += len(frame.body) + _HELD_OVERHEAD_BYTES
        if self._held_bytes > _BACKLOG_BYTES_MAX:
            raise LinkError("too many of its messages wait for this node to catch up with etcd")
        if self._releasing is None:
            self._releasing = self._tasks.spawn(self._release_held())

    async def _release_held(self) -> None:
        for released in count(1):
            if not self._held or self._tasks.host.is_halted():
                break
            await self._mirror.wait_applied(self._held[0].revision)
            frame = self._held.popleft()
            self._held_bytes -= len(frame.body) + _HELD_OVERHEAD_BYTES
            self._tasks.host.scheduler.read_clock()
            if frame.kind is FrameKind.CANCEL:
                self._streams.pop(frame.call, None)
            else:
                self._handle(frame)
            if released % _HELD_PER_TURN == 0:
                await asyncio.sleep(0)
        self._releasing = None

    def _handle(self, frame: Frame) -> None:
        topic = self._topics[frame.topic]
        try:
            result = topic.handle(self._peer, topic.decode(frame.body))
            if isinstance(result, AsyncGenerator):
                self._streams[frame.call] = result
                self._tasks.spawn(self._answer_part(frame.call, result))
            elif inspect.isawaitable(result):
                self._tasks.spawn(self._answer_later(frame.call, result))
            elif frame.call:
                self._put(FrameKind.ANSWER, frame.call, encode(result))
        except Exception as error:
            self._refuse(frame.call, error)

    async def _answer_later(self, number: int, answer: Awaitable[object]) -> None:
        try:
            result = await answer
            if number:
                self._put(FrameKind.ANSWER, number, encode(result))
        except Exception as error:
            self._refuse(number, error)

    async def _answer_part(self, number: int, parts: AsyncGenerator[object]) -> None:
        try:
            self._put(FrameKind.PART, number, encode(await anext(parts)))
        except StopAsyncIteration:
            self._put(FrameKind.ANSWER, number, EMPTY_BODY)
        except Exception as error:
            self._refuse(number, error)

    def _refuse(self, number: int, error: Exception) -> None:
        if stop_if_fatal(self._tasks.host.scheduler, error):
            return
        if not isinstance(error, RefusalError):
            _log.error("A fault in Leveret on a message of node %r.", self._name, exc_info=error)
            error = RefusalError(ReplyCode.INTERNAL_ERROR, "a fault on another node; see its log")
            if not number:
                self.connection.abort()  # On the next link the peer sends all of its state again.
        if number:
            detail = error.detail.encode(errors="surrogateescape")
            self._put(FrameKind.REFUSAL, number, encode((error.code, detail)))


def _decode_refusal(body: Raw) -> tuple[ReplyCode, str]:
    code, detail = msgspec.msgpack.decode(body, type=tuple[ReplyCode, bytes])
    return code, detail.decode(errors="surrogateescape")
