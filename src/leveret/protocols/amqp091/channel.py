"""One channel: its frames in order, the publishing of messages, and its closing.

When a call cannot answer at once, the channel holds its later frames until it has. Other channels
of the connection go on.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING, Final, final

from librt.strings import read_i64_be, read_u16_be, read_u32_be
from mypy_extensions import i64

from leveret.broker.errors import RefusalError, ReplyCode, as_refusal, precondition_failed
from leveret.broker.session.client import Client
from leveret.broker.session.session import Session
from leveret.broker.session.subscription import ACK
from leveret.message.message import Message, make_address, routing_key_in
from leveret.message.scan_cache import ScanCache, slice_equals
from leveret.message.table import MalformedError
from leveret.protocols.amqp091 import methods
from leveret.protocols.amqp091.confirms import Confirms
from leveret.protocols.amqp091.frames import (
    BASIC_CLASS,
    BODY,
    HEADER,
    METHOD,
    PREFIX_BYTES,
    malformed,
)
from leveret.protocols.amqp091.messaging import MESSAGING_HANDLERS
from leveret.protocols.amqp091.methods import ACK_ID, PUBLISH_ID, Method, close_frame, undecodable
from leveret.protocols.amqp091.sink import ChannelSink
from leveret.protocols.amqp091.topology import TOPOLOGY_HANDLERS
from leveret.protocols.common.body_assembler import BodyAssembler
from leveret.protocols.common.connection import WORK_PER_REQUEST
from leveret.runtime.future import Future, NotYetError

if TYPE_CHECKING:
    from leveret.protocols.amqp091.connection import Connection

# The states of a channel: which frame it expects.
_METHOD: Final = METHOD
_HEADER: Final = HEADER
_BODY: Final = BODY
_CLOSE_OK: Final = 4  # We have sent `channel.close`, and ignore all else.

_EXPECTED: Final = {
    _METHOD: "expected method frame, got non method frame instead",
    _HEADER: "expected content header for class 60, got non content header frame instead",
    _BODY: "expected content body, got non content body frame instead",
}
_HANDLERS: Final[dict[int, tuple[Method, Callable[..., None]]]] = {
    method.id: (method, handler) for method, handler in TOPOLOGY_HANDLERS + MESSAGING_HANDLERS
}
_NO_ADDRESS: Final = make_address("", "")
_MANDATORY: Final = 1
_IMMEDIATE: Final = 2


@final
class Channel:
    def __init__(self, connection: Connection, client: Client, number: i64) -> None:
        self.connection = connection
        self.number = number
        self.client = client
        self.vhost = client.vhost
        self.session = Session(client, ChannelSink(connection, number), number)
        self.confirms: Confirms | None = None
        self.last_queue_name = ""
        self.holds_frames = False
        self.awaited: Future | None = None
        self.held: deque[bytes] | None = None
        self._reply = b""  # To send once `awaited` is done.
        self._is_answering = False
        self._notices = b""
        self._in_method = False
        self._method_id: i64 = 0  # Of the last request.
        self._broker = client.vhost.broker
        self._expects: i64 = _METHOD
        self._ended = False
        # The publish in progress.
        self._address = _NO_ADDRESS
        self._scanner = ScanCache()
        self._flags: i64 = 0
        self._message: Message | None = None
        self._body_size: i64 = 0
        self._assembly: BodyAssembler | None = None

    def receive(self, kind: i64, data: bytes, at: i64, end: i64) -> None:
        """Take one frame, whose payload is `data[at:end]`."""
        method_id: i64 = 0 if self._expects == _METHOD else PUBLISH_ID
        try:
            if kind != self._expects:
                self._on_unexpected(kind, data, at)
            elif kind == BODY:
                self._on_body(data, at, end)
            elif kind == HEADER:
                self._on_header(data, at, end)
            else:
                method_id = i64(read_u32_be(data, at))
                if method_id == PUBLISH_ID:
                    self._on_publish(data, at, end)
                elif method_id == ACK_ID and end - at == 13:
                    tag, multiple = read_i64_be(data, at + 4), data[at + 12] & 1 != 0
                    self.settle(tag, multiple, ACK)
                else:
                    self._on_method(method_id, data[at:end])
        except NotYetError as delay:
            self.wait_for(delay.pending)
            self.connection.hold(self, data[at - PREFIX_BYTES : end + 1], True)
        except MalformedError as error:
            self.connection.fail_method(malformed(error), method_id)
        except RefusalError as refusal:
            self.fail(refusal, method_id)

    def settle(self, tag: i64, multiple: bool, outcome: i64) -> None:
        ledger = self.session.unacked
        outstanding = ledger.count
        self.wait_for(self.session.settle(tag, multiple, outcome))
        self.connection.work += outstanding - ledger.count

    def reply(self, frame: bytes, after: Future | None = None) -> None:
        if after is None or (after.done and after.error is None):
            self.connection.output.send(frame)
        else:
            self._reply, self._is_answering = frame, True
            self.wait_for(after)

    def notify(self, frame: bytes) -> None:
        """Send it after the reply that is being made: `delete-ok` precedes the cancel it causes."""
        self._notices += frame
        if not self._in_method and not self._reply:
            self._send_notices()

    def wait_for(self, pending: Future | None) -> None:
        if pending is not None:
            self.awaited, self.holds_frames = pending, True
            self.connection.waiting[self] = None
            pending.then(self._wake)

    def fail(self, refusal: RefusalError, method_id: i64) -> None:
        if refusal.ends_connection():
            self.connection.fail_method(refusal, method_id)
        elif not self._ended:
            self.connection.log_refusal(f"channel {self.number}", refusal)
            self.end()
            self._expects = _CLOSE_OK
            self.connection.output.send(close_frame(self.number, refusal, method_id))

    def end(self) -> Future:
        """Stop publishing and consuming. Done when its messages are back in their queues."""
        self._ended, self._reply, self._notices = True, b"", b""
        self._is_answering = False
        if self.awaited is not None:
            self.session.client.forget_asked(self.awaited)
            self.awaited.remove_callback(self._wake)
            self._wake()
        if self.confirms is not None:
            self.confirms.stop()
            self.confirms = None
        self._drop_message()
        return self.session.close()

    def _wake(self) -> None:
        failure = None if self.awaited is None else self.awaited.error
        self.awaited = None
        was_answering, self._is_answering = self._is_answering, False
        if was_answering and failure is not None:
            self.fail(as_refusal(failure), self._method_id)
        elif self._reply:
            self.connection.output.send(self._reply)
            self._reply = b""
            self._send_notices()
        self.connection.wake()

    def _send_notices(self) -> None:
        notices, self._notices = self._notices, b""
        if notices:
            self.connection.output.send(notices)

    def _on_unexpected(self, kind: i64, data: bytes, at: i64) -> None:
        if self._expects != _CLOSE_OK:
            raise RefusalError(ReplyCode.UNEXPECTED_FRAME, _EXPECTED[self._expects])
        method_id = i64(read_u32_be(data, at)) if kind == METHOD else 0
        if method_id == methods.CHANNEL_CLOSE_OK.id:
            self.connection.remove_channel(self)
        elif method_id == methods.CHANNEL_CLOSE.id:  # It crossed ours.
            self.reply(methods.CHANNEL_CLOSE_OK.frame(self.number))

    def _on_method(self, method_id: i64, payload: bytes) -> None:
        self.connection.work += WORK_PER_REQUEST + (len(payload) >> 4)
        self.connection.dispatch()
        known = _HANDLERS.get(method_id)
        if known is not None:
            self._in_method, self._method_id = True, method_id
            try:
                known[1](self, *known[0].decode(payload))
            finally:
                self._in_method = False
            if not self._reply:
                self._send_notices()
        elif method_id == methods.CHANNEL_CLOSE.id:
            ended = self.end()
            self.connection.remove_channel(self)
            self.reply(methods.CHANNEL_CLOSE_OK.frame(self.number), ended)
        elif method_id == methods.CHANNEL_OPEN.id:
            raise RefusalError(ReplyCode.CHANNEL_ERROR, "second 'channel.open' seen")
        elif method_id == ACK_ID:
            raise undecodable(payload)
        else:
            raise RefusalError(ReplyCode.COMMAND_INVALID, "unimplemented method")

    def _on_publish(self, data: bytes, at: i64, end: i64) -> None:
        try:
            self.connection.admit_publish()
        except NotYetError:
            if not self._passes_hold(data[at + 6 : end - 1]):
                raise
        if not slice_equals(data, at + 6, end - 1, self._address):
            address = data[at + 6 : end - 1]
            key_at: i64 = 1 + address[0] if address else 0
            if key_at >= len(address) or key_at + 1 + address[key_at] != len(address):
                raise undecodable(data[at:end])
            self._address = address
        self._flags = data[end - 1]
        if self._flags & _IMMEDIATE:
            raise RefusalError(ReplyCode.NOT_IMPLEMENTED, "immediate=true")
        self._expects = _HEADER

    def _passes_hold(self, address: bytes) -> bool:
        """Whether a publish may go on while the gate is held, since it needs no binding."""
        if not self._broker.flow_control.allows_routing_by_queue_name() or not address.startswith(
            b"\0"
        ):
            return False
        return routing_key_in(address) in self.vhost.queues

    def _on_header(self, data: bytes, at: i64, end: i64) -> None:
        class_id = i64(read_u16_be(data, at))
        if class_id != BASIC_CLASS:
            raise RefusalError(
                ReplyCode.UNEXPECTED_FRAME,
                f"expected content header for class 60, got one for class {class_id} instead",
            )
        size = read_i64_be(data, at + 4)
        if not 0 <= size <= self.connection.body_bytes_max:
            raise precondition_failed(
                f"message size {int(size) % (1 << 64)} is larger than configured max size"
                f" {self.connection.body_bytes_max}"
            )
        message = self._scanner.new_message(self._address, data, at + 12, end)
        if size:
            self.connection.incomplete_content.add(size, len(message.properties))
            self._message, self._body_size, self._expects = message, size, _BODY
        else:
            self._publish(message)

    def _on_body(self, data: bytes, at: i64, end: i64) -> None:
        message, assembly = self._message, self._assembly
        assert message is not None
        if assembly is None and end - at == self._body_size <= self.connection.inline_bytes_max:
            message.body = data[at:end]
            self._publish(self._take_message(message))
            return
        if end - at > (self._body_size if assembly is None else assembly.remaining):
            raise RefusalError(ReplyCode.UNEXPECTED_FRAME, _EXPECTED[_BODY])
        if assembly is None:
            assembly = self._assembly = BodyAssembler(self._broker, self._body_size)
        if end > at:
            self.connection.work += WORK_PER_REQUEST
            assembly.add(data, at, end)
        if not assembly.remaining:
            assembly.complete(message)
            self._publish(self._take_message(message))
            self._drop_message()

    def _take_message(self, message: Message) -> Message:
        self.connection.incomplete_content.remove(self._body_size, len(message.properties))
        self._message = None
        return message

    def _drop_message(self) -> None:
        if self._message is not None:
            self._take_message(self._message)
        if self._assembly is not None:
            self._assembly.release()
            self._assembly = None

    def _publish(self, message: Message) -> None:
        self._expects = _METHOD
        session, mandatory = self.session, self._flags & _MANDATORY != 0
        if session.transaction is not None:
            session.transaction.add_publish(message, mandatory)
            self.connection.work += 1 + self.vhost.router.take_work()
            return
        session.publisher.publish(message, mandatory)
        receipt = session.publisher.receipt
        self.connection.work += 1 + receipt.copies + self.vhost.router.take_work()
        if self.confirms is not None:
            self.confirms.add(receipt)
            if receipt.commit is not None:
                # Ending the turn sooner lets one batch be synced while the next is read.
                self.connection.work += len(message.body) >> 7
        if receipt.pause is not None:
            self.wait_for(receipt.pause)
        self.connection.dispatch_if_due()
