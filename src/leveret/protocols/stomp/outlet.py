"""The frames that a connection is sent unasked: MESSAGE, and the ERROR of a cancellation."""

from __future__ import annotations

from typing import TYPE_CHECKING, Final, final

from mypy_extensions import i64

from leveret.broker.errors import RefusalError
from leveret.broker.session.session import DeliverySink
from leveret.broker.session.subscription import Subscription
from leveret.message.message import Message
from leveret.protocols.stomp.destinations import destination_of
from leveret.protocols.stomp.escaping import V1_2, header_line
from leveret.protocols.stomp.frames import CONTENT_LENGTH, FRAME_END, write_decimal
from leveret.protocols.stomp.properties import header_lines

if TYPE_CHECKING:
    from leveret.protocols.stomp.connection import StompConnection

_CONVERTED_BYTES_PER_TURN: Final = 256 << 10


@final
class StompOutlet(DeliverySink):
    def __init__(self, connection: StompConnection, id_prefix: bytes) -> None:
        self._connection = connection
        self._output = connection.output
        self._version = connection.version
        self._ack_start = b"\nack:" + id_prefix
        # The lines of the last message, which the next one mostly shares.
        self._address = b""
        self._destination = b""
        self._properties = b""
        self._headers = b""
        self._converted_bytes: i64 = 0

    def deliver(self, to: Subscription, tag: i64, message: Message, redelivered: bool) -> None:
        if message.address != self._address:
            self._address = message.address
            destination = destination_of(message.address)
            self._destination = header_line(b"destination", destination, self._version)
        if message.properties != self._properties:
            self._convert(to, message.properties)
        output = self._output
        out = output.begin()
        out.write(to.encoded_tag)  # Up to the number in its message-id.
        write_decimal(out, tag)
        if self._version == V1_2 and not to.auto_ack:
            out.write(self._ack_start)
            write_decimal(out, tag)
        out.write(b"\nredelivered:true\n" if redelivered else b"\nredelivered:false\n")
        out.write(self._destination)
        out.write(self._headers)
        out.write(CONTENT_LENGTH)
        write_decimal(out, message.size())
        out.write(b"\n\n")
        output.send_body(message, to.queue.backlog)
        output.send(FRAME_END)
        if not output.wants_deliveries():
            to.session.client.writable = False

    def spare_buffer_bytes(self) -> i64:
        return self._output.spare_bytes()

    def return_unroutable(self, message: Message) -> None:
        raise AssertionError("a SEND is never mandatory")

    def on_consumer_cancelled(self, subscription: Subscription) -> None:
        self._connection.report_cancelled(subscription)

    def fail(self, refusal: RefusalError) -> None:
        self._connection.fail(refusal)

    def _convert(self, to: Subscription, properties: bytes) -> None:
        self._properties, self._headers = properties, header_lines(properties, self._version)
        # Headers that STOMP cannot show cost time, and do not fill the output.
        self._converted_bytes += len(properties)
        if self._converted_bytes > _CONVERTED_BYTES_PER_TURN:
            self._converted_bytes = 0
            to.session.client.writable = False
