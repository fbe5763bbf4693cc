"""The clients of one node. They go on, with their deliveries, when the node stops leading."""

from contextlib import suppress

from pika import spec

from leveret.broker.errors import RefusalError
from leveret.broker.inspection.removal import Cancellation
from tests.storage.simulation.client import Channel, Client
from tests.storage.simulation.queues import PARKED


class _Client(Client):
    """A connection that the broker may close, if the leader changes during a commit."""

    def __init__(self, host, broker):
        super().__init__(host, broker)
        self._told_to_close = True


class _Channel(Channel):
    """A channel that the broker may close, if the leader changes."""

    def __init__(self, client, number):
        super().__init__(client, number)
        self.is_closed = False
        self.tags = []
        self.on_delivery = lambda delivery: delivery.auto_ack or self.tags.append(delivery.tag)
        self.call(spec.Channel.Open())

    def _receive_method(self, method):
        if isinstance(method, spec.Channel.Close):
            self.is_closed = True
            self.cast(spec.Channel.CloseOk())
        else:
            super()._receive_method(method)


class Clients:
    def __init__(self, node, kind, random, numbers):
        self._node, self._kind, self._random, self._numbers = node, kind, random, numbers
        self._client = None
        self._roles = {}

    def work(self):
        actions = {
            self._publish: 10,
            self._consume: 1,
            self._get: 3,
            self.settle: 7,
            self._commit: 1,
            self._cancel_delayed: 1,
            self._purge: 0.15,
            self.leave: 0.5,
        }
        self._random.choices(list(actions), list(actions.values()))[0]()

    def transmit(self):
        if self._client is not None:
            self._client.transmit()

    def leave(self):
        if self._client is not None:
            self._client.drop()
        self._client, self._roles = None, {}

    def settle(self):
        random = self._random
        for channel in [channel for channel in self._roles.values() if not channel.is_closed]:
            for _ in range(random.randint(0, min(len(channel.tags), 4))):
                tag = channel.tags.pop(random.randrange(len(channel.tags)))
                nack = spec.Basic.Nack(tag, requeue=random.random() < 0.7)
                channel.cast(random.choice([spec.Basic.Ack(tag), nack]))

    def _channel(self, role):
        if self._client is None or self._client.is_lost:
            self._client, self._roles = _Client(self._node.host, self._node.broker), {}
        if role not in self._roles or self._roles[role].is_closed:
            number = len(self._client.channels) + 1
            channel = self._client.channels[number] = _Channel(self._client, number)
            self._roles[role] = channel
            if role == "transacting":
                channel.call(spec.Tx.Select())
            elif role == "publishing":
                channel.select_confirms()
        return self._roles[role]

    def _publish(self, role="publishing"):
        random, is_parking = self._random, self._kind.name == PARKED
        for _ in range(random.choice([1, 2, 12])):
            number = next(self._numbers)
            headers = {
                "x-group-id": random.randrange(5),
                "x-deduplication-header": random.randint(number // 2, number),
                "x-last-death-queue": str(random.randrange(150 if is_parking else 1)),
            }
            if random.random() < 0.2:
                headers["x-deliver-after"] = random.choice([5, 100, 5000])
            properties = spec.BasicProperties(
                headers=headers,
                delivery_mode=random.choice([1, 2, 2]),
                priority=random.randrange(4),
                expiration=random.choice([None, None, None, "40", "900"]),
                message_id=str(number % 3),
            )
            body = (b"%d," % number * 500)[: random.choice([0, 20, 20, 300, 1000])]
            self._channel(role).publish("", self._kind.name, properties, body)

    def _consume(self):
        channel = self._channel("consuming")
        channel.call(spec.Basic.Qos(prefetch_count=self._random.choice([1, 4, 20])))
        channel.consume(self._kind.name, False)

    def _get(self, role="getting"):
        for _ in range(self._random.randint(1, 4)):
            is_final = self._random.random() < 0.3
            self._channel(role).call(spec.Basic.Get(queue=self._kind.name, no_ack=is_final))

    def _commit(self):
        self._get("transacting")
        self._publish("transacting")
        self._channel("transacting").call(spec.Tx.Commit())

    def _cancel_delayed(self):
        with suppress(RefusalError):  # This node has stopped leading the queue.
            Cancellation(self._node.vhost.queues[self._kind.name], str(self._random.randrange(3)))

    def _purge(self):
        self._channel("purging").call(spec.Queue.Purge(queue=self._kind.name))
