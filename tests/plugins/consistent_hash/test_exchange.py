"""The consistent-hash exchange, as a client sees it."""

from collections import Counter
from contextlib import closing

import pika
import pytest

from tests.support.messaging import (
    closes_channel,
    depth,
    drain,
    is_routed,
    numbered,
    publish,
    the_exchange,
)
from tests.support.process import BrokerProcess

TYPE = "x-consistent-hash"


def places(channel, queues):
    """Return the queues that each body has reached."""
    found = {}
    for queue in queues:
        for body in drain(channel, queue):
            found.setdefault(body, []).append(queue)
    return found


def scatter(channel, exchange, queues, count=100):
    for body in numbered(count):
        publish(channel, body.decode(), body, exchange=exchange, delivery_mode=2)
    return places(channel, queues)


def test_each_key_has_one_queue_and_weights_share_them_out(channel, new_exchange, bound_queue):
    exchange = new_exchange(TYPE)
    light, heavy = bound_queue(exchange, "+02"), bound_queue(exchange, "10")
    first = scatter(channel, exchange, [light, heavy], 200)
    counts = Counter(queue for (queue,) in first.values())
    assert counts.total() == 200
    assert 0 < counts[light] < counts[heavy] / 2
    assert scatter(channel, exchange, [light, heavy], 200) == first


@pytest.mark.parametrize(
    ("arguments", "properties"),
    [
        ({"hash-header": "h"}, lambda number: {"headers": {"h": str(number)}}),
        ({"hash-header": "h"}, lambda number: {"headers": {"h": number}}),
        ({"hash-header": "h"}, lambda number: {"headers": {"h": [number]}}),
        ({"hash-property": "message_id"}, lambda number: {"message_id": str(number)}),
        ({"hash-property": "correlation_id"}, lambda number: {"correlation_id": str(number)}),
        ({"hash-property": "timestamp"}, lambda number: {"timestamp": number}),
    ],
)
def test_a_header_or_property_replaces_the_key(
    channel, new_exchange, bound_queue, arguments, properties
):
    exchange = new_exchange(TYPE, arguments)
    queues = [bound_queue(exchange, "1") for _ in range(2)]
    for key in ("one", "other"):
        for number in range(40):
            publish(channel, key, b"%d" % number, exchange=exchange, **properties(number))
    found = places(channel, queues).values()
    assert all(first == second for first, second in found)
    assert {first for first, _ in found} == set(queues)
    assert len({queue for (queue,) in scatter(channel, exchange, queues, 20).values()}) == 1


def test_cc_and_bcc_produce_no_copies(channel, new_exchange, bound_queue):
    exchange = new_exchange(TYPE)
    assert not is_routed(channel, "key", exchange)
    queues = [bound_queue(exchange, "1") for _ in range(3)]
    publish(channel, "key", b"", exchange=exchange, headers={"CC": list("abcdefghij")})
    assert sum(depth(channel, queue) for queue in queues) == 1


def test_an_exchange_can_be_a_destination(channel, new_exchange, bound_queue):
    exchange, fanout = new_exchange(TYPE), new_exchange("fanout")
    channel.exchange_bind(fanout, exchange, "1")
    queues = [bound_queue(exchange, "1"), bound_queue(fanout)]
    assert {queue for (queue,) in scatter(channel, exchange, queues, 40).values()} == set(queues)


@pytest.mark.parametrize(
    ("key", "problem"),
    [
        ("", "an integer: <<>>"),
        *[(key, f'an integer: <<"{key}">>') for key in ("a", " 1", "1.5", "1_0")],
        ("0", "greater than 0"),
        ("-1", "greater than 0"),
    ],
)
def test_a_binding_key_that_is_not_a_weight_is_refused(channel, new_exchange, queue, key, problem):
    exchange = new_exchange(TYPE)
    with closes_channel(channel, 406, f"The binding key must be {problem}"):
        channel.queue_bind(queue, exchange, key)


@pytest.mark.parametrize(
    ("arguments", "problem"),
    [
        ({"hash-property": "app_id"}, "Unsupported property: app_id"),
        (
            {"hash-header": "h", "hash-property": "message_id"},
            "hash-header and hash-property are mutually exclusive",
        ),
    ],
)
def test_invalid_arguments_are_refused(channel, name, arguments, problem):
    with closes_channel(channel, 406, problem):
        channel.exchange_declare(name, TYPE, arguments=arguments)


@pytest.mark.leveret_only
def test_an_argument_of_the_wrong_type_is_refused(channel, name):
    problem = f"invalid arg 'hash-header' for {the_exchange(name)}: {{unacceptable_type,bool}}"
    with closes_channel(channel, 406, problem):
        channel.exchange_declare(name, TYPE, arguments={"hash-header": True})


@pytest.mark.leveret_only
def test_an_integer_header_hashes_like_its_digits(channel, new_exchange, bound_queue):
    exchange = new_exchange(TYPE, {"hash-header": "h"})
    queues = [bound_queue(exchange, "1") for _ in range(3)]
    for number in range(20):
        for value in (number, str(number), b"%d" % number):
            publish(channel, "", b"%d" % number, exchange=exchange, headers={"h": value})
    assert all(a == b == c for a, b, c in places(channel, queues).values())


@pytest.mark.leveret_only
def test_a_queue_bound_twice_has_the_greater_weight(channel, new_exchange, bound_queue):
    exchange = new_exchange(TYPE)
    queues = [bound_queue(exchange, "1") for _ in range(3)]
    before = scatter(channel, exchange, queues)
    channel.queue_bind(queues[0], exchange, "9" * 200)
    assert {queue for (queue,) in scatter(channel, exchange, queues).values()} == {queues[0]}
    channel.queue_unbind(queues[0], exchange, "9" * 200)
    assert scatter(channel, exchange, queues) == before
    channel.queue_delete(queues[0])
    after = scatter(channel, exchange, queues[1:])
    assert all(after[body] == place for body, place in before.items() if place != queues[:1])


@pytest.mark.leveret_only
def test_keys_keep_their_queues_across_a_crash(tmp_path):
    queues = ["a", "b", "c"]
    with BrokerProcess(tmp_path / "data") as broker:
        with closing(pika.BlockingConnection(pika.URLParameters(broker.url))) as connection:
            channel = connection.channel()
            channel.exchange_declare("shards", TYPE, durable=True)
            for weight, queue in enumerate(queues, 1):
                channel.queue_declare(queue, durable=True)
                channel.queue_bind(queue, "shards", str(weight))
            before = scatter(channel, "shards", queues)
        broker.kill()
        broker.start()
        with closing(pika.BlockingConnection(pika.URLParameters(broker.url))) as connection:
            for queue in queues:
                connection.channel().queue_purge(queue)
            assert scatter(connection.channel(), "shards", queues) == before
    assert len(before) == 100
