"""One STOMP connection: its frames in order, its login, and its ERROR frames."""

from collections.abc import Coroutine
from typing import Any, Final, final

from mypy_extensions import i64

from leveret.broker.access.logins import Login
from leveret.broker.broker import Broker
from leveret.broker.errors import RefusalError
from leveret.broker.session.subscription import Subscription
from leveret.message.table import to_bytes
from leveret.protocols.common.link import Link
from leveret.protocols.common.serial_connection import SerialConnection
from leveret.protocols.stomp.conversation import Conversation
from leveret.protocols.stomp.errors import StompError, quoted
from leveret.protocols.stomp.escaping import V1_2
from leveret.protocols.stomp.frames import HEARTBEAT, error_frame
from leveret.protocols.stomp.handshake import Handshake
from leveret.protocols.stomp.head import Head
from leveret.protocols.stomp.reader import Reader
from leveret.protocols.stomp.subscriptions import id_of

_SILENT_HALF_INTERVALS_MAX: Final = 5


@final
class StompConnection(SerialConnection):
    def __init__(self, broker: Broker, link: Link) -> None:
        super().__init__(broker, link)
        self.output.heartbeat = HEARTBEAT
        self.version: i64 = V1_2
        self._reader = Reader(self.body_bytes_max)
        self._handshake: Handshake | None = None
        self._conversation: Conversation | None = None
        self._request_receipt: bytes | None = None
        self._failed_receipt: bytes | None = None

    def parse(self) -> bool:
        try:
            return super().parse()
        except RefusalError:
            head = self._reader.head
            self._failed_receipt = None if head is None else head.receipt
            raise

    def handle_next(self) -> bool:
        reader, source, conversation = self._reader, self.input, self._conversation
        head = reader.head
        if head is None:
            head = reader.read_head(source)
            if head is None:
                return False
            self.work += reader.work
            reader.work = 0
            if conversation is None:
                self._begin_handshake(head)
        if not reader.find_piece(source, head):
            return False
        if conversation is None:
            if reader.is_last_piece and self._handshake is not None:
                self.await_login(self._handshake.begin_login())
        elif head.is_send:
            if not conversation.send(head, reader, source):
                return True
        elif reader.is_last_piece and not conversation.request(head):
            return True
        reader.advance(source)
        return True

    def run_frame(self, head: Head, handler: Coroutine[Any, Any, None]) -> None:
        """Run the handler of a frame that may wait. An ERROR for it names the frame's receipt."""
        self._request_receipt = head.receipt
        self.run_request(handler)

    def on_request_refused(self, refusal: RefusalError) -> None:
        self._failed_receipt = self._request_receipt
        self.fail(refusal)

    def finish_login(self, login: Login) -> None:
        handshake, self._handshake = self._handshake, None
        assert handshake is not None
        if login.user is None:  # That has been logged, with more care for the name.
            detail = f"Access refused for user {quoted(to_bytes(login.name))}"
            self.refuse(StompError("Bad CONNECT", detail))
            return
        client = handshake.enter(login)
        self.open(client)
        session_id = self.broker.generate_name("").encode()
        self._conversation = Conversation(self, client, session_id)
        self.output.send(handshake.connected_frame(session_id))
        self.heartbeats.send_heartbeats(handshake.send_ms)
        self.heartbeats.expect_input(handshake.receive_ms // 2, _SILENT_HALF_INTERVALS_MAX)

    def refuse(self, refusal: RefusalError) -> None:
        receipt = self._failed_receipt
        about = {} if receipt is None else {b"receipt-id": receipt}
        self.close_with(error_frame(refusal, about, self.version), None)

    def report(self, error: StompError, about: dict[bytes, bytes]) -> None:
        """An ERROR that loses nothing. Programs written for RabbitMQ expect to go on after it."""
        self.replies.send(error_frame(error, about, self.version), None)

    def report_cancelled(self, subscription: Subscription) -> None:
        if self._conversation is not None:
            self._conversation.forget(subscription)
            known_as = id_of(subscription)
            detail = f"No more messages will be delivered from {subscription.queue.description()}."
            self.report(
                StompError("Server cancelled subscription", detail),
                {} if known_as is None else {b"subscription": known_as},
            )

    def release(self) -> None:
        super().release()
        if self._conversation is not None:
            self._conversation.release()
        self._conversation = self._handshake = None

    def _begin_handshake(self, head: Head) -> None:
        self._handshake = Handshake(self.broker, self.link.endpoint, head)
        self.version = self._reader.version = self._handshake.version
