"""Reads the present values of the broker's counters."""

from collections.abc import Iterable, Iterator
from itertools import chain
from typing import NamedTuple

import psutil

from leveret.broker.broker import Broker
from leveret.broker.counts import COUNT_NAMES
from leveret.broker.definitions.vhost import VirtualHost
from leveret.broker.queue.features.deduplication import Deduplication
from leveret.broker.queue.features.groups import Groups
from leveret.broker.queue.local.local_queue import feature_of, local_queue
from leveret.broker.queue.local.order import PriorityOrder
from leveret.broker.queue.queue import Queue
from leveret.broker.routing.exchange import Exchange
from leveret.broker.session.client import Client
from leveret.broker.session.session import Session
from leveret.broker.session.session import sessions_of as sessions_of_client
from leveret.broker.session.stream_operations import require_stream
from leveret.management.context import Context
from leveret.management.statistics.history import Reading
from leveret.management.time_slicing import TimeSlicer

_DELIVERIES = slice(COUNT_NAMES.index("deliver"), COUNT_NAMES.index("get_no_ack") + 1)
_MESSAGE_STATS = slice(COUNT_NAMES.index("ack") + 1)  # The counts after it are only metrics.


class Resources(NamedTuple):
    memory_bytes: int
    descriptors: int
    sockets: int
    disk_free_bytes: int


def queues_in(vhosts: Iterable[VirtualHost]) -> Iterator[Queue]:
    """Yield the queues from copied lists, so that the broker may change during the iteration."""
    for vhost in list(vhosts):
        yield from list(vhost.queues.values())


def local_queues(queues: Iterable[Queue]) -> Iterator[Queue]:
    return (queue for queue in queues if queue.is_local())


def consumer_count(queue: Queue) -> int:
    return queue.consumer_count() if queue.is_local() else 0


def consumer_utilisation(queue: Queue) -> float:
    """Return the share of time in which consumers could take a message at once, or 0 with none."""
    utilisation = queue.consumers.utilisation if queue.is_local() else None
    return 0.0 if utilisation is None else round(utilisation.at(queue.scheduler.now_ms), 4)


def sessions_of(clients: Iterable[Client]) -> Iterator[Session]:
    for client in list(clients):
        yield from sessions_of_client(client)


def with_deliver_get(counts: Reading) -> Reading:
    return (*counts[_MESSAGE_STATS], sum(counts[_DELIVERIES]))


def with_sum(lengths: Reading) -> Reading:
    return (*lengths, sum(lengths))


def lengths_of(queue: Queue) -> Reading:
    """Return the ready and unacknowledged counts. Only a queue's own node counts them.

    A stream's messages are ready once they are committed, whatever its consumers hold. Clients take
    that count as a sign that their messages have been confirmed.
    """
    if queue.stream is not None:
        log = require_stream(queue).log
        return (log.count_from(0) if log is not None and queue.is_local() else 0), 0
    return (queue.ready(), queue.unacked) if queue.is_local() else (0, 0)


def behind_groups(queue: Queue) -> int:
    """Estimate the ready messages that wait behind others of their group.

    The queue counts those that it has examined, and some of them may have left since.
    """
    groups = feature_of(queue, Groups)
    return 0 if groups is None else groups.behind()


def groups_held(queue: Queue) -> int:
    groups = feature_of(queue, Groups)
    return 0 if groups is None else groups.held()


def ready_by_priority(queue: Queue) -> dict[str, int]:
    """Return how many messages are ready at each priority that has any."""
    local = local_queue(queue)
    if local is None or not queue.ready():
        return {}
    if isinstance(local.order, PriorityOrder):
        return {str(key): count for key, count in local.order.ready_by_priority().items()}
    return {str(queue.options.priorities().default): queue.ready()}


def remembered_keys(queue: Queue) -> int:
    keys = feature_of(queue, Deduplication)
    return 0 if keys is None else keys.count()


def delayed_in(exchange: Exchange) -> int:
    return 0 if exchange.delay_queue is None else exchange.delay_queue.delayed_or_outgoing()


def delay_queues_in(vhosts: Iterable[VirtualHost]) -> Iterator[Queue]:
    for vhost in list(vhosts):
        delay_queues = [exchange.delay_queue for exchange in vhost.exchanges.values()]
        yield from [delay_queue for delay_queue in delay_queues if delay_queue is not None]


def all_queues_in(vhosts: list[VirtualHost]) -> Iterator[Queue]:
    """Yield the queues, and the hidden queues of delayed exchanges."""
    return chain(queues_in(vhosts), delay_queues_in(vhosts))


async def lengths_in(slicer: TimeSlicer, vhosts: Iterable[VirtualHost]) -> Reading:
    ready = unacked = 0
    async for queues in slicer.batches(queues_in(vhosts)):
        ready += sum([queue.ready() for queue in queues])
        unacked += sum([q.unacked for q in queues if q.is_local() and q.stream is None])
    return ready, unacked


def octets_of(clients: Iterable[Client]) -> Reading:
    received = sent = 0
    for client in clients:
        if client.endpoint is not None:
            received += client.endpoint.received_bytes
            sent += client.endpoint.sent_bytes
    return received, sent


def churn_of(broker: Broker) -> Reading:
    churn = broker.churn
    return (
        churn.connection_created,
        churn.connection_closed,
        churn.channel_created,
        churn.channel_closed,
        churn.queue_declared,
        churn.queue_created,
        churn.queue_deleted,
    )


async def read_resources(context: Context) -> Resources:
    """Measure memory, descriptors and disk space. Raise `OSError` if no descriptor is free."""
    broker = context.broker

    def read() -> tuple[int, int, int]:
        process = psutil.Process()
        return process.memory_info().rss, process.num_fds(), broker.store.disk.free_bytes()

    memory_bytes, descriptors, disk_free_bytes = await context.run_in_thread(read)
    return Resources(memory_bytes, descriptors, len(broker.clients), disk_free_bytes)
