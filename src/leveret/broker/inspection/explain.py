"""Works out which queues a message would reach, and through which bindings."""

from dataclasses import dataclass

from leveret.broker.binding import Binding
from leveret.broker.definitions.vhost import VirtualHost
from leveret.broker.queue.due_times import take_due_time
from leveret.broker.queue.queue import Queue
from leveret.broker.routing.exchange import Exchange
from leveret.broker.session import publisher
from leveret.message.hidden_fields import set_bcc_array
from leveret.message.message import HAS_CC, HAS_DELAY, HAS_DUE_TIME, HAS_NON_STRING_KEY, Message
from leveret.message.properties import Properties


@dataclass(frozen=True)
class Hop:
    """One step of a route, from an exchange to a queue or to another exchange."""

    source: Exchange
    destination: Queue | Exchange
    binding: Binding | None  # None for the default exchange, and for an alternate exchange.
    is_alternate: bool


def trace_route(
    vhost: VirtualHost, exchange: Exchange, message: Message
) -> tuple[list[Queue], list[Hop]]:
    """Return the queues that a message would reach and the hops there, without sending it.

    The message must have been through `Message.scan`. This raises the refusal that a publish would
    get, but checks no permissions. Past a delayed exchange, the route is the one that the message
    would take once it is due.
    """
    immediate_targets(vhost, exchange, message)
    message.scan_flags &= ~HAS_DELAY
    steps: list[tuple[Exchange, Queue | Exchange, Binding | None]] = []
    queues = vhost.router.route(exchange, message, steps)
    return queues, [
        Hop(source, destination, binding, binding is None and isinstance(destination, Exchange))
        for source, destination, binding in dict.fromkeys(steps)
    ]


def immediate_targets(vhost: VirtualHost, exchange: Exchange, message: Message) -> list[Queue]:
    """Return the queues that a publish would enter at once, or raise its refusal.

    For a delayed exchange, that is the internal queue in which its messages wait.
    """
    publisher.require_not_internal(exchange)
    if message.scan_flags & HAS_CC:
        properties = Properties(message.properties)
        set_bcc_array(message, publisher.take_blind_copies(properties))
        message.properties = properties.encode()
        publisher.require_few_copies(message)
    queues = vhost.router.route(exchange, message)
    if message.scan_flags & HAS_NON_STRING_KEY:
        publisher.require_valid_keys(message, queues)
    if message.scan_flags & HAS_DUE_TIME:
        take_due_time(message, vhost.context.scheduler)
    return queues
