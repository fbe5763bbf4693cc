"""Ordered groups with priorities, delays, retries and a backlog on disk, against a plain model."""

from itertools import count

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule
from pika import spec

from leveret.broker.inspection.removal import Cancellation
from leveret.storage.limits import StorageLimits
from tests.broker.queue.model.client import Client, message_frames
from tests.broker.queue.model.plain_groups import RETRY_MS, Item, PlainGroups
from tests.broker.queue.model.runs import LONG_RUNS, machine_settings, one_of
from tests.support.manual import TINY_STORAGE, ManualNode

# A group, a priority and a delay.
messages = st.tuples(
    one_of("a", "a", "b", "c", "long" * 20, None), one_of(0, 1, 2, 3), one_of(0, 0, 0, 50, 3000)
)


class GroupsMachine(RuleBasedStateMachine):
    node = None

    @initialize(
        priority_max=one_of(2, 2, 0),
        retries=st.booleans(),
        storage=one_of(TINY_STORAGE, TINY_STORAGE, StorageLimits(reserve_bytes=16)),
    )
    def declare(self, priority_max, retries, storage):
        self.node = ManualNode(storage)
        self.client = Client(self.node)
        self.plain = PlainGroups(priority_max, retries)
        self.numbers = count()
        self.unacked = {}
        arguments = {"x-message-groups": True, "x-delayed-retry-min": RETRY_MS * retries}
        if priority_max:
            arguments["x-max-priority"] = priority_max
        self.client.call(1, spec.Queue.Declare(0, "q", durable=True, arguments=arguments))

    @rule(burst=st.lists(messages, min_size=1, max_size=12))
    def publish(self, burst):
        for group, priority, delay_ms in burst:
            item = Item(next(self.numbers), group, priority)
            self.plain.publish(item, delay_ms)
            headers = {"x-group-id": group} | ({"x-deliver-after": delay_ms} if delay_ms else {})
            properties = {"priority": priority, "headers": headers, "message_id": str(item.number)}
            self.client.send(message_frames(1, "q", b"body", delivery_mode=2, **properties))

    @rule()
    def get(self):
        got = self.client.get(1, "q", auto_ack=False)
        self._compare([got] if got else [], 1)

    @rule(prefetch=one_of(2, 5, 100))
    def consume(self, prefetch):
        self.client.call(1, spec.Basic.Qos(prefetch_count=prefetch))
        tag = self.client.call(1, spec.Basic.Consume(0, "q")).consumer_tag
        self.client.call(1, spec.Basic.Cancel(tag))
        self._compare(self.client.take_deliveries(), prefetch)

    @precondition(lambda self: self.unacked)
    @rule(picks=st.lists(st.tuples(st.integers(0, 9), st.booleans()), min_size=1, max_size=4))
    def settle(self, picks):
        for index, requeue in picks[: len(self.unacked)]:
            tag = list(self.unacked)[index % len(self.unacked)]
            self.client.cast(1, spec.Basic.Nack(tag, requeue=requeue))
            (self.plain.requeue if requeue else self.plain.remove)(self.unacked.pop(tag))

    @rule(duration_ms=one_of(1, 50, RETRY_MS, RETRY_MS + 1, 3001))
    def wait(self, duration_ms):
        self.node.host.advance(duration_ms)
        self.plain.advance(duration_ms)

    @precondition(lambda self: self.plain.failed or self.plain.delayed)
    @rule()
    def cancel(self):
        item = (self.plain.failed + self.plain.delayed)[0]
        cancellation = Cancellation(self._queue(), str(item.number))
        self.node.host.settle()
        assert cancellation.taken == 1
        self.plain.remove(item)

    @rule(downtime_ms=one_of(0, 60))
    def restart(self, downtime_ms):
        self.node.restart(downtime_ms)
        self.client, self.unacked = Client(self.node), {}
        self.plain.restart()
        self.plain.advance(downtime_ms)

    @precondition(lambda self: len(self.plain.untried) > 15)
    @rule()
    def purge(self):
        self.client.call(1, spec.Queue.Purge(0, "q"))
        self.plain.purge()

    @invariant()
    def counts_agree(self):
        queue, plain = self._queue(), self.plain
        assert queue.ready() == len(plain.ready())
        assert queue.delayed() == len(plain.delayed + plain.failed)

    def teardown(self):
        if self.node:
            self.node.close()

    def _queue(self):
        return self.node.broker.vhosts["/"].queues["q"]

    def _compare(self, deliveries, count_max):
        items = list(filter(None, (self.plain.take() for _ in range(count_max))))
        assert [(int(got.properties.message_id), got.method.redelivered) for got in deliveries] == [
            (item.number, item.deliveries > 1) for item in items
        ]
        self.unacked.update(
            zip((got.method.delivery_tag for got in deliveries), items, strict=True)
        )


TestGroupsModel = GroupsMachine.TestCase
TestGroupsModel.settings = settings(machine_settings, max_examples=LONG_RUNS or 40)
