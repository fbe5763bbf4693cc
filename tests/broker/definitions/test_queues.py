"""Declaring, purging and deleting queues."""

import re

import pytest
from pika import spec

from tests.support.messaging import (
    Inbox,
    closes_channel,
    depth,
    drain,
    get,
    is_routed,
    numbered,
    publish,
    queue_exists,
    the_queue,
)
from tests.support.waiting import wait_until

OPERATIONS = {
    "passive declare": lambda channel, queue: channel.queue_declare(queue, passive=True),
    "bind": lambda channel, queue: channel.queue_bind(queue, "amq.direct", "k"),
    "purge": lambda channel, queue: channel.queue_purge(queue),
    "get": lambda channel, queue: channel.basic_get(queue),
    "consume": Inbox,
    "delete": lambda channel, queue: channel.queue_delete(queue),
    "declare": lambda channel, queue: channel.queue_declare(queue, exclusive=True),
}


def locked(queue):
    return (
        f"cannot obtain exclusive access to locked {the_queue(queue)}. It could be originally "
        "declared on another connection or the exclusive property value does not match that of "
        "the original declaration."
    )


@pytest.mark.parametrize("durable", [False, True])
def test_a_redeclare_keeps_the_queue_and_reports_its_counts(channel, new_queue, durable):
    queue = new_queue(durable=durable)
    channel.basic_qos(prefetch_count=1)
    Inbox(channel, queue)
    publish(channel, queue, *numbered(3), delivery_mode=2)
    reply = channel.queue_declare(queue, durable=durable).method
    assert (reply.queue, reply.message_count, reply.consumer_count) == (queue, 2, 1)


def test_the_broker_names_a_queue_that_has_no_name(channel):
    names = {channel.queue_declare("", exclusive=True).method.queue for _ in range(3)}
    assert len(names) == 3
    assert all(re.fullmatch(r"amq\.gen-[A-Za-z0-9_-]{22}", name) for name in names)


@pytest.mark.parametrize("suffix", ["/../x", " é🐇", "n" * 238], ids=["path", "unicode", "longest"])
def test_any_text_can_name_a_durable_queue(channel, name, suffix):
    queue = channel.queue_declare(name + suffix, durable=True).method.queue
    publish(channel, name + suffix, b"hello", delivery_mode=2)
    assert channel.queue_delete(queue).method.message_count == 1


def test_line_breaks_are_removed_from_a_declared_name(wire, name):
    assert wire.call(1, spec.Queue.Declare(queue=f"{name[:4]}\r\n{name[4:]}")).queue == name


def test_the_amq_prefix_is_reserved(channel):
    with closes_channel(channel, 403, "queue name 'amq.mine' contains reserved prefix 'amq.*'"):
        channel.queue_declare("amq.mine")


@pytest.mark.parametrize("flag", ["durable", "auto_delete"])
def test_a_redeclare_with_other_flags_is_refused(channel, new_queue, flag):
    queue = new_queue(**{flag: True})
    difference = "received 'false' but current is 'true'"
    with closes_channel(
        channel, 406, f"inequivalent arg '{flag}' for {the_queue(queue)}: {difference}"
    ):
        channel.queue_declare(queue)


@pytest.mark.parametrize("exclusive", [False, True])
def test_a_redeclare_cannot_change_exclusiveness(channel, new_queue, exclusive):
    queue = new_queue(exclusive=exclusive)
    with closes_channel(channel, 405, locked(queue)):
        channel.queue_declare(queue, exclusive=not exclusive)


def test_a_passive_declare_compares_nothing(channel, queue):
    reply = channel.queue_declare(queue, passive=True, durable=True, arguments={"x-max-length": 1})
    assert reply.method.queue == queue


@pytest.mark.parametrize("operation", ["passive declare", "bind", "purge", "get", "consume"])
def test_an_absent_queue_is_not_found(channel, name, operation):
    with closes_channel(channel, 404, f"no {the_queue(name)}"):
        OPERATIONS[operation](channel, name)


def test_purge_removes_and_counts_ready_messages_only(channel, queue):
    publish(channel, queue, *numbered(3))
    held = get(channel, queue)
    assert channel.queue_purge(queue).method.message_count == 2
    channel.basic_nack(held.tag)
    assert drain(channel, queue) == [b"0"]


def test_delete_counts_ready_messages_and_a_new_queue_starts_empty(channel, queue):
    publish(channel, queue, *numbered(3))
    held = get(channel, queue)
    assert channel.queue_delete(queue).method.message_count == 2
    channel.queue_declare(queue)
    channel.basic_nack(held.tag)
    assert drain(channel, queue) == []


def test_deleting_an_absent_queue_is_no_error(channel, name):
    assert channel.queue_delete(name).method.message_count == 0


def test_if_empty_spares_a_queue_with_messages(channel, plain_channel, queue):
    publish(channel, queue, b"kept")
    with closes_channel(plain_channel, 406, f"{the_queue(queue)} not empty"):
        plain_channel.queue_delete(queue, if_empty=True)
    assert depth(channel, queue) == 1


def test_if_unused_spares_a_queue_with_consumers(channel, plain_channel, queue):
    Inbox(channel, queue)
    with closes_channel(plain_channel, 406, f"{the_queue(queue)} in use"):
        plain_channel.queue_delete(queue, if_unused=True)


def test_a_conditional_delete_overlooks_unacked_messages(connection, channel, queue):
    publish(channel, queue, b"held")
    get(channel, queue)
    channel.queue_delete(queue, if_unused=True, if_empty=True)
    assert not queue_exists(connection, queue)


@pytest.mark.parametrize("operation", OPERATIONS)
def test_an_exclusive_queue_is_locked_to_other_connections(connect, new_queue, operation):
    queue, stranger = new_queue(exclusive=True), connect().channel()
    with closes_channel(stranger, 405, locked(queue)):
        OPERATIONS[operation](stranger, queue)


def test_anyone_may_publish_to_an_exclusive_queue(connect, plain_channel, new_queue):
    queue = new_queue(exclusive=True)
    publish(connect().channel(), queue, b"reply")
    assert get(plain_channel, queue).body == b"reply"


@pytest.mark.parametrize("durable", [False, True])
def test_an_exclusive_queue_ends_with_its_connection_not_its_channel(
    connect, connection, name, durable
):
    owner = connect()
    with owner.channel() as channel:
        channel.queue_declare(name, exclusive=True, durable=durable)
    assert queue_exists(owner, name)
    owner.close()
    wait_until(lambda: not queue_exists(connection, name))


def test_an_exclusive_queue_ends_when_the_socket_is_lost(wire, connection):
    queue = wire.declare_queue()
    assert queue_exists(connection, queue)
    wire.close()
    wait_until(lambda: not queue_exists(connection, queue))


def test_an_auto_delete_queue_ends_with_its_last_consumer(connection, channel, new_queue):
    queue = new_queue(auto_delete=True)
    first, second = Inbox(channel, queue), Inbox(channel, queue)
    first.cancel()
    assert queue_exists(connection, queue)
    second.cancel()
    wait_until(lambda: not queue_exists(connection, queue))


def test_an_auto_delete_queue_ends_with_its_consumers_channel(connection, plain_channel, new_queue):
    queue = new_queue(auto_delete=True)
    Inbox(plain_channel, queue)
    with closes_channel(plain_channel, 406, "channel is not transactional"):
        plain_channel.tx_commit()
    wait_until(lambda: not queue_exists(connection, queue))


def test_a_get_does_not_trigger_auto_deletion(connection, channel, plain_channel, new_queue):
    queue = new_queue(auto_delete=True)
    publish(channel, queue, b"one")
    plain_channel.basic_ack(get(plain_channel, queue).tag)
    plain_channel.close()
    assert queue_exists(connection, queue)


def test_an_empty_name_means_the_queue_last_declared_on_the_channel(connection, channel, new_queue):
    earlier, queue = new_queue(), new_queue()
    publish(channel, queue, b"got", b"purged")
    assert get(channel, "", auto_ack=True).body == b"got"
    assert channel.queue_purge("").method.message_count == 1
    inbox = Inbox(channel, "")
    publish(channel, queue, b"consumed")
    assert inbox.wait_for_bodies(1) == [b"consumed"]
    channel.queue_delete("")
    assert (queue_exists(connection, earlier), queue_exists(connection, queue)) == (True, False)


def test_an_empty_name_and_key_bind_the_last_queue_by_its_name(wire, channel, new_exchange):
    exchange, queue = new_exchange(), wire.declare_queue()
    wire.call(1, spec.Queue.Bind(queue="", exchange=exchange, routing_key=""))
    assert is_routed(channel, queue, exchange)
    assert not is_routed(channel, "", exchange)


@pytest.mark.usefixtures("queue")
@pytest.mark.parametrize("operation", ["bind", "purge", "get", "consume", "delete"])
def test_an_empty_name_needs_a_declare_on_that_channel(plain_channel, operation):
    with closes_channel(plain_channel, 404, "no previously declared queue"):
        OPERATIONS[operation](plain_channel, "")
