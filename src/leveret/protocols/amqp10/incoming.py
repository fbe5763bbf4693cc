"""A link on which the client sends: its credit, and the frames that make up each delivery.

Credit is renewed when half of it is used, unless the link holds frames. So a queue that pushes
back stops the one link, and what that link then holds is about the size of one grant.
"""

from abc import abstractmethod
from typing import Final

from mypy_extensions import i64

from leveret.broker.errors import RefusalError
from leveret.message.amqp10.fields import FieldReader
from leveret.message.amqp10.reading import ABSENT
from leveret.message.table import MalformedError
from leveret.protocols.amqp10 import errors
from leveret.protocols.amqp10.errors import AmqpError
from leveret.protocols.amqp10.holding import FrameHolder
from leveret.protocols.amqp10.link import Link, LinkSession
from leveret.protocols.amqp10.outcomes import Outcomes
from leveret.protocols.amqp10.performatives import Attach, Rejected, encode
from leveret.protocols.amqp10.rejections import message_refusal
from leveret.protocols.amqp10.termini import TargetNode
from leveret.protocols.amqp10.transfers import FlowFields, TransferFields
from leveret.protocols.common.connection import WORK_PER_REQUEST
from leveret.runtime.future import Future

# The first grant comes before any size is known. Later ones are for this many bytes of messages.
_FIRST_CREDIT: Final = 256
_CREDIT_BYTES: Final = 4 << 20
_CREDIT_MIN: Final = 8
_CREDIT_MAX: Final = 16_384
_HELD_BYTES_MAX: Final = 16 << 20  # Beyond this, the whole session's window closes.
# Of the messages on one connection that have not arrived in full.
_PARTIAL_MEMORY_BYTES_MAX: Final = 8 << 20
_PARTIAL_BYTES_MAX: Final = 1 << 30
_STATE_BYTES_MAX: Final = 256
_SECOND: Final = 1  # The receiver's settle mode in which the sender settles first.


class IncomingLink(Link):
    """Checks each transfer, and passes whole messages or their pieces to a subclass."""

    def __init__(
        self, session: LinkSession, attach: Attach, handle: i64, node: TargetNode, bytes_max: i64
    ) -> None:
        super().__init__(session, attach.name, handle, node)
        self.bytes_max = bytes_max
        self.holder = FrameHolder(session.connection, self._replay)
        self.outcomes = Outcomes(session)
        self.delivery_count: i64 = attach.initial_delivery_count or 0
        self.credit: i64 = _FIRST_CREDIT
        self._renew_at: i64 = _FIRST_CREDIT >> 1
        self._granted_at = self.delivery_count
        self._bytes_since_grant: i64 = 0
        self._is_congested = False
        self.snd_settle_mode: i64 = attach.snd_settle_mode
        self._rcv_settle_mode: i64 = attach.rcv_settle_mode
        self._whole_bytes_max = min(bytes_max, session.connection.inline_bytes_max)
        # The delivery in progress.
        self.delivery_id: i64 = 0
        self.is_settled = False
        self.settles = True  # Whether the broker settles it with its outcome, or the client does.
        self.state: bytes | None = None  # Encoded, if it has one.
        self._partial_bytes: i64 = ABSENT
        self._partial_memory_bytes: i64 = 0
        self._failure: Exception | None = None  # If set, the rest of it is skipped.

    # What a subclass supplies. A refusal or a `MalformedError` goes to `reject`.

    @abstractmethod
    def admit(self) -> Future | None:
        """Return what to wait for before the next transfer may be handled, if anything."""

    @abstractmethod
    def take_whole(self, data: bytes, at: i64, end: i64) -> None:
        """Handle a message that came in one frame."""

    @abstractmethod
    def add_piece(self, data: bytes, at: i64, end: i64) -> Future | None:
        """Keep a piece of a message, or return what to wait for before trying again."""

    @abstractmethod
    def memory_bytes(self) -> i64:
        """Return how much of the pieces so far is in memory, and in no other budget."""

    @abstractmethod
    def take_pieces(self) -> None:
        """Handle the message whose last piece has been added."""

    @abstractmethod
    def drop_pieces(self) -> None: ...

    def on_held(self, transfer: TransferFields) -> None:
        """Note a transfer that has to wait."""

    def reject(self, error: AmqpError) -> None:
        """Refuse the delivery in progress. A settled one has no outcome, so it ends the link."""
        self.connection.work += WORK_PER_REQUEST
        if not self.is_settled:
            self.settle(self.rejected_state(error))
        if self.is_settled or error.condition == errors.UNAUTHORIZED_ACCESS:
            self.fail(error)

    def rejected_state(self, error: AmqpError) -> bytes:
        return encode(Rejected(self.connection.error_for(error)))

    def settle(self, state: bytes) -> None:
        """Give the delivery in progress an outcome that waits for nothing."""
        if not self.is_settled:
            self.outcomes.add(self.delivery_id, state, self.settles, None, [])

    # Called by the session

    def send_flow(self) -> None:
        self.session.send_flow(self.handle, self.delivery_count, self.credit)

    def on_flow(self, flow: FlowFields) -> None:
        if flow.echo:
            self.send_flow()

    def on_transfer(self, transfer: TransferFields, data: bytes, at: i64, end: i64) -> None:
        if (
            transfer.state_at != ABSENT
            and transfer.state_end - transfer.state_at > _STATE_BYTES_MAX
        ):
            detail = f"the state of a transfer may have {_STATE_BYTES_MAX} bytes"
            self.fail(AmqpError(errors.RESOURCE_LIMIT_EXCEEDED, detail))
            return
        if not self.holder.is_holding:
            self._take(transfer, data, at, end)
            return
        self.holder.hold(data[at:end])
        self.on_held(transfer)
        self.connection.work += 1
        if self.holder.size > _HELD_BYTES_MAX and not self._is_congested:
            self._set_congested(True)
            self.holder.caught_up().then(self._end_congestion)

    def caught_up(self) -> Future | None:
        return self.holder.caught_up()

    def stop(self) -> Future | None:
        self.outcomes.stop()
        self._end_partial()
        if self.holder.commit_blocker is not None:
            for frame in self.holder.frames():
                self.session.drop_frame(frame, 0, len(frame))
        self.holder.close()
        return None

    # Deliveries

    def _replay(self, frame: bytes) -> None:
        fields, transfer = FieldReader(), TransferFields()
        fields.open(frame, 0, len(frame))
        transfer.read(fields)
        self._take(transfer, frame, 0, len(frame))
        if not self.is_attached:
            self.session.drop_frame(frame, 0, len(frame))

    def _take(self, transfer: TransferFields, data: bytes, at: i64, end: i64) -> None:
        blocked = self.admit()
        if blocked is not None:
            self._postpone(blocked, transfer, data[at:end])
            return
        payload_at = transfer.payload_at
        if self._partial_bytes == ABSENT:
            if transfer.delivery_id == ABSENT or self.credit <= 0:
                self.fail(_unexpected_delivery(transfer))
                return
            self._begin(transfer, data)
            if (
                not (transfer.has_more or transfer.is_aborted or transfer.is_resumed)
                and end - payload_at <= self._whole_bytes_max
                and not transfer.message_format
            ):
                try:
                    self.take_whole(data, payload_at, end)
                except (RefusalError, MalformedError) as failure:
                    self.reject(message_refusal(failure))
                self._count_delivery(end - payload_at)
                return
            self._begin_partial(transfer)
        self._take_piece(transfer, data, at, end)

    def _postpone(self, blocked: Future, transfer: TransferFields, frame: bytes) -> None:
        self.holder.postpone(blocked, frame)
        self.on_held(transfer)

    def _begin(self, transfer: TransferFields, data: bytes) -> None:
        self.delivery_id, self.is_settled = transfer.delivery_id, transfer.is_settled
        # A transfer may ask for the mode `first` on a link that has `second`, but not the reverse.
        self.settles = self._rcv_settle_mode != _SECOND or transfer.rcv_settle_mode == 0
        if transfer.state_at != ABSENT:
            self.state = data[transfer.state_at : transfer.state_end]
        elif self.state is not None:
            self.state = None

    def _begin_partial(self, transfer: TransferFields) -> None:
        self._partial_bytes = 0
        if transfer.is_resumed:
            self._failure = AmqpError(errors.NOT_IMPLEMENTED, "a delivery cannot be resumed")
        elif transfer.message_format:
            detail = f"the message format {transfer.message_format} is unknown; use 0"
            self._failure = AmqpError(errors.NOT_IMPLEMENTED, detail)

    def _take_piece(self, transfer: TransferFields, data: bytes, at: i64, end: i64) -> None:
        size = end - transfer.payload_at
        self.connection.work += WORK_PER_REQUEST
        error = self._check_piece(transfer, size)
        if error is not None:
            self.fail(error)
            return
        self.is_settled = self.is_settled or transfer.is_settled
        if transfer.state_at != ABSENT:
            self.state = data[transfer.state_at : transfer.state_end]
        if self._failure is None and not transfer.is_aborted:
            try:
                blocked = self.add_piece(data, transfer.payload_at, end)
                if blocked is not None:
                    self._postpone(blocked, transfer, data[at:end])
                    return
                if not transfer.has_more:
                    self.take_pieces()
            except (RefusalError, MalformedError) as failure:
                self._failure = failure.with_traceback(None)
        if self._partial_bytes == ABSENT:  # The link has ended.
            return
        self._partial_bytes += size
        self.connection.partial_bytes += size
        self._count_memory(self.memory_bytes())
        if transfer.is_aborted or not transfer.has_more:
            if self._failure is not None and not transfer.is_aborted:
                self.reject(message_refusal(self._failure))
            self._count_delivery(self._end_partial())

    def _check_piece(self, transfer: TransferFields, size: i64) -> AmqpError | None:
        connection = self.connection
        if transfer.delivery_id != ABSENT and transfer.delivery_id != self.delivery_id:
            detail = f"delivery {transfer.delivery_id} began before {self.delivery_id} had ended"
            return AmqpError(errors.INVALID_FIELD, detail)
        if transfer.is_aborted:
            return None
        if self._partial_bytes + size > self.bytes_max:
            detail = f"a message is larger than the maximum of {self.bytes_max} bytes"
            return AmqpError(errors.MESSAGE_SIZE_EXCEEDED, detail)
        if (
            connection.partial_memory_bytes > _PARTIAL_MEMORY_BYTES_MAX
            or connection.partial_bytes + size > max(self.bytes_max, i64(_PARTIAL_BYTES_MAX))
        ):
            return AmqpError(
                errors.RESOURCE_LIMIT_EXCEEDED,
                f"half-sent messages on one connection may have {_PARTIAL_BYTES_MAX} bytes, and"
                f" {_PARTIAL_MEMORY_BYTES_MAX} besides their bodies; finish some first",
            )
        return None

    def _count_memory(self, size: i64) -> None:
        self.connection.partial_memory_bytes += size - self._partial_memory_bytes
        self._partial_memory_bytes = size

    def _end_partial(self) -> i64:
        """Forget the message of several frames, if there is one. Return its size."""
        size = self._partial_bytes
        if size != ABSENT:
            self._partial_bytes, self._failure = ABSENT, None
            self._count_memory(0)
            self.connection.partial_bytes -= size
            self.drop_pieces()
        return size

    # Credit

    def _count_delivery(self, size: i64) -> None:
        self.delivery_count += 1
        self.credit -= 1
        self._bytes_since_grant += size
        if self.credit == self._renew_at:
            self.holder.caught_up().then(self._renew_credit)

    def _renew_credit(self) -> None:
        if self.is_attached:
            average = self._bytes_since_grant // (self.delivery_count - self._granted_at)
            wanted = min(_CREDIT_BYTES // max(average, i64(1)), i64(_CREDIT_MAX))
            wanted = max(wanted, i64(_CREDIT_MIN))
            self._granted_at, self._bytes_since_grant = self.delivery_count, 0
            self._renew_at = wanted >> 1
            if wanted > self.credit:  # Some clients cannot cope with credit that is taken back.
                self.credit = wanted
                self.send_flow()

    def _end_congestion(self) -> None:
        self._set_congested(False)

    def _set_congested(self, is_congested: bool) -> None:
        self._is_congested = is_congested
        self.session.congested_links += 1 if is_congested else -1
        self.session.update_window()


def _unexpected_delivery(transfer: TransferFields) -> AmqpError:
    if transfer.delivery_id == ABSENT:
        return AmqpError(errors.INVALID_FIELD, "the first transfer of a delivery has no id")
    return AmqpError(errors.TRANSFER_LIMIT_EXCEEDED, "a message was sent without link credit")
