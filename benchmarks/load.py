"""A scripted client, for scenarios that `leveret perf` cannot play: it fills named queues, leaves
them across a kill, stops reading, or never acknowledges.

It sends prepared bytes and counts those it gets. Every message of one run has the same size on
the wire, so deliveries need no parsing.
"""

import random
import time

from pika import spec

from tests.support.wire import FRAME_OVERHEAD, Wire, publish_frames

BODY = bytes(256)
_PATTERN_LENGTH = 10_000
_SILENCE_SECONDS = 300


def queue_names(count):
    return [f"q{number:06}" for number in range(count)]


def properties(persistent=False, priority=None, ttl_ms=None):
    fields = spec.BasicProperties(
        delivery_mode=2 if persistent else 1,
        priority=priority,
        expiration=None if ttl_ms is None else f"{ttl_ms:09}",
    )
    return b"".join(fields.encode())


class Load(Wire):
    def __init__(self, url):
        super().__init__(url)
        self._socket.settimeout(_SILENCE_SECONDS)
        self.handshake().open_channel()

    def declare(self, names, durable=True, **arguments):
        table = {f"x-{name.replace('_', '-')}": value for name, value in arguments.items()}
        for name in names:
            self.cast(
                1, spec.Queue.Declare(queue=name, durable=durable, nowait=True, arguments=table)
            )
        self.ready(names[-1])

    def ready(self, name):
        return self.call(1, spec.Queue.Declare(queue=name, passive=True)).message_count

    def fill(self, names, count, persistent=False, priorities=0, ttl_ms=None, body=BODY):
        """Publish in turn to `names`, and return the rate. `ttl_ms` is a range to draw from."""
        chance = random.Random(1)
        pattern = b"".join(
            publish_frames(
                names[number % len(names)],
                body,
                properties(
                    persistent,
                    chance.randrange(priorities) if priorities else None,
                    chance.randrange(*ttl_ms) if ttl_ms else None,
                ),
            )
            for number in range(_PATTERN_LENGTH)
        )
        began = time.monotonic()
        for _ in range(count // _PATTERN_LENGTH):
            self.send(pattern)
        self.wait_until_durable(names[0])
        return count / (time.monotonic() - began)

    def wait_until_durable(self, name):
        """A durable binding shares the journal, so its answer covers all that came before."""
        key = str(time.monotonic_ns())
        self.call(1, spec.Queue.Bind(queue=name, exchange="amq.direct", routing_key=key))

    def consume(self, names, auto_ack=False, prefetch=0):
        self.call(1, spec.Basic.Qos(prefetch_count=prefetch, global_qos=True))
        for name in names:
            method = spec.Basic.Consume(queue=name, consumer_tag=name, no_ack=auto_ack, nowait=True)
            self.cast(1, method)

    def receive(self, count, acks=True):
        """Read `count` deliveries on a channel that has had none yet."""
        size = sum(len(self.read_frame().payload) + FRAME_OVERHEAD for _ in range(3))
        received, acked, buffer = size, 0, memoryview(bytearray(1 << 20))
        while received < count * size:
            length = self._input.readinto1(buffer[: count * size - received])
            assert length, "the broker hung up"
            received += length
            if acks and received // size > acked:
                acked = received // size
                self.cast(1, spec.Basic.Ack(acked, multiple=True))

    def drain(self, names, count):
        """Consume and acknowledge `count` messages, and return the rate."""
        began = time.monotonic()
        self.consume(names, prefetch=5000)
        self.receive(count)
        assert self.ready(names[0]) == 0
        return count / (time.monotonic() - began)

    def take(self, name, count):
        """Consume and acknowledge exactly `count` messages."""
        self.consume([name], prefetch=count)
        self.receive(count, acks=False)
        self.call(1, spec.Basic.Cancel(name))
        self.cast(1, spec.Basic.Ack(0, multiple=True))


class Confirming(Load):
    def __init__(self, url):
        super().__init__(url)
        self.call(1, spec.Confirm.Select())
        self._sent = 0

    def publish_to_each(self, names):
        """Returns once all are confirmed."""
        self.send(*[publish_frames(name, BODY, properties(True)) for name in names])
        awaited = set(range(self._sent + 1, self._sent + 1 + len(names)))
        self._sent += len(names)
        while awaited:
            ack = self.expect(spec.Basic.Ack)
            first = min(awaited) if ack.multiple else ack.delivery_tag
            awaited.difference_update(range(first, ack.delivery_tag + 1))
