"""Alternate exchanges, which get what an exchange cannot route."""

import pytest

from tests.support.messaging import closes_channel, drain, get, is_routed, publish, the_exchange


@pytest.fixture
def falling_back_to(new_exchange):
    return lambda alternate: new_exchange("direct", {"alternate-exchange": alternate})


def test_only_what_no_binding_takes_goes_to_the_alternate(
    channel, new_exchange, bound_queue, falling_back_to
):
    spare = new_exchange("fanout")
    exchange = falling_back_to(spare)
    regular, leftovers = bound_queue(exchange, "known"), bound_queue(spare)
    publish(channel, "known", b"known", exchange=exchange, mandatory=True)
    publish(channel, "unknown", b"unknown", exchange=exchange, mandatory=True)
    assert drain(channel, regular) == [b"known"]
    message = get(channel, leftovers)
    assert message.body == b"unknown"
    assert (message.method.exchange, message.method.routing_key) == (exchange, "unknown")


def test_a_chain_of_alternates_is_followed(channel, new_exchange, bound_queue, falling_back_to):
    last = new_exchange("fanout")
    bound_queue(last)
    assert is_routed(channel, "k", falling_back_to(falling_back_to(last)))


def test_a_loop_of_alternates_ends(channel, name, falling_back_to):
    other = falling_back_to(name)
    channel.exchange_declare(name, arguments={"alternate-exchange": other})
    assert not is_routed(channel, "k", name)


def test_an_alternate_may_be_internal(channel, new_exchange, bound_queue, falling_back_to):
    spare = new_exchange("fanout", internal=True)
    bound_queue(spare)
    assert is_routed(channel, "k", falling_back_to(spare))


def test_an_alternate_may_be_absent_and_declared_later(channel, name, bound_queue, falling_back_to):
    exchange = falling_back_to(name)
    assert not is_routed(channel, "k", exchange)
    channel.exchange_declare(name, "fanout")
    bound_queue(name)
    assert is_routed(channel, "k", exchange)


def test_mandatory_returns_what_the_alternate_cannot_place(channel, new_exchange, falling_back_to):
    assert not is_routed(channel, "k", falling_back_to(new_exchange("fanout")))


def test_an_exchange_reached_by_a_binding_uses_its_own_alternate(
    channel, new_exchange, bound_queue, falling_back_to
):
    front, spare = new_exchange("fanout"), new_exchange("fanout")
    channel.exchange_bind(falling_back_to(spare), front)
    bound_queue(spare)
    assert is_routed(channel, "k", front)


def test_a_binding_to_an_exchange_counts_as_a_route_even_if_it_leads_nowhere(
    channel, new_exchange, bound_queue, falling_back_to
):
    spare = new_exchange("fanout")
    bound_queue(spare)
    exchange = falling_back_to(spare)
    channel.exchange_bind(new_exchange(), exchange, "k")
    assert not is_routed(channel, "k", exchange)


def test_the_alternate_must_be_a_name(channel, name):
    detail = f"invalid type 'signedint' for arg 'alternate-exchange' in {the_exchange(name)}"
    with closes_channel(channel, 406, detail):
        channel.exchange_declare(name, arguments={"alternate-exchange": 1})
