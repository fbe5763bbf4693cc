"""What the source or the target of a link may name."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from proton import Delivery, Message
from proton import Terminus as Fields
from proton.reactor import AtMostOnce, Copy

from leveret.protocols.amqp10.errors import AmqpError
from leveret.protocols.amqp10.nodes.addresses import exchange_address, parse_address, queue_address
from tests.support.messaging import Inbox, depth, drain, get, is_routed, publish, queue_exists
from tests.support.proton_client import Terminus, body_of, detaches, send, take
from tests.support.waiting import wait_until

pytestmark = pytest.mark.leveret_only

VOLATILE = Terminus("rabbitmq:volatile-queue", expiry_policy=Fields.EXPIRE_WITH_LINK)
NAMES = st.text(st.characters(codec="utf-8", exclude_characters="\r\n"), min_size=1, max_size=60)


@given(NAMES, NAMES)
def test_any_name_survives_its_address(name, key):
    assert parse_address(queue_address(name)).key == name
    address = parse_address(exchange_address(f"x{name}", key))
    assert (address.exchange, address.key) == (f"x{name}", key)


@given(st.lists(st.sampled_from(["", "queues", "exchanges", "topics", "topic", "%", "%ff", "a"])))
def test_an_address_is_parsed_or_refused(parts):
    try:
        encoded = parse_address("/".join(parts)).encode()
    except AmqpError:
        return
    assert len(encoded) == 2 + encoded[0] + encoded[1 + encoded[0]]


@pytest.mark.parametrize("form", ["/queues/{}", "/amq/queue/{}", "/queue/{}", "{}"])
def test_a_queue_is_a_source_and_a_target(client, new_queue, form):
    address = form.format(new_queue({"x-max-length": 5}, durable=True))
    assert send(client.sender(address), "hello") == Delivery.ACCEPTED
    assert take(client.receiver(address)) == "hello"


@pytest.mark.parametrize(
    ("form", "subject"),
    [
        ("/exchanges/{}/a%2Fb%20c", "ignored"),
        ("/exchange/{}/a%2Fb c", "ignored"),
        ("/exchange/{}", "a/b c"),
    ],
)
def test_an_exchange_is_a_target(client, channel, new_exchange, bound_queue, form, subject):
    exchange = new_exchange()
    queue = bound_queue(exchange, "a/b c")
    assert send(client.sender(form.format(exchange)), "hi", subject=subject) == Delivery.ACCEPTED
    assert drain(channel, queue) == [b"hi"]


@pytest.mark.parametrize(
    ("option", "is_durable"),
    [
        (Terminus(), False),
        (Terminus(durability=Fields.CONFIGURATION), True),
        (Terminus("queue"), True),
    ],
)
def test_a_bare_name_declares_a_queue(client, channel, name, option, is_durable):
    send(client.sender(name, option), "first")
    assert channel.queue_declare(name, durable=is_durable).method.message_count == 1


@pytest.mark.parametrize(
    ("address", "condition", "text"),
    [
        ("/queues/absent", "amqp:not-found", "no queue 'absent'"),
        ("/amq/queue/absent", "amqp:not-found", "no queue 'absent'"),
        ("/exchanges/absent/key", "amqp:not-found", "no exchange 'absent'"),
        ("/exchanges/amq.default/key", "amqp:invalid-field", "the default exchange"),
        ("/queues/", "amqp:invalid-field", "invalid address"),
        ("/queues/50%", "amqp:invalid-field", "not percent-encoded"),
        ("/exchanges/amq.topic/%ff", "amqp:invalid-field", "UTF-8"),
        ("/queues/" + "q" * 256, "amqp:invalid-field", "255 bytes"),
        ("two\nlines", "amqp:invalid-field", "line feed"),
        ("/exchanges/a/b/c", "amqp:invalid-field", "invalid address"),
        ("amq.reserved", "amqp:unauthorized-access", "reserved prefix"),
    ],
)
def test_a_bad_address_refuses_only_its_link(client, queue, address, condition, text):
    for attach in (client.sender, client.receiver):
        with detaches(condition, text):
            attach(address)
    assert send(client.sender(queue), "still here") == Delivery.ACCEPTED


def test_the_anonymous_target_follows_each_message(client, channel, queue, bound_queue, name):
    bound, sender = bound_queue("amq.direct", name), client.sender(None)
    outcomes = {
        f"/queues/{queue}": Delivery.ACCEPTED,
        queue: Delivery.ACCEPTED,
        f"/exchanges/amq.direct/{name}": Delivery.ACCEPTED,
        "/queues/absent": Delivery.RELEASED,
        "/topic/nobody": Delivery.RELEASED,
        "/topics/nobody": Delivery.ACCEPTED,
        "/exchanges/absent": Delivery.REJECTED,
        "/nonsense": Delivery.REJECTED,
        None: Delivery.REJECTED,
    }
    assert {to: send(sender, "body", address=to) for to in outcomes} == outcomes
    assert (depth(channel, queue), depth(channel, bound)) == (2, 1)


def test_a_receiver_that_asks_for_copies_takes_nothing(client, channel, queue):
    publish(channel, queue, b"kept")
    with detaches("amqp:not-implemented", "copy"):
        client.receiver(queue, Copy(), AtMostOnce())
    assert drain(channel, queue) == [b"kept"]


@pytest.mark.parametrize("option", [Terminus(), Terminus("temporary-queue")])
def test_a_dynamic_queue_lasts_as_long_as_its_link(client, dial, connection, option):
    receiver, other = client.receiver(None, option, dynamic=True), dial()
    address = receiver.remote_source.address
    assert address.startswith("/queues/amq.dyn-")
    send(other.sender(None), "reply", address=address)
    assert take(receiver) == "reply"
    with detaches("amqp:resource-locked"):
        other.receiver(address)
    receiver.close()
    wait_until(lambda: not queue_exists(connection, address.removeprefix("/queues/")))


@pytest.mark.parametrize("capability", ["temporary-queue", "temporary-topic"])
def test_a_dynamic_target_can_be_received_from(client, dial, capability):
    address = client.sender(None, Terminus(capability, dynamic=True)).remote_target.address
    receiver = client.receiver(address, Terminus(capability))
    assert send(dial().sender(address, Terminus(capability)), "hello") == Delivery.ACCEPTED
    assert take(receiver) == "hello"


def test_a_responder_of_0_9_1_answers_direct_reply_to(client, channel, queue):
    first, second = (client.receiver(None, VOLATILE, AtMostOnce(), dynamic=True) for _ in "12")
    for receiver in (first, second):
        address = receiver.remote_source.address
        assert address.startswith("/queues/amq.rabbitmq.reply-to.")
        send(client.sender(queue), "question", reply_to=address)
        reply_to = get(channel, queue, auto_ack=True).properties.reply_to
        publish(channel, reply_to, b"answer")
        assert body_of(receiver.receive()) == b"answer"
    second.close()
    wait_until(lambda: not is_routed(channel, reply_to))


def test_a_requester_of_0_9_1_is_answered_by_direct_reply_to(client, channel, queue):
    inbox = Inbox(channel, "amq.rabbitmq.reply-to", auto_ack=True)
    publish(channel, queue, b"question", reply_to="amq.rabbitmq.reply-to")
    reply_to = client.receiver(queue).receive().reply_to
    client.sender(reply_to).send(Message("by a link"))
    client.sender(None).send(Message("by the anonymous target", address=reply_to))
    assert inbox.wait_for_bodies(2) == [b"by a link", b"by the anonymous target"]
    with detaches("amqp:not-found"):
        client.receiver(reply_to)


def test_direct_reply_to_cannot_be_acknowledged(client):
    with detaches("amqp:invalid-field", "settled"):
        client.receiver(None, VOLATILE, dynamic=True)
