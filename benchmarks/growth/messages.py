"""Messages in one queue. At the larger size most of them are on disk."""

import time
from functools import partial
from random import Random

from pika import spec

from benchmarks.growth.rig import FIXED, N_LOG_N, SCATTERED, message
from tests.support.wire import method_frame

DEAD_LETTERS = {"dead_letter_exchange": "", "dead_letter_routing_key": "dead"}
ORDERS = {
    "in order": lambda tags: tags,
    "in reverse": reversed,
    "in random order": lambda tags: Random(1).sample(tags, len(tags)),
}
# The queue's arguments, what is done with a tag, and the queue that then has the message.
OUTCOMES = {
    "ack": ({}, spec.Basic.Ack, None),
    "requeue": ({}, spec.Basic.Nack, "q"),
    "requeue-quorum": ({"queue_type": "quorum"}, spec.Basic.Reject, "q"),
    "reject": (DEAD_LETTERS, partial(spec.Basic.Reject, requeue=False), "dead"),
    "retry": ({"delayed_retry_min": 500}, spec.Basic.Reject, "q"),
}


def _filled(rig, size, **arguments):
    """A new client, after "q" and "dead" have been declared anew and the first was filled."""
    client = rig.connect()
    client.calls(spec.Queue.Delete(queue=name) for name in ("q", "dead"))
    client.declare(["dead"])
    client.declare(["q"], **arguments)
    client.send_all([message("q", persistent=True)] * size)
    return client


def _settlements(method, tags):
    template = method_frame(1, method(0))
    return [template[:11] + tag.to_bytes(8) + template[19:] for tag in tags]


def settle(outcome, rig, size):
    arguments, method, destination = OUTCOMES[outcome]
    for order, arrange in ORDERS.items():
        client = _filled(rig, size, **arguments)
        client.hold("q", size)
        frames = _settlements(method, arrange(range(1, size + 1)))
        is_moved = bool(arguments) and order == "in random order"
        with rig.measure(order, SCATTERED if is_moved else N_LOG_N):
            client.send_all(frames)
            if destination is not None:
                client.wait_for_ready(destination, size)


def redelivery(rig, size):
    client = _filled(rig, size)
    client.hold("q", size)
    with rig.measure("requeue all at once"):
        client.casts([spec.Basic.Nack(0, multiple=True)])
        client.wait_for_ready("q", size)
    client = rig.connect()
    client.hold("q", size)
    with rig.measure("requeue by closing"):
        client.close()
        rig.connect().wait_for_ready("q", size)
    client, other = rig.connect(), rig.connect()
    client.hold("q", size)
    other.consume(["q"], auto_ack=True)
    frames = _settlements(spec.Basic.Nack, ORDERS["in random order"](range(1, size + 1)))
    with rig.measure("requeue in random order to a consumer", SCATTERED):
        for start in range(0, size, 1000):
            client.send(*frames[start : start + 1000])
            other.receive(len(frames[start : start + 1000]), acks=False)


def backlog(rig, size):
    with rig.measure("publish"):
        client = _filled(rig, size)
    with rig.measure("browse the first hundred", FIXED):
        rig.api("GET", "/api/queues/%2F/q/messages?count=100")
    with rig.measure("consume and ack"):
        client.ack_all("q", size)
    for what, method in (("purge", spec.Queue.Purge), ("delete", spec.Queue.Delete)):
        client = _filled(rig, size)
        with rig.measure(what):
            client.calls([method(queue="q")])
    for overflow in ("drop-head", "reject-publish", "reject-publish-dlx"):
        client = _filled(rig, size // 2, max_length=size // 2, overflow=overflow, **DEAD_LETTERS)
        with rig.measure(f"publish past the limit, {overflow}"):
            client.send_all([message("q")] * (size // 2))


def expiry(rig, size):
    random = Random(1)
    with rig.measure("publish and expire, by the queue's TTL"):
        _filled(rig, size, message_ttl=1000).wait_for_ready("q", 0)
    client = _filled(rig, 0, **DEAD_LETTERS)
    frames = [message("q", ttl_ms=random.randrange(500, 2000)) for _ in range(size)]
    with rig.measure("publish and dead-letter, by random TTLs"):
        client.send_all(frames)
        client.wait_for_ready("dead", size)
    client = _filled(rig, 0)
    client.send_all([message("q", ttl_ms=3_600_000)] * (size // 5))
    with rig.measure("expire fifty, one at a time, behind others", FIXED):
        client.send_all([message("q", ttl_ms=20 * number) for number in range(1, 51)])
        time.sleep(1.1)


def delays(rig, size):
    random, client = Random(1), _filled(rig, 0)
    arguments = {"x-delayed-type": "fanout"}
    client.calls(
        [
            spec.Exchange.Declare(0, "later", "x-delayed-message", arguments=arguments),
            spec.Queue.Bind(0, "q", "later"),
        ]
    )
    for what, exchange, header in (
        ("exchange", "later", "x-delay"),
        ("queue", "", "x-deliver-after"),
    ):
        client.calls([spec.Queue.Purge(queue="q")])
        frames = [message("q", exchange, {header: random.randrange(1, 2000)}) for _ in range(size)]
        with rig.measure(f"publish and release, in the {what}"):
            client.send_all(frames)
            client.wait_for_ready("q", size)


def deduplication(rig, size):
    client = _filled(rig, 0, message_deduplication=True)
    frames = [message("q", "", {"x-deduplication-header": key}, True) for key in range(size)]
    for what in ("publish new keys", "publish duplicates"):
        with rig.measure(what):
            client.send_all(frames)
    with rig.measure("consume and ack"):
        client.ack_all("q", size)


def _publish_and_drain(rig, size, what, priority_max, group_of=None):
    random = Random(1)
    arguments = {"max_priority": priority_max} if priority_max else {}
    client = _filled(rig, 0, message_groups=group_of is not None, **arguments)
    frames = [
        message(
            "q",
            headers=group_of and {"x-group-id": group_of(number, random)},
            priority=random.randint(0, priority_max),
        )
        for number in range(size)
    ]
    with rig.measure(f"publish, {what}"):
        client.send_all(frames)
    with rig.measure(f"consume and ack, {what}", N_LOG_N if group_of is None else SCATTERED):
        client.ack_all("q", size)
    client.close()


def priorities(rig, size):
    for priority_max in (9, 255):
        _publish_and_drain(rig, size, f"up to {priority_max}", priority_max)


def groups(priority_max, rig, size):
    for what, group_of in (
        ("1,000 groups", lambda _, random: random.randrange(1000)),
        ("ten in a group", lambda _, random: random.randrange(size // 10)),
        ("runs of 500", lambda number, _: number // 500),
    ):
        _publish_and_drain(rig, size, what, priority_max, group_of)


def transactions(rig, size):
    client = _filled(rig, 0)
    client.calls([spec.Tx.Select()])
    publishes = [message("q", persistent=True)] * size
    for what, end in (("roll back", spec.Tx.Rollback), ("commit", spec.Tx.Commit)):
        with rig.measure(f"{what} publishes"):
            client.send(*publishes)
            client.calls([end()])
    client.hold("q", size)
    acks = _settlements(spec.Basic.Ack, ORDERS["in random order"](range(1, size + 1)))
    with rig.measure("roll back one ack at a time"):
        for ack in acks[: size // 10]:
            client.send(ack)
            client.calls([spec.Tx.Rollback()])
    for what, end in (("roll back", spec.Tx.Rollback), ("commit", spec.Tx.Commit)):
        with rig.measure(f"{what} acks"):
            client.send(*acks)
            client.calls([end()])


SCENARIOS = {
    **{outcome: (partial(settle, outcome), 30_000) for outcome in OUTCOMES},
    "redelivery": (redelivery, 30_000),
    "backlog": (backlog, 30_000),
    "expiry": (expiry, 30_000),
    "delays": (delays, 30_000),
    "deduplication": (deduplication, 30_000),
    "priorities": (priorities, 200_000),  # Both sizes are paged out.
    "groups": (partial(groups, 0), 50_000),
    "groups-by-priority": (partial(groups, 9), 50_000),
    "transactions": (transactions, 5000),
}
