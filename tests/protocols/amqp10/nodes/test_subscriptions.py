"""Sources on an exchange or a topic, also durable and shared ones as JMS makes them."""

import pytest
from proton import Delivery, Endpoint
from proton import Terminus as Fields
from proton.reactor import DurableSubscription, Selector

from tests.support.messaging import depth, is_routed, publish, queue_exists
from tests.support.proton_client import Terminus, detaches, send, take
from tests.support.waiting import wait_until

pytestmark = pytest.mark.leveret_only

TOPIC, DURABLE = Terminus("topic"), DurableSubscription()


def detach(client, receiver):
    """Detach without closing, which keeps a durable subscription."""
    receiver.link.detach()
    client.round_trip()


@pytest.mark.parametrize(
    "form",
    ["/exchanges/amq.topic/{}.%2A", "/exchange/amq.topic/{}.*", "/topic/{}.*", "/topics/{}.*"],
)
def test_a_subscription_lasts_as_long_as_its_link(client, channel, name, form):
    receivers = [client.receiver(form.format(name)) for _ in range(2)]
    publish(channel, f"{name}.eu", b"news", exchange="amq.topic")
    for receiver in receivers:
        assert take(receiver) == b"news"
        receiver.close()
    wait_until(lambda: not is_routed(channel, f"{name}.eu", "amq.topic"))


def test_a_topic_accepts_messages_that_nobody_subscribes_to(client, dial, name):
    sender = client.sender(name, TOPIC)
    assert send(sender, "early") == Delivery.ACCEPTED
    receiver = dial().receiver(name, TOPIC)
    send(sender, "late")
    assert take(receiver) == "late"


def test_a_durable_subscription_keeps_what_its_selector_matches(dial, channel, connection, name):
    red, queue = Selector("colour = 'red'"), f"amqp-subscription-{name}:news"
    first = dial(container_id=name)
    first.receiver(name, TOPIC, DURABLE, red, name="news")
    with detaches("amqp:resource-locked"):
        dial(container_id=name).receiver(name, TOPIC, DURABLE, red, name="news")
    first.close()
    client = dial(container_id=name)
    for colour in ("blue", "red"):
        send(client.sender(name, TOPIC), colour, properties={"colour": colour})
    assert depth(channel, queue) == 1
    receiver = client.receiver(name, TOPIC, DURABLE, red, name="news")
    assert take(receiver) == "red"
    receiver.close()
    assert not queue_exists(connection, queue)


def test_a_durable_subscription_starts_afresh_on_another_topic(dial, new_name):
    old, new = new_name(), new_name()
    client = dial(container_id=old)
    detach(client, client.receiver(old, TOPIC, DURABLE, name="news"))
    send(client.sender(old, TOPIC), "before")
    receiver = dial(container_id=old).receiver(new, TOPIC, DURABLE, name="news")
    for topic in (old, new):
        send(client.sender(topic, TOPIC), topic)
    assert take(receiver) == new
    receiver.close()


def test_a_link_without_a_source_finds_its_subscription(dial, connection, name):
    client, no_source = dial(container_id=name), Terminus(type=Fields.UNSPECIFIED)
    detach(client, client.receiver(name, TOPIC, DURABLE, name="news"))
    found = dial(container_id=name).receiver(None, no_source, name="news")
    assert found.remote_source.address == f"/exchanges/amq.topic/{name}"
    found.close()
    assert not queue_exists(connection, f"amqp-subscription-{name}:news")
    with detaches("amqp:not-found", "no subscription 'news'"):
        dial(container_id=name).receiver(None, no_source, name="news")


@pytest.mark.parametrize("durability", [[], [DURABLE]])
def test_the_links_of_a_shared_subscription_divide_its_messages(dial, channel, name, durability):
    shared = Terminus("topic", "shared", "global")
    first, second = (
        dial().receiver(name, shared, *durability, name=f"{name}|global{count}")
        for count in ("", 2)
    )
    publish(channel, name, b"1", b"2", exchange="amq.topic")
    assert [take(first), take(second)] == [b"1", b"2"]
    first.link.close()
    first.connection.wait(lambda: first.state & Endpoint.REMOTE_CLOSED)
    refusal = first.remote_condition and first.remote_condition.name
    assert refusal == ("amqp:resource-locked" if durability else None)
    assert is_routed(channel, name, "amq.topic")
    second.close()
    wait_until(lambda: not is_routed(channel, name, "amq.topic"))
