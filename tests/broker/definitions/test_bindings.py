"""Binding and unbinding queues and exchanges."""

from itertools import pairwise

from tests.support.messaging import (
    closes_channel,
    drain,
    get,
    is_routed,
    publish,
    the_exchange,
    the_queue,
)


def test_binding_and_unbinding_take_effect_at_the_next_publish(channel, new_exchange, queue):
    exchange = new_exchange()
    assert not is_routed(channel, "k", exchange)
    channel.queue_bind(queue, exchange, "k")
    assert is_routed(channel, "k", exchange)
    channel.queue_unbind(queue, exchange, "k")
    assert not is_routed(channel, "k", exchange)


def test_the_same_binding_made_twice_is_one(channel, new_exchange, bound_queue):
    exchange = new_exchange()
    queue = bound_queue(exchange, "k", {"a": 1, "b": 2})
    channel.queue_bind(queue, exchange, "k", {"b": 2, "a": 1})
    channel.queue_unbind(queue, exchange, "k", {"a": 1, "b": 2})
    assert not is_routed(channel, "k", exchange)


def test_arguments_tell_bindings_apart(channel, new_exchange, bound_queue):
    exchange = new_exchange()
    queue = bound_queue(exchange, "k", {"a": 1})
    channel.queue_bind(queue, exchange, "k", {"a": 2})
    channel.queue_unbind(queue, exchange, "k")
    channel.queue_unbind(queue, exchange, "k", {"a": 1})
    assert is_routed(channel, "k", exchange)
    channel.queue_unbind(queue, exchange, "k", {"a": 2})
    assert not is_routed(channel, "k", exchange)


def test_binding_an_absent_queue_fails(channel, name):
    with closes_channel(channel, 404, f"no {the_queue(name)}"):
        channel.queue_bind(name, "amq.direct", "k")


def test_binding_to_an_absent_exchange_fails(channel, queue, name):
    with closes_channel(channel, 404, f"no {the_exchange(name)}"):
        channel.queue_bind(queue, name, "k")


def test_binding_exchanges_needs_both_ends(channel, plain_channel, name):
    with closes_channel(channel, 404, f"no {the_exchange(name)}"):
        channel.exchange_bind(name, "amq.direct")
    with closes_channel(plain_channel, 404, f"no {the_exchange(name)}"):
        plain_channel.exchange_bind("amq.direct", name)


def test_removing_an_absent_binding_is_no_error(channel, queue, name):
    assert channel.queue_unbind(queue, "amq.direct", "k").method.NAME == "Queue.UnbindOk"
    assert channel.queue_unbind(name, name, "k").method.NAME == "Queue.UnbindOk"
    assert channel.exchange_unbind(name, name, "k").method.NAME == "Exchange.UnbindOk"


def test_deleting_a_queue_removes_its_bindings(channel, new_exchange, bound_queue):
    exchange = new_exchange()
    queue = bound_queue(exchange, "k")
    assert is_routed(channel, "k", exchange)
    channel.queue_delete(queue)
    channel.queue_declare(queue)
    assert not is_routed(channel, "k", exchange)


def test_deleting_an_exchange_removes_its_bindings_both_ways(channel, new_exchange, bound_queue):
    front, middle = new_exchange("fanout"), new_exchange("fanout")
    channel.exchange_bind(middle, front)
    bound_queue(middle)
    channel.exchange_delete(middle)
    channel.exchange_declare(middle, "fanout")
    assert not is_routed(channel, "", middle)
    bound_queue(middle)
    assert not is_routed(channel, "", front)


def test_exchanges_route_on_through_each_other(channel, new_exchange, bound_queue):
    front, back = new_exchange("topic"), new_exchange("direct")
    channel.exchange_bind(back, front, "orders.*")
    queue = bound_queue(back, "orders.new")
    assert not is_routed(channel, "orders.old", front)
    publish(channel, "orders.new", b"order", exchange=front)
    method = get(channel, queue).method
    assert (method.exchange, method.routing_key) == (front, "orders.new")
    channel.exchange_unbind(back, front, "orders.*")
    assert not is_routed(channel, "orders.new", front)


def test_a_queue_gets_one_copy_however_many_paths_lead_to_it(channel, new_exchange, bound_queue):
    front, side = new_exchange("topic"), new_exchange("fanout")
    queue = bound_queue(front, "#")
    channel.queue_bind(queue, front, "a.*")
    channel.queue_bind(queue, side)
    channel.exchange_bind(side, front, "#")
    publish(channel, "a.b", b"once", exchange=front)
    assert drain(channel, queue) == [b"once"]


def test_a_cycle_of_exchanges_delivers_once(channel, new_exchange, bound_queue):
    ring = [new_exchange("fanout") for _ in range(3)]
    for source, destination in pairwise([*ring, ring[0], ring[0]]):
        channel.exchange_bind(destination, source)
    queues = [bound_queue(exchange) for exchange in ring]
    publish(channel, "", b"once", exchange=ring[1])
    assert [drain(channel, queue) for queue in queues] == [[b"once"]] * 3
