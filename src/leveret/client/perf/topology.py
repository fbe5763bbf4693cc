"""The names and declarations of one run. Every name is new, so no user's queue is touched."""

import secrets
from collections.abc import Iterator

from leveret.client.perf.workload import DELAYED_EXCHANGE, Workload
from leveret.message.table import encode_table
from leveret.protocols.amqp091 import methods
from leveret.protocols.amqp091.methods import Method

Request = tuple[Method, tuple[object, ...]]


def digits(number: int) -> str:
    """Format the number of a queue or key with a fixed width, so that a template can fill it in."""
    return f"{number:08}"


def declare_queue(
    name: str, arguments: bytes = b"", *, is_durable: bool, no_wait: bool = True
) -> Request:
    """Build a `queue.declare`. A transient queue is also exclusive, as RabbitMQ 4 requires."""
    passive, exclusive, auto_delete = False, not is_durable, False
    flags = passive, is_durable, exclusive, auto_delete, no_wait
    return methods.QUEUE_DECLARE, (name, *flags, arguments)


def delete_queue(name: str, *, no_wait: bool = True) -> Request:
    return methods.QUEUE_DELETE, (name, False, False, no_wait)


class Topology:
    """Names the exchange, queues and keys of a run.

    Queues and keys are passed as their `digits`.
    """

    def __init__(self, workload: Workload, prefix: str) -> None:
        self.name = f"{prefix}-{secrets.token_hex(4)}"
        self.exchange = "" if workload.exchange_type == "default" else self.name
        self._workload = workload
        self._queues = range(workload.queues)

    def queue_name(self, queue: str) -> str:
        return f"{self.name}.{queue}"

    def routing_key(self, queue: str, key: str) -> str:
        match self._workload.exchange_type:
            case "default":
                return self.queue_name(queue)
            case "topic":
                return f"q{queue}.k{key}.created"
        return f"q{queue}.k{key}"

    def routing_headers(self, queue: str, key: str) -> dict[str, object]:
        return {"queue": queue, "key": key} if self._workload.exchange_type == "headers" else {}

    def queue_arguments(self) -> bytes:
        workload = self._workload
        arguments: dict[str, object] = {"x-queue-type": "quorum"} if workload.quorum else {}
        if workload.priority and not workload.quorum:  # A quorum queue has priorities anyway.
            arguments["x-max-priority"] = workload.priority
        return encode_table(arguments | workload.queue_arguments)

    def set_up(self) -> Iterator[Request]:
        """Yield the `no-wait` requests that declare the exchange, queues and bindings."""
        workload, kind = self._workload, self._workload.exchange_type
        if self.exchange:
            inner = encode_table({"x-delayed-type": "direct"} if kind == DELAYED_EXCHANGE else {})
            flags = False, workload.persistent, False, False, True
            yield methods.EXCHANGE_DECLARE, (self.exchange, kind, *flags, inner)
        arguments = self.queue_arguments()
        for queue in map(digits, self._queues):
            yield declare_queue(self.queue_name(queue), arguments, is_durable=True)
            if self.exchange:
                for key in range(workload.keys if workload.routes_by_whole_key else 1):
                    yield self._bind(self.queue_name(queue), queue, digits(key))
        yield from self._idle_declarations()

    def _idle_declarations(self) -> Iterator[Request]:
        """Yield the idle queues and bindings, whose numbers no message carries."""
        workload = self._workload
        idle = range(workload.queues, workload.queues + workload.idle_queues)
        for queue in map(digits, idle):
            yield declare_queue(self.queue_name(queue), is_durable=False)
            if workload.is_selective:
                yield self._bind(self.queue_name(queue), queue, digits(0))
        if workload.idle_bindings:
            yield declare_queue(self.queue_name("idle"), is_durable=False)
            for queue in map(digits, range(idle.stop, idle.stop + workload.idle_bindings)):
                yield self._bind(self.queue_name("idle"), queue, digits(0))

    def _bind(self, name: str, queue: str, key: str) -> Request:
        binding_key, arguments = self.routing_key(queue, key), b""
        if self._workload.exchange_type == "topic":
            binding_key = f"q{queue}.*.created"
        elif self._workload.exchange_type == "headers":
            binding_key, arguments = "", encode_table({"x-match": "all", "queue": queue})
        return methods.QUEUE_BIND, (name, self.exchange, binding_key, True, arguments)

    def count_messages(self) -> Iterator[Request]:
        """Yield a passive declare for each queue, whose reply has its message count."""
        for queue in map(digits, self._queues):
            yield methods.QUEUE_DECLARE, (self.queue_name(queue), True, *[False] * 4, b"")

    def tear_down(self) -> Iterator[Request]:
        """Yield the `no-wait` requests that delete the durable queues and the exchange."""
        for queue in map(digits, self._queues):
            yield delete_queue(self.queue_name(queue))
        if self.exchange:
            yield methods.EXCHANGE_DELETE, (self.exchange, False, True)
