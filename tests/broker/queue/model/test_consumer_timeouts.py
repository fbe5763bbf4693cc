"""When consumer timeouts strike, on a clock that the test drives."""

from contextlib import closing

import pytest
from pika import spec

from leveret.broker.limits import BrokerLimits
from leveret.broker.records import PolicyRecord
from tests.broker.queue.model.client import Client, message_frames
from tests.support.manual import ManualNode
from tests.support.messaging import QUORUM

pytestmark = pytest.mark.leveret_only

MINUTE_MS = 60_000
HEARS_CANCELS = {"capabilities": {"consumer_cancel_notify": True}}


def client_with_queue(node, arguments=None, properties=None, count=1):
    client = Client(node, properties=properties)
    client.call(1, spec.Queue.Declare(0, "q", durable=True, arguments=arguments))
    client.send(message_frames(1, "q", b"job") * count)
    return client


def set_policy(node, definition):
    node.broker.put_definition(PolicyRecord(0, "/", "p", False, "q", "queues", 0, definition))
    node.host.settle()


def answers_after(node, client, duration_ms):
    node.host.advance(duration_ms)
    return [type(answer) for answer in client.answers()]


@pytest.mark.parametrize("holder", ["consumer", "cancelled consumer", "get"])
@pytest.mark.parametrize("source", ["policy", "setting"])
def test_a_new_timeout_counts_from_the_delivery(node, holder, source):
    client = client_with_queue(node)
    client.call(1, spec.Basic.Get(0, "q") if holder == "get" else spec.Basic.Consume(0, "q", "c"))
    if holder == "cancelled consumer":
        client.call(1, spec.Basic.Cancel("c"))
    assert answers_after(node, client, 20 * MINUTE_MS) == []
    if source == "policy":
        set_policy(node, {"consumer-timeout": 30 * MINUTE_MS})
    else:
        node.broker.set_consumer_timeout(30 * MINUTE_MS)
    assert answers_after(node, client, 10 * MINUTE_MS) == []
    assert answers_after(node, client, 2 * MINUTE_MS) == [spec.Channel.Close]


def test_a_timeout_can_be_raised_removed_and_lowered_meanwhile(node):
    client = client_with_queue(node)
    set_policy(node, {"consumer-timeout": MINUTE_MS})
    client.call(1, spec.Basic.Consume(0, "q"))
    for definition in ({"consumer-timeout": 3 * MINUTE_MS}, {"max-length": 9}):
        set_policy(node, definition)
        assert answers_after(node, client, 2 * MINUTE_MS) == []
    set_policy(node, {"consumer-timeout": 1000 * MINUTE_MS})
    set_policy(node, {"consumer-timeout": MINUTE_MS})
    assert answers_after(node, client, 1) == [spec.Channel.Close]


def test_the_default_spares_a_busy_consumer_until_one_delivery_is_too_old():
    with closing(ManualNode(broker_limits=BrokerLimits(consumer_timeout_ms=MINUTE_MS))) as node:
        client = client_with_queue(node, count=9)
        client.call(1, spec.Basic.Qos(prefetch_count=2))
        client.call(1, spec.Basic.Consume(0, "q"))
        for tag in (1, 2, 3, 5):
            assert answers_after(node, client, 25_000) == []
            client.cast(1, spec.Basic.Ack(tag))
        assert answers_after(node, client, 15_000) == [spec.Channel.Close]


@pytest.mark.parametrize("consumes_again", [True, False])
def test_a_cancelled_consumers_channel_is_closed_unless_it_consumes_again(node, consumes_again):
    client = client_with_queue(node, QUORUM | {"x-consumer-timeout": MINUTE_MS}, HEARS_CANCELS)
    client.call(1, spec.Basic.Consume(0, "q"))
    assert answers_after(node, client, MINUTE_MS + 4000) == [spec.Basic.Cancel]
    assert client.call(1, spec.Queue.Declare(0, "q", passive=True)).message_count == 1
    if consumes_again:
        client.call(1, spec.Basic.Consume(0, "q", no_ack=True))
    expected = [] if consumes_again else [spec.Channel.Close]
    assert answers_after(node, client, MINUTE_MS) == expected


@pytest.mark.parametrize("why", ["classic queue", "no capability", "transaction", "get"])
def test_the_channel_is_closed_at_once_where_a_cancel_would_not_do(node, why):
    arguments = {"x-consumer-timeout": 1000} | ({} if why == "classic queue" else QUORUM)
    client = client_with_queue(node, arguments, None if why == "no capability" else HEARS_CANCELS)
    if why == "transaction":
        client.call(1, spec.Tx.Select())
    client.call(1, spec.Basic.Get(0, "q") if why == "get" else spec.Basic.Consume(0, "q"))
    assert answers_after(node, client, 1100) == [spec.Channel.Close]
