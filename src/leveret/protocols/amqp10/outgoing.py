"""A link on which the broker sends: the credit that its client grants, drain and echo."""

from abc import abstractmethod

from mypy_extensions import i64

from leveret.message.amqp10.reading import ABSENT
from leveret.protocols.amqp10.frames import UINT_MAX, serial_difference
from leveret.protocols.amqp10.link import Link, LinkSession
from leveret.protocols.amqp10.performatives import Attach
from leveret.protocols.amqp10.sender import LargeDelivery
from leveret.protocols.amqp10.termini import SourceNode
from leveret.protocols.amqp10.transfers import FlowFields
from leveret.protocols.common.connection import WORK_PER_REQUEST
from leveret.runtime.future import Future


class OutgoingLink(Link):
    """Follows the client's flow frames (part 2, section 2.6.7). A subclass spends the credit."""

    def __init__(self, session: LinkSession, attach: Attach, handle: i64, node: SourceNode) -> None:
        super().__init__(session, attach.name, handle, node)
        self.max_message_size = attach.max_message_size
        self._limit: i64 = 0  # The delivery count at which the credit is used up.
        self._is_draining = False
        self._is_answer_due = False  # A flow has asked for one since the last answer was begun.
        self._answering: Future | None = None

    @abstractmethod
    def credit(self) -> i64: ...

    @abstractmethod
    def set_credit(self, count: i64) -> None: ...

    @abstractmethod
    async def count_available(self, drain: bool) -> int:
        """Return how many messages wait. With `drain`, first send all that the credit allows."""

    def delivery_count(self) -> i64:
        return self._limit - self.credit()

    def on_flow(self, flow: FlowFields) -> None:
        is_answered = flow.drain or flow.echo
        if is_answered:
            self.connection.work += WORK_PER_REQUEST
            self.connection.dispatch()
        if flow.link_credit != ABSENT:
            # Deliveries that the client had not seen yet have used some of what it grants.
            seen = i64(0) if flow.delivery_count == ABSENT else flow.delivery_count
            in_flight = max(serial_difference(self.delivery_count(), seen), i64(0))
            credit = max(flow.link_credit - in_flight, i64(0))
            self._limit = self.delivery_count() + credit
            self.set_credit(credit)
        was_draining, self._is_draining = self._is_draining, flow.drain
        if is_answered:
            self._is_answer_due = True
            if self._answering is None or self._answering.done:
                self._answering = self.run(self._answer())
            elif was_draining and not flow.drain:  # The drain may take long, and is called off.
                self.send_flow()

    def send_flow(
        self, available: i64 = ABSENT, drain: bool = False, properties: bytes = b""
    ) -> None:
        self.session.send_flow(
            self.handle, self.delivery_count(), self.credit(), available, drain, properties
        )

    def send_large(self, delivery: LargeDelivery) -> None:
        sender = self.session.sender
        sender.send(delivery)
        if sender.unfinished is not None:
            self.connection.unfinished_senders[sender] = None

    def stop(self) -> Future | None:
        self.session.sender.drop(self.handle)
        return None

    async def _answer(self) -> None:
        """Send the flow that ends a drain or answers an echo, once for all that are waiting."""
        while self._is_answer_due:
            self._is_answer_due, drain = False, self._is_draining
            available = min(await self.count_available(drain), UINT_MAX)
            if drain:
                await self.session.sender.sent_all(self.handle)
            if not self._is_draining:
                self.send_flow(available)
            elif drain and not self._is_answer_due:
                self.set_credit(0)  # This advances the delivery count over what is unused.
                self._is_draining = False
                self.send_flow(available, True)
