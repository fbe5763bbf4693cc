"""What a replicated queue's features have promised still holds under its next leader.

Each story is a generator. It runs up to its `yield`, the leader goes, and its test runs the rest.
"""

import time
from contextlib import ExitStack

import pytest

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
from tests.support.waiting import wait_until

pytestmark = pytest.mark.leveret_only

MIRRORED = {"x-ha-policy": "all"}
KEYS = {"x-message-deduplication": True}
SINGLE = {"x-single-active-consumer": True}
WAIT_MS = 2500
STORIES = []


def story(function):
    STORIES.append(function)
    return function


class Stage:
    """`channel` is on a node that stays. Replicated queues begin on the one that goes."""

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
        """Once a later publish is confirmed, the other copies have all that went before it."""
        self.send(queue, b"far off", headers={"x-deliver-after": HOUR_MS})

    def due_times(self, queue):
        listed = self.api.get(f"queues/%2F/{queue}/delayed")
        return {each["payload"]: each["due_at"] for each in listed}


def dead_letters_to(queue):
    return {"x-dead-letter-exchange": "", "x-dead-letter-routing-key": queue}


@story
def priority(stage):
    queue = stage.replicated(MIRRORED | {"x-max-priority": 5})
    for number, rank in enumerate([0, 5, 2, 5]):
        stage.send(queue, b"%d" % number, priority=rank)
    yield
    stage.send(queue, b"4", priority=2)
    assert drain(stage.channel, queue) == [b"1", b"3", b"2", b"4", b"0"]


@story
def expiry_into_a_replicated_queue(stage):
    dead = stage.replicated(QUORUM, "-dead")
    queue = stage.replicated(QUORUM | dead_letters_to(dead))
    sent_at = time.monotonic()
    stage.send(queue, b"stays")
    stage.send(queue, b"expires", expiration=str(WAIT_MS))
    yield
    letter = get(stage.channel, dead)
    assert time.monotonic() - sent_at >= WAIT_MS / 1000
    assert (letter.body, letter.headers["x-first-death-reason"]) == (b"expires", "expired")
    assert drain(stage.channel, queue) == [b"stays"]


@story
def dead_letters_to_and_from_classic_queues(stage):
    classic = stage.classic(dead_letters_to(stage.name))
    queue = stage.replicated(QUORUM | dead_letters_to(classic))
    stage.send(classic, b"early")
    reject_next(stage.channel, classic)
    wait_for_depth(stage.channel, queue, 1)
    stage.commit(queue)
    yield
    reject_next(stage.channel, queue)
    reject_next(stage.channel, classic)
    letter = get(stage.channel, queue)
    assert letter.body == b"early"
    assert {death["queue"] for death in letter.headers["x-death"]} == {classic, queue}


@story
def held_dead_letters(stage):
    target = f"{stage.name}-classic"
    holding = {"x-dead-letter-strategy": "at-least-once", "x-overflow": "reject-publish"}
    queue = stage.replicated(QUORUM | holding | dead_letters_to(target))
    stage.send(queue, b"held")
    reject_next(stage.channel, queue)
    stage.commit(queue)
    yield
    assert depth(stage.channel, queue) == 0
    assert get(stage.channel, stage.classic()).body == b"held"


@story
def delivery_counts_and_parking(stage):
    queue = stage.replicated(QUORUM | {"x-delivery-limit": 2})
    stage.send(queue, stage.name.encode())
    stage.channel.basic_nack(get(stage.channel, queue).tag)
    taken = get(stage.channel, queue)
    stage.commit(queue)
    yield
    stage.channel.basic_ack(taken.tag)  # Too late to count.
    again = get(stage.channel, queue)
    assert (again.redelivered, again.headers["x-delivery-count"]) == (True, 2)
    stage.channel.basic_nack(again.tag)
    wait_until(lambda: "leveret.parked" in stage.api.names("queues"))
    wait_until(lambda: stage.name.encode() in drain(stage.channel, "leveret.parked"))
    assert drain(stage.channel, queue) == []


@story
def delays(stage):
    queue = stage.replicated(QUORUM)
    sent_at = time.monotonic()
    stage.send(queue, b"second", headers={"x-deliver-after": WAIT_MS + 500})
    stage.send(queue, b"first", headers={"x-deliver-at": 1})
    stage.commit(queue)
    due_at = stage.due_times(queue)["far off"]
    yield
    assert [get(stage.channel, queue).body for _ in range(2)] == [b"first", b"second"]
    assert time.monotonic() - sent_at >= WAIT_MS / 1000
    assert stage.due_times(queue) == {"far off": due_at}


@story
def a_delayed_exchange(stage):
    queue, arguments = stage.classic(), {"x-delayed-type": "fanout"}
    stage.at_leader.exchange_declare(
        stage.name, "x-delayed-message", durable=True, arguments=arguments
    )
    stage.channel.queue_bind(queue, stage.name)
    sent_at = time.monotonic()
    stage.send("", b"later", exchange=stage.name, headers={"x-delay": WAIT_MS})
    yield
    assert get(stage.channel, queue).body == b"later"
    assert time.monotonic() - sent_at >= WAIT_MS / 1000


@story
def the_rest_of_a_retry_wait(stage):
    queue = stage.replicated(QUORUM | {"x-delayed-retry-min": HOUR_MS})
    stage.send(queue, b"retried")
    stage.channel.basic_nack(get(stage.channel, queue).tag)
    wait_until(lambda: stage.due_times(queue))
    stage.commit(queue)
    due_times = stage.due_times(queue)
    yield
    assert drain(stage.channel, queue) == []
    assert stage.due_times(queue) == due_times


@story
def keys(stage):
    cached = stage.replicated(QUORUM | KEYS | {"x-cache-ttl": HOUR_MS}, "-cached")
    queue = stage.replicated(MIRRORED | KEYS)

    def send_both():
        for name in (cached, queue):
            for body in (b"settled", b"waiting"):
                stage.send(name, body, headers={"x-deduplication-header": body})

    send_both()
    for name in (cached, queue):
        stage.channel.basic_ack(get(stage.channel, name).tag)
        stage.commit(name)
    yield
    send_both()
    assert drain(stage.channel, cached) == [b"waiting"]
    assert drain(stage.channel, queue) == [b"waiting", b"settled"]


@story
def group_order(stage):
    retries = {"x-delayed-retry-min": HOUR_MS}
    queue = stage.replicated(QUORUM | retries | {"x-message-groups": True})
    for body in (b"a1", b"a2", b"b1", b"b2"):
        stage.send(queue, body, headers={"x-group-id": body[:1]})
    stage.channel.basic_nack(get(stage.channel, queue).tag)
    stale = get(stage.channel, queue)
    wait_until(lambda: stage.due_times(queue))
    stage.commit(queue)
    yield
    again = get(stage.channel, queue)
    assert again.body == stale.body == b"b1"
    stage.channel.basic_ack(stale.tag)
    assert try_get(stage.channel, queue) is None
    stage.channel.basic_ack(again.tag)
    assert get(stage.channel, queue, auto_ack=True).body == b"b2"
    assert try_get(stage.channel, queue) is None  # The retry still holds its group.


@story
def the_single_active_consumer(stage):
    queues = [stage.replicated(QUORUM | SINGLE, suffix) for suffix in "abcdef"]
    with stage.third.connect() as connection:
        channels, pairs = [stage.channel, connection.channel()], []
        for queue in queues:
            channels.reverse()
            pairs.append([Inbox(channel, queue) for channel in channels])
            stage.send(queue, b"0")
            pairs[-1][0].wait_for(1)
        yield
        for queue, (active, waiting) in zip(queues, pairs, strict=True):
            stage.send(queue, b"1")
            assert active.wait_for_bodies(3) == [b"0", b"0", b"1"]
            assert not waiting.messages


@story
def a_single_active_consumer_that_goes_with_the_leader(stage):
    queue = stage.replicated(QUORUM | SINGLE)
    with stage.leader.connect() as connection:
        active, waiting = Inbox(connection.channel(), queue), Inbox(stage.channel, queue)
        stage.send(queue, b"0")
        active.wait_for(1)
        yield
        assert waiting.wait_for_bodies(1) == [b"0"]


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("features")) as cluster:
        yield cluster


@pytest.fixture(scope="module", params=["kill", "stop"])
def begun(cluster, request):
    """A node that is stopped first hands its queues over."""
    leader, stayer, _ = nodes = all_running(cluster)
    with ExitStack() as stack:
        connection = stack.enter_context(stayer.connect())
        stories, older = {}, set(groups(cluster))
        with leader.connect() as founder:
            for each in STORIES:
                name = f"{each.__name__}-{request.param}"
                stories[each] = each(Stage(name, founder.channel(), connection.channel(), nodes))
                next(stories[each])
        wait_until_in_sync(cluster)
        leaders = {group.leader for key, group in groups(cluster).items() if key not in older}
        assert leaders == {leader.name}
        getattr(leader, request.param)()
        yield stories


@pytest.mark.parametrize("told", STORIES, ids=lambda each: each.__name__)
def test_it_outlives_its_leader(begun, told):
    assert next(begun[told], "ended") == "ended"


def test_publishes_that_are_sent_again_to_the_next_leader_are_enqueued_once(cluster):
    leader, ingress, slow = all_running(cluster)
    with leader.connect() as founder:
        founder.channel().queue_declare("once", durable=True, arguments=QUORUM | KEYS)
    wait_until_in_sync(cluster)
    with ingress.connect() as connection:
        channel = connection.channel()
        assert depth(channel, "once") == 0
        slow.freeze()  # So that they reach the other copies, and are not committed.
        for body in numbered(20):
            publish(channel, "once", body, headers={"x-deduplication-header": body})
        wait_for_depth(channel, "once", 20)
        leader.kill()
        slow.thaw()
        channel.confirm_delivery()
        publish(channel, "once", b"last")
        assert drain(channel, "once") == [*numbered(20), b"last"]
