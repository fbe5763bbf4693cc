"""The methods that consume, settle, confirm and commit."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Final

from leveret.broker.errors import RefusalError, ReplyCode, precondition_failed
from leveret.broker.session.subscription import REJECT, REQUEUE, REQUEUE_FAILED
from leveret.broker.session.transaction import Transaction
from leveret.message.table import short_string
from leveret.protocols.amqp091 import methods
from leveret.protocols.amqp091.confirms import Confirms
from leveret.protocols.amqp091.methods import Method
from leveret.protocols.amqp091.topology import queue_name

if TYPE_CHECKING:
    from leveret.protocols.amqp091.channel import Channel


def _flow(channel: Channel, active: bool) -> None:
    if not active:
        raise RefusalError(ReplyCode.NOT_IMPLEMENTED, "active=false")
    channel.reply(methods.CHANNEL_FLOW_OK.frame(channel.number, True))


def _request_access(channel: Channel, *ignored: object) -> None:
    """From AMQP 0-8. Some clients still send it."""
    channel.reply(methods.ACCESS_REQUEST_OK.frame(channel.number, 1))


def _qos(channel: Channel, prefetch_size: int, count: int, is_global: bool) -> None:
    if prefetch_size:
        raise RefusalError(ReplyCode.NOT_IMPLEMENTED, f"prefetch_size!=0 ({prefetch_size})")
    if is_global:
        channel.session.set_shared_prefetch(count)
    else:
        # Celery raises its prefetch this way for each ETA task that it holds, unless the broker
        # is named RabbitMQ.
        channel.session.set_prefetch(count, channel.connection.peer.product == "py-amqp")
    channel.reply(methods.BASIC_QOS_OK.frame(channel.number))


def _consume(
    channel: Channel,
    name: str,
    tag: str,
    no_local: bool,
    no_ack: bool,
    exclusive: bool,
    no_wait: bool,
    arguments: bytes,
) -> None:
    consumer = channel.session.consume(queue_name(channel, name), tag, no_ack, exclusive, arguments)
    assert consumer.tag is not None
    consumer.encoded_tag = short_string(consumer.tag)
    if not no_wait:
        channel.reply(methods.BASIC_CONSUME_OK.frame(channel.number, consumer.tag))


def _cancel(channel: Channel, tag: str, no_wait: bool) -> None:
    committed = channel.session.cancel(tag)
    if not no_wait:
        channel.reply(methods.BASIC_CANCEL_OK.frame(channel.number, tag), committed)


def _ignore_cancel_ok(channel: Channel, tag: str) -> None:
    """Some clients answer the broker's `basic.cancel`, although it says no-wait."""


def _get(channel: Channel, name: str, no_ack: bool) -> None:
    if not channel.session.get(queue_name(channel, name), no_ack):
        channel.reply(methods.BASIC_GET_EMPTY.frame(channel.number, ""))


def _reject(channel: Channel, tag: int, requeue: bool) -> None:
    channel.settle(tag, False, REQUEUE_FAILED if requeue else REJECT)


def _nack(channel: Channel, tag: int, multiple: bool, requeue: bool) -> None:
    channel.settle(tag, multiple, REQUEUE if requeue else REJECT)


def _recover_async(channel: Channel, requeue: bool) -> None:
    if not requeue:
        raise RefusalError(ReplyCode.NOT_IMPLEMENTED, "requeue=false")
    channel.wait_for(channel.session.settle_through(channel.session.last_tag, REQUEUE))


def _recover(channel: Channel, requeue: bool) -> None:
    _recover_async(channel, requeue)
    channel.reply(methods.BASIC_RECOVER_OK.frame(channel.number), channel.awaited)


def _select_confirms(channel: Channel, no_wait: bool) -> None:
    if channel.session.transaction is not None:
        raise precondition_failed("cannot switch from tx to confirm mode")
    if channel.confirms is None:
        scheduler = channel.vhost.broker.scheduler
        channel.confirms = Confirms(scheduler, channel.connection.output, channel.session)
        channel.session.publisher.receipt.wants_commit = True
    if not no_wait:
        channel.reply(methods.CONFIRM_SELECT_OK.frame(channel.number))


def _select_transactions(channel: Channel) -> None:
    if channel.confirms is not None:
        raise precondition_failed("cannot switch from confirm to tx mode")
    channel.session.begin_transactions()
    channel.reply(methods.TX_SELECT_OK.frame(channel.number))


def _commit(channel: Channel) -> None:
    transaction = _transaction(channel)
    channel.connection.work += transaction.operations
    committed = transaction.commit()
    channel.reply(methods.TX_COMMIT_OK.frame(channel.number), committed)


def _rollback(channel: Channel) -> None:
    transaction = _transaction(channel)
    if transaction.operations:  # Putting a tag back costs as much as there are outstanding.
        channel.connection.work += transaction.operations + channel.session.unacked.count
    transaction.rollback()
    channel.reply(methods.TX_ROLLBACK_OK.frame(channel.number))


def _transaction(channel: Channel) -> Transaction:
    transaction = channel.session.transaction
    if transaction is None:
        raise precondition_failed("channel is not transactional")
    return transaction


MESSAGING_HANDLERS: Final[list[tuple[Method, Callable[..., None]]]] = [
    (methods.CHANNEL_FLOW, _flow),
    (methods.ACCESS_REQUEST, _request_access),
    (methods.BASIC_QOS, _qos),
    (methods.BASIC_CONSUME, _consume),
    (methods.BASIC_CANCEL, _cancel),
    (methods.BASIC_CANCEL_OK, _ignore_cancel_ok),
    (methods.BASIC_GET, _get),
    (methods.BASIC_REJECT, _reject),
    (methods.BASIC_NACK, _nack),
    (methods.BASIC_RECOVER_ASYNC, _recover_async),
    (methods.BASIC_RECOVER, _recover),
    (methods.CONFIRM_SELECT, _select_confirms),
    (methods.TX_SELECT, _select_transactions),
    (methods.TX_COMMIT, _commit),
    (methods.TX_ROLLBACK, _rollback),
]
