"""The links to and from a service, such as `/management` or the coordinator of transactions."""

from collections import deque
from typing import Final, final

from librt.strings import BytesWriter
from mypy_extensions import i64

from leveret.message.table import MalformedError
from leveret.protocols.amqp10 import errors
from leveret.protocols.amqp10.errors import AmqpError
from leveret.protocols.amqp10.incoming import IncomingLink
from leveret.protocols.amqp10.link import LinkSession
from leveret.protocols.amqp10.outgoing import OutgoingLink
from leveret.protocols.amqp10.performatives import Attach, Coordinator
from leveret.protocols.amqp10.rejections import message_refusal
from leveret.protocols.amqp10.sender import LargeDelivery
from leveret.protocols.amqp10.termini import Service, SourceNode, TargetNode
from leveret.protocols.common.connection import WORK_PER_REQUEST
from leveret.runtime.future import Future, wait_all

_REPLY_OVERHEAD_BYTES: Final = 64
_WAITING_REPLY_BYTES_MAX: Final = 4 << 20  # Of all the links of a connection.


@final
class RequestLink(IncomingLink):
    """Hands each message to a service, and takes the next only once that has answered."""

    def __init__(
        self, session: LinkSession, attach: Attach, handle: i64, node: TargetNode, service: Service
    ) -> None:
        super().__init__(session, attach, handle, node, service.bytes_max)
        self._service = service
        self._is_coordinator = isinstance(node.terminus, Coordinator)
        self._pieces = BytesWriter()

    def admit(self) -> Future | None:
        return None

    def take_whole(self, data: bytes, at: i64, end: i64) -> None:
        self._start(data[at:end])

    def add_piece(self, data: bytes, at: i64, end: i64) -> Future | None:
        self._pieces.write(data[at:end])
        return None

    def memory_bytes(self) -> i64:
        return len(self._pieces)

    def take_pieces(self) -> None:
        self._start(self._pieces.getvalue())

    def drop_pieces(self) -> None:
        self._pieces = BytesWriter()

    def _start(self, message: bytes) -> None:
        self.connection.work += WORK_PER_REQUEST + (len(message) >> 4)
        self.connection.dispatch()
        self.holder.wait_for(self.run(self._handle(message)))

    async def _handle(self, message: bytes) -> None:
        if self._is_coordinator:  # A commit must not overtake the work of its transaction.
            for _ in range(2):  # A transfer may wait in its session, and then in its link.
                await wait_all([holder.commit_blocker for holder in self.connection.holders])
        try:
            self.settle(await self._service.handle(message))
        except MalformedError as error:
            self.reject(message_refusal(error))


@final
class ReplyLink(OutgoingLink):
    """Sends a service's replies, settled. Those that find no credit wait for some."""

    def __init__(self, session: LinkSession, attach: Attach, handle: i64, node: SourceNode) -> None:
        super().__init__(session, attach, handle, node)
        self._credit: i64 = 0
        self._waiting: deque[bytes] = deque()

    def credit(self) -> i64:
        return self._credit

    def set_credit(self, count: i64) -> None:
        self._credit = count
        self.send_waiting()

    async def count_available(self, drain: bool) -> int:
        while drain and self._credit and self._waiting:
            await self.session.sender.next_opening()
        return len(self._waiting)

    def send(self, message: bytes) -> None:
        if not self.is_attached:
            return
        if self.connection.waiting_reply_bytes > _WAITING_REPLY_BYTES_MAX:
            detail = f"{_WAITING_REPLY_BYTES_MAX} bytes of replies are waiting for link credit"
            self.fail(AmqpError(errors.RESOURCE_LIMIT_EXCEEDED, detail))
            return
        self._waiting.append(message)
        self.connection.waiting_reply_bytes += len(message) + _REPLY_OVERHEAD_BYTES
        self.send_waiting()

    def send_waiting(self) -> None:
        core, sender = self.session.core, self.session.sender
        while self._waiting and self._credit > 0:
            if sender.throttle.is_closed:
                opening = sender.next_opening()
                opening.remove_callback(self.send_waiting)
                opening.then(self.send_waiting)
                return
            message = self._take_oldest()
            self._credit -= 1
            core.last_tag += 1  # Delivery ids are shared with the session's consumers.
            self.send_large(LargeDelivery(self.handle, core.last_tag - 1, True, [message]))

    def stop(self) -> Future | None:
        while self._waiting:
            self._take_oldest()
        return super().stop()

    def _take_oldest(self) -> bytes:
        message = self._waiting.popleft()
        self.connection.waiting_reply_bytes -= len(message) + _REPLY_OVERHEAD_BYTES
        return message
