"""The clients of a run over the stream protocol, in which each consumer reads all of one stream."""

import time
from dataclasses import replace
from struct import pack

from leveret.cli.perf.clients import Clients
from leveret.cli.perf.context import RunContext
from leveret.cli.perf.stream_connection import StreamConnection
from leveret.client.errors import ClientError
from leveret.client.perf.pacer import PacedPublisher, Pacer
from leveret.client.perf.stream_load import StreamConsumer, StreamPublisher
from leveret.client.perf.topology import digits
from leveret.client.perf.tracker import MessageTracker
from leveret.client.sockets import Address
from leveret.protocols.stream.codec import keys
from leveret.protocols.stream.codec.fields import properties, string

_FIRST, _OFFSET = 1, 4  # Kinds of offset.
_CREDIT = 10  # In chunks, as RabbitMQ's clients give by default.


class StreamClients(Clients):
    """Producers and consumers with a connection each, which take the streams in turn."""

    wants_answers = True
    _admin: StreamConnection  # Set by `connect_admin`.
    _tracker: MessageTracker  # Set by `connect`.

    def __init__(self, context: RunContext) -> None:
        self._context, self._workload, self._pool = context, context.workload, context.pool
        names = map(digits, range(context.workload.queues))
        self._streams = [context.topology.queue_name(name) for name in names]
        self._created: list[str] = []
        self._producers: list[StreamConnection] = []
        self._consumers: list[StreamConnection] = []
        self._laggard: StreamConnection | None = None

    def connect_admin(self) -> str:
        self._admin = self._connect(self._context.admin_address, "admin")
        named = self._admin.server_properties
        version = named.get("product_version") or named.get("version", "")
        return f"{named.get('product', 'A broker')} {version}".strip()

    def connect(self, tracker: MessageTracker) -> list[PacedPublisher]:
        workload, context = self._workload, self._context
        self._tracker = tracker
        given = workload.queue_arguments.items()
        arguments = properties({name.removeprefix("x-"): str(value) for name, value in given})
        for stream in self._streams:
            self._admin.call("create a stream", keys.CREATE, string(stream) + arguments)
            self._created.append(stream)
        if workload.behind:
            self._publish_history()
        publishers: list[PacedPublisher] = []
        for index in range(workload.producers):
            connection = self._connect(context.producer_address, f"producer {index + 1}")
            self._producers.append(connection)
            publishers.append(self._declare_publisher(connection, index, tracker))
        for index in range(workload.consumers):
            connection = self._connect(context.consumer_address, f"consumer {index + 1}")
            connection.parser.consumer = StreamConsumer(
                connection.output, workload.size, tracker, index // workload.queues
            )
            self._consumers.append(connection)
        return publishers

    def start_consumers(self) -> None:
        for index, connection in enumerate(self._consumers):
            stream = index % self._workload.queues
            self._subscribe(connection, stream, 0 if stream else self._workload.behind)
        if self._workload.behind:
            laggard = self._laggard = self._connect(self._context.consumer_address, "far behind")
            laggard.parser.consumer = StreamConsumer(laggard.output, self._workload.size, None, 0)
            self._subscribe(laggard, 0, 0)

    def on_tick(self) -> None:
        """Send the reader that is far behind back to the start, once it has read the history."""
        laggard = self._laggard
        consumer = None if laggard is None else laggard.parser.consumer
        if laggard and consumer and consumer.next_offset >= self._workload.behind:
            consumer.is_subscribed = False
            laggard.call("unsubscribe", keys.UNSUBSCRIBE, b"\0")
            self._subscribe(laggard, 0, 0)

    def are_producers_writable(self) -> bool:
        return not any(connection.output.is_backed_up for connection in self._producers)

    def probe(self) -> None:
        for connection in (*self._producers, *self._consumers):
            connection.call("probe it", keys.EXCHANGE_COMMAND_VERSIONS, pack(">I", 0))

    def count_queued(self) -> int:
        held = -self._workload.behind
        for stream in self._streams:
            fields = self._admin.call("count messages", keys.STREAM_STATS, string(stream))
            statistics = {fields.string(): fields.signed(8) for _ in range(fields.count())}
            if "committed_offset" not in statistics:
                raise ClientError("the broker does not say how many messages a stream holds")
            held += statistics["committed_offset"] + 1
        return max(held * self._workload.fan_out - int(self._tracker.received), 0)

    def close_producers(self) -> None:
        self._close(self._producers)

    def close_consumers(self) -> None:
        self._close([*self._consumers, *([self._laggard] if self._laggard else [])])

    def clean_up(self) -> None:
        admin = self._admin
        self._pool.remove_all(keep=None if admin.awaited else admin)
        if not admin.is_connected:
            admin = self._connect(admin.address, "admin")
        for stream in self._created:
            admin.call("delete a stream", keys.DELETE, string(stream))
        self._close([admin])

    def _connect(self, address: Address, role: str) -> StreamConnection:
        return StreamConnection(self._pool, address, f"{self._context.topology.name} {role}")

    def _close(self, connections: list[StreamConnection]) -> None:
        closing = [each for each in connections if each.is_connected and not each.awaited]
        for connection in closing:
            if connection.parser.consumer is not None:
                connection.parser.consumer.is_subscribed = False
            connection.send_request(keys.CLOSE, pack(">H", 1) + string("OK"))
        for connection in closing:
            connection.take_response("close a connection")

    def _declare_publisher(
        self, connection: StreamConnection, index: int, tracker: MessageTracker
    ) -> StreamPublisher:
        stream = self._streams[index % len(self._streams)]
        connection.call("publish", keys.DECLARE_PUBLISHER, b"\0" + string("") + string(stream))
        record = tracker.add_publisher(range(tracker.fan_out), 1)
        connection.parser.publisher = StreamPublisher(
            connection.output, self._workload, connection.frame_bytes_max, tracker, record
        )
        return connection.parser.publisher

    def _subscribe(self, connection: StreamConnection, stream: int, offset: int) -> None:
        consumer = connection.parser.consumer
        assert consumer is not None
        consumer.next_offset, consumer.is_subscribed = offset, True
        start = pack(">HQ", _OFFSET, offset) if offset else pack(">H", _FIRST)
        content = b"\0" + string(self._streams[stream]) + start + pack(">H", _CREDIT)
        connection.call("subscribe", keys.SUBSCRIBE, content)

    def _publish_history(self) -> None:
        """Fill the first stream with the messages that only the reader far behind will read."""
        count, context = self._workload.behind, self._context
        unpaced = replace(self._workload, consumers=0, count=count, rate=0, warmup=0, behind=0)
        tracker = MessageTracker(unpaced)
        connection = self._connect(context.producer_address, "history")
        publisher = self._declare_publisher(connection, 0, tracker)
        pacer = Pacer(unpaced, tracker, [publisher], 0)
        answered, moved_at = 0, time.monotonic()
        while answered < count:
            self._pool.check_interrupt()
            wake_ns = pacer.publish(time.monotonic_ns())
            self._pool.poll(wake_ns if tracker.published < count else time.monotonic_ns() + 10**7)
            if answered != tracker.answered:
                answered, moved_at = tracker.answered, time.monotonic()
            if tracker.nacked or time.monotonic() - moved_at > context.stall_timeout_s:
                raise ClientError(
                    f"the broker took only {answered - tracker.nacked:,} for --behind"
                )
        self._close([connection])
