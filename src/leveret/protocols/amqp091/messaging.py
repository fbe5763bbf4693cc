"""The handlers of the methods that consume, settle, confirm and commit."""

from typing import Final

from leveret.broker.errors import RefusalError, ReplyCode, precondition_failed
from leveret.broker.session.subscription import REJECT, REQUEUE, REQUEUE_AS_FAILURE
from leveret.broker.session.transaction import Transaction
from leveret.message.table import short_string
from leveret.protocols.amqp091 import methods
from leveret.protocols.amqp091.confirms import Confirms
from leveret.protocols.amqp091.context import ChannelContext, Handler, Reply
from leveret.protocols.amqp091.methods import Method


def _flow(channel: ChannelContext, active: bool) -> Reply:
    if not active:
        raise RefusalError(ReplyCode.NOT_IMPLEMENTED, "active=false")
    return Reply(methods.CHANNEL_FLOW_OK.frame(channel.number, True))


def _request_access(channel: ChannelContext, *ignored: object) -> Reply:
    """Answer `access.request`, a method of AMQP 0-8 that some clients still send."""
    return Reply(methods.ACCESS_REQUEST_OK.frame(channel.number, 1))


def _qos(channel: ChannelContext, prefetch_size: int, count: int, is_global: bool) -> Reply:
    if prefetch_size:
        raise RefusalError(ReplyCode.NOT_IMPLEMENTED, f"prefetch_size!=0 ({prefetch_size})")
    if is_global:
        channel.session.set_shared_prefetch(count)
    else:
        # Celery raises its prefetch this way for each ETA task that it holds, unless the broker
        # is named RabbitMQ.
        channel.session.set_prefetch(
            count, for_live_consumers=channel.client_info.product == "py-amqp"
        )
    return Reply(methods.BASIC_QOS_OK.frame(channel.number))


async def _consume(
    channel: ChannelContext,
    name: str,
    tag: str,
    no_local: bool,
    no_ack: bool,
    exclusive: bool,
    no_wait: bool,
    arguments: bytes,
) -> Reply | None:
    limit = channel.connection.broker.limits.channel_consumers_max
    if limit is not None and len(channel.session.subscriptions) >= limit:
        detail = f"reached maximum ({limit}) of consumers per channel"
        raise RefusalError(ReplyCode.NOT_ALLOWED, detail)
    subscription = await channel.session.subscribe(
        channel.queue_name(name), tag, auto_ack=no_ack, exclusive=exclusive, arguments=arguments
    )
    assert subscription.tag is not None
    subscription.encoded_tag = short_string(subscription.tag)
    if no_wait:
        return None
    return Reply(methods.BASIC_CONSUME_OK.frame(channel.number, subscription.tag))


def _cancel(channel: ChannelContext, tag: str, no_wait: bool) -> Reply | None:
    cancelled = channel.session.cancel(tag)
    return None if no_wait else Reply(methods.BASIC_CANCEL_OK.frame(channel.number, tag), cancelled)


def _ignore_cancel_ok(channel: ChannelContext, tag: str) -> None:
    """Ignore the answer that some clients give to the broker's no-wait `basic.cancel`."""


async def _get(channel: ChannelContext, name: str, no_ack: bool) -> Reply | None:
    if await channel.session.get_message(channel.queue_name(name), auto_ack=no_ack):
        return None  # The sink has sent `basic.get-ok`.
    return Reply(methods.BASIC_GET_EMPTY.frame(channel.number, ""))


def _reject(channel: ChannelContext, tag: int, requeue: bool) -> None:
    channel.settle(tag, REQUEUE_AS_FAILURE if requeue else REJECT, multiple=False)


def _nack(channel: ChannelContext, tag: int, multiple: bool, requeue: bool) -> Reply | None:
    settling = channel.settle(tag, REQUEUE if requeue else REJECT, multiple=multiple)
    return None if settling is None else Reply(b"", settling)


def _recover_async(channel: ChannelContext, requeue: bool) -> Reply:
    if not requeue:
        raise RefusalError(ReplyCode.NOT_IMPLEMENTED, "requeue=false")
    return Reply(b"", channel.session.settle_through(channel.session.last_tag, REQUEUE))


def _recover(channel: ChannelContext, requeue: bool) -> Reply:
    requeued = _recover_async(channel, requeue).after
    return Reply(methods.BASIC_RECOVER_OK.frame(channel.number), requeued)


def _select_confirms(channel: ChannelContext, no_wait: bool) -> Reply | None:
    session, connection = channel.session, channel.connection
    if session.transaction is not None:
        raise precondition_failed("cannot switch from tx to confirm mode")
    if channel.confirms is None:
        channel.confirms = Confirms(connection.broker.scheduler, connection.output, session)
        session.publisher.options.wants_commit = True
    return None if no_wait else Reply(methods.CONFIRM_SELECT_OK.frame(channel.number))


def _select_transactions(channel: ChannelContext) -> Reply:
    if channel.confirms is not None:
        raise precondition_failed("cannot switch from confirm to tx mode")
    channel.session.begin_transactions()
    return Reply(methods.TX_SELECT_OK.frame(channel.number))


async def _commit(channel: ChannelContext) -> Reply:
    transaction = _transaction(channel)
    channel.connection.work += transaction.operations
    committed = await transaction.commit(channel.connection.broker.coordinate_commit)
    return Reply(methods.TX_COMMIT_OK.frame(channel.number), committed)


def _rollback(channel: ChannelContext) -> Reply:
    transaction = _transaction(channel)
    if transaction.operations:  # Putting a tag back may rebuild the list of unacked deliveries.
        channel.connection.work += transaction.operations + channel.session.unacked.count
    transaction.rollback()
    return Reply(methods.TX_ROLLBACK_OK.frame(channel.number))


def _transaction(channel: ChannelContext) -> Transaction:
    transaction = channel.session.transaction
    if transaction is None:
        raise precondition_failed("channel is not transactional")
    return transaction


MESSAGING_HANDLERS: Final[list[tuple[Method, Handler]]] = [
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
