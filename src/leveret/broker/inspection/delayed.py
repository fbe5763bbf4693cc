"""Finds the hidden queue of a delayed exchange."""

from leveret.broker.access.permissions import READ
from leveret.broker.errors import access_refused, precondition_failed
from leveret.broker.queue.queue import Queue
from leveret.broker.routing.exchange import DELAYED_EXCHANGE_TYPE, Exchange
from leveret.broker.session.client import Client


def delay_queue_of(exchange: Exchange) -> Queue:
    if exchange.delay_queue is None:
        raise precondition_failed(
            f"{exchange.description} is not of type '{DELAYED_EXCHANGE_TYPE}'"
        )
    return exchange.delay_queue


def readable_delay_queue(client: Client, exchange_name: str) -> Queue:
    """Return a delayed exchange's queue, if the client may read every message in it."""
    client.require_permission(READ, "exchange", exchange_name)
    exchange = client.vhost.exchange(exchange_name)
    queue = delay_queue_of(exchange)
    if client.topic_permission(exchange) is not None:
        raise access_refused(
            f"user '{client.user.name}' may read only some topics of {exchange.description}"
        )
    return queue
