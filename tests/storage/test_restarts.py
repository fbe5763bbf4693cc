"""What outlives kill -9 and a clean stop, and what does not."""

import random
import time

import pika
import pytest

from tests.support.messaging import (
    HOUR_MS,
    QUORUM,
    closes_channel,
    depth,
    drain,
    drain_messages,
    exchange_exists,
    get,
    is_routed,
    numbered,
    publish,
    queue_exists,
    reject_next,
    take,
    wait_for_depth,
)
from tests.support.running import MIB, bodies_in, consume_all, fill, store

pytestmark = pytest.mark.leveret_only


def wait_for_journal(channel):
    """Wait until earlier acks are on disk, by a durable change whose answer needs that."""
    channel.queue_declare("", durable=True)


def test_confirmed_messages_survive_with_their_properties(broker, ending):
    properties = {"headers": {"a": [1, "b"]}, "message_id": "m", "priority": 3, "type": "t"}
    channel = broker.channel()
    channel.queue_declare("q", durable=True)
    channel.queue_bind("q", "amq.topic", "#")
    store(channel, "some.key", *numbered(20), b"", exchange="amq.topic", **properties)

    messages = consume_all(broker.restart(ending), "q")

    assert [message.body for message in messages] == [*numbered(20), b""]
    for message in messages:
        assert message.properties == pika.BasicProperties(delivery_mode=2, **properties)
        assert (message.method.exchange, message.method.routing_key) == ("amq.topic", "some.key")


def test_settled_and_purged_messages_stay_gone(broker, ending):
    fill(broker, "acked", numbered(5))
    fill(broker, "purged", numbered(5))
    channel = broker.channel()
    taken = take(channel, "acked", 4)
    channel.basic_ack(taken[1].tag)
    channel.basic_reject(taken[3].tag, requeue=False)
    channel.queue_purge("purged")
    store(channel, "purged", b"later")

    broker.restart(ending)

    assert bodies_in(broker, "acked") == [b"0", b"2", b"4"]
    assert bodies_in(broker, "purged") == [b"later"]


def test_a_committed_transaction_survives_and_an_open_one_does_not(broker, ending):
    fill(broker, "in", [b"first", b"second"])
    channel = broker.connect().channel()
    for queue in ("left", "right"):
        channel.queue_declare(queue, durable=True)
    channel.tx_select()
    for commits in (True, False):
        message = get(channel, "in")
        store(channel, "left", message.body)
        store(channel, "right", message.body)
        channel.basic_ack(message.tag)
        if commits:
            channel.tx_commit()
    wait_for_journal(channel)

    broker.restart(ending)

    assert bodies_in(broker, "in") == [b"second"]
    assert bodies_in(broker, "left") == bodies_in(broker, "right") == [b"first"]


def test_definitions_and_their_removal_survive(broker, ending):
    channel = broker.channel()
    channel.exchange_declare("outer", "topic", durable=True)
    channel.exchange_declare("inner", "headers", durable=True, internal=True)
    channel.exchange_declare("deleted", durable=True)
    channel.queue_declare("q", durable=True, arguments={"x-max-length": 1})
    channel.queue_declare("deleted", durable=True)
    channel.exchange_bind("inner", "outer", "a.*")
    channel.queue_bind("q", "inner", arguments={"colour": "red"})
    channel.queue_bind("q", "outer", "unbound")
    channel.queue_unbind("q", "outer", "unbound")
    channel.exchange_delete("deleted")
    channel.queue_delete("deleted")

    channel = broker.restart(ending).channel()

    publish(channel, "a.b", b"1", b"2", exchange="outer", headers={"colour": "red"})
    assert drain(channel, "q") == [b"2"]
    assert not is_routed(channel, "a.b", "outer", headers={"colour": "blue"})
    assert not is_routed(channel, "unbound", "outer")
    assert not queue_exists(channel.connection, "deleted")
    assert not exchange_exists(channel.connection, "deleted")
    with closes_channel(channel, 403, "cannot publish to internal exchange 'inner' in vhost '/'"):
        publish(channel, "", b"", exchange="inner")


def test_transient_and_exclusive_things_do_not_survive(broker, ending):
    channel = broker.channel()
    channel.queue_declare("transient")
    channel.queue_declare("exclusive", durable=True, exclusive=True)
    channel.queue_declare("durable", durable=True)
    channel.exchange_declare("transient", "fanout")
    channel.queue_bind("durable", "transient")
    for queue in ("transient", "exclusive", "durable"):
        channel.queue_bind(queue, "amq.fanout")
    publish(channel, "", b"transient", exchange="amq.fanout")
    store(channel, "", b"persistent", exchange="amq.fanout")

    channel = broker.restart(ending).channel()

    assert drain(channel, "durable") == [b"persistent"]
    assert not queue_exists(channel.connection, "transient")
    assert not queue_exists(channel.connection, "exclusive")
    assert not exchange_exists(channel.connection, "transient")


def test_a_large_body_survives_and_is_stored_once(broker, data_dir, ending):
    body = random.Random(0).randbytes(5 * MIB + 1)
    channel = broker.channel()
    for queue in ("one", "two"):
        channel.queue_declare(queue, durable=True)
        channel.queue_bind(queue, "amq.fanout")
    store(channel, "", body, exchange="amq.fanout")

    broker.restart(ending)

    assert len(list((data_dir / "bodies").iterdir())) == 1
    assert bodies_in(broker, "one") == [body]
    assert bodies_in(broker.restart(ending), "two") == [body]


def test_delivery_counts_survive(broker, ending):
    fill(broker, "q", [b"poison"], QUORUM | {"x-delivery-limit": 10})
    for earlier in range(3):
        channel = broker.channel()
        assert get(channel, "q").headers["x-delivery-count"] == earlier
        wait_for_journal(channel)
        broker.restart(ending)


def test_a_ttl_runs_on_while_the_broker_is_down(broker, ending):
    ttl_ms = 1000
    channel = broker.channel()
    channel.queue_declare("dead", durable=True)
    to_dead = {"x-dead-letter-exchange": "", "x-dead-letter-routing-key": "dead"}
    channel.queue_declare("q", durable=True, arguments=to_dead)
    store(channel, "q", b"short", expiration=str(ttl_ms))
    store(channel, "q", b"long", expiration=str(HOUR_MS))
    getattr(broker, ending)()
    time.sleep(ttl_ms / 1000)

    channel = broker.start().channel()

    assert get(channel, "q").body == b"long"
    assert get(channel, "dead").body == b"short"


def test_parked_messages_survive_in_order(broker, ending):
    channel = broker.channel()
    for queue in ("one", "two", "one"):
        fill(broker, queue, [queue.encode()], {"x-dead-letter-exchange": "missing"})
        reject_next(channel, queue)
    wait_for_depth(channel, "one", 0)
    wait_for_journal(channel)

    channel = broker.restart(ending).channel()

    parked = drain_messages(channel, "leveret.parked")
    assert [dead_letter.body for dead_letter in parked] == [b"one", b"two", b"one"]
    assert {dead_letter.headers["x-parked-reason"] for dead_letter in parked} == {
        "exchange_missing"
    }
    assert depth(channel, "one") == depth(channel, "two") == 0


@pytest.mark.parametrize(
    ("endings", "flags"),
    [
        (["kill"], [True] * 4),
        (["stop"], [True, True, False, False]),
        (["stop", "stop"], [True, True, False, False]),
        (["stop", "kill"], [True] * 4),
        (["kill", "stop"], [True] * 4),
    ],
)
def test_what_may_have_been_delivered_is_flagged(broker, endings, flags):
    fill(broker, "q", numbered(4))
    take(broker.channel(), "q", 2)
    for ending in endings:
        broker.restart(ending)
    store(broker.channel(), "q", b"new")

    assert [message.redelivered for message in consume_all(broker, "q")] == [*flags, False]
