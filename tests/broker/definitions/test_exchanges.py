"""Declaring and deleting exchanges."""

import pytest

from tests.support.messaging import (
    closes_channel,
    exchange_exists,
    is_routed,
    publish,
    queue_exists,
    the_exchange,
)
from tests.support.waiting import wait_until

BUILT_IN = {
    "amq.direct": "direct",
    "amq.fanout": "fanout",
    "amq.topic": "topic",
    "amq.headers": "headers",
    "amq.match": "headers",
}


@pytest.mark.parametrize("durable", [False, True])
@pytest.mark.parametrize("kind", ["direct", "fanout", "topic", "headers"])
def test_an_exchange_is_declared_redeclared_and_deleted(connection, channel, name, kind, durable):
    channel.exchange_declare(name, kind, durable=durable)
    channel.exchange_declare(name, kind, durable=durable)
    assert exchange_exists(connection, name)
    channel.exchange_delete(name)
    assert not exchange_exists(connection, name)


@pytest.mark.parametrize(("exchange", "kind"), BUILT_IN.items())
def test_a_built_in_exchange_may_be_redeclared_but_not_deleted(channel, exchange, kind):
    channel.exchange_declare(exchange, kind, durable=True)
    with closes_channel(channel, 403, f"deletion of system {the_exchange(exchange)} not allowed"):
        channel.exchange_delete(exchange)


@pytest.mark.parametrize(
    "operation",
    [
        pytest.param(lambda ch, _: ch.exchange_declare("", durable=True), id="declare"),
        pytest.param(lambda ch, _: ch.exchange_declare("", passive=True), id="passive"),
        pytest.param(lambda ch, _: ch.exchange_delete(""), id="delete"),
        pytest.param(lambda ch, queue: ch.queue_bind(queue, "", "k"), id="bind"),
        pytest.param(lambda ch, queue: ch.queue_unbind(queue, "", "k"), id="unbind"),
        pytest.param(lambda ch, _: ch.exchange_bind("", "amq.direct"), id="destination"),
        pytest.param(lambda ch, _: ch.exchange_bind("amq.direct", ""), id="source"),
    ],
)
def test_the_default_exchange_cannot_be_touched(channel, queue, operation):
    with closes_channel(channel, 403, "operation not permitted on the default exchange"):
        operation(channel, queue)


def test_the_amq_prefix_is_reserved(channel):
    with closes_channel(channel, 403, "exchange name 'amq.mine' contains reserved prefix 'amq.*'"):
        channel.exchange_declare("amq.mine")


def test_an_unknown_type_closes_the_channel(channel, name):
    with closes_channel(channel, 406, "unknown exchange type 'bogus'"):
        channel.exchange_declare(name, "bogus")


@pytest.mark.parametrize(
    ("change", "argument", "difference"),
    [
        ({"exchange_type": "fanout"}, "type", "'fanout' but current is 'direct'"),
        ({"durable": True}, "durable", "'true' but current is 'false'"),
        ({"auto_delete": True}, "auto_delete", "'true' but current is 'false'"),
        ({"internal": True}, "internal", "'true' but current is 'false'"),
        (
            {"arguments": {"alternate-exchange": "spare"}},
            "alternate-exchange",
            "the value 'spare' of type 'longstr' but current is none",
        ),
    ],
)
def test_a_redeclare_that_differs_is_refused(channel, new_exchange, change, argument, difference):
    exchange = new_exchange()
    detail = f"inequivalent arg '{argument}' for {the_exchange(exchange)}: received {difference}"
    with closes_channel(channel, 406, detail):
        channel.exchange_declare(exchange, **change)


def test_unknown_arguments_are_not_compared(channel, new_exchange, bound_queue):
    exchange = new_exchange(arguments={"colour": "red"})
    bound_queue(exchange, "k")
    channel.exchange_declare(exchange, arguments={"colour": "blue"})
    assert is_routed(channel, "k", exchange)


def test_a_passive_declare_compares_nothing(channel, new_exchange):
    reply = channel.exchange_declare(new_exchange(), "bogus", passive=True, durable=True)
    assert reply.method.NAME == "Exchange.DeclareOk"


def test_a_passive_declare_of_an_absent_exchange_fails(channel, name):
    with closes_channel(channel, 404, f"no {the_exchange(name)}"):
        channel.exchange_declare(name, passive=True)


def test_publishing_to_an_absent_exchange_fails(plain_channel, name):
    with closes_channel(plain_channel, 404, f"no {the_exchange(name)}"):
        publish(plain_channel, "k", b"lost", exchange=name)


def test_publishing_fails_once_the_exchange_is_deleted(channel, new_exchange, bound_queue):
    exchange = new_exchange()
    bound_queue(exchange, "k")
    assert is_routed(channel, "k", exchange)
    channel.exchange_delete(exchange)
    with closes_channel(channel, 404, f"no {the_exchange(exchange)}"):
        publish(channel, "k", b"lost", exchange=exchange)


def test_deleting_an_absent_exchange_is_no_error(channel, name):
    assert channel.exchange_delete(name).method.NAME == "Exchange.DeleteOk"


def test_if_unused_spares_an_exchange_with_bindings(channel, new_exchange, bound_queue):
    exchange = new_exchange()
    bound_queue(exchange)
    with closes_channel(channel, 406, f"{the_exchange(exchange)} in use"):
        channel.exchange_delete(exchange, if_unused=True)


def test_if_unused_ignores_bindings_to_the_exchange(connection, channel, new_exchange):
    exchange = new_exchange()
    channel.exchange_bind(exchange, new_exchange())
    channel.exchange_delete(exchange, if_unused=True)
    assert not exchange_exists(connection, exchange)


def test_an_internal_exchange_is_reached_only_by_bindings(channel, new_exchange, bound_queue):
    front, inner = new_exchange("fanout"), new_exchange("fanout", internal=True)
    channel.exchange_bind(inner, front)
    bound_queue(inner)
    assert is_routed(channel, "", front)
    with closes_channel(channel, 403, f"cannot publish to internal {the_exchange(inner)}"):
        publish(channel, "", b"refused", exchange=inner)


def test_an_auto_delete_exchange_ends_with_its_last_binding(
    connection, channel, new_exchange, queue
):
    exchange = new_exchange(auto_delete=True)
    channel.queue_bind(queue, exchange, "one")
    channel.queue_bind(queue, exchange, "two")
    channel.queue_unbind(queue, exchange, "one")
    assert exchange_exists(connection, exchange)
    channel.queue_unbind(queue, exchange, "two")
    assert not exchange_exists(connection, exchange)


def test_an_auto_delete_exchange_outlives_the_bindings_to_it(connection, channel, new_exchange):
    source, exchange = new_exchange(), new_exchange(auto_delete=True)
    channel.exchange_bind(exchange, source)
    channel.exchange_unbind(exchange, source)
    assert exchange_exists(connection, exchange)


def test_auto_deletion_cascades(connection, channel, new_exchange, bound_queue):
    outer, inner = new_exchange(auto_delete=True), new_exchange(auto_delete=True)
    channel.exchange_bind(inner, outer)
    channel.queue_delete(bound_queue(inner))
    wait_until(lambda: not exchange_exists(connection, outer))
    assert not exchange_exists(connection, inner)


def test_line_breaks_are_removed_from_a_declared_name(connection, channel, name):
    channel.exchange_declare(f"{name[:4]}\r\n{name[4:]}")
    assert exchange_exists(connection, name)


def test_a_queue_and_an_exchange_may_share_a_name(connection, channel, queue):
    channel.exchange_declare(queue)
    channel.queue_bind(queue, queue, "k")
    assert is_routed(channel, "k", queue)
    channel.exchange_delete(queue)
    assert queue_exists(connection, queue)
