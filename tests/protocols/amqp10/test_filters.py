"""Selectors and property filters on the links of queues."""

from contextlib import closing

import pytest
from proton import Described as ProtonDescribed
from proton import Message, symbol
from proton.reactor import Filter, Selector

from leveret.message.amqp10.types import Described, Symbol
from leveret.protocols.amqp10 import performatives as p
from tests.protocols.amqp10.raw import message, queue_address
from tests.support.messaging import QUORUM, drain, publish
from tests.support.proton_client import Proton, Terminus, detaches, send, take

pytestmark = pytest.mark.leveret_only

JMS_SELECTOR = 0x468C_0000_0004


@pytest.fixture
def client(next_url, new_name):
    with closing(Proton(next_url())) as client:
        yield client


def described(descriptor, value):
    return Filter({symbol("any key"): ProtonDescribed(symbol(descriptor), value)})


def selecting(raw, queue, selector):
    """Attach a receiver as Qpid JMS does, and check that its selector is echoed."""
    filters = {Symbol("jms-selector"): Described(JMS_SELECTOR, selector)}
    handle = raw.attach(p.RECEIVER, p.Source(queue_address(queue), filter=filters), p.Target())
    assert raw.attached.source.filter == filters
    return handle


@pytest.mark.parametrize("arguments", [None, QUORUM], ids=["classic", "quorum"])
def test_a_selector_takes_its_messages_and_leaves_the_rest(client, channel, new_queue, arguments):
    queue = new_queue(arguments, durable=True)
    sender = client.sender(queue)
    for body, colour in ((b"1", "red"), (b"2", "blue"), (b"3", "red")):
        send(sender, body, properties={"colour": colour}, correlation_id="c")
    publish(channel, queue, b"4", headers={"colour": "red"}, correlation_id="c")
    publish(channel, queue, b"5", headers={"colour": "red"})
    receiver = client.receiver(queue, Selector("colour = 'red' AND JMSCorrelationID = 'c'"))
    assert [bytes(take(receiver)) for _ in range(3)] == [b"1", b"3", b"4"]
    receiver.close()
    assert drain(channel, queue) == [b"2", b"5"]


def test_a_message_must_match_every_filter(client, queue):
    sender = client.sender(queue)
    for subject, tenant, total in (("eu.a", "x", 1), ("us.a", "x", 9), ("eu.b", "y", 9)):
        send(sender, "skipped", subject=subject, properties={"tenant": tenant, "total": total})
    send(sender, "wanted", subject="eu.c", properties={"tenant": "x", "total": 9})
    filters = {
        "amqp:properties-filter": {symbol("subject"): "&p:eu."},
        "amqp:application-properties-filter": {"tenant": "x"},
        "amqp:sql-filter": "total > 5 OR FALSE",
    }
    filter_set = {
        symbol(key): ProtonDescribed(symbol(key), value) for key, value in filters.items()
    }
    assert take(client.receiver(queue, Filter(filter_set))) == "wanted"


def test_a_drain_ends_after_the_last_match(raw, queue):
    sender = raw.sender(queue_address(queue))
    for n in range(6):
        raw.publish(sender, message(b"%d" % n, n=n))
    handle = selecting(raw, queue, "n IN (1, 4)")
    deliveries, flow = raw.drain(handle, 0, 10)
    assert [delivery.body for delivery in deliveries] == [b"1", b"4"]
    assert (flow.delivery_count, flow.link_credit, flow.available) == (10, 0, 0)
    raw.settle(deliveries[0].id, p.Released())
    (again,), _ = raw.drain(handle, 10, 10)
    assert (again.body, again.history) == (b"1", (False, 0))
    assert raw.drain(handle, 20, 10)[0] == []
    others, _ = raw.drain(selecting(raw, queue, " "), 0, 10)
    assert [(other.body, other.history) for other in others] == [
        (body, (True, 0)) for body in (b"0", b"2", b"3", b"5")
    ]


def test_what_a_subscription_does_not_match_is_not_kept(client, name):
    receiver = client.receiver(name, Terminus("topic"), Selector("n = 2"))
    sender = client.sender(name, Terminus("topic"))
    for n in range(3):
        sender.send(Message(n, properties={"n": n}))
    assert take(receiver) == 2


@pytest.mark.parametrize(
    ("descriptor", "value", "condition", "text"),
    [
        ("amqp:sql-filter", "a = 1 AND", "amqp:invalid-field", "at character 10"),
        ("amqp:sql-filter", "a) OR (b", "amqp:invalid-field", "at character 2"),
        ("amqp:sql-filter", 1, "amqp:invalid-field", "must have a string"),
        ("amqp:properties-filter", {symbol("colour"): "a"}, "amqp:invalid-field", "no such field"),
        ("apache.org:no-local-filter:list", [], "amqp:not-implemented", "no-local"),
        ("rabbitmq:stream-offset-spec", "first", "amqp:not-implemented", "not a stream"),
    ],
)
def test_a_filter_that_is_not_applied_refuses_its_link(
    client, queue, descriptor, value, condition, text
):
    with detaches(condition, text):
        client.receiver(queue, described(descriptor, value))
    client.round_trip()


def test_a_queue_with_groups_refuses_a_selector(client, new_queue):
    queue = new_queue({"x-message-groups": True})
    with detaches("amqp:precondition-failed", "ordered groups"):
        client.receiver(queue, Selector("a = 1"))
