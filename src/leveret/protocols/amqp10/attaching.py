"""Answers an `attach`: finds the link's node, and makes the link or refuses it."""

from dataclasses import replace
from typing import Final

from leveret.broker.errors import RefusalError
from leveret.broker.session.subscription import FAILS_BY_DEFAULT
from leveret.message.table import encode_value, join_table, split_table
from leveret.protocols.amqp10 import errors
from leveret.protocols.amqp10.consumer_link import ConsumerLink, SessionSink
from leveret.protocols.amqp10.errors import AmqpError
from leveret.protocols.amqp10.incoming import IncomingLink
from leveret.protocols.amqp10.link import Link, LinkSession
from leveret.protocols.amqp10.performatives import (
    MIXED,
    RECEIVER,
    SECOND,
    SETTLED,
    UNSETTLED,
    Attach,
    Modified,
    Released,
)
from leveret.protocols.amqp10.publish_link import PublishLink
from leveret.protocols.amqp10.service_links import ReplyLink, RequestLink
from leveret.protocols.amqp10.termini import Node, SourceNode

SESSION_HANDLE_MAX: Final = 4095
_CONNECTION_LINKS_MAX: Final = 16_384
_ATTACH_BYTES_MAX: Final = 16 << 10
_OUTCOMES: Final = tuple(
    f"amqp:{outcome}:list" for outcome in ("accepted", "rejected", "released", "modified")
)
# The properties of an `attach` that are arguments of its consumer.
_CONSUMER_ARGUMENTS: Final = {
    "rabbitmq:priority": "x-priority",
    "rabbitmq:consumer-timeout": "x-consumer-timeout",
}


def choose_handle(session: LinkSession, attach: Attach, client_handle_max: int) -> int:
    """Return the broker's handle for a new link, or raise the error that ends the session."""
    if attach.handle in session.links:
        raise AmqpError(errors.HANDLE_IN_USE, f"the handle {attach.handle} is already attached")
    if session.connection.link_count >= _CONNECTION_LINKS_MAX:
        detail = f"a connection may have {_CONNECTION_LINKS_MAX} links"
        raise AmqpError(errors.RESOURCE_LIMIT_EXCEEDED, detail)
    handles = range(min(client_handle_max, SESSION_HANDLE_MAX) + 1)
    if attach.handle in handles and attach.handle not in session.own_handles:
        return attach.handle
    for handle in handles:
        if handle not in session.own_handles:
            return handle
    raise AmqpError(errors.RESOURCE_LIMIT_EXCEEDED, f"the session may have {len(handles)} links")


async def attach_link(
    session: LinkSession, sink: SessionSink, attach: Attach, handle: int, size: int
) -> None:
    """Answer an `attach` of that many bytes, and add its link to the session."""
    is_sender = attach.role == RECEIVER  # The broker has the other role.
    reply = Attach(
        attach.name if size <= _ATTACH_BYTES_MAX else attach.name[:1024],
        handle,
        not attach.role,
        attach.snd_settle_mode,
        attach.rcv_settle_mode,
        initial_delivery_count=0 if is_sender else None,
    )
    try:
        _require_valid(attach, size)
        if is_sender:
            await _attach_receiver(session, sink, attach, reply)
        else:
            await _attach_sender(session, attach, reply)
    except RefusalError as refusal:
        if not session.has_ended:
            # A refusal is an `attach` without the broker's terminus, and then a `detach`.
            link = Link(session, reply.name, handle, None)
            if size <= _ATTACH_BYTES_MAX:
                reply.source = None if is_sender else attach.source
                reply.target = attach.target if is_sender else None
            _add(session, link, attach, reply)
            link.fail(refusal)


def _require_valid(attach: Attach, size: int) -> None:
    if size > _ATTACH_BYTES_MAX:
        detail = f"an attach may have {_ATTACH_BYTES_MAX} bytes, and this one has {size}"
        raise AmqpError(errors.RESOURCE_LIMIT_EXCEEDED, detail)
    if attach.snd_settle_mode > MIXED or attach.rcv_settle_mode > SECOND:
        raise AmqpError(errors.INVALID_FIELD, "the attach has an unknown settle mode")


def _add(session: LinkSession, link: Link, attach: Attach, reply: Attach) -> None:
    session.links[attach.handle] = session.own_handles[reply.handle] = link
    session.connection.link_count += 1
    node: Node | None = link.node
    if node is not None:
        reply.properties, reply.offered_capabilities = node.properties, node.offered_capabilities
    session.connection.send(session.channel, reply)


async def _attach_sender(session: LinkSession, attach: Attach, reply: Attach) -> None:
    node = await session.nodes.open_target(attach, session.core)
    link: IncomingLink
    if node.service is None:
        link = PublishLink(session, attach, reply.handle, node)
    else:
        link = RequestLink(session, attach, reply.handle, node, node.service)
    reply.source, reply.target = attach.source, node.terminus
    reply.max_message_size = link.bytes_max
    if node.service is None:
        node.offered_capabilities += ("DELAYED_DELIVERY",)
    _add(session, link, attach, reply)
    if node.queue is not None and node.queue.deleted:
        link.fail(errors.queue_deleted(node.queue.description()))
    if link.is_attached:
        if node.service is None:
            session.connection.admit_publish()  # From now on, the connection hears of alarms.
            session.update_window()
        link.send_flow()


async def _attach_receiver(
    session: LinkSession, sink: SessionSink, attach: Attach, reply: Attach
) -> None:
    node = await session.nodes.open_source(attach, session.core)
    link: Link | None = None
    try:
        if node.replies is None:
            link = await _consume(session, sink, attach, reply, node)
        else:
            link = ReplyLink(session, attach, reply.handle, node)
            node.replies.attach(link.send)
    finally:
        if link is None:
            node.abandon()
    is_settled = attach.snd_settle_mode == SETTLED or node.replies is not None
    reply.snd_settle_mode = SETTLED if is_settled else UNSETTLED
    if attach.snd_settle_mode == MIXED and node.replies is None:
        reply.snd_settle_mode = MIXED  # Some clients refuse any other mode than they asked for.
    default = Modified(delivery_failed=True) if _fails_by_default(attach) else Released()
    reply.source = replace(node.terminus, default_outcome=default, outcomes=_OUTCOMES)
    reply.target = attach.target
    _add(session, link, attach, reply)


async def _consume(
    session: LinkSession, sink: SessionSink, attach: Attach, reply: Attach, node: SourceNode
) -> ConsumerLink:
    core = session.core
    limit = session.connection.broker.limits.channel_consumers_max
    if limit is not None and len(core.subscriptions) >= limit:
        detail = f"reached maximum ({limit}) of consumers per session"
        raise AmqpError(errors.RESOURCE_LIMIT_EXCEEDED, detail)
    tag = attach.name.encode()[:200].decode(errors="ignore")
    subscription = await core.subscribe(
        node.queue_name,
        "" if tag in core.subscriptions else tag,
        auto_ack=attach.snd_settle_mode == SETTLED,
        exclusive=node.is_exclusive,
        arguments=_consumer_arguments(attach, node),
        reply_queue=node.reply_queue,
    )
    return ConsumerLink(session, attach, reply.handle, node, sink, subscription)


def _fails_by_default(attach: Attach) -> bool:
    """Return whether the source's default outcome counts a failure.

    No more of it is applied, since a lost connection must not remove a message from its queue.
    """
    outcome = None if attach.source is None else attach.source.default_outcome
    return isinstance(outcome, Modified) and outcome.delivery_failed


def _consumer_arguments(attach: Attach, node: SourceNode) -> bytes:
    arguments = split_table(node.arguments)
    if _fails_by_default(attach) and attach.snd_settle_mode != SETTLED:
        arguments[FAILS_BY_DEFAULT] = encode_value(True)
    for name, argument in _CONSUMER_ARGUMENTS.items():
        value = (attach.properties or {}).get(name)
        if value is not None:
            if isinstance(value, bool) or not isinstance(value, int) or value >= 1 << 63:
                raise AmqpError(errors.INVALID_FIELD, f"the property {name} must be an integer")
            arguments[argument] = encode_value(int(value))
    return join_table(arguments)
