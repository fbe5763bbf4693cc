"""Which queues a message would reach, and through which bindings."""

from dataclasses import dataclass

from leveret.broker.binding import Binding
from leveret.broker.exchange import Exchange
from leveret.broker.queue import Queue
from leveret.broker.vhost import VirtualHost
from leveret.message.message import HAS_DELAY, Message


@dataclass(frozen=True)
class Hop:
    source: Exchange
    destination: Queue | Exchange
    binding: Binding | None  # None for the default exchange, and for an alternate exchange.
    is_alternate: bool


def explain(
    vhost: VirtualHost, exchange: Exchange, message: Message
) -> tuple[list[Queue], list[Hop]]:
    """Takes a scanned message. It is routed exactly as a publish would be, and goes nowhere."""
    message.notable &= ~HAS_DELAY  # Where it would go when due.
    steps: list[tuple[Exchange, Queue | Exchange, Binding | None]] = []
    queues = vhost.router.route(exchange, message, steps)
    return queues, [
        Hop(source, destination, binding, binding is None and isinstance(destination, Exchange))
        for source, destination, binding in dict.fromkeys(steps)
    ]
