"""Reads the state of AMQP 1.0 sessions. It is imported only once such a client has connected."""

from collections.abc import Iterable

from leveret.broker.session.client import Client
from leveret.broker.session.session import sessions_of
from leveret.management.handling.call import Call
from leveret.management.views import sessions as views
from leveret.message.amqp10.types import Array, Described
from leveret.message.message import DIRECT_REPLY_TO
from leveret.protocols.amqp10.attaching import SESSION_HANDLE_MAX
from leveret.protocols.amqp10.consumer_link import ConsumerLink, SessionSink
from leveret.protocols.amqp10.frames import UINT_MAX
from leveret.protocols.amqp10.incoming import IncomingLink
from leveret.protocols.amqp10.link import LinkSession
from leveret.protocols.amqp10.outgoing import OutgoingLink
from leveret.protocols.amqp10.performatives import Target
from leveret.protocols.amqp10.termini import SourceNode, TargetNode

_SETTLE_MODES = ("unsettled", "settled", "mixed")


def open_sessions(client: Client) -> Iterable[LinkSession]:
    sinks = [session.sink for session in sessions_of(client)]
    return [sink.session for sink in sinks if isinstance(sink, SessionSink) and sink.session]


def session_view(call: Call, session: LinkSession) -> views.AmqpSession:
    links = [(handle, link) for handle, link in sorted(session.links.items()) if link.is_attached]
    window = session.window_end - session.next_incoming_id if session.is_window_open else 0
    return views.AmqpSession(
        channel_number=session.channel,
        handle_max=SESSION_HANDLE_MAX,
        next_incoming_id=session.next_incoming_id & UINT_MAX,
        incoming_window=window,
        next_outgoing_id=session.sender.next_id & UINT_MAX,
        remote_incoming_window=session.sender.window(),
        remote_outgoing_window=max(session.client_window_end - session.next_incoming_id, 0),
        outgoing_unsettled_deliveries=session.core.unacked.count,
        incoming_links=[_incoming(h, link) for h, link in links if isinstance(link, IncomingLink)],
        outgoing_links=[_outgoing(h, link) for h, link in links if isinstance(link, OutgoingLink)],
    )


def _incoming(handle: int, link: IncomingLink) -> views.IncomingLink:
    assert isinstance(link.node, TargetNode)
    target = link.node.terminus
    address = target.address if isinstance(target, Target) else "amqp:coordinator:list"
    return views.IncomingLink(
        handle=handle,
        link_name=link.name,
        snd_settle_mode=_SETTLE_MODES[link.snd_settle_mode],
        target_address=_without_secret(address) if address else None,
        max_message_size=link.bytes_max,
        delivery_count=link.delivery_count & UINT_MAX,
        credit=link.credit,
        unconfirmed_messages=link.outcomes.waiting,
    )


def _outgoing(handle: int, link: OutgoingLink) -> views.OutgoingLink:
    assert isinstance(link.node, SourceNode)
    source, consumer = link.node.terminus, link if isinstance(link, ConsumerLink) else None
    return views.OutgoingLink(
        handle=handle,
        link_name=link.name,
        source_address=_without_secret(source.address or ""),
        queue_name="" if link.node.reply_queue else link.node.queue_name,
        send_settled=consumer is None or consumer.subscription.auto_ack,
        max_message_size=link.max_message_size or "unlimited",
        filter=[_filter(name, value) for name, value in (source.filter or {}).items()],
        delivery_count=link.delivery_count() & UINT_MAX,
        credit=link.credit(),
        consumer_timeout=consumer is not None and bool(consumer.released_tags),
    )


def _without_secret(address: str) -> str:
    """Cut the name of a direct reply-to queue, with which anyone could send replies."""
    return "".join(address.partition(DIRECT_REPLY_TO)[:2])


def _filter(name: str, value: object) -> views.LinkFilter:
    if not isinstance(value, Described):
        value = Described(name, value)
    descriptor = value.descriptor
    shown = int(descriptor) if isinstance(descriptor, int) else str(descriptor)
    return views.LinkFilter(str(name), shown, _as_json(value.value))


def _as_json(value: object) -> object:
    if isinstance(value, dict):
        return [{"key": str(key), "value": _as_json(item)} for key, item in value.items()]
    if isinstance(value, Array | list):
        return [_as_json(item) for item in (value.items if isinstance(value, Array) else value)]
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    if value is None or isinstance(value, bool):
        return value
    return next((kind(value) for kind in (int, float) if isinstance(value, kind)), str(value))
