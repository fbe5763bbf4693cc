"""The clients of a run over AMQP 0-9-1."""

import math
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from leveret.cli.perf.clients import Clients
from leveret.cli.perf.connections import PerfConnection
from leveret.cli.perf.context import RunContext
from leveret.client.errors import ClientError
from leveret.client.perf.consumer import Consumer
from leveret.client.perf.pacer import PacedPublisher
from leveret.client.perf.publisher import Publisher
from leveret.client.perf.template import TemplateBuilder
from leveret.client.perf.topology import Request, delete_queue
from leveret.client.perf.tracker import MessageTracker
from leveret.client.sockets import Address
from leveret.message.table import MalformedError, decode_table
from leveret.protocols.amqp091 import methods


class Amqp091Clients(Clients):
    """Producers and consumers with a connection each, and a publisher or consumer per channel."""

    _admin: PerfConnection  # Set by `connect_admin`.

    def __init__(self, context: RunContext) -> None:
        self._context, self._workload, self._pool = context, context.workload, context.pool
        self.wants_answers = bool(context.workload.confirm or context.workload.tx)
        self.churned_queues: set[str] = set()  # Durable queues of a churn run that may still exist.
        self._publishers: list[Publisher] = []
        self._consumers: dict[Consumer, PerfConnection[Any]] = {}
        self._producer_connections: list[PerfConnection[Any]] = []
        self._consumer_connections: list[PerfConnection[Any]] = []

    def connect_admin(self) -> str:
        self._admin = self._pool.connect(self._context.admin_address, self._context.topology.name)
        return describe_broker(self._admin.protocol.server_properties)

    def connect(self, tracker: MessageTracker) -> list[PacedPublisher]:
        self._pool.send_all(self._admin, self._context.topology.set_up())
        self._connect_producers(tracker)
        self._connect_consumers(tracker)
        return list(self._publishers)

    def start_consumers(self) -> None:
        for consumer, connection in self._consumers.items():
            subscriptions = consumer.start(self._context.topology)
            connection.expected_replies += [methods.BASIC_CONSUME_OK.id] * subscriptions
        for connection in self._consumer_connections:
            self._pool.wait_for_replies(connection)

    def finish_publishing(self) -> None:
        for publisher in self._publishers:
            publisher.commit()

    def ack_all(self) -> None:
        for consumer in self._consumers:
            consumer.ack_all()

    def blocked_reason(self) -> str | None:
        reasons = (connection.blocked_reason for connection in self._producer_connections)
        return next((reason for reason in reasons if reason is not None), None)

    def are_producers_writable(self) -> bool:
        return all(connection.is_writable for connection in self._producer_connections)

    def probe(self) -> None:
        for connections in (self._producer_connections, self._consumer_connections):
            for connection in connections:
                connection.send_request(methods.BASIC_QOS, 0, self._workload.prefetch, False)
            for connection in connections:
                self._pool.wait_for_replies(connection)

    def count_queued(self) -> int:
        replies = self._pool.call_all(self._admin, self._context.topology.count_messages())
        return sum(methods.QUEUE_DECLARE_OK.decode(payload)[1] for payload in replies)

    def close_producers(self) -> None:
        self._pool.close_connections(self._producer_connections)

    def close_consumers(self) -> None:
        self._pool.close_connections(self._consumer_connections)

    def clean_up(self) -> None:
        pool, admin, topology = self._pool, self._admin, self._context.topology
        deletions: Iterable[Request] = map(delete_queue, self.churned_queues)
        pool.remove_all(keep=None if admin.expected_replies else admin)
        if not admin.is_connected:
            admin = pool.connect(admin.address, topology.name)
        pool.send_all(admin, deletions if self._workload.churn else topology.tear_down())
        with suppress(ClientError):
            pool.close_connections([admin])

    def _connect(self, address: Address, role: str, index: int) -> PerfConnection:
        name = f"{self._context.topology.name} {role} {index + 1}"
        return self._pool.connect(address, name, self._workload.channels)

    def _connect_producers(self, tracker: MessageTracker) -> None:
        workload = self._workload
        templates = TemplateBuilder(workload, self._context.topology)
        consumers_per_queue = math.ceil(workload.consumers * workload.channels / workload.queues)
        sharers = 1 if workload.fan_out > 1 else workload.producers * workload.channels
        for index in range(workload.producers):
            connection = self._connect(self._context.producer_address, "producer", index)
            self._producer_connections.append(connection)
            fast_path = connection.fast_path
            for channel in range(1, workload.channels + 1):
                queues = workload.queues_of(len(self._publishers) % sharers, sharers)
                template = templates.build(channel, connection.protocol.frame_bytes_max, queues)
                record = tracker.add_publisher(queues, consumers_per_queue)
                publisher = Publisher(
                    fast_path.output, channel, workload, template, tracker, record
                )
                self._publishers.append(publisher)
                fast_path.channels.append(publisher)
                if workload.confirm:
                    connection.send_request(methods.CONFIRM_SELECT, False, channel=channel)
                elif workload.tx:
                    connection.send_request(methods.TX_SELECT, channel=channel)
            self._pool.wait_for_replies(connection)

    def _connect_consumers(self, tracker: MessageTracker) -> None:
        workload, prefetch = self._workload, self._workload.prefetch
        for index in range(workload.consumers):
            connection = self._connect(self._context.consumer_address, "consumer", index)
            self._consumer_connections.append(connection)
            output = connection.fast_path.output
            for channel in range(1, workload.channels + 1):
                consumer = Consumer(output, channel, workload, tracker, len(self._consumers))
                self._consumers[consumer] = connection
                connection.fast_path.channels.append(consumer)
                connection.send_request(methods.BASIC_QOS, 0, prefetch, False, channel=channel)
            self._pool.wait_for_replies(connection)


def describe_broker(server_properties: bytes) -> str:
    """Return the broker's product name and version."""
    properties: dict[str, object] = {}
    with suppress(MalformedError):
        properties = decode_table(server_properties)
    # Leveret's `version` is that of the RabbitMQ release that it is compatible with.
    version = properties.get("product_version") or properties.get("version", "")
    return f"{properties.get('product', 'A broker')} {version}".strip()
