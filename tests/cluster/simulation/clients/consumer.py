"""A consumer, which records each delivery and how it was settled."""

import asyncio
from collections import deque
from contextlib import asynccontextmanager, suppress

from pika import spec

from tests.cluster.simulation.clients.connection import ClosedError, Connection
from tests.cluster.simulation.history import (
    LABEL,
    NEVER,
    Delivery,
    Disruption,
    Outcome,
    Subscription,
    require,
)

_DELIVERIES_MAX = 4  # Of one message, after which consumers stop requeueing it.


class Consumer:
    """Takes one queue's messages through one node, on one connection after another."""

    connection_class = Connection
    is_plain = False  # If so, it neither cancels nor has transactions or a selector.

    def __init__(self, world, name, node, queue):
        self._world = world
        self._name = name
        self._node = node
        self._queue = queue
        self._random = world.random_for(name)
        self._connection = self._subscription = self._arrival = None
        self._unsettled = deque()
        self._is_cancelled = False
        self._polled_at = NEVER
        self._chance_of_holding = self._random.choice([0.1, 0.3, 0.9])

    async def run(self):
        """Consume or poll, settle at random and leave at random, until the workload ends."""
        world, random, queue = self._world, self._random, self._queue
        if random.random() < 0.3 and not queue.auto_delete:
            await world.pause(random, 1.0)
        while world.is_busy and queue.deleted_at == NEVER:
            is_polling = random.random() < 0.15
            auto_ack = queue.allows_auto_ack and random.random() < 0.5
            is_transactional = not auto_ack and random.random() < 0.3 and not self.is_plain
            with suppress(ClosedError), self._connect(auto_ack, is_polling, is_transactional):
                if is_transactional:
                    await self._connection.call(spec.Tx.Select())
                await (self._poll() if is_polling else self._consume())
            await world.pause(random, 0.5)

    @asynccontextmanager
    async def holding_one(self):
        """Consume with a prefetch of one, and hold the first message until the block ends."""
        with self._connect():
            await self._subscribe(prefetch=1)
            await self._next_delivery(self._world.clock.now + 1)
            yield
            await self._close()

    async def requeue(self, count):
        """Requeue up to that many deliveries, for as long as they keep coming."""
        with suppress(ClosedError), self._connect():
            await self._subscribe(prefetch=1)
            for _ in range(count):
                if not await self._next_delivery(self._world.clock.now + 0.3):
                    break
                self._settle(self._unsettled.popleft(), Outcome.REQUEUE)
            await self._close()

    async def drain(self):
        """Ack every message at once, until the run ends."""
        while True:
            with suppress(ClosedError), self._connect():
                await self._subscribe(prefetch=0)
                while await self._next_delivery(NEVER):
                    self._settle(self._unsettled.popleft(), Outcome.ACK)
            await asyncio.sleep(0.25)

    def _connect(self, auto_ack=False, is_polling=False, is_transactional=False):
        world, queue = self._world, self._queue
        name = f"{self._name}.{len(queue.subscriptions)}"
        modes = auto_ack, is_polling, is_transactional
        subscription = Subscription(queue, self._node.name, name, world.clock.now, *modes)
        queue.subscriptions.append(subscription)
        self._subscription, self._unsettled, self._is_cancelled = subscription, deque(), False
        self._connection = self.connection_class(
            world,
            self._node,
            name,
            on_event=lambda *event: self._on_event(subscription, *event),
            on_end=lambda: self._on_end(subscription),
        )
        return self._connection

    async def _subscribe(self, prefetch):
        subscription = self._subscription
        self._world.trace(subscription.name, f"consumes on {self._node.name}, prefetch {prefetch}")
        subscription.prefetch = prefetch
        if prefetch:
            self._connection.call(spec.Basic.Qos(prefetch_count=prefetch))
        consume = spec.Basic.Consume(0, self._queue.name, "tag", no_ack=subscription.auto_ack)
        consume.arguments = {}
        if self._queue.has_consumer_priorities:
            consume.arguments["x-priority"] = self._random.randrange(3)
        if subscription.colour:
            consume.arguments["x-jms-selector"] = f"colour = '{subscription.colour}'"
        await self._connection.call(consume)
        subscription.accepted_at = self._world.clock.now

    async def _consume(self):
        world, random = self._world, self._random
        may_select = not self.is_plain and "x-message-groups" not in self._queue.arguments
        if self._queue.filter_colours and may_select:
            self._subscription.colour = random.choice([None, *self._queue.filter_colours])
        await self._subscribe(prefetch=random.choice([0, 1, 2, 5]))
        leave_at = world.clock.now + random.choice([0.1, 1, NEVER, NEVER]) * random.random()
        while world.is_busy and await self._next_delivery(leave_at):
            if random.random() < 0.04:
                self._stop_reading()
                await world.pause(random, 1.0)
                if random.random() < 0.5:
                    break
                self._connection.socket.read_again()
            await self._work()
        await self._leave()

    async def _poll(self):
        world, random = self._world, self._random
        get = spec.Basic.Get(0, self._queue.name, self._subscription.auto_ack)
        while world.is_busy and random.random() < 0.9:
            self._polled_at = world.clock.now
            reply = await self._connection.call(get)
            world.reached["gets"] += 1
            if isinstance(reply, spec.Basic.GetEmpty):
                await world.pause(random, 0.5)
            else:
                await self._work()
        await self._close()

    async def _work(self):
        """Settle some of the deliveries, perhaps after holding them for a while."""
        world, random, subscription = self._world, self._random, self._subscription
        if random.random() < self._chance_of_holding:
            await world.pause(random, random.choice([0.01, 0.1, 1.0]))
        settled = []
        while self._unsettled and (not settled or random.random() < 0.8):
            settled.append(self._unsettled.popleft())
            if not subscription.auto_ack:
                self._settle(settled[-1], self._choose_outcome(settled[-1]))
        if subscription.is_transactional:
            await self._connection.call(spec.Tx.Commit())
            world.trace(subscription.name, "has committed")
            for delivery in settled:
                delivery.committed_at = world.clock.now

    def _choose_outcome(self, delivery):
        if self._queue.takes_dead_letters:
            return Outcome.ACK
        may_requeue = len(delivery.copy.deliveries) < _DELIVERIES_MAX
        reject = 3 if self._queue.dead_letter_targets else 0.3
        return self._random.choices(list(Outcome), [6, reject, 2 * may_requeue])[0]

    def _settle(self, delivery, outcome):
        requeue = outcome is Outcome.REQUEUE
        if outcome is Outcome.ACK:
            self._connection.send(spec.Basic.Ack(delivery.tag))
        elif self._random.random() < 0.5:
            delivery.is_nacked = True
            self._connection.send(spec.Basic.Nack(delivery.tag, requeue=requeue))
        else:
            self._connection.send(spec.Basic.Reject(delivery.tag, requeue))
        self._record_outcome(delivery, outcome)

    def _record_outcome(self, delivery, outcome):
        world = self._world
        delivery.outcome, delivery.settled_at = outcome, world.clock.now
        delivery.settle_sequence = next(world.sequence)
        world.trace(delivery.subscription.name, f"{outcome.value} of {delivery.copy.message}")

    def _stop_reading(self):
        subscription = self._subscription
        subscription.stalled_at = min(subscription.stalled_at, self._world.clock.now)
        self._world.reached["consumers that stop reading"] += 1
        self._world.trace(subscription.name, "stops reading")
        self._connection.socket.stop_reading()

    async def _leave(self):
        """Cancel and close, only close, or just drop the connection."""
        world, random, subscription = self._world, self._random, self._subscription
        subscription.left_at = min(subscription.left_at, world.clock.now)
        way = random.random()
        if way < 0.15:
            world.trace(subscription.name, "drops its connection")
            subscription.closing_at = min(subscription.closing_at, world.clock.now)
            return
        if way < 0.7 and not self.is_plain:
            world.trace(subscription.name, "cancels")
            cancelled = self._connection.call(spec.Basic.Cancel("tag"))
            await asyncio.sleep(0.01)
            self._connection.socket.read_again()
            await cancelled
            if self._unsettled and random.random() < 0.5:
                await self._work()
        await self._close()

    async def _close(self):
        subscription, now = self._subscription, self._world.clock.now
        closed = self._connection.call(spec.Channel.Close(200, "", 0, 0))
        subscription.left_at = min(subscription.left_at, now)
        subscription.closing_at = min(subscription.closing_at, now)
        self._world.trace(subscription.name, "closes its channel")
        self._connection.socket.read_again()
        await closed
        subscription.has_closed_cleanly = True

    async def _next_delivery(self, deadline):
        """Wait until a delivery is unsettled. Return False if it is time to leave instead."""
        world = self._world
        if not self._unsettled and not self._is_cancelled:
            self._arrival = world.alarm(deadline - world.clock.now)
            await self._arrival
        return bool(self._unsettled) and not self._is_cancelled and world.clock.now < deadline

    def _wake(self):
        if self._arrival is not None and not self._arrival.done():
            self._arrival.set_result(None)

    def _on_end(self, subscription):
        world, now = self._world, self._world.clock.now
        subscription.ended_at = now
        subscription.left_at = min(subscription.left_at, now)
        subscription.closing_at = min(subscription.closing_at, now)
        if not subscription.has_closed_cleanly:
            world.record_disruption(Disruption.CONSUMER_LOST, queue=self._queue)
        if subscription is self._subscription:
            self._is_cancelled = True
            self._wake()

    def _on_event(self, subscription, method, properties, body):
        world, is_current = self._world, subscription is self._subscription
        if isinstance(method, spec.Basic.Cancel):
            world.trace(subscription.name, "is cancelled by the broker")
            subscription.left_at = min(subscription.left_at, world.clock.now)
            self._is_cancelled |= is_current
        else:
            delivery = self._record_delivery(subscription, method, properties.headers or {}, body)
            if subscription.auto_ack:
                self._record_outcome(delivery, Outcome.ACK)
            if is_current:
                self._unsettled.append(delivery)
        if is_current:
            self._wake()

    def _wanted_from(self, subscription):
        """Return since when the subscription has had credit for its next delivery."""
        if subscription.is_polling:
            return self._polled_at
        if subscription.auto_ack or not 0 < subscription.prefetch <= len(subscription.deliveries):
            return subscription.started_at
        settled_at = subscription.deliveries[-subscription.prefetch].settled_at
        require(settled_at < NEVER, "{} got more than its prefetch", subscription)
        return settled_at

    def _record_delivery(self, subscription, method, headers, body):
        world, history = self._world, self._world.history
        label = LABEL.match(body)
        message = label and history.messages[int(label[1])]
        require(message and body == message.body, "{} got a damaged body", subscription)
        source_name = headers.get("x-last-death-queue")
        source = history.queues[source_name].copy_of(message) if source_name else None
        copy = self._queue.copy_of(message, source)
        if source and not copy.deliveries:
            copy.death_reason = headers["x-last-death-reason"]
            source.dead_letters.append(copy)
            world.reached[f"dead letters: {copy.death_reason}"] += 1
        if "x-parked-reason" in headers:
            world.reached[f"parked: {headers['x-parked-reason']}"] += 1
        frame = method.delivery_tag, world.clock.now, method.redelivered, headers
        wanted_from = self._wanted_from(subscription)
        delivery = Delivery(next(world.sequence), copy, subscription, *frame, wanted_from)
        subscription.deliveries.append(delivery)
        copy.deliveries.append(delivery)
        history.deliveries.append(delivery)
        world.reached["redeliveries" if method.redelivered else "deliveries"] += 1
        if world.is_traced:
            shown = ("x-delivery-count", "x-last-death-reason", "x-parked-reason")
            notes = [f"{name} {headers[name]}" for name in shown if name in headers]
            notes += ["redelivered"] * method.redelivered
            world.trace(subscription.name, ", ".join([f"gets {copy}", *notes]))
        return delivery
