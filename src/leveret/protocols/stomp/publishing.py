"""Makes a message of each SEND."""

from collections.abc import Coroutine
from typing import Any, Final, final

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
from leveret.runtime.future import Future

_DESTINATIONS_KEPT: Final = 128


@final
class Publishing:
    def __init__(self, client: Client, queues: Queues, subscriptions: Subscriptions) -> None:
        self._broker = client.vhost.context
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

    def prepare(self, head: Head) -> Coroutine[Any, Any, None] | None:
        """Work out the message's address and properties, before each piece of its body.

        If a queue must be declared first, return the request that does so.
        """
        if head is self._head and self._version == self._router.version:
            return None
        destination = self._destination(head.required(b"destination"))
        reply_to, reply_queue = head.headers.get(b"reply-to"), None
        if reply_to is not None and reply_to.startswith(TEMP_QUEUE):
            reply_queue = self._subscriptions.find_temporary_queue(reply_to)
            if reply_queue is None:
                return self._subscriptions.open_temporary_queue(reply_to)
        self._head, self._properties = None, properties_of(head, reply_queue)
        if destination.kind == QUEUE and not self._queues.is_declared(destination.key):
            return self._queues.declare_shared(destination.key, head)
        self._head, self._version, self._address = head, self._router.version, destination.address
        self.transaction_name = head.headers.get(b"transaction")
        return None

    def store_piece(self, head: Head, reader: Reader, source: InputBuffer) -> Future | None:
        """Keep a piece of a large body. If the disk has no room, return what to wait for."""
        at, end, assembly = source.offset, reader.piece_end, self._assembly
        if assembly is None:
            if reader.is_last_piece and end - at <= self._inline_bytes_max:
                return None
            assembly = self._assembly = BodyAssembler(self._broker, max(head.body_bytes, i64(0)))
        return assembly.add(source.data, at, end) if end > at else None

    def take_message(self, reader: Reader, source: InputBuffer) -> Message:
        """Return the message, after its last piece. Call `release` once it is published."""
        if self._assembly is None:
            body = source.data[source.offset : reader.piece_end]
            message = Message(self._address, self._properties, body)
        else:
            message = Message(self._address, self._properties, b"")
            self._assembly.complete(message)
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
