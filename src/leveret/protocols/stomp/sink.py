"""Writes deliveries as MESSAGE frames."""

from collections.abc import Callable
from typing import Final, final

from mypy_extensions import i64

from leveret.broker.errors import RefusalError
from leveret.broker.session.subscription import DeliverySink, Subscription
from leveret.message.message import Message
from leveret.protocols.common.connection import BaseConnection
from leveret.protocols.stomp.codec.destinations import destination_of
from leveret.protocols.stomp.codec.escaping import V1_2, header_line
from leveret.protocols.stomp.codec.properties import header_lines
from leveret.protocols.stomp.codec.server_frames import CONTENT_LENGTH, FRAME_END, write_decimal

_CONVERTED_BYTES_PER_TURN: Final = 256 << 10


@final
class StompSink(DeliverySink):
    """The delivery sink of a STOMP connection."""

    def __init__(self, connection: BaseConnection, id_prefix: bytes, version: i64) -> None:
        self._connection = connection
        self._output = connection.output
        self._version = version
        self.on_cancelled: Callable[[Subscription], None] | None = None
        self._ack_start = b"\nack:" + id_prefix
        # The header lines of the last message are cached, since the next one mostly shares them.
        self._address = b""
        self._destination = b""
        self._properties = b""
        self._headers = b""
        self._converted_bytes: i64 = 0

    def deliver(
        self, subscription: Subscription, tag: i64, message: Message, redelivered: bool
    ) -> None:
        if message.address != self._address:
            self._address = message.address
            destination = destination_of(message.address)
            self._destination = header_line(b"destination", destination, self._version)
        if message.properties != self._properties:
            self._convert(subscription, message.properties)
        output = self._output
        out = output.begin()
        out.write(subscription.encoded_tag)  # This is the frame up to the number in its message-id.
        write_decimal(out, tag)
        if self._version == V1_2 and not subscription.auto_ack:
            out.write(self._ack_start)
            write_decimal(out, tag)
        out.write(b"\nredelivered:true\n" if redelivered else b"\nredelivered:false\n")
        out.write(self._destination)
        out.write(self._headers)
        out.write(CONTENT_LENGTH)
        write_decimal(out, message.size())
        out.write(b"\n\n")
        output.send_body(message, subscription.queue.backlog)
        output.send(FRAME_END)
        if not output.wants_deliveries():
            subscription.session.client.writable = False

    def spare_buffer_bytes(self) -> i64:
        return self._output.spare_bytes()

    def on_consumer_cancelled(self, subscription: Subscription) -> None:
        if self.on_cancelled is not None:
            self.on_cancelled(subscription)

    def fail(self, refusal: RefusalError) -> None:
        self._connection.fail(refusal)

    def _convert(self, subscription: Subscription, properties: bytes) -> None:
        self._properties, self._headers = properties, header_lines(properties, self._version)
        # Headers that STOMP cannot show take time but fill no output, so they need their own limit.
        self._converted_bytes += len(properties)
        if self._converted_bytes > _CONVERTED_BYTES_PER_TURN:
            self._converted_bytes = 0
            subscription.session.client.writable = False
