"""What a replicated queue's features have promised still holds under its next leader.

A scenario is a generator. It runs up to its `yield`, the leader goes, and its test runs the rest.
"""

import time
from contextlib import ExitStack, suppress

import pytest
from pika.exceptions import NackError

from tests.cluster.harness import Cluster
from tests.cluster.replicas import all_running, groups, wait_until_in_sync
from tests.management.client import Api
from tests.support.messaging import (
    HOUR_MS,
    QUORUM,
    Inbox,
    depth,
    drain,
    get,
    numbered,
    publish,
    reject_next,
    try_get,
    wait_for_depth,
)
from tests.support.operator import Operator
from tests.support.waiting import wait_until

pytestmark = pytest.mark.leveret_only

MIRRORED = {"x-ha-policy": "all"}
KEYS = {"x-message-deduplication": True}
SINGLE = {"x-single-active-consumer": True}
WAIT_MS = 2500
SCENARIOS = []


def scenario(function):
    SCENARIOS.append(function)
    return function


class Setup:
    """A scenario's queues and channels. Only `at_leader` is on the node that goes away."""

    def __init__(self, name, at_leader, channel, nodes):
        self.name, self.at_leader, self.channel = name, at_leader, channel
        self.leader, stayer, self.third = nodes
        self.api = Api(stayer.http_url)
        channel.confirm_delivery()

    def replicated(self, arguments, suffix=""):
        return self.at_leader.queue_declare(
            self.name + suffix, durable=True, arguments=arguments
        ).method.queue

    def classic(self, arguments=None):
        self.channel.queue_declare(f"{self.name}-classic", durable=True, arguments=arguments)
        return f"{self.name}-classic"

    def send(self, queue, *bodies, **properties):
        publish(self.channel, queue, *bodies, delivery_mode=2, **properties)

    def commit(self, queue):
        """Wait until the followers have all changes so far, by confirming one more publish."""
        self.send(queue, b"far off", headers={"x-deliver-after": HOUR_MS})

    def due_times(self, queue):
        listed = self.api.get(f"queues/%2F/{queue}/delayed")
        return {message["payload"]: message["due_at"] for message in listed}


def dead_letters_to(queue):
    return {"x-dead-letter-exchange": "", "x-dead-letter-routing-key": queue}


@scenario
def priority(setup):
    queue = setup.replicated(MIRRORED | {"x-max-priority": 5})
    for number, rank in enumerate([0, 5, 2, 5]):
        setup.send(queue, b"%d" % number, priority=rank)
    yield
    setup.send(queue, b"4", priority=2)
    assert drain(setup.channel, queue) == [b"1", b"3", b"2", b"4", b"0"]


@scenario
def expiry_into_a_replicated_queue(setup):
    dead = setup.replicated(QUORUM, "-dead")
    queue = setup.replicated(QUORUM | dead_letters_to(dead))
    sent_at = time.monotonic()
    setup.send(queue, b"stays")
    setup.send(queue, b"expires", expiration=str(WAIT_MS))
    yield
    dead_letter = get(setup.channel, dead)
    assert time.monotonic() - sent_at >= WAIT_MS / 1000
    assert (dead_letter.body, dead_letter.headers["x-first-death-reason"]) == (
        b"expires",
        "expired",
    )
    assert drain(setup.channel, queue) == [b"stays"]


@scenario
def dead_letters_to_and_from_classic_queues(setup):
    classic = setup.classic(dead_letters_to(setup.name))
    queue = setup.replicated(QUORUM | dead_letters_to(classic))
    setup.send(classic, b"early")
    reject_next(setup.channel, classic)
    wait_for_depth(setup.channel, queue, 1)
    setup.commit(queue)
    yield
    reject_next(setup.channel, queue)
    reject_next(setup.channel, classic)
    dead_letter = get(setup.channel, queue)
    assert dead_letter.body == b"early"
    assert {death["queue"] for death in dead_letter.headers["x-death"]} == {classic, queue}


@scenario
def held_dead_letters(setup):
    target = f"{setup.name}-classic"
    holding = {"x-dead-letter-strategy": "at-least-once", "x-overflow": "reject-publish"}
    queue = setup.replicated(QUORUM | holding | dead_letters_to(target))
    setup.send(queue, b"held")
    reject_next(setup.channel, queue)
    setup.commit(queue)
    yield
    assert depth(setup.channel, queue) == 0
    assert get(setup.channel, setup.classic()).body == b"held"


@scenario
def delivery_counts_and_parking(setup):
    queue = setup.replicated(QUORUM | {"x-delivery-limit": 2})
    setup.send(queue, setup.name.encode())
    setup.channel.basic_nack(get(setup.channel, queue).tag)
    taken = get(setup.channel, queue)
    setup.commit(queue)
    yield
    setup.channel.basic_ack(taken.tag)  # Too late to count.
    again = get(setup.channel, queue)
    assert (again.redelivered, again.headers["x-delivery-count"]) == (True, 2)
    setup.channel.basic_nack(again.tag)
    wait_until(lambda: "leveret.parked" in setup.api.names("queues"))
    wait_until(lambda: setup.name.encode() in drain(setup.channel, "leveret.parked"))
    assert drain(setup.channel, queue) == []


@scenario
def delays(setup):
    queue = setup.replicated(QUORUM)
    sent_at = time.monotonic()
    setup.send(queue, b"second", headers={"x-deliver-after": WAIT_MS + 500})
    setup.send(queue, b"first", headers={"x-deliver-at": 1})
    setup.commit(queue)
    due_at = setup.due_times(queue)["far off"]
    yield
    assert [get(setup.channel, queue).body for _ in range(2)] == [b"first", b"second"]
    assert time.monotonic() - sent_at >= WAIT_MS / 1000
    assert setup.due_times(queue) == {"far off": due_at}


@scenario
def a_delayed_exchange(setup):
    queue, arguments = setup.classic(), {"x-delayed-type": "fanout"}
    setup.at_leader.exchange_declare(
        setup.name, "x-delayed-message", durable=True, arguments=arguments
    )
    setup.channel.queue_bind(queue, setup.name)
    sent_at = time.monotonic()
    setup.send("", b"later", exchange=setup.name, headers={"x-delay": WAIT_MS})
    yield
    assert get(setup.channel, queue).body == b"later"
    assert time.monotonic() - sent_at >= WAIT_MS / 1000


@scenario
def the_rest_of_a_retry_wait(setup):
    queue = setup.replicated(QUORUM | {"x-delayed-retry-min": HOUR_MS})
    setup.send(queue, b"retried")
    setup.channel.basic_nack(get(setup.channel, queue).tag)
    wait_until(lambda: setup.due_times(queue))
    setup.commit(queue)
    due_times = setup.due_times(queue)
    yield
    assert drain(setup.channel, queue) == []
    assert setup.due_times(queue) == due_times


@scenario
def keys(setup):
    cached = setup.replicated(QUORUM | KEYS | {"x-cache-ttl": HOUR_MS}, "-cached")
    queue = setup.replicated(MIRRORED | KEYS)

    def send_both():
        for name in (cached, queue):
            for body in (b"settled", b"waiting"):
                setup.send(name, body, headers={"x-deduplication-header": body})

    send_both()
    for name in (cached, queue):
        setup.channel.basic_ack(get(setup.channel, name).tag)
        setup.commit(name)
    yield
    send_both()
    assert drain(setup.channel, cached) == [b"waiting"]
    assert drain(setup.channel, queue) == [b"waiting", b"settled"]


@scenario
def group_order(setup):
    retries = {"x-delayed-retry-min": HOUR_MS}
    queue = setup.replicated(QUORUM | retries | {"x-message-groups": True})
    for body in (b"a1", b"a2", b"b1", b"b2"):
        setup.send(queue, body, headers={"x-group-id": body[:1]})
    setup.channel.basic_nack(get(setup.channel, queue).tag)
    stale = get(setup.channel, queue)
    wait_until(lambda: setup.due_times(queue))
    setup.commit(queue)
    yield
    again = get(setup.channel, queue)
    assert again.body == stale.body == b"b1"
    setup.channel.basic_ack(stale.tag)
    assert try_get(setup.channel, queue) is None
    setup.channel.basic_ack(again.tag)
    assert get(setup.channel, queue, auto_ack=True).body == b"b2"
    assert try_get(setup.channel, queue) is None  # The retry still holds its group.


@scenario
def a_pause_and_a_delivery_rate(setup):
    queue = setup.replicated(QUORUM | {"x-delivery-rate": 20})
    setup.api.put(f"queues/%2F/{queue}/pause")
    setup.send(queue, *numbered(10))
    inbox = Inbox(setup.channel, queue, auto_ack=True)
    yield
    assert (try_get(setup.channel, queue), depth(setup.channel, queue)) == (None, 10)
    resumed_at = time.monotonic()
    setup.api.put(f"queues/%2F/{queue}/resume")
    assert inbox.wait_for_bodies(10) == numbered(10)
    assert time.monotonic() - resumed_at >= 0.25


@scenario
def the_turns_of_tenants(setup):
    queue = setup.replicated(QUORUM | {"x-fair-by": "tenant"})
    publish(setup.at_leader, queue, *[bytes(1 << 20)] * 5, headers={"tenant": "flood"})
    wait_for_depth(setup.channel, queue, 5)
    setup.send(queue, b"small", headers={"tenant": "small"})
    top = [{"name": "flood", "messages_ready": 5}, {"name": "small", "messages_ready": 1}]
    assert setup.api.get(f"queues/%2F/{queue}")["tenants"]["top"] == top
    yield
    assert [len(body) for body in drain(setup.channel, queue)][:3] == [1 << 20, 5, 1 << 20]
    assert setup.api.get(f"queues/%2F/{queue}/tenants")["count"] == 0


@scenario
def the_single_active_consumer(setup):
    queues = [setup.replicated(QUORUM | SINGLE, suffix) for suffix in "abcdef"]
    with setup.third.connect() as connection:
        channels, pairs = [setup.channel, connection.channel()], []
        for queue in queues:
            channels.reverse()
            pairs.append([Inbox(channel, queue) for channel in channels])
            setup.send(queue, b"0")
            pairs[-1][0].wait_for(1)
        yield
        for queue, (active, waiting) in zip(queues, pairs, strict=True):
            setup.send(queue, b"1")
            assert active.wait_for_bodies(3) == [b"0", b"0", b"1"]
            assert not waiting.messages


@scenario
def a_single_active_consumer_that_goes_with_the_leader(setup):
    queue = setup.replicated(QUORUM | SINGLE)
    with setup.leader.connect() as connection:
        active, waiting = Inbox(connection.channel(), queue), Inbox(setup.channel, queue)
        setup.send(queue, b"0")
        active.wait_for(1)
        yield
        assert waiting.wait_for_bodies(1) == [b"0"]


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("features")) as cluster:
        yield cluster


@pytest.fixture(scope="module", params=["kill", "stop"])
def after_failover(cluster, request):
    """Begin every scenario, and end the leader. One that is stopped hands over first."""
    leader, stayer, _ = nodes = all_running(cluster)
    with ExitStack() as stack:
        connection = stack.enter_context(stayer.connect())
        running, older = {}, set(groups(cluster))
        with leader.connect() as founder:
            for function in SCENARIOS:
                name = f"{function.__name__}-{request.param}"
                running[function] = function(
                    Setup(name, founder.channel(), connection.channel(), nodes)
                )
                next(running[function])
        wait_until_in_sync(cluster)
        leaders = {group.leader for key, group in groups(cluster).items() if key not in older}
        assert leaders == {leader.name}
        getattr(leader, request.param)()
        yield running


@pytest.mark.parametrize("function", SCENARIOS, ids=lambda function: function.__name__)
def test_a_feature_outlives_its_leader(after_failover, function):
    assert next(after_failover[function], "ended") == "ended"


def test_the_limits_of_a_virtual_host_hold_over_all_nodes(cluster):
    nodes = all_running(cluster)
    with Operator(nodes[0]) as operator, ExitStack() as stack:
        channels = []
        for node in nodes:
            at_node = Operator(node)
            at_node.vhost = operator.vhost
            channels.append(stack.enter_context(at_node.connect()).channel())
            channels[-1].queue_declare(node.name)
        limits = {"max-publishes-per-second": 100, "max-stored-bytes": 2100}
        operator.put(f"vhost-limits/{operator.vhost}", limits)
        began_at = time.monotonic()
        for node, channel in zip(nodes, channels, strict=True):
            publish(channel, node.name, *[bytes(10)] * 70)
        assert [depth(c, node.name) for node, c in zip(nodes, channels, strict=True)] == [70] * 3
        assert time.monotonic() - began_at >= 1.2  # Alone, each node would take half a second.

        def is_accepted(channel):
            with suppress(NackError):
                publish(channel, nodes[0].name, bytes(100))
                return True
            return False

        channels[1].confirm_delivery()
        wait_until(lambda: not is_accepted(channels[1]))
        assert depth(channels[0], nodes[0].name) < 70 + 14  # Its own node has room for so many.
        for node, channel in zip(nodes, channels, strict=True):
            channel.queue_purge(node.name)
        wait_until(lambda: is_accepted(channels[1]))

        # Publishes that another node forwards together are refused one by one.
        operator.put(f"vhost-limits/{operator.vhost}", {"max-publishes-per-second": -1})
        pipelined, is_acked = channels[2]._impl, {}

        def note_confirm(frame):
            last = frame.method.delivery_tag
            for tag in range(1 if frame.method.multiple else last, last + 1):
                is_acked.setdefault(tag, frame.method.NAME == "Basic.Ack")

        pipelined.confirm_delivery(note_confirm)
        for _ in range(30):
            pipelined.basic_publish("", nodes[0].name, bytes(100))
        wait_until(lambda: len(is_acked) == 30, channels[2].connection.process_data_events)
        assert depth(channels[0], nodes[0].name) == 1 + sum(is_acked.values()) < 31
    operator.delete(f"vhosts/{operator.vhost}")


def test_publishes_that_are_sent_again_to_the_next_leader_are_enqueued_once(cluster):
    leader, publishing_node, slow = all_running(cluster)
    with leader.connect() as founder:
        founder.channel().queue_declare("once", durable=True, arguments=QUORUM | KEYS)
    wait_until_in_sync(cluster)
    with publishing_node.connect() as connection:
        channel = connection.channel()
        assert depth(channel, "once") == 0
        slow.freeze()  # So that they reach the other replicas, and are not committed.
        for body in numbered(20):
            publish(channel, "once", body, headers={"x-deduplication-header": body})
        wait_for_depth(channel, "once", 20)
        leader.kill()
        slow.thaw()
        channel.confirm_delivery()
        publish(channel, "once", b"last")
        assert drain(channel, "once") == [*numbered(20), b"last"]
