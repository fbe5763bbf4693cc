"""The control link: messages, calls and streamed replies between two nodes, by topic."""

import asyncio
import inspect
import logging
from collections import deque
from collections.abc import AsyncGenerator, Awaitable, Callable
from dataclasses import dataclass
from itertools import count
from typing import Any

from msgspec import Raw

from leveret.broker.errors import RefusalError, ReplyCode
from leveret.broker.faults import stop_if_fatal
from leveret.cluster.errors import LinkError, PeerDownError
from leveret.cluster.links.connection import PeerConnection
from leveret.cluster.links.control_frames import (
    EMPTY_BODY,
    Frame,
    FrameKind,
    decode_refusal,
    encode,
    encode_frame,
    encode_refusal,
    pop_frame,
)
from leveret.cluster.metadata.mirror import MetadataMirror
from leveret.cluster.tasks import Signal, Tasks

# The link ends if more than this is unsent, or is held until the mirror catches up.
_BACKLOG_BYTES_MAX = 128 << 20
_HELD_OVERHEAD_BYTES = 256
_RELEASES_PER_TURN = 256
_BATCH_BYTES = 64 << 10

_log = logging.getLogger("leveret.cluster")


@dataclass(frozen=True)
class Topic:
    """How the messages of one topic are decoded and handled. See `Members.handle`."""

    decode: Callable[[Raw], Any]
    handle: Callable[[Any, Any], Any]
    after_metadata: bool


class ControlLink:
    """Both directions of one control connection. It is that connection's `Receiver`."""

    def __init__(
        self,
        connection: PeerConnection,
        *,
        peer_name: str,
        peer: object,  # The first argument of every handler.
        topics: dict[str, Topic],
        mirror: MetadataMirror,
        tasks: Tasks,
    ) -> None:
        self.connection = connection
        self._peer_name, self._peer = peer_name, peer
        self._topics = topics
        self._mirror = mirror
        self._tasks = tasks
        self._input = bytearray()
        self._output: list[bytes | memoryview] = []
        self._output_bytes = 0
        self._is_writable = True
        self._became_writable = Signal()
        self._call_ids = count(1)
        self._awaited_replies: dict[int, asyncio.Future[Frame | None]] = {}  # By call id.
        self._streamed_replies: dict[int, AsyncGenerator[object]] = {}  # By the peer's call id.
        self._held: deque[Frame] = deque()  # They wait for the mirror to reach their revisions.
        self._held_bytes = 0
        self._release_task: asyncio.Task[None] | None = None

    # Sending

    def send(self, topic: str, body: Raw) -> None:
        self._write(FrameKind.SEND, 0, body, topic)

    async def call(self, topic: str, body: Raw) -> Raw:
        return (await self._request(FrameKind.CALL, next(self._call_ids), body, topic)).body

    async def call_stream(self, topic: str, body: Raw) -> AsyncGenerator[Raw]:
        """Yield the parts of a streamed reply. Each is made on demand, so none pile up."""
        call_id = next(self._call_ids)
        try:
            frame = await self._request(FrameKind.CALL, call_id, body, topic)
            while frame.kind is FrameKind.PART:
                yield frame.body
                frame = await self._request(FrameKind.NEXT, call_id, EMPTY_BODY)
        finally:
            self._write(FrameKind.CANCEL, call_id, EMPTY_BODY)

    async def wait_writable(self) -> None:
        """Wait until the connection has sent what it was given, or has ended."""
        await self._became_writable.until(lambda: self._is_writable or self.connection.is_lost)

    def flush(self) -> None:
        """Write the frames of this turn to the connection now, rather than in the next turn."""
        parts, self._output, self._output_bytes = self._output, [], 0
        if parts:
            unsent_bytes = self.connection.write(parts)
            self._is_writable = not unsent_bytes
            if unsent_bytes > _BACKLOG_BYTES_MAX:
                _log.warning("Closed the link with node %r: it stopped reading.", self._peer_name)
                self.connection.abort()

    async def _request(self, kind: FrameKind, call_id: int, body: Raw, topic: str = "") -> Frame:
        """Send a frame, and return the peer's reply to it."""
        if self.connection.is_lost:
            raise PeerDownError(self._peer_name)
        self._awaited_replies[call_id] = waiter = asyncio.get_running_loop().create_future()
        self._write(kind, call_id, body, topic)
        try:
            reply: Frame | None = await waiter
        finally:
            del self._awaited_replies[call_id]
        if reply is None:
            raise PeerDownError(self._peer_name)
        if reply.kind is FrameKind.REFUSAL:
            raise decode_refusal(reply.body)
        return reply

    def _write(self, kind: FrameKind, call_id: int, body: Raw, topic: str = "") -> None:
        if self.connection.is_lost:
            return
        encoded = encode_frame(Frame(kind, call_id, topic, self._mirror.changed_at, body))
        if not self._output:
            asyncio.get_running_loop().call_soon(self.flush)
        self._output.append(encoded)
        self._output_bytes += len(encoded)
        if self._output_bytes > _BATCH_BYTES:
            self.flush()

    # Receiving

    def feed(self, data: bytes) -> None:
        self._input += data
        while not self.connection.is_lost and (frame := pop_frame(self._input)) is not None:
            self._receive(frame)

    def drained(self) -> None:
        self._is_writable = True
        self._became_writable.fire()

    def lost(self) -> None:
        for waiter in self._awaited_replies.values():
            if not waiter.done():
                waiter.set_result(None)
        if self._release_task is not None:
            self._release_task.cancel()
        self._held.clear()
        self._streamed_replies.clear()  # The event loop closes a generator that is dropped.
        self._became_writable.fire()

    def _receive(self, frame: Frame) -> None:
        if frame.kind in (FrameKind.REPLY, FrameKind.PART, FrameKind.REFUSAL):
            waiter = self._awaited_replies.get(frame.call_id)
            if waiter is not None and not waiter.done():
                waiter.set_result(frame)
        elif frame.kind is FrameKind.CANCEL:
            if self._streamed_replies.pop(frame.call_id, None) is None and self._held:
                self._hold(frame)  # Its call may still be held.
        elif frame.kind is FrameKind.NEXT:
            if (parts := self._streamed_replies.get(frame.call_id)) is not None:
                self._tasks.spawn(self._reply_with_next_part(frame.call_id, parts))
        elif (topic := self._topics.get(frame.topic)) is None:  # The peer runs a later release.
            refusal = RefusalError(
                ReplyCode.NOT_IMPLEMENTED, f"a node does not know {frame.topic!r}"
            )
            self._refuse(frame.call_id, refusal)
        elif topic.after_metadata and (self._held or frame.revision > self._mirror.revision):
            self._hold(frame)
        else:
            self._handle(frame)

    def _hold(self, frame: Frame) -> None:
        self._held.append(frame)
        self._held_bytes += len(frame.body) + _HELD_OVERHEAD_BYTES
        if self._held_bytes > _BACKLOG_BYTES_MAX:
            raise LinkError("too many of its messages wait for this node to catch up with etcd")
        if self._release_task is None:
            self._release_task = self._tasks.spawn(self._release_held())

    async def _release_held(self) -> None:
        """Handle the held frames in order, each once the mirror has reached its revision."""
        for released in count(1):
            if not self._held or self._tasks.host.is_halted():
                break
            await self._mirror.wait_applied(self._held[0].revision)
            frame = self._held.popleft()
            self._held_bytes -= len(frame.body) + _HELD_OVERHEAD_BYTES
            self._tasks.scheduler.read_clock()
            if frame.kind is FrameKind.CANCEL:
                self._streamed_replies.pop(frame.call_id, None)
            else:
                self._handle(frame)
            if released % _RELEASES_PER_TURN == 0:
                await asyncio.sleep(0)
        self._release_task = None

    def _handle(self, frame: Frame) -> None:
        topic = self._topics[frame.topic]
        try:
            result = topic.handle(self._peer, topic.decode(frame.body))
            if isinstance(result, AsyncGenerator):
                self._streamed_replies[frame.call_id] = result
                self._tasks.spawn(self._reply_with_next_part(frame.call_id, result))
            elif inspect.isawaitable(result):
                self._tasks.spawn(self._reply_when_done(frame.call_id, result))
            elif frame.call_id:
                self._write(FrameKind.REPLY, frame.call_id, encode(result))
        except Exception as error:
            self._refuse(frame.call_id, error)

    async def _reply_when_done(self, call_id: int, work: Awaitable[object]) -> None:
        try:
            result = await work
            if call_id:
                self._write(FrameKind.REPLY, call_id, encode(result))
        except Exception as error:
            self._refuse(call_id, error)

    async def _reply_with_next_part(self, call_id: int, parts: AsyncGenerator[object]) -> None:
        try:
            self._write(FrameKind.PART, call_id, encode(await anext(parts)))
        except StopAsyncIteration:
            self._write(FrameKind.REPLY, call_id, EMPTY_BODY)
        except Exception as error:
            self._refuse(call_id, error)

    def _refuse(self, call_id: int, error: Exception) -> None:
        """Pass a handler's error to the caller. A bug is logged here, and may stop the broker."""
        if stop_if_fatal(self._tasks.scheduler, error):
            return
        if not isinstance(error, RefusalError):
            _log.error(
                "Internal error while handling a message from node %r.",
                self._peer_name,
                exc_info=error,
            )
            error = RefusalError(ReplyCode.INTERNAL_ERROR, "a fault on another node; see its log")
            if not call_id:
                self.connection.abort()  # On the next link the peer sends all its state again.
        if call_id:
            self._write(FrameKind.REFUSAL, call_id, encode_refusal(error))
