"""The traffic link to one other node, and the frames that arrive on it.

It is never left unread for more than a turn, or one slow queue would hold up all. Credit bounds
what the other side can send.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Final, final

from librt.strings import read_i64_be, read_u32_be
from mypy_extensions import i64

from leveret.cluster.forwarding import frames
from leveret.cluster.forwarding.client.peer_client import PeerClient
from leveret.cluster.forwarding.frame_writer import FrameWriter
from leveret.cluster.forwarding.server.peer_server import PeerServer
from leveret.message.message import Message
from leveret.message.table import MalformedError
from leveret.protocols.common.connection import WORK_PER_TURN
from leveret.protocols.common.input_buffer import InputBuffer
from leveret.protocols.common.link import Link
from leveret.runtime.scheduler import WORK, PhaseTask
from leveret.storage.bodies import BodyWriter
from leveret.storage.message_codec import read_message

if TYPE_CHECKING:
    from leveret.cluster.forwarding.forwarding import Forwarding

_CHUNK_BYTES: Final = 256 << 10
_WORK_PER_QUESTION: Final = 16


@final
class ForwardingLink:
    def __init__(self, traffic: Forwarding, node: str, link: Link) -> None:
        self._traffic = traffic
        self._broker = traffic.broker
        self._link = link
        self._sender = FrameWriter(traffic.broker, link)
        self.ingress = PeerClient(traffic, node, self._sender)
        self.home = PeerServer(traffic, self._sender)
        self._input = InputBuffer()
        self._work: i64 = 0
        self._reading = True
        self._message: Message | None = None  # None also if the disk had no room for its body.
        self._writer: BodyWriter | None = None
        self._awaits_file = False
        self._resume = PhaseTask(traffic.broker.scheduler, WORK, self._next_turn)
        self._sender.send(frames.FORGET, frames.REVISION, 0, 0)

    def feed(self, data: bytes) -> None:
        if self.ingress.is_up:
            self._input.add(data)
            self._pump()

    def drained(self) -> None:
        self._sender.output.drained()

    def lost(self) -> None:
        if self.ingress.is_up:
            self._traffic.disconnect(self)
            self._resume.close()
            self._sender.stop()
            self._forget()
            self._input = InputBuffer()
            self.ingress.end()
            self.home.end()

    def abort(self) -> None:
        self._link.abort()
        self.lost()

    def _next_turn(self) -> None:
        self._work = 0
        self._pump()

    def _pump(self) -> None:
        began = self._work
        try:
            while self._work < WORK_PER_TURN and self.ingress.is_up and self._take_next():
                pass
        except MalformedError as error:
            self._broker.connection_log.warning("Dropped node %r: %s.", self.ingress.node, error)
            self.abort()
        if not self.ingress.is_up:
            return
        self.home.answer_offers()
        self._broker.dispatcher.run(self._work - began)
        reading = self._work < WORK_PER_TURN
        if not reading:
            self._resume.schedule()
        if reading != self._reading:
            self._reading = reading
            self._link.set_reading(reading)

    def _take_next(self) -> bool:
        source = self._input
        if not source.ensure(frames.HEADER_BYTES):
            return False
        length = i64(read_u32_be(source.data, source.offset + 1))
        if length > frames.TAIL_BYTES_MAX:
            raise MalformedError(f"it sent a frame of {length} bytes")
        if not source.ensure(frames.HEADER_BYTES + length):
            return False
        data, at = source.data, source.offset
        tail_at = at + frames.HEADER_BYTES
        source.offset = tail_at + length
        kind: i64 = data[at]
        a, b, c = read_i64_be(data, at + 5), read_i64_be(data, at + 13), read_i64_be(data, at + 21)
        self._work += 1 + (length >> 8)
        if kind == frames.OFFER:
            self.home.offer(a, b, c, self._take_message(data, tail_at, length))
        elif kind == frames.DELIVER:
            self.ingress.deliver(a, b, c, self._take_message(data, tail_at, length))
        elif kind == frames.SETTLE:
            self._work += c >> frames.LOW_BITS
            self.home.settle(a, b, c >> frames.LOW_BITS, c & frames.LOW_MASK)
        elif kind == frames.STAGE_OFFER:
            self.home.staging(a).offer(b, c != 0, self._take_message(data, tail_at, length))
        else:
            self._take_other(kind, a, b, c, data[tail_at : tail_at + length])
        return True

    def _take_other(self, kind: i64, a: i64, b: i64, c: i64, tail: bytes) -> None:
        if kind == frames.FILE:
            self._forget()
            self._writer, self._awaits_file = self._broker.store.bodies.create(a), True
        elif kind == frames.PIECE:
            self._write_piece(tail)
        elif kind == frames.FORGET:
            self._forget()
            if a:
                self.ingress.peer_revision = self.home.peer_revision = a
        elif kind < frames.OFFER:
            self.ingress.receive(kind, a, b, c, tail)
        else:
            if kind >= frames.COUNT:  # Batching must not show.
                self._work += _WORK_PER_QUESTION
                self._broker.dispatcher.run(self._work)
            self.home.receive(kind, a, b, c, tail)

    def _take_message(self, data: bytes, at: i64, length: i64) -> Message | None:
        if not length:
            return self._message
        message = read_message(data, at, self._broker.store.bodies)
        if not self._awaits_file:
            self._forget()
        elif self._writer is None:
            self._awaits_file = False
            return None
        else:
            message.file, self._awaits_file = self._writer.file, False
        persistent = message.persistent  # A parked message may be, whatever its properties say.
        message.scan()
        self._message, message.persistent = message, persistent
        return message

    def _write_piece(self, piece: bytes) -> None:
        for at in range(0, len(piece), _CHUNK_BYTES):
            if self._writer is not None and not self._writer.write(piece[at : at + _CHUNK_BYTES]):
                self._forget()

    def _forget(self) -> None:
        if self._writer is not None:
            self._broker.store.bodies.release(self._writer.file)
        self._message = self._writer = None
