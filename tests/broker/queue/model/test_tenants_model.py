"""Fair delivery with priorities, retries, limits and a backlog on disk, against a plain model."""

from collections import Counter
from itertools import count

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule
from pika import spec

from leveret.broker.queue.features.tenants.fair_delivery import FairDelivery
from leveret.broker.queue.local.local_queue import feature_of
from leveret.storage.limits import StorageLimits
from tests.broker.queue.model.client import Client, message_frames
from tests.broker.queue.model.plain_tenants import RETRY_MS, Item, PlainTenants
from tests.broker.queue.model.runs import LONG_RUNS, machine_settings, one_of
from tests.support.manual import TINY_STORAGE, ManualNode

LENGTH_MAX = 12

# A tenant, a priority, whether they are persistent, and how many there are.
runs = st.tuples(
    one_of("a", "a", "b", "c", 7, "long" * 20, None),
    one_of(0, 0, 0, 1, 3),
    one_of(True, True, True, False),
    one_of(1, 1, 2, 7),
)


class TenantsMachine(RuleBasedStateMachine):
    node = None

    @initialize(
        priority_max=one_of(2, 0),
        mode=one_of("plain", "retries", "limit"),
        storage=one_of(TINY_STORAGE, TINY_STORAGE, StorageLimits(reserve_bytes=16)),
    )
    def declare(self, priority_max, mode, storage):
        self.node = ManualNode(storage)
        self.client = Client(self.node)
        self.plain = PlainTenants(priority_max, mode == "retries")
        self.numbers = count()
        self.unacked = {}
        self.is_limited = mode == "limit"
        arguments = {"x-fair-by": "tenant"}
        if priority_max:
            arguments["x-max-priority"] = priority_max
        if mode == "retries":
            arguments["x-delayed-retry-min"] = RETRY_MS
        if self.is_limited:
            to_dead = {"x-dead-letter-exchange": "", "x-dead-letter-routing-key": "dead"}
            arguments |= to_dead | {"x-max-length": LENGTH_MAX}
        self.client.call(1, spec.Queue.Declare(0, "dead", durable=True))
        self.client.call(1, spec.Queue.Declare(0, "q", durable=True, arguments=arguments))

    @rule(burst=st.lists(runs, min_size=1, max_size=6))
    def publish(self, burst):
        for *fields, length in burst:
            for _ in range(length):
                item = Item(next(self.numbers), *fields)
                self.plain.untried.append(item)
                properties = {
                    "priority": item.priority,
                    "headers": {"tenant": item.tenant},
                    "message_id": str(item.number),
                    "delivery_mode": 2 if item.is_persistent else 1,
                }
                self.client.send(message_frames(1, "q", b"body", **properties))
                self._compare_drops()

    @rule()
    def get(self):
        got = self.client.get(1, "q", auto_ack=False)
        self._compare([got] if got else [], 1)

    @rule(prefetch=one_of(2, 5, 100))
    def consume(self, prefetch):
        self._compare(self._consume(prefetch, {}), prefetch)

    @precondition(lambda self: not self.is_limited)
    @rule(tenant=one_of("a", "b"))
    def consume_with_filter(self, tenant):
        """Take the first of one tenant's messages past the turns."""
        lines = self.plain.lines()
        matching = sorted(line for line in lines if line[1] == tenant)
        deliveries = self._consume(1, {"x-sql-filter": f"tenant = '{tenant}'"})
        assert len(deliveries) == min(len(matching), 1)
        for got in deliveries:
            item = lines[matching[-1]][0]
            assert int(got.properties.message_id) == item.number
            item.is_out, item.deliveries = True, item.deliveries + 1
            self.unacked[got.method.delivery_tag] = item
        self.wait(1001)  # The counts are corrected within a second.
        self.plain.forget_turns()

    @precondition(lambda self: self.unacked)
    @rule(picks=st.lists(st.tuples(st.integers(0, 9), st.booleans()), min_size=1, max_size=4))
    def settle(self, picks):
        for index, requeue in picks[: len(self.unacked)]:
            tag = list(self.unacked)[index % len(self.unacked)]
            self.client.cast(1, spec.Basic.Nack(tag) if requeue else spec.Basic.Ack(tag))
            (self.plain.requeue if requeue else self.plain.remove)(self.unacked.pop(tag))
            self._compare_drops()

    @rule(duration_ms=one_of(1, RETRY_MS + 1, 3001))
    def wait(self, duration_ms):
        self.node.host.advance(duration_ms)
        self.plain.advance(duration_ms)

    @precondition(lambda self: not (self.is_limited and self.unacked))
    @rule()
    def restart(self):
        self.node.restart(0)
        self.client, self.unacked = Client(self.node), {}
        self.plain.restart()

    @precondition(lambda self: len(self.plain.untried) > 30)
    @rule()
    def purge(self):
        self.client.call(1, spec.Queue.Purge(0, "q"))
        self.plain.purge()

    @invariant()
    def counts_agree(self):
        self.node.host.settle()
        queue = self.node.broker.vhosts["/"].queues["q"]
        expected = Counter(item.tenant for item in self.plain.ready())
        tenants, most = feature_of(queue, FairDelivery).index.most(10)
        assert queue.ready() == expected.total()
        assert (tenants, [n for _, n in most]) == (len(expected), sorted(expected.values())[::-1])

    def teardown(self):
        if self.node:
            self.client.call(1, spec.Queue.Delete(0, "q"))
            assert self.node.broker.group_index_budget.used == 0
            self.node.close()

    def _consume(self, prefetch, arguments):
        self.client.call(1, spec.Basic.Qos(prefetch_count=prefetch))
        tag = self.client.call(1, spec.Basic.Consume(0, "q", arguments=arguments)).consumer_tag
        self.client.call(1, spec.Basic.Cancel(tag))
        return self.client.take_deliveries()

    def _compare(self, deliveries, count_max):
        assert len(deliveries) == min(count_max, len(self.plain.ready()))
        for got in deliveries:
            item = self.plain.take(int(got.properties.message_id))
            assert got.method.redelivered == (item.deliveries > 1)
            self.unacked[got.method.delivery_tag] = item

    def _compare_drops(self):
        while self.is_limited and len(self.plain.ready()) > LENGTH_MAX:
            self.plain.drop(int(self.client.get(1, "dead").properties.message_id))


TestTenantsModel = TenantsMachine.TestCase
TestTenantsModel.settings = settings(machine_settings, max_examples=LONG_RUNS or 30)
