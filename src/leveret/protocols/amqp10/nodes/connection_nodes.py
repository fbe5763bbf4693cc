"""Finds the queues that one connection's links name."""

from urllib.parse import unquote

from leveret.broker.access.permissions import WRITE
from leveret.broker.broker import Broker
from leveret.broker.session.client import Client
from leveret.broker.session.session import Session
from leveret.message.message import Message, make_address
from leveret.protocols.amqp10 import errors
from leveret.protocols.amqp10.errors import AmqpError
from leveret.protocols.amqp10.performatives import Attach, Target
from leveret.protocols.amqp10.termini import Nodes, SourceNode, TargetNode, Transactions


class _NoTransactions(Transactions):
    def publish(self, txn_id: bytes, session: Session, message: Message) -> None:
        raise AmqpError("amqp:transaction:unknown-id", "there is no such transaction")

    def settle(
        self, txn_id: bytes, session: Session, first_tag: int, last_tag: int, outcome: int
    ) -> None:
        raise AmqpError("amqp:transaction:unknown-id", "there is no such transaction")

    def on_session_closing(self, session: Session) -> None:
        pass


class ConnectionNodes(Nodes):
    """Takes the address `/queues/NAME`."""

    def __init__(self, broker: Broker, client: Client, container_id: str) -> None:
        self._client = client
        self.transactions = _NoTransactions()

    async def open_target(self, attach: Attach, session: Session) -> TargetNode:
        if not isinstance(attach.target, Target):
            raise AmqpError(errors.NOT_IMPLEMENTED, "the target must be a queue")
        self._client.require_permission(WRITE, "exchange", "")
        queue = self._client.vhost.queue(_queue_name(attach.target.address))
        return TargetNode(attach.target, route=make_address("", queue.name), queue=queue)

    async def open_source(self, attach: Attach, session: Session) -> SourceNode:
        if attach.source is None or attach.source.filter:
            raise AmqpError(errors.NOT_IMPLEMENTED, "the source must be a queue, with no filter")
        return SourceNode(attach.source, queue_name=_queue_name(attach.source.address))


def _queue_name(address: str | None) -> str:
    if address is None or not address.startswith("/queues/"):
        raise AmqpError(errors.INVALID_FIELD, "the address must be /queues/NAME")
    return unquote(address.removeprefix("/queues/"))
