"""The replication link to one other node.

Body files and shared messages go ahead of the changes that name them, once for all the queues of
a turn. The receiver keeps them until it is told to forget them.
"""

import struct
from collections.abc import Callable

import msgspec

from leveret.broker.broker import Broker
from leveret.cluster.errors import LinkError
from leveret.cluster.replication.protocol.messages import Entry, Final, Message, Operations, Part
from leveret.cluster.replication.receive_buffer import Receive, ReceiveBuffer
from leveret.message import message
from leveret.protocols.common.input_buffer import InputBuffer
from leveret.protocols.common.link import Link
from leveret.protocols.common.output_buffer import OutputBuffer
from leveret.runtime.future import do_nothing
from leveret.runtime.scheduler import WORK, PhaseTask
from leveret.storage.bodies import BodyWriter
from leveret.storage.queue.backlog import Backlog
from leveret.storage.replica.operations import SharedMessages

_HEADER = struct.Struct(">BIqq")  # The kind, the length of what follows, and two numbers.
_MESSAGE = 0  # queue, version; a `Message`
_FILE = 1  # id, size
_PIECE = 2  # Part of that file.
_SHARED = 3  # The shared messages of the entries that follow.
_FORGET = 4
_VERSION = 1  # Version 0 knows neither of the last two, and keeps a file for one message.

_LENGTH_MAX = 1 << 30  # One entry holds a whole transaction.
_CHUNK_BYTES = 256 << 10
_DECODER = msgspec.msgpack.Decoder(Message)
_ENCODER = msgspec.msgpack.Encoder(enc_hook=bool)  # Of `Operations.shared`, only that it is set.


class ReplicationLink:
    def __init__(
        self,
        broker: Broker,
        link: Link,
        receive: Receive,
        on_outdated: Callable[[], None],
        on_lost: Callable[[], None],
        clock_ahead_ms: int = 0,
    ) -> None:
        self._store = broker.store
        self._bodies = broker.store.bodies
        self._receive = receive
        self._on_outdated = on_outdated
        self._on_lost = on_lost
        self._clock_ahead_ms = clock_ahead_ms  # Of the other end.
        self._is_up = True
        self.is_outdated = False  # The other end has version 0. It speaks before it is sent any.

        self.output = OutputBuffer(broker, link, do_nothing)
        self._sent_files: set[int] = set()
        self._sent_shared: SharedMessages | None = None
        self._forgetting = PhaseTask(broker.scheduler, WORK, self._send_forget)

        self._input = InputBuffer()
        self._arrivals = ReceiveBuffer(broker.store, receive)
        self._files: dict[int, BodyWriter] = {}  # By their ids at the sender.
        self._writer: BodyWriter | None = None
        self._is_disk_full = False
        self._shared: SharedMessages | None = None
        self._uncounted_bytes = 0  # Of those, until a message that has to wait answers for them.

    def send(self, queue_id: int, sent: Message, source: Backlog | None) -> None:
        """`source` is told if one of its body files is damaged."""
        operations = _operations_in(sent)
        if operations is not None:
            for file_id in operations.files:
                self._send_file(file_id, source)
            if operations.shared is not None and operations.shared is not self._sent_shared:
                self._sent_shared = operations.shared
                self._send_frame(_SHARED, operations.shared.data, 0)
                self._forgetting.schedule()
        self._send_frame(_MESSAGE, _ENCODER.encode(sent), queue_id)

    def feed(self, data: bytes) -> None:
        source = self._input
        source.add(data)
        while self._is_up and source.ensure(_HEADER.size):
            kind, length, first, second = _HEADER.unpack_from(source.data, source.offset)
            if length > _LENGTH_MAX:
                raise LinkError(f"it sent a frame of {length} bytes")
            if not source.ensure(_HEADER.size + length):
                return
            start = source.offset + _HEADER.size
            source.offset = start + length
            body = memoryview(source.data)[start : start + length]
            if kind == _MESSAGE:
                self._take_message(first, body, second)
            elif kind == _FILE:
                self._writer = self._files[first] = self._bodies.create(second)
            elif kind == _PIECE:
                self._take_piece(body)
            elif kind == _SHARED:
                self._shared, self._uncounted_bytes = SharedMessages(bytes(body)), length
            elif kind == _FORGET:
                self._forget()
            else:
                raise LinkError(f"it sent an unexpected frame of kind {kind}")

    def drained(self) -> None:
        self.output.drained()

    def lost(self) -> None:
        if self._is_up:
            self._is_up = False
            self._forgetting.close()
            self.output.discard()
            self._arrivals.discard()
            self._forget()
            self._on_lost()

    def _send_frame(self, kind: int, body: bytes, queue_id: int) -> None:
        self.output.send(_HEADER.pack(kind, len(body), queue_id, _VERSION))
        self.output.send_body(message.Message(b"", b"", body), None)

    def _send_file(self, file_id: int, source: Backlog | None) -> None:
        if file_id in self._sent_files:
            return
        carrier = message.Message(b"", b"", b"")
        carrier.file = file = self._bodies.files[file_id]
        self.output.send(_HEADER.pack(_FILE, 0, file_id, file.size))
        self.output.send_framed_body(carrier, source, _as_piece)
        if not self.is_outdated:
            self._sent_files.add(file_id)
            self._forgetting.schedule()

    def _send_forget(self) -> None:
        self._sent_files, self._sent_shared = set(), None
        self._send_frame(_FORGET, b"", 0)

    def _take_piece(self, piece: memoryview) -> None:
        assert self._writer is not None
        for at in range(0, len(piece), _CHUNK_BYTES):
            chunk = bytes(piece[at : at + _CHUNK_BYTES])
            self._is_disk_full = self._is_disk_full or not self._writer.write(chunk)

    def _take_message(self, queue_id: int, body: memoryview, version: int) -> None:
        if not version and not self.is_outdated:
            self.is_outdated = True
            self._on_outdated()
        received = _DECODER.decode(body)
        operations = _operations_in(received)
        if operations is None:
            self._receive(queue_id, received)
        elif operations.files and self._is_disk_full:
            self._receive(queue_id, None)
        else:
            self._take_changes(queue_id, received, operations, len(body))
        if not version:
            self._forget()

    def _take_changes(
        self, queue_id: int, received: Message, operations: Operations, size: int
    ) -> None:
        operations.clock_ahead_ms = self._clock_ahead_ms
        if operations.files:
            operations.files = {there: self._files[there].file.id for there in operations.files}
        if operations.shared is not None:
            operations.shared = self._shared
        if self._arrivals.waiting or (operations.shared and self._store.is_far_behind()):
            files = [self._bodies.files[here] for here in operations.files.values()]
            self._arrivals.hold(queue_id, received, files, size + self._uncounted_bytes)
            self._uncounted_bytes = 0
        else:
            self._receive(queue_id, received)

    def _forget(self) -> None:
        for writer in self._files.values():
            self._bodies.release(writer.file)
        self._files, self._writer, self._is_disk_full = {}, None, False
        self._shared, self._uncounted_bytes = None, 0


def _operations_in(carried: Message) -> Operations | None:
    if isinstance(carried, Final):
        return carried.remainder.operations
    return carried.operations if isinstance(carried, Entry | Part) else None


def _as_piece(piece: bytes) -> list[bytes | memoryview]:
    return [_HEADER.pack(_PIECE, len(piece), 0, 0), piece]
