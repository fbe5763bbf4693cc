"""Destinations, and the queues behind them."""

import pytest

from tests.protocols.stomp.client import frame
from tests.support.messaging import depth, drain, get, publish, queue_exists
from tests.support.waiting import wait_until

pytestmark = pytest.mark.leveret_only

DURABLE = {"durable": "true", "auto_delete": "false"}


def flags_of(queue):
    return [flag for flag in ("durable", "auto_delete", "exclusive") if queue[flag]]


@pytest.mark.parametrize(
    ("destination", "shown", "address"),
    [
        ("/queue/q", "/queue/q", ("", "q")),
        ("q", "/queue/q", ("", "q")),
        ("/queue/a%2Fb%20é", "/queue/a%2Fb%2520%C3%A9", ("", "a/b%20é")),
        ("/topic/a.b", "/topic/a.b", ("amq.topic", "a.b")),
        ("/exchange/amq.topic/k", "/topic/k", ("amq.topic", "k")),
        ("/exchange/amq.direct", "/exchange/amq.direct", ("amq.direct", "")),
        ("/exchange/amq.direct/k%2F", "/exchange/amq.direct/k%2F", ("amq.direct", "k/")),
    ],
)
def test_a_destination_stands_for_an_exchange_and_a_key(
    client, channel, destination, shown, address
):
    client.subscribe(destination)
    client.send(destination, b"stomp")
    publish(channel, address[1], b"amqp", exchange=address[0])
    received = [(message["destination"], message.body) for message in client.messages(2)]
    assert received == [(shown, b"stomp"), (shown, b"amqp")]


@pytest.mark.parametrize(
    ("destination", "title"),
    [
        ("/nowhere/x", "Unknown destination"),
        ("/queue", "Invalid destination"),
        ("/queue/a/b", "Invalid destination"),
        ("/queue/a\nb", "Invalid destination"),
        ("/topic/", "Invalid destination"),
        ("/topic/" + "k" * 256, "Invalid destination"),
        ("/exchange//k", "Invalid destination"),
        ("/temp-queue/t", "Invalid destination"),
        ("/exchange/absent/k", "not_found"),
        ("/queue/amq.mine", "access_refused"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_destination_is_refused_and_leaves_nothing(log_in, listed, destination, title):
    for command in ("SEND", "SUBSCRIBE"):
        client = log_in()
        client.cast(command, destination=destination, id="s", receipt="r:1")
        assert client.last_error()[0] == title
        assert client.error["receipt-id"] == "r:1"
    assert listed("queues") == []


def test_a_subscription_that_fails_at_its_last_step_leaves_no_queue(client, listed):
    client.cast("SUBSCRIBE", destination="/topic/t", id="s", x_priority="high")
    assert "invalid arg 'x-priority'" in client.last_error()[1]
    assert listed("queues") == []


def test_amq_queue_declares_nothing(client, channel):
    channel.queue_declare("q")
    client.send("/amq/queue/q", b"m")
    client.send("/amq/queue/absent", b"unroutable")
    assert drain(channel, "q") == [b"m"]
    client.cast("SUBSCRIBE", destination="/amq/queue/absent", id="s")
    assert client.last_error()[0] == "not_found"


@pytest.mark.parametrize(
    ("destination", "headers", "flags"),
    [
        ("/queue/q", {}, ["durable"]),
        ("/queue/q", {"auto_delete": "true"}, ["durable", "auto_delete"]),
        ("/queue/q", {"durable": "false"}, ["auto_delete", "exclusive"]),
        ("/queue/q", {"durable": "false", "auto_delete": "false", "exclusive": "false"}, []),
        ("/topic/t", {}, ["auto_delete"]),
        ("/topic/t", {"persistent": "true"}, ["durable", "auto_delete"]),
        ("/topic/t", {"auto_delete": "false"}, ["exclusive"]),
        ("/exchange/amq.fanout", DURABLE, ["durable"]),
    ],
)
def test_headers_choose_the_flags_of_a_queue(client, listed, destination, headers, flags):
    client.subscribe(destination, **headers)
    assert [flags_of(queue) for queue in listed("queues")] == [flags]


def test_headers_become_typed_arguments(client, listed):
    arguments = {
        "x-queue-type": "quorum",
        "x-message-ttl": 60000,
        "x-single-active-consumer": True,
        "x-dead-letter-exchange": "",
        "x-dead-letter-routing-key": "12",
    }
    client.call("SEND", b"", arguments, destination="/queue/q", x_other="1", persistent="false")
    (queue,) = listed("queues")
    assert (queue["arguments"], flags_of(queue)) == (arguments, ["durable"])
    client.cast("SEND", destination="/queue/other", x_max_length="many")
    assert "invalid arg 'x-max-length'" in client.last_error()[1]


def test_a_queue_must_be_what_the_frame_asks_for(log_in, channel):
    channel.queue_declare("limited", durable=True, arguments={"x-max-length": 5})
    channel.queue_declare("transient")
    log_in().send("/queue/limited", b"asks for nothing")
    for name, headers in (("limited", {"x_max_length": 6}), ("transient", {})):
        client = log_in()
        client.cast("SEND", destination=f"/queue/{name}", **headers)
        assert "inequivalent arg" in client.last_error()[1]


def test_only_the_first_use_of_a_queue_needs_its_headers(client):
    client.subscribe("/queue/q", durable="false")
    client.send("/queue/q", b"m")
    assert client.arrived() == [b"m"]


def test_a_queue_that_was_deleted_is_declared_again(client, channel):
    client.send("/queue/q", b"1")
    channel.queue_delete("q")
    client.send("/queue/q", b"2")
    assert drain(channel, "q") == [b"2"]


def test_each_subscriber_of_a_topic_gets_a_copy_until_it_leaves(log_in, listed):
    first, second = log_in(), log_in()
    first.subscribe("/topic/a.*")
    second.subscribe("/topic/#")
    first.send("/topic/a.b", b"both")
    first.send("/topic/b", b"second")
    assert (first.arrived(), second.arrived()) == ([b"both"], [b"both", b"second"])
    first.call("UNSUBSCRIBE", id="s")
    second.close()
    wait_until(lambda: listed("queues") == [])


@pytest.mark.parametrize(
    ("headers", "name"),
    [
        ({}, "stomp-subscription-eqm7_ETHPLsHyN0ICPhvqQ"),  # As RabbitMQ names it.
        ({"x_queue_name": "mine"}, "mine"),
    ],
)
def test_a_durable_subscription_lasts_until_it_is_removed(log_in, channel, headers, name):
    client = log_in()
    client.subscribe("/topic/t", id="2", **DURABLE, **headers)
    client.call("UNSUBSCRIBE", id="2")
    client.send("/topic/t", b"while away")
    client.call("DISCONNECT")
    assert depth(channel, name) == 1

    client = log_in()
    client.subscribe("/topic/t", id="2", **DURABLE, **headers)
    assert client.message().body == b"while away"
    client.call("UNSUBSCRIBE", id="2", **DURABLE)
    assert not queue_exists(channel.connection, name)


@pytest.mark.leveret_only
def test_a_durable_subscription_needs_permission_for_all_its_bindings(log_in, operator):
    owner = log_in()
    owner.subscribe("/exchange/amq.direct/k", **DURABLE)
    owner.call("UNSUBSCRIBE", id="s")
    owner.send("/exchange/amq.direct/k", b"private")
    stranger = log_in(user=operator.add_user(read="^(amq.topic|stomp-.*)$"))
    stranger.cast("SUBSCRIBE", destination="/topic/k", id="s", **DURABLE)
    assert "access to exchange 'amq.direct'" in stranger.last_error()[1]
    colleague = log_in(user=operator.add_user())
    colleague.subscribe("/exchange/amq.direct/k", **DURABLE)
    assert colleague.message().body == b"private"


def test_unsubscribing_never_deletes_a_shared_queue(client, channel):
    client.subscribe("/queue/q", **DURABLE)
    client.call("UNSUBSCRIBE", id="s", **DURABLE)
    assert queue_exists(channel.connection, "q")


def test_a_temporary_queue_takes_replies_from_either_protocol(log_in, channel):
    caller, responder = log_in(), log_in()
    caller.send("/queue/requests", b"1", b"2", reply_to="/temp-queue/t", correlation_id="c")
    name = get(channel, "requests", auto_ack=True).properties.reply_to
    publish(channel, name, b"amqp")
    responder.subscribe("/queue/requests")
    assert responder.message()["reply-to"] == f"/reply-queue/{name}"
    responder.send(f"/reply-queue/{name}", b"stomp")

    replies = [(reply["subscription"], reply.body) for reply in caller.messages(2)]
    assert replies == [("/temp-queue/t", b"amqp"), ("/temp-queue/t", b"stomp")]
    caller.call("DISCONNECT")
    assert not queue_exists(channel.connection, name)


def test_a_subscription_that_ends_leaves_the_connection_open(client, channel):
    client.subscribe("/queue/q", id="a:b")
    channel.queue_delete("q")
    error = client.expect("ERROR")
    assert (error["message"], error["subscription"]) == ("Server cancelled subscription", "a:b")
    client.cast("UNSUBSCRIBE", id="a:b")
    assert client.expect("ERROR")["message"] == "No subscription found"
    client.subscribe("/queue/q", id="a:b")


def test_in_1_0_a_subscription_needs_no_id(log_in, channel):
    client = log_in("1.0")
    client.call("SUBSCRIBE", destination="/queue/q")
    client.send("/queue/q", b"1")
    assert "subscription" not in client.message().headers
    client.call("UNSUBSCRIBE", destination="/queue/q")
    client.send("/queue/q", b"2")
    assert drain(channel, "q") == [b"2"]


def test_a_full_queue_gives_an_error_for_the_receipt(client, channel):
    client.send("/queue/q", b"1", x_max_length=1, x_overflow="reject-publish")
    client.cast("SEND", b"2", destination="/queue/q", receipt="refused")
    assert "a queue is full" in client.last_error()[1]
    assert (client.error["receipt-id"], drain(channel, "q")) == ("refused", [b"1"])


@pytest.mark.parametrize(
    "last",
    [
        frame("SEND", destination="/queue/roomy", receipt="batch"),
        frame("SUBSCRIBE", destination="/queue/roomy", id="s", receipt="batch"),
        frame("DISCONNECT", receipt="batch"),
    ],
)
def test_no_receipt_covers_a_persistent_message_that_was_refused(client, last):
    client.send("/queue/q", b"1", x_max_length=1, x_overflow="reject-publish")
    client.cast("SEND", b"transient", destination="/queue/q")
    client.send("/queue/roomy", b"its receipt says nothing of a transient message")
    client.cast("SEND", b"2", destination="/queue/q", persistent="true")
    client.write(last)
    assert "refused an earlier persistent message" in client.last_error()[1]
    assert client.error["receipt-id"] == "batch"
