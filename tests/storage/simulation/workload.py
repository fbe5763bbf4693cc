"""What clients do at each step. Each seed has its own mix, so that rare mixes come up too."""

from itertools import count

from tests.storage.simulation.actor import CONFIRMING, PLAIN, TRANSACTIONAL, Actor
from tests.storage.simulation.admin import Admin
from tests.storage.simulation.copies import Message
from tests.storage.simulation.oracle import ACK, REJECT, REQUEUE
from tests.storage.simulation.queues import EXCHANGES, KINDS, ORIGINS, PARKED, TTL_MS_MAX

_ACTORS = 4


class Workload:
    def __init__(self, random, oracle, clock, inline_bytes_max, origins=None):
        self._random = random
        self._oracle = oracle
        self._topology = oracle.topology
        self._clock = clock
        self._inline_bytes_max = inline_bytes_max
        self._numbers = count(1)
        origins = origins or random.sample(ORIGINS, random.choice([1, 2, 3, 5]))
        self._origins = [kind.name for kind in origins]
        self._dead_letter_queues = sorted({kind.target for kind in origins if kind.target in KINDS})
        self._parks = any(kind.target or kind.delivery_limit for kind in origins)
        self._persistent_chance = random.choice([0.5, 0.9, 1])
        self._large_chance = random.choice([0, 0.05, 0.3])
        self._ttl_chance = random.choice([0, 0, 0.1, 0.6])
        self._auto_ack_chance = random.choice([0, 0, 0.2])
        self._outcomes = [ACK, ACK, ACK, REJECT, REQUEUE]
        weights = {
            self._publish: 20,
            self._settle: 25,
            self._get: 5,
            self._consume: 4,
            self._cancel: 2,
            self._end_transaction: 8,
            self._close_channel: 1.5,
            self._drop_connection: 0.7,
            self._declare: 2,
            self._remove: 0.7,
            self._purge: 0.7,
        }
        self._actions = list(weights)
        self._weights = [weight * random.choice([0.1, 0.5, 1, 2]) for weight in weights.values()]
        self._actors = []  # Closed ones too, since deliveries may still reach them.

    def begin(self, node):
        self._node = node
        self._admin = Admin(node, self._oracle)
        self._clients = [node.connect(), node.connect()]
        self._active = []
        for _ in range(_ACTORS):
            self._add_actor()

    def declare_all(self):
        for definition in self._declarable():
            self._admin.add(*definition)
        for definition in self._bindable():
            if self._random.random() < 0.7:
                self._admin.add(*definition)

    def step(self):
        (action,) = self._random.choices(self._actions, self._weights)
        action(self._random.choice(self._active))

    def prepare_commit(self):
        """Queue, without sending it, the commit of a transaction that settles and publishes."""
        actor = self._add_actor(TRANSACTIONAL)
        self._publish(self._active[0])
        for _ in range(3):
            self._get(actor)
        self._node.catch_up()
        for tag in list(actor.unacked):
            actor.settle(tag, False, self._random.choice([ACK, REJECT]))
        self._publish(actor)
        actor.commit()

    def close_channels(self):
        for actor in self._active:
            actor.close()

    def lose_connections(self):
        for actor in self._actors:
            actor.lose_connection()
        self._actors = []

    def _add_actor(self, mode=None):
        mode = mode or self._random.choice([PLAIN, CONFIRMING, CONFIRMING, TRANSACTIONAL])
        client = self._random.choice(self._clients)
        actor = Actor(next(self._numbers), client, mode, self._oracle, self._clock)
        self._actors.append(actor)
        self._active.append(actor)
        return actor

    def _message(self, actor, large):
        random = self._random
        limit = self._inline_bytes_max
        return Message(
            number=next(self._numbers),
            publisher=actor.number,
            persistent=random.random() < self._persistent_chance,
            size=random.randint(limit - 2, 3 * limit) if large else random.randrange(200),
            priority=random.choice([0, 1, 2, 5, None]),
            ttl_ms=random.randrange(TTL_MS_MAX) if random.random() < self._ttl_chance else None,
            sent_ms=int(self._clock.ms),
        )

    def _publish(self, actor):
        addresses = [(name, "") for name in self._fanouts()]
        for name in self._topology.names("queue"):
            # A full queue fails a whole transaction, and closes its channel.
            if name in self._origins and not (KINDS[name].refuses and actor.mode == TRANSACTIONAL):
                addresses.append(("", name))
        if addresses:
            address = self._random.choice(addresses)
            (burst,) = self._random.choices([1, 3, 12, 60], [30, 12, 6, 1])
            for _ in range(burst):
                large = self._random.random() < self._large_chance
                actor.publish(self._message(actor, large), *address)

    def _settle(self, _):
        random = self._random
        holders = [actor for actor in self._active if actor.unacked]
        if holders:
            actor = random.choice(holders)
            outcome = random.choice(self._outcomes)
            tags = list(actor.unacked)
            if random.random() < 0.25:
                actor.settle(random.choice(tags), True, outcome)
                return
            for tag in random.sample(tags, min(len(tags), random.choice([1, 2, 8]))):
                actor.settle(tag, False, outcome)

    def _fanouts(self):
        return [name for name in self._topology.names("exchange") if name in EXCHANGES]

    def _wants_auto_ack(self, _queue):
        return self._random.random() < self._auto_ack_chance

    def _queues(self):
        return self._topology.names("queue") + [PARKED] * self._parks

    def _get(self, actor):
        if queues := self._queues():
            queue = self._random.choice(queues)
            for _ in range(self._random.choice([1, 1, 5])):
                actor.get(queue, self._wants_auto_ack(queue))

    def _consume(self, actor):
        if queues := self._queues():
            queue = self._random.choice(queues)
            actor.consume(queue, self._random.choice([1, 4, 20, 0]), self._wants_auto_ack(queue))

    def _cancel(self, actor):
        if actor.consumers:
            actor.cancel()

    def _end_transaction(self, _):
        if actors := [actor for actor in self._active if actor.mode == TRANSACTIONAL]:
            actor = self._random.choice(actors)
            if self._random.random() < 0.85:
                actor.commit()
            else:
                actor.rollback()

    def _close_channel(self, actor):
        actor.close()
        self._active.remove(actor)
        self._add_actor()

    def _drop_connection(self, actor):
        """Drop a connection in the middle of a large body."""
        client, message = actor.client, self._message(actor, large=True)
        client.send(*actor.channel.publish_frames("", "", message.properties(), message.body)[:-1])
        self._node.run_until(client.is_processed, "the broker to read a socket")
        for other in self._actors:
            if other.client is client:
                other.lose_connection()
        self._node.disconnect(client)
        self._clients[self._clients.index(client)] = self._node.connect()
        self._active = [other for other in self._active if other.client is not client]
        while len(self._active) < _ACTORS:
            self._add_actor()

    def _declarable(self):
        queues = [("queue", name) for name in self._origins + self._dead_letter_queues]
        return queues + [("exchange", name) for name in EXCHANGES]

    def _bindable(self):
        return [
            ("binding", exchange, queue)
            for exchange in self._fanouts()
            for queue in self._topology.names("queue")
            if queue in self._origins and not KINDS[queue].refuses
        ]

    def _declare(self, _):
        known = self._declarable() + self._bindable()
        missing = [other for other in known if other not in self._topology.defined]
        is_new = missing and self._random.random() < 0.8
        self._admin.add(*self._random.choice(missing if is_new else known))

    def _removable(self):
        return list(self._topology.defined)

    def _remove(self, _):
        if definitions := self._removable():
            self._admin.remove(*self._random.choice(definitions))

    def _purge(self, _):
        if queues := self._queues():
            self._admin.purge(self._random.choice(queues))
