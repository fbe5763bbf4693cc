"""The replication link to one other node. A message's body files go ahead of it."""

import struct
from collections.abc import Callable

import msgspec

from leveret.broker.broker import Broker
from leveret.cluster.replication.protocol.messages import Entry, Final, Message, Operations, Part
from leveret.message import message
from leveret.runtime.pending import do_nothing
from leveret.storage.backlog import Backlog
from leveret.storage.bodies import BodyWriter
from leveret.wire.input import Input
from leveret.wire.link import Link
from leveret.wire.output import Output

_HEADER = struct.Struct(">BIqq")  # The kind, the length of what follows, and two numbers.
_MESSAGE, _FILE, _PIECE = range(3)
_LENGTH_MAX = 1 << 30  # One entry holds a whole transaction.
_CHUNK_BYTES = 256 << 10
_DECODER = msgspec.msgpack.Decoder(Message)


class ReplicationLink:
    """`receive` gets the id of a queue and a message, or None if this disk had no room for it."""

    def __init__(
        self,
        broker: Broker,
        link: Link,
        receive: Callable[[int, Message | None], None],
        on_lost: Callable[[], None],
    ) -> None:
        self._bodies = broker.store.bodies
        self._link = link
        self._receive = receive
        self._on_lost = on_lost
        self.output = Output(broker, link, do_nothing)
        self._input = Input()
        self._is_up = True
        self._files: dict[int, BodyWriter] = {}  # By their ids at the sender.
        self._writer: BodyWriter | None = None
        self._is_disk_full = False

    def send(self, queue_id: int, sent: Message, source: Backlog | None) -> None:
        """`source` is told if one of its body files is damaged."""
        operations = _operations_in(sent)
        for file_id in operations.files if operations else ():
            carrier = message.Message(b"", b"", b"")
            carrier.file = file = self._bodies.files[file_id]
            self.output.send(_HEADER.pack(_FILE, 0, file_id, file.size))
            self.output.send_framed_body(carrier, source, _as_piece)
        body = msgspec.msgpack.encode(sent)
        self.output.send(_HEADER.pack(_MESSAGE, len(body), queue_id, 0))
        self.output.send_body(message.Message(b"", b"", body), None)

    def feed(self, data: bytes) -> None:
        source = self._input
        source.add(data)
        while self._is_up and source.require(_HEADER.size):
            kind, length, first, second = _HEADER.unpack_from(source.data, source.at)
            if length > _LENGTH_MAX:
                self._link.abort()
                return
            if not source.require(_HEADER.size + length):
                return
            start = source.at + _HEADER.size
            source.at = start + length
            body = memoryview(source.data)[start : start + length]
            if kind == _MESSAGE:
                self._take_message(first, _DECODER.decode(body))
            elif kind == _FILE:
                self._writer = self._files[first] = self._bodies.create(second)
            else:
                self._take_piece(body)

    def drained(self) -> None:
        self.output.drained()

    def lost(self) -> None:
        if self._is_up:
            self._is_up = False
            self.output.discard()
            self._release_files()
            self._on_lost()

    def _take_piece(self, piece: memoryview) -> None:
        assert self._writer is not None
        for at in range(0, len(piece), _CHUNK_BYTES):
            chunk = bytes(piece[at : at + _CHUNK_BYTES])
            self._is_disk_full = self._is_disk_full or not self._writer.write(chunk)

    def _take_message(self, queue_id: int, received: Message) -> None:
        operations = _operations_in(received)
        if operations and operations.files:
            operations.files = {there: self._files[there].file.id for there in operations.files}
        self._receive(queue_id, None if self._is_disk_full else received)
        if self._files:
            self._release_files()

    def _release_files(self) -> None:
        for writer in self._files.values():
            self._bodies.release(writer.file)
        self._files, self._writer, self._is_disk_full = {}, None, False


def _operations_in(carried: Message) -> Operations | None:
    if isinstance(carried, Final):
        return carried.remainder.operations
    return carried.operations if isinstance(carried, Entry | Part) else None


def _as_piece(piece: bytes) -> list[bytes | memoryview]:
    return [_HEADER.pack(_PIECE, len(piece), 0, 0), piece]
