"""The frames that a session sends to its client: deliveries, returns and cancellations."""

from collections.abc import Callable
from functools import partial
from typing import Final, final

from librt.strings import BytesWriter, write_i64_be, write_u32_be
from mypy_extensions import i64, u8, u32

from leveret.broker.errors import RefusalError
from leveret.broker.section_relay import SectionRelay
from leveret.broker.session.subscription import DeliverySink, Subscription
from leveret.message.message import Message
from leveret.protocols.amqp091.content import body_frames
from leveret.protocols.amqp091.frames import (
    BASIC_CLASS,
    BODY,
    HEADER,
    METHOD,
    OVERHEAD_BYTES,
    begin_frame,
    end_frame,
    next_frame,
)
from leveret.protocols.amqp091.handshake import ClientInfo
from leveret.protocols.amqp091.methods import BASIC_CANCEL, DELIVER_ID, GET_OK_ID, RETURN_ID
from leveret.protocols.common.output_buffer import COPIED_BODY_BYTES_MAX, OutputBuffer
from leveret.storage.queue.backlog import Backlog

_NO_ROUTE: Final = b"\x01\x38\x08NO_ROUTE"  # Reply code 312, and its text.


class ChannelSink(DeliverySink):
    """Writes what one channel's session sends as AMQP frames."""

    def __init__(self, output: OutputBuffer, client_info: ClientInfo, number: i64) -> None:
        self._output = output
        self._client_info = client_info
        self._number = number
        self._notify: Callable[[bytes], None] | None = None
        self._fail: Callable[[RefusalError], None] | None = None
        self._frame_bytes = client_info.frame_bytes_max - OVERHEAD_BYTES
        self._copied_bytes_max = min(self._frame_bytes, i64(COPIED_BODY_BYTES_MAX))

    def listen(self, notify: Callable[[bytes], None], fail: Callable[[RefusalError], None]) -> None:
        """Pass cancellations and failures to the channel, which orders them with its replies."""
        self._notify, self._fail = notify, fail

    def stop_listening(self) -> None:
        self._notify = self._fail = None

    def deliver(
        self, subscription: Subscription, tag: i64, message: Message, redelivered: bool
    ) -> None:
        output = self._output
        out = output.begin()
        size = 13 + i64(len(message.address))
        if subscription.tag is None:
            begin_frame(out, METHOD, self._number, size + 4)
            write_u32_be(out, u32(GET_OK_ID))
        else:
            begin_frame(out, METHOD, self._number, size + len(subscription.encoded_tag))
            write_u32_be(out, u32(DELIVER_ID))
            out.write(subscription.encoded_tag)
        write_i64_be(out, tag)
        out.append(u8(1) if redelivered else u8(0))
        out.write(message.address)
        if subscription.tag is None:
            write_u32_be(out, u32(subscription.ready_count()))
        self._send_content(out, message, subscription.queue.backlog)
        if not output.wants_deliveries():
            subscription.session.client.writable = False

    def spare_buffer_bytes(self) -> i64:
        return self._output.spare_bytes()

    def return_unroutable(self, message: Message) -> None:
        out = self._output.begin()
        begin_frame(out, METHOD, self._number, 4 + len(_NO_ROUTE) + len(message.address))
        write_u32_be(out, u32(RETURN_ID))
        out.write(_NO_ROUTE)
        out.write(message.address)
        self._send_content(out, message, None)

    def on_consumer_cancelled(self, subscription: Subscription) -> None:
        if self._notify is not None and self.survives_cancellation():
            self._notify(BASIC_CANCEL.frame(self._number, subscription.tag, True))

    def survives_cancellation(self) -> bool:
        return self._client_info.has_capability("consumer_cancel_notify")

    def fail(self, refusal: RefusalError) -> None:
        if self._fail is not None:
            self._fail(refusal)

    def _send_content(self, out: BytesWriter, message: Message, source: Backlog | None) -> None:
        """End the method frame, and send the message's content header and body."""
        body = message.body
        next_frame(out, HEADER, self._number, 12 + len(message.properties))
        write_u32_be(out, u32(BASIC_CLASS << 16))
        write_i64_be(out, message.size())
        out.write(message.properties)
        if 0 < len(body) <= self._copied_bytes_max:
            next_frame(out, BODY, self._number, len(body))
            out.write(body)
            end_frame(out)
            return
        end_frame(out)
        if message.size():
            framing = partial(body_frames, self._number, self._frame_bytes)
            self._output.send_framed_body(message, source, framing)


@final
class RelayingSink(ChannelSink):
    """The sink for a shovel within this process, which also gets a message's AMQP 1.0 sections."""

    def __init__(
        self, output: OutputBuffer, client_info: ClientInfo, number: i64, relay: SectionRelay
    ) -> None:
        super().__init__(output, client_info, number)
        self._relay = relay

    def deliver(
        self, subscription: Subscription, tag: i64, message: Message, redelivered: bool
    ) -> None:
        self._relay.on_delivery(message)
        super().deliver(subscription, tag, message, redelivered)
