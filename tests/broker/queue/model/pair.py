"""A real queue and a plain one, given the same commands and compared after each."""

from collections import Counter
from random import Random

from pika import spec

from leveret.broker.events.actor import BROKER
from leveret.broker.records import PolicyRecord
from tests.broker.queue.model import plain_queue
from tests.broker.queue.model.client import Client, message_frames
from tests.broker.queue.model.plain_queue import Item, PlainQueue
from tests.support.histories import read_history
from tests.support.manual import TINY_STORAGE, ManualNode

WORK, DEAD, FULL, PARKED = "work", "dead", "full", "leveret.parked"
_PUBLISHING, _CONSUMING = 1, 2
_RETRY_MS = 1001

_DEAD_LETTER_ROUTES = {
    plain_queue.NOWHERE: (None, None),
    plain_queue.TO_A_QUEUE: ("", DEAD),
    plain_queue.TO_ITSELF: ("", None),
    plain_queue.TO_A_FULL_QUEUE: ("", FULL),
    plain_queue.TO_NO_QUEUE: ("amq.direct", None),
    plain_queue.TO_NO_EXCHANGE: ("absent", None),
    plain_queue.TO_A_LATE_EXCHANGE: ("late", None),
}


class Pair:
    def __init__(self, options, storage_limits=TINY_STORAGE):
        self.plain = PlainQueue(options)
        self.node = ManualNode(storage_limits)
        self._published = self._dead_letters_taken = 0
        self._earlier_discards = Counter()  # The broker counts from its start.
        self._connect()
        full = {"x-max-length": 0, "x-overflow": "reject-publish"}
        for name, arguments in {WORK: _arguments(options), DEAD: {}, FULL: full}.items():
            self._call(spec.Queue.Declare(0, name, durable=True, arguments=arguments))

    def publish(self, *messages):
        """Publish in one read. A message is a size, its persistence, a priority and a TTL."""
        items = [Item(self._published + at, *fields) for at, fields in enumerate(messages)]
        self._published += len(items)
        accepted = []
        for confirm in self._client.send(*map(_frames, items)):
            count = confirm.delivery_tag - self._confirmed
            assert count == 1 or (count > 1 and confirm.multiple), confirm
            accepted += [isinstance(confirm, spec.Basic.Ack)] * count
            self._confirmed += count
        assert accepted == [self.plain.publish(item) for item in items]

    def get(self, auto_ack):
        content, expected = self._client.get(_CONSUMING, WORK, auto_ack), self.plain.get(auto_ack)
        assert (content is None) == (expected is None), (content, expected)
        if content is not None:
            self._compare_delivery(content, *expected)
            assert content.method.message_count == len(self.plain.ready)

    def consume(self, prefetch, auto_ack, divisor=None):
        """Start the consumer. With a divisor, its filter matches the ids that are multiples."""
        arguments = {} if divisor is None else {"x-sql-filter": f"id % {divisor} = 0"}
        self._call(spec.Basic.Qos(0, prefetch))
        self._call(spec.Basic.Consume(0, WORK, "consumer", no_ack=auto_ack, arguments=arguments))
        self.plain.consume(prefetch, auto_ack, divisor)

    def set_paused(self, is_paused):
        broker = self.node.broker
        change = broker.pauses.pause if is_paused else broker.pauses.resume
        change(broker.vhosts["/"].queues[WORK], BROKER)
        self.plain.set_paused(is_paused)
        self.node.host.settle()

    def set_rate(self, has_rate):
        definition = {"delivery-rate": 0.00001} if has_rate else {"queue-version": 2}
        self.node.broker.put_definition(
            PolicyRecord(0, "/", "p", False, WORK, "all", 0, definition)
        )
        self.plain.set_rate(has_rate)
        self.node.host.settle()

    def cancel(self):
        self._call(spec.Basic.Cancel("consumer"))
        self.plain.cancel()

    def settle(self, tag, multiple, outcome):
        if outcome == "ack":
            self._client.cast(_CONSUMING, spec.Basic.Ack(tag, multiple))
        else:
            self._client.cast(_CONSUMING, spec.Basic.Nack(tag, multiple, outcome == "requeue"))
        self.plain.settle(self.tags_through(tag) if multiple else [tag], outcome)

    def tags_through(self, last):
        return [tag for tag in self.plain.unacked if tag <= last]

    def close_channel(self):
        self._call(spec.Channel.Close(200, "", 0, 0))
        self._call(spec.Channel.Open())
        self.plain.close_channel()

    def purge(self):
        assert self._call(spec.Queue.Purge(0, WORK)).message_count == len(self.plain.ready)
        self.plain.purge()

    def count_copy(self):
        self._published += 1

    def advance(self, duration_ms):
        self.node.host.advance(duration_ms)
        self.plain.advance(duration_ms)

    def declare_late_exchange(self):
        self._call(spec.Exchange.Declare(0, "late", "fanout", durable=True))
        self._call(spec.Queue.Bind(0, DEAD, "late"))
        self.plain.declare_late_exchange()
        self.advance(_RETRY_MS)

    def restart(self, downtime_ms):
        self._compare_deliveries()
        stopped = self.node.broker
        self.node.restart(downtime_ms)
        self._earlier_discards.update(stopped.discards.by_cause)
        self._connect()
        self.plain.restart(downtime_ms)

    def take_dead_letters(self):
        """Compare the dead letters, but not their order: they may be read from several files."""
        for name, items in ((DEAD, self.plain.dead), (PARKED, self.plain.parked)):
            expected = {item.id: item for item in items}
            for _ in items:
                content = self._client.get(_PUBLISHING, name)
                _compare_content(content, expected.pop(int(content.properties.message_id)))
            self._dead_letters_taken += len(items)
            items.clear()

    def compare(self):
        self._compare_deliveries()
        plain, broker = self.plain, self.node.broker
        queues = broker.vhosts["/"].queues
        discards = self._earlier_discards + Counter(broker.discards.by_cause)
        found = {
            "ready": queues[WORK].ready(),
            "unacked": broker.unacked_budget.used,
            "held": queues[WORK].outgoing_count(),
            "dead": queues[DEAD].ready(),
            "parked": queues[PARKED].ready() if PARKED in queues else 0,
        }
        assert found == {where: len(getattr(plain, where)) for where in found}
        assert discards == plain.discards
        assert queues[WORK].ready_bytes() == sum(item.size for item in plain.ready)
        gone = plain.acked + self._dead_letters_taken + plain.lost_as_transient
        assert self._published == sum(found.values()) + discards.total() + gone

    def drain(self):
        """Check that the queue holds what its counts say, and that it leaves no file behind."""
        self.cancel()
        self.set_paused(False)
        self.set_rate(False)
        if self.plain.unacked:
            self.settle(max(self.plain.unacked), True, "ack")
        self.consume(0, True)
        if self.plain.dead_letters == plain_queue.TO_A_LATE_EXCHANGE:
            self.declare_late_exchange()
        self.compare()
        self.take_dead_letters()
        self.advance(2000)
        self.compare()
        if self.plain.options.keeps_history:
            self._compare_history()
            self._call(spec.Queue.Delete(0, WORK))
            self.advance(2000)
            assert self.node.disk.sizes("streams") == {}
        assert self.node.broker.store.memory.used == 0
        assert self.node.disk.sizes("segments") | self.node.disk.sizes("bodies") == {}

    def _connect(self):
        self._client = Client(self.node, (_PUBLISHING, _CONSUMING))
        self._client.call(_PUBLISHING, spec.Confirm.Select())
        self._confirmed = 0

    def _call(self, method):
        return self._client.call(_CONSUMING, method)

    def _compare_history(self):
        broker, found = self.node.broker, Counter()
        backlog = broker.vhosts["/"].queues[WORK].backlog
        for record in read_history(broker.store, backlog):
            number = int(spec.BasicProperties().decode(record.properties).message_id)
            assert record.body in (None, Random(number).randbytes(record.size))
            found[number, record.size, record.outcome, record.deliveries] += 1
        assert found == self.plain.history

    def _compare_deliveries(self):
        received, expected = self._client.take_deliveries(), self.plain.delivered
        ids = [int(content.properties.message_id) for content in received]
        assert ids == [item.id for _, item in expected]
        for content, (tag, item) in zip(received, expected, strict=True):
            self._compare_delivery(content, tag, item)
        expected.clear()

    def _compare_delivery(self, content, tag, item):
        _compare_content(content, item)
        assert content.method.delivery_tag == tag
        assert content.method.redelivered == (item.deliveries > 0)
        options = self.plain.options
        if options.quorum or options.delivery_limit is not None:
            assert (content.properties.headers or {}).get("x-delivery-count", 0) == item.deliveries


def _compare_content(content, item):
    properties, headers = content.properties, content.properties.headers or {}
    assert {name: getattr(properties, name) for name in _properties(item)} == _properties(item)
    assert content.body == _body(item)
    deaths = [(death["reason"], death["count"]) for death in headers.get("x-death", [])]
    assert deaths == list(Counter(reversed(item.deaths)).items())
    assert headers.get("x-parked-reason") == item.parked_reason


def _arguments(options):
    exchange, key = _DEAD_LETTER_ROUTES[options.dead_letters]
    is_held = options.dead_letters == plain_queue.TO_A_LATE_EXCHANGE
    arguments = {
        "x-queue-type": "quorum" if options.quorum else None,
        "x-max-priority": options.priority_max,
        "x-message-ttl": options.ttl_ms,
        "x-max-length": options.length_max,
        "x-max-length-bytes": options.bytes_max,
        "x-overflow": options.overflow,
        "x-delivery-limit": options.delivery_limit,
        "x-dead-letter-exchange": exchange,
        "x-dead-letter-routing-key": key,
        "x-dead-letter-strategy": "at-least-once" if is_held else None,
        "x-park": options.parks,
        "x-history": "1Y" if options.keeps_history else None,
    }
    return {name: value for name, value in arguments.items() if value is not None}


def _properties(item):
    return {
        "message_id": str(item.id),
        "delivery_mode": 2 if item.persistent else 1,
        "priority": item.priority,
        "expiration": None if item.ttl_ms is None else str(item.ttl_ms),
    }


def _body(item):
    return Random(item.id).randbytes(item.size)


def _frames(item):
    return message_frames(
        _PUBLISHING, WORK, _body(item), headers={"id": item.id}, **_properties(item)
    )
