"""Makes a message of each SEND."""

from typing import Final, final

from mypy_extensions import i64

from leveret.broker.session.client import Client
from leveret.message.message import Message
from leveret.protocols.common.body_assembler import BodyAssembler
from leveret.protocols.common.input_buffer import InputBuffer
from leveret.protocols.stomp.destinations import QUEUE, TEMP_QUEUE, Destination
from leveret.protocols.stomp.head import Head
from leveret.protocols.stomp.properties import properties_of
from leveret.protocols.stomp.queues import Queues
from leveret.protocols.stomp.reader import Reader
from leveret.protocols.stomp.subscriptions import Subscriptions

_DESTINATIONS_KEPT: Final = 128


@final
class Publishing:
    def __init__(self, client: Client, queues: Queues, subscriptions: Subscriptions) -> None:
        self._broker = client.vhost.broker
        self._router = client.vhost.router
        self._queues = queues
        self._subscriptions = subscriptions
        self._inline_bytes_max: i64 = self._broker.store.limits.inline_body_bytes_max
        self._destinations: dict[bytes, Destination] = {}
        self._assembly: BodyAssembler | None = None
        # What the last head asked for. It holds for a repeat, while no queue has come or gone.
        self._head: Head | None = None
        self._version: i64 = -1
        self._address = b""
        self._properties = b""
        self.transaction_name: bytes | None = None

    def prepare(self, head: Head) -> bool:
        """Before each piece of its body. True if that may have declared a queue."""
        if head is self._head and self._version == self._router.version:
            return False
        before = self._router.version
        destination = self._destination(head.required(b"destination"))
        reply_to, reply_queue = head.headers.get(b"reply-to"), None
        if reply_to is not None and reply_to.startswith(TEMP_QUEUE):
            reply_queue = self._subscriptions.temporary_queue(reply_to)
        self._head, self._properties = None, properties_of(head, reply_queue)
        is_first = destination.kind == QUEUE and self._queues.declare_shared(destination.key, head)
        self._head, self._version, self._address = head, self._router.version, destination.address
        self.transaction_name = head.headers.get(b"transaction")
        return is_first or before != self._version

    def take_piece(self, head: Head, reader: Reader, source: InputBuffer) -> Message | None:
        """The message, once it is whole. Call `release` when it has been published."""
        data, at, end = source.data, source.offset, reader.piece_end
        assembly = self._assembly
        if assembly is None and reader.is_last_piece and end - at <= self._inline_bytes_max:
            message = Message(self._address, self._properties, data[at:end])
        else:
            if assembly is None:
                assembly = self._assembly = BodyAssembler(
                    self._broker, max(head.body_bytes, i64(0))
                )
            if end > at:
                assembly.add(data, at, end)
            if not reader.is_last_piece:
                return None
            message = Message(self._address, self._properties, b"")
            assembly.complete(message)
        message.scan()
        return message

    def release(self) -> None:
        if self._assembly is not None:
            self._assembly.release()
            self._assembly = None

    def _destination(self, text: bytes) -> Destination:
        destination = self._destinations.get(text)
        if destination is None:
            if len(self._destinations) >= _DESTINATIONS_KEPT:
                self._destinations.clear()
            destination = self._destinations[text] = Destination(text)
        return destination
