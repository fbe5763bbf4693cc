"""The clients of a run over AMQP 1.0. Its queues are declared and counted over 0-9-1."""

import math
import time
from collections.abc import Callable

from leveret.cli.perf.amqp091 import Amqp091Clients
from leveret.cli.perf.connections import ConnectionPool, PerfConnection
from leveret.cli.perf.context import RunContext
from leveret.client.amqp10.protocol import Amqp10Protocol
from leveret.client.amqp10.session import ATTACH_REPLY_ID
from leveret.client.perf.amqp10_load import (
    Amqp10Consumer,
    Amqp10Parser,
    Amqp10Publisher,
    ReceivingLink,
)
from leveret.client.perf.amqp10_template import Amqp10TemplateBuilder, queue_address
from leveret.client.perf.topology import digits
from leveret.client.perf.tracker import MessageTracker
from leveret.client.perf.workload import WorkloadError
from leveret.client.sockets import Address
from leveret.message.table import MalformedError
from leveret.protocols.amqp10 import performatives as amqp


class Amqp10PerfConnection(PerfConnection[Amqp10Protocol]):
    """A connection whose session is handed to the compiled `parser` once it has begun."""

    parser: Amqp10Parser  # Set by `open`.

    def __init__(self, pool: ConnectionPool, address: Address, name: str) -> None:
        super().__init__(pool, address, name, pool.dirty_buffers, Amqp10Protocol(address.uri, name))
        self._pool = pool
        self._feed: Callable[[bytes, int], bytes] = lambda data, _: data

    def open(self) -> None:
        pool, protocol, output = self._pool, self.protocol, self.fast_path.output
        self.connect(pool.timeout_s)
        pool.add_connection(output, self)
        pool.wait_for_replies(self)
        self.parser = Amqp10Parser(protocol.begin.next_outgoing_id, protocol.unparsed)
        self._feed, protocol.unparsed = self.parser.feed, b""

    def attach(self, attach: amqp.Attach) -> amqp.Attach:
        """Attach a link, and return the broker's answer."""
        self.protocol.attach(attach)
        self.expected_replies.append(ATTACH_REPLY_ID)
        self.flush()
        self._pool.wait_for_replies(self)
        return self.protocol.attaches[attach.name]

    def make_round_trip(self) -> None:
        """Attach a link that is never used. RabbitMQ would not answer a flow's `echo`."""
        name = f"probe {len(self.protocol.attaches)}"
        attach = amqp.Attach(name, 0, amqp.SENDER, initial_delivery_count=0)
        attach.source, attach.target = amqp.Source(), amqp.Target()
        self.attach(attach)

    def _take_fast_path(self, data: bytes) -> bytes:
        try:
            return self._feed(data, time.monotonic_ns())
        except (MalformedError, LookupError):
            self._fail_and_abort(self.error("it does not speak AMQP 1.0, or has changed a message"))
            return b""


class Amqp10Clients(Amqp091Clients):
    """Producers with one link each, and consumers with one for each of their queues."""

    def __init__(self, context: RunContext) -> None:
        super().__init__(context)
        self._connections: list[Amqp10PerfConnection] = []

    def start_consumers(self) -> None:
        for connection in self._connections:
            connection.parser.start_consumer()

    def blocked_reason(self) -> str | None:
        publishers = (connection.parser.publisher for connection in self._connections)
        is_blocked = any(publisher and publisher.is_blocked for publisher in publishers)
        return "it has closed the session's window" if is_blocked else None

    def probe(self) -> None:
        for connection in self._connections:
            connection.make_round_trip()

    def _open(self, address: Address, role: str, index: int) -> Amqp10PerfConnection:
        name = f"{self._context.topology.name} {role} {index + 1}"
        connection = Amqp10PerfConnection(self._pool, address, name)
        connection.open()
        self._connections.append(connection)
        return connection

    def _connect_producers(self, tracker: MessageTracker) -> None:
        workload = self._workload
        templates = Amqp10TemplateBuilder(workload, self._context.topology)
        consumers_per_queue = math.ceil(workload.consumers / workload.queues)
        sharers = 1 if workload.fan_out > 1 else workload.producers
        for index in range(workload.producers):
            connection = self._open(self._context.producer_address, "producer", index)
            self._producer_connections.append(connection)
            protocol, queues = connection.protocol, workload.queues_of(index % sharers, sharers)
            template, frames = templates.build_transfer(protocol.frame_bytes_max, queues)
            window = protocol.begin.incoming_window
            if 0 < window < 2 * frames:  # A broker renews its window when half is used.
                raise WorkloadError("--size is more than half of what the broker's session takes")
            record = tracker.add_publisher(queues, consumers_per_queue)
            connection.parser.publisher = Amqp10Publisher(
                connection.fast_path.output, workload, template, tracker, record, frames, window
            )
            self._publishers.append(connection.parser.publisher)
            mode = amqp.UNSETTLED if workload.confirm else amqp.SETTLED
            attach = amqp.Attach("publisher", 0, amqp.SENDER, mode, initial_delivery_count=0)
            attach.source, attach.target = amqp.Source(), amqp.Target(templates.target(queues))
            connection.attach(attach)

    def _connect_consumers(self, tracker: MessageTracker) -> None:
        workload, topology = self._workload, self._context.topology
        mode = amqp.SETTLED if workload.ack == "auto" else amqp.UNSETTLED
        for index in range(workload.consumers):
            connection = self._open(self._context.consumer_address, "consumer", index)
            self._consumer_connections.append(connection)
            consumer = Amqp10Consumer(connection.fast_path.output, workload, tracker, index)
            self._consumers[consumer], connection.parser.consumer = connection, consumer
            for queue in workload.queues_of(index, workload.consumers):
                attach = amqp.Attach(digits(queue), 0, amqp.RECEIVER, mode, target=amqp.Target())
                attach.source = amqp.Source(queue_address(topology.queue_name(digits(queue))))
                theirs = connection.attach(attach)
                count = theirs.initial_delivery_count or 0
                consumer.links[theirs.handle] = ReceivingLink(attach.handle, queue, count)
