"""Requests and replies through the pseudo-queue `amq.rabbitmq.reply-to`."""

import pytest

from tests.support.messaging import Inbox, closes_channel, get, publish, queue_exists

REPLY_TO = "amq.rabbitmq.reply-to"


def ask(client, server, queue):
    """Send a request, and return the address at which the server is told to answer."""
    publish(client, queue, b"question", reply_to=REPLY_TO)
    return get(server, queue, auto_ack=True).properties.reply_to


def test_a_reply_finds_its_way_back_from_another_connection(connect, channel, queue):
    replies, server = Inbox(channel, REPLY_TO, auto_ack=True), connect().channel()
    address = ask(channel, server, queue)
    assert address.startswith(f"{REPLY_TO}.")
    publish(server, address, b"answer", correlation_id="7")
    [reply] = replies.wait_for(1)
    assert (reply.body, reply.properties.correlation_id) == (b"answer", "7")
    assert (reply.method.exchange, reply.method.routing_key) == ("", address)


def test_each_channel_gets_only_its_own_replies(connection, channel, queue):
    inboxes = [Inbox(connection.channel(), REPLY_TO, auto_ack=True) for _ in range(2)]
    addresses = [ask(inbox.channel, channel, queue) for inbox in inboxes]
    publish(channel, addresses[1], b"second")
    publish(channel, addresses[0], b"first")
    assert [inbox.wait_for_bodies(1) for inbox in inboxes] == [[b"first"], [b"second"]]


def test_a_request_keeps_its_other_properties(channel, queue):
    Inbox(channel, REPLY_TO, auto_ack=True)
    publish(channel, queue, b"", reply_to=REPLY_TO, correlation_id="7", message_id="m")
    properties = get(channel, queue).properties
    assert (properties.correlation_id, properties.message_id) == ("7", "m")


def test_a_server_can_check_whether_the_client_is_still_there(connection, channel, queue):
    replies = Inbox(channel, REPLY_TO, auto_ack=True)
    address = ask(channel, channel, queue)
    assert queue_exists(connection, address)
    replies.cancel()
    assert not queue_exists(connection, address)


def test_a_reply_to_a_consumer_that_has_gone_is_dropped(channel, queue):
    earlier = Inbox(channel, REPLY_TO, auto_ack=True)
    stale = ask(channel, channel, queue)
    earlier.cancel()
    later = Inbox(channel, REPLY_TO, auto_ack=True)
    publish(channel, stale, b"too late")
    publish(channel, ask(channel, channel, queue), b"in time")
    assert later.wait_for_bodies(1) == [b"in time"]


def test_a_reply_address_cannot_be_bound(connection, channel, queue):
    Inbox(channel, REPLY_TO, auto_ack=True)
    address, other = ask(channel, channel, queue), connection.channel()
    with closes_channel(other, 403, "cannot bind or unbind to a volatile (direct reply-to) queue"):
        other.queue_bind(address, "amq.direct", "k")


def test_the_reply_consumer_cannot_acknowledge(channel):
    with closes_channel(channel, 406, "reply consumer cannot acknowledge"):
        Inbox(channel, REPLY_TO)


def test_a_channel_has_one_reply_consumer(channel):
    Inbox(channel, REPLY_TO, auto_ack=True)
    with closes_channel(channel, 406, "reply consumer already set"):
        Inbox(channel, REPLY_TO, auto_ack=True)


def test_a_request_needs_a_reply_consumer_on_its_own_channel(channel, plain_channel, queue):
    Inbox(plain_channel, REPLY_TO, auto_ack=True)
    with closes_channel(channel, 406, "fast reply consumer does not exist"):
        publish(channel, queue, b"question", reply_to=REPLY_TO)


@pytest.mark.parametrize("passive", [True, False])
def test_declaring_the_pseudo_queue_succeeds(channel, passive):
    reply = channel.queue_declare(REPLY_TO, passive=passive).method
    assert (reply.queue, reply.message_count, reply.consumer_count) == (REPLY_TO, 0, 1)
