"""Messages that the broker must not discard by itself: delayed, held for a target, or parked."""

from dataclasses import replace

import pytest
from pika import spec

from leveret.broker.inspection.diagnosis import diagnose
from leveret.storage.limits import StorageLimits
from tests.broker.queue.model.client import Client, message_frames
from tests.support.manual import TINY_STORAGE, ManualNode
from tests.support.wire import method_frame

PARKED = "leveret.parked"
AT_LEAST_ONCE = {"x-dead-letter-strategy": "at-least-once", "x-message-ttl": 0}
FULL = {"x-max-length": 2, "x-overflow": "reject-publish"}


class Scene:
    def __init__(self, node):
        self.node, self.client = node, Client(node)

    @property
    def vhost(self):
        return self.node.broker.vhosts["/"]

    def call(self, method):
        return self.client.call(1, method)

    def declare(self, name, arguments=None, **flags):
        self.call(spec.Queue.Declare(queue=name, durable=True, arguments=arguments, **flags))

    def publish(self, key, *bodies, exchange="", **properties):
        for body in bodies:
            self.client.send(message_frames(1, key, body, exchange, delivery_mode=2, **properties))

    def drain(self, queue):
        return [content.body for content in iter(lambda: self.client.get(1, queue), None)]

    def restart(self):
        self.node.restart()
        self.client = Client(self.node)

    def dead_letter_by_key(self):
        """Make what is published to `in` die in `source`, and go to `dlx` with its key."""
        self.call(spec.Exchange.Declare(exchange="in", type="fanout", durable=True))
        self.call(spec.Exchange.Declare(exchange="dlx", type="direct", durable=True))
        self.declare("source", AT_LEAST_ONCE | {"x-dead-letter-exchange": "dlx"})
        self.call(spec.Queue.Bind(queue="source", exchange="in"))

    def add_target(self, name, arguments=None):
        self.declare(name, arguments)
        self.call(spec.Queue.Bind(queue=name, exchange="dlx", routing_key=name))


@pytest.fixture
def scene(node):
    return Scene(node)


@pytest.mark.parametrize("delay_ms", [900, 5000])
def test_x_expires_starts_over_when_a_delayed_message_is_due(scene, delay_ms):
    scene.declare("q", {"x-expires": 1000})
    scene.publish("q", b"later", headers={"x-deliver-after": delay_ms})
    scene.node.host.advance(delay_ms + 990)
    assert scene.vhost.queues["q"].ready() == 1
    scene.node.host.advance(20)
    assert "q" not in scene.vhost.queues


def test_a_retry_keeps_its_queue_from_expiring(scene):
    scene.declare("q", {"x-expires": 1000, "x-delayed-retry-min": 5000})
    scene.publish("q", b"again")
    taken = scene.client.get(1, "q", auto_ack=False)
    scene.client.cast(1, spec.Basic.Nack(taken.method.delivery_tag))
    scene.node.host.advance(5500)
    assert scene.drain("q") == [b"again"]


def test_an_auto_delete_queue_stays_until_its_delayed_message_is_taken(scene):
    scene.declare("q", auto_delete=True)
    scene.call(spec.Basic.Consume(queue="q", consumer_tag="c"))
    scene.publish("q", b"later", headers={"x-deliver-after": 5000})
    scene.call(spec.Basic.Cancel("c"))
    scene.node.host.advance(60_000)
    assert scene.client.get(1, "q").body == b"later"
    assert "q" not in scene.vhost.queues


@pytest.mark.parametrize("is_bound_again", [False, True])
def test_an_auto_delete_delayed_exchange_stays_until_its_messages_are_due(scene, is_bound_again):
    flags = {"auto_delete": True, "arguments": {"x-delayed-type": "fanout"}}
    scene.call(spec.Exchange.Declare(exchange="x", type="x-delayed-message", **flags))
    scene.declare("q")
    scene.call(spec.Queue.Bind(queue="q", exchange="x"))
    scene.publish("", b"later", exchange="x", headers={"x-delay": 5000})
    scene.call(spec.Queue.Unbind(queue="q", exchange="x"))
    if is_bound_again:
        scene.call(spec.Queue.Bind(queue="q", exchange="x"))
    scene.node.host.advance(5010)
    assert scene.drain("q" if is_bound_again else PARKED) == [b"later"]
    assert ("x" in scene.vhost.exchanges) == is_bound_again


@pytest.mark.parametrize("full_targets", [1, 300])
def test_full_targets_hold_up_no_other_and_keep_their_order(scene, full_targets):
    scene.dead_letter_by_key()
    scene.add_target("roomy")
    names, bodies = [f"full{number}" for number in range(full_targets)], [b"0", b"1", b"2", b"3"]
    for name in names:
        scene.add_target(name, FULL)
        scene.publish(name, *bodies, exchange="in")
    scene.publish("roomy", b"through", exchange="in")
    assert scene.drain("roomy") == [b"through"]
    scene.restart()
    assert [scene.drain(name) for name in names] == [bodies[:2]] * full_targets
    scene.node.host.advance(300)
    assert [scene.drain(name) for name in names] == [bodies[2:]] * full_targets
    assert scene.vhost.queues["source"].outgoing_count() == 0


def test_dead_letters_that_waited_for_a_route_keep_their_order(scene):
    scene.dead_letter_by_key()
    bodies = [b"%d" % number for number in range(100)]
    scene.publish("never", b"stays", exchange="in")
    scene.publish("late", *bodies, exchange="in")
    scene.node.host.advance(3000)
    scene.add_target("late")
    scene.publish("late", b"newer", exchange="in")
    scene.node.host.advance(1100)
    assert scene.drain("late") == [*bodies, b"newer"]
    assert scene.vhost.queues["source"].outgoing_count() == 1


def test_dead_letters_for_a_full_queue_that_is_deleted_go_to_its_successor(scene):
    scene.dead_letter_by_key()
    scene.add_target("target", FULL | {"x-max-length": 0})
    scene.publish("target", b"patient", exchange="in")
    scene.call(spec.Queue.Delete(queue="target"))
    scene.add_target("target")
    scene.node.host.advance(1300)
    assert scene.drain("target") == [b"patient"]


class Parking(Scene):
    """A node whose disk has a given room above the alarm, less what is parked."""

    def __init__(self, room_bytes):
        super().__init__(ManualNode(replace(TINY_STORAGE, disk_free_bytes_min=1 << 20)))
        self.room_bytes = room_bytes
        self.node.disk.free_bytes = lambda: (1 << 20) + self.room_bytes - self.parked_bytes()
        self.declare("dying", {"x-dead-letter-exchange": "absent", "x-message-ttl": 0})
        self.node.host.advance(1000)

    def parked_bytes(self):
        queue = self.vhost.queues.get(PARKED)
        return 0 if queue is None else queue.ready_bytes()

    def park(self, count):
        for _ in range(count):
            self.publish("dying", bytes(10_000))
            self.node.host.advance(1000)

    def findings(self):
        return [finding.code for finding in diagnose(self.vhost.queues[PARKED], lambda _: False)]


def test_parking_is_limited_only_by_the_disk_and_warns_long_before():
    parking = Parking(room_bytes=1 << 40)
    parking.park(1)
    assert parking.vhost.queues[PARKED].backend.size_max() > 1 << 39

    parking.room_bytes = 1_000_000
    parking.park(5)
    assert parking.findings() == ["parked"]
    parking.park(15)
    assert parking.findings() == ["parking_filling", "parked"]
    assert parking.vhost.discards.by_cause == {}

    parking.park(100)
    assert 450_000 < parking.parked_bytes() < 550_000
    assert parking.node.broker.flow_control.alarm is None
    parking.node.close()


def test_parking_drops_nothing_for_a_disk_that_something_else_fills():
    parking = Parking(room_bytes=1 << 30)
    parking.park(20)
    for parking.room_bytes in (210_000, 0):
        parking.node.host.advance(2000)
        parking.client.call(1, spec.Queue.Declare(queue=PARKED, passive=True))
    assert parking.parked_bytes() == 200_000
    parking.node.close()


def test_parking_never_drops_what_was_promised_at_least_once():
    parking = Parking(room_bytes=200_000)
    parking.declare("promised", AT_LEAST_ONCE | {"x-dead-letter-exchange": "absent"})
    parking.publish("promised", *[b"p" * 10_000] * 12)
    parking.call(spec.Queue.Delete(queue="promised"))
    parking.park(20)
    assert parking.drain(PARKED).count(b"p" * 10_000) == 12
    parking.node.close()


def test_a_parked_delayed_message_does_not_expire(scene):
    arguments = {"x-delayed-type": "fanout"}
    scene.call(spec.Exchange.Declare(exchange="x", type="x-delayed-message", arguments=arguments))
    scene.publish("", b"unrouted", exchange="x", headers={"x-delay": 10}, expiration="50")
    scene.node.host.advance(1000)
    assert scene.drain(PARKED) == [b"unrouted"]


def test_a_subqueue_that_changes_its_target_sends_nothing_to_the_earlier_one():
    scene = Scene(ManualNode(StorageLimits()))
    scene.dead_letter_by_key()
    earlier, later = [f"earlier{number}" for number in range(62)], ["a", "b", "c"]
    for name in ["stuck", *earlier]:
        scene.add_target(name, FULL | {"x-max-length": 1})
        scene.publish(name, b"filler", b"waits", exchange="in")
    for body in (b"filler", b"waits"):
        assert [scene.drain(name) for name in earlier] == [[body]] * len(earlier)
        scene.node.host.advance(300)
    for name in later:
        scene.publish(name, name.encode(), exchange="in")
        scene.add_target(name, FULL | {"x-max-length": 1})
        scene.publish(name, b"filler")

    scene.node.host.jump(1500)  # Those dead letters are routed in the turn of a retry.
    scene.node.host.settle()

    assert [scene.drain(name) for name in earlier] == [[]] * len(earlier)
    assert [scene.drain(name) for name in later] == [[b"filler"]] * len(later)
    scene.node.host.advance(300)
    assert [scene.drain(name) for name in later] == [[b"a"], [b"b"], [b"c"]]
    scene.node.close()


@pytest.mark.parametrize("count", [1, 100])
def test_a_queue_that_expires_late_first_dead_letters_what_expired_before_it(scene, count):
    scene.declare("target")
    route = {"x-dead-letter-exchange": "", "x-dead-letter-routing-key": "target"}
    scene.declare("delay", route | {"x-message-ttl": 1000, "x-expires": 3000})
    bodies = [b"%d" % number for number in range(count)]
    scene.publish("delay", *bodies)
    scene.node.host.jump(5000)
    scene.node.host.settle()
    assert scene.drain("target") == bodies
    scene.node.host.advance(3010)
    assert "delay" not in scene.vhost.queues


@pytest.mark.parametrize("pause_ms", [0, 1])
def test_messages_that_expire_on_disk_are_dead_lettered_in_order(scene, pause_ms):
    scene.declare("target")
    route = {"x-dead-letter-exchange": "", "x-dead-letter-routing-key": "target"}
    scene.declare("delay", route | {"x-message-ttl": 1000})
    bodies = [b"%d" % number for number in range(200)]
    for body in bodies:
        scene.publish("delay", body)
        scene.node.host.advance(pause_ms)
    scene.node.host.jump(1001)
    scene.node.host.settle()
    assert scene.drain("target") == bodies


def test_a_retry_that_is_still_on_disk_keeps_an_auto_delete_queue(scene):
    scene.declare("q", {"x-delayed-retry-min": 5000}, auto_delete=True)
    bodies = [b"%d" % number for number in range(50)]
    scene.publish("q", *bodies)
    scene.call(spec.Basic.Consume(queue="q", consumer_tag="c"))
    methods = spec.Basic.Nack(5, multiple=True), spec.Basic.Cancel("c")
    scene.client.send(*[method_frame(1, method) for method in methods])
    scene.node.host.advance(5500)
    assert scene.drain("q") == bodies[:5]
