"""The coordinator: the node to which a client sends `declare` and `discharge` (part 4)."""

from leveret.broker.session.session import Session
from leveret.message.amqp10.sections import Sections, section_value
from leveret.protocols.amqp10.errors import INVALID_FIELD, NOT_IMPLEMENTED, AmqpError
from leveret.protocols.amqp10.nodes.transactions import (
    InDoubtError,
    LocalTransactions,
    OpenTransaction,
    unknown_id,
)
from leveret.protocols.amqp10.performatives import (
    Attach,
    Coordinator,
    Declare,
    Declared,
    Discharge,
    Error,
    Rejected,
    decode,
    encode,
)
from leveret.protocols.amqp10.termini import Service, TargetNode
from leveret.protocols.amqp10.transfers import ACCEPTED_STATE
from leveret.runtime.future import Future

_CAPABILITIES = ("amqp:local-transactions", "amqp:multi-txns-per-ssn", "amqp:multi-ssns-per-txn")
_MESSAGE_BYTES_MAX = 4096
_DESCRIPTION_BYTES_MAX = 400  # So that an outcome fits the smallest frame.


class CoordinatorNode(TargetNode):
    """The target of one control link. When the link ends, its transactions are rolled back."""

    def __init__(self, transactions: LocalTransactions, session: Session, attach: Attach) -> None:
        outcomes = () if attach.source is None else attach.source.outcomes
        can_reject = not outcomes or "amqp:rejected:list" in outcomes
        self._service = _CoordinatorService(transactions, session, can_reject)
        super().__init__(Coordinator(_CAPABILITIES), service=self._service)

    def release(self, closed: bool) -> Future | None:
        self._service.roll_back_all()
        return None


class _CoordinatorService(Service):
    """Carries out one link's declares and discharges."""

    def __init__(self, transactions: LocalTransactions, session: Session, can_reject: bool) -> None:
        self.bytes_max = _MESSAGE_BYTES_MAX
        self._transactions, self._session = transactions, session
        self._can_reject = can_reject
        self._declared: dict[bytes, OpenTransaction] = {}

    async def handle(self, message: bytes) -> bytes:
        try:
            return await self._carry_out(_body_of(message))
        except AmqpError as error:
            # A client takes a rejected commit for a rollback, so a doubt must end the link.
            if not self._can_reject or isinstance(error, InDoubtError):
                raise
            description = error.detail.encode(errors="replace")[:_DESCRIPTION_BYTES_MAX]
            return encode(Rejected(Error(error.condition, description.decode(errors="ignore"))))

    def roll_back_all(self) -> None:
        while self._declared:
            self._transactions.discharge(self._declared.popitem()[1], commit=False)

    async def _carry_out(self, request: object) -> bytes:
        if isinstance(request, Discharge):
            transaction = self._declared.pop(request.txn_id, None)
            if transaction is None:
                raise unknown_id(request.txn_id)
            await self._transactions.discharge(transaction, commit=not request.fail)
            return ACCEPTED_STATE
        if not isinstance(request, Declare):
            raise AmqpError(INVALID_FIELD, "a coordinator takes only declare and discharge")
        if request.global_id is not None:
            raise AmqpError(NOT_IMPLEMENTED, "there are no distributed transactions")
        transaction = self._transactions.declare(self._session)
        self._declared[transaction.id] = transaction
        return encode(Declared(transaction.id))


def _body_of(message: bytes) -> object:
    found = Sections()
    found.load(message, 0, len(message))
    if found.body_at == found.body_end:
        return None
    return decode(message, section_value(message, found.body_at, found.body_end), found.body_end)[0]
